"""Kill real processes at random, or with --links cut the links between network namespaces, and compare the bits.

The job trains on synthetic data, under --exact. It runs until it is told to stop, and one undisturbed process then
takes as many steps. --links needs root and iproute2.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import HERE, PACELINE, generate, seconds
from namespaces import bridged

import paceline

# Each job's number of rows, and its options.
JOBS = {
    "ctr": (50_000, ["--hidden", 32, "--batch", 256]),
    "linear": (200_000, ["--batch", 256]),
    "retrieval": (50_000, ["--query", "user_id,history", "--item", "item_id,kind", "--hidden", 32, "--batch", 256]),
    "graph": (20_000, ["--hidden", 32, "--batch", 256]),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--job", choices=[*JOBS, "loop"], default="ctr")
parser.add_argument("--faults", type=int, help="[default: 100 kills, or 10 cuts]")
parser.add_argument("--links", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, help="Keep the runs here.")
options, cluster = parser.parse_known_args()
if options.links and options.job == "loop":
    parser.error("--links cannot be used with a loop.")

HEARTBEAT, PATIENCE = 2, 120
EXACT = {"exact": "true", "threads": 1, "keep_epochs": 2}
TOLERANT = {"checkpoint_every": 50, "max_restarts": 10_000, "heartbeat_timeout": HEARTBEAT, "steps": 10**9}
draws = random.Random(options.seed)


def flags(**settings):
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def job_command(scratch):
    """Return the words after `paceline`, and the cluster to kill processes in."""
    if options.job == "loop":
        return ["run", HERE / "looping.py"], ["--workers", 3]
    rows, model = JOBS[options.job]
    data = generate(options.job, scratch / "rows", rows)
    return ["train", options.job, data, *model], ["--workers", 2, "--servers", 2, *flags(standby=1, replicas=2)]


def lines(path):
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]
    return []


def await_progress(launchers, out):
    began, reached = time.time(), max((line["step"] for line in lines(out / "metrics.jsonl")), default=0)
    while not any(line["step"] > reached for line in lines(out / "metrics.jsonl")):
        if any(each.poll() is not None for each in launchers) or time.time() > began + PATIENCE:
            raise SystemExit(f"FAILED: the job has ended, or hangs. See {out.parent}, which --out keeps.")
        time.sleep(0.05)


def all_are_back(out):
    events = [each["event"] for each in lines(out / "events.jsonl")]
    return len(json.loads((out / "cluster.json").read_text())["processes"]) > events[: events.index("start")].count(
        "join"
    )


def launched(held, scratch, name, *command):
    errors = held.enter_context((scratch / f"{name}.errors").open("w"))
    process = held.enter_context(subprocess.Popen(list(map(str, command)), stderr=errors, stdout=errors))
    held.callback(process.kill)
    return process


def kill_at_random(held, scratch, job):
    """A fifth of the kills come before the job has recovered from the last."""
    out, killed = scratch / "run", set()
    launchers = [launched(held, scratch, "launcher", *PACELINE, *job, "--out", out)]
    while len(killed) < (options.faults or 100):
        if not killed or draws.random() < 0.8:
            await_progress(launchers, out)
        time.sleep(draws.uniform(0, 0.5))
        victim = draws.choice(json.loads((out / "cluster.json").read_text())["processes"])["pid"]
        with suppress(ProcessLookupError):
            os.kill(victim, signal.SIGKILL)
            killed.add(victim)
    return launchers


def cut_links(held, scratch, job):
    """Two workers and a server, each in a namespace. Cuts last from a moment to two heartbeat timeouts."""
    machines, launchers = held.enter_context(bridged(3)), []
    for each in machines:
        command = each.train_command(job[1:], scratch / f"run{each.rank or ''}")
        launchers.append(launched(held, scratch, each.rank, *command))
    for _ in range(options.faults or 10):
        await_progress(launchers, scratch / "run")
        port = f"port{draws.choice([1, 2])}"
        machines[0].run(f"ip link set {port} nomaster")  # Packets vanish, and nobody is told.
        time.sleep(draws.uniform(0.1, 2 * HEARTBEAT))
        machines[0].run(f"ip link set {port} master wire")
    # A member that is still starting again when the job stops would wait for the coordinator until its deadline.
    deadline = time.time() + PATIENCE
    while not all_are_back(scratch / "run"):
        if time.time() > deadline:
            raise SystemExit(f"FAILED: a lost member has not joined again. See {scratch}, which --out keeps.")
        await_progress(launchers, scratch / "run")
    return launchers


with ExitStack() as held:
    scratch = options.out or Path(held.enter_context(tempfile.TemporaryDirectory()))
    command, shape = job_command(scratch)
    shape = cluster or (["--servers", 1] if options.links else shape)
    disturb = cut_links if options.links else kill_at_random
    launchers = disturb(held, scratch, [*command, *shape, *flags(**EXACT, **TOLERANT)])
    await_progress(launchers, scratch / "run")
    launchers[0].terminate()
    statuses = [each.wait(PATIENCE) for each in launchers]
    events, costs = lines(scratch / "run/events.jsonl"), defaultdict(list)
    for each in (each for each in events if each["event"] == "takeover"):
        costs[f"{each['role']}, by {each['by'].rstrip(' 0123456789')}"].append(each["seconds"])
    for name, times in sorted(costs.items()):
        print(f"{name}: {len(times)} times, median {statistics.median(times):.2f} s, at most {max(times):.2f} s")
    steps = next(each["step"] for each in events if each["event"] == "stop")
    seconds(*PACELINE, *command, *flags(**EXACT, steps=steps), "--out", scratch / "alone")
    found, expected = (paceline.load(scratch / name, "last").arrays() for name in ("run", "alone"))
    left = [each["pid"] for each in events if "pid" in each and Path(f"/proc/{each['pid']}/cmdline").exists()]
    if any(found[name].tobytes() != expected[name].tobytes() for name in expected) or left:
        raise SystemExit(
            f"FAILED after {steps:,} steps: {f'processes {left} are left' if left else 'the bits differ'}."
        )
    print(f"The same bits as one undisturbed process after {steps:,} steps. Exit statuses: {statuses}.")
