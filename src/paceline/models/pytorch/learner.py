"""A worker's step on a user's model: read a slice, run forward and backward on it, and push each gradient."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array, Ids
from paceline.errors import InputError, PacelineError, UserCodeError
from paceline.metrics.scores import Scores
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.exchanges import INTERRUPTIONS
from paceline.models.pytorch.features import having, learning_at_start, steps_on_servers
from paceline.models.pytorch.feeds import Lookahead, Rows, feed_of, training_feed
from paceline.models.pytorch.forward_writes import ForwardWrites
from paceline.models.pytorch.guards import Guards, unfrozen_error
from paceline.models.pytorch.in_step import within
from paceline.models.pytorch.item_reader import Reading
from paceline.models.pytorch.scoring import score
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.slice_step import SliceStep, TableRead
from paceline.models.pytorch.step_figures import merged_figures
from paceline.models.pytorch.sync_batch_norm import synchronising
from paceline.models.pytorch.tensors import arrays_in, to_device, to_tensor
from paceline.models.pytorch.user_code import user_code
from paceline.ps.layout import ModelSpec
from paceline.ps.ledger import Slice
from paceline.ps.store import Store
from paceline.trainer.setup import Setup

_MOST_GRADLESS = 16


@dataclass(frozen=True)
class ModuleBatch:
    parts: list[Rows]  # The slice, or its micro-batches, or under --exact its grains.
    ids: dict[str, Ids] = field(default_factory=dict)  # Empty, since ids are not known before the model runs.


class ModuleLearner:
    """A `LoadingLearner`."""

    step_block, parsers = 1, 0

    def __init__(self, setup: Setup, built: BuiltModel, spec: ModelSpec, alone: bool) -> None:
        self._setup, self._built, self._spec, self._schedule = setup, built, spec, setup.schedule()
        self._settings = settings = setup.settings.as_type(ModuleSettings)
        features, on_servers, self._held = setup.features, steps_on_servers(settings), ExitStack()
        self._feed = self._held.enter_context(
            closing(training_feed(built.job, settings, features, setup.datasets["train"]))
        )
        # A lone worker that sees the whole batch at once, and skips no step, can let the forward pass's writes stay.
        self._writes = ForwardWrites(built, features, spec, not alone or settings.is_split or settings.skip_non_finite)
        self._guards = Guards(built, settings, features, spec, alone)
        # The job's `optimizer` function may set requires_grad, but with servers it never runs in this process.
        for name, learns in learning_at_start(features).items():
            built.parameters[name].requires_grad_(learns)
        learned = [*reversed(having(features, "learned")), *([] if on_servers else having(features, "thawable"))]
        self._learned = {name: built.parameters[name] for name in learned}
        self._left_out = [built.parameters[name] for name in having(features, "left_out") if name in built.parameters]
        self._restored_after_eval = list(dict.fromkeys([*self._writes.names, *([] if on_servers else learned)]))
        self._gradless = 0
        self._store: Store | None = None
        self._step: SliceStep | None = None
        for name, table in built.tables.items():
            table._source = partial(self._rows, name, name not in features["frozen_tables"], table.rows.requires_grad)
            self._held.callback(setattr, table, "_source", None)
        for name, each in self._learned.items() if not alone and not settings.exact else ():
            if each.requires_grad:
                hook = each.register_post_accumulate_grad_hook(partial(self._push_early, name))  # type: ignore[no-untyped-call]
                self._held.callback(hook.remove)
        self._held.enter_context(synchronising(built.module))
        self._held.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1 if settings.exact else settings.threads)

    def close(self) -> None:
        self._held.close()

    def warm_up(self) -> None:
        """Do nothing, since an extra call could change the state of the user's code."""

    def read_ahead(self) -> Lookahead:
        return Lookahead(self._start_reading, self._feed.depth)

    def read(self, piece: Slice) -> ModuleBatch:
        batch: ModuleBatch = self._start_reading(piece, True).result()
        return batch

    def parse(self, batch: ModuleBatch) -> ModuleBatch:
        return batch

    def inputs(self, batch: ModuleBatch) -> list[Array]:
        return list(arrays_in([each.batch for each in batch.parts]))

    def learn(self, store: Store, piece: Slice, batch: ModuleBatch) -> Scores:
        self._pull_values(store)
        self._step = step = SliceStep(self._settings, self._spec, self._writes, store, piece, batch.parts)
        self._writes.remember()
        try:
            with within(rank=store.peers.rank, whole_batch=step.exchange, logged=step.logged):
                self._compute(step, store)
            with within(rank=store.peers.rank):
                store.commit(step.good_rows)
        except INTERRUPTIONS:  # The slice will be computed again, so restore the model.
            self._built.module.zero_grad()
            self._undo(step)
            raise
        finally:
            self._step = None
        logged = merged_figures(store.figures()) | step.mean_logged()
        return Scores.of_totals(step.totals, logged, len(piece) - step.good_rows)

    def evaluate(self, store: Store, split: str, step: int, worker: int, workers: int) -> Iterator[Scores]:
        built, settings, features = self._built, self._settings, self._setup.features
        if settings.micro_batch and not features.get("gathers"):
            settings = replace(settings, batch=min(settings.batch, settings.micro_batch))
        # Some models write even in eval mode, and each worker scores different rows. Averages are loaded here too.
        before = {name: built.tensor(name).detach().clone() for name in self._restored_after_eval}
        try:
            store.request(Slice(step, 0, 0, 0), {})
            self._pull_values(store)
            with closing(feed_of(built.job, settings, features, self._setup.datasets[split])) as feed:
                for rows in feed.scored(worker, workers):
                    with within(rank=worker):
                        scores = score(built, rows, split, features)
                    yield scores
        finally:
            for name, was in before.items():
                built.tensor(name).data.copy_(was)

    def _compute(self, step: SliceStep, store: Store) -> None:
        """Push the slice's gradient."""
        built = self._built
        for rows in step.passes():
            built.seed("step", rows.part.step, rows.part.start)
            with self._guards.watching(rows.part.step):
                loss = built.counted_loss(to_device(rows.batch, built.device))
                with user_code():
                    total = step.add(loss, self._learned)
            self._check_loss(step, total, loss.value.requires_grad or loss.terms == 0)
            del loss  # A pass that only recorded still holds its graph.
            for parameter in self._left_out:
                parameter.grad = None
        step.push()

    def _undo(self, step: SliceStep) -> None:
        self._writes.undo()

    def _start_reading(self, piece: Slice, is_urgent: bool) -> Reading:
        reading = self._feed.start(self._parts_of(piece), is_urgent)
        return reading._replace(result=lambda: ModuleBatch(reading.result()))

    def _parts_of(self, piece: Slice) -> list[Slice]:
        spare, most = self._schedule.spare, self._settings.micro_batch
        if not piece:  # A stand-in, by which this worker keeps in step.
            return [Slice(piece.step, 0, min(piece.size, 1 + spare), piece.size)]
        if self._settings.exact:
            return self._schedule.grains_of(piece)
        count = max(1, min(-(-len(piece) // (most or len(piece))), len(piece) // (1 + spare)))
        edges = (piece.start + len(piece) * number // count for number in range(count + 1))
        return [Slice(piece.step, *span, piece.size) for span in pairwise(edges)]

    def _pull_values(self, store: Store) -> None:
        self._store = store
        for name, array in store.receive().dense.items():
            tensor = self._built.tensor(name)
            tensor.data.copy_(to_tensor(array, tensor.dtype))

    def _check_loss(self, step: SliceStep, total: float, has_gradient: bool) -> None:
        part = step.rows.part
        if not step.piece or step.exchange.is_recording or step.exchange.interruption:
            return
        # One slice may use no trainable parameter. A whole batch, or many slices in a row, must use one.
        self._gradless = 0 if has_gradient else self._gradless + (_MOST_GRADLESS if len(part) == part.size else 1)
        if self._gradless >= _MOST_GRADLESS:
            raise InputError("The loss has no gradient. Look for detach, item or no_grad on its way.")
        if not math.isfinite(total):
            if math.isnan(total) and len(part) < part.size:
                self._refuse_nan_from_slicing(part)
            raise PacelineError(
                f"Training has diverged: the loss of step {part.step + 1} is {total}. Lower the learning rate, give a "
                "clip_norm, or check the data for NaN. To skip such a step, add --skip-non-finite."
            )

    def _refuse_nan_from_slicing(self, part: Slice) -> None:
        """Raise if the loss is NaN only because it saw a part of the batch, where a lower rate would not help."""
        try:
            (rows,) = self._feed.start([Slice(part.step, 0, part.size, part.size)], True).result()
            with torch.no_grad(), within(whole_batch=None):
                whole = self._built.loss(to_device(rows.batch, self._built.device)).item()
        except UserCodeError:  # The whole batch may not fit in one worker's memory.
            return
        if math.isfinite(whole):
            raise InputError(
                f"In step {part.step + 1} the loss is NaN on a {'grain' if self._settings.exact else 'slice'} of "
                f"{len(part)} rows, but is {whole:.4g} on the whole batch of {part.size}. A mean over the targets "
                "that count is 0/0 where all of them are ignored. Return (sum, count), as "
                "paceline.token_loss(mean, targets) does."
            )

    def _push_early(self, name: str, parameter: Tensor) -> None:
        if self._step is not None:
            self._step.push_early(name, parameter)

    def _rows(self, name: str, learns: bool, could_learn: bool, ids: Ids, places: Array) -> Tensor:
        assert self._store is not None
        can_learn = self._built.tables[name].rows.requires_grad
        if can_learn and not (learns or could_learn):
            raise unfrozen_error(name or "The model", on_servers=False)
        rows = torch.from_numpy(
            self._store.look_up(name, ids) if len(ids) else np.zeros((0, self._spec.tables[name].dim), np.float32)
        )
        if learns and can_learn and torch.is_grad_enabled() and self._step is not None:
            self._step.lookups.append(TableRead(name, ids, rows.requires_grad_(), places))
        return rows
