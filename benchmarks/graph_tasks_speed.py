"""Link prediction, and a user's own layers, beside PyTorch Geometric: on one thread, and a synthetic graph."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import CORES, PACELINE, Timed, generate, keep_splits, print_ratio, take_turns
from pyg import peer

LAYERS = """
from torch_geometric.nn import {0}

def model(shape):
    return [{0}(shape.inputs, shape.hidden), {0}(shape.hidden, shape.outputs)]
"""
CASES = ["links:25", "links:25,10", "SAGEConv", "GCNConv", "GATConv"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--nodes", type=int, default=200_000)
parser.add_argument("--steps", type=int, default=30, help="About how many are timed. One hop gets five times as many.")
parser.add_argument("--rounds", type=int, default=1)
parser.add_argument("--cases", nargs="+", default=CASES, help="links:FANOUTS, or the name of a layer.")
options = parser.parse_args()


def commands(case, graph):
    """Return paceline's flags, and the peer's command."""
    rows = options.steps * 1024
    if case.startswith("links:"):
        fanouts = case.removeprefix("links:")
        fraction = min(1, rows * (1 if "," in fanouts else 5) / (10 * options.nodes))
        flags = ["--task", "link", "--link-split", "0,0", "--fanouts", fanouts, "--fraction", fraction]
        return flags, peer("pyg_links.py", graph, fraction, fanouts)
    (file := graph.with_name(f"{case}.py")).write_text(LAYERS.format(case))
    fraction = min(1, rows / (0.6 * options.nodes))
    flags = ["--model", file, "--fanouts", "25,10", "--dropout", 0.2, "--fraction", fraction]
    return flags, peer("pyg_layers.py", graph, fraction, file)


with tempfile.TemporaryDirectory() as scratch:
    graph, out = generate("graph", Path(scratch, "graph"), options.nodes), Path(scratch, "run")
    keep_splits(graph, valid="", test="")
    job = [*PACELINE, "train", "graph", graph, "--hidden", 128, "--batch", 1024, "--epochs", 1, "--threads", 1]
    results = defaultdict(list)
    for case in options.cases * options.rounds:
        flags, theirs = commands(case, graph)
        contenders = {
            f"paceline, {case}": (0.5, [Timed([*job, *flags, "--json", "--out", out], CORES[:1], out)]),
            f"PyG, {case}": (1, [Timed(theirs, CORES[:1])]),
        }
        for name, speed in take_turns(contenders).items():
            results[name].append(speed)
            print(f"{name}: {speed:,.0f} {'links' if 'links' in case else 'nodes'} a second", flush=True)
    for case in options.cases:
        print_ratio(results, f"paceline, {case}", f"PyG, {case}")
