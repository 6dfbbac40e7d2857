"""The `TrainingStats` of a federated run, for the health check that all jobs share. They spend no privacy."""

from typing import Any

import numpy as np

from paceline.federated.examples import Examples
from paceline.federated.rounds import Round
from paceline.trainer import health
from paceline.trainer.health import ModelHealth
from paceline.trainer.progress import Progress, TrainingStats

_NOT_FINITE = 1e99  # A manifest cannot hold NaN.


def note_round(fit: TrainingStats, round: Round, rows: list[int], has_diverged: bool) -> None:
    """Record a round's statistics. The recent loss is that of the clients' last local epochs."""
    loss = _NOT_FINITE if has_diverged else round.mean_of("loss", rows)
    if fit.first_loss is None:
        fit.first_loss = round.mean_of("first_loss", rows)
    if loss is not None:
        fit.recent_loss, fit.recent_weight = loss, 1.0
    if recent := round.label_weights():
        fit.recent_labels, fit.labels = recent, np.add(recent, fit.labels or 0).tolist()


def of_held_out(examples: Examples, figures: dict[str, Any], classes: int) -> TrainingStats:
    """Private sites report no loss or label counts, so take them from the coordinator's own rows."""
    labels = examples.label_weights(classes)
    return TrainingStats(labels, labels, figures["logloss"] or 0.0, 1.0)


def model_health(
    progress: Progress, test: Examples | None, figures: dict[str, Any] | None, classes: int
) -> ModelHealth:
    """`figures` are those of the `test` rows, which can only cause a warning. `classes` is 0 for a user's loss."""
    if progress.fit.recent_loss >= _NOT_FINITE:
        return ModelHealth("Its loss is no longer finite. Lower the learning rate.")
    found = health.of_model(progress)
    if found.failure or found.warnings or test is None or figures is None:
        return found
    if health.is_not_a_number(figures):
        return ModelHealth(warnings=["the test loss is NaN."])
    if classes:
        constant = max(map(health.constant_loss, (test.label_weights(classes), progress.fit.labels)))
        found = health.of_loss("test loss", figures["logloss"], constant, classes)
    return ModelHealth(warnings=[f"the model's {found.failure.removeprefix('Its ')}"]) if found.failure else found
