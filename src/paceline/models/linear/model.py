"""The linear model: its parser, and its compiled path."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.lines import Lines
from paceline.data.reading import parser_for
from paceline.data.records import Records
from paceline.data.sparse import SparseRows, in_buckets, uneven_weights
from paceline.embedding.rules import FTRL, SGD
from paceline.embedding.table import TableSpec
from paceline.metrics.objectives import Regression
from paceline.models.linear import compiled, wide
from paceline.models.linear.crosses import Crosses
from paceline.models.linear.settings import LinearSettings
from paceline.models.rows.axes import Axes, NamedAxis
from paceline.models.rows.model import FeatureBatch, RowModel
from paceline.models.rows.targets import output_names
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
        super().__init__(settings, features, "cpu")
        self.parser = parser_for(settings, features, blanks=settings.learn_blanks, namespaces=bool(settings.cross))
        self.crosses = Crosses(settings.cross, settings.format, features) if settings.cross else None
        self._ones = np.ones(0, np.float32)
        ftrl = FTRL(settings.alpha, settings.beta, settings.l1, settings.l2)
        self._rule = ftrl if settings.optimizer == "ftrl" else SGD(settings.lr)
        bits = settings.exact_bits if settings.exact else None
        self.spec = ModelSpec({INTERCEPT: (self.outputs,)}, {TABLE: TableSpec(self.outputs)}, self._rule, bits)

    def module(self) -> "nn.Module":
        from paceline.models.linear.module import LinearModule

        return LinearModule(self.outputs)

    def initial_values(self) -> dict[str, Floats]:
        return {INTERCEPT: np.zeros(self.outputs, np.float32)}

    def axes(self) -> dict[str, Axes]:
        return dict.fromkeys((INTERCEPT, TABLE), (NamedAxis(output_names(self.targets), False),))

    def crossed_fields(self) -> list[list[int]]:
        return self.crosses.fields() if self.crosses else []

    def batch_of(self, rows: SparseRows) -> LinearBatch:
        return self._batch(rows, np.array([0, len(rows)]))

    def _batch(self, rows: SparseRows, step_rows: Indices) -> LinearBatch:
        if self.settings.bucket_values:
            named, values = in_buckets(rows.ids, rows.values)
            rows = replace(rows, ids=named, values=values)
        rows = self.crosses.added(rows) if self.crosses else rows
        ids, places, step_ids = compiled.distinct_by_step(rows.ids, rows.offsets[step_rows])
        features, weights = (rows.offsets, places, rows.values, step_rows, step_ids), uneven_weights(rows)
        return LinearBatch(rows.positions, rows.labels, {TABLE: ids}, *features, weights=weights, groups=rows.groups)


class CompiledLinearModel(LinearModel):
    """A `StepBlockModel`."""

    def network(self, values: Values, piece: Slice | None = None) -> "LinearNetwork":
        return LinearNetwork(self, values)

    def parse_steps(self, records: Records, lines: Lines, batch: int, *, skip_bad: bool) -> LinearBatch:
        rows = self.parser(records, lines, need_labels=True, skip_bad=skip_bad)
        return self._batch(rows, rows.positions.searchsorted(np.arange(0, max(1, len(lines)) + batch, batch)))

    def compiled_targets(self, labels: Floats, weights: Floats) -> Any:
        if self.outputs > 1:
            return labels.reshape(len(labels), len(self.targets)), weights, self._heads
        if isinstance(self.objective, Regression):
            return self.objective.standardised(labels), weights, True
        return labels, weights, False

    @cached_property
    def _heads(self) -> wide.HeadForm:
        return wide.head_form(self.targets, self.settings.label_weights)

    def take_steps(self, shard: Shard, steps: LinearBatch) -> Floats:
        assert isinstance(shard.optimiser, RuleOptimiser)
        rule, bits = self._rule, self.spec.fixed_point_bits
        features = steps.offsets, steps.places, steps.values
        targets = self.compiled_targets(steps.labels, steps.every_weight())
        optimiser = rule.code, np.array(rule.constants(1), np.float32), rule.takes_mean, bits or 0
        room: Any = compiled.scratch(steps.step_ids, 1 + rule.states, self.outputs)
        take: Any = compiled.take_steps
        if self.outputs > 1:
            take, room = wide.take_steps, (*room, *wide.scratch(self.outputs))
        intercept, logits = shard.optimiser.blocks[INTERCEPT], np.empty((len(steps), *self.logits_shape), np.float32)
        table, cuts = shard.tables[TABLE], (steps.step_rows, steps.step_ids)
        placed = compiled.placed(shard, TABLE, steps.ids[TABLE], features, cuts)
        if not take(features, targets, cuts, (table.rows, placed, intercept), optimiser, room, logits):
            raise overflow(TABLE, bits or 0)
        shard.note_steps(len(steps.step_rows) - 1, len(steps))
        return logits

    def steps_to_arrays(self, steps: LinearBatch) -> dict[str, Array]:
        arrays = {name: getattr(steps, name) for name in ("labels", "offsets", "places", "step_rows", "step_ids")}
        arrays |= {} if steps.weights is None else {"weights": steps.weights}
        # A table's values are all 1, unless it has lists, and would be a third of the bytes.
        return arrays | {"ids": steps.ids[TABLE]} | ({} if (steps.values == 1).all() else {"values": steps.values})

    def steps_from_message(self, message: Message) -> LinearBatch:
        ids, of_row = message.array("ids", np.uint64, None), [len(self.targets)] * (len(self.targets) > 1)
        labels = message.array("labels", np.float32, None, *of_row)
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
    def __init__(self, model: CompiledLinearModel, values: Values) -> None:
        self._model, self._weights, self._intercept = model, values.rows[TABLE].reshape(-1), values.dense[INTERCEPT]
        if model.outputs > 1:
            self._weights = np.concatenate([self._weights, self._intercept])

    def logits(self, batch: LinearBatch, rows: slice) -> Floats:
        features = batch.offsets[rows.start : rows.stop + 1], batch.places, batch.values
        if self._model.outputs > 1:
            return wide.logits(features, self._weights, self._model.outputs)
        return compiled.logits(features, self._weights, self._intercept[0])

    def gradients(self, batch: LinearBatch, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        logits[rows], outputs = self.logits(batch, rows), self._model.outputs
        offsets = batch.offsets[rows.start : rows.stop + 1]
        targets = self._model.compiled_targets(batch.labels[rows], batch.every_weight()[rows])
        grads, terms = (wide if outputs > 1 else compiled).terms(offsets, batch.values, logits[rows], targets)
        # Term by term, so that under --exact each is rounded alone, as `take_steps` rounds it.
        yield TABLE, RowGradients(batch.places[offsets[0] : offsets[-1]], terms.reshape(-1, outputs))
        yield INTERCEPT, RowGradients(np.zeros(len(grads), batch.places.dtype), grads.reshape(-1, outputs))
