"""Keeping a federated run's `Fit`, by which its model is judged as any other is. No privacy is spent on it."""

from typing import Any

import numpy as np

from paceline.federated.models import Examples
from paceline.federated.rounds import Round
from paceline.training import verdict
from paceline.training.progress import Fit, Progress
from paceline.training.verdict import Verdict

_NOT_FINITE = 1e99  # A manifest cannot hold NaN.


def note_round(fit: Fit, round: Round, rows: list[int], has_blown_up: bool) -> None:
    """The recent loss is that of the round's last local epochs."""
    loss = _NOT_FINITE if has_blown_up else round.mean_of("loss", rows)
    if fit.first_loss is None:
        fit.first_loss = round.mean_of("first_loss", rows)
    if loss is not None:
        fit.recent_loss, fit.recent_weight = loss, 1.0
    if round.labels:
        recent = np.sum([round.labels[each] for each in sorted(round.labels)], axis=0)
        fit.recent_labels, fit.labels = recent.tolist(), (recent + (fit.labels or 0)).tolist()


def of_held_out(examples: Examples, figures: dict[str, Any], classes: int) -> Fit:
    """Private sites tell no loss and no counts, so the coordinator's own rows stand in for theirs."""
    labels = examples.label_weights(classes)
    return Fit(labels, labels, figures["logloss"] or 0.0, 1.0)


def judged(progress: Progress, test: Examples | None, figures: dict[str, Any] | None, classes: int) -> Verdict:
    """`figures` are those of the `test` rows, which only warn. `classes` is 0 for a loss of the user's own."""
    if progress.fit.recent_loss >= _NOT_FINITE:
        return Verdict("Its loss is no longer finite. Lower the learning rate.")
    found = verdict.of_model(progress)
    if found.failure or found.warnings or test is None or figures is None:
        return found
    if verdict.is_not_a_number(figures):
        return Verdict(warnings=["the test loss is NaN."])
    if classes:
        constant = max(map(verdict.constant_loss, (test.label_weights(classes), progress.fit.labels)))
        found = verdict.of_loss("test loss", figures["logloss"], constant, classes)
    return Verdict(warnings=[f"the model's {found.failure.removeprefix('Its ')}"]) if found.failure else found
