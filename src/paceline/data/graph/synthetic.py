"""A synthetic graph with power-law degrees. A node's class shows faintly in its features, and in its neighbours'."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from paceline.data.graph import matrix
from paceline.data.graph.store import SPLITS, by_target, targets_of

_CLASSES, _WIDTH, _LINKS = 8, 100, 10
_COMMUNITY_NODES, _WITHIN_COMMUNITY = 2000, 0.7
_SIGNAL = 0.12


def write_graph(out: Path, count: int, seed: int) -> list[Path]:
    """Every link is listed both ways, and the split is 60, 20 and 20 in a hundred."""
    random = np.random.default_rng([seed, 1])
    communities = min(count, _CLASSES * -(-count // (_CLASSES * _COMMUNITY_NODES)))
    # Node n is in community n % communities, and its expected degree falls as a power of n.
    ends = (count * random.random((2, count * _LINKS)) ** 2.5).astype(np.int64)
    within = ends[1] // communities * communities + ends[0] % communities
    ends[1] = np.where((random.random(len(within)) < _WITHIN_COMMUNITY) & (within < count), within, ends[1])
    places = random.permutation(count)
    ends = places[ends[:, ends[0] != ends[1]]]
    labels = places.argsort() % communities % _CLASSES
    offsets, sources = by_target(ends[0], ends[1], count, symmetric=True)
    splits = np.array(SPLITS)[np.searchsorted([0.6, 0.8], random.permutation(count) / count, "right")]
    tables = {
        "nodes.csv": {"node": np.arange(count), "label": labels, "split": splits},
        "edges.csv": {"source": sources, "target": targets_of(offsets)},
    }
    for name, columns in tables.items():
        with (out / name).open("wb") as file:
            file.write(",".join(columns).encode() + b"\n")
            csv.write_csv(pa.table(columns), file, csv.WriteOptions(include_header=False, quoting_style="none"))
    centres = _SIGNAL * np.random.default_rng(0).standard_normal((_CLASSES, _WIDTH), np.float32)
    features = np.lib.format.open_memmap(out / "features.npy", "w+", np.float32, (count, _WIDTH))
    for span in matrix.chunks(count, _WIDTH):
        features[span] = centres[labels[span]] + random.standard_normal((span.stop - span.start, _WIDTH), np.float32)
    features.flush()
    return [out / name for name in (*tables, "features.npy")]
