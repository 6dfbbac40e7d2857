"""What follows from the order of scores: AUC, per-group AUC, the ROC curve and calibration. None of it is bucketed
by value, so scores that crowd together lose nothing."""

from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids

CALIBRATION_FIGURES = ("predicted_rate", "observed_rate", "calibration_ratio", "calibration_error")
# Closer together at the start, where a ROC curve bends.
FALSE_POSITIVE_RATES = np.linspace(0, 1, 51) ** 2

_BINS = 10


def auc(scores: Array, labels: Array, weights: Array | None = None) -> float | None:
    """Return the chance that a positive outranks a negative, a tie counting half. None with one class."""
    if weights is not None:
        positives, negatives = _weights_by_score(scores, labels > 0, weights)
        pairs = positives.sum() * negatives.sum()
        return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None
    positives, negatives = np.sort(scores[labels > 0]), np.sort(scores[labels <= 0])
    if not len(positives) or not len(negatives):
        return None
    twice_won = sum(int(negatives.searchsorted(positives, side).sum()) for side in ("left", "right"))
    return twice_won / (2 * len(positives) * len(negatives))


def group_figures(scores: Floats, labels: Array, weights: Array | None, groups: Ids) -> dict[str, Any]:
    """Return the mean of each group's own AUC, weighted by its rows. A group of one class has none, and is counted."""
    # The bits of a float32 that is not negative sort as it does, so one key orders by group and then by score.
    keys = np.unique(groups, return_inverse=True)[1].astype(np.int64) << 32 | scores.view(np.uint32)
    cells, cell = np.unique(keys, return_inverse=True)
    positives, negatives = _totals(cell, labels > 0, weights)
    group = cells >> 32
    group_positives, group_negatives = np.bincount(group, positives), np.bincount(group, negatives)
    before = negatives.cumsum() - negatives
    before -= before[group.searchsorted(group)]
    won, pairs = np.bincount(group, positives * (before + negatives / 2)), group_positives * group_negatives
    mixed = pairs > 0
    sizes = (group_positives + group_negatives)[mixed]
    return {
        "group_auc": float((won[mixed] / pairs[mixed] * sizes).sum() / sizes.sum()) if mixed.any() else None,
        "groups": int(mixed.sum()),
        "one_class_groups": int((~mixed).sum()),
    }


def true_positive_rates(scores: Array, labels: Array, weights: Array | None = None) -> Array | None:
    """Return the ROC curve's height at each of FALSE_POSITIVE_RATES. None with one class."""
    found, wrong = (np.append(0, each[::-1].cumsum()) for each in _weights_by_score(scores, labels > 0, weights))
    return (
        np.asarray(np.interp(FALSE_POSITIVE_RATES, wrong / wrong[-1], found / found[-1]))
        if found[-1] * wrong[-1]
        else None
    )


class Calibration:
    """Predicted against observed rates, in ten bins that hold equally many rows. Tied rows share a bin."""

    def __init__(self, chances: Floats, labels: Array, weights: Array | None = None) -> None:
        if weights is None:  # Sorted, so that the order of the rows does not show in the last digit.
            ordered, positives = np.sort(chances), chances[labels > 0]
            edges = _edges(ordered)
            bins = edges.searchsorted(ordered, "right")
            sums = [np.bincount(bins, minlength=_BINS), np.bincount(bins, ordered, _BINS)]
            sums += [np.bincount(edges.searchsorted(positives, "right"), minlength=_BINS)]
        else:
            bins, wide = _edges(np.sort(chances)).searchsorted(chances, "right"), weights.astype(np.float64)
            sums = [np.bincount(bins, each, _BINS) for each in (wide, wide * chances, wide * (labels > 0))]
        self._weights, self._predicted, self._observed = (each[sums[0] > 0] for each in sums)

    def figures(self) -> dict[str, float | None]:
        weight, predicted, observed = (float(each.sum()) for each in (self._weights, self._predicted, self._observed))
        if not weight:
            return dict.fromkeys(CALIBRATION_FIGURES)
        error = float(np.abs(self._predicted - self._observed).sum()) / weight
        values = predicted / weight, observed / weight, predicted / observed if observed else None, error
        return dict(zip(CALIBRATION_FIGURES, values, strict=True))

    def points(self) -> tuple[Array, Array]:
        """Return each bin's predicted rate, and each one's observed rate."""
        return self._predicted / self._weights, self._observed / self._weights


def _edges(ordered: Array) -> Array:
    edges: Array = ordered[np.arange(1, _BINS) * len(ordered) // _BINS] if len(ordered) else ordered
    return edges


def _weights_by_score(scores: Array, positive: Array, weights: Array | None) -> tuple[Array, Array]:
    return _totals(np.unique(scores, return_inverse=True)[1], positive, weights)


def _totals(cells: Array, positive: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return the weight of each cell's positives, and of its negatives."""
    each = 1.0 if weights is None else weights
    return np.bincount(cells, each * positive), np.bincount(cells, each * ~positive)
