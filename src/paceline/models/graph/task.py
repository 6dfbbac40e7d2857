"""What the step loop asks of a task. A task's rows are nodes or links, numbered within their split."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from paceline.arrays import Array, Floats, Indices
from paceline.metrics.scores import Scores

OutputsOf = Callable[[Indices], Floats]  # The model's outputs for distinct nodes.


class GraphTask(Protocol):
    results: int  # How many values `gradient` gives for each row.

    def count(self, split: str) -> int: ...

    def anchors(self, split: str, rows: Indices) -> Array:
        """Return the node whose owner should compute each row."""

    def hidden(self, batch: Indices) -> Indices:
        """Return the edges that carry no message in the step of this whole batch, in rising order."""

    def seeds(self, step: int, rows: Indices) -> tuple[Indices, Any]:
        """Return the distinct nodes whose outputs these training rows need, and what else `gradient` does."""

    def gradient(
        self, values: Mapping[str, Any], outputs: Floats, rest: Any
    ) -> tuple[Floats, Floats, dict[str, Floats]]:
        """Return the rows' results, and the summed loss's gradients for the outputs and for the task's own tensors."""

    def training_scores(self, rows: Indices, results: Floats) -> Scores: ...

    def scores(self, values: Mapping[str, Any], outputs_of: OutputsOf, split: str, rows: Indices) -> Scores: ...
