"""What the step loop needs from a job: a parser, a model and its parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from paceline.arrays import Floats, Ids, Indices
from paceline.data.lines import Lines
from paceline.data.records import Records
from paceline.ps.layout import ModelSpec, Values


@dataclass(frozen=True)
class Batch:
    """The good rows of a slice. Each job adds its own features."""

    positions: Indices  # within the slice, rising; a skipped row leaves a gap
    labels: Floats
    ids: dict[str, Ids]  # each table's distinct ids

    def __len__(self) -> int:
        return len(self.positions)


class RowGradients(NamedTuple):
    """A table's gradient before repeats are summed: values[i, j * dim : (j + 1) * dim] is for places[i, j]."""

    places: Indices  # among the batch's distinct ids
    values: Floats


Gradient = Floats | RowGradients


class Network(Protocol):
    """A model at one step's values. Several threads call it at once, each for its own rows."""

    def logits(self, batch: Any, rows: slice) -> Floats: ...

    def gradients(self, batch: Any, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        """Fill `logits[rows]`, and yield the summed loss's gradients, always in the same order."""


class Job(Protocol):
    spec: ModelSpec
    # Work is not split over threads below this many rows each.
    rows_per_thread: int

    def initial_values(self) -> dict[str, Floats]: ...

    def parse(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> Batch: ...

    def network(self, values: Values, *, training: bool) -> Network: ...
