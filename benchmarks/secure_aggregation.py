"""What secure aggregation adds to a round of a million parameters and 10 sites, beside Flower's SecAgg+.

Each side runs its coordinator and all its sites in one process, on one core, with next to no training. The figure is
the processor time of a secure round less that of a plain one.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from harness import CORES, HERE, peer_python, print_ratio, processor, run, spread

import paceline
from paceline.config.sources import gather
from paceline.federated.run import federate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sites", type=int, default=10)
parser.add_argument("--length", type=int, default=3, help="Federated rounds in each run.")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

COLUMNS = 100
HIDDEN = (950, 950)


def seconds_a_round(rows, out, **settings):
    marks = []

    def observe(kind, details):
        if kind in ("start", "metrics"):
            marks.append(time.process_time())

    given = {"job": "federated", "data": rows, "hidden": HIDDEN, "clients": options.sites, "threads": 1}
    federate(gather(given | {"rounds": options.length} | settings), out, resume=False, observe=observe)
    return float(np.median(np.diff(marks)))


with tempfile.TemporaryDirectory() as scratch:
    rows, values = Path(scratch, "rows.csv"), np.random.default_rng(0).normal(size=(4 * options.sites, COLUMNS))
    header = ",".join([*(f"x{number}" for number in range(COLUMNS)), "label"])
    np.savetxt(rows, np.column_stack([values, np.arange(len(values)) % 2]), "%.3g", ",", header=header, comments="")
    seconds_a_round(rows, Path(scratch, "warm"))  # A first run compiles.
    parameters = sum(each.size for each in paceline.load(Path(scratch, "warm")).arrays().values())
    print(f"{parameters:,} parameters and {options.sites} sites, on {processor()}")
    flower, added = peer_python("flower", "flwr==1.42.0"), defaultdict(list)
    for number in range(options.rounds):
        times = {
            "paceline": {
                name: seconds_a_round(rows, Path(scratch, f"{name}-{number}"), secure_aggregation=name == "secure")
                for name in ("plain", "secure")
            },
            "Flower": run(
                "taskset",
                "-c",
                CORES[0],
                flower,
                HERE / "peers/flower_secagg.py",
                parameters,
                options.sites,
                options.length,
            ),
        }
        for name, own in times.items():
            added[name].append(own["secure"] - own["plain"])
            print(f"{name}: a plain round {own['plain']:.2f} s, a secure one {own['secure']:.2f} s", flush=True)
    for name, own in added.items():
        print(f"{name} adds {spread(own)} s")
    print_ratio(added, "paceline", "Flower", "target at most 0.5")
