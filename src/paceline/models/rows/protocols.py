"""What a job that reads rows of text provides: a parser, a model and its parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.data.lines import Lines
from paceline.data.records import Records
from paceline.ps.layout import ModelSpec, Values
from paceline.ps.ledger import Slice
from paceline.ps.shard import Shard
from paceline.transport.message import Message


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

    def sightings(self) -> dict[str, Array]:
        """Return how many of the rows hold each of each table's ids. Only --min-count asks."""
        raise NotImplementedError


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
    def logits(self, batch: Any, rows: slice) -> Floats: ...


class RowJob(Protocol):
    spec: ModelSpec
    # Work is not split over threads below this many rows each.
    rows_per_thread: int
    counts_nonzero: bool  # Whether the summary tells how many of the tables' values are not zero.
    negative_rate: float  # The share of negative rows that its training data kept.

    def initial_values(self) -> dict[str, Floats]: ...

    def parse(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> Batch: ...

    def network(self, values: Values, piece: Slice | None = None) -> RowNetwork:
        """Return the model that learns from this slice or, given none, the one that scores."""


@runtime_checkable
class StepBlockModel(Protocol):
    """A job whose steps are so light that one process takes many of them in one compiled call."""

    def parse_steps(self, records: Records, lines: Lines, batch: int, *, skip_bad: bool) -> Batch: ...

    def take_steps(self, shard: Shard, steps: Any) -> Floats:
        """Step the shard's parameters, and return the logits that the rows had before their steps."""

    def steps_to_arrays(self, steps: Any) -> dict[str, Array]: ...

    def steps_from_message(self, message: Message) -> Batch:
        """Refuse arrays that compiled code could not safely follow."""
