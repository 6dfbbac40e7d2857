"""A growing table from 64-bit ids to rows of values, with their optimiser state beside them."""

from dataclasses import dataclass

import numpy as np

from paceline.arrays import Floats, Ids, Indices
from paceline.compiled.jit import compiled
from paceline.compiled.keyed import centred, mix
from paceline.compiled.memory import prefetch
from paceline.errors import PacelineError
from paceline.tables import index
from paceline.tables.growing import GrowingArray, zeros

_MAX_LOAD = 0.8


@dataclass(frozen=True)
class TableSpec:
    """An id's first values are uniform with deviation `spread`, and depend only on `key` and the id."""

    dim: int
    spread: float = 0.0
    key: int = 0


class Table:
    def __init__(self, spec: TableSpec, states: int) -> None:
        self.spec = spec
        self._count = 0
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
        return _gather(self._rows.array, slots, ids, np.uint64(self.spec.key), np.float32(self.spec.spread))

    def admit(self, ids: Ids) -> Indices:
        """Return each id's place in `rows`. New ids are stored with their first values."""
        self._reserve(self._count + len(ids))
        known = self._count
        slots, self._count = index.find(self._index, self._ids.array, known, ids, True)
        _initialise(self.rows[known:], self.ids[known:], np.uint64(self.spec.key), np.float32(self.spec.spread))
        return slots

    def _reserve(self, count: int) -> None:
        self._ids.reserve(count)
        self._rows.reserve(count)
        if count <= _MAX_LOAD * len(self._index):
            return
        if count > _MAX_LOAD * index.MAX_ENTRIES:
            raise PacelineError("A table has outgrown the 3.4 billion ids of one server. Add --servers.")
        entries = int(max(count / _MAX_LOAD + 1, len(self._index) * self._growth))
        # The old index is dropped before the new one's pages are touched.
        self._index = zeros(min(entries, index.MAX_ENTRIES), np.uint32)
        index.refill(self._index, self.ids)


@compiled
def _first_value(key: np.uint64, spread: np.float32, row_id: np.uint64, column: int) -> np.float32:
    return spread * centred(mix(row_id ^ key), column) if spread else np.float32(0)


@compiled
def _gather(rows: Floats, slots: Indices, ids: Ids, key: np.uint64, spread: np.float32) -> Floats:
    dim = rows.shape[2]
    values = np.empty((len(slots), dim), np.float32)
    for at in range(len(slots)):
        if at + 8 < len(slots):
            upcoming = np.int64(rows.ctypes.data) + slots[at + 8] * rows.strides[0]
            prefetch(upcoming)
            prefetch(upcoming + 4 * dim - 1)
        if slots[at] == index.MISSING:
            for column in range(dim):
                values[at, column] = _first_value(key, spread, ids[at], column)
        else:
            slot = np.uint64(slots[at])
            for column in range(dim):
                values[at, column] = rows[slot, 0, column]
    return values


@compiled
def _initialise(rows: Floats, ids: Ids, key: np.uint64, spread: np.float32) -> None:
    for at in range(len(ids)):
        for column in range(rows.shape[2]):
            rows[at, 0, column] = _first_value(key, spread, ids[at], column)
