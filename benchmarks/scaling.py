"""The scaling experiment on emulated workers: `scaling.py [GRAPH]`, by default on a synthetic graph and rows."""

import argparse
import json
import tempfile
from pathlib import Path

from harness import HERE, PACELINE, run

DESIGNS = {
    "graph": [HERE.parent / "examples/scaling.toml"],
    "ctr": [HERE / "scaling_ctr.toml"],
    "ctr-sockets": [HERE / "scaling_ctr.toml", "--set", "shared_memory=false"],  # As separate machines would talk.
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("graph", nargs="?")
parser.add_argument("--designs", nargs="+", default=list(DESIGNS), choices=list(DESIGNS))
given, more = parser.parse_known_args()

for name in given.designs:
    with tempfile.TemporaryDirectory() as scratch:
        data, out = ["--data", given.graph] if name == "graph" and given.graph else [], Path(scratch, "out")
        run(*PACELINE, "experiment", *DESIGNS[name], *data, *more, "--out", out, "--json")
        scaling = json.loads((out / "results.json").read_text())["scaling"]
    print(f"{name}, with every worker emulated at 1/{scaling['pace']} of its speed; the floor on 8 is 80%")
    for row in scaling["runs"]:
        print(
            f"  {row['workers']} workers: {row['step_seconds']:.3f} s a step, efficiency {row['efficiency']:.0%}, "
            f"the model's error {row['model_error']:+.0%} ({row['used_to']})"
        )
    rows = (row for row in scaling["projected"]["runs"] if row["workers"] <= 64)
    print("  Projected speed-up:", ", ".join(f"{row['speed_up']:.2f} on {row['workers']}" for row in rows), flush=True)
