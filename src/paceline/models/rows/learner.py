"""What the step loop does with a slice of a model that reads rows from files."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats
from paceline.data.lines import Lines
from paceline.embedding.limited import Limits
from paceline.jobs import BUILT_IN
from paceline.metrics.scores import Scores
from paceline.models.rows import scoring
from paceline.models.rows.model import FeatureBatch, RowModel, StepBlockModel
from paceline.models.rows.settings import RowSettings
from paceline.ps.layout import Layout, ModelSpec, Part
from paceline.ps.ledger import Slice
from paceline.ps.optimiser import RuleOptimiser
from paceline.ps.shard import Shard
from paceline.ps.step_blocks import TakeStepBlock
from paceline.ps.store import LocalStore, Store
from paceline.trainer.compute import ComputePool, rule_optimiser
from paceline.trainer.health import check_finite
from paceline.trainer.plan import BatchPlan, RowDataset
from paceline.trainer.setup import Setup
from paceline.transport.message import Message

_STEP_BLOCK_ROWS = 8192
_MOST_PARSERS = 4


def _limited(spec: ModelSpec, settings: RowSettings) -> ModelSpec:
    limits = Limits(settings.min_count, settings.max_ids, settings.max_age)
    return spec if limits == Limits() else replace(spec, limits=limits)


class RowTraining:
    """The `Training` of a `RowModel`."""

    def __init__(self, setup: Setup, model: RowModel) -> None:
        self._setup, self._model = setup, model
        self.spec, self.counts_nonzero = _limited(model.spec, model.settings), model.counts_nonzero
        settings = setup.settings
        # Otherwise the slices, the staleness or the traffic of single steps were asked for.
        plain = settings.sync == "sync" and settings.compress == "none" and not (settings.shares or setup.checking)
        self.take_step_block: TakeStepBlock | None = None
        if isinstance(model, StepBlockModel) and plain and not (settings.allreduce or settings.compress_pulls):
            self.take_step_block = partial(_take_step_block, model)

    def initial_parts(self) -> Iterator[Part]:
        yield Part({(name, 0): array.reshape(1, -1) for name, array in self._model.initial_values().items()}, {})
        yield from self._model.initial_rows()

    def optimiser(self, layout: Layout, index: int, step: int, in_worker: bool) -> RuleOptimiser:
        return rule_optimiser(layout, index, self._model.device if in_worker else "cpu")

    def learner(self, alone: bool) -> "RowLearner":
        return RowLearner(self._setup, self._model, alone)

    def digests(self) -> dict[str, str]:
        return {}

    def diagnose(self, piece: Slice) -> list[str]:
        if self._setup.settings.job in BUILT_IN:
            return []
        return [
            "A row's logit probably depends on other rows, or on a random draw. In the job's module, look for a mean, "
            "a softmax or attention across rows, and for random numbers that do not come from inputs.dropout."
        ]


def _take_step_block(model: StepBlockModel, shard: Shard, message: Message) -> Floats:
    return model.take_steps(shard, model.steps_from_message(message))


class RowLearner:
    """The `Learner` of a `RowModel`. It is also a `StepBlockLearner` if the model is a `StepBlockModel`."""

    def __init__(self, setup: Setup, model: RowModel, alone: bool) -> None:
        settings, plan = model.settings, setup.plan()
        assert isinstance(plan, BatchPlan)
        self._setup, self._model, self._plan = setup, model, plan
        self.read: Callable[[Slice], Any] = plan.read
        self._step_block_plan = copy(plan)  # A plan holds one window, and the reader's thread may be using the other.
        self._grain = settings.grain if settings.exact else None
        self._skip_bad = settings.bad_rows == "skip"
        self._spec = _limited(model.spec, settings)
        self._compute = ComputePool(model.spec, settings.threads, model.rows_per_thread, model.device)
        self._block_model = model if isinstance(model, StepBlockModel) and alone else None
        self.step_block = max(1, _STEP_BLOCK_ROWS // settings.batch) if self._block_model else 1
        # One thread takes the steps of a step block, or feeds a GPU, so the others parse.
        self.parsers = min(settings.threads, _MOST_PARSERS) if self._block_model or model.device != "cpu" else 1

    def close(self) -> None:
        self._compute.close()

    def warm_up(self) -> None:
        lines = self._plan.dataset.sample(1)
        batch = self._rehearsal(lines, piece := Slice(0, 0, len(lines), len(lines)))
        store = LocalStore(Shard(Layout(self._spec, 1), 0))
        store.request(piece, batch.ids)
        self.learn(store, piece, batch)
        if (
            isinstance(model := self._model, StepBlockModel) and not self._block_model
        ):  # A server then finds these compiled.
            model.take_steps(
                store.shard, model.parse_steps(self._plan.dataset.records, lines, len(lines), skip_bad=True)
            )

    def _rehearsal(self, lines: Lines, piece: Slice) -> FeatureBatch:
        return self.parse(lines, skip_bad=True)

    def parse(self, lines: Any, /, skip_bad: bool = False) -> FeatureBatch:
        records, skip_bad = self._plan.dataset.records, skip_bad or self._skip_bad
        if self._block_model:
            return self._block_model.parse_steps(records, lines, self._plan.batch, skip_bad=skip_bad)
        batch = self._model.parse(records, lines, need_labels=True, skip_bad=skip_bad)
        if self._model.device != "cpu":
            from paceline.models.rows.autograd import send_ahead

            send_ahead(batch, self._compute.pieces(batch.positions, self._grain), self._model.device)
        return batch

    def inputs(self, batch: FeatureBatch) -> list[Array]:
        return [batch.positions, batch.labels, *batch.ids.values()]

    def learn(self, store: Store, piece: Slice, batch: FeatureBatch) -> Scores:
        logits = self._logits(store, piece, batch)
        return Scores(self._model.objective, logits, batch.labels, len(piece) - len(batch), batch.weights)

    def step_blocks(self, first: int, stop: int) -> list[Slice]:
        return self._step_block_plan.window_step_blocks(first, stop, 2 * _STEP_BLOCK_ROWS)

    def delegate(self, store: Store, piece: Slice) -> Callable[[], Scores]:
        model, plan = self._model, self._step_block_plan
        assert isinstance(model, StepBlockModel)
        lines = plan.read(piece, only_its_blocks=True)
        steps = model.parse_steps(plan.dataset.records, lines, plan.batch, skip_bad=self._skip_bad)
        later, labels, weights = store.submit(model.steps_to_arrays(steps)), steps.labels, steps.weights
        store.commit(len(steps))

        def scores() -> Scores:
            check_finite(logits := later().reshape(-1, *self._model.logits_shape), piece.step + plan.steps_in(piece))
            # The copy frees shared memory.
            return Scores(self._model.objective, logits.copy(), labels, len(piece) - len(labels), weights)

        return scores

    def evaluate(self, store: Store, split: str, step: int, worker: int, workers: int) -> Iterator[Scores]:
        dataset = self._setup.datasets[split]
        assert isinstance(dataset, RowDataset)
        for batch, size in scoring.batches(
            self._model, dataset, need_labels=True, skip_bad=self._skip_bad, worker=worker, workers=workers
        ):
            yield scoring.score(self._model, self._compute, store, step, batch, size)

    def _logits(self, store: Store, piece: Slice, batch: FeatureBatch) -> Floats:
        """Compute the slice's gradients, push them and commit. Return the logits from before the step."""
        if self._block_model and isinstance(store, LocalStore):
            logits = self._block_model.take_steps(store.shard, batch)
            check_finite(logits, store.shard.ledger.step)
            return logits
        network = self._model.network(store.receive(), piece)
        logits = np.empty((len(batch), *self._model.logits_shape), np.float32)
        for name, sightings in batch.sightings().items() if self._spec.counts_sightings else ():
            store.sight(name, sightings)
        tables_to_come = set(self._spec.tables)
        for name, sums in self._compute.gradients(network, batch, self._grain, logits):
            store.push(name, sums)
            if name in tables_to_come:
                tables_to_come.remove(name)
                if not tables_to_come:
                    store.commit_tables(len(batch))
        check_finite(logits, piece.step)
        store.commit(len(batch))
        return logits
