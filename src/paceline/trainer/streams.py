"""A stream as the step loop sees it: one segment of rows after another, each held in memory.

The trainer takes each segment from the source and sends it to the workers, so they need no access to the source.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from paceline.arrays import Indices
from paceline.data.lines import Lines
from paceline.data.records import BLOCK_ROWS, Records
from paceline.data.text_files import DataFile
from paceline.ps.ledger import Slice
from paceline.trainer.plan import BatchPlan, RowDataset, Rows
from paceline.transport.message import BadMessage, Message

ENDLESS = 2**62  # steps
ROW_BITS = 40  # A segment's rows have no offsets. In their place is the file's number, above so many bits of the row's.

_NO_LINES = Lines(np.zeros(0, np.uint8), np.zeros((0, 3), np.int64))


@dataclass(frozen=True)
class Segment(Records):
    lines: Lines
    first_step: int

    @classmethod
    def of(cls, files: tuple[DataFile, ...] = (), lines: Lines = _NO_LINES, first_step: int = 0) -> "Segment":
        return cls(files, len(lines), np.zeros(1, np.int64), np.zeros(1, np.uint64), lines, first_step)

    @cached_property
    def file_offsets(self) -> Indices:
        return np.arange(len(self.files) + 1) << ROW_BITS

    def load(self, blocks: Indices) -> Lines:
        rows = (blocks[:, None] * BLOCK_ROWS + np.arange(BLOCK_ROWS)).reshape(-1)
        return self.lines.take(rows[rows < self.count])

    def locate(self, offset: int) -> str:
        return f"{self.files[offset >> ROW_BITS].name}, row {offset % (1 << ROW_BITS) + 1}"

    def to_message(self) -> Message:
        fields = {"files": [*map(asdict, self.files)], "first_step": self.first_step}
        return Message("segment", fields, {"text": self.lines.text, "spans": self.lines.spans})

    @classmethod
    def from_message(cls, message: Message) -> "Segment":
        text, spans = message.array("text", np.uint8, None), message.array("spans", np.int64, None, 3)
        files = tuple(map(DataFile.from_fields, message.get("files", list)))
        starts, stops, places = spans.T
        if (
            (starts < 0) | (stops < starts) | (stops > len(text)) | (places < 0) | (places >> ROW_BITS >= len(files))
        ).any():
            raise BadMessage("A segment's rows lie outside its text.")
        # Copied, since compiled code would be compiled again for arrays that are read-only.
        return cls.of(files, Lines(text.copy(), spans.copy()), message.get("first_step", int))


@dataclass
class _Current:
    segment: Segment | None = None  # None until this process's trainer has loaded a state, or has sent one.


@dataclass(frozen=True)
class StreamDataset(RowDataset):
    """Its own records are the stream's first rows, from which the columns are told."""

    expected_rows: int = 0  # What the defaults are chosen for.
    # In the process that has opened the source: keeps the run's folder supplied with what comes through a pipe.
    receiving: Callable[[Path], AbstractContextManager[object]] = nullcontext
    current: _Current = field(default_factory=_Current)

    @property
    def fingerprint(self) -> str:
        return "stream"

    def parse_sample(self, blocks: int, parse: Callable[..., Rows], skip_bad: bool) -> Rows:
        """A bad row stops a stream only in its turn, when the run exists and keeps the rows that a pipe has given."""
        return super().parse_sample(blocks, parse, skip_bad=True)

    def to_message(self) -> Message:
        """Other processes need only a few rows, to warm up."""
        head = Segment.of(self.records.files, self.sample(1).compact()).to_message()
        return Message("stream", {**head.fields, "expected_rows": self.expected_rows}, head.arrays)

    @classmethod
    def from_message(cls, message: Message) -> "StreamDataset":
        head = Segment.from_message(message)
        return cls(head, 0, head.count, message.get("expected_rows", int))


class StreamPlan(BatchPlan):
    """The batches of the current segment, in the order of arrival. Its last batch may be short."""

    def __init__(self, stream: StreamDataset, batch: int) -> None:
        self._stream, self.rows, self.batch, self.steps_per_epoch = stream, stream.expected_rows, batch, ENDLESS

    @property
    def segment(self) -> Segment:
        return self._stream.current.segment or Segment.of()

    @property
    def dataset(self) -> RowDataset:  # type: ignore[override]
        return RowDataset(segment, 0, segment.count) if (segment := self.segment).count else self._stream

    @property
    def known_steps(self) -> int:
        return self.segment.first_step - (-self.segment.count // self.batch)

    def rows_before(self, step: int) -> int:
        """Count the segment's rows in the steps before this one."""
        return min(self.segment.count, (step - self.segment.first_step) * self.batch)

    def size(self, step: int) -> int:
        return self.rows_before(step + 1) - self.rows_before(step)

    def step_block(self, step: int, count: int) -> Slice:
        return Slice(step, 0, size := self.rows_before(step + count) - self.rows_before(step), size)

    def read(self, piece: Slice, only_its_blocks: bool = False) -> Lines:
        first = self.rows_before(piece.step)
        return self.segment.lines.take(slice(first + piece.start, first + piece.stop))

    def window_step_blocks(self, first: int, stop: int, least_rows: int) -> list[Slice]:
        cuts = [*range(first, stop, max(1, least_rows // self.batch)), stop]
        return [self.step_block(start, end - start) for start, end in pairwise(cuts)]
