"""The step loop. It is the same in one process and on a cluster; only the store differs."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Floats
from paceline.ps.layout import Layout
from paceline.ps.ledger import Slice
from paceline.ps.shard import Shard
from paceline.ps.store import LocalStore, Store
from paceline.training import ahead, scoring
from paceline.training.compute import Compute
from paceline.training.job import Batch, Job
from paceline.training.metrics import Meter, Scores, shown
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


class Worker:
    """Holds nothing that cannot be rebuilt: any worker can compute any slice."""

    def __init__(self, setup: Setup, job: Job, store: Store, index: int) -> None:
        self._setup, self._job, self._store, self._index = setup, job, store, index
        settings = setup.settings
        self._grain = settings.grain if settings.exact else None
        self._skip_bad = settings.bad_rows == "skip"
        self._plan, self._last_step = setup.plan(), setup.last_step()
        self._compute = Compute(job, settings.threads)
        self._ahead = ahead.ReadAhead(self._read, settings.timeout)
        self._meter, self._logged_at = Meter(), -np.inf

    def close(self) -> None:
        self._ahead.close()
        self._compute.close()

    def warm_up(self) -> None:
        """Compile a step on throwaway state, so that the first real one meets no deadline late."""
        dataset = self._plan.dataset
        batch = self._job.parse(dataset.records, dataset.sample(1).compact(), need_labels=True, skip_bad=True)
        store = LocalStore(Shard(Layout(self._job.spec, 1), 0))
        store.request(Slice(0, 0, len(dataset), len(dataset)), batch.ids)
        self._learn(store, 0, batch)

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report]:
        def own_slices(steps: range) -> Iterator[Slice]:
            return filter(None, (schedule.slice_of(self._index, self._plan.whole(step)) for step in steps))

        for piece in own_slices(range(first, stop)):
            started, before = time.perf_counter(), self._store_costs()
            batch = self._ahead.take(piece)
            read = time.perf_counter()
            self._store.request(piece, batch.ids)
            # Only now, so that on a busy machine reading fills the wait for the servers.
            self._ahead.expect(own_slices(range(piece.step + 1, min(piece.step + 1 + ahead.DEPTH, self._last_step))))
            scores = Scores(self._learn(self._store, piece.step, batch), batch.labels, len(piece) - len(batch))
            loss = scores.loss()
            costs = {name: total - before[name] for name, total in self._store_costs().items()}
            busy = time.perf_counter() - read - costs["communication_seconds"] - costs["wait_seconds"]
            costs |= {"reading_seconds": read - started, "compute_seconds": busy}
            self._log(piece.step + 1, scores, loss, last=piece.step + 1 == stop)
            yield Report(self._index, piece, scores, loss, costs)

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

    def _read(self, piece: Slice) -> Batch:
        records = self._plan.dataset.records
        return self._job.parse(records, self._plan.read(piece), need_labels=True, skip_bad=self._skip_bad)

    def _learn(self, store: Store, step: int, batch: Batch) -> Floats:
        network = self._job.network(store.receive(), training=True)
        logits = np.empty(len(batch), np.float32)
        for name, sums in self._compute.gradients(network, batch, self._grain, logits):
            store.push(name, sums)
        scoring.check_finite(logits, step)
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
