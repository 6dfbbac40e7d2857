"""The whole command for one pass of FTRL over synthetic text, beside Vowpal Wabbit. Run it on an idle machine."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from harness import CORES, PACELINE, generate, peer_python, print_ratio, run, seconds

ALPHA, BETA, TEST_ROWS = 0.1, 1.0, 200_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    wabbit = [peer_python("vw", "vowpalwabbit==9.11.9"), "-m", "vowpalwabbit", "--quiet", "--loss_function", "logistic"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (text,), (libsvm,), (criteo,) = (
            generate("linear", scratch / format, given.rows, "--format", format, "--files", 1).iterdir()
            for format in ("vw", "libsvm", "criteo")
        )
        (test,) = generate("linear", scratch / "test", TEST_ROWS, "--format", "vw", "--seed", 1).iterdir()
        learning = ["--ftrl", "--ftrl_alpha", ALPHA, "--ftrl_beta", BETA, "-b", 24, "--link", "logistic"]

        def ours(data, *options, **where):
            options = "--epochs", 1, "--alpha", ALPHA, "--beta", BETA, *options
            return lambda out: seconds(*PACELINE, "train", "linear", data, *options, "--out", out, **where)

        contenders = {
            "vw": lambda out: seconds(*wabbit, *learning, "-d", text, "-f", out),
            "paceline": ours(text),
            "batch-1": ours(text, "--batch", 1),
            "one-core": ours(text, cores=CORES[:1]),
            "libsvm": ours(libsvm),
            "criteo": ours(criteo),
            "max-ids": ours(text, "--max-ids", given.rows // 4),  # Under half of the ids that the rows hold.
            "min-count": ours(text, "--min-count", 2),
        }
        speeds = {name: [] for name in contenders}
        for number in range(given.rounds + 1):  # The first round only warms the caches.
            for name, contender in contenders.items():
                speeds[name] += [1 / contender(scratch / f"{name}-{number}")][:number]
        seconds(*wabbit, "-t", "-i", scratch / "vw-0", "-d", test, "-p", scratch / "scores")
        chances, positive = np.loadtxt(scratch / "scores"), [line[0] == "1" for line in test.read_text().splitlines()]
        print(f"vw: held-out log loss {-np.log(np.where(positive, chances, 1 - chances)).mean():.4f}")
        for name in ("paceline", "batch-1"):
            figures = run(*PACELINE, "eval", scratch / f"{name}-0", test, "--json")
            print(f"{name}: held-out log loss {figures['logloss']:.4f} (target: at most 0.002 above vw)")
    print(f"\nMedian seconds, on {given.rows:,} synthetic rows")
    for name, each in speeds.items():
        print(f"{name}: {1 / statistics.median(each):.2f}")
    print("\nRatios of speed: median (least to greatest round)")
    for name in list(contenders)[1:]:
        print_ratio(speeds, name, "vw", "floor 3.5, aim 5" * (name == "paceline"))
    for name in ("max-ids", "min-count"):
        print_ratio(speeds, name, "paceline")


if __name__ == "__main__":
    main()
