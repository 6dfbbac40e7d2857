"""Peak memory at two sizes of synthetic data, and the time to the first step. Run it on an idle machine."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from harness import PACELINE, generate, run

SHAPES = {"one process": [], "2x2": ["--workers", "2", "--servers", "2"]}


def peak_megabytes(data, options, out):
    """Return each role's summed peak resident memory, as the kernel recorded it, and the tables' size."""
    command = [*PACELINE, "train", "ctr", data, "--batch", "1000", "--epochs", "1", *options, "--out", out]
    peaks = {}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            with suppress(OSError, IndexError):
                roles = {
                    each["pid"]: each["role"] for each in json.loads((out / "cluster.json").read_text())["processes"]
                }
                for pid, role in ({launcher.pid: "launcher"} | roles).items():
                    peaks[role, pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
            time.sleep(0.02)
    totals = {}
    for (role, _), kibibytes in peaks.items():
        totals[role] = totals.get(role, 0) + kibibytes * 1024 / 1e6
    servers = json.loads((out / "summary.json").read_text())["servers"]
    return totals | {"all": sum(totals.values()), "of which tables": sum(each["bytes"] for each in servers) / 1e6}


def seconds_to_first_step(data, options, out):
    launched = time.time()
    summary = run(*PACELINE, "train", "ctr", data, "--steps", 1, *options, "--out", out, "--json")
    events = map(json.loads, (out / "events.jsonl").read_text().splitlines())
    return next(event["time"] for event in events if event["event"] == "start") + summary["seconds"] - launched


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the larger size; the smaller is a tenth")
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        sizes = {size: generate("ctr", scratch / str(size), size) for size in (rows // 10, rows)}
        for shape, options in SHAPES.items():
            starts = [seconds_to_first_step(sizes[rows], options, scratch / f"{shape}-{turn}") for turn in range(4)]
            print(f"{shape}: first step done after {statistics.median(starts[1:]):.1f} s, warm")
            small, large = (peak_megabytes(data, options, scratch / f"{shape}-{size}") for size, data in sizes.items())
            for role in small:
                print(f"  {role}: {small[role]:.0f} MB -> {large[role]:.0f} MB ({large[role] - small[role]:+.0f})")


if __name__ == "__main__":
    main()
