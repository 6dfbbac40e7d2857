"""An open-addressing index from 64-bit ids to their slots in a list of ids.

An entry is 32 bits: the slot plus one, and above it as many bits of the id's hash as are left. Those
bits settle most mismatches without reading the id. Zero is empty, so every id can be stored.
"""

import numpy as np

from paceline.arrays import Array, Ids, Indices
from paceline.errors import PacelineError
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.keyed import mix
from paceline.kernels.memory import leading_zeros, prefetch

MISSING = -1
MAX_ENTRIES = 2**32 - 1
MAX_LOAD = 0.8

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
_ONE = np.uint64(1)
_AHEAD = 16  # Lookups miss the cache, so this many are kept in flight.


@compiled
def _slot_mask(entries: int) -> np.uint64:
    return ~np.uint64(0) >> np.uint64(leading_zeros(np.uint64(entries) | _ONE))


@compiled
def _home(mixed: np.uint64, entries: int) -> np.uint64:
    # The low half places an id here; the top bits choose its server, and so are alike within a table.
    return ((mixed & _LOW) * np.uint64(entries)) >> _HALF


@compiled
def _tag(mixed: np.uint64, mask: np.uint64) -> np.uint64:
    return (mixed >> np.uint64(20)) & _LOW & ~mask


def size_for(count: int, wanted: int) -> int:
    """Return the entries of an index for `count` ids, as near to `wanted` as can be."""
    if count > MAX_LOAD * MAX_ENTRIES:
        raise PacelineError("A table has outgrown the 3.4 billion ids of one server. Add --servers.")
    return min(max(int(count / MAX_LOAD + 1), wanted), MAX_ENTRIES)


def find(index: Array, stored: Ids, count: int, ids: Ids, add: bool) -> tuple[Indices, int]:
    """Return each id's slot, and the new count of stored ids.

    With `add`, a missing id is appended to `stored`; the caller has made room in both arrays.
    """
    slots = np.empty(len(ids), np.int64)
    return slots, fill_slots(index, stored, count, ids, add, slots)


@borrowing
def fill_slots(index: Array, stored: Ids, count: int, ids: Ids, add: bool, slots: Indices) -> int:
    mask, entries = _slot_mask(len(index)), np.uint64(len(index))
    index_address, stored_address = np.int64(index.ctypes.data), np.int64(stored.ctypes.data)
    for at in range(len(ids)):
        slots[at] = np.int64(mix(ids[at]))  # Kept here until the slot is known.
    for at in range(len(ids)):
        if at + 2 * _AHEAD < len(ids):
            prefetch(index_address + 4 * np.int64(_home(np.uint64(slots[np.uint64(at + 2 * _AHEAD)]), len(index))))
            likely = np.uint64(index[_home(np.uint64(slots[np.uint64(at + _AHEAD)]), len(index))]) & mask
            prefetch(stored_address + 8 * (np.int64(likely) - 1))
        mixed = np.uint64(slots[at])
        place, tag = _home(mixed, len(index)), _tag(mixed, mask)
        entry = np.uint64(index[place])
        while entry and not (entry & ~mask == tag and stored[(entry & mask) - _ONE] == ids[at]):
            place = place + _ONE if place + _ONE < entries else np.uint64(0)
            entry = np.uint64(index[place])
        if not entry and add:
            stored[count] = ids[at]
            count += 1
            entry = tag | np.uint64(count)
            index[place] = entry
        slots[at] = np.int64(entry & mask) - 1
    return count


@compiled
def refill(index: Array, stored: Ids) -> None:
    """Enter distinct ids into an empty index."""
    mask = _slot_mask(len(index))
    for slot in range(len(stored)):
        if slot + 2 * _AHEAD < len(stored):
            ahead = _home(mix(stored[slot + 2 * _AHEAD]), len(index))
            prefetch(np.int64(index.ctypes.data) + 4 * np.int64(ahead))
        _enter(index, mask, mix(stored[slot]), slot)


@inlined
def _next(index: Array, at: np.uint64) -> np.uint64:
    return at + _ONE if at + _ONE < np.uint64(len(index)) else np.uint64(0)


@inlined
def _enter(index: Array, mask: np.uint64, mixed: np.uint64, slot: int) -> None:
    at = _home(mixed, len(index))
    while index[at] != 0:
        at = _next(index, at)
    index[at] = _tag(mixed, mask) | np.uint64(slot + 1)


@borrowing
def fetch_entry(index: Array, wanted: np.uint64) -> None:
    """Start loading the place where an id is looked for."""
    prefetch(np.int64(index.ctypes.data) + 4 * np.int64(_home(mix(wanted), len(index))))


@borrowing
def enter(index: Array, stored: Ids, slot: int) -> None:
    """Enter the id in a slot, which the index lacks."""
    _enter(index, _slot_mask(len(index)), mix(stored[slot]), slot)


@borrowing
def remove(index: Array, stored: Ids, slot: int) -> None:
    """Take out the id in a slot. Later entries move up into the gap, so that no tombstones pile up."""
    mask, gap = _slot_mask(len(index)), _home(mix(stored[slot]), len(index))
    while np.uint64(index[gap]) & mask != np.uint64(slot + 1):
        gap = _next(index, gap)
    at = _next(index, gap)
    while index[at] != 0:
        home = _home(mix(stored[(np.uint64(index[at]) & mask) - _ONE]), len(index))
        if not (gap < home <= at if gap < at else home > gap or home <= at):
            index[gap], gap = index[at], at
        at = _next(index, at)
    index[gap] = 0


def distinct(ids: Ids) -> tuple[Ids, Indices]:
    """Return the distinct ids in order of first appearance, and where each of `ids` is among them."""
    stored = np.empty(ids.size, np.uint64)
    slots, count = find(np.zeros(2 * ids.size + 1, np.uint32), stored, 0, ids.reshape(-1), True)
    return stored[:count], slots.reshape(ids.shape)
