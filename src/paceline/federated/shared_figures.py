"""A model's figures on the sites' own held-out rows, from sums that can be added securely and noised.

AUC comes from histograms of the scores. Under a privacy budget the histograms are coarse, losses are clipped, rows'
weights are not used, and one row's terms have a norm of at most 1.
"""

import math
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats
from paceline.federated.encoding import is_regression
from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel
from paceline.metrics.objectives import Regression

_BINS, _MOST_RANKED_CLASSES = 512, 20
_LARGEST_LOGIT, _LARGEST_ERROR, _LARGEST_LOSS = 16.0, 2.5, 1e30  # The error is in deviations of the label.
_FILLED, _TRIALS = 2.5, 200
_SUMS = 5  # The rows, the skipped rows, the rows' weight, and two measures.


def rounds_for(training_rounds: int) -> dict[str, int]:
    return {"figures": math.ceil(0.08 * training_rounds)}


class FigureSums:
    """The measures are the log loss and being right or, for regression, the squared and the absolute error."""

    def __init__(self, model: FederatedModel, is_private: bool) -> None:
        self._objective, self._is_private = model.objective, is_private
        self._is_regression, classes = is_regression(model.features), len(model.features["classes"])
        many = list(range(classes)) if classes <= _MOST_RANKED_CLASSES and not is_private else []
        rows = sum(model.features["rows"])  # Each bin has its own noise, so a small study can afford only a few.
        self._ranked = [1] if classes == 2 else many
        self._bins = _BINS if not is_private else 8 if rows < 3000 else 16 if rows < 30_000 else 32
        self.length = _SUMS + 2 * len(self._ranked) * self._bins
        if self._is_regression:
            self._unit = model.features["scaling"].get(model.features["label"], (0, 1))[1] or 1
            self._limits = np.array([_LARGEST_ERROR**2, _LARGEST_ERROR])
        else:
            self._limits = np.array([2 * math.log(classes) + 1, 1])
        self._norm = math.sqrt(3 + 3 * len(self._ranked))

    def terms(self, logits: Floats, examples: Examples, weights: Array) -> Array:
        """Return the sums over some rows. `weights` are those of the sample, under privacy."""
        assert examples.labels is not None
        measures, places = self._of_rows(np.nan_to_num(logits.astype(np.float64), nan=_LARGEST_LOSS), examples.labels)
        if self._is_private:  # Centred, so that the measures use their whole share of the norm.
            head, measures = [0, 0], 2 * np.minimum(measures / self._limits, 1) - 1
        else:
            head, weights = [len(examples), examples.skipped], weights if examples.weights is None else examples.weights
        histograms = np.bincount(places.ravel(), weights.repeat(places.shape[1]), self.length - _SUMS)
        sums = np.concatenate([head, [weights.sum(dtype=np.float64)], weights @ measures])
        return np.asarray(np.concatenate([sums, histograms * math.sqrt(3)]) / (self._norm if self._is_private else 1))

    def figures(self, total: Array, noise: float) -> dict[str, Any]:
        """`noise` is the deviation of that on each sum. Each noised figure then has its own, as NAME_noise."""
        found = self._figures(total, noise)
        if not self._is_private:
            return found
        draws = np.random.default_rng(0).normal(total, noise, (_TRIALS, len(total)))
        trials = [self._figures(each, noise) for each in draws]
        known = {name: [each[name] for each in trials if each[name] is not None] for name in found}
        measures = known.keys() - {"rows", "skipped_rows"}
        return found | {
            f"{name}_noise": float(np.std(known[name])) for name in known if name in measures and known[name]
        }

    def _figures(self, total: Array, noise: float) -> dict[str, Any]:
        rows, skipped, weight, *measures = (total[:_SUMS] * (self._norm if self._is_private else 1)).tolist()
        means = np.array(measures) / (weight if weight > 0 else np.nan)
        if self._is_private:  # Noise may carry a mean out of its range.
            rows, skipped, means = max(weight, 0), 0, (means.clip(-1, 1) + 1) / 2 * self._limits
        if isinstance(self._objective, Regression):
            rmse = self._unit * math.sqrt(means[0])
            found = {"rmse": rmse, "mae": self._unit * means[1], "loss": (rmse / self._objective.spread) ** 2 / 2}
        else:
            areas = [_auc(each[0], each[1], noise) for each in total[_SUMS:].reshape(len(self._ranked), 2, self._bins)]
            defined = [area for area in areas if area is not None]
            found = {"accuracy": means[1], "auc": np.mean(defined) if defined else np.nan, "logloss": means[0]}
        known = {name: float(each) if math.isfinite(each) else None for name, each in found.items()}
        return {"rows": round(rows), **known, "skipped_rows": round(skipped)}

    def _of_rows(self, logits: Array, labels: Array) -> tuple[Array, Array]:
        """Return each row's two measures, and its place in each ranked class's histograms."""
        logits = logits.clip(-_LARGEST_LOSS, _LARGEST_LOSS)
        if isinstance(self._objective, Regression):
            errors = np.abs(self._objective.centre + self._objective.spread * logits - labels) / self._unit
            errors = np.minimum(errors, _LARGEST_LOSS)
            return np.column_stack([errors**2, errors]), np.empty((len(labels), 0), np.int64)
        shifted = logits - logits.max(axis=1, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        measures = np.column_stack([-logs[np.arange(len(labels)), labels], logs.argmax(axis=1) == labels])
        ranked = logs[:, self._ranked]
        odds = ranked - np.log(np.maximum(-np.expm1(ranked), 1e-300))
        # The bins are narrow near even odds, where an early model has all its scores.
        heights = np.arcsinh(4 * odds) / math.asinh(4 * _LARGEST_LOGIT)
        bins = ((heights + 1) / 2 * self._bins).astype(np.int64).clip(0, self._bins - 1)
        return measures, (2 * np.arange(len(self._ranked)) + (labels[:, None] == self._ranked)) * self._bins + bins


def _auc(negatives: Array, positives: Array, noise: float) -> float | None:
    is_filled = negatives + positives > _FILLED * noise  # The noise of empty bins would swamp the rest.
    negatives, positives = negatives[is_filled], positives[is_filled]
    if negatives.sum() <= 0 or positives.sum() <= 0:
        return None
    pairs = positives @ (negatives.cumsum() - negatives / 2)
    return float(np.clip(pairs / (negatives.sum() * positives.sum()), 0, 1))
