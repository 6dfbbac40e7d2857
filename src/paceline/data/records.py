"""An index of blocks of records across files, and reading any of those blocks.

The files are treated as one text, each followed by a newline. A block is a fixed number of records,
wherever the files happen to be cut.
"""

import bisect
import codecs
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import NoReturn

import numpy as np

from paceline.arrays import Array, Bytes, Indices
from paceline.compiled.hashing import hash_text
from paceline.compiled.jit import compiled
from paceline.data import files
from paceline.data.lines import NEWLINE, Lines, next_line, split
from paceline.errors import BadRow, InputError, describe_os_error
from paceline.machine import usable_cores

BLOCK_ROWS = 128
MAX_LINE_BYTES = 4 << 20

_SNIFFED_RECORDS = 200
_WITH_COMMENTS = ("libsvm", "libffm")
_SCAN_BYTES, _MOST_SCANNERS = 2 << 20, 4
_DIGEST_BASE = np.uint64(0x9E3779B97F4A7C15)
_UNLABELLED = {"criteo": " (or lack their last one)", "vw": " (a word that touches the first | is a tag)"}


@dataclass(frozen=True)
class FileLayout:
    """What a format learns from a file's first records. It holds for the whole file."""

    header: bool = False
    labelled: bool = True
    format: str = ""


Sniffer = Callable[[str, list[bytes]], FileLayout]


@dataclass(frozen=True)
class TextFile:
    name: str  # as the user knows it
    path: str  # where its plain text lies
    start: int  # past any byte-order mark and header
    size: int
    labelled: bool
    format: str  # Empty if the file is.


@dataclass(frozen=True)
class Records:
    files: tuple[TextFile, ...]
    count: int
    digest: str  # of every record, in order
    block_offsets: Indices  # one for each block, then the end

    @property
    def format(self) -> str:
        return next((file.format for file in self.files if file.format), "")

    @cached_property
    def file_offsets(self) -> Indices:
        return np.cumsum([0] + [file.size - file.start + 1 for file in self.files])

    def load(self, blocks: Indices) -> Lines:
        """Read these blocks' records, in this order."""
        origins = self.block_offsets[blocks]
        sizes = self.block_offsets[blocks + 1] - origins
        text = np.empty(sizes.sum(), np.uint8)
        # Neighbouring blocks are read in one call.
        firsts = np.flatnonzero(np.diff(blocks, prepend=-2) != 1)
        ends = np.append((np.cumsum(sizes) - sizes)[firsts], len(text)).tolist()
        self._read(text, zip(origins[firsts].tolist(), ends, ends[1:], strict=False))
        spans = np.empty((int(np.minimum(self.count - blocks * BLOCK_ROWS, BLOCK_ROWS).sum()), 3), np.int64)
        if split(text, sizes, origins, spans, self.format in _WITH_COMMENTS) != len(spans):
            raise _changed("A data file")
        return Lines(text, spans)

    def refuse(self, lines: Lines, bad: Indices, explain: Callable[[int], str]) -> NoReturn:
        """Raise for the earliest of these rows, in the words that `explain` has for it."""
        row = int(bad[lines.spans[bad, 2].argmin()])
        raise BadRow(f"{self.locate(int(lines.spans[row, 2]))}, {explain(row)}")

    def labelled(self, lines: Lines) -> Array:
        """Return whether each record's file has a label column."""
        return self._labelled[np.searchsorted(self.file_offsets, lines.spans[:, 2], "right") - 1]

    def require_labels(self) -> None:
        """Refuse files that cannot be learned from or scored against."""
        for file in self.files:
            if not file.labelled:
                raise InputError(
                    f"{file.name}, line 1: the rows have no label column{_UNLABELLED.get(file.format, '')}. "
                    "Training and evaluation need labels; only `paceline predict` takes rows without."
                )
        if not self.count:
            raise InputError(f"There are no rows in {', '.join(file.name for file in self.files[:5])}.")

    def locate(self, offset: int) -> str:
        """Name the file and line at an offset. Lines are counted only now, when one is to be shown."""
        number = int(np.searchsorted(self.file_offsets, offset, "right")) - 1
        file = self.files[number]
        return _place(file, file.start + offset - int(self.file_offsets[number]))

    @cached_property
    def _labelled(self) -> Array:
        return np.array([file.labelled for file in self.files])

    def _read(self, text: Bytes, stretches: Iterable[tuple[int, int, int]]) -> None:
        """Fill each text[start:stop] from its offset in the files. One file is open at a time."""
        file_offsets, target = self.file_offsets.tolist(), text.data
        opened = None
        with ExitStack() as closing:
            for offset, start, stop in stretches:
                while start < stop:
                    number = bisect.bisect_right(file_offsets, offset) - 1
                    file = self.files[number]
                    if file is not opened:
                        closing.close()
                        opened, source = file, closing.enter_context(_reopen(file))
                    position = source.seek(file.start + offset - file_offsets[number])
                    wanted = min(stop - start, file.size - position)
                    if source.readinto(target[start : start + wanted]) != wanted:
                        raise _changed(file.name)
                    if start + wanted < stop:
                        target[start + wanted] = NEWLINE
                    start, offset = start + wanted + 1, offset + wanted + 1


def _reopen(file: TextFile) -> BufferedReader:
    try:
        return open(file.path, "rb")
    except OSError as error:
        raise InputError(f"Cannot read {describe_os_error(error)} Put it back, then add --resume.") from None


def index_records(patterns: Sequence[str], sniff: Sniffer, spool: Path) -> Records:
    """Find the record boundaries in these files, without parsing the records."""
    opened = tuple(_open(name, sniff, spool) for name in files.expand(patterns))
    offsets: list[Indices] = []
    count, digest = 0, 0
    for origin, (starts, hashed) in _scans(opened):
        offsets.append(starts[-count % BLOCK_ROWS :: BLOCK_ROWS] + origin)
        count += len(starts)
        digest = (digest * pow(int(_DIGEST_BASE), len(starts), 2**64) + int(hashed)) % 2**64
    end = sum(file.size - file.start + 1 for file in opened)
    return Records(opened, count, f"{digest:016x}", np.concatenate([*offsets, np.array([end])]))


def _scans(opened: Sequence[TextFile]) -> Iterator[tuple[int, tuple[Indices, np.uint64]]]:
    """Yield each stretch's offset in the data set and its scan, in order. Other threads scan while this one reads."""
    scanning: deque[tuple[int, Future[tuple[Indices, np.uint64]]]] = deque()
    origin, threads = 0, min(usable_cores(), _MOST_SCANNERS)
    with ThreadPoolExecutor(threads, "scanner") as pool:
        for file in opened:
            for position, text in _whole_lines(file):
                scanning.append(
                    (origin + position - file.start, pool.submit(_scan, text, file.format in _WITH_COMMENTS))
                )
                if len(scanning) > threads:
                    yield scanning[0][0], scanning.popleft()[1].result()
            origin += file.size - file.start + 1
        yield from ((offset, scan.result()) for offset, scan in scanning)


def _open(name: str, sniff: Sniffer, spool: Path) -> TextFile:
    path = files.plain_text(name, spool)
    with open(path, "rb") as source:
        start = len(codecs.BOM_UTF8) if source.read(3) == codecs.BOM_UTF8 else 0
        source.seek(start)
        head: list[bytes] = []
        ends = [start]
        while len(head) < _SNIFFED_RECORDS and source.tell() < 4 * MAX_LINE_BYTES:
            if not (line := source.readline(MAX_LINE_BYTES)):
                break
            if (record := line.rstrip(b"\r\n")).strip(b" "):
                ends.append(source.tell())
                head.append(record)
        size = os.fstat(source.fileno()).st_size
    if sum(b"\0" in record for record in head) > len(head) // 2:
        raise InputError(f"{name} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    layout = sniff(name, head) if head else FileLayout()
    return TextFile(name, path, ends[layout.header], size, layout.labelled, layout.format)


def _whole_lines(file: TextFile) -> Iterator[tuple[int, Bytes]]:
    """Yield stretches of the file that end with a line, and their positions."""
    position, room = file.start, _SCAN_BYTES
    with open(file.path, "rb") as source:
        while position < file.size:
            size = min(room, file.size - position)
            if len(text := os.pread(source.fileno(), size, position)) != size:
                raise _changed(file.name)
            if position + size == file.size or (size := text.rfind(b"\n") + 1):
                yield position, np.frombuffer(text, np.uint8, size)
                position, room = position + size, _SCAN_BYTES
            elif room <= MAX_LINE_BYTES:
                room = MAX_LINE_BYTES + 1
            else:
                raise InputError(
                    f"{_place(file, position)}: the line is longer than {MAX_LINE_BYTES >> 20} MiB. "
                    "Check that the file is text with one row a line."
                )


@compiled
def _scan(text: Bytes, comments: bool) -> tuple[Indices, np.uint64]:
    """Return where the records start, and a polynomial of their hashes, which stretches can combine."""
    starts, count, digest, start = np.empty(len(text) // 2 + 1, np.int32), 0, np.uint64(0), 0
    while start < len(text):
        stop, newline, is_record = next_line(text, start, len(text), comments)
        if is_record:
            starts[count] = start
            count += 1
            digest = digest * _DIGEST_BASE + hash_text(text, start, stop, np.uint64(0))
        start = newline + 1
    return starts[:count].astype(np.int64), digest


def _place(file: TextFile, position: int) -> str:
    line = 1
    with open(file.path, "rb") as source:
        while position > 0 and (chunk := source.read(min(position, 1 << 22))):
            line += chunk.count(b"\n")
            position -= len(chunk)
    return f"{file.name}, line {line}"


def _changed(name: str) -> InputError:
    return InputError(f"{name} changed while it was being read. Start again once nothing writes to it.")
