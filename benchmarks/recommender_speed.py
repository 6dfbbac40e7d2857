"""Several labels and regression against one label; and DIN, two towers and a user's tower against plain PyTorch.

paceline reads synthetic CSV files, and PyTorch has the same rows as tensors. Each has one core, and they take turns.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from harness import CORES, HERE, PACELINE, Timed, print_ratio, processor, take_turns

PEER = HERE / "peers" / "torch_recommenders.py"
SIZES = {"user": 50_000, "item": 20_000, "kind": 50, "site": 2000, "hour": 24, "device": 200}
LABELS, HISTORY, BATCH = ["clicked", "bought", "stars"], 20, 512
TASKS = {
    "one label": ["--label", "clicked", "--ignore", "bought,stars"],
    "three labels": ["--label", ",".join(LABELS), "--task", "binary,binary,regression"],
    "regression": ["--label", "stars", "--task", "regression", "--ignore", "clicked,bought"],
}


def write_rows(folder, rows):
    rng = np.random.default_rng(0)
    ids = np.stack([(rng.random(rows) ** 3 * size).astype(int) for size in SIZES.values()], 1)
    ids[:, 2] = ids[:, 1] % SIZES["kind"]
    history = (rng.random((rows, HISTORY)) ** 3 * SIZES["item"]).astype(int)
    stars = (3 + np.sin(ids[:, 0]) + np.cos(ids[:, 1]) + rng.normal(0, 1, rows)).round(1)
    with open(folder / "rows.csv", "w") as file:
        print(*SIZES, "history", *LABELS, sep=",", file=file)
        for own, items, score in zip(ids.tolist(), history.tolist(), stars.tolist(), strict=True):
            cells = [f"x{each}" for each in own]
            print(
                *cells,
                "|".join(f"x{each}" for each in items),
                int(score > 3),
                int(score > 5),
                score,
                sep=",",
                file=file,
            )
    firsts = np.cumsum([0, *SIZES.values()])
    np.savez(folder / "rows.npz", ids=ids + firsts[:-1], history=history + firsts[1], labels=np.float32(stars > 3))


def comparisons(folder, linear_epochs):
    """Yield each comparison's contenders, with the one to divide by first."""

    def ours(job, *options, epochs=1):
        out = Path(tempfile.mkdtemp(dir=folder))
        command = [*PACELINE, "train", job, folder / "rows.csv", "--epochs", epochs, *options, "--out", out, "--json"]
        return Timed(command, CORES[:1], out)

    def theirs(name):
        return Timed([sys.executable, PEER, name, folder / "rows.npz", BATCH], CORES[:1])

    clicks, history = [*TASKS["one label"], "--batch", BATCH], ["--sequence", "history:item"]
    yield lambda: {f"ctr, {name}": ours("ctr", *options, "--batch", BATCH) for name, options in TASKS.items()}
    yield lambda: {f"linear, {name}": ours("linear", *options, epochs=linear_epochs) for name, options in TASKS.items()}
    yield lambda: {"PyTorch's DIN": theirs("din"), "DIN": ours("ctr", *clicks, *history, "--model", "din")}
    towers = ["--query", "user,history", "--item", "item,kind", *history, "--batch", BATCH]
    yield lambda: {"PyTorch's two towers": theirs("towers"), "two towers": ours("retrieval", *towers)}
    yield lambda: {"PyTorch's tower": theirs("tower"), "a user's tower": ours("ctr", *clicks, "--model", PEER)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=int, nargs="*", help="The comparisons to run, from 0.")
    given = parser.parse_args()
    print(f"On one core of {processor()}, with {given.rows:,} synthetic rows.")
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(Path(scratch), given.rows)
        for number, start in enumerate(comparisons(Path(scratch), 5)):
            results = defaultdict(list)
            for _ in range(given.rounds if given.only is None or number in given.only else 0):
                for name, speed in take_turns({name: (0.3, [each]) for name, each in start().items()}).items():
                    results[name].append(speed)
            for name in [*results][1:]:
                print_ratio(results, name, next(iter(results)), f"at {np.median(results[name]):,.0f} rows a second")


if __name__ == "__main__":
    main()
