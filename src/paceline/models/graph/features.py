"""The features that one process holds, and how it comes by the others."""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.graph import matrix
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.sampling import Block
from paceline.data.graph.store import Graph
from paceline.embedding.index import distinct
from paceline.errors import InputError
from paceline.models.graph import kernels

_MAPPED_BYTES = 256 << 20

# Returns these distinct nodes' rows in an order of its own, and that order.
Fetch = Callable[[Indices], tuple[Matrix, Indices]]


@dataclass(frozen=True)
class FeatureTransform:
    """What is done to features before the model sees them. It is stored with the model."""

    normalize: bool = False
    half: bool = False
    mean: tuple[float, ...] = ()
    spread: tuple[float, ...] = ()

    def apply(self, rows: Matrix) -> Matrix:
        values = matrix.values_of(rows)
        if self.normalize and matrix.is_sparse(rows):
            lengths = np.sqrt(matrix.with_values(rows, values.astype(np.float64) ** 2).sum(axis=1))
            values = (values / np.repeat(lengths, np.diff(rows.indptr))).astype(np.float32)
        elif self.normalize:
            spread = np.array(self.spread, np.float32)
            values = (values - np.array(self.mean, np.float32)) / np.where(spread > 0, spread, np.float32(1))
        if self.half:
            if (largest := np.abs(values).max(initial=0)) > np.finfo(np.float16).max:
                raise InputError(
                    f"A feature is {largest:g}, beyond half precision. Add --normalize, or leave --half-features out."
                )
            values = values.astype(np.float16).view(np.uint16)
        return matrix.with_values(rows, values)


class Features:
    """`slots` gives each node's row in `held`, or -1. With none, every node has the row of its own number."""

    def __init__(self, held: Matrix, slots: Array | None = None, fetch: Fetch | None = None, own: int = 0) -> None:
        """The first `own` rows are this process's part, and the rest its cache."""
        self.held, self._slots, self._fetch, self._own = held, slots, fetch, own

    @classmethod
    def whole(cls, graph: Graph, form: FeatureTransform) -> "Features":
        if graph.about["parts"] == 1 and not (form.normalize or form.half):
            return cls(graph.part(0))
        return cls(loaded(graph, np.arange(graph.count), form, 0, scratch))

    def rows(self, nodes: Indices, counts: Counter[str]) -> Matrix:
        places, fetched = self._locate(nodes, counts)
        if not fetched.shape[0]:
            return matrix.widened(matrix.take(self.held, places))
        here = places < self.held.shape[0]
        order = np.where(here, here.cumsum() - 1, places - self.held.shape[0] + here.sum())
        return matrix.widened(matrix.take(matrix.stack([matrix.take(self.held, places[here]), fetched]), order))

    def joined(self, nodes: Indices, offsets: Indices, neighbours: Indices, counts: Counter[str]) -> Floats:
        """Return `kernels.joined` of dense rows, without ever copying the neighbours' own."""
        places, fetched = self._locate(np.concatenate([nodes, neighbours]), counts)
        return kernels.joined((self.held, fetched), places[: len(nodes)], Block(offsets, places[len(nodes) :]))

    def _locate(self, nodes: Indices, counts: Counter[str]) -> tuple[Indices, Matrix]:
        """Return the nodes' places among the rows held and, after those, the rows that had to be fetched."""
        if self._slots is None:
            return nodes, self.held[:0]
        places = self._slots.take(nodes).astype(np.int64)
        missing = np.flatnonzero(places < 0)
        counts.update(cache_hits=int(np.count_nonzero(places >= self._own)), cache_misses=len(missing))
        if not len(missing):
            return places, self.held[:0]
        assert self._fetch is not None
        absent, among = distinct(nodes.take(missing).view(np.uint64))
        fetched, order = self._fetch(absent.view(np.int64))
        counts["feature_bytes"] += matrix.nbytes(fetched)
        rows = np.empty(len(order), np.int64)
        rows[order] = np.arange(len(order)) + self.held.shape[0]
        places[missing] = rows.take(among)
        return places, fetched


def loaded(
    graph: Graph, nodes: Indices, form: FeatureTransform, spare: int, empty: Callable[..., Array] = np.empty
) -> Matrix:
    """Read these nodes' features a stretch at a time. Dense ones get `spare` more rows."""
    if graph.about["sparse"]:
        return form.apply(graph.features(nodes))
    rows = empty((len(nodes) + spare, graph.width), np.uint16 if form.half else np.float32)
    for span in matrix.chunks(graph.count, graph.width):
        start, stop = nodes.searchsorted([span.start, span.stop])
        rows[start:stop] = form.apply(graph.features(nodes[start:stop]))
    return rows


def scratch(shape: tuple[int, int], dtype: type = np.float32) -> Array:
    """Return an empty array. A large one lies in a nameless file, so that it may exceed the memory."""
    if shape[0] * shape[1] * np.dtype(dtype).itemsize < _MAPPED_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def slots_of(nodes: Indices, count: int) -> Array:
    slots = np.full(count, -1, np.int32)
    slots[nodes] = np.arange(len(nodes))
    return slots
