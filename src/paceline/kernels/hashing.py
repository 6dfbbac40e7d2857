"""XXH64, the standard hash that turns a category's text into an id."""

import numpy as np

from paceline.arrays import Bytes
from paceline.kernels.jit import compiled, inlined
from paceline.kernels.memory import load_byte, load_half, load_word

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


@compiled
def _absorb_word(state: np.uint64, address: int) -> np.uint64:
    return _rotate(state ^ _absorb(_ZERO, load_word(address)), 27) * _P1 + _P4


@compiled
def _absorb_byte(state: np.uint64, address: int) -> np.uint64:
    return _rotate(state ^ (load_byte(address) * _P5), 11) * _P1


@inlined
def hash_text(text: Bytes, start: int, stop: int, seed: np.uint64) -> np.uint64:
    """Return XXH64(text[start:stop], seed)."""
    length, at, state = stop - start, int(np.int64(text.ctypes.data)) + start, seed + _P5
    if length >= 32:
        state = _hash_stripes(at, length >> 5, seed)
        at += length & -32
    state += np.uint64(length)
    # Written out: most texts are short, and loops would cost them more than the arithmetic.
    if length & 16:
        state = _absorb_word(_absorb_word(state, at), at + 8)
        at += 16
    if length & 8:
        state = _absorb_word(state, at)
        at += 8
    if length & 7:
        if length & 4:
            state = _rotate(state ^ (load_half(at) * _P1), 23) * _P2 + _P3
            at += 4
        if length & 2:
            state = _absorb_byte(_absorb_byte(state, at), at + 1)
            at += 2
        if length & 1:
            state = _absorb_byte(state, at)
    state = (state ^ (state >> np.uint64(33))) * _P2
    state = (state ^ (state >> np.uint64(29))) * _P3
    return state ^ (state >> np.uint64(32))
