"""XXH64, the hash that turns a category's text into an id. Other languages have it too."""

import numpy as np

from paceline.arrays import Bytes
from paceline.compiled.jit import compiled, inlined
from paceline.compiled.memory import load_word

HASH_NAME = "xxh64"

_P1 = np.uint64(0x9E3779B185EBCA87)
_P2 = np.uint64(0xC2B2AE3D27D4EB4F)
_P3 = np.uint64(0x165667B19E3779F9)
_P4 = np.uint64(0x85EBCA77C2B2AE63)
_P5 = np.uint64(0x27D4EB2F165667C5)
_ZERO = np.uint64(0)


@compiled
def _rotate(word: np.uint64, bits: int) -> np.uint64:
    return (word << np.uint64(bits)) | (word >> np.uint64(64 - bits))


@compiled
def _absorb(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(lane + word * _P2, 31) * _P1


@compiled
def _hash_stripes(address: int, stripes: int, seed: np.uint64) -> np.uint64:
    a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
    for at in range(address, address + 32 * stripes, 32):
        a, b = _absorb(a, load_word(at)), _absorb(b, load_word(at + 8))
        c, d = _absorb(c, load_word(at + 16)), _absorb(d, load_word(at + 24))
    state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
        state = (state ^ _absorb(_ZERO, lane)) * _P1 + _P4
    return state


@inlined
def hash_text(text: Bytes, start: int, stop: int, seed: np.uint64) -> np.uint64:
    """Return XXH64(text[start:stop], seed)."""
    address = np.int64(text.ctypes.data)
    stripes = (stop - start) >> 5
    state = _hash_stripes(address + start, stripes, seed) if stripes else seed + _P5  # type: ignore[arg-type]
    state += np.uint64(stop - start)
    at = start + 32 * stripes
    while at + 8 <= stop:
        state = _rotate(state ^ _absorb(_ZERO, load_word(address + at)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= stop:
        half = _ZERO
        for byte in range(4):
            half |= np.uint64(text[at + byte]) << np.uint64(8 * byte)
        state = _rotate(state ^ (half * _P1), 23) * _P2 + _P3
        at += 4
    while at < stop:
        state = _rotate(state ^ (np.uint64(text[at]) * _P5), 11) * _P1
        at += 1
    state = (state ^ (state >> np.uint64(33))) * _P2
    state = (state ^ (state >> np.uint64(29))) * _P3
    return state ^ (state >> np.uint64(32))
