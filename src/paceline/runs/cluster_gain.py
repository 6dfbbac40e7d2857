"""Telling the user, before training, that a cluster will not be sooner than one process."""

from paceline.trainer.job_type import step_job
from paceline.trainer.setup import Setup

# Rough costs of a cluster on a current processor. They only decide whether one line is printed.
_START_SECONDS, _STEP_SECONDS = 1.0, 0.002


def too_small(setup: Setup) -> str | None:
    """Return the line to print, if the workers save less than the cluster costs."""
    settings, kind = setup.settings, step_job(setup.settings)
    if settings.workers < 2 or setup.checking or setup.stream or (row_seconds := kind.row_seconds(setup)) is None:
        return None
    plan, steps = setup.plan(), setup.last_step()
    saved = row_seconds * plan.rows * steps / plan.steps_per_epoch * (1 - 1 / settings.workers)
    takes_step_blocks = settings.servers == 1 and kind.training(setup, "cpu").take_step_block is not None
    if saved < _START_SECONDS:
        return "This job is too small to gain from a cluster: one process, with no --workers, will finish sooner."
    if saved < _START_SECONDS + steps * _STEP_SECONDS * (not takes_step_blocks):
        remedy = "a larger --batch" + ", or --workers alone" * (kind.default_layout == "one server")
        return (
            f"This job's steps of {settings.batch:,} rows are too small to gain from this cluster: one process will "
            f"finish sooner. Try {remedy}."
        )
    return None
