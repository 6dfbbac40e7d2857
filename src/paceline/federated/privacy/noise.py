"""Draws for privacy. They come from the system's secure source, and no seed repeats them."""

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
    """Take each of so many by itself, with this chance."""
    return np.flatnonzero(uniform(count) < rate)
