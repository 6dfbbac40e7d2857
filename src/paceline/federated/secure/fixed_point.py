"""Numbers as 64-bit integers, whose sums are exact and may wrap around."""

import math

import numpy as np

from paceline.arrays import Array, Indices

STEP = 2.0**-32
LARGEST = 2.0**30  # The weights of a round sum to at most 1, so a weighted sum of such values fits.

WIDE_WORDS = 10
_WORD_BITS, _LOWEST_BIT = 40, -160  # The 24 spare bits of a word take the carries of all sites.
_PLACES = 2.0 ** (_LOWEST_BIT + _WORD_BITS * np.arange(WIDE_WORDS))


def encode(values: Array, weight: float, out: Indices, towards_zero: bool = False) -> None:
    """Write `weight` times the values as multiples of STEP. Rounding `towards_zero` never raises a norm."""
    scaled = np.multiply(values.reshape(-1), weight / STEP, dtype=np.float64)
    out[:] = scaled if towards_zero else np.rint(scaled, out=scaled)


def decode(words: Indices, weight: float) -> Array:
    return words * (STEP / weight)


def encode_wide(values: Array) -> Indices:
    """Spread each number over several words. Statistics need this, since their scale is not known beforehand."""
    rest, words = values.astype(np.float64), np.empty((len(values), WIDE_WORDS), np.int64)
    for place in reversed(range(WIDE_WORDS)):
        words[:, place] = whole = np.trunc(rest / _PLACES[place])
        rest -= whole * _PLACES[place]
    return words.reshape(-1)


def decode_wide(words: Indices) -> Array:
    return np.array([*map(math.fsum, (words.reshape(-1, WIDE_WORDS) * _PLACES).tolist())])
