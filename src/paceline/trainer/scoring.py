"""Scoring rows without learning from them: for validation on workers, and for `eval` and `predict`."""

import math
from collections.abc import Iterator

import numpy as np

from paceline.arrays import Floats
from paceline.errors import PacelineError
from paceline.metrics.evaluation import Scores
from paceline.models.rows.protocols import Batch, RowJob
from paceline.ps.ledger import Slice
from paceline.ps.store import Store
from paceline.trainer.compute import ComputePool
from paceline.trainer.plan import BatchPlan, RowDataset

_BATCH_ROWS = 4096


def batches(
    job: RowJob, dataset: RowDataset, *, need_labels: bool, skip_bad: bool, worker: int = 0, workers: int = 1
) -> Iterator[tuple[Batch, int]]:
    """Yield a worker's batches in file order, each with its count of rows, good and bad."""
    plan = BatchPlan(dataset, _BATCH_ROWS)
    for number in range(worker, plan.steps_per_epoch, workers):
        lines = plan.read(plan.whole(number))
        yield job.parse(dataset.records, lines, need_labels=need_labels, skip_bad=skip_bad), len(lines)


def score(job: RowJob, compute: ComputePool, store: Store, step: int, batch: Batch, size: int) -> Scores:
    """Every score that leaves paceline comes from here, so here alone it is corrected for dropped negatives."""
    store.request(Slice(step, 0, 0, 0), batch.ids)
    logits = compute.logits(job.network(store.receive()), batch)
    check_finite(logits, step)
    logits += np.float32(math.log(job.negative_rate))  # Dropping them had divided the odds by this rate.
    return Scores(logits, batch.labels, size - len(batch), batch.weights, groups=batch.groups)


def check_finite(values: Floats, step: int) -> None:
    if not np.isfinite(values).all():
        raise diverged(step)


def diverged(step: int) -> PacelineError:
    return PacelineError(
        f"Training has diverged: after step {step} the model is no longer finite. "
        "Lower the learning rate: --lr, --alpha, or your optimiser's."
    )
