"""Progressive validation: figures from the score that each row had just before it was learned."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.metrics.objectives import BINARY, with_hard_labels
from paceline.metrics.ranking import auc
from paceline.metrics.scores import Scores

# The scores of an endless stream cannot be kept, so they are counted in bins of their logits.
_BINS, _LARGEST_LOGIT = 4096, 12.0


class ProgressiveValidation:
    def __init__(self, stored: dict[str, Any] | None, negative_rate: float) -> None:
        stored, self._negative_rate = stored or {"rows": 0, "loss": 0.0, "bins": ""}, negative_rate
        self._rows, self._loss = int(stored["rows"]), float(stored["loss"])
        self._other_weight = float(stored.get("weight", 0))  # Of rows whose labels are not one binary label.
        self._weights = np.zeros(2 * _BINS)  # of the negative rows, and then of the positive ones
        for place, _, weight in (each.partition(":") for each in stored["bins"].split()):
            self._weights[int(place)] = float(weight)

    def add(self, scores: Scores) -> None:
        if scores.objective is not BINARY:
            self._rows, self._loss = self._rows + scores.count(), self._loss + scores.loss()
            self._other_weight += scores.weight()
            return
        self._rows += scores.count()
        scores = with_hard_labels(scores)
        corrected = replace(scores, logits=scores.logits + np.float32(math.log(self._negative_rate)))
        scores = corrected.with_negatives_restored(self._negative_rate)
        places = ((scores.logits + _LARGEST_LOGIT) * (_BINS / 2 / _LARGEST_LOGIT)).clip(0, _BINS - 1).astype(np.int64)
        self._weights += np.bincount(places + _BINS * (scores.labels > 0), scores.weights, 2 * _BINS)
        self._loss += scores.loss()

    def figures(self) -> dict[str, Any]:
        if self._other_weight:
            return {"rows": self._rows, "loss": self._loss / self._other_weight}
        places, weight = np.flatnonzero(self._weights), float(self._weights.sum())
        ranked = (places % _BINS).astype(np.float32), (places // _BINS).astype(np.float32), self._weights[places]
        return {
            "rows": self._rows,
            "logloss": self._loss / weight if weight else None,
            "auc": auc(*ranked) if weight else None,
        }

    def stored(self) -> dict[str, Any]:
        bins = " ".join(f"{place}:{weight:.15g}" for place, weight in enumerate(self._weights.tolist()) if weight)
        return {"rows": self._rows, "loss": self._loss, "bins": bins} | (
            {"weight": self._other_weight} if self._other_weight else {}
        )
