"""AUC, accuracy and log loss: exact over a whole set, and running over recent steps."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats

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


def auc(scores: Array, labels: Array, weights: Array | None = None) -> float | None:
    """Return the chance that a positive outranks a negative, a tie counting half. None with one class."""
    if weights is not None:
        return _weighted_auc(scores, labels > 0, weights)
    positives, negatives = np.sort(scores[labels > 0]), np.sort(scores[labels <= 0])
    if not len(positives) or not len(negatives):
        return None
    twice_won = sum(int(negatives.searchsorted(positives, side).sum()) for side in ("left", "right"))
    return twice_won / (2 * len(positives) * len(negatives))


def _weighted_auc(scores: Array, positive: Array, weights: Array) -> float | None:
    ranks = np.unique(scores, return_inverse=True)[1]
    positives, negatives = np.bincount(ranks, weights * positive), np.bincount(ranks, weights * ~positive)
    pairs = positives.sum() * negatives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None


def evaluate(parts: Iterable[Scores]) -> dict[str, Any]:
    """Pool every part's rows. AUC ranks the probabilities that `predict` writes, so it can be recomputed."""
    ranked, losses = [], []
    for part in parts:
        ranked.append(replace(part, logits=probabilities(part.logits)))
        losses.append(part.loss())
    whole = pooled(ranked or [Scores(_NOTHING, _NOTHING)])
    if whole.totals:
        means = {name: total / whole.count() for name, total in whole.totals.items()}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()} | {"rows": whole.count()}
    return {
        "rows": len(whole.labels),
        **(
            _class_figures(whole) if whole.logits.ndim == 2 else {"auc": auc(whole.logits, whole.labels, whole.weights)}
        ),
        # Sorted, so that the order of arrival does not show in the last digit.
        "logloss": sum(sorted(losses)) / whole.weight() if whole.weight() else None,
        "skipped_rows": whole.skipped,
    }


def _class_figures(scores: Scores) -> dict[str, float | None]:
    """With two classes, the AUC is that of the second. With more, the mean of each one's against the rest."""
    classes = scores.logits.shape[1]
    each = [auc(scores.logits[:, number], scores.labels == number) for number in range(classes == 2, classes)]
    defined = [area for area in each if area is not None]
    return {"accuracy": _accuracy(scores), "auc": sum(defined) / len(defined) if defined else None}


def _accuracy(scores: Scores) -> float | None:
    return float((scores.logits.argmax(axis=1) == scores.labels).mean()) if len(scores.labels) else None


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
    return Scores(
        np.concatenate([part.logits for part in every]),
        np.concatenate([part.labels for part in every]),
        sum(part.skipped for part in every),
        weights,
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
