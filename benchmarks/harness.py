"""What the benchmarks share: synthetic rows, pinned runs, peers' environments, and ratios with their spread."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

from paceline.machine import ONE_LIBRARY_THREAD

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.

HERE = Path(__file__).resolve().parent
PACELINE = [sys.executable, "-m", "paceline"]
CORES = sorted(os.sched_getaffinity(0))


def run(*command):
    """Run a command to its end, and return the JSON on its last line."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=7200)
    if done.returncode:
        raise SystemExit(f"{' '.join(done.args)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def seconds(*command, cores=CORES[:2], timeout=7200):
    """Return how long a whole command takes on these cores."""
    pinned, began = ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)], time.perf_counter()
    subprocess.run(pinned, check=True, capture_output=True, timeout=timeout)
    return time.perf_counter() - began


def generate(job, out, rows, *options):
    run(*PACELINE, "data", "generate", job, "--rows", rows, *options, "--out", out, "--json")
    return out


def keep_splits(graph, **renamed):
    """Rename a generated graph's splits, so that no scoring follows what is timed."""
    text = (graph / "nodes.csv").read_text()
    for old, new in renamed.items():
        text = text.replace(f",{old}\n", f",{new}\n")
    (graph / "nodes.csv").write_text(text)


class Timed:
    """A pinned process that prints `rows` and `seconds`, and `began` unless it is a paceline run in `out`."""

    def __init__(self, command, cores, out=None):
        self._out, self._output = out, tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdout=self._output,
            stderr=self._output,
            env=os.environ | ONE_LIBRARY_THREAD,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
            process_group=0,
        )
        self.signal(signal.SIGSTOP)

    def signal(self, number):
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def rows_per_second(self, turns):
        result = self.result(turns)
        return result["rows"] / result["seconds"]

    def result(self, turns):
        """Return what it printed. Its `seconds` count only the part of the timed span in which it was its turn."""
        self._output.seek(0)
        lines = self._output.read().splitlines()
        if self.process.returncode:
            raise SystemExit("\n".join([f"{' '.join(self.process.args)} failed:", *lines]))
        result = json.loads(next(line for line in reversed(lines) if line.startswith("{")))
        if self._out:
            events = map(json.loads, (self._out / "events.jsonl").read_text().splitlines())
            result["began"] = next(event["time"] for event in events if event["event"] == "start")
            shutil.rmtree(self._out)
        began, ended = result["began"], result["began"] + result["seconds"]
        return result | {"seconds": sum(max(0, min(stop, ended) - max(start, began)) for start, stop in turns)}


def take_turns(contenders):
    """Return each contender's rows a second."""
    turns = run_in_turns(contenders)
    return {name: sum(each.rows_per_second(turns[name]) for each in group) for name, (_, group) in contenders.items()}


def run_in_turns(contenders, after_turn=lambda name: None):
    """Return the start and stop of each contender's turns. A contender is the seconds of its turn, and its processes.

    A shared machine's speed drifts by more than the differences being measured. So the contenders run
    in short turns, each alone while the others are stopped, and all meet the same drift.
    """
    turns = {name: [] for name in contenders}
    everyone = [each for _, group in contenders.values() for each in group]
    try:
        while any(each.process.poll() is None for each in everyone):
            for name, (seconds, group) in contenders.items():
                if any(each.process.poll() is None for each in group):
                    start = time.time()
                    for each in group:
                        each.signal(signal.SIGCONT)
                    while time.time() < start + seconds and any(each.process.poll() is None for each in group):
                        time.sleep(0.05)
                    for each in group:
                        each.signal(signal.SIGSTOP)
                    turns[name].append((start, time.time()))
                    after_turn(name)
    finally:
        for each in everyone:
            each.signal(signal.SIGKILL)
    return turns


def peer_python(name, *requirements, bare=(), same_torch=False):
    """Return the interpreter of a peer's own environment, which is made on first use.

    `bare` packages come without their dependencies. With `same_torch`, it borrows this environment's PyTorch.
    """
    home = HERE.parent / ".peers" / name
    if not (home / "ready").exists():
        shutil.rmtree(home, ignore_errors=True)
        venv.create(home, with_pip=True)
        for arguments in filter(None, (requirements, bare and ("--no-deps", *bare))):
            subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", *arguments], check=True, timeout=3600)
        (home / "ready").touch()
    if same_torch:
        (next(home.glob("lib/*/site-packages")) / "torch.pth").write_text(sysconfig.get_path("purelib"))
    return home / "bin/python"


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_ratio(results, above, below, target=""):
    if above in results and below in results:
        ratios = [top / bottom for top, bottom in zip(results[above], results[below], strict=True)]
        print(f"{above} / {below}: {spread(ratios)} {target}".rstrip())


def processor():
    names = (
        line.partition(":")[2].strip() for line in Path("/proc/cpuinfo").read_text().splitlines() if "name" in line
    )
    return next(names, "an unnamed processor")
