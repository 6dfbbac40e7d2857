"""A synthetic shop's log, with a label of every kind, and small models of it."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute
from pyarrow import csv

import paceline
from paceline.config.sources import gather
from paceline.ps.layout import Layout
from paceline.ps.ledger import Slice
from paceline.ps.shard import Shard
from paceline.ps.store import LocalStore
from paceline.runs.prepare import prepare
from paceline.trainer.job_type import step_job

LABELS = {"clicked": "binary", "stars": "regression", "size": "multiclass", "chance": "soft", "bought": "binary"}
SEVERAL = {"label": "clicked,stars,size,bought", "task": "binary,regression,multiclass,binary"}
TOWERS = {"query": "user,history,country", "item": "item,tags,price", "sequence": "history:item"}
SMALL = {
    "ctr": {"hidden": (16, 8), "embedding_dim": 4},
    "linear": {},
    "retrieval": {"embedding_dim": 8, "vector_dim": 8},
}

TOWER = """
import torch
from torch import nn

class Tower(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.register_buffer("gain", torch.tensor(1.5))
        width = shape.fields * shape.dim + shape.numbers
        self.layers = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, shape.outputs))

    def forward(self, embeddings, numbers):
        return self.layers(torch.cat([embeddings.flatten(1), numbers], 1)) * self.gain

def model(shape):
    return Tower(shape)
"""


def shop(rows, seed=0, items=40):
    """A user mostly picks items of one shelf. `bought` is known only after a click."""
    rng = np.random.default_rng(seed)
    user = rng.integers(20, size=rows)
    picks = np.where(rng.random((rows, 6)) < 0.8, user[:, None] % 4, rng.integers(4, size=(rows, 6)))
    picks += 4 * rng.integers(items // 4, size=picks.shape)
    item, country = picks[:, 0], rng.integers(3, size=rows)
    score = 2 * np.sin(item) + np.cos(user) + (country == 0)
    chance = 1 / (1 + np.exp(-2 * score))
    clicked = rng.random(rows) < chance
    return pa.table(
        {
            "user": [f"u{each}" for each in user],
            "item": [f"i{each}" for each in item],
            "tags": [[f"shelf{each % 4}", f"brand{each % 7}"][: 1 + each % 2] for each in item],
            "price": 1.5 + item % 9,
            "history": [
                [f"i{each}" for each in own[1 : 1 + length]]
                for own, length in zip(picks, rng.integers(6, size=rows), strict=True)
            ],
            "country": np.array(["NO", "SE", "DK"])[country],
            "clicked": clicked.astype(int),
            "stars": (300 + 50 * score + rng.normal(0, 10, rows)).round(),
            "size": np.array(["Small", "Medium", "Large"])[np.digitize(score, [-0.7, 1.2])],
            "chance": chance.round(3),
            "bought": pa.array(np.where(np.cos(item) > 0, "yes", "no"), mask=~clicked),
        }
    )


def as_csv(table, path):
    lists = {
        name: pa.compute.binary_join(table[name], "|") for name in ("tags", "history") if name in table.schema.names
    }
    csv.write_csv(pa.table({name: lists.get(name, table[name]) for name in table.schema.names}), path)
    return path


def settings_for(job, **given):
    """The labels that are not asked for are no features either."""
    if "from_" in given:
        return {"threads": 1, "device": "cpu"} | given
    small = {name: each for name, each in SMALL[job].items() if name != "hidden" or "." not in str(given.get("model"))}
    if job == "retrieval":
        return TOWERS | small | {"threads": 1, "device": "cpu", "batch": 64} | given
    given = {"label": "clicked"} | given
    others = [name for name in LABELS if name not in given["label"].split(",")]
    return (
        small | {"threads": 1, "device": "cpu", "batch": 64} | given | {"ignore": [*others, *given.get("ignore", ())]}
    )


def trained(job, data, out, **given):
    paceline.train(job, data, out=out, quiet=True, **settings_for(job, **given))
    return paceline.load(out)


def stepped(job, data, folder, cuts, steps=3, **given):
    """Return the state after some steps, each computed in slices between these shares of the batch."""
    folder.mkdir()
    setup = prepare(gather({"job": job, "data": data} | settings_for(job, **given)), folder, folder, None, False, str)
    training = step_job(setup.settings).training(setup, "cpu")
    learner, shard = training.learner(alone=False), Shard(Layout(training.spec, 1), 0)
    for part in training.initial_parts():
        shard.load(part)
    for step in range(steps):
        size = setup.plan().size(step)
        for start, stop in pairwise(cuts):
            piece, store = Slice(step, int(start * size), int(stop * size), size), LocalStore(shard)
            store.request(piece, (batch := learner.parse(learner.read(piece))).ids)
            learner.learn(store, piece, batch)
    learner.close()
    found = {name: block.copy() for name, block in shard.optimiser.blocks.items()}
    for part in shard.parts():
        for name, (ids, rows) in part.tables.items():
            found |= {f"{name}.ids": np.sort(ids), f"{name}.rows": rows[ids.argsort()]}
    return found
