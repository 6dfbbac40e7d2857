"""Scoring with a federated run's model."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.federated.models import Examples, Model
from paceline.federated.rows import Rows, inputs_of, joined, read_each
from paceline.ps.layout import VALUE
from paceline.training import metrics
from paceline.training.checkpoints import Checkpoint


class FederatedModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._settings, self._features = replace(checkpoint.settings, device="cpu"), checkpoint.features
        self._values = {
            name: each for part in checkpoint.parts() for (name, slot), each in part.whole.items() if slot == VALUE
        }

    def arrays(self) -> dict[str, Array]:
        return {name: each.copy() for name, each in self._values.items()}

    def state_dict(self) -> dict[str, Any]:
        import torch

        return {name: torch.from_numpy(each) for name, each in self.arrays().items()}

    def predict(self, data: Sequence[str]) -> Array:
        """With two classes, the probability of the second. With more, the class."""
        inputs, classes = inputs_of(self._rows(data), self._features), self._features["classes"]
        chances = metrics.probabilities(Model(self._settings, self._features).logits(self._values, inputs))
        names = np.array(classes, np.int64 if all(name.isdecimal() and len(name) < 18 for name in classes) else str)
        return chances[:, 1] if len(classes) == 2 else names[chances.argmax(axis=1)]

    def evaluate(self, data: Sequence[str]) -> dict[str, Any]:
        examples = Examples.of(self._rows(data), self._features)
        return Model(self._settings, self._features).evaluate(self._values, examples)

    def _rows(self, data: Sequence[str]) -> Rows:
        if self._settings.model.endswith(".py"):  # Opening a run must never run code that it names.
            raise InputError(
                "This run is of your own model, which only your code can feed. In Python, write: "
                "module.load_state_dict(paceline.load(RUN).state_dict())"
            )
        with tempfile.TemporaryDirectory(prefix="paceline-") as spool:
            return joined(read_each(data, self._settings, Path(spool), test=True, known=self._features))
