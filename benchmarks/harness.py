"""What the benchmarks share: synthetic rows, pinned runs, peers' environments, and ratios with their spread."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from paceline.machine import ONE_LIBRARY_THREAD

HERE = Path(__file__).resolve().parent
PACELINE = [sys.executable, "-m", "paceline"]
CORES = sorted(os.sched_getaffinity(0))


def start(command, cores):
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | ONE_LIBRARY_THREAD,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )


def finish(process):
    """Return the JSON on a process's last line."""
    output, errors = process.communicate(timeout=7200)
    if process.returncode:
        raise SystemExit(f"{' '.join(process.args)} failed:\n{errors}")
    return json.loads(output.splitlines()[-1])


def generate(job, out, rows, seed=0):
    finish(start([*PACELINE, "data", "generate", job, "--rows", rows, "--seed", seed, "--out", out, "--json"], CORES))
    return out


def train(job, data, options, *core_sets):
    """Run one job on each set of cores at the same time, and return their summaries."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [*PACELINE, "train", job, data, *options, "--json", "--out"]
        running = [start([*command, Path(scratch, str(number))], cores) for number, cores in enumerate(core_sets)]
        return [finish(process) for process in running]


def peer_python(name, *requirements):
    """Return the interpreter of a peer's own environment, which is made on first use."""
    home = HERE.parent / ".peers" / name
    if not (home / "ready").exists():
        shutil.rmtree(home, ignore_errors=True)
        venv.create(home, with_pip=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", *requirements], check=True, timeout=3600)
        (home / "ready").touch()
    return home / "bin/python"


def interleave(contenders, rounds):
    """Measure each contender once a round, so that a machine's slow spells fall on all alike."""
    results = {name: [] for name in contenders}
    for number in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
            print(f"round {number + 1}: {name}: {results[name][-1]:,.0f}", flush=True)
    return results


def print_ratio(results, above, below, target=""):
    if above in results and below in results:
        ratios = [top / bottom for top, bottom in zip(results[above], results[below], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{above} / {below}: {statistics.median(ratios):.2f} ({spread}) {target}".rstrip())
