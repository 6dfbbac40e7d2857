"""The step loop. It is the same in one process and on a cluster; only the store differs."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from paceline.arrays import Floats
from paceline.data.lines import Lines
from paceline.ps.layout import Layout
from paceline.ps.ledger import Slice
from paceline.ps.shard import Shard
from paceline.ps.store import LocalStore, Store
from paceline.training import scoring
from paceline.training.ahead import ReadAhead
from paceline.training.compute import Compute
from paceline.training.job import Batch, Job, Striding
from paceline.training.metrics import Meter, Scores, shown
from paceline.training.setup import Setup
from paceline.training.shares import Schedule

_LOG_SECONDS = 1.0
_STRIDE_ROWS = 8192
_MOST_PARSERS = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """A worker's account of one slice."""

    worker: int
    piece: Slice
    scores: Scores
    loss: float  # summed over the good rows
    costs: dict[str, float]  # reading, compute, communication and wait seconds; gradient bytes
    steps: int = 1  # More where one process took a stride of whole batches.


class Worker:
    """Holds nothing that cannot be rebuilt: any worker can compute any slice."""

    def __init__(self, setup: Setup, job: Job, store: Store, index: int) -> None:
        self._setup, self._job, self._store, self._index = setup, job, store, index
        settings = setup.settings
        self._grain = settings.grain if settings.exact else None
        self._skip_bad = settings.bad_rows == "skip"
        self._plan, self._last_step = setup.plan(), setup.last_step()
        self._compute = Compute(job, settings.threads)
        self._strider = job if isinstance(job, Striding) and isinstance(store, LocalStore) else None
        # Steps in a stride follow each other on one thread, so the others parse.
        parsers = min(settings.threads, _MOST_PARSERS) if self._strider else 1
        self._ahead = ReadAhead(self._plan.read, self._parse, settings.timeout, parsers)
        self._meter, self._logged_at = Meter(settings.batch), -np.inf

    def close(self) -> None:
        self._ahead.close()
        self._compute.close()

    def warm_up(self) -> None:
        """Compile a step on throwaway state, so that the first real one meets no deadline late."""
        lines = self._plan.dataset.sample(1)
        batch, piece = self._parse(lines, skip_bad=True), Slice(0, 0, len(lines), len(lines))
        store = LocalStore(Shard(Layout(self._job.spec, 1), 0))
        store.request(piece, batch.ids)
        self._learn(store, piece, batch)

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report]:
        pieces = self._pieces(first, stop, schedule)
        # A claimed batch waits for this worker alone, so under async it holds only one in reserve.
        coming = deque(islice(pieces, 1 if self._setup.settings.slack is None else self._ahead.depth))
        while coming and coming[0].step < stop:
            started, before = time.perf_counter(), self._store_costs()
            batch = self._ahead.take(piece := coming.popleft())
            read = time.perf_counter()
            coming.extend(islice(pieces, 1))
            self._store.request(piece, batch.ids)
            # Only now, so that on a busy machine reading fills the wait for the servers.
            self._ahead.expect(coming)
            scores = Scores(
                self._learn(self._store, piece, batch), batch.labels, len(piece) - len(batch), batch.weights
            )
            loss = scores.loss()
            costs = {name: total - before[name] for name, total in self._store_costs().items()}
            busy = time.perf_counter() - read - costs["communication_seconds"] - costs["wait_seconds"]
            costs |= {"reading_seconds": read - started, "compute_seconds": busy}
            report = Report(self._index, piece, scores, loss, costs, self._steps_in(piece))
            self._log(piece.step + report.steps, scores, loss, last=not coming or coming[0].step >= stop)
            yield report

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        """Score this worker's batches of a split. No row is padded or repeated."""
        for batch, size in scoring.batches(
            self._job,
            self._setup.datasets[split],
            need_labels=True,
            skip_bad=self._skip_bad,
            worker=self._index,
            workers=max(1, self._setup.settings.workers),
        ):
            yield scoring.score(self._job, self._compute, self._store, step, batch, size)

    def _pieces(self, first: int, stop: int, schedule: Schedule) -> Iterator[Slice]:
        """Yield this worker's slices, and perhaps a few past `stop`, to be read during the pause."""
        if self._setup.settings.slack is None:
            while (step := self._store.claim(stop)) is not None:
                yield self._plan.whole(step)
        elif self._strider:
            count, most = 1, max(1, _STRIDE_ROWS // self._plan.batch)  # The first step is reported by itself.
            while first < stop:
                yield (piece := self._plan.stride(first, min(count, stop - first)))
                first += self._steps_in(piece)
                count = most - first % self._plan.steps_per_epoch % most  # Aligned, so that few straddle two windows.
        else:
            steps = range(first, min(stop + self._ahead.depth, self._last_step))
            yield from filter(None, (schedule.slice_of(self._index, self._plan.whole(step)) for step in steps))

    def _steps_in(self, piece: Slice) -> int:
        return -(-piece.size // self._plan.batch)

    def _parse(self, lines: Lines, skip_bad: bool = False) -> Batch:
        records, skip_bad = self._plan.dataset.records, skip_bad or self._skip_bad
        if self._strider:
            return self._strider.parse_steps(records, lines, self._plan.batch, skip_bad=skip_bad)
        return self._job.parse(records, lines, need_labels=True, skip_bad=skip_bad)

    def _learn(self, store: Store, piece: Slice, batch: Batch) -> Floats:
        if self._strider and isinstance(store, LocalStore):
            logits = self._strider.take_steps(store.shard, batch)
            store.shard.ledger.step += self._steps_in(piece)
            scoring.check_finite(logits, store.shard.ledger.step)
            return logits
        network = self._job.network(store.receive(), training=True)
        logits = np.empty(len(batch), np.float32)
        for name, sums in self._compute.gradients(network, batch, self._grain, logits):
            store.push(name, sums)
        scoring.check_finite(logits, piece.step)
        store.commit(len(batch))
        return logits

    def _store_costs(self) -> dict[str, float]:
        names = ("communication_seconds", "wait_seconds", "gradient_bytes")
        return {name: getattr(self._store, name) for name in names}

    def _log(self, step: int, scores: Scores, loss: float, last: bool) -> None:
        self._meter.add(scores, loss)
        if last or time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at, figures = time.monotonic(), self._meter.read()
            epoch = -(-step // self._plan.steps_per_epoch)
            log.info(
                "epoch %d step %d loss %s AUC %s batch AUC %s",
                epoch, step, *(shown(figures[name]) for name in ("loss", "auc", "batch_auc")),
            )  # fmt: skip
