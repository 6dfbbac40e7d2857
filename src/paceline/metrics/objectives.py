"""Objectives: what a model predicts, and so its loss, its predictions and the figures that measure it.

`Objective.loss` is the definition, in PyTorch. The other methods use numpy, so that a job with a compiled model
never imports PyTorch, and tests hold them to the definition.
"""

import math
from abc import ABC, abstractmethod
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

    @abstractmethod
    def summed_loss(self, scores: "Scores") -> float: ...

    @abstractmethod
    def figures(self, predicted: "Scores", loss: float) -> dict[str, Any]:
        """Measure a whole set. `predicted` holds predictions in place of logits, and `loss` is their summed loss."""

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
        losses = self._row_losses(scores.logits, scores.labels)
        return float((losses if scores.weights is None else losses * scores.weights).sum())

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
    """One logit for each row, and a label of 0 or 1."""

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

    def running_figures(self, window: "Scores", batch: "Scores") -> dict[str, float | None]:
        return self._quality(window) | {"batch_auc": self._quality(batch)["auc"]}

    def label_weights(self, scores: "Scores") -> Array:
        return np.bincount(scores.labels.astype(np.int64), scores.weights, 2)

    def _row_losses(self, logits: Floats, labels: Floats) -> Array:
        against = np.where(labels > 0, -logits, logits).astype(np.float64)
        losses: Array = np.maximum(against, 0) + np.log1p(np.exp(-np.abs(against)))
        return losses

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


BINARY, MULTICLASS, OWN_LOSS = Binary(), Multiclass(), OwnLoss()
OBJECTIVES = {each.name: each for each in (BINARY, MULTICLASS, OWN_LOSS)}


def _log_softmax(logits: Floats) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def _accuracy(scores: "Scores") -> float | None:
    right = scores.logits.argmax(axis=1) == scores.labels
    return float(np.average(right, weights=scores.weights)) if scores.weight() else None
