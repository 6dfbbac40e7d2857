"""Merging and sorting tables that need not fit in memory."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from paceline.serving.sorted_table import SortedTable, TableRows, TableWriter, id_ranges, row_bytes

_RUN_BYTES = 2 << 20
_FAN_IN = 256  # Every block of a merge visits each run, so more runs than this are merged in several passes.


def merged(layers: Sequence[SortedTable]) -> Iterator[TableRows]:
    """Yield blocks in rising order. The last layer that has an id decides, and one with no values removes its ids."""
    dim = max(each.dim for each in layers)
    for low, high in id_ranges(layers):
        pieces = [each for layer in layers for each in layer.between(low, high) if len(each.ids)]
        is_row = np.repeat([each.values.shape[1] > 0 for each in pieces], [len(each.ids) for each in pieces])
        rows = TableRows.joined([_widened(each, dim) for each in pieces], dim)
        order = rows.ids.argsort(kind="stable")
        ids, is_kept = rows.ids[order], is_row[order].astype(bool)
        is_kept[:-1] &= ids[:-1] != ids[1:]
        yield rows.take(order[is_kept])


def _widened(rows: TableRows, dim: int) -> TableRows:
    return rows if rows.values.shape[1] else TableRows(rows.ids, np.broadcast_to(np.float32(0), (len(rows.ids), dim)))


class Sorter:
    """An external merge sort: rows are written to scratch space in sorted runs, which are then merged."""

    def __init__(self, dim: int) -> None:
        self._writer, self._ends = TableWriter(dim), [0]

    def add(self, rows: TableRows) -> None:
        size = max(1, _RUN_BYTES // row_bytes(self._writer.dim))
        for start in range(0, len(rows.ids), size):
            run = rows.cut(start, start + size)
            self._writer.append(run.take(run.ids.argsort()))
            self._ends.append(self._writer.count)

    def table(self) -> SortedTable:
        while len(self._ends) > 2:
            self._merge_runs()
        return self._writer.table()

    def _merge_runs(self) -> None:
        dim, rows = self._writer.dim, self._writer.rows()
        ends, self._writer, self._ends = self._ends, TableWriter(dim), [0]
        for first in range(0, len(ends) - 1, _FAN_IN):
            runs = [SortedTable(dim, [rows.cut(*span)]) for span in pairwise(ends[first : first + _FAN_IN + 1])]
            for block in merged(runs):
                self._writer.append(block)
            self._ends.append(self._writer.count)
