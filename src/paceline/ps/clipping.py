"""The global norm of a step's gradient, from terms that do not depend on where the parameters lie."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from paceline.arrays import Array, Ids, on_host
from paceline.embedding.shards import LOGICAL_SHARDS, logical_shards
from paceline.errors import PacelineError

FACTOR = "the clipping factor"  # Its name among the numbers that a check compares.


def dense_terms(sums: Mapping[str, Any], scale: float) -> dict[str, Array]:
    """Floats in PyTorch's tensors are measured on their device. Fixed point must give the same bits on any."""
    norms = {
        name: each.norm()
        for name, each in sums.items()
        if not isinstance(each, np.ndarray) and each.is_floating_point()
    }  # All are started before any is read, since reading waits for a GPU.
    squares = {
        name: float(norms[name]) ** 2 if name in norms else np.square(on_host(each), dtype=np.float64).sum()
        for name, each in sums.items()
    }
    return {name: np.array([square * scale**2]) for name, square in squares.items()}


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
