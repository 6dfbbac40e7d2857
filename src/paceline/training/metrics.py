"""AUC and log loss: exact over a whole set, and running over recent steps."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats

_WINDOW_ROWS = 20_000


@dataclass(frozen=True)
class Scores:
    """The logits and labels of some good rows, and how many bad ones lay among them."""

    logits: Floats
    labels: Floats
    skipped: int = 0

    def loss(self) -> float:
        """Return the summed log loss."""
        against = np.where(self.labels > 0, -self.logits, self.logits).astype(np.float64)
        return float((np.maximum(against, 0) + np.log1p(np.exp(-np.abs(against)))).sum())


def probabilities(logits: Floats) -> Floats:
    wide = logits.astype(np.float64)
    tail = np.exp(-np.abs(wide))
    result: Floats = (np.where(wide >= 0, 1, tail) / (1 + tail)).astype(np.float32)
    return result


def auc(scores: Array, labels: Array) -> float | None:
    """Return the chance that a positive outranks a negative, a tie counting half. None with one class."""
    positives, negatives = np.sort(scores[labels > 0]), np.sort(scores[labels <= 0])
    if not len(positives) or not len(negatives):
        return None
    twice_won = sum(int(negatives.searchsorted(positives, side).sum()) for side in ("left", "right"))
    return twice_won / (2 * len(positives) * len(negatives))


def evaluate(parts: Iterable[Scores]) -> dict[str, Any]:
    """Pool every part's rows. AUC ranks the probabilities that `predict` writes, so it can be recomputed."""
    chances, labels = [np.empty(0, np.float32)], [np.empty(0, bool)]
    losses, skipped = [], 0
    for part in parts:
        chances.append(probabilities(part.logits))
        labels.append(part.labels > 0)
        losses.append(part.loss())
        skipped += part.skipped
    rows = sum(map(len, labels))
    return {
        "rows": rows,
        "auc": auc(np.concatenate(chances), np.concatenate(labels)),
        # Sorted, so that the order of arrival does not show in the last digit.
        "logloss": sum(sorted(losses)) / rows if rows else None,
        "skipped_rows": skipped,
    }


def pooled(parts: Iterable[Scores]) -> Scores:
    every = list(parts)
    if len(every) == 1:
        return every[0]
    return Scores(
        np.concatenate([part.logits for part in every]),
        np.concatenate([part.labels for part in every]),
        sum(part.skipped for part in every),
    )


class Meter:
    """Training figures, from the scores that rows had before they were learned from."""

    def __init__(self) -> None:
        self._recent: deque[Scores] = deque()
        self._recent_rows = 0
        self._loss, self._rows = 0.0, 0

    def add(self, scores: Scores, loss: float) -> None:
        self._loss, self._rows = self._loss + loss, self._rows + len(scores.labels)
        self._recent.append(scores)
        self._recent_rows += len(scores.labels)
        while len(self._recent) > _WINDOW_ROWS or self._recent_rows - len(self._recent[0].labels) >= _WINDOW_ROWS:
            self._recent_rows -= len(self._recent.popleft().labels)

    def read(self) -> dict[str, float | None]:
        """Return the loss since the last reading, the AUC of a recent window, and that of the last batch."""
        window, last = pooled(self._recent), self._recent[-1]
        loss = self._loss / self._rows if self._rows else None
        self._loss, self._rows = 0.0, 0
        return {
            "loss": loss,
            "auc": auc(window.logits, window.labels),
            "batch_auc": auc(last.logits, last.labels),
        }


def shown(figure: float | None) -> str:
    return "n/a" if figure is None else f"{figure:.4f}"
