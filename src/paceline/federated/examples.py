"""The examples that a model trains on or is scored on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.federated.encoding import ModelInputs, inputs_of, targets_of
from paceline.federated.rows import ClientRows
from paceline.federated.settings import FederatedSettings


@dataclass(frozen=True)
class Examples:
    """Either arrays read from files, or `indices` into the data set named `source` of the user's job."""

    inputs: ModelInputs | None
    labels: Array | None  # Classes by number, or the numbers to predict.
    groups: Array | None = None
    source: str = "data"
    indices: Indices | None = None
    weights: Floats | None = None
    skipped: int = 0

    @classmethod
    def of(cls, rows: ClientRows, features: dict[str, Any], settings: FederatedSettings) -> "Examples":
        inputs, labels = inputs_of(rows, features, settings), targets_of(rows, features)
        return cls(inputs, labels, rows.groups, weights=rows.weights, skipped=rows.skipped)

    def __len__(self) -> int:
        return len(next(each for each in (self.labels, self.indices) if each is not None))

    def label_weights(self, classes: int) -> list[float]:
        assert self.labels is not None
        return list(np.bincount(self.labels, self.weights, classes).astype(float).tolist())


ClientData = ClientRows | Examples


@dataclass(frozen=True)
class LocalData:
    """All that one client has: its training rows, and its own valid or test rows."""

    train: ClientData
    held_out: dict[str, ClientRows]


def examples_of(data: ClientData, features: dict[str, Any], settings: FederatedSettings) -> Examples:
    return Examples.of(data, features, settings) if isinstance(data, ClientRows) else data


def describe(data: ClientData, settings: FederatedSettings) -> dict[str, Any]:
    """Return what a client reports about its data before the first round."""
    return data.describe(settings) if isinstance(data, ClientRows) else {"rows": len(data), "units": len(data)}
