"""Summing the rows of ids that come more than once."""

from collections.abc import Sequence

import numpy as np

from paceline.arrays import Array, Ids
from paceline.embedding.index import distinct
from paceline.kernels.jit import compiled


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


@compiled
def add_rows(total: Array, places: Array, sums: Array) -> None:
    for at in range(len(places)):
        place = np.uint64(places[at])
        for column in range(sums.shape[1]):
            total[place, column] += sums[at, column]
