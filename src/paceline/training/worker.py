"""The step loop. It is the same for every job, in one process and on a cluster; only the store differs."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from paceline.arrays import digest
from paceline.ps.ledger import Slice
from paceline.ps.store import Store
from paceline.training.ahead import ReadAhead
from paceline.training.learning import Learner
from paceline.training.metrics import Meter, Scores, running_text
from paceline.training.setup import Setup
from paceline.training.shares import Schedule

_LOG_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """A worker's account of one slice."""

    worker: int
    piece: Slice
    scores: Scores
    loss: float  # summed over the good rows
    costs: dict[str, float]  # reading, compute, communication and wait seconds; gradient bytes
    inputs: str = ""  # their digest, for `paceline check`
    steps: int = 1  # More where one process took a stride of whole batches.


class Worker:
    """Holds nothing that cannot be rebuilt: any worker can compute any slice."""

    def __init__(self, setup: Setup, learner: Learner, store: Store, index: int) -> None:
        self._setup, self._learner, self._store, self._index = setup, learner, store, index
        self._plan, self._last_step = setup.plan(), setup.last_step()
        self._ahead = ReadAhead(
            learner.read, learner.parse, setup.settings.timeout, 0 if setup.checking else learner.parsers
        )
        self._meter, self._logged_at = Meter(setup.settings.batch), -math.inf

    def close(self) -> None:
        self._ahead.close()
        self._learner.close()

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report]:
        pieces = self._pieces(first, stop, schedule)
        # A claimed batch waits for this worker alone, so under async it holds only one in reserve.
        coming = deque(islice(pieces, 1 if self._setup.settings.slack is None else self._ahead.depth))
        while coming and coming[0].step < stop:
            started, before = time.perf_counter(), self._store_costs()
            piece = coming.popleft()
            batch = self._ahead.take(piece) if len(piece) else None
            read = time.perf_counter()
            coming.extend(islice(pieces, 1))
            if batch is None:
                self._store.request(piece, {})
                self._store.receive()
                self._store.commit(0)
                continue
            self._store.request(piece, batch.ids)
            # Only now, so that on a busy machine reading fills the wait for the servers.
            self._ahead.expect(filter(None, coming))
            inputs = digest(self._learner.inputs(batch)) if self._setup.checking else ""
            scores = self._learner.learn(self._store, piece, batch)
            loss = scores.loss()
            costs = {name: total - before[name] for name, total in self._store_costs().items()}
            busy = time.perf_counter() - read - costs["communication_seconds"] - costs["wait_seconds"]
            costs |= {"reading_seconds": read - started, "compute_seconds": busy}
            report = Report(self._index, piece, scores, loss, costs, inputs, self._plan.steps_in(piece))
            self._log(piece.step + report.steps, scores, loss, last=not coming or coming[0].step >= stop)
            yield report

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        return self._learner.evaluate(self._store, split, step, self._index, max(1, self._setup.settings.workers))

    def _pieces(self, first: int, stop: int, schedule: Schedule) -> Iterator[Slice]:
        """Yield this worker's slices, and perhaps a few past `stop`, to be read during the pause."""
        if self._setup.settings.slack is None:
            while (step := self._store.claim(stop)) is not None:
                yield self._plan.whole(step)
        elif (most := self._learner.stride) > 1:
            count = 1  # The first step is reported by itself.
            while first < stop:
                yield (piece := self._plan.stride(first, min(count, stop - first)))
                first += self._plan.steps_in(piece)
                count = most - first % self._plan.steps_per_epoch % most  # Aligned, so that few straddle two windows.
        else:
            for step in range(first, min(stop + self._ahead.depth, self._last_step)):
                if (piece := schedule.slice_of(self._index, self._plan.whole(step))) or self._store.everyone_steps:
                    yield piece

    def _store_costs(self) -> dict[str, float]:
        names = ("communication_seconds", "wait_seconds", "gradient_bytes")
        return {name: getattr(self._store, name) for name in names}

    def _log(self, step: int, scores: Scores, loss: float, last: bool) -> None:
        self._meter.add(scores, loss)
        if last or time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at, epoch = time.monotonic(), -(-step // self._plan.steps_per_epoch)
            log.info("epoch %d step %d %s", epoch, step, running_text(self._meter.read()))
