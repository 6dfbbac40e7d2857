"""The linear job: logistic regression on sparse features, by FTRL or gradient descent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.config.schema import Settings
from paceline.data.lines import Lines
from paceline.data.reading import parser_for
from paceline.data.records import Records
from paceline.data.sparse import uneven_weights
from paceline.embedding.index import distinct
from paceline.embedding.limited import rows_holding
from paceline.embedding.rules import FTRL, SGD
from paceline.embedding.table import TableSpec
from paceline.models.linear import compiled
from paceline.models.rows import row_files
from paceline.models.rows.learner import RowTraining
from paceline.models.rows.protocols import Batch, Gradient, RowGradients
from paceline.ps.layout import ModelSpec, Values
from paceline.ps.ledger import Slice
from paceline.ps.optimiser import RuleOptimiser
from paceline.ps.shard import Shard
from paceline.trainer.gradient_sums import overflow
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup
from paceline.transport.message import BadMessage, Message

TABLE, INTERCEPT = "weights", "intercept"

_BATCH, _SGD_RATE = 128, 0.5
_ONE_EPOCH_ROWS, _FEWEST_ROWS, _MOST_EPOCHS = 100_000, 2000, 10
_SAMPLE_BLOCKS = 32


open_datasets, describe = row_files.open_datasets, row_files.describe_rows


def on_machine(settings: Settings, notify: Callable[[str], None]) -> Settings:
    return replace(settings, device="cpu")


def defaults(settings: Settings, train: RowDataset, rows: int, features: dict[str, Any]) -> dict[str, Any]:
    """Only the epochs follow the data. Small files need more steps, but further passes soon overfit rare ids."""
    epochs = 1
    if rows < _ONE_EPOCH_ROWS:
        sample = train.parse_sample(
            row_files.SAMPLE_BLOCKS, parser_for(settings.format, features), settings.bad_rows == "skip"
        )
        common_ids = 10 * len(distinct(sample.ids)[0]) <= len(sample)
        epochs = min(_MOST_EPOCHS, -(-(_ONE_EPOCH_ROWS if common_ids else _FEWEST_ROWS) // rows))
    # A mean over fewer rows is noisier, and needs shorter steps.
    rate = float(f"{_SGD_RATE * (min(settings.batch or _BATCH, _BATCH) / _BATCH) ** 0.75:.2g}")
    return {"batch": _BATCH, "epochs": epochs} | ({"lr": rate} if settings.optimizer == "sgd" else {})


def settle(
    settings: Settings, datasets: dict[str, RowDataset], features: dict[str, Any], notify: Callable[[str], None]
) -> dict[str, Any]:
    sample = datasets["train"].parse_sample(
        _SAMPLE_BLOCKS, parser_for(settings.format, features), settings.bad_rows == "skip"
    )
    if not len(sample.ids):
        hint = " A word that touches a | is a namespace." if settings.format == "vw" else ""
        notify(f"Warning: not one of {len(sample):,} sampled rows has a feature.{hint}")
    if len(sample) >= _FEWEST_ROWS // 10 and len(set(sample.labels.tolist())) == 1:
        notify(
            f"Warning: all {len(sample):,} sampled rows have the label {sample.labels[0]:g}. Labels are 1, and 0 or -1."
        )
    row_files.check_rows(settings, features, create(settings, features), datasets, notify)
    return features


def has_tables(features: dict[str, Any]) -> bool:
    return True


def row_seconds(setup: Setup) -> float:
    return 2e-6


def training(setup: Setup, device: str) -> RowTraining:
    return RowTraining(setup, create(setup.settings, setup.features, device))


@dataclass(frozen=True)
class LinearBatch(Batch):
    """The rows of one step or more. A step's ids are distinct among themselves."""

    offsets: Indices  # of each row's features
    places: Array  # of each feature, among its step's ids
    values: Floats
    step_rows: Indices  # where each step's rows start, and the last one's end
    step_ids: Indices  # likewise for its ids

    def sightings(self) -> dict[str, Array]:
        return {TABLE: rows_holding(self.offsets, self.places, len(self.ids[TABLE]))}


class LinearJob:
    rows_per_thread = 4096
    counts_nonzero = True

    def __init__(self, settings: Settings, features: dict[str, Any], device: str = "cpu") -> None:
        self._parse = parser_for(settings.format, features)
        self.negative_rate, self._ones = settings.negative_rate, np.ones(0, np.float32)
        ftrl = FTRL(settings.alpha, settings.beta, settings.l1, settings.l2)
        self._rule = ftrl if settings.optimizer == "ftrl" else SGD(settings.lr)
        bits = settings.exact_bits if settings.exact else None
        self.spec = ModelSpec({INTERCEPT: (1,)}, {TABLE: TableSpec(1)}, self._rule, bits)

    def initial_values(self) -> dict[str, Floats]:
        return {INTERCEPT: np.zeros(1, np.float32)}

    def parse(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> LinearBatch:
        return self._batch(records, lines, max(1, len(lines)), need_labels, skip_bad)

    def network(self, values: Values, piece: Slice | None = None) -> "LinearNetwork":
        return LinearNetwork(values.rows[TABLE].reshape(-1), values.dense[INTERCEPT][0])

    def parse_steps(self, records: Records, lines: Lines, batch: int, *, skip_bad: bool) -> LinearBatch:
        return self._batch(records, lines, batch, True, skip_bad)

    def take_steps(self, shard: Shard, steps: LinearBatch) -> Floats:
        assert isinstance(shard.optimiser, RuleOptimiser)
        rule, bits = self._rule, self.spec.fixed_point_bits
        features, targets = (steps.offsets, steps.places, steps.values), (steps.labels, steps.every_weight())
        optimiser = rule.code, np.array(rule.constants(1), np.float32), rule.takes_mean, bits or 0
        intercept, room = shard.optimiser.blocks[INTERCEPT], compiled.scratch(steps.step_ids, 1 + rule.states)
        logits = np.empty(len(steps), np.float32)
        table, cuts = shard.tables[TABLE], (steps.step_rows, steps.step_ids)
        for stretch, slots in compiled.stretches(shard, TABLE, steps.ids[TABLE], features, cuts):
            if not compiled.take_steps(
                features, targets, stretch, (table.rows, slots, intercept), optimiser, room, logits
            ):
                raise overflow(TABLE, bits or 0)
        shard.note_steps(len(steps.step_rows) - 1, len(steps))
        return logits

    def steps_to_arrays(self, steps: LinearBatch) -> dict[str, Array]:
        arrays = {name: getattr(steps, name) for name in ("labels", "offsets", "places", "step_rows", "step_ids")}
        arrays |= {} if steps.weights is None else {"weights": steps.weights}
        # A table's values are all 1, unless it has lists, and would be a third of the bytes.
        return arrays | {"ids": steps.ids[TABLE]} | ({} if (steps.values == 1).all() else {"values": steps.values})

    def steps_from_message(self, message: Message) -> LinearBatch:
        ids, labels = message.array("ids", np.uint64, None), message.array("labels", np.float32, None)
        offsets, places = message.array("offsets", np.int64, len(labels) + 1), message.array("places", np.uint32, None)
        step_rows = message.array("step_rows", np.int64, None)
        step_ids = message.array("step_ids", np.int64, len(step_rows))
        if len(self._ones) < len(places):
            self._ones = np.ones(2 * len(places), np.float32)
        values = message.array("values", np.float32, len(places)) if "values" in message.arrays else self._ones
        weights = message.array("weights", np.float32, len(labels)) if "weights" in message.arrays else None
        if not compiled.is_consistent((offsets, places, values), (step_rows, step_ids), len(ids)):
            raise BadMessage("A step block's offsets or places lie outside its arrays.")
        features = offsets, places, values, step_rows, step_ids
        return LinearBatch(np.arange(len(labels)), labels, {TABLE: ids}, *features, weights=weights)

    def _batch(self, records: Records, lines: Lines, batch: int, need_labels: bool, skip_bad: bool) -> LinearBatch:
        rows = self._parse(records, lines, need_labels=need_labels, skip_bad=skip_bad)
        step_rows = rows.positions.searchsorted(np.arange(0, max(1, len(lines)) + batch, batch))
        ids, places, step_ids = compiled.distinct_by_step(rows.ids, rows.offsets[step_rows])
        features, weights = (rows.offsets, places, rows.values, step_rows, step_ids), uneven_weights(rows)
        return LinearBatch(rows.positions, rows.labels, {TABLE: ids}, *features, weights=weights, groups=rows.groups)


create = LinearJob


class LinearNetwork:
    def __init__(self, weights: Floats, intercept: np.float32) -> None:
        self._weights, self._intercept = weights, intercept

    def logits(self, batch: LinearBatch, rows: slice) -> Floats:
        offsets = batch.offsets[rows.start : rows.stop + 1]
        return compiled.logits((offsets, batch.places, batch.values), self._weights, self._intercept)

    def gradients(self, batch: LinearBatch, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        logits[rows] = self.logits(batch, rows)
        offsets = batch.offsets[rows.start : rows.stop + 1]
        errors, terms = compiled.terms(
            offsets, batch.values, logits[rows], batch.labels[rows], batch.every_weight()[rows]
        )
        # Term by term, so that under --exact each is rounded alone, as `take_steps` rounds it.
        yield TABLE, RowGradients(batch.places[offsets[0] : offsets[-1]], terms[:, None])
        yield INTERCEPT, RowGradients(np.zeros(len(errors), batch.places.dtype), errors[:, None])
