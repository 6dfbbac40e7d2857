"""Exact search for the items whose vectors have the largest products with each query's."""

import numpy as np

from paceline.arrays import Floats, Indices
from paceline.kernels.jit import borrowing, inlined

_QUERIES, _ITEMS = 256, 8192  # A block of their products stays in the cache.


def top_k(queries: Floats, items: Floats, k: int) -> tuple[Indices, Floats]:
    """Return [queries, k] places among the items, best first, and their scores. Of equal items, the earlier wins.

    With fewer than k items, it returns them all.
    """
    shape = len(queries), min(k, len(items))
    places, scores = np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32)
    for first in range(0, len(queries) if shape[1] else 0, _QUERIES):
        rows = slice(first, first + _QUERIES)
        for start in range(0, len(items), _ITEMS):
            _keep_best(queries[rows] @ items[start : start + _ITEMS].T, start, places[rows], scores[rows])
    order = np.lexsort((places, -scores))
    return np.take_along_axis(places, order, 1), np.take_along_axis(scores, order, 1)


@inlined
def _is_worse(places: Indices, scores: Floats, row: int, one: int, other: int) -> bool:
    is_tie = scores[row, one] == scores[row, other]
    return bool(places[row, one] > places[row, other] if is_tie else scores[row, one] < scores[row, other])


@borrowing
def _keep_best(products: Floats, start: int, places: Indices, scores: Floats) -> None:
    """Each row of `scores` is a heap with its worst item first."""
    size = scores.shape[1]
    for row in range(len(products)):
        worst = scores[row, 0]
        for item in range(products.shape[1]):
            score = products[row, item]
            if score > worst:
                at = 0
                while 2 * at + 1 < size:
                    child = 2 * at + 1
                    child += child + 1 < size and _is_worse(places, scores, row, child + 1, child)
                    if scores[row, child] >= score:
                        break
                    scores[row, at], places[row, at], at = scores[row, child], places[row, child], child
                scores[row, at], places[row, at] = score, start + item
                worst = scores[row, 0]
