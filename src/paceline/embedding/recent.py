"""A set of ids that forgets those longest unseen, in each logical shard alone.

Ids are forgotten in the order of (last step, id), which depends neither on the order of arrival nor on which other
shards lie here. A shard's ids form a ring. Seeing an id only notes the step, since moving it would miss the cache three
times. The ring is sorted when an id must go, and serves until each of its ids has gone or been seen again.
"""

from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Ids, Indices
from paceline.embedding import index
from paceline.embedding.growing import GrowingArray, zeros
from paceline.embedding.shards import LOGICAL_SHARDS, shard_of
from paceline.errors import PacelineError
from paceline.kernels.jit import borrowing
from paceline.kernels.memory import prefetch

# A node's columns. The first nodes head the rings, and count their members; then comes one node for each slot.
# A head's step is the one at which its ring was sorted.
_STEP, _COUNT, _OLDER, _NEWER = range(4)
_FREE = LOGICAL_SHARDS  # Heads and counts the slots that were given up, whose step is 0. Its own step is the extent.
_HEADS = _FREE + 1
_LAST_STEP = 2**32 - 1
_HALF = np.uint64(32)


class Rings(NamedTuple):
    """What compiled code needs of a `RecentIds`."""

    entries: Array  # of the index
    ids: Ids
    nodes: Array
    quotas: Indices
    unchecked: Indices  # Of each ring, how many ids at its front have not been looked at since the sort, or more.
    oldest: Indices  # Of each ring, a step that is no later than any of its ids'.
    max_age: int
    room: Ids  # for sorting
    due: Indices  # room for the rings that a step trims


class RecentIds:
    """Each id has a slot, the step that last saw it, and a count. A slot is used again once its id is forgotten."""

    def __init__(self, quotas: Indices, max_age: int | None) -> None:
        self._quotas, self._max_age = quotas, min(max_age or _LAST_STEP, _LAST_STEP)
        self._most, self._step = int(quotas.sum()), 0
        self._ids, self._nodes = GrowingArray((), np.uint64), GrowingArray((4,), np.uint32)
        self._index, self._room = zeros(16, np.uint32), GrowingArray((2,), np.uint64)
        self._unchecked, self._oldest, self._due = np.zeros((3, LOGICAL_SHARDS), np.int64)
        self._nodes.reserve(_HEADS)
        self._nodes.array[:_HEADS, _OLDER] = self._nodes.array[:_HEADS, _NEWER] = np.arange(_HEADS)

    def __len__(self) -> int:
        return self.extent - int(self._nodes.array[_FREE, _COUNT])

    @property
    def extent(self) -> int:
        """Every slot lies below this."""
        return int(self._nodes.array[_FREE, _STEP])

    @property
    def nbytes(self) -> int:
        return int(self.extent * (self._ids.row_bytes + self._nodes.row_bytes) + self._index.nbytes)

    @property
    def counts(self) -> Array:
        """A view, by slot."""
        return self._nodes.array[_HEADS:, _COUNT]

    def find(self, ids: Ids) -> Indices:
        return index.find(self._index, self._ids.array, self.extent, ids, False)[0]

    def ids_in(self, slots: Indices) -> Ids:
        """A slot keeps its id, forgotten or not, until it is used again."""
        return self._ids.array[slots]

    def members(self) -> tuple[Indices, Ids, Array]:
        """Return copies of the slots in use, their ids, and their last steps."""
        steps = self._nodes.array[_HEADS : _HEADS + self.extent, _STEP]
        slots = np.flatnonzero(steps)
        return slots, self._ids.array[slots], steps[slots]

    def rings(self, first_step: int, last_step: int, ids: int, ids_in_step: int) -> Rings:
        """Make room for some steps that see so many ids in all, and at most so many in one."""
        if last_step >= _LAST_STEP:
            raise PacelineError("A table with limits has outlived its 4.2 billion steps. Train a new model.")
        if first_step <= self._step:  # An id that is seen again is known by its later step.
            self._unchecked[:] = self._oldest[:] = 0
        self._step = last_step
        count = max(self.extent, min(len(self) + ids, max(len(self), self._most) + ids_in_step))
        self._ids.reserve(count)
        self._nodes.reserve(_HEADS + count)
        self._room.reserve(2 * (int(self._nodes.array[:LOGICAL_SHARDS, _COUNT].max()) + ids))
        # Kept half empty, since taking an id out moves the entries that follow it.
        if 2 * count > len(self._index) and (entries := index.size_for(count, 3 * count)) > len(self._index):
            self._index = zeros(entries, np.uint32)
            _enter(self._index, self._ids.array, self.members()[0])
        arrays = self._index, self._ids.array, self._nodes.array, self._quotas, self._unchecked, self._oldest
        return Rings(*arrays, self._max_age, self._room.array, self._due)

    def restore(self, ids: Ids, steps: Array) -> Indices:
        """Add distinct ids, in any order, and return their slots."""
        see(self.rings(0, 0, len(ids), len(ids)), ids, slots := self.find(ids), 1)
        self._nodes.array[_HEADS + slots, _STEP] = steps
        return slots


@borrowing
def _append(nodes: Array, head: int, node: int) -> None:
    newest = nodes[head, _OLDER]
    nodes[node, _OLDER], nodes[node, _NEWER] = newest, head
    nodes[newest, _NEWER] = nodes[head, _OLDER] = node
    nodes[head, _COUNT] += 1


@borrowing
def _unlink(nodes: Array, head: int, node: int) -> None:
    older, newer = nodes[node, _OLDER], nodes[node, _NEWER]
    nodes[older, _NEWER], nodes[newer, _OLDER] = newer, older
    nodes[head, _COUNT] -= 1


@borrowing
def _enter(entries: Array, stored: Ids, slots: Indices) -> None:
    for slot in slots:
        index.enter(entries, stored, slot)


@borrowing
def add(rings: Rings, new: np.uint64, step: int) -> int:
    """Add an id that is missing, with a count of 0, and return its slot."""
    nodes = rings.nodes
    if nodes[_FREE, _COUNT]:
        node = int(np.int64(nodes[_FREE, _OLDER]))
        _unlink(nodes, _FREE, node)
    else:
        node = _HEADS + int(np.int64(nodes[_FREE, _STEP]))
        nodes[_FREE, _STEP] += 1
    rings.ids[node - _HEADS], nodes[node, _STEP], nodes[node, _COUNT] = new, step, 0
    index.enter(rings.entries, rings.ids, node - _HEADS)
    _append(nodes, int(np.int64(shard_of(new))), node)
    return node - _HEADS


@borrowing
def touch(rings: Rings, slots: Indices, step: int) -> None:
    """Note that a step saw the ids in these slots. Those that are MISSING are passed over."""
    nodes, extent = rings.nodes, rings.nodes[_FREE, _STEP]
    for at in range(len(slots)):
        prefetch(np.int64(nodes.ctypes.data) + 16 * (_HEADS + slots[np.uint64(min(at + 24, len(slots) - 1))]))
        nodes[np.uint64(_HEADS + slots[at]), _STEP] = step
    nodes[_FREE, _STEP] = extent  # MISSING wrote here, which spares each id a branch.


@borrowing
def see(rings: Rings, ids: Ids, slots: Indices, step: int) -> None:
    """`slots` is what the index has for these distinct ids. The missing are added, and theirs filled in."""
    touch(rings, slots, step)
    for at in range(len(ids)):
        if slots[at] == index.MISSING:
            slots[at] = add(rings, ids[at], step)


@borrowing
def count_up(rings: Rings, slot: int, more: int) -> int:
    rings.nodes[_HEADS + slot, _COUNT] += more
    return int(rings.nodes[_HEADS + slot, _COUNT])


@borrowing
def drop(rings: Rings, slot: int) -> None:
    index.remove(rings.entries, rings.ids, slot)
    _unlink(rings.nodes, int(np.int64(shard_of(rings.ids[slot]))), _HEADS + slot)
    rings.nodes[_HEADS + slot, _STEP] = 0
    _append(rings.nodes, _FREE, _HEADS + slot)


@borrowing
def forget(rings: Rings, step: int) -> None:
    """End a step: drop the ids that are too old, or beyond their shard's quota."""
    too_old = step - rings.max_age if step > rings.max_age else -1
    nodes, due, count = rings.nodes, rings.due, 0
    for head in range(LOGICAL_SHARDS):
        due[np.uint64(count)] = head
        count += (nodes[head, _COUNT] > rings.quotas[head]) | (rings.oldest[head] <= too_old)
    for head in due[:count]:  # Each of these would otherwise wait for memory in turn.
        if nodes[head, _COUNT]:
            node = np.int64(nodes[head, _NEWER])
            index.fetch_entry(rings.entries, rings.ids[np.uint64(node - _HEADS)])
            prefetch(np.int64(nodes.ctypes.data) + 16 * np.int64(nodes[node, _NEWER]))
    for head in due[:count]:
        _trim(rings, head, step, too_old)


@borrowing
def _trim(rings: Rings, head: int, step: int, too_old: int) -> None:
    nodes = rings.nodes
    while nodes[head, _COUNT]:
        if not rings.unchecked[head]:
            _sort(rings, head)
            rings.unchecked[head], nodes[head, _STEP] = (
                nodes[head, _COUNT],
                max(step, nodes[nodes[head, _OLDER], _STEP]),
            )
        node = int(np.int64(nodes[head, _NEWER]))
        if nodes[node, _STEP] > nodes[head, _STEP]:  # Seen since the sort, and so newer than all that were not.
            _unlink(nodes, head, node)
            _append(nodes, head, node)
        elif nodes[head, _COUNT] > rings.quotas[head] or nodes[node, _STEP] <= too_old:
            drop(rings, node - _HEADS)
        else:
            rings.oldest[head] = nodes[node, _STEP]
            return
        rings.unchecked[head] -= 1
    rings.oldest[head] = step


@borrowing
def _sort(rings: Rings, head: int) -> None:
    """Merge sort, between two halves of the room. An entry is a step above a node, and an id."""
    nodes, room, count = rings.nodes, rings.room, int(np.int64(rings.nodes[head, _COUNT]))
    node = np.uint64(head)
    for at in range(count):
        node = np.uint64(nodes[node, _NEWER])
        room[at, 0], room[at, 1] = np.uint64(nodes[node, _STEP]) << _HALF | node, rings.ids[node - np.uint64(_HEADS)]
    source, width = 0, 1
    while width < count:
        for first in range(0, count, 2 * width):
            middle, stop = source + min(first + width, count), source + min(first + 2 * width, count)
            left, right = source + first, middle
            for target in range(count - source + first, count - 2 * source + stop):
                one, other = np.uint64(left), np.uint64(min(right, stop - 1))
                step, other_step = room[one, 0] >> _HALF, room[other, 0] >> _HALF
                is_older = (step < other_step) | ((step == other_step) & (room[one, 1] < room[other, 1]))
                is_left = (left < middle) & (is_older | (right == stop))
                taken = one if is_left else other
                room[np.uint64(target), 0], room[np.uint64(target), 1] = room[taken, 0], room[taken, 1]
                left, right = left + is_left, right + 1 - is_left
        source, width = count - source, 2 * width
    nodes[head, _OLDER] = nodes[head, _NEWER] = head
    nodes[head, _COUNT] = 0
    for at in range(source, source + count):
        _append(nodes, head, int(np.int64(room[at, 0] << _HALF >> _HALF)))
