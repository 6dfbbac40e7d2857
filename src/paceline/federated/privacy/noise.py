"""Random numbers for privacy. They come from the system's secure generator, so no seed can repeat them."""

import os

import numpy as np

from paceline.arrays import Array, Indices


def uniform(count: int) -> Array:
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(11)) + 0.5) / 2.0**53


def gaussian(shape: tuple[int, ...], deviation: float) -> Array:
    count = int(np.prod(shape))
    radius, angle = np.sqrt(-2 * np.log(uniform(count))), 2 * np.pi * uniform(count)
    return np.asarray(deviation * radius * np.cos(angle)).reshape(shape)


def poisson_sample(count: int, rate: float) -> Indices:
    """Return the indices of a sample that includes each of `count` units independently, with this probability."""
    return np.flatnonzero(uniform(count) < rate)
