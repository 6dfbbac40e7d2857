"""The cost model's link term, against a link between two network namespaces whose rate is limited. It needs root.

Each shape runs on the bare link and on limited ones. The model predicts what the limit adds to a step.
"""

import argparse
import tempfile
from pathlib import Path

from harness import CORES, generate
from namespaces import train_across, veth_pair

from paceline.experiments.cost_model import CostModel, NetworkLink
from paceline.experiments.figures import of_step

BATCH = 1024
SHAPES = {"one worker and one server": ["--servers", 1], "two workers": []}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gigabits", type=float, nargs="+", default=[1.0, 0.2])
parser.add_argument("--steps", type=int, default=40, help="in each of two epochs, of which the second is timed")
given = parser.parse_args()


def step_on(rate, job, out):
    with veth_pair(rate) as machines:
        return of_step(train_across(machines, job, out, CORES[:2]))


with tempfile.TemporaryDirectory() as scratch:
    data = generate("ctr", Path(scratch, "rows"), given.steps * BATCH)
    for shape, options in SHAPES.items():
        job = ["ctr", data, "--batch", BATCH, "--epochs", 2, "--threads", 1, "--balance", "off", *options]
        bare, workers = step_on(None, job, Path(scratch, f"{shape}")), 2 - bool(options)
        model = CostModel.fit({workers: bare})
        for gigabits in given.gigabits:
            seconds = step_on(f"{gigabits}gbit", job, Path(scratch, f"{shape}-{gigabits}"))["seconds"]
            predicted = bare["seconds"] + model.sending(workers, NetworkLink(gigabits, 0))
            print(
                f"{shape}, {gigabits:g} Gbit/s (emulated): a step takes {1e3 * seconds:.1f} ms, and "
                f"{1e3 * bare['seconds']:.1f} with no limit. The model says {1e3 * predicted:.1f}: "
                f"{predicted / seconds - 1:+.0%}",
                flush=True,
            )
