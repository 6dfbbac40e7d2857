"""The step loop. It is the same for every job, in one process and on a cluster; only the store differs."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from paceline.arrays import Ids, digest
from paceline.metrics.evaluation import Meter, running_text
from paceline.metrics.scores import Scores
from paceline.ps.ledger import Slice
from paceline.ps.step_blocks import IN_FLIGHT
from paceline.ps.store import LocalStore, Store, computing_clock
from paceline.trainer.balance import sparseness
from paceline.trainer.learning import Learner, LoadingLearner, StepBlockLearner
from paceline.trainer.prefetch import Prefetcher
from paceline.trainer.setup import Setup
from paceline.trainer.slice_queue import Renewal, SliceQueue
from paceline.trainer.slicing import Schedule
from paceline.trainer.streams import ENDLESS

_LOG_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SliceReport:
    """What a worker tells the trainer about one slice: its scores, its loss and its costs."""

    worker: int  # its rank among the current workers
    piece: Slice
    scores: Scores
    loss: float  # summed over the good rows
    costs: dict[str, float]  # seconds, bytes and counts, by name, since its last report
    inputs: str = ""  # their digest, for `paceline check`
    steps: int = 1  # More where one process took a step block of whole batches.
    claimed: bool = False  # Whether the worker took it as it became free, and not by the schedule.


class Worker:
    """Computes its slice of each batch. It holds nothing that cannot be rebuilt, so any worker can take any slice."""

    def __init__(self, setup: Setup, learner: Learner, store: Store) -> None:
        self._setup, self._learner, self._store = setup, learner, store
        self._rank, self._size = 0, 1
        self._plan = setup.plan()
        parsers = learner.parsers if setup.settings.prefetch and not setup.checking else 0
        self._ahead = (
            learner.read_ahead()
            if isinstance(learner, LoadingLearner)
            else Prefetcher(learner.read, learner.parse, setup.settings.timeout, parsers)
        )
        self._meter, self._logged_at = Meter(setup.settings.batch), -math.inf

    def regroup(self, store: Store, rank: int, size: int) -> None:
        """Continue as worker `rank` of `size`, with a new store. Prefetched slices are dropped."""
        self._store, self._rank, self._size = store, rank, size
        self._ahead.expect([])

    def close(self) -> None:
        self._ahead.close()
        self._learner.close()

    def train(
        self, first: int, stop: int, schedule: Schedule, renew: Renewal = lambda _: None
    ) -> Iterator[SliceReport]:
        """Compute this worker's slice of each step from `first` up to `stop`, and yield a report on each."""
        slice_queue, store = self._slice_queue(first, stop, schedule, renew), self._store
        unreported: deque[tuple[Slice, Callable[[], Scores], str]] = deque()
        store.costs.clear()
        while (piece := slice_queue.take()) is not None:
            if not piece and store.lockstep:
                self._compute(piece, slice_queue, stop)
                continue
            if not piece:
                store.request(piece, {})
                store.receive()
                store.commit(0)
                continue
            unreported.append((piece, *self._compute(piece, slice_queue, stop)))
            if len(unreported) > IN_FLIGHT * store.takes_step_blocks:
                yield self._report(*unreported.popleft(), stop)
        yield from (self._report(*each, stop) for each in unreported)

    def _compute(self, piece: Slice, slice_queue: SliceQueue, stop: int) -> tuple[Callable[[], Scores], str]:
        """Compute one slice. Return a function that gives its scores and, for `check`, a digest of its inputs."""
        store, learner, started = self._store, self._learner, time.perf_counter()
        if store.takes_step_blocks and isinstance(learner, StepBlockLearner):
            began = computing_clock(store)
            store.request(piece, {})
            later = learner.delegate(store, piece)
            store.costs["compute_seconds"] += computing_clock(store) - began
            return later, ""
        batch = self._ahead.take(piece)
        store.costs["reading_seconds"] += time.perf_counter() - started
        began = computing_clock(store)
        store.request(piece, batch.ids)
        # Reading starts when cores fall idle: in the wait for the servers, or while one thread steps the model.
        read_ahead = partial(self._ahead.expect, [*filter(None, slice_queue.coming)])
        if isinstance(store, LocalStore) and learner.parsers == learner.step_block == 1:
            store.before_stepping = read_ahead
        else:
            read_ahead()
        if slice_queue.coming and slice_queue.coming[0].step == piece.step + 1 < stop:
            store.prefetch(partial(self._ids_if_read, slice_queue.coming[0]))
        inputs = digest(learner.inputs(batch)) if self._setup.checking else ""
        scores = learner.learn(store, piece, batch)
        store.costs["compute_seconds"] += computing_clock(store) - began
        return lambda: scores, inputs

    def _ids_if_read(self, piece: Slice) -> tuple[Slice, Mapping[str, Ids]] | None:
        batch = self._ahead.ready(piece)
        return None if batch is None else (piece, batch.ids)

    def _report(self, piece: Slice, outcome: Callable[[], Scores], inputs: str, stop: int) -> SliceReport:
        store, scores, steps = self._store, outcome(), self._plan.steps_in(piece)
        began, loss = time.perf_counter(), scores.loss()
        store.costs["compute_seconds"] += time.perf_counter() - began
        report = SliceReport(self._rank, piece, scores, loss, dict(store.costs), inputs, steps, store.takes_step_blocks)
        store.costs.clear()
        self._log(piece.step + steps, scores, loss, last=piece.step + steps >= stop)
        return report

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        return self._learner.evaluate(self._store, split, step, self._rank, self._size)

    def _slice_queue(self, first: int, stop: int, schedule: Schedule, renew: Renewal) -> SliceQueue:
        slice_queue = SliceQueue(self._plan, first, stop, self._ahead.depth)
        if self._setup.settings.slack is None:
            slice_queue.claim_from(self._store)
        elif self._store.takes_step_blocks and isinstance(self._learner, StepBlockLearner):
            slice_queue.claim_step_blocks(self._store, self._learner.step_blocks(first, stop))
        elif self._learner.step_block > 1:
            slice_queue.step_block(self._learner.step_block)
        else:
            last_step = min(self._setup.last_step(), self._plan.known_steps or ENDLESS)
            slice_queue.follow(
                schedule, renew, self._rank, last_step, self._store.everyone_steps or self._store.lockstep
            )
        return slice_queue

    def _log(self, step: int, scores: Scores, loss: float, last: bool) -> None:
        self._meter.add(scores, loss)
        if last or time.monotonic() - self._logged_at >= _LOG_SECONDS * sparseness(self._size):
            self._logged_at, epoch = time.monotonic(), -(-step // self._plan.steps_per_epoch)
            log.info("epoch %d step %d %s", epoch, step, running_text(self._meter.read()))
