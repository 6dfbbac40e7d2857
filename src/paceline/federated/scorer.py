"""Scoring with a federated run's model."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats
from paceline.cluster.running_job import running
from paceline.config import kinds
from paceline.data.memory_tables import table_names
from paceline.errors import InputError, warn_of_data
from paceline.federated import column_checks
from paceline.federated.encoding import check_has_columns, inputs_of, is_regression
from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel, state_of
from paceline.federated.rows import ClientRows, concat_rows, read_files
from paceline.federated.settings import FederatedSettings
from paceline.generators import generators_kept
from paceline.models.layers.mlp import FixedValues
from paceline.serving.scorer import Data, Scorer, paths_of
from paceline.serving.stored import StoredModel


class FederatedScorer(Scorer):
    settings: FederatedSettings

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        self.dense = FixedValues(stored.tensors)
        self._with_job: FederatedModel | None = None

    def use_job(self, job: object) -> None:
        if not self.settings.has_own_model:
            raise InputError("This is a built-in federated model, which needs no job of yours. Leave that out.")
        is_path = isinstance(job, str | os.PathLike)
        settings = replace(self.settings, model=kinds.path(job) if is_path else self.settings.model, optimizer="sgd")
        with generators_kept(), running(None if is_path else job):
            model = FederatedModel(settings, self.features)
            shapes = {name: each.shape for name, each in model.initial_values().items()}
        if shapes != {name: each.shape for name, each in self._tensors.items()}:
            raise InputError("The job's model is not the one that this run trained: their tensors differ.")
        self._with_job = model

    def arrays(self) -> dict[str, Array]:
        return {name: each.copy() for name, each in sorted(state_of(self._tensors, self.features).items())}

    def state_dict(self) -> dict[str, Any]:
        import torch

        state = {name: torch.from_numpy(each) for name, each in self.arrays().items()}
        sparse = self.features.get("sparse", {})
        return state | {name: state[name].to_sparse(layout=getattr(torch, layout)) for name, layout in sparse.items()}

    def inputs(self, data: Data) -> Array:
        return inputs_of(self._rows(data), self.features, self.settings)[:]

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        model, rows = self._model(), self._rows(data, bad_rows)
        yield _with_gaps(self._predictions(self._outputs(model, rows)), rows)

    def predict_columns(self, data: Data, bad_rows: str, probabilities: bool) -> Iterator[dict[str, Array]]:
        model, rows, label = self._model(), self._rows(data, bad_rows), self.features["label"]
        columns = {label: self._predictions(outputs := self._outputs(model, rows))}
        if probabilities and is_regression(self.features):
            raise InputError("This model predicts a number, which has no classes. Leave --probabilities out.")
        if probabilities:
            columns |= {f"{label}={name}": outputs[:, place] for place, name in enumerate(self.features["classes"])}
        yield {name: _with_gaps(each, rows) for name, each in columns.items()}

    def predict_in_pieces(self, data: Data, size: int) -> Iterator[Array]:
        model, rows = self._model(), self._rows(data, warns=False)
        for first in range(0, max(1, len(rows)), size):
            yield self._predictions(self._outputs(model, rows.take(np.arange(first, min(first + size, len(rows))))))

    def evaluate(self, data: Data, bad_rows: str, negative_rate: float) -> dict[str, Any]:
        model, rows = self._model(), self._rows(data, bad_rows, needs_labels=True)
        return model.evaluate(self._tensors, Examples.of(rows, self.features, self.settings))

    def _outputs(self, model: FederatedModel, rows: ClientRows) -> Floats:
        """Return each class's probability, or the predicted number."""
        return model.objective.predictions(model.logits(self.dense, inputs_of(rows, self.features, self.settings)))

    def _predictions(self, outputs: Floats) -> Array:
        """Return the number, the probability of the second of two classes, or the likeliest of more."""
        if len(classes := self.features["classes"]) <= 2:
            return outputs[:, 1] if classes else outputs
        names = np.array(classes, np.int64 if all(name.isdecimal() and len(name) < 18 for name in classes) else str)
        return np.asarray(names[outputs.argmax(axis=1)])

    def _model(self) -> FederatedModel:
        if self.settings.has_own_model and self._with_job is None:  # Opening a run must never run code that it names.
            raise InputError(
                "This run is of your own model, so scoring needs its code. Add --job JOB.py. In Python, write "
                "paceline.load(RUN, job=job), or module.load_state_dict(paceline.load(RUN).state_dict())."
            )
        return self._with_job or FederatedModel(self.settings, self.features)

    def _rows(self, data: Data, bad_rows: str = "error", needs_labels: bool = False, warns: bool = True) -> ClientRows:
        if "columns" not in self.features:
            raise InputError("This run read the job's own data, so score it in your code, with state_dict().")
        if bad_rows not in ("error", "skip"):
            raise InputError(f"bad_rows is {bad_rows!r}, but must be error or skip.")
        with table_names() as tables:
            settings, paths = replace(self.settings, bad_rows=bad_rows), paths_of(data, tables)
            rows = concat_rows(read_files(paths, settings, tables.folder, True, self.features, None, needs_labels))
        check_has_columns(rows, self.features)
        for text in column_checks.changes(rows, self.features, self.settings) if warns else ():
            warn_of_data(text)
        return rows


def _with_gaps(values: Array, rows: ClientRows) -> Array:
    """Put NaN, or among classes None, in the places of the rows that were skipped."""
    if not rows.skipped:
        return values
    count = len(rows.is_skipped)
    whole: Array = np.full(count, np.nan, values.dtype) if values.dtype.kind == "f" else np.full(count, None)
    whole[~rows.is_skipped] = values
    return whole
