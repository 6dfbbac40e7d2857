"""Figures from scores: exact over a whole set, and running over recent steps."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from paceline.metrics.objectives import BINARY
from paceline.metrics.scores import NOTHING, Scores, pooled

OF_EVERY_LINE = ("step", "epoch", "rows", "loss", "seconds")
OF_LAST_STEP = ("lr", "grad_norm")  # Other logged values are averaged over a line's steps, as the loss is.

_WINDOW_ROWS = 20_000
_OF_EACH_LABEL = ("auc", "group_auc", "accuracy", "logloss", "rmse", "mae")


def evaluate(parts: Iterable[Scores], negative_rate: float = 1.0) -> dict[str, Any]:
    return Evaluation(parts, negative_rate).figures


class Evaluation:
    """Every part's rows, pooled. It measures the predictions that `predict` writes, so users can recompute it."""

    def __init__(self, parts: Iterable[Scores], negative_rate: float = 1.0) -> None:
        weighed = (part.with_negatives_restored(negative_rate) for part in parts)
        ranked = [
            (part.objective.summed_losses(part), replace(part, logits=part.objective.predictions(part.logits)))
            for part in weighed
        ]
        ranked.sort(key=lambda pair: pair[0])  # So that the order of arrival does not show in the last digit.
        self.outputs = [part.outputs for _, part in ranked if part.outputs]
        self._predicted = pooled([part for _, part in ranked] or [Scores(BINARY, NOTHING, NOTHING)])
        losses = tuple(map(sum, zip(*(terms for terms, _ in ranked), strict=True)))
        self.figures = self._predicted.objective.measure(self._predicted, losses)

    def curves(self) -> dict[str, Any] | None:
        return self._predicted.objective.curves(self._predicted)


class Meter:
    """Training figures, from the scores that rows had before they were learned from."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._recent: deque[Scores] = deque()
        self._recent_rows = 0
        self._loss = self._weight = 0.0
        self._logged: dict[str, list[float]] = {}  # Each value's sum and count, since the last reading.

    def add(self, scores: Scores, loss: float) -> None:
        self._loss, self._weight = self._loss + loss, self._weight + scores.weight()
        for name, value in (scores.logged or {}).items():
            total, count = self._logged.get(name, (0.0, 0)) if name not in OF_LAST_STEP else (0.0, 0)
            self._logged[name] = [total + value, count + 1]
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
            means, self._logged = {name: total / count for name, (total, count) in self._logged.items()}, {}
            return {"loss": loss} | {name: mean if math.isfinite(mean) else None for name, mean in means.items()}
        last = self._recent[-1].rows(slice(-self._batch, None))
        return {"loss": loss} | last.objective.running_figures(pooled(self._recent), last)


def flat_figures(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Return the figures with each label's qualities among them, named LABEL.FIGURE."""
    found = {name: each for name, each in figures.items() if name != "labels"}
    for label, own in figures.get("labels", {}).items():
        found |= {f"{label}.{name}": own[name] for name in _OF_EACH_LABEL if name in own}
    return found


def running_text(figures: dict[str, Any]) -> str:
    names = {"loss": "loss", "auc": "AUC", "batch_auc": "batch AUC", "accuracy": "accuracy", "epsilon": "epsilon"}
    names |= {"rmse": "RMSE", "f1": "F1"}
    return " ".join(f"{label} {shown(figures[name])}" for name, label in names.items() if name in figures)


def shown(figure: float | None) -> str:
    return "n/a" if figure is None else f"{figure:.4f}"
