"""The linear model: its parser, and its compiled path."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.lines import Lines
from paceline.data.reading import parser_for
from paceline.data.records import Records
from paceline.data.sparse import in_buckets, uneven_weights
from paceline.embedding.rules import FTRL, SGD
from paceline.embedding.table import TableSpec
from paceline.models.linear import compiled
from paceline.models.linear.settings import LinearSettings
from paceline.models.rows.model import FeatureBatch, RowModel
from paceline.ps.layout import ModelSpec, Values
from paceline.ps.ledger import Slice
from paceline.ps.optimiser import RuleOptimiser
from paceline.ps.shard import Shard
from paceline.trainer.batch import Gradient, RowGradients
from paceline.trainer.gradient_sums import overflow
from paceline.transport.message import BadMessage, Message

if TYPE_CHECKING:
    from torch import nn

TABLE, INTERCEPT = "weights", "intercept"


@dataclass(frozen=True)
class LinearBatch(FeatureBatch):
    """The rows of one step or more. A step's ids are distinct among themselves."""

    step_rows: Indices  # where each step's rows start, and the last one's end
    step_ids: Indices  # likewise for its ids


class LinearModel(RowModel):
    rows_per_thread = 4096
    counts_nonzero = True

    def __init__(self, settings: LinearSettings, features: dict[str, Any]) -> None:
        super().__init__(settings, "cpu")
        self._parse = parser_for(settings, features)
        self._ones = np.ones(0, np.float32)
        ftrl = FTRL(settings.alpha, settings.beta, settings.l1, settings.l2)
        self._rule = ftrl if settings.optimizer == "ftrl" else SGD(settings.lr)
        bits = settings.exact_bits if settings.exact else None
        self.spec = ModelSpec({INTERCEPT: (1,)}, {TABLE: TableSpec(1)}, self._rule, bits)

    def module(self) -> "nn.Module":
        from paceline.models.linear.module import LogisticRegression

        return LogisticRegression()

    def initial_values(self) -> dict[str, Floats]:
        return {INTERCEPT: np.zeros(1, np.float32)}

    def parse(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> LinearBatch:
        return self._batch(records, lines, max(1, len(lines)), need_labels, skip_bad)

    def _batch(self, records: Records, lines: Lines, batch: int, need_labels: bool, skip_bad: bool) -> LinearBatch:
        rows = self._parse(records, lines, need_labels=need_labels, skip_bad=skip_bad)
        step_rows = rows.positions.searchsorted(np.arange(0, max(1, len(lines)) + batch, batch))
        named, values = in_buckets(rows.ids, rows.values) if self.settings.bucket_values else (rows.ids, rows.values)
        ids, places, step_ids = compiled.distinct_by_step(named, rows.offsets[step_rows])
        features, weights = (rows.offsets, places, values, step_rows, step_ids), uneven_weights(rows)
        return LinearBatch(rows.positions, rows.labels, {TABLE: ids}, *features, weights=weights, groups=rows.groups)


class CompiledLinearModel(LinearModel):
    """A `StepBlockModel`."""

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


class LinearNetwork:
    def __init__(self, weights: Floats, intercept: np.float32) -> None:
        self._weights, self._intercept = weights, intercept

    def logits(self, batch: LinearBatch, rows: slice) -> Floats:
        offsets = batch.offsets[rows.start : rows.stop + 1]
        return compiled.logits((offsets, batch.places, batch.values), self._weights, self._intercept)

    def gradients(self, batch: LinearBatch, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        logits[rows] = self.logits(batch, rows)
        offsets = batch.offsets[rows.start : rows.stop + 1]
        grads, terms = compiled.terms(
            offsets, batch.values, logits[rows], batch.labels[rows], batch.every_weight()[rows]
        )
        # Term by term, so that under --exact each is rounded alone, as `take_steps` rounds it.
        yield TABLE, RowGradients(batch.places[offsets[0] : offsets[-1]], terms[:, None])
        yield INTERCEPT, RowGradients(np.zeros(len(grads), batch.places.dtype), grads[:, None])
