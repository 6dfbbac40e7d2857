"""Objectives: what a model predicts, and so its loss, its predictions and the figures that measure it.

`Objective.loss` is the definition, in PyTorch. The other methods use numpy, so that a job with a compiled model
never imports PyTorch, and tests hold them to the definition.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Array, Floats
from paceline.kernels.logistic import logit_gradients
from paceline.metrics.ranking import FALSE_POSITIVE_RATES, Calibration, auc, group_figures, true_positive_rates

if TYPE_CHECKING:
    from torch import Tensor

    from paceline.metrics.scores import Scores


class Objective(ABC):
    name: str
    output_axes: int  # of the outputs for some rows: 1 for one value each, and 2 for several
    label_axes = 1  # of their labels, likewise

    def described(self) -> dict[str, Any]:
        """Return what `registry.objective_from` makes it of, as JSON can hold it."""
        return {"name": self.name}

    @abstractmethod
    def summed_loss(self, scores: "Scores") -> float: ...

    @abstractmethod
    def figures(self, predicted: "Scores", loss: float) -> dict[str, Any]:
        """Measure a whole set. `predicted` holds predictions in place of logits, and `loss` is their summed loss."""

    def summed_losses(self, scores: "Scores") -> tuple[float, ...]:
        """Return the summed loss, or its terms if the figures tell them apart."""
        return (self.summed_loss(scores),)

    def measure(self, predicted: "Scores", losses: tuple[float, ...]) -> dict[str, Any]:
        """Return the figures, given the totals of `summed_losses`."""
        return self.figures(predicted, sum(losses))

    def predictions(self, logits: Floats) -> Floats:
        return logits

    def curves(self, predicted: "Scores") -> dict[str, Any] | None:
        """Return points to draw in the report, if there are any."""
        return None

    def running_figures(self, window: "Scores", batch: "Scores") -> dict[str, float | None]:
        """Return the figures for a progress line, given the recent training rows and the last batch."""
        return {}

    def label_weights(self, scores: "Scores") -> Array | None:
        """Return the total weight of each class, if the labels are classes."""
        return None

    def blind_loss(self, scores: "Scores") -> float | None:
        """Return the summed loss of outputs that are all 0: a number's centre, or even chances. None if unknown."""
        return None


class Supervised(Objective):
    """An objective that paceline computes itself, from a model's outputs and the rows' labels."""

    @abstractmethod
    def loss(self, logits: "Tensor", labels: "Tensor", weights: "Tensor") -> tuple["Tensor", int]:
        """Return the weighted sum of the losses, and the count of rows. A step divides by the global count."""

    @abstractmethod
    def gradient(self, logits: Floats, labels: Floats, weights: Floats) -> Floats:
        """Return the gradient of that sum with respect to the logits."""


class _Classification(Supervised):
    @abstractmethod
    def _row_losses(self, logits: Floats, labels: Floats) -> Array: ...

    @abstractmethod
    def _one_against_rest(self, predicted: "Scores") -> list[tuple[Floats, Array]]:
        """Return each class's probabilities and labels. With two classes, return only the second's."""

    @abstractmethod
    def _quality(self, predicted: "Scores") -> dict[str, float | None]: ...

    def summed_loss(self, scores: "Scores") -> float:
        return scores.weighted_sum(self._row_losses(scores.logits, scores.labels))

    def blind_loss(self, scores: "Scores") -> float:
        return scores.weight() * math.log(2 if self.output_axes == 1 else scores.logits.shape[1])

    def figures(self, predicted: "Scores", loss: float) -> dict[str, Any]:
        weight = predicted.weight()
        figures: dict[str, Any] = {"rows": predicted.count(), **self._quality(predicted)}
        figures |= {"logloss": loss / weight if weight else None, "skipped_rows": predicted.skipped}
        if predicted.groups is not None:
            figures |= group_figures(predicted.logits, predicted.labels, predicted.weights, predicted.groups)
        is_binary = len(self._one_against_rest(predicted)) == 1
        return figures | (self._calibration(predicted).figures() if is_binary else {})

    def curves(self, predicted: "Scores") -> dict[str, Any] | None:
        if not len(predicted.labels):
            return None
        classes = self._one_against_rest(predicted)
        each = [true_positive_rates(chances, labels, predicted.weights) for chances, labels in classes]
        defined = [heights for heights in each if heights is not None]
        roc = (FALSE_POSITIVE_RATES, np.mean(defined, axis=0)) if defined else ((), ())
        curves = {"roc": roc, "calibration": self._calibration(predicted).points()}
        rounded = {name: [[float(f"{x:.4g}") for x in axis] for axis in axes] for name, axes in curves.items()}
        return rounded | {"classes": max(2, len(classes))}

    def _calibration(self, predicted: "Scores") -> Calibration:
        """With more than two classes, it is of the predicted class's probability against being right."""
        if len(classes := self._one_against_rest(predicted)) == 1:
            return Calibration(*classes[0], predicted.weights)
        chances = predicted.logits
        return Calibration(chances.max(axis=1), chances.argmax(axis=1) == predicted.labels, predicted.weights)


class Binary(_Classification):
    """One logit for each row, and a label of 0 or 1. A soft label, between them, is the chance of a 1."""

    name, output_axes = "binary", 1

    def loss(self, logits: "Tensor", labels: "Tensor", weights: "Tensor") -> tuple["Tensor", int]:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum"), len(labels)

    def gradient(self, logits: Floats, labels: Floats, weights: Floats) -> Floats:
        return logit_gradients(logits, labels, weights)

    def predictions(self, logits: Floats) -> Floats:
        wide = logits.astype(np.float64)
        tail = np.exp(-np.abs(wide))
        chances: Floats = (np.where(wide >= 0, 1, tail) / (1 + tail)).astype(np.float32)
        return chances

    def figures(self, predicted: "Scores", loss: float) -> dict[str, Any]:
        return super().figures(with_hard_labels(predicted), loss) | {"rows": predicted.count()}

    def curves(self, predicted: "Scores") -> dict[str, Any] | None:
        return super().curves(with_hard_labels(predicted))

    def running_figures(self, window: "Scores", batch: "Scores") -> dict[str, float | None]:
        return self._quality(with_hard_labels(window)) | {"batch_auc": self._quality(with_hard_labels(batch))["auc"]}

    def label_weights(self, scores: "Scores") -> Array:
        positive = (scores.labels if scores.weights is None else scores.labels * scores.weights).sum(dtype=np.float64)
        return np.array([scores.weight() - positive, positive])

    def _row_losses(self, logits: Floats, labels: Floats) -> Array:
        return _logistic_losses(logits, labels)

    def _one_against_rest(self, predicted: "Scores") -> list[tuple[Floats, Array]]:
        return [(predicted.logits, predicted.labels)]

    def _quality(self, predicted: "Scores") -> dict[str, float | None]:
        return {"auc": auc(predicted.logits, predicted.labels, predicted.weights)}


class Multiclass(_Classification):
    """A logit for each row and class, and the number of a class as the label."""

    name, output_axes = "multiclass", 2

    def loss(self, logits: "Tensor", labels: "Tensor", weights: "Tensor") -> tuple["Tensor", int]:
        from torch.nn.functional import cross_entropy

        return (cross_entropy(logits, labels.long(), reduction="none") * weights).sum(), len(labels)

    def gradient(self, logits: Floats, labels: Floats, weights: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # The step loop reports divergence, in better words.
            gradient = np.exp(_log_softmax(logits))
        gradient[np.arange(len(logits)), labels.astype(np.int64)] -= 1
        gradient *= weights[:, None]
        # Smaller values teach nothing, and their products would be slow denormal numbers.
        return np.where(np.abs(gradient) < 1e-12, 0, gradient).astype(np.float32)

    def predictions(self, logits: Floats) -> Floats:
        return np.exp(_log_softmax(logits)).astype(np.float32)

    def running_figures(self, window: "Scores", batch: "Scores") -> dict[str, float | None]:
        return {"accuracy": _accuracy(batch)}

    def label_weights(self, scores: "Scores") -> Array:
        return np.bincount(scores.labels.astype(np.int64), scores.weights, scores.logits.shape[1])

    def _row_losses(self, logits: Floats, labels: Floats) -> Array:
        losses: Array = -_log_softmax(logits)[np.arange(len(labels)), labels.astype(np.int64)]
        return losses

    def _one_against_rest(self, predicted: "Scores") -> list[tuple[Floats, Array]]:
        classes = predicted.logits.shape[1]
        return [(predicted.logits[:, number], predicted.labels == number) for number in range(classes == 2, classes)]

    def _quality(self, predicted: "Scores") -> dict[str, float | None]:
        areas = (auc(*each, predicted.weights) for each in self._one_against_rest(predicted))
        defined = [area for area in areas if area is not None]
        return {"accuracy": _accuracy(predicted), "auc": sum(defined) / len(defined) if defined else None}


class Multilabel(Supervised):
    """A logit and a label of 0 or 1 for each row and class. A row's loss is the mean over the classes."""

    name, output_axes, label_axes = "multilabel", 2, 2

    def loss(self, logits: "Tensor", labels: "Tensor", weights: "Tensor") -> tuple["Tensor", int]:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1) @ weights, len(labels)

    def gradient(self, logits: Floats, labels: Floats, weights: Floats) -> Floats:
        shares = np.repeat(weights / np.float32(logits.shape[1]), logits.shape[1])
        return logit_gradients(logits.ravel(), labels.ravel(), shares).reshape(logits.shape)

    def predictions(self, logits: Floats) -> Floats:
        return BINARY.predictions(logits)

    def summed_loss(self, scores: "Scores") -> float:
        return scores.weighted_sum(_logistic_losses(scores.logits, scores.labels).mean(axis=1))

    def blind_loss(self, scores: "Scores") -> float:
        return scores.weight() * math.log(2)

    def figures(self, predicted: "Scores", loss: float) -> dict[str, Any]:
        weight, classes = predicted.weight(), zip(predicted.logits.T, predicted.labels.T, strict=True)
        defined = [area for each in classes if (area := auc(*each, predicted.weights)) is not None]
        return {
            "rows": predicted.count(),
            "f1": _micro_f1(predicted, 0.5),
            "auc": sum(defined) / len(defined) if defined else None,
            "logloss": loss / weight if weight else None,
            "skipped_rows": predicted.skipped,
        }

    def running_figures(self, window: "Scores", batch: "Scores") -> dict[str, float | None]:
        return {"f1": _micro_f1(batch, 0.0)}


@dataclass(frozen=True)
class Regression(Supervised):
    """One output for each row, and a number as the label. The prediction is `centre + spread * output`.

    The loss is half the squared error in units of `spread`, so the same rates suit labels of any size.
    """

    centre: float = 0.0
    spread: float = 1.0
    name, output_axes = "regression", 1

    @classmethod
    def fit(cls, labels: Array) -> "Regression":
        """Centre and scale by some training labels."""
        wide = labels.astype(np.float64)
        return cls(float(wide.mean()), float(wide.std()) or 1.0) if len(wide) else cls()

    def described(self) -> dict[str, Any]:
        return {"name": self.name, "centre": self.centre, "spread": self.spread}

    def standardised(self, labels: Floats) -> Floats:
        return (labels - np.float32(self.centre)) / np.float32(self.spread)

    def loss(self, logits: "Tensor", labels: "Tensor", weights: "Tensor") -> tuple["Tensor", int]:
        return (logits - (labels - self.centre) / self.spread).square() @ weights / 2, len(labels)

    def gradient(self, logits: Floats, labels: Floats, weights: Floats) -> Floats:
        with np.errstate(all="ignore"):  # The step loop reports divergence, in better words.
            return (logits - self.standardised(labels)) * weights

    def predictions(self, logits: Floats) -> Floats:
        return (self.centre + self.spread * logits.astype(np.float64)).astype(np.float32)

    def summed_loss(self, scores: "Scores") -> float:
        return scores.weighted_sum(np.square(scores.logits - self.standardised(scores.labels), dtype=np.float64)) / 2

    def blind_loss(self, scores: "Scores") -> float:
        return scores.weighted_sum(np.square(self.standardised(scores.labels), dtype=np.float64)) / 2

    def figures(self, predicted: "Scores", loss: float) -> dict[str, Any]:
        weight, errors = predicted.weight(), predicted.logits.astype(np.float64) - predicted.labels
        return {
            "rows": predicted.count(),
            "rmse": math.sqrt(predicted.weighted_sum(errors**2) / weight) if weight else None,
            "mae": predicted.weighted_sum(np.abs(errors)) / weight if weight else None,
            "loss": loss / weight if weight else None,
            "skipped_rows": predicted.skipped,
        }

    def running_figures(self, window: "Scores", batch: "Scores") -> dict[str, float | None]:
        weight = window.weight()
        return {"rmse": self.spread * math.sqrt(2 * window.loss() / weight) if weight else None}


class OwnLoss(Objective):
    """The user's code computes the loss and the metrics, and paceline adds up their totals."""

    name, output_axes = "own", 1

    def summed_loss(self, scores: "Scores") -> float:
        return (scores.totals or {})["loss"]

    def figures(self, predicted: "Scores", loss: float) -> dict[str, Any]:
        totals, rows = predicted.totals or {}, predicted.count()
        counts = {name: totals.get(count_of(name), rows) for name in totals if not name.endswith(count_of(""))}
        means = {name: totals[name] / count if count else math.nan for name, count in counts.items()} | {"rows": rows}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}


def count_of(name: str) -> str:
    """Return the name of the total by which another is divided, where that is not the rows."""
    return f"{name}/count"


BINARY, MULTICLASS, MULTILABEL, OWN_LOSS = Binary(), Multiclass(), Multilabel(), OwnLoss()


def with_hard_labels(scores: "Scores") -> "Scores":
    """A row with a soft label counts as a positive of that weight, and as a negative of the rest."""
    labels = scores.labels
    if not ((labels > 0) & (labels < 1)).any():
        return scores
    weights = np.concatenate([labels, 1 - labels]) * (1 if scores.weights is None else np.tile(scores.weights, 2))
    groups = None if scores.groups is None else np.tile(scores.groups, 2)
    hard = np.array([1, 0], np.float32).repeat(len(labels))
    return replace(scores, logits=np.tile(scores.logits, 2), labels=hard, weights=weights, groups=groups)


def _logistic_losses(logits: Floats, labels: Floats) -> Array:
    wide = logits.astype(np.float64)
    with np.errstate(invalid="ignore"):  # The step loop reports divergence, in better words.
        losses: Array = np.maximum(wide, 0) - wide * labels + np.log1p(np.exp(-np.abs(wide)))
    return losses


def _micro_f1(scores: "Scores", threshold: float) -> float | None:
    said, are = scores.logits > threshold, scores.labels > 0
    both = scores.weighted_sum(said.sum(axis=1) + are.sum(axis=1))
    return 2 * scores.weighted_sum((said & are).sum(axis=1)) / both if both else None


def _log_softmax(logits: Floats) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def _accuracy(scores: "Scores") -> float | None:
    right = scores.logits.argmax(axis=1) == scores.labels
    return float(np.average(right, weights=scores.weights)) if scores.weight() else None
