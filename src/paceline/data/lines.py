"""Records in memory. A record is a line that is neither blank nor a comment, without its line end; or a typed row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Bytes, Indices
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.memory import count_ones, find_byte, load_word, match_bytes, prefetch, trailing_zeros

NEWLINE, RETURN, SPACE, TAB, COMMENT = b"\n\r \t#"
MAX_LINE_BYTES = 4 << 20
# A typed row (see `typed_rows`) starts with this byte, which UTF-8 never holds, and seven more that give its length.
TYPED_ROW, TYPED_HEADER_BYTES = 0xFF, 8


@dataclass(frozen=True)
class Lines:
    text: Bytes
    spans: Indices  # [records, 3]: start and stop in `text`, and the offset in the data set's files

    def __len__(self) -> int:
        return len(self.spans)

    def take(self, picks: Indices | slice) -> "Lines":
        spans = self.spans[picks] if isinstance(picks, slice) else self.spans.take(picks, axis=0)
        return Lines(self.text, np.ascontiguousarray(spans))  # Or each parser would be compiled a second time.

    def record(self, row: int) -> bytes:
        return self.text[self.spans[row, 0] : self.spans[row, 1]].tobytes()

    def room_for_marks(self) -> Indices:
        """Return an array that `find_marks` can fill for any of these records."""
        return np.empty(int((self.spans[:, 1] - self.spans[:, 0]).max(initial=0)) + 8, np.int64)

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
    parts = [part.compact() for part in parts]
    shifts = np.cumsum([0] + [len(part.text) for part in parts[:-1]])
    spans = [part.spans + np.array([shift, shift, 0]) for part, shift in zip(parts, shifts, strict=True)]
    return Lines(np.concatenate([part.text for part in parts]), np.concatenate(spans))


@inlined
def next_line(text: Bytes, start: int, limit: int, comments: bool) -> tuple[int, int, bool]:
    """Return where the line at `start` stops, where its newline is, and whether it is a record."""
    if text[np.uint64(start)] == TYPED_ROW and start + TYPED_HEADER_BYTES <= limit:
        length = int(np.int64(load_word(np.int64(text.ctypes.data) + start) >> np.uint64(8)))
        stop = min(limit, start + max(TYPED_HEADER_BYTES, length))
        return stop, stop - 1, True
    newline = start + find_byte(np.int64(text.ctypes.data) + start, NEWLINE, limit - start)
    stop = newline
    while stop > start and text[stop - 1] == RETURN:
        stop -= 1
    first = start
    while first < stop and text[first] == SPACE:
        first += 1
    return stop, newline, first < stop and not (comments and text[first] == COMMENT)


@borrowing
def split(text: Bytes, sizes: Indices, origins: Indices, spans: Indices, comments: bool) -> int:
    """Find the records of consecutive stretches of `text`, and return how many there are.

    `origins` are the stretches' offsets in the data set. Records that `spans` cannot hold are only counted.
    """
    count, first = 0, 0
    for stretch in range(len(sizes)):
        start, limit = first, first + sizes[stretch]
        while start < limit:
            stop, newline, is_record = next_line(text, start, limit, comments)
            if is_record and count < len(spans):
                spans[count, 0], spans[count, 1] = start, stop
                spans[count, 2] = origins[stretch] + start - first
            count += is_record
            start = newline + 1
        first = limit
    return count


@compiled
def count_records(text: Bytes, stop: int) -> int:
    count = start = 0
    while start < stop:
        _, newline, is_record = next_line(text, start, len(text), False)
        count, start = count + is_record, newline + 1
    return count


@inlined
def fetch_ahead(text: Bytes, spans: Indices, row: int) -> None:
    """Start loading a later record. Shuffled records are scattered, and each would miss the cache."""
    if row + 2 < len(spans):
        for ahead in range(spans[row + 2, 0], min(spans[row + 2, 1], spans[row + 2, 0] + 1024) + 63, 64):
            prefetch(np.int64(text.ctypes.data) + ahead)


@inlined
def find_marks(text: Bytes, start: int, stop: int, wanted: tuple[int, ...], marks: Indices) -> int:
    """Note where the `wanted` bytes are, then `stop`, and return how many of those bytes there are.

    64 bytes are searched at once, so that no branch depends on the length of a word.
    """
    count = 0
    for first in range(start, stop, 64):
        if first + 64 <= len(text):
            bits = match_bytes(np.int64(text.ctypes.data) + first, wanted)
        else:
            bits = np.uint64(0)
            for at in range(first, stop):
                bits |= np.uint64(np.int64(text[at]) in wanted) << np.uint64(at - first)
        if stop - first < 64:
            bits &= (np.uint64(1) << np.uint64(stop - first)) - np.uint64(1)
        written, count = count, count + count_ones(bits)
        while written < count:
            for extra in range(8):  # Those past the last are overwritten.
                marks[np.uint64(written + extra)] = first + trailing_zeros(bits)
                bits &= bits - np.uint64(1)
            written += 8
    marks[count] = stop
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
        fetch_ahead(text, spans, row)
        source, target = np.uint64(spans[row, 0]), np.uint64(moved[row, 0])
        for at in range(np.uint64(spans[row, 1] - spans[row, 0])):
            copy[target + at] = text[source + at]
    return copy, moved
