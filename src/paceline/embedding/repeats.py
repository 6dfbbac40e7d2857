"""Summing the rows of ids that come more than once."""

from collections.abc import Sequence

import numpy as np

from paceline.arrays import Array, Floats, Ids
from paceline.embedding.index import distinct
from paceline.kernels.jit import compiled
from paceline.kernels.runs import add_scaled


def summed_by_id(gradients: Sequence[tuple[Ids, Array]]) -> tuple[Ids, Array]:
    """Return the distinct ids, and the sum of each one's rows."""
    ids, places = distinct(np.concatenate([ids for ids, _ in gradients]))
    if len(gradients) == 1 and len(ids) == len(places):
        return gradients[0]
    total = np.zeros((len(ids), gradients[0][1].shape[1]), gradients[0][1].dtype)
    for _, sums in gradients:
        add_rows(total, places[: len(sums)], sums)
        places = places[len(sums) :]
    return ids, total


def add_rows(total: Array, places: Array, sums: Array) -> None:
    if total.dtype == sums.dtype == np.float32 and total.flags.c_contiguous:
        _add_floats(total, places, np.ascontiguousarray(sums))
    else:
        _add_any(total, places, sums)


@compiled
def _add_floats(total: Floats, places: Array, sums: Floats) -> None:
    out, values, width = np.int64(total.ctypes.data), np.int64(sums.ctypes.data), sums.shape[1]
    for at in range(len(places)):
        add_scaled(out + np.int64(places[at]) * total.strides[0], values + 4 * width * at, 1, width)


@compiled
def _add_any(total: Array, places: Array, sums: Array) -> None:
    for at in range(len(places)):
        place = np.uint64(places[at])
        for column in range(sums.shape[1]):
            total[place, column] += sums[at, column]
