"""Scoring rows with a click model or a linear one."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, cast

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.config.sources import read_values
from paceline.data.lines import Lines
from paceline.data.memory_tables import table_names
from paceline.data.records import Records
from paceline.errors import InputError
from paceline.machine import usable_cores
from paceline.metrics import evaluation
from paceline.metrics.scores import Scores
from paceline.models.layers.mlp import FixedValues
from paceline.models.rows import scoring
from paceline.models.rows.model import FeatureBatch, RowModel
from paceline.models.rows.row_files import open_rows
from paceline.ps.layout import Values
from paceline.ps.store import Store
from paceline.serving.lookup import Lookup
from paceline.serving.scorer import Data, Scorer, paths_of
from paceline.serving.stored import StoredModel
from paceline.trainer.compute import ComputePool
from paceline.trainer.plan import RowDataset


class _ReadOnlyStore:
    """As much of a `Store` as scoring uses."""

    def __init__(self, dense: dict[str, Floats], lookups: dict[str, Lookup]) -> None:
        self._dense, self._lookups = dense, lookups

    def request(self, piece: object, ids: Mapping[str, Ids]) -> None:
        self._ids = ids

    def receive(self) -> Values:
        return Values(self._dense, {name: self._lookups[name].read(ids) for name, ids in self._ids.items()})


class RowScorer(Scorer):
    def __init__(self, stored: StoredModel, model: RowModel) -> None:
        super().__init__(stored)
        self._model = model
        spec = self._model.spec
        self.dense = FixedValues({name: stored.tensors[name].reshape(shape) for name, shape in spec.dense.items()})
        self._tables = {name: stored.table(name, each.dim) for name, each in spec.tables.items()}
        self._lookups = {name: Lookup(self._tables[name], each) for name, each in spec.tables.items()}

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        return (_chances(*each) for each in self._score(data, bad_rows, need_labels=False))

    def threads(self) -> ComputePool:
        """Whoever asks keeps them. A model holds none, so that its process may fork."""
        return ComputePool(self._model.spec, usable_cores(), self._model.rows_per_thread)

    def predict_lines(self, compute: ComputePool, records: Records, lines: Lines, skip_bad: bool) -> Floats:
        batch = self._model.parse(records, lines, need_labels=False, skip_bad=skip_bad)
        return _chances(*self._scored(compute, batch, len(lines)))

    def evaluate(self, data: Data, bad_rows: str, negative_rate: float) -> dict[str, Any]:
        scored = (scores for _, scores in self._score(data, bad_rows, need_labels=True))
        figures = evaluation.evaluate(scored, negative_rate)
        if not figures["rows"]:
            raise InputError(f"All {figures['skipped_rows']:,} rows are bad. Stop skipping them to see why.")
        return figures

    def arrays(self) -> dict[str, Array]:
        arrays = super().arrays()
        for name, table in self._tables.items():
            arrays |= {f"{name}.ids": table.copy("ids"), f"{name}.rows": table.copy("rows")}
        return arrays

    def _score(self, data: Data, bad_rows: str, need_labels: bool) -> Iterator[tuple[Indices, Scores]]:
        skip_bad = read_values({"bad_rows": bad_rows})["bad_rows"] == "skip"
        with table_names() as tables, closing(self.threads()) as compute:
            records = open_rows(self._model.settings, self.features, paths_of(data, tables), tables.folder)
            if need_labels:
                records.require_labels()
            dataset = RowDataset(records, 0, records.count)
            for batch, size in scoring.batches(self._model, dataset, need_labels=need_labels, skip_bad=skip_bad):
                yield self._scored(compute, batch, size)

    def _scored(self, compute: ComputePool, batch: FeatureBatch, size: int) -> tuple[Indices, Scores]:
        store = cast(Store, _ReadOnlyStore(self.dense, self._lookups))
        return batch.positions, scoring.score(self._model, compute, store, self.step, batch, size)


def _chances(positions: Indices, scores: Scores) -> Floats:
    """With NaN for each row that was skipped."""
    chances = np.full(len(positions) + scores.skipped, np.nan, np.float32)
    chances[positions] = scores.objective.predictions(scores.logits)
    return chances
