"""Small graphs for the tests. `python tests/graphs.py NAME` stores a partition of one, for each new format version."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from scipy import sparse
from support import train as train_job
from support import write

from paceline.cli.main import paceline as command_line

STORED_PARTITIONS = Path(__file__).with_name("stored_partitions")
SMALL = {"job": "graph", "hidden": 12, "batch": 40, "epochs": 2, "fanouts": (4, 3)}


def awkward(folder, count=120, *, is_sparse=False, seed=0):
    """String ids, one-way edges, a hub, a loop, and isolated nodes at the end. Returns the edges and the features."""
    random = np.random.default_rng(seed)
    labels, linked = random.integers(3, size=count), count - 5
    edges = {*map(tuple, random.integers(linked, size=(3 * count, 2)).tolist()), (7, 7)}
    edges = np.array(sorted(edges | {(node, 0) for node in range(1, linked, 2)}))
    features = (random.standard_normal((count, 9)) + np.eye(3, 9)[labels]).astype(np.float32)
    splits = ["train", "train", "train", "valid", "test"]
    write(
        folder / "nodes.csv", ["node,label,split", *(f"n{n},{'abc'[labels[n]]},{splits[n % 5]}" for n in range(count))]
    )
    write(folder / "edges.csv", ["source,target", *(f"n{source},n{target}" for source, target in edges)])
    if is_sparse:
        features *= random.random(features.shape) < 0.2
        sparse.save_npz(folder / "features.npz", sparse.coo_matrix(features))
    else:
        np.save(folder / "features.npy", features)
    return edges, features, labels


def train(data, out, **settings):
    return train_job(data, out, base=SMALL, **settings)


def said(*words):
    """Run a command in this process, and return the lines of its output."""
    return CliRunner().invoke(command_line, [*map(str, words)], catch_exceptions=False).stdout.splitlines()


def shop(folder, seed=0):
    """Users with no features, and items whose ids are users' too. Each mostly buys and views within one of 3 tastes.

    Returns the edges as (source's type, source, name, target's type, target, weight).
    """
    random, edges = np.random.default_rng(seed), {}
    for name, kind, count in (("buys", "item", 330), ("views", "item", 90), ("follows", "user", 50)):
        for source, other in random.integers(30, size=(count, 2)).tolist():
            target = other // 3 * 3 + (source if random.random() < 0.95 else other) % 3
            edges["user", source, name, kind, target] = int(random.integers(1, 4))
    users = [f"{node},user,{'abc'[node % 3]},," for node in range(30)]
    items = [f"{node},item,,{random.normal() + node % 3:.2f},{'xy'[node % 2]}" for node in range(30)]
    write(folder / "nodes.csv", ["node,type,label,price,brand", *users, *items])
    edges = [(*edge, weight) for edge, weight in edges.items()]
    write(
        folder / "edges.csv", ["source_type,source,type,target_type,target,w", *(",".join(map(str, e)) for e in edges)]
    )
    return edges


def store_partition(name):
    """It has types, repeated ids, weights, links with their own splits, and nodes with no features."""
    nodes = ["node,type,price", "0,user,", "1,user,", "0,item,1.5", "1,item,4.5", "2,item,9.5"]
    edges = ["source,target,type,w,split", "0,0,user:buys:item,2,train", "1,1,user:buys:item,3,train"]
    edges += ["0,2,user:buys:item,1,valid", "1,2,user:buys:item,5,test", "0,1,user:follows:user,4,"]
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "nodes.csv"), nodes)
        write(Path(folder, "edges.csv"), edges)
        options = ["--task", "link", "--typed", "--edge-weight", "w", "--speeds", "1,1"]
        print(*said("partition", folder, *options, "--out", STORED_PARTITIONS / name), sep="\n")


if __name__ == "__main__":
    store_partition(sys.argv[1])
