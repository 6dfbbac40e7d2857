"""How much sooner two cores are than one, with default settings, on synthetic rows and nodes and an idle machine."""

import argparse
import os
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from harness import CORES, PACELINE, Timed, generate, processor, run, run_in_turns, spread
from namespaces import veth_pair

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


def started(shape, job, out, held):
    """Return the seconds of a shape's turn, such that all end at about the same time, and its stopped commands."""
    if shape == LINK:
        machines = held.enter_context(veth_pair("10gbit"))
        commands = [each.train_command([*job, "--json"], Path(f"{out}-{each.rank}")) for each in machines]
    else:
        commands = [[*PACELINE, "train", *job, "--json", "--out", f"{out}-{n}"] for n in range(1 + (shape == APART))]
    on_one_core = shape in (ALONE, APART, LINK, OLD_BATCH)
    cores = [[core] for core in CORES] if on_one_core else [CORES[:2]]
    group = [Timed(command, cores[n], Path(f"{out}-{n}")) for n, command in enumerate(commands)]
    return 1.3 if on_one_core and shape != LINK else 0.8, group


def measured(name, data, shapes, in_turns, scratch):
    """Return each shape's `seconds`, its whole command's, and its held-out log loss."""
    options, turns, found = {ALONE: ["--threads", 1]} | {shape: each[0] for shape, each in shapes.items()}, {}, {}
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        contenders = {
            shape: started(shape, [name, *data, *own], folder / str(number), held)
            for number, (shape, own) in enumerate(options.items())
        }
        for together in [contenders] if in_turns else [{shape: (3600, each[1])} for shape, each in contenders.items()]:
            turns |= run_in_turns(together)
        for shape, (_, group) in contenders.items():
            summaries = [each.result(turns[shape]) for each in group[: 1 + (shape == APART)]]
            whole = sum(stop - start for start, stop in turns[shape]) / len(summaries)
            found[shape] = 1 / sum(1 / each["seconds"] for each in summaries), whole, summaries[0]["test"]["logloss"]
            print(f"  {name}, {shape}:", "{:.1f} s, whole {:.1f} s, log loss {:.5f}".format(*found[shape]), flush=True)
    return found


def compare(name, rounds):
    results, ratios, shapes = defaultdict(list), defaultdict(list), SHAPES[name]
    for found in rounds:
        for shape, figures in found.items():
            results[shape].append(figures)
            ratios[shape].append([one / two for one, two in zip(found[ALONE][:2], figures, strict=False)])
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
    parser.add_argument("--one-by-one", action="store_true", help="Take no turns, on a machine that keeps its speed.")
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
            in_turns = not given.one_by_one
            lines += compare(name, [measured(name, data, shapes, in_turns, scratch) for _ in range(given.rounds)])
    print(f"\nAgainst one process on one core of {processor()}: median (least to greatest round)", *lines, sep="\n")


if __name__ == "__main__":
    main()
