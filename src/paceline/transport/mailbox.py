"""An all-to-all exchange in shared memory, in which each process writes once a step, however many read.

Each process has one mailbox, which it alone writes. The first word is the step of the arrays in it. An index
follows, with each reader's byte range of each array, and then the arrays. So a writer that dies half-way has
posted nothing, and one that was replaced while frozen can harm nobody.
"""

from collections.abc import Sequence

import numpy as np

from paceline.arrays import Array, Bytes, Indices
from paceline.kernels.jit import borrowing, compiled
from paceline.kernels.memory import memory_fence
from paceline.transport.message import BadMessage
from paceline.transport.shared_memory import ALIGNMENT, SharedArena

# An array, and for each reader the start and stop of the rows that are meant for it.
Addressed = tuple[Array, Indices]


class Mailboxes:
    """`memory` has a row for each process, and `own` is this process's."""

    def __init__(self, memory: Bytes, own: int) -> None:
        self._memory, self.own = memory, own
        size = (len(memory) - 1) * memory.strides[0] + memory.shape[1]
        self._flat = np.lib.stride_tricks.as_strided(memory, (size,), (1,))  # All rows, and what lies between them.
        self._steps = memory[:, :8].view(np.int64)[:, 0]  # Each is the step plus one, so that fresh memory is empty.
        self.traffic_bytes = 0  # what it has read, and what others may read of what it has posted
        self.clear()

    def warm_up(self, dtype: type) -> None:
        """Compile what a step needs, so that the first one meets no deadline late."""
        other = Mailboxes(np.zeros((1, 4 * ALIGNMENT), np.uint8), 0)
        other.post(0, [to_all(np.zeros(1, dtype), 1)])
        (spans,) = other.locate([0], 0, 1)
        other.scatter(spans, other.joined(spans, dtype), spans - spans[0, 0])
        other.total(spans, dtype, 1)

    @classmethod
    def in_arena(cls, arena: SharedArena | None) -> "Mailboxes | None":
        """Return None if this process has no mailbox."""
        memory = None if arena is None else arena.mailboxes()
        return cls(memory, arena.member) if arena and memory is not None and arena.member < len(memory) else None

    def __len__(self) -> int:
        return len(self._memory)

    def clear(self) -> None:
        self._steps[self.own] = 0

    def post(self, step: int, arrays: Sequence[Addressed]) -> bool:
        """Replace what this process posted last, which all must have finished reading. Return False if it is full."""
        box, readers = self._memory[self.own], len(arrays[0][1])
        starts = [_aligned(ALIGNMENT + 16 * readers * len(arrays))]
        for array, _ in arrays:
            starts.append(starts[-1] + _aligned(array.nbytes))
        if starts.pop() > len(box):
            return False
        for (array, _), start in zip(arrays, starts, strict=True):
            np.ndarray(array.shape, array.dtype, box, start)[...] = array
        row_bytes = np.array([array.nbytes // max(1, len(array)) for array, _ in arrays])
        index = np.array([spans for _, spans in arrays]).swapaxes(0, 1) * row_bytes[:, None]
        np.add(index, np.array(starts)[:, None], out=np.ndarray(index.shape, np.int64, box, ALIGNMENT))
        self.traffic_bytes += int(index[..., 1].sum() - index[..., 0].sum())
        _fence()
        self._steps[self.own] = step + 1
        return True

    def have_posted(self, writers: Sequence[int], step: int) -> bool:
        """Return whether all these writers have posted. If each posts and then asks, the last gets True."""
        _fence()
        steps = self._steps[list(writers)].tolist()
        _fence()
        return bool(steps.count(step + 1) == len(steps))

    def locate(self, writers: Sequence[int], reader: int, count: int) -> Indices:
        """Return [count, writers, 2]: where one reader's part of each of the arrays that they posted starts and stops.

        The methods below each take one array's spans, and go through all the writers in one compiled call.
        """
        boxes = np.array(writers) * self._memory.strides[0]
        spans, size = _located(self._flat, boxes, reader, count, self._memory.shape[1])
        if size < 0:
            raise BadMessage("A post's index points outside its mailbox.")
        self.traffic_bytes += size
        return spans

    def joined(self, spans: Indices, dtype: type) -> Array:
        """Return a copy of these parts, one after another."""
        return _joined(self._flat, spans).view(dtype)

    def scatter(self, spans: Indices, target: Array, places: Indices) -> None:
        """Copy each part to a span of bytes of a contiguous array."""
        if not _scatter(self._flat, spans, target.reshape(-1).view(np.uint8), places):
            raise BadMessage("A posted array is not of the size expected.")

    def total(self, spans: Indices, dtype: type, length: int) -> Array:
        """Return the sum of these parts, added in order. Empty ones count as zeros."""
        total: Array = np.zeros(length, dtype)
        if not _add(self._flat.view(dtype), spans, total):
            raise BadMessage("A posted array is not of the size expected.")
        return total


def to_all(array: Array, readers: int) -> Addressed:
    spans = np.zeros((readers, 2), np.int64)
    spans[:, 1] = len(array)
    return array, spans


def cut_at(array: Array, cuts: Indices) -> Addressed:
    """Address the rows from `cuts[n]` to `cuts[n + 1]` to reader n."""
    return array, cuts.repeat(2)[1:-1].reshape(-1, 2)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


@borrowing
def _fence() -> None:
    memory_fence()


@compiled
def _located(flat: Bytes, boxes: Indices, reader: int, count: int, room: int) -> tuple[Indices, int]:
    """Return the spans and their bytes in all, or -1 if any is out of bounds."""
    spans, size = np.empty((count, len(boxes), 2), np.int64), 0
    for writer in range(len(boxes)):
        first = boxes[writer] + ALIGNMENT + 16 * count * reader
        index = flat[first : first + 16 * count].view(np.int64)
        for array in range(count):
            start, stop = index[2 * array], index[2 * array + 1]
            if not 0 <= start <= stop <= room:
                return spans, -1
            spans[array, writer, 0], spans[array, writer, 1] = boxes[writer] + start, boxes[writer] + stop
            size += stop - start
    return spans, size


@borrowing
def _copy(source: Bytes, target: Bytes) -> None:
    for at in range(len(source)):
        target[at] = source[at]


@compiled
def _joined(flat: Bytes, spans: Indices) -> Bytes:
    size = 0
    for part in range(len(spans)):
        size += spans[part, 1] - spans[part, 0]
    joined, size = np.empty(size, np.uint8), 0
    for part in range(len(spans)):
        _copy(flat[spans[part, 0] : spans[part, 1]], joined[size:])
        size += spans[part, 1] - spans[part, 0]
    return joined


@borrowing
def _scatter(flat: Bytes, spans: Indices, target: Bytes, places: Indices) -> bool:
    for part in range(len(spans)):
        source, own = flat[spans[part, 0] : spans[part, 1]], target[places[part, 0] : places[part, 1]]
        if len(source) != len(own):
            return False
        _copy(source, own)
    return True


@borrowing
def _add(flat: Array, spans: Indices, total: Array) -> bool:
    for part in range(len(spans)):
        values = flat[spans[part, 0] // flat.itemsize : spans[part, 1] // flat.itemsize]
        if len(values) != 0 and len(values) != len(total):
            return False
        for at in range(len(values)):
            total[at] += values[at]
    return True
