"""How well the graph job's defaults learn links and classes: `graph_quality.py DATA`, a folder with cora and movies."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import paceline
from paceline.metrics.ranking import auc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--cases", nargs="+", default=["links", "classes", "movies"])
options = parser.parse_args()


def trained(graph, scratch, seed, **settings):
    summary = paceline.train("graph", graph, out=scratch / "run", seed=seed, threads=1, quiet=True, **settings)
    return summary, paceline.load(scratch / "run")


def links(scratch, seed):
    """A tenth of Cora's links are taken out of its files, and scored against as many pairs that have none."""
    cora, random = options.data / "cora", np.random.default_rng(seed)
    edges, ids = pd.read_csv(cora / "edges.csv"), pd.read_csv(cora / "nodes.csv").node.to_numpy()
    once = edges[edges.source < edges.target].sample(frac=1, random_state=seed)
    hidden, linked = once[: len(once) // 10], set(zip(edges.source, edges.target, strict=True))
    drawn = [(one, other) for one, other in random.choice(ids, (2 * len(hidden), 2)) if one != other]
    unlinked = pd.DataFrame([each for each in drawn if each not in linked][: len(hidden)], columns=once.columns)
    (graph := scratch / "graph").mkdir()
    for name in ("nodes.csv", "features.npz"):
        shutil.copyfile(cora / name, graph / name)
    once[len(hidden) :].to_csv(graph / "edges.csv", index=False)
    scores = trained(graph, scratch, seed, task="link")[1].predict_pairs(graph, pd.concat([hidden, unlinked]))
    return auc(scores, np.arange(len(scores)) < len(hidden))


def classes(scratch, seed):
    return trained(options.data / "cora", scratch, seed, model="gcn")[0]["test"]["accuracy"]


def movies(scratch, seed):
    """The mean over users of the share of their test movies that are among their 50 best unseen ones."""
    train, test = (pd.read_parquet(options.data / f"movies/{split}.parquet") for split in ("train", "test"))
    users = pd.DataFrame({"node": train.user_id.unique(), "type": "user"})
    films = train.drop_duplicates("movie_id").rename(columns={"movie_id": "node"})[["node", "genres", "year"]]
    graph = {"nodes": pd.concat([users, films.assign(type="movie")])}
    graph["edges"] = train[["user_id", "movie_id"]].set_axis(["source", "target"], axis=1)
    near = trained(graph, scratch, seed, task="link", typed=True)[1].nearest_nodes(graph, 50)
    offered = set(zip(near["node"], near["nearest"], strict=True))
    found = pd.Series([pair in offered for pair in zip(test.user_id, test.movie_id, strict=True)], test.user_id)
    return found.groupby(level=0).mean().mean()


for case in options.cases:
    figures = []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            figures.append(globals()[case](Path(folder), seed))
    print(f"{case}: {np.mean(figures):.3f} ({min(figures):.3f} to {max(figures):.3f})", flush=True)
