"""The plain PyTorch loop that any `paceline.Job` with a map-style data set is held against."""

import numpy as np
import torch
from torch.utils.data import default_collate

from paceline.models.pytorch.feeds import sampling_of
from paceline.trainer.items import IndexedDataset, IndexedPlan


def batches_in_order(rows, batch, steps, drop_last=False):
    starts = range(0, rows - (batch - 1) * drop_last, batch)
    return [range(start := starts[step % len(starts)], min(rows, start + batch)) for step in range(steps)]


def batches_of_run(job, batch, steps, shuffle=False):
    """Return the indices that a run's steps get, where the job's sampling decides those."""
    plan = IndexedPlan(IndexedDataset("data", 0, len(job.data), "", drop_last=job.drop_last), batch, shuffle=shuffle)
    plan.sampling = sampling_of(job)
    return [plan.indices(plan.whole(step)).tolist() for step in range(steps)]


def plain_model(job, batches, after_step=lambda *_: None):
    """Each batch is some indices. A step whose loss counts nothing, or is not finite, is skipped."""
    torch.manual_seed(0)
    model = job.model().train()
    optimizer = job.optimizer(list(model.parameters()))
    scheduler = job.schedule and job.schedule(optimizer)
    for step, indices in enumerate(batches, 1):
        loss = job.loss(model, (job.collate or default_collate)([job.data[at] for at in indices]))
        loss = loss[0] / loss[1] if isinstance(loss, tuple) else loss
        if loss.isfinite():
            loss.backward()
            if job.clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip_norm)
            optimizer.step()
        after_step(step, model, optimizer)
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return model


def as_arrays(state):
    state = state.state_dict() if isinstance(state, torch.nn.Module) else state
    return {
        name: (each.float() if each.dtype == torch.bfloat16 else each).numpy().copy() for name, each in state.items()
    }


def plain_arrays(job, batches):
    return as_arrays(plain_model(job, batches))


def gap(found, expected, start):
    """Return the distance between two models, as a share of how far the second has come."""
    assert found.keys() == expected.keys()
    norms = [
        sum(np.square(each[name] - expected[name], dtype=np.float64).sum() for name in expected)
        for each in (found, start)
    ]
    return (norms[0] / norms[1]) ** 0.5
