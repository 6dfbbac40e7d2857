"""How much sooner two cores are than one, with default settings, on synthetic rows and nodes and an idle machine."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import CORES, PACELINE, generate, processor, run, spread
from namespaces import train_across, veth_pair

ALONE, APART, LINK, OLD_BATCH = "one process", "two separate jobs", "2 workers over TCP", "one process, batch 1000"
WORKERS, THREADS = ["--workers", 2, "--threads", 1], ["--threads", 2]
# Each shape's options, with its floor and its aim. Two jobs side by side show what the two cores can give at most.
SHAPES = {
    "ctr": {
        "2 workers": (WORKERS, 1.6, 1.8),
        "2 workers, 2 servers": ([*WORKERS, "--servers", 2], 1.5, 1.7),
        "2 threads": (THREADS, 1.6, 1.8),
        LINK: (["--threads", 1], 1.4, 1.7),
        APART: (["--threads", 1], None, None),
        OLD_BATCH: (["--threads", 1, "--batch", 1000], None, None),  # The first release's default.
    },
    "graph": {"2 workers": (WORKERS, 1.6, 1.8), "2 threads": (THREADS, 1.6, 1.8)},
    "linear": {"2 workers": (WORKERS, 1.2, 1.6), "2 threads": (THREADS, None, None)},
}


def pinned(job, out, cores):
    return run("taskset", "-c", ",".join(map(str, cores)), *PACELINE, "train", *job, "--out", out, "--json")


def measured(shape, job, folder):
    """Return the summary's seconds, the whole command's, and the held-out log loss."""
    began, out = time.perf_counter(), folder / "run"
    if shape == LINK:
        with veth_pair("10gbit") as machines:
            summaries = [train_across(machines, job, out, CORES[:2])]
    elif shape == APART:
        with ThreadPoolExecutor() as pool:
            summaries = list(pool.map(lambda core: pinned(job, f"{out}{core}", [core]), CORES[:2]))
    else:
        summaries = [pinned(job, out, CORES[: 1 if shape in (ALONE, OLD_BATCH) else 2])]
    whole = (time.perf_counter() - began) / len(summaries)
    shutil.rmtree(folder)
    return 1 / sum(1 / each["seconds"] for each in summaries), whole, summaries[0]["test"]["logloss"]


def compare(name, data, shapes, rounds, scratch):
    """One process runs first and last in each round, so that a drift of the machine's speed mostly cancels."""
    results, ratios = defaultdict(list), defaultdict(list)
    for number in range(rounds):
        order = [*list(shapes)[:: -1 if number % 2 else 1], ALONE]
        for shape in [ALONE] * (not number) + order:
            options = ["--threads", 1] if shape == ALONE else shapes[shape][0]
            results[shape].append(found := measured(shape, [name, *data, *options], scratch / "runs"))
            print(f"  {name}, {shape}: {found[0]:.1f} s, whole {found[1]:.1f} s, log loss {found[2]:.5f}", flush=True)
        alone = [statistics.fmean(each) for each in zip(*results[ALONE][-2:], strict=True)]
        for shape in shapes:
            ratios[shape].append([one / two for one, two in zip(alone[:2], results[shape][-1], strict=False)])
    lines = []
    for shape, runs in results.items():
        seconds, whole, loss = map(statistics.median, zip(*runs, strict=True))
        line = f"{name}, {shape}: {seconds:.1f} s, whole command {whole:.1f} s, log loss {loss:.4f}"
        if shape != ALONE:
            of_steps, of_commands = zip(*ratios[shape], strict=True)
            line += f"; {spread(of_steps)} times as fast, whole command {spread(of_commands)}"
            if floor := shapes[shape][1]:
                line += f"; floor {floor}{' MISSED' * (statistics.median(of_steps) < floor)}, aim {shapes[shape][2]}"
        lines.append(line)
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--nodes", type=int, default=300_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--skip", nargs="+", default=[], metavar="SHAPE")
    given, lines = parser.parse_args(), []
    if os.geteuid() and LINK not in given.skip:
        print(f"Network namespaces need root, so {LINK!r} is left out.")
        given.skip.append(LINK)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        rows = [generate("ctr", scratch / "rows", given.rows)] if set(given.jobs) - {"graph"} else []
        rows += ["--test", generate("ctr", scratch / "test", given.rows // 10, "--seed", 1)]
        for name in given.jobs:
            data = [generate("graph", scratch / "graph", given.nodes)] if name == "graph" else rows
            small = generate("graph" if name == "graph" else "ctr", scratch / f"small-{name}", 2000)
            for number, options in enumerate((THREADS, WORKERS, [*WORKERS, "--set", "allreduce=true"])):  # Compile.
                pinned([name, small, "--steps", 4, *options], scratch / f"warm-{name}-{number}", CORES[:2])
            shapes = {shape: each for shape, each in SHAPES[name].items() if shape not in given.skip}
            lines += compare(name, data, shapes, given.rounds, scratch)
    print(f"\nAgainst one process on one core of {processor()}: median (least to greatest round)", *lines, sep="\n")


if __name__ == "__main__":
    main()
