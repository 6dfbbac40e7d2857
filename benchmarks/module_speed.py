"""Users' models beside a plain loop, DistributedDataParallel and a DataLoader, on synthetic rows.

Run it on an idle machine. The language model needs transformers, and downloads distilgpt2.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import CORES, HERE, PACELINE, Timed, print_ratio, processor, run_in_turns

JOB = HERE / "peers/torch_jobs.py"
BATCHES = {"mlp": 512, "uneven": 2048, "language": 8, "slow items": 32}
DDP = "DistributedDataParallel"
RATIOS = {
    "mlp": [("one process", "plain loop"), ("job", DDP), ("loop", DDP)],
    "language": [("job", DDP), ("loop", DDP)],
    "slow items": [("one process", "plain loop")],
    "uneven": [("job", DDP)],
}


def start(work, name, scratch):
    """Return a contender's processes, which are stopped."""
    out = scratch / name

    def job(cores, *options):
        options = ["--arg", f"work={work}", "--batch", BATCHES[work], "--device", "cpu", *options]
        return [Timed([*PACELINE, "train", JOB, *options, "--json", "--out", out], cores, out)]

    def peer(workers, cores):
        commands = (
            [sys.executable, JOB, work, "--peer", rank, workers, scratch / "meeting"] for rank in range(workers)
        )
        return [Timed(command, cores) for command in commands]

    alone = CORES[:2] if work == "slow items" else CORES[:1]
    return {
        "plain loop": lambda: peer(1, alone),
        "one process": lambda: job(alone, "--threads", 1),
        DDP: lambda: peer(2, CORES[:2]),
        "job": lambda: job(CORES[:2], "--workers", 2),
        "loop": lambda: [Timed([*PACELINE, "run", JOB, "--workers", 2, work, "--loop", out], CORES[:2], out)],
    }[name]()


def speed(group, turns):
    return sum(each.rows_per_second(turns) for each in group)


def in_turns(work, names, scratch, seconds):
    contenders = {name: (seconds, start(work, name, scratch)) for name in names}
    turns = run_in_turns(contenders)
    return {name: speed(group, turns[name]) for name, (_, group) in contenders.items()}


def on_uneven_workers(name, scratch):
    """Each worker has a core, and the second shares its own with two busy processes."""
    group = start("uneven", name, scratch)
    try:
        for each in group:
            each.signal(signal.SIGCONT)
        pids = [each.process.pid for each in group] if name == DDP else workers_of(scratch / name, group[0])
        for pid, core in zip(pids, CORES, strict=False):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), [core])
        with busy(CORES[1], 2):
            for each in group:
                each.process.wait(600)
    finally:
        for each in group:
            each.signal(signal.SIGKILL)
    return speed(group, [(0, time.time())])


def workers_of(run, launcher):
    while not (run / "cluster.json").exists() and launcher.process.poll() is None:
        time.sleep(0.005)
    return [
        each["pid"] for each in json.loads((run / "cluster.json").read_text())["processes"] if each["role"] == "worker"
    ]


@contextmanager
def busy(core, count):
    command = ["taskset", "-c", str(core), sys.executable, "-S", "-c", "while True: pass"]
    processes = [subprocess.Popen(command) for _ in range(count)]
    try:
        yield
    finally:
        for each in processes:
            each.kill()
            each.wait()


def measure(work, scratch):
    names = list(dict.fromkeys(name for pair in RATIOS[work] for name in pair))
    if work == "uneven":
        return {name: on_uneven_workers(name, scratch) for name in names}
    if work == "slow items":  # A process that is stopped would go on sleeping, so these run one after the other.
        return {name: in_turns(work, [name], scratch, 600)[name] for name in names}
    return in_turns(work, names, scratch, 1.0 if work == "language" else 0.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", choices=RATIOS, action="append")
    options = parser.parse_args()
    print(processor())
    for work in options.work or RATIOS:
        results = {}
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as scratch:
                for name, found in measure(work, Path(scratch)).items():
                    results.setdefault(name, []).append(found)
        print(f"== {work}")
        for name, speeds in results.items():
            print(f"{name}: {statistics.median(speeds):,.1f} synthetic rows a second")
        for pair in RATIOS[work]:
            print_ratio(results, *pair)


if __name__ == "__main__":
    main()
