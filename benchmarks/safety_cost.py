"""What replicas and background checkpoints cost the click model on synthetic rows. Run it on an idle machine."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import CORES, PACELINE, Timed, generate, print_ratio, take_turns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=500_000)
parser.add_argument("--every", type=int, default=200, help="Steps between checkpoints.")
parser.add_argument("--rounds", type=int, default=2)
options = parser.parse_args()

CLUSTER, SAVING = ["--workers", 2, "--servers", 2, "--balance", "off"], ["--checkpoint-every", options.every]
VARIANTS = {
    "2x2": CLUSTER,
    "2x2 with replicas": [*CLUSTER, "--set", "replicas=2"],
    "2x2 with checkpoints": [*CLUSTER, *SAVING],
    "one process": [],
    "one process with checkpoints": SAVING,
}

with tempfile.TemporaryDirectory() as scratch:
    job = [*PACELINE, "train", "ctr", generate("ctr", Path(scratch, "rows"), options.rows), "--batch", 1000, "--json"]
    job += ["--epochs", 1, "--set", "heartbeat_timeout=60"]  # Each is stopped while the others take their turns.
    results = defaultdict(list)
    for _ in range(options.rounds):
        outs = {name: Path(scratch, str(number)) for number, name in enumerate(VARIANTS)}
        timed = {
            name: (0.5, [Timed([*job, *VARIANTS[name], "--out", out], CORES[:2], out)]) for name, out in outs.items()
        }
        for name, speed in take_turns(timed).items():
            results[name].append(speed)
            print(f"{name}: {speed:,.0f} rows a second", flush=True)
    print_ratio(results, "2x2 with replicas", "2x2", "target 0.8")
    for shape in ("2x2", "one process"):
        print_ratio(results, f"{shape} with checkpoints", shape, "target 0.95")
