"""Numbers as categories: each falls in a bucket, and a model learns each bucket by itself."""

import math

import numpy as np

from paceline.arrays import Array
from paceline.kernels.jit import compiled

SMALL = 1024  # Most counts lie below this, and a table of their buckets spares a search.

_MOST_BUCKETS = 64


def fit_edges(sample: Array, rows: int) -> list[float]:
    """Cut between values, into buckets of similar weight. The more `rows` there are to learn them from, the more.

    A value weighs the root of its count, so that a column which is nearly always 0 still gets many.
    """
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    wanted = int(min(_MOST_BUCKETS, max(4, (rows * counts.sum() / max(1, len(sample))) ** 0.5 / 10)))
    cuts = np.arange(1, len(values))
    if len(values) > max(wanted, 16):
        weights = np.sqrt(counts).cumsum()
        cuts = np.unique(weights.searchsorted(np.arange(1, wanted) * weights[-1] / wanted).clip(1))
    edges: list[float] = (values[cuts - 1] / 2 + values[cuts] / 2).tolist()
    return edges


def bucket_tables(edges: list[list[float]] | None, columns: int) -> tuple[Array, Array]:
    """Return the edges as `bucket` takes them, and the buckets of the whole numbers below SMALL."""
    padded = np.full((columns, 0 if edges is None else _MOST_BUCKETS), np.inf)
    for column, own in enumerate(edges or ()):
        padded[column, : len(own)] = own
    return padded, _small_buckets(padded)


@compiled
def bucket(edges: Array, column: int, number: float) -> int:
    """With no edges: quarters up to 2, and beyond that the whole part of the squared logarithm."""
    if not edges.shape[1]:
        size = abs(number)
        return 2 * (int(4 * size) if size <= 2 else 9 + int(math.log(size) ** 2)) + (number < 0)
    below, stride = 0, _MOST_BUCKETS // 2
    while stride:
        below += stride * (edges[column, np.uint64(below + stride - 1)] <= number)
        stride >>= 1
    return below


@compiled
def _small_buckets(edges: Array) -> Array:
    buckets = np.empty((len(edges), SMALL), np.uint8)
    for column in range(len(edges)):
        for number in range(SMALL):
            buckets[column, number] = bucket(edges, column, float(number))
    return buckets
