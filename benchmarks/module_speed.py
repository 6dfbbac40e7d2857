"""A user's MLP beside the plain loop and DistributedDataParallel, on synthetic rows. Run it on an idle machine."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from harness import CORES, HERE, PACELINE, Timed, print_ratio, take_turns

JOB = HERE / "peers/torch_mlp.py"


def contenders(scratch):
    def ours(name, cores, *options):
        options = ["--batch", 512, "--threads", 1, "--device", "cpu", *options, "--json", "--out", scratch / name]
        return 0.3, [Timed([*PACELINE, "train", JOB, *options], cores, scratch / name)]

    def plain(workers):
        commands = ([sys.executable, JOB, rank, workers, scratch / "meeting"] for rank in range(workers))
        return 0.3, [Timed(command, CORES[:workers]) for command in commands]

    return {
        "plain loop": plain(1),
        "one process": ours("alone", CORES[:1]),
        "DistributedDataParallel": plain(2),
        "all-reduce": ours("gloo", CORES[:2], "--workers", 2),
        "ring": ours("ring", CORES[:2], "--workers", 2, "--set", "collective=ring"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    results = {}
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as scratch:
            for name, speed in take_turns(contenders(Path(scratch))).items():
                results.setdefault(name, []).append(speed)
    for name, speeds in results.items():
        print(f"{name}: {statistics.median(speeds):,.0f} synthetic rows a second")
    print_ratio(results, "one process", "plain loop", "target 0.95")
    print_ratio(results, "all-reduce", "DistributedDataParallel", "target 0.95")
    print_ratio(results, "ring", "DistributedDataParallel")


if __name__ == "__main__":
    main()
