"""Scoring with a federated run's model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.memory_tables import table_names
from paceline.errors import InputError
from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel, state_of
from paceline.federated.rows import ClientRows, concat_rows, inputs_of, read_files
from paceline.federated.settings import FederatedSettings
from paceline.metrics.objectives import MULTICLASS
from paceline.models.layers.mlp import FixedValues
from paceline.serving.scorer import Data, Scorer, paths_of
from paceline.serving.stored import StoredModel


class FederatedScorer(Scorer):
    settings: FederatedSettings

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        self.dense = FixedValues(stored.tensors)

    def arrays(self) -> dict[str, Array]:
        return {name: each.copy() for name, each in sorted(state_of(self._tensors, self.features).items())}

    def state_dict(self) -> dict[str, Any]:
        import torch

        state = {name: torch.from_numpy(each) for name, each in self.arrays().items()}
        sparse = self.features.get("sparse", {})
        return state | {name: state[name].to_sparse(layout=getattr(torch, layout)) for name, layout in sparse.items()}

    def inputs(self, data: Data) -> Array:
        if "columns" not in self.features:
            raise InputError("This run was of the job's own data, so only your code can feed it.")
        return inputs_of(self._rows(data), self.features)

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        model = self._built_in()
        yield self._predictions(model, self.inputs(data))

    def predict_in_pieces(self, data: Data, size: int) -> Iterator[Array]:
        model, rows = self._built_in(), self._rows(data)
        for first in range(0, max(1, len(rows)), size):
            piece = rows.take(np.arange(first, min(first + size, len(rows))))
            yield self._predictions(model, inputs_of(piece, self.features))

    def _predictions(self, model: FederatedModel, inputs: Array) -> Array:
        """Return the probability of the second class or, with more than two classes, the predicted class."""
        classes, probabilities = self.features["classes"], MULTICLASS.predictions(model.logits(self.dense, inputs))
        names = np.array(classes, np.int64 if all(name.isdecimal() and len(name) < 18 for name in classes) else str)
        return probabilities[:, 1] if len(classes) == 2 else names[probabilities.argmax(axis=1)]

    def evaluate(self, data: Data, bad_rows: str, negative_rate: float) -> dict[str, Any]:
        return self._built_in().evaluate(self._tensors, Examples.of(self._rows(data), self.features))

    def _built_in(self) -> FederatedModel:
        if self.settings.model.endswith(".py"):  # Opening a run must never run code that it names.
            raise InputError(
                "This run is of your own model, which only your code can feed. In Python, write: "
                "run = paceline.load(RUN); module.load_state_dict(run.state_dict()). run.inputs(DATA) has the rows "
                "as it saw them."
            )
        return FederatedModel(self.settings, self.features)

    def _rows(self, data: Data) -> ClientRows:
        with table_names() as tables:
            return concat_rows(
                read_files(paths_of(data, tables), self.settings, tables.folder, test=True, known=self.features)
            )
