"""An all-to-all exchange in shared memory, in which each process writes once a step, however many read.

Each process has one mailbox, which it alone writes. The first word is the step of the arrays in it. An index
follows, with each reader's byte range of each array, and then the arrays. So a writer that dies half-way has
posted nothing, and one that was replaced while frozen can harm nobody.
"""

from collections.abc import Sequence

import numpy as np

from paceline.arrays import Array, Bytes, Indices
from paceline.compiled.jit import borrowing
from paceline.compiled.memory import memory_fence
from paceline.wire.arena import ALIGNMENT, Arena

# An array, and for each reader the start and stop of the rows that are meant for it.
Addressed = tuple[Array, Indices]


class Mailboxes:
    """`memory` has a row for each process, and `own` is this process's."""

    def __init__(self, memory: Bytes, own: int) -> None:
        self._memory, self.own = memory, own
        self._steps = memory[:, :8].view(np.int64)[:, 0]  # Each is the step plus one, so that fresh memory is empty.
        self.traffic_bytes = 0  # what it has read, and what others may read of what it has posted
        self.clear()
        _fence()  # Compiled now, and not within a step.

    @classmethod
    def in_arena(cls, arena: Arena | None) -> "Mailboxes | None":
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
        """Of several writers that post and then ask about them all, at least the last hears True."""
        _fence()
        steps = self._steps[list(writers)].tolist()
        _fence()
        return bool(steps.count(step + 1) == len(steps))

    def read(self, writer: int, reader: int, count: int) -> list[Bytes]:
        """Return views of one reader's part of each of the `count` arrays that a writer has posted."""
        box = self._memory[writer]
        spans = np.ndarray((count, 2), np.int64, box, ALIGNMENT + 16 * count * reader).tolist()
        self.traffic_bytes += sum(stop - start for start, stop in spans)
        return [box[start:stop] for start, stop in spans]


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
