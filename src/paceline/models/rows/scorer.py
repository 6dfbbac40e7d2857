"""Scoring rows with a click model or a linear one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, cast

import numpy as np

from paceline.arrays import Array, Floats, Ids
from paceline.config.sources import read_values
from paceline.data.dialect import in_natural_order
from paceline.data.lines import Lines
from paceline.data.memory_tables import table_names
from paceline.data.records import BLOCK_ROWS, Records
from paceline.data.sparse import SparseRows
from paceline.errors import InputError
from paceline.machine import usable_cores
from paceline.metrics import evaluation
from paceline.metrics.scores import Scores
from paceline.models.layers.mlp import FixedValues
from paceline.models.rows import scoring
from paceline.models.rows.importance import LabelledSample, importance
from paceline.models.rows.model import FeatureBatch, RowModel
from paceline.models.rows.onnx_inputs import inputs_of
from paceline.models.rows.row_files import open_rows
from paceline.models.rows.targets import predicted_columns
from paceline.ps.layout import ATTACHED, Values
from paceline.ps.store import Store
from paceline.serving.lookup import Lookup
from paceline.serving.scorer import Data, Piece, Pieces, Scorer, Wanted, paths_of
from paceline.serving.stored import StoredModel
from paceline.trainer.compute import ComputePool
from paceline.trainer.plan import BatchPlan, RowDataset

Kept = dict[str, Any]  # Arrow arrays, by their columns' names.
# It is given whether to skip bad rows, and the number of the first line among all.
Predict = Callable[[ComputePool, Records, Lines, bool, Kept, int], Piece]
Score = Callable[[SparseRows], Scores]

_MOST_SLICES = 1000
_NO_LINES = Lines(np.zeros(0, np.uint8), np.zeros((0, 3), np.int64))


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
        self.model, spec = model, model.spec
        self.dense = FixedValues({name: stored.tensors[name].reshape(shape) for name, shape in spec.dense.items()})
        self.tables = {name: stored.table(name, each.dim) for name, each in spec.tables.items()}
        self._lookups = {name: Lookup(self.tables[name], each) for name, each in spec.tables.items()}

    def store(self) -> Store:
        """Each thread needs its own."""
        return cast(Store, _ReadOnlyStore(self.dense, self._lookups))

    def threads(self, count: int | None = None) -> ComputePool:
        """Whoever asks keeps them. A model holds none, so that its process may fork."""
        return ComputePool(self.model.spec, count or usable_cores(), self.model.rows_per_thread)

    @contextmanager
    def opened(self, data: Data, need_labels: bool = False, kept: Sequence[str] = ()) -> Iterator[RowDataset]:
        model = self.model
        with table_names() as tables:
            features = model.features if need_labels else model.input_features
            records = open_rows(model.settings, features, paths_of(data, tables), tables.folder, kept)
            if need_labels:
                records.require_labels()
            yield RowDataset(records, 0, records.count)

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        return (as_one_array(piece.columns) for piece in self.predict_pieces(data, Wanted(bad_rows)) if piece.rows)

    def predict_pieces(self, data: Data, wanted: Wanted) -> Iterator[Piece]:
        with self.pieces(data, wanted) as pieces:
            yield from map(pieces.compute, range(pieces.total))

    @contextmanager
    def pieces(self, data: Data, wanted: Wanted, threads: int | None = None) -> Iterator[Pieces]:
        """Even no rows give a piece, which names the columns."""
        skip_bad, predict = skips(wanted.bad_rows), self.predicting(wanted)
        with self.opened(data, kept=wanted.keep) as dataset, closing(self.threads(threads)) as compute:
            plan, records = BatchPlan(dataset, self.piece_rows(wanted)), dataset.records
            kept = _kept_cells(records, wanted.keep, "--keep")

            def piece(number: int) -> Piece:
                lines = plan.read(plan.whole(number)) if number < plan.steps_per_epoch else _NO_LINES
                return predict(compute, records, lines, skip_bad, kept(lines), number * plan.batch)

            yield Pieces(max(1, plan.steps_per_epoch), piece)

    def piece_rows(self, wanted: Wanted) -> int:
        return scoring.BATCH_ROWS

    def predicting(self, wanted: Wanted) -> Predict:
        for flag in (name for name in ("top", "items", "embeddings") if getattr(wanted, name)):
            raise InputError(f"--{flag} does not apply to a {self.settings.job} model. Leave it out.")

        def predict(compute: ComputePool, records: Records, lines: Lines, skip_bad: bool, kept: Kept, _: int) -> Piece:
            return Piece.of(self._columns(compute, records, lines, skip_bad, wanted.probabilities), kept)

        return predict

    def predict_lines(self, compute: ComputePool, records: Records, lines: Lines, skip_bad: bool) -> Array:
        return as_one_array(self._columns(compute, records, lines, skip_bad, False))

    def _columns(
        self, compute: ComputePool, records: Records, lines: Lines, skip_bad: bool, probabilities: bool
    ) -> dict[str, Array]:
        batch = self.model.parse(records, lines, need_labels=False, skip_bad=skip_bad)
        predictions = self.model.objective.predictions(self.scored(compute, batch, len(lines)).logits)
        return predicted_columns(self.model.targets, predictions, batch.positions, len(lines), probabilities)

    def predictions_of(self, rows: SparseRows) -> Floats:
        with closing(self.threads(1)) as compute:
            return self.model.objective.predictions(self.scored(compute, self.model.batch_of(rows), len(rows)).logits)

    def scored(self, compute: ComputePool, batch: FeatureBatch, size: int) -> Scores:
        return scoring.score(self.model, compute, self.store(), self.step, batch, size)

    def evaluate(self, data: Data, bad_rows: str, negative_rate: float) -> dict[str, Any]:
        return _figures((scores for _, scores in self._evaluated(data, bad_rows, ())), negative_rate)

    def evaluate_by(self, data: Data, bad_rows: str, negative_rate: float, column: str) -> dict[str, Any]:
        from paceline.data.kept import as_texts

        every, by_value = [], dict[str, list[Scores]]()
        for kept, scores in self._evaluated(data, bad_rows, [column]):
            every.append(scores)
            values, places = np.unique(
                np.array([each or "" for each in as_texts(kept[column])], object), return_inverse=True
            )
            for number, value in enumerate(values.tolist()):
                by_value.setdefault(value, []).append(scores.where(places == number))
            if len(by_value) > _MOST_SLICES:
                raise InputError(
                    f"--by {column} has more than {_MOST_SLICES:,} values. Name a column with fewer, or for the mean "
                    "AUC of many groups, train with --group."
                )
        by = {value: evaluation.evaluate(by_value[value], negative_rate) for value in in_natural_order(by_value)}
        return _figures(every, negative_rate) | {"by": by}

    def _evaluated(self, data: Data, bad_rows: str, names: Sequence[str]) -> Iterator[tuple[Kept, Scores]]:
        """Yield the good rows' kept cells, and their scores."""
        skip_bad = skips(bad_rows)
        with self.opened(data, True, names) as dataset, closing(self.threads()) as compute:
            plan, kept = BatchPlan(dataset, self.evaluated_rows()), _kept_cells(dataset.records, names, "--by")
            for step in range(plan.steps_per_epoch):
                lines = plan.read(plan.whole(step))
                positions, scores = self.labelled_scores(compute, dataset.records, lines, skip_bad)
                yield {name: each.take(positions) for name, each in kept(lines).items()}, scores

    def evaluated_rows(self) -> int:
        return scoring.BATCH_ROWS

    def labelled_scores(
        self, compute: ComputePool, records: Records, lines: Lines, skip_bad: bool
    ) -> tuple[Array, Scores]:
        """Return the good rows' positions, and their scores."""
        batch = self.model.parse(records, lines, need_labels=True, skip_bad=skip_bad)
        return batch.positions, self.scored(compute, batch, len(lines))

    def sampled(
        self, compute: ComputePool, records: Records, lines: Lines, skip_bad: bool
    ) -> tuple[LabelledSample, Score]:
        """Return the rows to explain, and what scores them once they are shuffled."""
        return LabelledSample(self.model, records, lines, skip_bad), lambda rows: self.scored(
            compute, self.model.batch_of(rows), len(rows)
        )

    def explain(self, data: Data, bad_rows: str, rows: int, top: int) -> dict[str, Any]:
        with self.opened(data, True) as dataset, closing(self.threads()) as compute:
            lines = dataset.sample(-(-rows // BLOCK_ROWS))
            sample, score = self.sampled(compute, dataset.records, lines, skips(bad_rows))
            return importance(sample, score) | self.named_weights(sample, top)

    def named_weights(self, sample: LabelledSample, top: int) -> dict[str, Any]:
        """Return what `explain` adds for a model whose weights mean something by themselves."""
        return {}

    def onnx_inputs(self, data: Data) -> dict[str, Array]:
        with self.opened(data) as dataset:
            lines = dataset.sample(len(dataset)) if len(dataset) else _NO_LINES
            rows = self.model.parser(dataset.records, lines, need_labels=False, skip_bad=False)
        return inputs_of(self.model.batch_of(rows))

    def arrays(self) -> dict[str, Array]:
        arrays = {name: each for name, each in super().arrays().items() if not name.startswith(ATTACHED)}
        for name, table in self.tables.items():
            arrays |= {f"{name}.ids": table.copy("ids"), f"{name}.rows": table.copy("rows")}
        return arrays


def skips(bad_rows: str) -> bool:
    return bool(read_values({"bad_rows": bad_rows})["bad_rows"] == "skip")


def as_one_array(columns: dict[str, Array]) -> Array:
    """Several labels are the fields of a structured array."""
    first, *others = columns.values()
    if not others:
        return first
    found = np.empty(
        len(first), [(name, np.float32 if each.dtype.kind == "f" else object) for name, each in columns.items()]
    )
    for name, each in columns.items():
        found[name] = each
    return found


def _kept_cells(records: Records, names: Sequence[str], option: str) -> Callable[[Lines], Kept]:
    if not names:
        return lambda _: {}
    from paceline.data.kept import KeptCells  # Only then is Arrow imported.

    return KeptCells(records, names, option).of


def _figures(parts: Iterable[Scores], negative_rate: float) -> dict[str, Any]:
    figures = evaluation.evaluate(parts, negative_rate)
    if not figures["rows"]:
        raise InputError(f"All {figures['skipped_rows']:,} rows are bad. Stop skipping them to see why.")
    return figures
