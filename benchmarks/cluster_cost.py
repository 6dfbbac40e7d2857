"""What many workers cost: processor time for a row, the busiest process's share, and bytes sent, on synthetic rows.

Processor time can be measured on fewer cores than workers, where wall time cannot.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from harness import CORES, PACELINE, generate, processor, spread

import paceline

BATCH = 4096


def last_line(out):
    with suppress(OSError, IndexError, ValueError):
        return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return {"step": 0}


def spent(launcher):
    """Return each process's seconds so far, with all its threads'."""
    processes = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
    return Counter({(each.name(), each.pid): sum(each.cpu_times()[:2]) for each in processes})


def measured(data, options, cores, steps, out):
    """Return each process's microseconds for a row, between an early and a late line of the metrics."""
    command = [*PACELINE, "train", "ctr", data, "--batch", BATCH, "--threads", 1, *options, "--out", out, "--json"]
    pin = ["taskset", "-c", ",".join(map(str, cores))]
    marks, seen = [], 0
    with subprocess.Popen(list(map(str, pin + command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            if seen < (line := last_line(out))["step"] < 0.95 * steps:
                marks.append((line["rows"], spent(launcher)))
            seen = line["step"]
            time.sleep(0.05)
        summary = json.load(launcher.stdout)
    if "error" in summary:
        raise SystemExit(summary["error"])
    dense_bytes = sum(each.nbytes for name, each in paceline.load(out).arrays().items() if "embedding" not in name)
    shutil.rmtree(out)
    (first, before), (last, after) = marks[0], marks[-1]
    return {key: 1e6 * seconds / (last - first) for key, seconds in (after - before).items()}, summary, dense_bytes


def print_traffic(summary, dense_bytes):
    steps, workers = summary["steps"], summary["workers"]
    rows = (summary["gradient_bytes"] - summary["dense_gradient_bytes"]) / steps / len(workers)
    pushed = max(each["gradient_bytes"] for each in workers) / steps
    served = max(each["traffic_bytes"] for each in summary["servers"]) / steps
    print(
        f"  In a step, a worker sends at most {pushed / 1e6:.2f} MB, and a server sends and receives at most "
        f"{served / 1e6:.2f} MB in all. Twice the dense model and a share of the rows is "
        f"{(2 * dense_bytes + rows) / 1e6:.2f} MB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    given, ratios, shares = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as folder:
        data, where = generate("ctr", Path(folder, "rows"), given.rows), (given.rows // BATCH, Path(folder, "run"))
        alone = [sum(measured(data, [], CORES[:1], *where)[0].values())]
        for _ in range(given.rounds):
            costs, summary, dense_bytes = measured(data, ["--workers", given.workers], CORES, *where)
            alone.append(sum(measured(data, [], CORES[:1], *where)[0].values()))
            ratios.append(2 * sum(costs.values()) / sum(alone[-2:]))
            shares.append(100 * max(costs.values()) / sum(costs.values()))
            roles = Counter()
            for (name, _), cost in costs.items():
                roles[name.rstrip("0123456789")] += cost
            listed = ", ".join(f"{role} {cost:.1f}" for role, cost in roles.most_common())
            print(f"  Microseconds a row: one process {alone[-2]:.1f} and {alone[-1]:.1f}; {listed}", flush=True)
            print_traffic(summary, dense_bytes)
    print(f"On {processor()}, {given.workers} workers at batch {BATCH}:")
    print(f"processor time over one process's: {spread(ratios)}; the target is at most 1.25")
    print(f"the busiest process's share, in percent: {spread(shares)}; the target is at most 15")


if __name__ == "__main__":
    main()
