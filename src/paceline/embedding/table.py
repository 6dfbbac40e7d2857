"""A growing table from 64-bit ids to rows of values, with their optimiser state beside them."""

import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.embedding import index
from paceline.embedding.growing import GrowingArray, zeros
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import centred, mix, unit
from paceline.kernels.memory import prefetch
from paceline.kernels.runs import write_scaled

PAGE_BYTES = 8 << 20

_Law = tuple[np.uint64, np.float32, np.float32, bool]


@dataclass(frozen=True)
class TableSpec:
    """An id's first values lie around `centre` with deviation `spread`, and depend only on `key` and the id."""

    dim: int
    spread: float = 0.0
    key: int = 0
    centre: float = 0.0
    normal: bool = False  # or else uniform

    def law(self) -> _Law:
        return np.uint64(self.key), np.float32(self.spread), np.float32(self.centre), self.normal


class Page(NamedTuple):
    """Some ids, with their rows of [n, 1 + states, dim]. A table with limits also knows the step that last saw each."""

    ids: Ids
    rows: Floats
    last_steps: Array | None = None


class HashTable:
    def __init__(self, spec: TableSpec, states: int) -> None:
        self.spec, self._law = spec, spec.law()
        self._count = 0
        self._kept: Callable[[], KeptRows | None] = lambda: None
        self._ids = GrowingArray((), np.uint64)
        self._rows = GrowingArray((1 + states, spec.dim), np.float32)
        self._index = zeros(16, np.uint32)
        # A full index costs 5 bytes an id. Narrow rows grow it in smaller steps, to keep it under half
        # of their own size.
        self._growth = min(2.0, max(1.15, 0.09 * (8 + self._rows.row_bytes)))

    def __len__(self) -> int:
        return self._count

    @property
    def ids(self) -> Ids:
        return self._ids.array[: self._count]

    @property
    def rows(self) -> Floats:
        """A view of [ids, 1 + states, dim]: each id's values, then its optimiser state."""
        return self._rows.array[: self._count]

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.rows.nbytes + self._index.nbytes

    def read(self, ids: Ids) -> Floats:
        """Return [n, dim] values. A missing id reads as its first values, and is not stored."""
        slots, _ = index.find(self._index, self._ids.array, self._count, ids, False)
        return self.values_at(slots, ids)

    def values_at(self, slots: Indices, ids: Ids) -> Floats:
        return gather(self._rows.array, slots, ids, self._law)

    def admit(self, ids: Ids) -> Indices:
        """Return each id's place in `rows`. New ids are stored with their first values.

        Whoever changes rows calls this first.
        """
        if (kept := self._kept()) is None:
            return self._admit(ids)
        with kept.lock:
            kept.keep(slots := self._admit(ids))
        return slots

    def freeze(self) -> "FrozenTable":
        """Return the table as it is now, whatever changes later. Only the latest that is returned stays true."""
        self._kept = weakref.ref(kept := KeptRows(self._rows, self._count))
        return FrozenTable(self, kept)

    def _admit(self, ids: Ids) -> Indices:
        self._reserve(self._count + len(ids))
        known = self._count
        slots, self._count = index.find(self._index, self._ids.array, known, ids, True)
        _initialise(self.rows[known:], self.ids[known:], self._law)
        return slots

    def restore(self, ids: Ids, rows: Floats) -> None:
        """Store rows of [n, 1 + states, dim]. Optimiser state is kept as far as both sides have it."""
        slots = self.admit(ids)
        self.rows[slots, : rows.shape[1]] = rows[:, : self.rows.shape[1]]

    def page(self, number: int) -> tuple[Ids, Floats]:
        """Return views of the ids and rows of one bounded stretch. They are empty past the last."""
        span = slice(number * self._page_rows, (number + 1) * self._page_rows)
        return self.ids[span], self.rows[span]

    @property
    def pages(self) -> int:
        return -(-self._count // self._page_rows)

    @property
    def _page_rows(self) -> int:
        return _rows_in_page(self._rows)

    def _reserve(self, count: int) -> None:
        self._ids.reserve(count)
        self._rows.reserve(count)
        if count <= index.MAX_LOAD * len(self._index):
            return
        # The old index is dropped before the new one's pages are touched.
        self._index = zeros(index.size_for(count, int(len(self._index) * self._growth)), np.uint32)
        index.refill(self._index, self.ids)


def _rows_in_page(rows: GrowingArray) -> int:
    return max(1, PAGE_BYTES // rows.row_bytes)


class KeptRows:
    """The first `count` rows as they were. One is copied only when it is about to change.

    Whoever grows the rows, or calls `keep`, holds the lock. Another thread may read.
    """

    def __init__(self, rows: GrowingArray, count: int) -> None:
        self._rows, self.count, self.page_rows, self.lock = rows, count, _rows_in_page(rows), threading.Lock()
        self._places = zeros(count + 1, np.uint32)  # of each slot's copy, plus one
        self._copies, self._copied = GrowingArray(rows.array.shape[1:], np.float32), 0

    def keep(self, slots: Indices) -> None:
        slots = slots[slots < self.count]
        slots = slots[self._places.take(slots) == 0]
        first, self._copied = self._copied, self._copied + len(slots)
        self._copies.reserve(self._copied)
        self._rows.array.take(slots, axis=0, out=self._copies.array[first : self._copied], mode="clip")
        self._places[slots] = np.arange(first, self._copied) + 1

    def read(self, slots: Indices) -> Floats:
        with self.lock:
            rows = self._rows.array.take(slots, axis=0)
            changed = np.flatnonzero(places := self._places.take(slots))
            rows[changed] = self._copies.array[places[changed] - 1]
        return rows


class FrozenTable:
    """A table at one moment, in pages. Another thread may read them."""

    def __init__(self, table: HashTable, kept: KeptRows) -> None:
        self._table, self._kept, self.pages = table, kept, table.pages

    def page(self, number: int) -> Page:
        kept = self._kept
        slots = np.arange(number * kept.page_rows, min(kept.count, (number + 1) * kept.page_rows))
        with kept.lock:
            ids = self._table.ids.take(slots)
        return Page(ids, kept.read(slots))


@compiled
def _first_value(law: _Law, row_id: np.uint64, column: int) -> np.float32:
    key, spread, centre, normal = law
    if not spread:
        return centre
    stream = mix(row_id ^ key)
    if normal:
        radius = math.sqrt(-2 * math.log(unit(stream, 2 * column)))
        return centre + spread * np.float32(radius * math.cos(2 * math.pi * unit(stream, 2 * column + 1)))
    return centre + spread * centred(stream, column)


@compiled
def gather(rows: Floats, slots: Indices, ids: Ids, law: _Law) -> Floats:
    dim = rows.shape[2]
    values = np.empty((len(slots), dim), np.float32)
    for at in range(len(slots)):
        if at + 16 < len(slots):
            upcoming = np.int64(rows.ctypes.data) + slots[at + 16] * rows.strides[0]
            prefetch(upcoming)
            prefetch(upcoming + 4 * dim - 1)
        if slots[at] == index.MISSING:
            for column in range(dim):
                values[at, column] = _first_value(law, ids[at], column)
        else:
            own = np.int64(rows.ctypes.data) + slots[at] * rows.strides[0]
            write_scaled(np.int64(values.ctypes.data) + 4 * dim * at, own, 1, dim)
    return values


@compiled
def _initialise(rows: Floats, ids: Ids, law: _Law) -> None:
    for at in range(len(ids)):
        for column in range(rows.shape[2]):
            rows[at, 0, column] = _first_value(law, ids[at], column)
