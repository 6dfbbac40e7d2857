"""Reading rows of a sorted table by id, without a hash index, whose size would grow with the table.

Each piece's range of ids is cut into equal buckets, and a directory of bounded size says where each bucket starts.
Hashes and dense indices fill the buckets evenly, which leaves a binary search over a cache line or two. Any other
ids only make that search longer.
"""

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.embedding.table import TableSpec, gather
from paceline.errors import InputError
from paceline.kernels.jit import borrowing
from paceline.kernels.memory import load_half, load_word, prefetch
from paceline.serving.sorted_table import SortedTable

_FEW_BUCKETS, _MAX_BUCKETS, _IDS_PER_BUCKET = 1 << 16, 1 << 21, 8
_PIECE_ROWS = 1 << 31  # The directory's entries have 32 bits.
_GROUP = 64  # Searches miss the cache, so this many advance together.
_MISSING = -1  # as `gather` takes it

# What the search knows of each piece.
_FIRST_ID, _LAST_ID, _SHIFT, _DIRECTORY, _IDS, _VALUES = range(6)


class Lookup:
    """Any number of threads may read at once."""

    def __init__(self, table: SortedTable, spec: TableSpec) -> None:
        if table.dim != spec.dim:
            raise InputError(
                f"The model's table has rows of {table.dim} values, but its settings need {spec.dim}. Export it again."
            )
        self._table, self._law, self._no_rows = table, spec.law(), np.zeros((0, 1, spec.dim), np.float32)
        pieces = [
            each.cut(at, at + _PIECE_ROWS) for each in table.pieces for at in range(0, len(each.ids), _PIECE_ROWS)
        ]
        buckets = min(_MAX_BUCKETS, max(len(table) // _IDS_PER_BUCKET, min(2 * len(table), _FEW_BUCKETS)))
        self._pieces, self._directories = np.zeros((len(pieces), 6), np.uint64), list[Array]()
        for number, (ids, values) in enumerate(pieces):
            assert ids.flags.c_contiguous
            assert values.flags.c_contiguous
            first, last = int(ids[0]), int(ids[-1])
            shift = ((last - first) // max(2, buckets * len(ids) // len(table))).bit_length()
            self._directories.append(directory := np.empty(((last - first) >> shift) + 2, np.uint32))
            addresses = directory.ctypes.data, ids.ctypes.data, values.ctypes.data
            self._pieces[number] = np.array([first, last, shift, *addresses], np.uint64)
            _fill(directory, self._pieces[number], len(ids))
        gather(
            self._no_rows, np.zeros(0, np.int64), np.zeros(0, np.uint64), self._law
        )  # So that no request compiles it.

    def read(self, ids: Ids) -> Floats:
        """Return [n, dim] values. An id that the table lacks reads as its first values."""
        values, slots = np.empty((len(ids), self._table.dim), np.float32), np.full(len(ids), _MISSING)
        if len(self._pieces):
            self._table.check()
            _read(self._pieces, ids, values.view(np.uint32), slots, np.empty((3, _GROUP), np.int64))
            self._table.check()
        if len(missing := np.flatnonzero(slots == _MISSING)):
            values[missing] = gather(self._no_rows, slots[missing], ids[missing], self._law)
        return values


@borrowing
def _fill(directory: Array, piece: Ids, count: int) -> None:
    """Set each entry to the number of ids in earlier buckets."""
    for bucket in range(len(directory)):
        directory[bucket] = 0
    last = np.uint64(len(directory) - 2)
    for at in range(count):
        row_id = load_word(np.int64(piece[_IDS]) + 8 * at)
        directory[min((row_id - piece[_FIRST_ID]) >> piece[_SHIFT], last) + np.uint64(1)] += 1
    for bucket in range(1, len(directory)):
        directory[bucket] += directory[bucket - 1]


@borrowing
def _read(pieces: Ids, ids: Ids, bits: Array, slots: Indices, work: Indices) -> None:
    """Copy the rows that are there, and mark their slots. Each loop prefetches what the next one loads."""
    dim, owners, addresses, counts = bits.shape[1], work[0], work[1], work[2]
    for start in range(0, len(ids), _GROUP):
        group = ids[start : start + _GROUP]
        for at in range(len(group)):
            owner, count = 0, len(pieces)
            while count > 1:
                owner += (count >> 1) * (pieces[np.uint64(owner + (count >> 1)), _FIRST_ID] <= group[at])
                count -= count >> 1
            piece = pieces[np.uint64(owner)]
            # An id outside the piece is sought in the nearest bucket, where it is not.
            offset = min(max(group[at], piece[_FIRST_ID]), piece[_LAST_ID]) - piece[_FIRST_ID]
            owners[at], addresses[at] = owner, np.int64(piece[_DIRECTORY]) + 4 * np.int64(offset >> piece[_SHIFT])
            prefetch(addresses[at])
        longest = np.int64(0)
        for at in range(len(group)):
            low, high = np.int64(load_half(addresses[at])), np.int64(load_half(addresses[at] + 4))
            # An empty bucket leads to the first id of a later one, since the last is never empty.
            addresses[at], counts[at] = np.int64(pieces[np.uint64(owners[at]), _IDS]) + 8 * low, high - low
            longest = max(longest, high - low)
            prefetch(addresses[at] + 8 * (counts[at] >> 1))
        while longest > 1:
            for at in range(len(group)):
                half = counts[at] >> 1
                address = addresses[at] + 8 * half * (load_word(addresses[at] + 8 * half) <= group[at])
                addresses[at], counts[at] = address, counts[at] - half
                prefetch(address + 8 * (counts[at] >> 1))
            longest -= longest >> 1
        for at in range(len(group)):
            piece, is_there = pieces[np.uint64(owners[at])], load_word(addresses[at]) == group[at]
            slot = (addresses[at] - np.int64(piece[_IDS])) >> 3
            slots[start + at], addresses[at] = slot if is_there else _MISSING, np.int64(piece[_VALUES]) + 4 * dim * slot
            prefetch(addresses[at])
            prefetch(addresses[at] + 4 * dim - 1)
        for at in range(len(group)):
            if slots[start + at] != _MISSING:
                address, row = addresses[at], bits[start + at]
                for column in range(dim):
                    row[column] = load_half(address + 4 * column)
