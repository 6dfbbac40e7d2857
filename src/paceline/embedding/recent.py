"""A set of ids that forgets those longest unseen, in each logical shard alone.

A shard's ids form a ring, ordered by (last step, id). So seeing an id and forgetting the oldest take constant
time, and what is forgotten depends neither on the order of arrival nor on which other shards lie here.
"""

import numpy as np

from paceline.arrays import Array, Ids, Indices
from paceline.embedding import index
from paceline.embedding.growing import GrowingArray, zeros
from paceline.embedding.shards import LOGICAL_SHARDS, logical_shards, shard_of
from paceline.errors import PacelineError
from paceline.kernels.jit import borrowing, inlined
from paceline.kernels.memory import prefetch

# A node's columns. The first nodes head the rings, and count their members; then comes one node for each slot.
_STEP, _COUNT, _OLDER, _NEWER = range(4)
_FREE = LOGICAL_SHARDS  # Heads and counts the slots that were given up. Their step is 0.
_HEADS = _FREE + 1
_LAST_STEP = 2**32 - 1


class RecentIds:
    """Each id has a slot, the step that last saw it, and a count. A slot is used again once its id is forgotten."""

    def __init__(self, quotas: Indices, max_age: int | None) -> None:
        self._quotas, self._max_age = quotas, min(max_age or _LAST_STEP, _LAST_STEP)
        self.extent = 0  # Every slot lies below this.
        self._ids, self._nodes = GrowingArray((), np.uint64), GrowingArray((4,), np.uint32)
        self._index, self._in_order = zeros(16, np.uint32), True
        self._nodes.reserve(_HEADS)
        self._empty_rings(_HEADS)

    def __len__(self) -> int:
        return self.extent - int(self._nodes.array[_FREE, _COUNT])

    @property
    def nbytes(self) -> int:
        return int(self.extent * (self._ids.row_bytes + self._nodes.row_bytes) + self._index.nbytes)

    @property
    def counts(self) -> Array:
        """A view, by slot."""
        return self._nodes.array[_HEADS:, _COUNT]

    def find(self, ids: Ids) -> Indices:
        return index.find(self._index, self._ids.array, self.extent, ids, False)[0]

    def members(self) -> tuple[Indices, Ids, Array]:
        """Return copies of the slots in use, their ids, and their last steps."""
        steps = self._nodes.array[_HEADS : _HEADS + self.extent, _STEP]
        slots = np.flatnonzero(steps)
        return slots, self._ids.array[slots], steps[slots]

    def see(self, ids: Ids, slots: Indices, step: int) -> None:
        """Make rising ids the newest. `slots` is what `find` gave; the missing are added, and theirs filled in."""
        if step >= _LAST_STEP:
            raise PacelineError("A table with limits has outlived its 4.2 billion steps. Train a new model.")
        if not self._in_order:
            self._order()
        self._see(ids, slots, step)

    def drop(self, slots: Indices) -> None:
        _drop(self._index, self._ids.array, self._nodes.array, slots)

    def forget(self, step: int) -> None:
        """End a step that `see` began: drop the ids that are too old, or beyond their shard's quota."""
        _forget(self._index, self._ids.array, self._nodes.array, self._quotas, step - self._max_age)

    def restore(self, ids: Ids, steps: Array) -> Indices:
        """Add distinct ids, in any order, and return their slots."""
        self._see(ids, slots := self.find(ids), 1)
        self._nodes.array[_HEADS + slots, _STEP] = steps
        self._in_order = False
        return slots

    def _see(self, ids: Ids, slots: Indices, step: int) -> None:
        count = max(self.extent, len(self) + int(np.count_nonzero(slots == index.MISSING)))
        self._ids.reserve(count)
        self._nodes.reserve(_HEADS + count)
        # Kept half empty, since taking an id out moves the entries that follow it.
        if 2 * count > len(self._index) and (entries := index.size_for(count, 3 * count)) > len(self._index):
            self._index = zeros(entries, np.uint32)
            _enter(self._index, self._ids.array, self.members()[0])
        self.extent = _see(self._index, self._ids.array, self._nodes.array, self.extent, ids, slots, step)

    def _order(self) -> None:
        slots, ids, steps = self.members()
        order = np.lexsort((ids, steps))
        self._empty_rings(LOGICAL_SHARDS)
        _append_all(self._nodes.array, logical_shards(ids[order]), _HEADS + slots[order])
        self._in_order = True

    def _empty_rings(self, count: int) -> None:
        heads = self._nodes.array[:count]
        heads[:, _OLDER] = heads[:, _NEWER] = np.arange(count)
        heads[:, _COUNT] = 0


@inlined
def _append(nodes: Array, head: int, node: int) -> None:
    newest = nodes[head, _OLDER]
    nodes[node, _OLDER], nodes[node, _NEWER] = newest, head
    nodes[newest, _NEWER] = nodes[head, _OLDER] = node
    nodes[head, _COUNT] += 1


@inlined
def _unlink(nodes: Array, head: int, node: int) -> None:
    older, newer = nodes[node, _OLDER], nodes[node, _NEWER]
    nodes[older, _NEWER], nodes[newer, _OLDER] = newer, older
    nodes[head, _COUNT] -= 1


@borrowing
def _append_all(nodes: Array, heads: Indices, members: Indices) -> None:
    for at in range(len(members)):
        _append(nodes, heads[at], members[at])


@borrowing
def _enter(entries: Array, stored: Ids, slots: Indices) -> None:
    for slot in slots:
        index.enter(entries, stored, slot)


@borrowing
def _see(entries: Array, stored: Ids, nodes: Array, extent: int, ids: Ids, slots: Indices, step: int) -> int:
    for at in range(len(ids)):
        prefetch(np.int64(nodes.ctypes.data) + (_HEADS + slots[min(at + 8, len(ids) - 1)]) * nodes.strides[0])
        head, node = int(np.int64(shard_of(ids[at]))), _HEADS + slots[at]
        if slots[at] != index.MISSING:
            _unlink(nodes, head, node)
        else:
            if nodes[_FREE, _COUNT]:
                node = int(np.int64(nodes[_FREE, _OLDER]))
                _unlink(nodes, _FREE, node)
            else:
                node, extent = _HEADS + extent, extent + 1
            slots[at], stored[node - _HEADS], nodes[node, _COUNT] = node - _HEADS, ids[at], 0
            index.enter(entries, stored, slots[at])
        nodes[node, _STEP] = step
        _append(nodes, head, node)
    return extent


@inlined
def _give_up(entries: Array, stored: Ids, nodes: Array, head: int, node: int) -> None:
    index.remove(entries, stored, node - _HEADS)
    _unlink(nodes, head, node)
    nodes[node, _STEP] = 0
    _append(nodes, _FREE, node)


@borrowing
def _drop(entries: Array, stored: Ids, nodes: Array, slots: Indices) -> None:
    for slot in slots:
        _give_up(entries, stored, nodes, int(np.int64(shard_of(stored[slot]))), _HEADS + slot)


@borrowing
def _forget(entries: Array, stored: Ids, nodes: Array, quotas: Indices, too_old: int) -> None:
    for head in range(LOGICAL_SHARDS):
        while nodes[head, _COUNT]:
            oldest = int(np.int64(nodes[head, _NEWER]))
            if nodes[head, _COUNT] <= quotas[head] and (too_old < 1 or nodes[oldest, _STEP] > too_old):
                break
            _give_up(entries, stored, nodes, head, oldest)
