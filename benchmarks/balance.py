"""Balancing two workers that have a core each. The second is emulated as slower, or shares with two busy loops."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from harness import CORES, PACELINE, generate, keep_splits, print_ratio

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--jobs", nargs="+", default=["graph", "ctr"])
parser.add_argument("--loads", nargs="+", default=["slowed", "contended", "equal", "midway"])
parser.add_argument("--rounds", type=int, default=3)
options, more = parser.parse_known_args()

ROWS, BATCH, STEPS = 300_000, 4096, 70
UNBALANCED = {"graph": ["--partition", "equal"], "ctr": ["--balance", "off"]}


def busy_loops():
    pin = lambda: os.sched_setaffinity(0, CORES[1:2])  # noqa: E731
    return [subprocess.Popen([sys.executable, "-c", "while True: pass"], preexec_fn=pin) for _ in range(2)]


def pin_workers(launcher, pinned):
    with suppress(psutil.Error):
        for child in psutil.Process(launcher.pid).children(recursive=True):
            if (name := child.name()).startswith("worker") and name not in pinned:
                for thread in child.threads():
                    os.sched_setaffinity(thread.id, [CORES[int(name[6:])]])
                pinned.add(name)


def steps_done(out):
    with suppress(OSError, IndexError, ValueError):
        return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    return 0


def measured(command, out, load):
    loops, pinned = busy_loops() if load == "contended" else [], set()
    command = command + ["--set", "slowdown=1,3"] * (load == "slowed")
    launcher = subprocess.Popen(
        list(map(str, [*command, *more, "--out", out])), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        while launcher.poll() is None and (len(pinned) < 2 or (load == "midway" and steps_done(out) < STEPS // 3)):
            pin_workers(launcher, pinned) if len(pinned) < 2 else None
            time.sleep(0.05)
        loops += busy_loops() if load == "midway" else []
        summary = json.loads(launcher.communicate(timeout=1800)[0])
    finally:
        for process in (launcher, *loops):
            process.kill()
            process.wait()
    if "error" in summary:
        raise SystemExit(summary["error"])
    events = map(json.loads, (out / "events.jsonl").read_text().splitlines())
    summary["changes"] = [(each["step"], each["shares"][1]) for each in events if each["event"] == "rebalance"]
    shutil.rmtree(out)
    return summary


with tempfile.TemporaryDirectory() as scratch:
    for job in options.jobs:
        data = generate(job, Path(scratch, job), ROWS)
        if job == "graph":
            keep_splits(data, valid="train", test="train")
        command = [
            *PACELINE,
            "train",
            job,
            data,
            "--batch",
            BATCH,
            "--steps",
            STEPS,
            "--workers",
            2,
            "--threads",
            1,
            "--json",
        ]
        for load in options.loads:
            seconds, imbalances, ideals = defaultdict(list), [], []
            for turn in range(options.rounds):
                for name in ["unbalanced", "balanced"][:: 1 if turn % 2 else -1]:
                    summary = measured(command + UNBALANCED[job] * (name == "unbalanced"), Path(scratch, "run"), load)
                    seconds[name].append(summary["seconds"])
                    busy = [each["compute_seconds"] + each["reading_seconds"] for each in summary["workers"]]
                    if name == "balanced":
                        imbalances.append(summary["imbalance"])
                    else:
                        ideals.append(1 - 2 * min(busy) / sum(busy))
                    print(
                        f"  {name}: {summary['seconds']:.1f} s, imbalance {summary['imbalance']:.1%}",
                        summary["changes"],
                        flush=True,
                    )
            print(f"{job}, {load}: imbalance {median(imbalances):.1%}, at most {max(imbalances):.1%}")
            print_ratio(seconds, "balanced", "unbalanced", f"of the time; the ideal saving is {median(ideals):.0%}")
