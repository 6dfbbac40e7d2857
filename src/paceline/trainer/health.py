"""Whether a run has learned anything. The yardstick is the loss of a constant, such as the labels' rates.

It follows from a checkpoint alone, so `train`, `--resume` and `export` agree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.arrays import Floats
from paceline.errors import PacelineError
from paceline.metrics.scores import Scores
from paceline.trainer.progress import Progress, TrainingStats

_FAILS_AT, _WARNS_AT = 10.0, 2.0  # times a constant's loss
_FAR_ODDS, _FAR_ERRORS = 2.0, 4.0
_SUSPECT_AUC, _FEWEST_TO_SUSPECT = 0.99995, 500
_CONSTANTS = ("a constant prediction", "always predicting the labels' rates")
_REMEDY = "Lower the learning rate, or look for features or weights of a wrong scale."


@dataclass
class ModelHealth:
    failure: str | None = None
    warnings: list[str] = field(default_factory=list)


def note_step(fit: TrainingStats, scores: Scores, loss: float, epoch_rows: int) -> None:
    """Add a step's rows, scored before they were learned from. Recent means about a twentieth of an epoch."""
    if not (weight := scores.weight()):
        return
    kept = math.exp(-scores.count() / min(20_000, max(200, epoch_rows / 20)))
    fit.recent_loss, fit.recent_weight = kept * fit.recent_loss + loss, kept * fit.recent_weight + weight
    fit.first_loss = loss / weight if fit.first_loss is None else fit.first_loss
    if (labels := scores.objective.label_weights(scores)) is not None:
        fit.labels = (labels + (fit.labels or 0)).tolist()
        fit.recent_labels = (labels + kept * np.array(fit.recent_labels or 0)).tolist()
    elif (blind := scores.objective.blind_loss(scores)) is not None:
        fit.blind_loss, fit.weight = fit.blind_loss + blind, fit.weight + weight
        fit.recent_blind_loss = kept * fit.recent_blind_loss + blind


def constant_loss(labels: Sequence[float]) -> float:
    """Given each class's count of rows, or their weight."""
    return -sum(each * math.log(each / sum(labels)) for each in labels if each > 0) / (sum(labels) or 1)


def of_loss(name: str, loss: float | None, constant: float, classes: int) -> ModelHealth:
    """A rare label makes a constant's loss tiny, so a model fails only at twice the loss of a blind guess, or more.

    `classes` is 1 where the labels are numbers, or several.
    """
    if loss is None or math.isnan(loss):
        return ModelHealth(f"Its {name} is NaN. {_REMEDY}")
    said = f"{name} is {loss:,.4g}, where {_CONSTANTS[classes > 1]} gives {constant:.4g}. {_REMEDY}"
    if loss > max(_FAILS_AT * constant, 2 * math.log(classes)):
        return ModelHealth(f"Its {said}")
    return ModelHealth(warnings=[f"the model's {said}"] * (loss > _WARNS_AT * constant > 0))


def is_not_a_number(figures: dict[str, Any] | None) -> bool:
    has_loss = figures and figures["rows"] > figures.get("unknown_items", 0)  # An unknown item has none.
    return bool(figures and has_loss and figures.get("logloss", figures.get("loss")) is None)


def of_model(progress: Progress, test: dict[str, Any] | None = None) -> ModelHealth:
    """Validation rows decide where there are any, and otherwise the last training rows. Test rows only warn."""
    fit, valid = progress.fit, progress.valid
    if is_not_a_number(valid):
        return ModelHealth(
            "Its validation loss is NaN. Look for such a value in the validation rows, or lower the rate."
        )
    if not fit.recent_weight:  # No step was taken, or the checkpoint is from before fits were kept.
        return ModelHealth()
    recent = fit.recent_loss / fit.recent_weight
    if not (fit.labels or fit.blind_loss):  # A user's own loss has no constant, so it is held to its own start.
        has_grown = fit.first_loss is not None and recent > _FAILS_AT * fit.first_loss > 0
        said = f"the loss has grown from {fit.first_loss:,.4g} to {recent:,.4g}. {_REMEDY}"
        return ModelHealth(warnings=[said] * has_grown + ["the test loss is NaN."] * is_not_a_number(test))
    name, loss, classes = "final training loss", recent, len(fit.labels) or 1
    if fit.labels:
        usual, constant = constant_loss(fit.labels), constant_loss(fit.recent_labels)
    else:  # One huge label among the held-out rows would fail a good model, so the training rows decide.
        usual, constant = fit.blind_loss / fit.weight, fit.recent_blind_loss / fit.recent_weight
        valid = test = None
    if valid and valid["logloss"] is not None:
        name, loss, constant = "validation loss", valid["logloss"], _constant_of(valid, fit.labels)
    verdict = of_loss(name, loss, max(constant, usual), classes)
    # A network that has blown up and died predicts a constant, and only its epoch's loss shows why.
    blown = of_loss("last epoch's loss", progress.epochs[-1]["loss"] or 0, usual, classes).failure
    if blown and not verdict.failure:
        verdict = (
            ModelHealth(blown) if loss >= constant else ModelHealth(warnings=[f"the model has recovered. {blown}"])
        )
    if test and test["logloss"] is not None and not verdict.warnings:
        tested = of_loss("test loss", test["logloss"], max(_constant_of(test, fit.labels), usual), classes)
        verdict.warnings = [f"the model's {tested.failure.removeprefix('Its ')}"] if tested.failure else tested.warnings
    if (
        valid
        and "observed_rate" in valid
        and valid["rows"] >= _FEWEST_TO_SUSPECT
        and (valid["auc"] or 0) > _SUSPECT_AUC
    ):
        verdict.warnings.append(
            "the validation AUC is 1. Check that no column gives the label away, such as one that is filled in later."
        )
    return verdict


def of_labels(fit: TrainingStats, negative_rate: float) -> list[str]:
    """Return warnings of rows with one label, or with a rate of positives far from that of the run before."""
    if sum(each > 0 for each in fit.labels) == 1:
        return [
            "every row that was learned from has the same label, so the model now predicts it for all rows. "
            "Check that the labels were all there."
        ]
    if not len(fit.labels) == len(fit.earlier_labels) == 2:
        return []
    counts = np.array([fit.labels, fit.earlier_labels]) + 0.5  # So that a class with no rows has finite odds.
    odds = counts[:, 1] / counts[:, 0] * [negative_rate, fit.earlier_negative_rate]
    if abs(math.log(odds[0] / odds[1])) < max(math.log(_FAR_ODDS), _FAR_ERRORS * math.sqrt((1 / counts).sum())):
        return []
    now, before = odds / (1 + odds)
    return [
        f"the label rate of these rows is {now:.2%}, against {before:.2%} in the --from run, and scores will move "
        "with it. Check that the labels were all there, and that --negative-rate is right."
    ]


def _constant_of(figures: dict[str, Any], labels: Sequence[float]) -> float:
    rate = figures.get("observed_rate")
    return constant_loss(labels if rate is None else [1 - rate, rate])


def check_finite(values: Floats, step: int) -> None:
    if not np.isfinite(values).all():
        raise diverged(step)


def diverged(step: int) -> PacelineError:
    return PacelineError(
        f"Training has diverged: after step {step} the model is no longer finite. "
        "Lower the learning rate: --lr, --alpha, or your optimiser's."
    )


def all_skipped(steps: str) -> PacelineError:
    return PacelineError(
        f"{steps} were all skipped, so nothing is learned. A step is skipped if its loss has a count of 0, if a loop's "
        "body does not call loop.step, or under --skip-non-finite. Check the targets, and the learning rate."
    )
