"""A parsed slice, and the model that computes its gradients on several threads."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices


@dataclass(frozen=True)
class Batch:
    """The good rows of a slice. Each job adds its own features."""

    positions: Indices  # within the slice, rising; a skipped row leaves a gap
    labels: Floats
    ids: dict[str, Ids]  # each table's distinct ids
    weights: Floats | None = field(default=None, kw_only=True)  # None if every row weighs 1
    groups: Ids | None = field(default=None, kw_only=True)  # Each row's --group, hashed. None if there is none.

    def __len__(self) -> int:
        return len(self.positions)

    def every_weight(self) -> Floats:
        return np.ones(len(self), np.float32) if self.weights is None else self.weights


class RowGradients(NamedTuple):
    """A gradient before repeats are summed: values[i] is for places[i]."""

    places: Array  # among the batch's distinct ids
    values: Floats


Gradient = Floats | RowGradients


class Differentiable(Protocol):
    """A model at one step's values. Several threads call it at once, each for its own rows."""

    def gradients(self, batch: Any, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        """Fill `logits[rows]`, and yield the summed loss's gradients, always in the same order."""


class RowNetwork(Differentiable, Protocol):
    """A `Differentiable` that can also score rows without computing gradients."""

    def logits(self, batch: Any, rows: slice) -> Floats: ...
