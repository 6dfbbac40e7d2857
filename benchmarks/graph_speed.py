"""An epoch of GraphSAGE on a synthetic power-law graph, beside PyTorch Geometric; and what 4 workers hold."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import CORES, PACELINE, Timed, generate, keep_splits, print_ratio, run, take_turns
from pyg import peer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--nodes", type=int, default=1_000_000)
parser.add_argument("--fraction", type=float, default=0.1, help="Of the training nodes, which are 60 in 100.")
parser.add_argument("--rounds", type=int, default=2)
options = parser.parse_args()


with tempfile.TemporaryDirectory() as scratch:
    graph, out, results = (
        generate("graph", Path(scratch, "graph"), options.nodes),
        Path(scratch, "run"),
        defaultdict(list),
    )
    keep_splits(graph, valid="", test="")
    job = [*PACELINE, "train", "graph", graph, "--hidden", 128, "--fanouts", "25,10", "--batch", 1024]
    job += ["--dropout", 0.2, "--epochs", 1, "--fraction", options.fraction, "--json"]
    report = run(*job, "--workers", 4, "--threads", 1, "--out", Path(scratch, "four"))["partition"]
    held = [(part["feature_bytes"] + part["cache_bytes"]) / report["feature_bytes"] for part in report["parts"]]
    print(
        f"4 workers hold {', '.join(f'{each:.1%}' for each in held)} of the features; {report['cut']:.1%} of edges cut"
    )
    for _ in range(options.rounds):
        for threads in sorted({1, min(2, len(CORES))}):
            cores, theirs = CORES[:threads], peer("pyg_sage.py", graph, options.fraction, threads)
            contenders = {
                f"paceline on {threads}": (0.5, [Timed([*job, "--threads", threads, "--out", out], cores, out)]),
                f"PyG on {threads}": (1, [Timed(theirs, cores)]),
            }
            for name, speed in take_turns(contenders).items():
                results[name].append(speed)
                print(f"{name}: {speed:,.0f} nodes a second", flush=True)
    for threads in (1, 2):
        print_ratio(results, f"paceline on {threads}", f"PyG on {threads}", "aim 8")
