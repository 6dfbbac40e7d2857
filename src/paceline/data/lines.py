"""Records of text in memory. A record is a line that is not blank, without its line end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Bytes, Indices
from paceline.compiled.jit import compiled, inlined
from paceline.compiled.memory import find_byte, prefetch

NEWLINE, RETURN, SPACE, TAB = b"\n\r \t"


@dataclass(frozen=True)
class Lines:
    text: Bytes
    spans: Indices  # [records, 3]: start and stop in `text`, and the offset in the data set's files

    def __len__(self) -> int:
        return len(self.spans)

    def take(self, picks: Indices) -> "Lines":
        return Lines(self.text, self.spans[picks])

    def record(self, row: int) -> bytes:
        return self.text[self.spans[row, 0] : self.spans[row, 1]].tobytes()

    def compact(self) -> "Lines":
        """Copy the records out, so that the larger text around them can be freed."""
        return Lines(*_compact(self.text, self.spans))


def quoted(field: bytes) -> str:
    """Return a piece of a record as a message shows it."""
    text = field.decode(errors="replace")
    return repr(text[:40] + "..." * (len(text) > 40)) if text.strip() else "a blank"


def joined(parts: Sequence[Lines]) -> Lines:
    if len(parts) == 1:
        return parts[0]
    shifts = np.cumsum([0] + [len(part.text) for part in parts[:-1]])
    spans = [part.spans + np.array([shift, shift, 0]) for part, shift in zip(parts, shifts, strict=True)]
    return Lines(np.concatenate([part.text for part in parts]), np.concatenate(spans))


@inlined
def next_line(text: Bytes, start: int, limit: int) -> tuple[int, int, bool]:
    """Return where the line at `start` stops, where its newline is, and whether it is a record."""
    newline = start + find_byte(np.int64(text.ctypes.data) + start, NEWLINE, limit - start)
    stop = newline
    while stop > start and text[stop - 1] == RETURN:
        stop -= 1
    first = start
    while first < stop and text[first] == SPACE:
        first += 1
    return stop, newline, first < stop


@compiled
def split(text: Bytes, sizes: Indices, origins: Indices, spans: Indices) -> int:
    """Find the records of consecutive stretches of `text`, and return how many there are.

    `origins` are the stretches' offsets in the data set. Records that `spans` cannot hold are only counted.
    """
    count, first = 0, 0
    for stretch in range(len(sizes)):
        start, limit = first, first + sizes[stretch]
        while start < limit:
            stop, newline, is_record = next_line(text, start, limit)
            if is_record and count < len(spans):
                spans[count, 0], spans[count, 1] = start, stop
                spans[count, 2] = origins[stretch] + start - first
            count += is_record
            start = newline + 1
        first = limit
    return count


@compiled
def _compact(text: Bytes, spans: Indices) -> tuple[Bytes, Indices]:
    moved = spans.copy()
    size = 0
    for row in range(len(spans)):
        moved[row, 0] = size
        size += spans[row, 1] - spans[row, 0]
        moved[row, 1] = size
    copy = np.empty(size, np.uint8)
    for row in range(len(spans)):
        if row + 4 < len(spans):  # Shuffled records are scattered, and each would miss the cache.
            for ahead in range(spans[row + 4, 0], spans[row + 4, 1] + 63, 64):
                prefetch(np.int64(text.ctypes.data) + ahead)
        source, target = np.uint64(spans[row, 0]), np.uint64(moved[row, 0])
        for at in range(np.uint64(spans[row, 1] - spans[row, 0])):
            copy[target + at] = text[source + at]
    return copy, moved
