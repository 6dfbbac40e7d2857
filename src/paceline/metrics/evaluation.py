"""AUC, accuracy and log loss: exact over a whole set, and running over recent steps."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids
from paceline.metrics.ranking import FALSE_POSITIVE_RATES, Calibration, auc, group_figures, true_positive_rates

_WINDOW_ROWS = 20_000
_NOTHING = np.empty(0, np.float32)


@dataclass(frozen=True)
class Scores:
    """The logits and labels of some good rows, and how many bad ones lay among them."""

    logits: Floats  # [rows] for a click, or [rows, classes]
    labels: Floats  # 0 or 1, or the number of a class
    skipped: int = 0
    weights: Floats | None = None  # None if every row weighs 1
    totals: dict[str, float] | None = None  # A user's model has only these: rows, and sums of the loss and metrics.
    groups: Ids | None = None  # Each row's --group, hashed. Only rows that are scored, and not learned from, have it.

    @classmethod
    def of_totals(cls, totals: dict[str, float]) -> "Scores":
        return cls(_NOTHING, _NOTHING, totals=totals)

    def count(self) -> int:
        return int(self.totals["rows"]) if self.totals else len(self.labels)

    def weight(self) -> float:
        return self.count() if self.weights is None else float(self.weights.sum(dtype=np.float64))

    def loss(self) -> float:
        """Return the weighted sum of the log losses."""
        if self.totals:
            return self.totals["loss"]
        if self.logits.ndim == 2:
            losses = -log_softmax(self.logits)[np.arange(len(self.labels)), self.labels.astype(np.int64)]
        else:
            against = np.where(self.labels > 0, -self.logits, self.logits).astype(np.float64)
            losses = np.maximum(against, 0) + np.log1p(np.exp(-np.abs(against)))
        return float((losses if self.weights is None else losses * self.weights).sum())

    def rows(self, span: slice, skipped: int = 0) -> "Scores":
        return Scores(
            self.logits[span], self.labels[span], skipped, None if self.weights is None else self.weights[span]
        )


def log_softmax(logits: Floats) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def probabilities(logits: Floats) -> Floats:
    if logits.ndim == 2:
        return np.exp(log_softmax(logits)).astype(np.float32)
    wide = logits.astype(np.float64)
    tail = np.exp(-np.abs(wide))
    result: Floats = (np.where(wide >= 0, 1, tail) / (1 + tail)).astype(np.float32)
    return result


def evaluate(parts: Iterable[Scores], negative_rate: float = 1.0) -> dict[str, Any]:
    return Evaluation(parts, negative_rate).figures


class Evaluation:
    """Every part's rows, pooled. It ranks the probabilities that `predict` writes, so all can be recomputed from those.

    Where the rows kept only `negative_rate` of their negatives, each of those stands for the ones that were dropped.
    """

    def __init__(self, parts: Iterable[Scores], negative_rate: float = 1.0) -> None:
        weighed = (_with_negatives_restored(part, negative_rate) for part in parts)
        ranked = [(part.loss(), replace(part, logits=probabilities(part.logits))) for part in weighed]
        ranked.sort(key=lambda pair: pair[0])  # So that the order of arrival does not show in the last digit.
        self._loss = sum(loss for loss, _ in ranked)
        self._whole = pooled([part for _, part in ranked] or [Scores(_NOTHING, _NOTHING)])
        self._chances = self._whole.logits
        self.figures = self._figures()

    def _figures(self) -> dict[str, Any]:
        whole, chances = self._whole, self._chances
        if whole.totals:
            means = {name: total / whole.count() for name, total in whole.totals.items()}
            means["rows"] = whole.count()
            return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
        figures: dict[str, Any] = {"rows": whole.count()}
        figures |= _class_figures(whole) if chances.ndim == 2 else {"auc": auc(chances, whole.labels, whole.weights)}
        figures |= {"logloss": self._loss / whole.weight() if whole.weight() else None, "skipped_rows": whole.skipped}
        if whole.groups is not None:
            figures |= group_figures(chances, whole.labels, whole.weights, whole.groups)
        return figures | (self._calibration().figures() if len(_contests(whole)) == 1 else {})

    def curves(self) -> dict[str, Any] | None:
        """Return a few points of the ROC and calibration curves. A user's own metrics have none."""
        if not len(self._whole.labels):
            return None
        contests = _contests(self._whole)
        each = [true_positive_rates(chances, labels, self._whole.weights) for chances, labels in contests]
        defined = [heights for heights in each if heights is not None]
        roc = (FALSE_POSITIVE_RATES, np.mean(defined, axis=0)) if defined else ((), ())
        curves = {"roc": roc, "calibration": self._calibration().points()}
        rounded = {name: [[float(f"{x:.4g}") for x in axis] for axis in axes] for name, axes in curves.items()}
        return rounded | {"classes": max(2, len(contests))}

    def _calibration(self) -> Calibration:
        """With more than two classes, it is of the predicted class's probability against being right."""
        whole, chances = self._whole, self._chances
        if len(contests := _contests(whole)) == 1:
            return Calibration(*contests[0], whole.weights)
        return Calibration(chances.max(axis=1), chances.argmax(axis=1) == whole.labels, whole.weights)


def _with_negatives_restored(scores: Scores, negative_rate: float) -> Scores:
    if negative_rate == 1:
        return scores
    weights = np.where(scores.labels > 0, 1, 1 / negative_rate) * (1 if scores.weights is None else scores.weights)
    return replace(scores, weights=weights.astype(np.float32))


def _contests(scores: Scores) -> list[tuple[Floats, Array]]:
    """Return scores and labels: with two classes those of the second, and with more, each one's against the rest."""
    if scores.logits.ndim == 1:
        return [(scores.logits, scores.labels)]
    classes = scores.logits.shape[1]
    return [(scores.logits[:, number], scores.labels == number) for number in range(classes == 2, classes)]


def _class_figures(scores: Scores) -> dict[str, float | None]:
    defined = [area for contest in _contests(scores) if (area := auc(*contest, scores.weights)) is not None]
    return {"accuracy": _accuracy(scores), "auc": sum(defined) / len(defined) if defined else None}


def _accuracy(scores: Scores) -> float | None:
    right = scores.logits.argmax(axis=1) == scores.labels
    return float(np.average(right, weights=scores.weights)) if scores.weight() else None


def pooled(parts: Iterable[Scores]) -> Scores:
    every = list(parts)
    if len(every) == 1:
        return every[0]
    if totals := [part.totals for part in every if part.totals]:
        # Sorted, so that the order of arrival does not show in the last digit.
        names = dict.fromkeys(name for each in totals for name in each)
        return Scores.of_totals({name: sum(sorted(each.get(name, math.nan) for each in totals)) for name in names})
    weights = None
    if any(part.weights is not None for part in every):
        weights = np.concatenate(
            [np.ones_like(part.labels) if part.weights is None else part.weights for part in every]
        )
    groups = [part.groups for part in every if part.groups is not None]
    is_grouped = groups and all(part.groups is not None or not part.count() for part in every)
    return Scores(
        np.concatenate([part.logits for part in every]),
        np.concatenate([part.labels for part in every]),
        sum(part.skipped for part in every),
        weights,
        groups=np.concatenate(groups) if is_grouped else None,
    )


class Meter:
    """Training figures, from the scores that rows had before they were learned from."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._recent: deque[Scores] = deque()
        self._recent_rows = 0
        self._loss = self._weight = 0.0

    def add(self, scores: Scores, loss: float) -> None:
        self._loss, self._weight = self._loss + loss, self._weight + scores.weight()
        if scores.totals:
            return
        self._recent.append(scores)
        self._recent_rows += len(scores.labels)
        while len(self._recent) > _WINDOW_ROWS or self._recent_rows - len(self._recent[0].labels) >= _WINDOW_ROWS:
            self._recent_rows -= len(self._recent.popleft().labels)

    def read(self) -> dict[str, float | None]:
        """Return the loss since the last reading, the AUC of a recent window, and the last batch's figures."""
        loss = self._loss / self._weight if self._weight else None
        self._loss = self._weight = 0.0
        if not self._recent:
            return {"loss": loss}
        if self._recent[-1].logits.ndim == 2:
            return {"loss": loss, "accuracy": _accuracy(self._recent[-1])}
        window, last = pooled(self._recent), self._recent[-1].rows(slice(-self._batch, None))
        return {
            "loss": loss,
            "auc": auc(window.logits, window.labels, window.weights),
            "batch_auc": auc(last.logits, last.labels, last.weights),
        }


def running_text(figures: dict[str, Any]) -> str:
    names = {"loss": "loss", "auc": "AUC", "batch_auc": "batch AUC", "accuracy": "accuracy", "epsilon": "epsilon"}
    return " ".join(f"{label} {shown(figures[name])}" for name, label in names.items() if name in figures)


def shown(figure: float | None) -> str:
    return "n/a" if figure is None else f"{figure:.4f}"
