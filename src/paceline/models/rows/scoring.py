"""Scoring rows without learning from them: for validation on workers, and for `eval` and `predict`."""

import math
from collections.abc import Iterator

import numpy as np

from paceline.metrics.scores import Scores
from paceline.models.rows.model import FeatureBatch, RowModel
from paceline.ps.ledger import Slice
from paceline.ps.store import Store
from paceline.trainer.compute import ComputePool
from paceline.trainer.health import check_finite
from paceline.trainer.plan import BatchPlan, RowDataset

BATCH_ROWS = 4096


def batches(
    model: RowModel, dataset: RowDataset, *, need_labels: bool, skip_bad: bool, worker: int = 0, workers: int = 1
) -> Iterator[tuple[FeatureBatch, int]]:
    """Yield a worker's batches in file order, each with its count of rows, good and bad."""
    plan = BatchPlan(dataset, BATCH_ROWS)
    for number in range(worker, plan.steps_per_epoch, workers):
        lines = plan.read(plan.whole(number))
        yield model.parse(dataset.records, lines, need_labels=need_labels, skip_bad=skip_bad), len(lines)


def score(model: RowModel, compute: ComputePool, store: Store, step: int, batch: FeatureBatch, size: int) -> Scores:
    """Every score that leaves paceline comes from here, so here alone it is corrected for dropped negatives."""
    store.request(Slice(step, 0, 0, 0), batch.ids)
    logits = compute.logits(model.network(store.receive()), batch, model.logits_shape)
    check_finite(logits, step)
    logits += np.float32(math.log(model.settings.negative_rate))  # Dropping them had divided the odds by this rate.
    return Scores(model.objective, logits, batch.labels, size - len(batch), batch.weights, groups=batch.groups)
