"""The examples that a model trains on or is scored on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.federated.rows import ClientRows, classes_of, inputs_of


@dataclass(frozen=True)
class Examples:
    """Either arrays read from files, or `indices` into the data set named `source` of the user's job."""

    inputs: Floats | None
    labels: Indices | None
    groups: Array | None = None
    source: str = "data"
    indices: Indices | None = None
    weights: Floats | None = None

    @classmethod
    def of(cls, rows: ClientRows, features: dict[str, Any]) -> "Examples":
        return cls(inputs_of(rows, features), classes_of(rows, features), rows.groups, weights=rows.weights)

    def __len__(self) -> int:
        return len(next(each for each in (self.labels, self.indices) if each is not None))

    def label_weights(self, classes: int) -> list[float]:
        assert self.labels is not None
        return list(np.bincount(self.labels, self.weights, classes).astype(float).tolist())
