"""A graph as memory-mapped arrays in a folder. Nodes keep the numbers of their input order.

graph.json                       counts, classes, types and digests
ids.json, keys.npy               the user's own ids, and their hashes
offsets.npy, neighbours.npy      for each node, the sources of the edges that end at it
weights, relations, edge_splits  of each edge, if the graph has them
types, featureless               of each node, likewise
labels.npy, splits.npy           each node's label and split, or -1
label_values.npy                 what each label stands for, unless it is a class
owners.npy                       each node's part
part-K/*.npy                     the features of that part's nodes, in their order
arranged/                        the edges as a model sees them, where that differs, and the links to predict
"""

import json
import os
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array, Indices
from paceline.data.graph import matrix
from paceline.data.graph.array_files import mapped
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.node_index import NodeIndex
from paceline.data.graph.topology import Topology
from paceline.data.text_files import changed
from paceline.errors import InputError

SPLITS = ("train", "valid", "test")
ABOUT, ARRANGED = "graph.json", "arranged"


class Graph(Topology):
    def __init__(self, folder: Path, as_listed: bool = False) -> None:
        self.folder = folder
        self._folders = [folder] if as_listed or not (folder / ARRANGED).exists() else [folder / ARRANGED, folder]
        self.about: dict[str, Any] = {}
        for each in reversed(self._folders):
            self.about |= json.loads((each / ABOUT).read_bytes())
        self.width: int = self.about["width"]
        self.labels, self.splits, self.owners = (
            mapped(folder / f"{name}.npy") for name in ("labels", "splits", "owners")
        )
        super().__init__(**{each.name: self.array(each.name) for each in fields(Topology)})

    def array(self, name: str) -> Any:
        """Return None if the graph has no such array."""
        return next((mapped(file) for each in self._folders if (file := each / f"{name}.npy").exists()), None)

    @cached_property
    def listed(self) -> "Graph":
        """The graph with the edges that its files list: none mirrored, and none held out."""
        return Graph(self.folder, as_listed=True)

    @cached_property
    def index(self) -> NodeIndex:
        assert self.keys is not None
        (index := NodeIndex(self.about.get("node_types", ()))).add(self.keys)
        return index

    @cached_property
    def ids(self) -> list[str]:
        return list(json.loads((self.folder / "ids.json").read_bytes()))

    def order_neighbours_by_id(self) -> None:
        """For an aggregator to which their order matters, so that the order of the files' rows does not."""
        ranks = np.empty(self.count, np.int64)
        ranks[sorted(range(self.count), key=lambda node: (len(self.ids[node]), self.ids[node]))] = np.arange(self.count)
        self.neighbours = self.neighbours[np.lexsort((ranks[self.neighbours], targets_of(self.offsets)))]

    def check_unchanged(self) -> None:
        """Some of the arrays are the user's own files, mapped and not copied."""
        for file, stamp in self.about["stamps"].items():
            if _stamp(file) != stamp:
                raise changed(file)

    def nodes_in(self, split: str) -> Indices:
        return np.flatnonzero(self.splits == SPLITS.index(split))

    def links_in(self, split: str) -> Array:
        """Return [links, 3]: each one's source, target and relation."""
        links: Array = self.array(f"links-{split}")
        return links

    def training_rows(self) -> Indices:
        """Return how many of the training rows each node stands for. A link belongs to its source."""
        if "predicted" in self.about:
            return np.bincount(self.links_in("train")[:, 0], minlength=self.count)
        return np.asarray(self.splits == 0, np.int64)

    def has_part(self, part: int) -> bool:
        return (self.folder / f"part-{part}").is_dir()

    def part(self, part: int) -> Matrix:
        """Map a part's features anew, so that the pages read through it are let go with it."""
        if not self.has_part(part):
            raise InputError(
                f"{self.about['source']} lacks part-{part}, whose features this process needs. Copy it there, or run "
                "as many workers as there are parts, each beside its own."
            )
        names = ("values", "columns", "offsets") if self.about["sparse"] else ("values",)
        return matrix.from_arrays({name: mapped(self.folder / f"part-{part}/{name}.npy") for name in names}, self.width)

    def features(self, nodes: Indices) -> Matrix:
        """Read some nodes' features from whichever parts hold them."""
        if self.about["parts"] == 1:
            return matrix.take(self.part(0), nodes)
        owners = self.owners[nodes]
        parts = np.unique(owners).tolist() or [next(filter(self.has_part, range(self.about["parts"])), 0)]
        pieces = [matrix.take(self.part(part), self._places[nodes[owners == part]]) for part in parts]
        return matrix.take(matrix.stack(pieces), owners.argsort(kind="stable").argsort())

    def row_bytes(self, half: bool) -> Indices:
        """Return what each node's features take. Sparse rows are of one size only where their part is absent."""
        value_bytes = 2 if half else 4
        if not self.about["sparse"]:
            return np.full(self.count, self.width * value_bytes)
        counts = np.full(self.count, -(-self.about["values"] // self.count))
        for part in filter(self.has_part, range(self.about["parts"])):
            counts[self.owners == part] = np.diff(self.part(part).indptr)
        index_bytes = 4 if self.about["values"] < 2**31 else 8
        return np.asarray(counts * (value_bytes + index_bytes) + index_bytes)

    @cached_property
    def _places(self) -> Indices:
        """Each node's row within its part."""
        order, sizes = self.owners.argsort(kind="stable"), np.bincount(self.owners)
        places = np.empty(self.count, np.int64)
        places[order] = np.arange(self.count) - np.repeat(sizes.cumsum() - sizes, sizes)
        return places


def linked_stamps(folder: Path) -> dict[str, str]:
    targets = [link.readlink() for link in (*folder.glob("*"), *folder.glob("*/*")) if link.is_symlink()]
    files = [file for target in targets for file in (target.iterdir() if target.is_dir() else [target])]
    return {str(file): _stamp(str(file)) for file in files}


def _stamp(file: str) -> str:
    try:
        status = os.stat(file)
    except OSError:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def save_part(folder: Path, part: int, rows: Matrix) -> None:
    (folder / f"part-{part}").mkdir()
    for name, array in matrix.to_arrays(rows).items():
        np.save(folder / f"part-{part}/{name}.npy", array)


def by_target(sources: Array, targets: Array, count: int, symmetric: bool = False) -> tuple[Indices, Array]:
    """Return the offsets and the neighbours of these edges, each once, and each node's in rising order."""
    pairs = [(sources, targets), (targets, sources)][: 1 + symmetric]
    keys = np.concatenate([(ends.astype(np.int64) << 32) | starts for starts, ends in pairs])
    keys.sort()
    keys = keys[np.concatenate([keys[:1] >= 0, keys[1:] != keys[:-1]])]
    return keys.searchsorted(np.arange(count + 1) << 32), keys.astype(np.int32)


def targets_of(offsets: Indices) -> Array:
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
