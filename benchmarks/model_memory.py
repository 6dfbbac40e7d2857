"""Peak private memory of export, predict and serve on a large synthetic table, over that on a tiny one.

Private memory is the process's anonymous and shared-memory pages, sampled about every 2 ms. A table's size is that
of its exported ids and values. The second day changes a tenth of the rows, and replaces one id in a hundred.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import safetensors.numpy
from harness import PACELINE, generate, run

from paceline.ps import saved
from paceline.trainer import checkpoints

PART_BYTES = 8 << 20
DEADLINE_S = 1800


def enlarged(tiny, out, megabytes, day):
    """Copy a run, and add random rows to its checkpoint's table. Return the table's bytes."""
    checkpoint = checkpoints.pick(shutil.copytree(tiny, out))
    name, (_, sample) = next(each for part in checkpoint.parts() for each in part.tables.items())
    row_bytes, size = 8 + 4 * sample.shape[2], PART_BYTES // sample[0].nbytes
    count, manifest = int(megabytes * 1e6) // row_bytes, saved.read_manifest(checkpoint.path)
    for first in range(0, count, size):
        random, length = np.random.default_rng(first), min(size, count - first)
        ids = random.integers(2**64, size=length, dtype=np.uint64)
        rows = np.zeros((length, *sample.shape[1:]), np.float32)
        rows[:, 0] = random.random(rows[:, 0].shape, np.float32)
        rows[::10] += day
        ids[::100] += np.uint64(day)
        content = safetensors.numpy.save({f"ids/{name}": ids, f"rows/{name}": rows})
        (file := checkpoint.path / f"added-{first}.safetensors").write_bytes(content)
        manifest["parts"][file.name] = hashlib.sha256(content).hexdigest()
    saved.write_manifest(checkpoint.path / saved.MANIFEST, manifest)
    return count * row_bytes


def peak_until(process, is_done):
    peak, deadline = 0, time.monotonic() + DEADLINE_S
    while process.poll() is None and not is_done():
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max(peak, sum(1024 * int(each.split()[1]) for each in lines if each.startswith(("RssAnon", "RssShmem"))))
        if time.monotonic() > deadline:
            process.kill()
        time.sleep(0.002)
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, process.args))} failed.")
    return peak


def command_peak(*arguments):
    with subprocess.Popen([*PACELINE, *arguments], stdout=subprocess.DEVNULL) as process:
        return peak_until(process, lambda: False)


def swap_peak(link, first, second):
    """Serve one export through a link, and then point the link at another."""
    link.symlink_to(first)
    command, wanted = [*PACELINE, "serve", link, "--port", "0", "--json"], saved.read_manifest(second, "export.json")
    environment = {name: value for name, value in os.environ.items() if name != "PACELINE_TOKEN"}
    opener, asked_at = urllib.request.build_opener(urllib.request.ProxyHandler({})), 0.0

    def has_swapped():
        nonlocal asked_at
        if time.monotonic() < asked_at + 0.5:
            return False
        asked_at = time.monotonic()
        with opener.open(f"{address}/health", timeout=DEADLINE_S) as answer:
            return json.load(answer)["model"] == wanted["model"]

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as server:
        try:
            address = json.loads(server.stdout.readline())["address"]
            (draft := link.with_suffix(".new")).symlink_to(second)
            draft.replace(link)
            return peak_until(server, has_swapped)
        finally:
            server.kill()
            link.unlink()


def peaks(tiny, rows, folder, megabytes):
    """Return the table's bytes, and each task's peak."""
    runs, (full, delta, merged) = [folder / "run0", folder / "run1"], (folder / name for name in ("full", "delta", "m"))
    table_bytes = max(enlarged(tiny, out, megabytes, day) for day, out in enumerate(runs))
    found = {
        "export": command_peak("export", runs[0], full),
        "export --since": command_peak("export", runs[1], delta, "--since", full),
        "export, merging a delta": command_peak("export", delta, merged),
        "predict, from a run": command_peak("predict", runs[0], rows),
        "predict, from an export": command_peak("predict", full, rows),
        "serve, swapping to a full export": swap_peak(folder / "live", full, merged),
        "serve, swapping to a delta": swap_peak(folder / "live", full, delta),
    }
    shutil.rmtree(folder)
    return table_bytes, found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=373, help="the table's size")
    parser.add_argument("--jobs", nargs="+", choices=("ctr", "linear"), default=("ctr", "linear"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        rows = generate("ctr", scratch / "rows", 10_000)
        for job in options.jobs:
            run(*PACELINE, "train", job, rows, "--steps", 1, "--batch", 100, "--out", scratch / job, "--json")
            # The first pass may compile, which takes more memory than anything that is measured.
            _, (_, small), (table_bytes, large) = (
                peaks(scratch / job, rows, scratch / "work", size) for size in (0.01, 0.01, options.megabytes)
            )
            print(f"{job}, with a table of {table_bytes / 1e6:.0f} MB:")
            for task, peak in large.items():
                growth = peak - small[task]
                sizes = f"{small[task] / 1e6:.0f} MB -> {peak / 1e6:.0f} MB ({growth / 1e6:+.0f})"
                print(f"  {task}: {sizes}, {growth / table_bytes:.2f} of the table", flush=True)


if __name__ == "__main__":
    main()
