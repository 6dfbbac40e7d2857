"""The global norm of a step's gradient, from terms that do not depend on where the parameters lie."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from paceline.arrays import Array, Ids
from paceline.embedding.shards import LOGICAL_SHARDS, logical_shards
from paceline.errors import PacelineError

FACTOR = "the clipping factor"  # Its name among the numbers that a check compares.


def dense_term(sums: Any, scale: float) -> Array:
    # A PyTorch tensor is measured on its own device. Under --exact there are only numpy arrays.
    square = np.square(sums, dtype=np.float64).sum() if isinstance(sums, np.ndarray) else float(sums.norm()) ** 2
    return np.array([square * scale**2])


def table_terms(ids: Ids, sums: Array, scale: float) -> Array:
    """Return the squared norm within each logical shard, summed in order of id so that no layout changes it."""
    order = ids.argsort()
    squares = np.square(sums[order], dtype=np.float64).sum(axis=1) * scale**2
    return np.bincount(logical_shards(ids[order]), squares, LOGICAL_SHARDS).astype(np.float64)


def clipped_share(terms: Iterable[Mapping[str, Array]], most: float) -> float:
    """Return the factor of torch.nn.utils.clip_grad_norm_. An exact sum makes the terms' order irrelevant."""
    norm = math.sqrt(math.fsum(term for own in terms for array in own.values() for term in array.tolist()))
    if not math.isfinite(norm):
        raise PacelineError("Training has diverged: the gradient is no longer finite. Lower the learning rate.")
    return min(1.0, most / (norm + 1e-6))
