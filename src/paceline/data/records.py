"""An index of blocks of records across files, and reading any of those blocks.

The files are treated as one text, each followed by a newline. A block is a fixed number of records,
wherever the files happen to be cut.
"""

import bisect
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from paceline.arrays import Bytes, Ids, Indices
from paceline.data import files
from paceline.data.lines import NEWLINE, SPACE, Lines, next_line, split
from paceline.data.pipeline import in_order
from paceline.data.text_files import DataFile, RowSniffer, changed, open_text, tidied
from paceline.errors import BadRow, InputError, describe_os_error
from paceline.kernels.hashing import hash_text
from paceline.kernels.jit import compiled
from paceline.machine import usable_cores

BLOCK_ROWS = 128
WITH_COMMENTS = ("libsvm", "libffm")

_MOST_SCANNERS = 4
_LONGEST_READ = 1 << 30  # Linux cuts a read short at 2 GiB.
_DIGEST_BASE = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Records:
    files: tuple[DataFile, ...]
    count: int
    block_offsets: Indices  # one for each block, then the end
    digests: Ids  # of all records before each of those offsets

    @property
    def digest(self) -> str:
        return f"{int(self.digests[-1]):016x}"

    @property
    def format(self) -> str:
        return next((file.layout.format for file in self.files if file.layout.format), "")

    @property
    def warnings(self) -> list[str]:
        """Of many files that are alike, the first few speak for all."""
        return [*dict.fromkeys(text for file in self.files for text in file.layout.warnings)][:5]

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
        if touched := self._read(text, zip(origins[firsts].tolist(), ends, ends[1:], strict=False)):
            self._verify(blocks, np.split(text, sizes.cumsum()[:-1]), touched)
        spans = np.empty((int(np.minimum(self.count - blocks * BLOCK_ROWS, BLOCK_ROWS).sum()), 3), np.int64)
        if split(text, sizes, origins, spans, self.format in WITH_COMMENTS) != len(spans):
            raise changed(self._names_of(origins.min(), (origins + sizes).max()))
        return Lines(text, spans)

    def refuse(self, lines: Lines, bad: Indices, explain: Callable[[int], str]) -> NoReturn:
        """Raise for the earliest of these rows, in the words that `explain` has for it."""
        row = int(bad[lines.spans[bad, 2].argmin()])
        raise BadRow(f"{self.locate(int(lines.spans[row, 2]))}, {explain(row)}")

    def file_numbers(self, lines: Lines) -> Indices:
        return self.file_offsets.searchsorted(lines.spans[:, 2], "right") - 1

    def require_labels(self) -> None:
        """Refuse files that cannot be learned from or scored against."""
        for file in self.files:
            if file.layout.unlabelled:
                raise InputError(
                    f"{file.name}, line 1: the rows have no label column{file.layout.unlabelled} "
                    "Training and evaluation need labels; only `paceline predict` takes rows without."
                )
        if not self.count:
            raise InputError(f"There are no rows in {', '.join(file.name for file in self.files[:5])}.")

    def locate(self, offset: int) -> str:
        number = int(np.searchsorted(self.file_offsets, offset, "right")) - 1
        file = self.files[number]
        return file.locate(file.start + offset - int(self.file_offsets[number]))

    def _verify(self, blocks: Indices, texts: list[Bytes], touched: set[int]) -> None:
        """A file may be touched, or grow, so long as the rows that were indexed stay as they were."""
        for block, text in zip(blocks.tolist(), texts, strict=True):
            hashes = _scan(text, self.format in WITH_COMMENTS, -1)[1]
            if _running(hashes, self.digests[block], 0)[-1] != self.digests[block + 1]:
                raise changed(self._names_of(self.block_offsets[block], self.block_offsets[block + 1], touched))

    def _names_of(self, start: int, stop: int, among: Container[int] = ()) -> str:
        first, last = self.file_offsets.searchsorted([start, stop - 1], "right") - 1
        numbers = [number for number in range(first, last + 1) if number in among] or range(first, last + 1)
        return " or ".join(self.files[number].name for number in numbers[:5])

    def _read(self, text: Bytes, stretches: Iterable[tuple[int, int, int]]) -> set[int]:
        """Fill each text[start:stop] from its offset in the files, and return which of them may have changed."""
        file_offsets, target, touched = self.file_offsets.tolist(), text.data, set()

        def close(number: int, descriptor: int) -> None:
            if self.files[number].stamp not in (None, files.stamp_of(os.fstat(descriptor))):
                touched.add(number)
            os.close(descriptor)

        first = end = 0  # The offsets at which the open file starts, and at which the next one does.
        with ExitStack() as closing:
            for offset, start, stop in stretches:
                while start < stop:
                    if not first <= offset < end:
                        number = bisect.bisect_right(file_offsets, offset) - 1
                        file, (first, end) = self.files[number], file_offsets[number : number + 2]
                        closing.close()
                        closing.callback(close, number, descriptor := _reopen(file))
                    wanted = min(stop - start, end - 1 - offset, _LONGEST_READ)
                    if os.preadv(descriptor, [target[start : start + wanted]], file.start + offset - first) != wanted:
                        raise changed(file.name)
                    start, offset = start + wanted, offset + wanted
                    if start < stop and offset == end - 1:
                        target[start] = NEWLINE
                        start, offset = start + 1, end
        return touched


def _reopen(file: DataFile) -> int:
    try:
        return os.open(file.path, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot read {describe_os_error(error)} Put it back, then add --resume.") from None


class _Index(NamedTuple):
    """Of the files so far."""

    rows: int = 0
    digest: int = 0
    size: int = 0


class _NeedsNormalising(Exception):
    """The file must be rewritten before it can be indexed."""


def index_records(patterns: Sequence[str], sniff: RowSniffer, spool: Path) -> Records:
    """Find the record boundaries in these files, without parsing the records."""
    return index_files(((name, files.located(name, spool)) for name in files.expand(patterns)), sniff, spool)


def index_files(sources: Iterable[tuple[str, files.LocatedFile]], sniff: RowSniffer, spool: Path) -> Records:
    opened, offsets, digests, index = [], [], [], _Index()
    threads = min(usable_cores(), _MOST_SCANNERS)
    with ThreadPoolExecutor(threads, "scanner") as pool:
        for name, source in sources:
            file, (index, starts, before) = _indexed(name, source, index, sniff, spool, pool, threads)
            index = index._replace(size=index.size + file.size - file.start + 1)
            opened.append(file)
            offsets += starts
            digests += before
    digests.append(np.array([index.digest], np.uint64))
    return Records(tuple(opened), index.rows, np.concatenate([*offsets, [index.size]]), np.concatenate(digests))


def _indexed(
    name: str,
    source: files.LocatedFile,
    index: _Index,
    sniff: RowSniffer,
    spool: Path,
    pool: ThreadPoolExecutor,
    threads: int,
) -> tuple[DataFile, tuple[_Index, list[Indices], list[Ids]]]:
    settings = sniff.settings
    if source.container != files.TEXT and settings.reading_version > 1:
        from paceline.data.typed_files import TypedCopy

        copy = TypedCopy[tuple[Indices, Ids, bool]](name, source, sniff, spool)
        pieces = copy.write(lambda text: _scan(text, False, -1), pool, threads)
        found = _extended(index, 0, ((starts + position, hashes) for position, (starts, hashes, _) in pieces))
        return copy.file, found
    file = open_text(name, source, sniff, spool, settings.encoding)
    try:  # Most files need no rewriting, and are then read only once.
        return file, _extended(index, file.start, _scans(file, pool, threads))
    except _NeedsNormalising:
        file = tidied(file, settings.encoding, spool)
        return file, _extended(index, file.start, _scans(file, pool, threads))


def _extended(
    index: _Index, start: int, scans: Iterable[tuple[Indices, Ids]]
) -> tuple[_Index, list[Indices], list[Ids]]:
    """Return the index with one more file's rows, and the offsets and digests at which blocks start in it."""
    (count, digest, size), offsets, digests = index, [], []
    for starts, hashes in scans:
        offsets.append(starts[-count % BLOCK_ROWS :: BLOCK_ROWS] + size - start)
        running = _running(hashes, np.uint64(digest), count)
        digests.append(running[:-1])
        count, digest = count + len(starts), int(running[-1])
    return _Index(count, digest, size), offsets, digests


def _scans(file: DataFile, pool: ThreadPoolExecutor, ahead: int) -> Iterator[tuple[Indices, Ids]]:
    """Yield where each stretch's records start, and their hashes. Other threads read and scan them."""
    filler = ord(file.separator) if file.drops_empty_rows and not file.is_tidy else -1

    def scan(position: int, size: int) -> tuple[Indices, Ids]:
        text = file.read(position, size)
        starts, hashes, any_empty = _scan(np.frombuffer(text, np.uint8), file.layout.format in WITH_COMMENTS, filler)
        if any_empty or file.looks_untidy(text):
            raise _NeedsNormalising
        return starts + position, hashes

    return in_order(pool, lambda cut: scan(*cut), file.cuts(), 2 * ahead)


@compiled
def _scan(text: Bytes, comments: bool, filler: int) -> tuple[Indices, Ids, bool]:
    """Return where the records start, their hashes, and whether any holds only `filler`."""
    starts, hashes = np.empty(len(text) // 2 + 1, np.int32), np.empty(len(text) // 2 + 1, np.uint64)
    count, start, any_empty = 0, 0, False
    while start < len(text):
        stop, newline, is_record = next_line(text, start, len(text), comments)
        if is_record:
            starts[count], hashes[count] = start, hash_text(text, start, stop, np.uint64(0))
            count += 1
            while start < stop and (text[start] == filler or text[start] <= SPACE):
                start += 1
            any_empty |= start == stop and filler >= 0
        start = newline + 1
    return starts[:count].astype(np.int64), hashes[:count].copy(), any_empty


@compiled
def _running(hashes: Ids, digest: np.uint64, first: int) -> Ids:
    """Carry a polynomial of records' hashes on from record `first`. Return it at each block's start, and at the end."""
    found, count = np.empty(len(hashes) // BLOCK_ROWS + 2, np.uint64), 0
    for at in range(len(hashes)):
        found[count] = digest
        count += (first + at) % BLOCK_ROWS == 0
        digest = digest * _DIGEST_BASE + hashes[at]
    found[count] = digest
    return found[: count + 1]
