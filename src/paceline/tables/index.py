"""An open-addressing index from 64-bit ids to their slots in a list of ids.

An entry is 32 bits: the slot plus one, and above it as many bits of the id's hash as are left. Those
bits settle most mismatches without reading the id. Zero is empty, so every id can be stored.
"""

import numpy as np

from paceline.arrays import Array, Ids, Indices
from paceline.compiled.jit import compiled, inlined
from paceline.compiled.keyed import mix
from paceline.compiled.memory import prefetch

MISSING = -1
MAX_ENTRIES = 2**32 - 1

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
_ONE = np.uint64(1)
_AHEAD = 8  # Lookups miss the cache, so this many are kept in flight.


@compiled
def _slot_mask(entries: int) -> np.uint64:
    mask = _ONE
    while mask < np.uint64(entries):
        mask += mask + _ONE
    return mask


@compiled
def _home(mixed: np.uint64, entries: int) -> np.uint64:
    # The low half places an id here; the top bits choose its server, and so are alike within a table.
    return ((mixed & _LOW) * np.uint64(entries)) >> _HALF


@compiled
def _tag(mixed: np.uint64, mask: np.uint64) -> np.uint64:
    return (mixed >> np.uint64(20)) & _LOW & ~mask


@inlined
def _probe(index: Array, stored: Ids, mask: np.uint64, wanted: np.uint64) -> tuple[np.int64, np.uint64]:
    """Return the id's slot or MISSING, and the entry where the search ended."""
    mixed = mix(wanted)
    at, tag, slot = _home(mixed, len(index)), _tag(mixed, mask), np.int64(MISSING)
    while slot == MISSING and index[at] != 0:
        entry = np.uint64(index[at])
        if entry & ~mask == tag and stored[(entry & mask) - _ONE] == wanted:
            slot = np.int64(entry & mask) - 1
        else:
            at = at + _ONE if at + _ONE < np.uint64(len(index)) else np.uint64(0)
    return slot, at


@compiled
def find(index: Array, stored: Ids, count: int, ids: Ids, add: bool) -> tuple[Indices, int]:
    """Return each id's slot, and the new count of stored ids.

    With `add`, a missing id is appended to `stored`; the caller has made room in both arrays.
    """
    mask = _slot_mask(len(index))
    slots = np.empty(len(ids), np.int64)
    index_address, stored_address = np.int64(index.ctypes.data), np.int64(stored.ctypes.data)
    for at in range(len(ids)):
        if at + 2 * _AHEAD < len(ids):
            prefetch(index_address + 4 * np.int64(_home(mix(ids[at + 2 * _AHEAD]), len(index))))
            likely = np.uint64(index[_home(mix(ids[at + _AHEAD]), len(index))]) & mask
            prefetch(stored_address + 8 * (np.int64(likely) - 1))
        slot, end = _probe(index, stored, mask, ids[at])
        if slot == MISSING and add:
            slot = np.int64(count)
            stored[count] = ids[at]
            count += 1
            index[end] = _tag(mix(ids[at]), mask) | np.uint64(count)
        slots[at] = slot
    return slots, count


@compiled
def refill(index: Array, stored: Ids) -> None:
    """Enter distinct ids into an empty index."""
    mask = _slot_mask(len(index))
    for slot in range(len(stored)):
        if slot + 2 * _AHEAD < len(stored):
            ahead = _home(mix(stored[slot + 2 * _AHEAD]), len(index))
            prefetch(np.int64(index.ctypes.data) + 4 * np.int64(ahead))
        mixed = mix(stored[slot])
        at = _home(mixed, len(index))
        while index[at] != 0:
            at = at + _ONE if at + _ONE < np.uint64(len(index)) else np.uint64(0)
        index[at] = _tag(mixed, mask) | np.uint64(slot + 1)


def distinct(ids: Ids) -> tuple[Ids, Indices]:
    """Return the distinct ids in order of first appearance, and where each of `ids` is among them."""
    stored = np.empty(ids.size, np.uint64)
    slots, count = find(np.zeros(2 * ids.size + 1, np.uint32), stored, 0, ids.reshape(-1), True)
    return stored[:count], slots.reshape(ids.shape)
