"""Test figures with default settings, over several seeds: `quality.py JOB TRAIN [--test TEST] [more of train's]`."""

import argparse
import statistics
import tempfile

from harness import PACELINE, run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("job", "train"):
        parser.add_argument(name)
    parser.add_argument("--seeds", type=int, default=5)
    given, options = parser.parse_known_args()
    command = [*PACELINE, "train", given.job, given.train, *options, "--json"]
    with tempfile.TemporaryDirectory() as scratch:
        tests = [run(*command, "--seed", seed, "--out", f"{scratch}/{seed}")["test"] for seed in range(given.seeds)]
    for name in (name for name in ("accuracy", "auc", "logloss") if name in tests[0]):
        figures = [test[name] for test in tests]
        print(f"{name}: mean {statistics.mean(figures):.4f} ({min(figures):.4f} to {max(figures):.4f})")


if __name__ == "__main__":
    main()
