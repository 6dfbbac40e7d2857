"""Counter-based random numbers. A draw depends only on its key and counter, not on the process or the call order.

Only integer arithmetic and exact conversions are used, so no library upgrade changes a draw.
"""

import hashlib

import numpy as np

from paceline.arrays import Floats, Indices
from paceline.kernels.jit import compiled

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def key_for(*purpose: int | str) -> np.uint64:
    """Return the key of a stream of draws, such as `key_for(seed, "shuffle", epoch)`."""
    digest = hashlib.blake2b("/".join(map(str, purpose)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


@compiled
def mix(word: np.uint64) -> np.uint64:
    """Scramble 64 bits with SplitMix64's finaliser, a bijection that sends close inputs far apart."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@compiled
def draw(key: np.uint64, counter: int) -> np.uint64:
    return mix(key + np.uint64(counter + 1) * _GOLDEN)


@compiled
def centred(key: np.uint64, counter: int) -> np.float32:
    """Return a draw that is uniform around 0, with a standard deviation of 1."""
    steps = np.int32(draw(key, counter) >> np.uint64(40)) - np.int32(1 << 23)
    return np.float32(steps) * np.float32(1.7320508075688772 / (1 << 23))


@compiled
def unit(key: np.uint64, counter: int) -> float:
    """Return a uniform draw from the open interval (0, 1)."""
    return (float(draw(key, counter) >> np.uint64(12)) + 0.5) / 2.0**52


@compiled
def centred_array(key: np.uint64, count: int) -> Floats:
    values = np.empty(count, np.float32)
    for counter in range(count):
        values[counter] = centred(key, counter)
    return values


@compiled
def permutation(key: np.uint64, count: int) -> Indices:
    order = np.empty(count, np.int64)
    for place in range(count):
        other = np.int64(draw(key, place) % np.uint64(place + 1))
        order[place] = order[other]
        order[other] = place
    return order


@compiled
def rank_of(key: np.uint64, index: int, count: int) -> int:
    """Return the place of `index` in a permutation of `count` items that is never written out.

    A Feistel network permutes the next power of four; a result past the end is permuted again.
    """
    half_bits = np.uint64(1)
    while np.uint64(1) << (half_bits + half_bits) < np.uint64(count):
        half_bits += np.uint64(1)
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    place = np.uint64(index)
    while True:
        left, right = place >> half_bits, place & mask
        for turn in range(4):
            left, right = right, left ^ (mix(draw(key, turn) ^ right) & mask)
        place = (left << half_bits) | right
        if place < np.uint64(count):
            return int(np.int64(place))
