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

    def inputs(self, data: Sequence[str]) -> Array:
        if "columns" not in self._features:
            raise InputError("This run was of the job's own data, so only your code can feed it.")
        return inputs_of(self._rows(data), self._features)

    def predict(self, data: Sequence[str]) -> Array:
        """With two classes, the probability of the second. With more, the class."""
        model, classes = self._built_in(), self._features["classes"]
        chances = metrics.probabilities(model.logits(self._values, self.inputs(data)))
        names = np.array(classes, np.int64 if all(name.isdecimal() and len(name) < 18 for name in classes) else str)
        return chances[:, 1] if len(classes) == 2 else names[chances.argmax(axis=1)]

    def evaluate(self, data: Sequence[str]) -> dict[str, Any]:
        return self._built_in().evaluate(self._values, Examples.of(self._rows(data), self._features))

    def _built_in(self) -> Model:
        if self._settings.model.endswith(".py"):  # Opening a run must never run code that it names.
            raise InputError(
                "This run is of your own model, which only your code can feed. In Python, write: "
                "run = paceline.load(RUN); module.load_state_dict(run.state_dict()). run.inputs(DATA) has the rows "
                "as it saw them."
            )
        return Model(self._settings, self._features)

    def _rows(self, data: Sequence[str]) -> Rows:
        with tempfile.TemporaryDirectory(prefix="paceline-") as spool:
            return joined(read_each(data, self._settings, Path(spool), test=True, known=self._features))
