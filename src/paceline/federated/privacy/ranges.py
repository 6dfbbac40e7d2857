"""Estimating each number's mean and deviation under a privacy budget, with no range known beforehand.

A noised histogram over powers of two finds the range that holds most values. Noised moments of the values, clipped
to that range, then give the scaling. In both questions, one row's terms have a norm of at most 1.
"""

import math

import numpy as np

from paceline.arrays import Array

_LOWEST, _HIGHEST = -20, 40  # The exponents that are told apart.
_OCTAVES = _HIGHEST - _LOWEST
BINS = 2 * _OCTAVES + 1  # The negative octaves from the largest down, zero, and the positive octaves.
_SURE, _LIKELY, _NEAR = 4.5, 2.5, 2  # Two counts in deviations of the noise, and a distance in octaves.
_LEAST_SHARE = 0.002  # Rarer octaves hold outliers, which would only widen the range.


def rounds_for(training_rounds: int) -> dict[str, int]:
    return {"octaves": math.ceil(0.08 * training_rounds), "ranges": math.ceil(0.04 * training_rounds)}


def octave_terms(numbers: Array, weights: Array) -> Array:
    """Return the weighted histogram of each column."""
    exponents = np.frexp(known := np.nan_to_num(numbers))[1].clip(_LOWEST + 1, _HIGHEST) - _LOWEST
    bins = _OCTAVES + np.sign(known).astype(np.int64) * exponents + BINS * np.arange(numbers.shape[1])
    counts = np.bincount(bins.ravel(), (weights[:, None] * ~np.isnan(numbers)).ravel(), BINS * numbers.shape[1])
    return counts / math.sqrt(numbers.shape[1])


def ranges_of(histograms: Array, noise: float) -> Array:
    """Return each column's lowest and highest value. They are equal if the noise hides the column."""
    sizes = 2.0 ** np.arange(_LOWEST, _HIGHEST + 1)
    lows, highs = (
        np.concatenate([-outer[::-1], [0], inner])
        for outer, inner in ((sizes[1:], sizes[:-1]), (sizes[:-1], sizes[1:]))
    )
    found = np.zeros((len(histograms) // BINS, 2))
    for column, counts in enumerate(histograms.reshape(-1, BINS)):
        if (is_sure := counts > _SURE * noise).any():
            # Beside an octave that is surely filled, less evidence will do.
            is_near = np.convolve(is_sure, np.ones(2 * _NEAR + 1), "same") > 0
            is_kept = (is_sure | (is_near & (counts > _LIKELY * noise))) & (
                counts > _LEAST_SHARE * counts[is_sure].sum()
            )
            first, last = np.flatnonzero(is_kept)[[0, -1]]
            found[column] = lows[first], highs[last]
    return found


def moment_terms(numbers: Array, weights: Array, ranges: Array) -> Array:
    """Return the weighted sums of 1, x and 2x² - 1, with x mapped from its range to that from -1 to 1."""
    with np.errstate(all="ignore"):
        places = np.nan_to_num((2 * numbers - ranges.sum(axis=1)) / (ranges[:, 1] - ranges[:, 0])).clip(-1, 1)
    counted = weights[:, None] * ~np.isnan(numbers)
    sums = [(counted * terms).sum(axis=0) for terms in (1, places, 2 * places**2 - 1)]
    return np.asarray(np.concatenate(sums) / math.sqrt(3 * numbers.shape[1]))


def scales_of(moments: Array, noise: float, ranges: Array) -> list[list[float] | None]:
    """Return each column's mean and deviation, or None where nothing could be told."""
    found: list[list[float] | None] = []
    for (count, first, second), (low, high) in zip(moments.reshape(3, -1).T.tolist(), ranges.tolist(), strict=True):
        mean, variance = 0.0, 1 / 3  # That of values that are spread evenly over the range.
        if count > _SURE * noise:
            mean = min(max(first / count, -1), 1)
            # A variance below its own error may be far too small, which would blow the inputs up.
            variance = min(max((second / count + 1) / 2 - mean**2, noise / count), 1)
        half = (high - low) / 2
        found.append([low + half * (1 + mean), half * math.sqrt(variance)] if half else None)
    return found
