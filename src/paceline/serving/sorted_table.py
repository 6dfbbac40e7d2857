"""A read-only table with rising ids. Its rows lie in mapped files, and are worked on a block at a time."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Ids
from paceline.serving import scratch
from paceline.serving.mapped import MappedFile

_BLOCK_BYTES = 1 << 20


class TableRows(NamedTuple):
    ids: Ids
    values: Floats  # [ids, dim]

    @classmethod
    def joined(cls, pieces: Sequence["TableRows"], dim: int) -> "TableRows":
        pieces = [cls(np.zeros(0, np.uint64), np.zeros((0, dim), np.float32)), *pieces]
        return cls(np.concatenate([each.ids for each in pieces]), np.concatenate([each.values for each in pieces]))

    @classmethod
    def of_ids(cls, ids: Ids) -> "TableRows":
        """A set of ids is a table with no values."""
        return cls(ids, np.zeros((len(ids), 0), np.float32))

    def take(self, places: Array) -> "TableRows":
        return TableRows(self.ids[places], self.values.take(places, axis=0))

    def cut(self, start: int, stop: int) -> "TableRows":
        return TableRows(self.ids[start:stop], self.values[start:stop])


def row_bytes(dim: int) -> int:
    return 8 + 4 * dim


class SortedTable:
    """The ids rise through the pieces. `files` are those of them that another process could overwrite."""

    def __init__(self, dim: int, pieces: Iterable[TableRows] = (), files: Sequence[MappedFile] = ()) -> None:
        self.dim, self.pieces, self._files = dim, [each for each in pieces if len(each.ids)], files
        self._firsts = [int(each.ids[0]) for each in self.pieces]
        self._starts = [0, *accumulate(len(each.ids) for each in self.pieces)]

    def __len__(self) -> int:
        return self._starts[-1]

    def check(self) -> None:
        for file in self._files:
            file.check()

    def copy(self, kind: Literal["ids", "rows"]) -> Array:
        """Return all the ids, or all their values, in memory."""
        self.check()
        pieces = self.pieces or [TableRows.joined([], self.dim)]
        whole: Array = np.concatenate([each.ids if kind == "ids" else each.values for each in pieces])
        self.check()
        return whole

    def cut(self, start: int, stop: int) -> list[TableRows]:
        """Return views of the rows at these positions."""
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        spanned = zip(self.pieces[first:last], self._starts[first:last], strict=False)
        return [piece.cut(max(0, start - offset), stop - offset) for piece, offset in spanned]

    def between(self, low: int, high: int) -> list[TableRows]:
        """Return views of the rows with low <= id <= high."""
        first, last = max(0, bisect.bisect_right(self._firsts, low) - 1), bisect.bisect_right(self._firsts, high)
        bounds = np.uint64(low), np.uint64(high)  # numpy would compare a Python int as a float.
        return [
            each.cut(int(each.ids.searchsorted(bounds[0])), int(each.ids.searchsorted(bounds[1], "right")))
            for each in self.pieces[first:last]
        ]

    def is_rising(self) -> bool:
        size = _BLOCK_BYTES // 8
        for start in range(0, len(self), size):
            ids = np.concatenate([each.ids for each in self.cut(start, start + size + 1)])
            if (ids[1:] <= ids[:-1]).any():
                return False
        return True


def id_ranges(tables: Sequence[SortedTable]) -> Iterator[tuple[int, int]]:
    """Split all ids into inclusive ranges. In each, the tables together have about a block of rows, and at most two."""
    step = max(1, _BLOCK_BYTES // row_bytes(max(each.dim for each in tables)) // len(tables))
    pieces = [each for table in tables for each in table.pieces]
    samples = np.concatenate([np.zeros(0, np.uint64), *(each.ids[::step] for each in pieces)])
    samples.sort()
    low = 0
    for bound in map(int, samples[len(tables) :: len(tables)]):
        if bound > low:
            yield low, bound - 1
            low = bound
    yield low, 2**64 - 1


class TableWriter:
    """Collects rows in scratch space."""

    def __init__(self, dim: int) -> None:
        self.dim, self.count = dim, 0
        self._ids, self._values = scratch.Buffer(), scratch.Buffer()

    def append(self, rows: TableRows) -> None:
        self._ids.append(rows.ids)
        self._values.append(rows.values)
        self.count += len(rows.ids)

    def rows(self) -> TableRows:
        """Return all that was appended. Nothing may be appended afterwards."""
        ids, values = self._ids.finish().view(np.uint64), self._values.finish().view(np.float32)
        return TableRows(ids, values.reshape(self.count, self.dim))

    def table(self) -> SortedTable:
        """The same, if the ids were appended in rising order."""
        return SortedTable(self.dim, [self.rows()])
