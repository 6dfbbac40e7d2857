"""Means, 95% confidence intervals and tests. A figure is None if the sample cannot support it."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev, variance
from typing import Any

from scipy import stats

Sample = Sequence[float]

LEVEL = 0.05


def described(sample: Sample) -> dict[str, Any]:
    estimate = contrast([(1.0, sample)])
    return {"n": len(sample), "deviation": stdev(sample) if len(sample) > 1 else None} | estimate


def contrast(terms: Sequence[tuple[float, Sample]]) -> dict[str, Any]:
    """Return a weighted sum of independent samples' means, with Welch and Satterthwaite's interval."""
    if not all(sample for _, sample in terms):
        return {"mean": None, "interval": None}
    mean = sum(weight * fmean(sample) for weight, sample in terms)
    if any(len(sample) < 2 for _, sample in terms):
        return {"mean": mean, "interval": None}
    parts = [(weight**2 * variance(sample) / len(sample), len(sample) - 1) for weight, sample in terms]
    margin = 0.0
    if total := sum(part for part, _ in parts):
        freedom = 1 / sum((part / total) ** 2 / degrees for part, degrees in parts)
        margin = float(stats.t.ppf(1 - LEVEL / 2, freedom)) * math.sqrt(total)
    return {"mean": mean, "interval": [mean - margin, mean + margin]}


def welch(sample: Sample, baseline: Sample) -> dict[str, Any]:
    """Return the difference of the means, and Welch's two-sided test of it. Constant samples support no test."""
    estimate = contrast([(1.0, sample), (-1.0, baseline)])
    found = {"difference": estimate["mean"], "interval": estimate["interval"], "t": None, "p": None}
    if estimate["interval"] and (stdev(sample) or stdev(baseline)):
        moments = [figure for each in (sample, baseline) for figure in (fmean(each), stdev(each), len(each))]
        test = stats.ttest_ind_from_stats(*moments, equal_var=False)
        found |= {"t": float(test.statistic), "p": float(test.pvalue)}
    return found


def holm(values: Sample) -> list[float]:
    """Correct p-values, so that the chance of any false finding among them is at most the level (Holm, 1979)."""
    corrected, floor = [0.0] * len(values), 0.0
    for rank, place in enumerate(sorted(range(len(values)), key=values.__getitem__)):
        corrected[place] = floor = max(floor, min(1.0, (len(values) - rank) * values[place]))
    return corrected
