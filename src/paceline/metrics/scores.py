"""A model's outputs on some rows, in a form that can be merged across workers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from paceline.arrays import Array, Floats, Ids
from paceline.metrics.objectives import OWN_LOSS, Objective, count_of

NOTHING = np.empty(0, np.float32)
NOT_FINITE = "not finite"  # Among the totals: the slices that make their step be skipped.


@dataclass(frozen=True)
class Scores:
    """The logits and labels of some good rows, and how many bad ones lay among them."""

    objective: Objective
    logits: Floats
    labels: Floats
    skipped: int = 0
    weights: Floats | None = None  # None if every row weighs 1
    totals: dict[str, float] | None = None  # A user's own loss has only these: rows, and sums of the loss and metrics.
    groups: Ids | None = None  # Each row's --group, hashed. Only rows that are scored, and not learned from, have it.
    logged: dict[str, float] | None = None  # What a user's job adds to the metrics lines. It is averaged by rows.
    outputs: dict[str, Array] | None = None  # What a user's metrics over the whole set are computed from.

    @classmethod
    def of_totals(cls, totals: dict[str, float], logged: dict[str, float] | None = None, skipped: int = 0) -> "Scores":
        return cls(OWN_LOSS, NOTHING, NOTHING, skipped, totals=totals, logged=logged)

    def count(self) -> int:
        return int(self.totals["rows"]) if self.totals else len(self.labels)

    def weight(self) -> float:
        """Return what the summed loss is divided by."""
        if self.totals:
            return self.totals.get(count_of("loss"), self.totals["rows"])
        return self.count() if self.weights is None else float(self.weights.sum(dtype=np.float64))

    def weighted_sum(self, values: Array) -> float:
        """Add up one value for each row."""
        return float((values if self.weights is None else values * self.weights).sum())

    def loss(self) -> float:
        """Return the weighted sum of the rows' losses."""
        return self.objective.summed_loss(self)

    def rows(self, span: slice, skipped: int = 0) -> "Scores":
        weights = None if self.weights is None else self.weights[span]
        return Scores(self.objective, self.logits[span], self.labels[span], skipped, weights)

    def where(self, kept: Array) -> "Scores":
        """Return the rows that a mask or some places pick."""
        weights = None if self.weights is None else self.weights[kept]
        groups = None if self.groups is None else self.groups[kept]
        return Scores(self.objective, self.logits[kept], self.labels[kept], 0, weights, groups=groups)

    def with_negatives_restored(self, negative_rate: float) -> "Scores":
        """Where the files kept only this share of their negative rows, each stands for those that were dropped."""
        if negative_rate == 1:
            return self
        weights = np.where(self.labels > 0, 1, 1 / negative_rate) * (1 if self.weights is None else self.weights)
        return replace(self, weights=weights.astype(np.float32))


def pooled(parts: Iterable[Scores]) -> Scores:
    every = list(parts)
    if len(every) == 1:
        return every[0]
    if totals := [part.totals for part in every if part.totals]:
        # Sorted, so that the order of arrival does not show in the last digit.
        names = dict.fromkeys(name for each in totals for name in each)
        sums = {name: sum(sorted(each.get(name, math.nan) for each in totals)) for name in names}
        return Scores.of_totals(sums, _mean_logged(every), sum(part.skipped for part in every))
    weights = None
    if any(part.weights is not None for part in every):
        weights = np.concatenate(
            [np.ones(len(part.labels), np.float32) if part.weights is None else part.weights for part in every]
        )
    groups = [part.groups for part in every if part.groups is not None]
    is_grouped = groups and all(part.groups is not None or not part.count() for part in every)
    return Scores(
        every[0].objective,
        np.concatenate([part.logits for part in every]),
        np.concatenate([part.labels for part in every]),
        sum(part.skipped for part in every),
        weights,
        groups=np.concatenate(groups) if is_grouped else None,
    )


def _mean_logged(parts: list[Scores]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for part in parts for name in part.logged or ()):
        having = [(part.logged[name], part.count()) for part in parts if part.logged and name in part.logged]
        first = having[0][0]  # Measured from it, so that equal values keep their last digit.
        total = sum(rows for _, rows in having) or 1
        means[name] = first + sum((value - first) * rows for value, rows in having) / total
    return means
