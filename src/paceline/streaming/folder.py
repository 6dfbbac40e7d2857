"""A folder that keeps growing, as a stream. Its position is a count of rows in each file, so each row counts once."""

import os
import shutil
import tempfile
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paceline.data import files
from paceline.data.lines import Lines, joined
from paceline.data.partitions import common_folder
from paceline.data.records import BLOCK_ROWS, Records, index_files
from paceline.data.text_files import DataFile, RowSniffer
from paceline.errors import InputError
from paceline.object_storage import is_url
from paceline.trainer.streams import ROW_BITS, Segment

_DRAFT_ENDINGS = (".tmp", ".temp", ".part", ".partial", ".inprogress", ".crdownload", "._COPYING_", "~")
_PACKED_ENDINGS = (".gz", ".bz2", ".xz", ".zst")
_CHECKED_ROWS, _PUNCTUATION = 128, bytes(each for each in range(256) if not bytes([each]).isalnum())
# A file that has changed so lately may still be being written. A packed one is of no use until it is whole.
_WRITING_SECONDS, _PACKING_SECONDS = 10.0, 300.0
_LOOK_SECONDS, _LOOKING_SHARE = 0.05, 0.1
_MOST_OPEN, _SEGMENT_BYTES, _MOST_WARNINGS, _REMEMBERED = 64, 16 << 20, 20, 1000


class Stamp(NamedTuple):
    size: int
    modified_ns: int
    inode: int


class Learned(NamedTuple):
    """How much of a file has been learned."""

    rows: int = 0
    checksum: int = 0  # of the last of them, by which the file is known again
    stamp: Stamp = Stamp(-1, 0, 0)  # Its size is -1 until all of the file is learned.

    def stored(self) -> str:
        return " ".join(map(str, (self.rows, self.checksum, *self.stamp)))

    @classmethod
    def from_stored(cls, stored: str) -> "Learned":
        rows, checksum, *stamp = map(int, stored.split())
        return cls(rows, checksum, Stamp(*stamp))


def _is_written_anew(old: Stamp, new: Stamp) -> bool:
    """A file that has only been renamed keeps its time, unless it has also grown."""
    return new.size == old.size and new.modified_ns != old.modified_ns


def _stem(key: str) -> str | None:
    """Of a compressed file, the name up to its first dot, which the rotation of a log keeps."""
    folder, slash, name = key.rpartition("/")
    return f"{folder}{slash}{name.partition('.')[0]}." if key.endswith(_PACKED_ENDINGS) else None


def _is_plain_with(key: str, stem: str) -> bool:
    return f"{key}.".startswith(stem) and not key.endswith(_PACKED_ENDINGS)


@dataclass
class _OpenFile:
    key: str
    stamp: Stamp
    records: Records
    spool: Path
    next_row: int = 0

    def rows(self, first: int, stop: int) -> Lines:
        lines = self.records.load(np.arange(first // BLOCK_ROWS, -(-stop // BLOCK_ROWS)))
        return lines.take(slice(first % BLOCK_ROWS, first % BLOCK_ROWS + stop - first))

    def checksum(self, rows: int) -> int:
        """Return a checksum of the last few among so many rows.

        It covers only letters and digits, since a file that gains a quote is read from a copy with other separators.
        """
        text = self.rows(max(0, rows - _CHECKED_ROWS), rows).compact().text.tobytes() if rows else b""
        return zlib.crc32(text.translate(None, _PUNCTUATION))

    def starts_with(self, learned: Learned) -> bool:
        return learned.rows <= self.records.count and self.checksum(learned.rows) == learned.checksum


class FolderStream:
    """Files are taken in the order in which they are found, and by name where several are found at once.

    With `shown_as`, the files are pieces of one input of that name, and each is whole when it appears.
    """

    def __init__(
        self, patterns: Sequence[str], sniff: RowSniffer, spool: Path, warn: Callable[[str], None], shown_as: str = ""
    ) -> None:
        self._patterns, self._sniff, self._spool, self._warn, self._shown_as = patterns, sniff, spool, warn, shown_as
        self._root, self._open, self._warned = common_folder(patterns), deque[_OpenFile](), set[str]()
        self.seek({}, 0)

    def seek(self, position: Mapping[str, str], rows: int) -> None:
        """`rows` counts all that have been taken so far."""
        while self._open:
            shutil.rmtree(self._open.pop().spool, ignore_errors=True)
        self._learned, self.rows = {key: Learned.from_stored(each) for key, each in position.items()}, rows
        self._found, self._look_at = deque[tuple[str, Stamp]](), 0.0
        self._first_seen: dict[str, tuple[Stamp, float]] = {}
        self._unfinished: dict[str, Stamp] = {}
        self._renamed, self._listed, self._replaced = set[str](), set[str](), dict[str, Learned]()

    def position(self) -> dict[str, str]:
        return {key: each.stored() for key, each in self._learned.items()}

    def waiting(self, enough: int, look_now: bool = False) -> int:
        """Return how many rows can be taken. Further files are opened only while there are not `enough`."""
        if not self._found and self._waiting() < enough and (look_now or time.monotonic() >= self._look_at):
            began = time.monotonic()
            self._look()
            self._look_at = time.monotonic() + max(_LOOK_SECONDS, (time.monotonic() - began) / _LOOKING_SHARE)
        while self._found and self._waiting() < enough:
            self._try_to_open(*self._found.popleft())
        return self._waiting()

    def peek(self, rows: int, first_step: int = 0, multiple: int = 1) -> Segment:
        """Return the next rows. If they are wide, or in many files, then fewer, by a `multiple`."""
        found, parts, count = list[DataFile](), list[Lines](), 0
        widest = max(int(each.records.block_offsets[-1]) // each.records.count for each in self._open)
        in_first_files = sum(each.records.count - each.next_row for each in [*self._open][:_MOST_OPEN])
        if rows > (most := min(_SEGMENT_BYTES // max(1, widest), in_first_files)):
            rows = min(rows, max(1, most // multiple) * multiple)
        for file in self._open:
            if (size := min(rows - count, file.records.count - file.next_row)) > 0:
                first = self.rows + count if self._shown_as else file.next_row
                lines = file.rows(file.next_row, file.next_row + size).compact()
                lines.spans[:, 2] = (len(found) << ROW_BITS) + first + np.arange(size)
                found.append(file.records.files[0])
                parts.append(lines)
                count += size
        return Segment.of((*found,), joined(parts), first_step)

    def advance(self, rows: int) -> None:
        """Count the next rows as learned."""
        self.rows += rows
        while rows:
            file = self._open[0]
            size = min(rows, file.records.count - file.next_row)
            file.next_row, rows = file.next_row + size, rows - size
            self._note(file)
            if file.next_row == file.records.count:
                shutil.rmtree(self._open.popleft().spool, ignore_errors=True)

    def _waiting(self) -> int:
        return sum(each.records.count - each.next_row for each in self._open)

    def _note(self, file: _OpenFile) -> None:
        stamp = file.stamp if file.next_row == file.records.count else file.stamp._replace(size=-1)
        self._learned[file.key] = Learned(file.next_row, file.checksum(file.next_row), stamp)

    def _key(self, name: str) -> str:
        """Without DATA's own folder, so that it may be moved, or mounted elsewhere."""
        return name.removeprefix(f"{self._root}/")

    def _look(self) -> None:
        listed = {name: stamp for name, stamp in self._listing().items() if not name.endswith(_DRAFT_ENDINGS)}
        stamps, now = {self._key(name): stamp for name, stamp in listed.items()}, time.monotonic()
        self._listed = {*stamps}
        self._follow_renames(stamps)
        if len(gone := self._learned.keys() - stamps.keys()) > (0 if self._shown_as else max(_REMEMBERED, len(stamps))):
            self._learned = {key: each for key, each in self._learned.items() if key not in gone}
        busy, seen, self._first_seen = {each.key for each in self._open}, self._first_seen, {}
        self._unfinished = {key: stamp for key, stamp in self._unfinished.items() if stamps.get(key) == stamp}
        for name, stamp in listed.items():
            if (key := self._key(name)) not in busy and stamp != self._learned.get(key, Learned()).stamp:
                self._first_seen[key] = seen[key] if key in seen and seen[key][0] == stamp else (stamp, now)
                if key not in self._unfinished or self._still_for(key) >= _WRITING_SECONDS:
                    self._found.append((name, stamp))

    def _listing(self) -> dict[str, Stamp]:
        found: dict[str, Stamp] = {}
        for pattern in self._patterns:
            if is_url(pattern):
                found |= {
                    each.url: Stamp(each.size, each.modified_ns, 0) for each in files.matching_objects(pattern) or ()
                }
                continue
            for name in files.matching(pattern) or ():
                with suppress(FileNotFoundError):
                    found[name] = Stamp((status := os.stat(name)).st_size, status.st_mtime_ns, status.st_ino)
        return found

    def _follow_renames(self, stamps: Mapping[str, Stamp]) -> None:
        """A log that is rotated keeps its count of rows under its new name."""
        names = {stamp.inode: key for key, stamp in stamps.items() if stamp.inode and not self._shown_as}
        moves = {
            key: names[each.stamp.inode]
            for key, each in self._learned.items()
            if names.get(each.stamp.inode, key) != key
        }
        moves = {old: new for old, new in moves.items() if old not in stamps or stamps[old].inode != stamps[new].inode}
        moves = {old: new for old, new in moves.items() if new not in self._learned or new in moves}
        moves = {old: new for old, new in moves.items() if not _is_written_anew(self._learned[old].stamp, stamps[new])}
        self._renamed = {*moves.values()}  # Or they are new, and have been given the inodes of removed files.
        self._learned |= {new: self._learned.pop(old) for old, new in moves.items()}
        for file in self._open:
            file.key = moves.get(file.key, file.key)

    def _still_for(self, key: str) -> float:
        stamp, since = self._first_seen[key]
        return max(time.monotonic() - since, time.time() - stamp.modified_ns / 1e9)

    def _try_to_open(self, name: str, stamp: Stamp) -> None:
        if (stem := _stem(key := self._key(name))) and any(_is_plain_with(each.key, stem) for each in self._open):
            return  # It may be a copy of a file that is being learned, and a later look finds it again.
        spool = Path(tempfile.mkdtemp(dir=self._spool))
        still_s = _PACKING_SECONDS if self._shown_as or is_url(name) else self._still_for(key)
        try:
            source, is_whole = self._whole_rows(name, spool, stamp.size, still_s < _WRITING_SECONDS)
            records = index_files([(self._shown_as or name, source)], self._sniff, spool)
            if records.count:
                records.require_labels()
            self._add(_OpenFile(key, stamp if is_whole else stamp._replace(size=-1), records, spool))
        except (InputError, FileNotFoundError) as error:
            is_whole = False
            if os.path.exists(name) or is_url(name):
                if still_s >= (_PACKING_SECONDS if isinstance(error, files.CutOff) else _WRITING_SECONDS):
                    raise
                if still_s >= _WRITING_SECONDS:
                    self._warn_once(f"{name} is cut off. It is read once it is whole.")
        if not is_whole:
            self._unfinished[key] = stamp
        if not self._open or self._open[-1].spool != spool:
            shutil.rmtree(spool, ignore_errors=True)

    def _whole_rows(self, name: str, spool: Path, size: int, is_young: bool) -> tuple[files.LocatedFile, bool]:
        """Return a file, and whether that is all of it. The last line of a young one waits for its line end."""
        if is_url(name) or self._shown_as:
            return files.located(name, spool), True
        with open(name, "rb") as file:
            if files.is_packed(file.read(8)):
                return files.located(name, spool), True
            file.seek(0)
            # A copy, since the file may grow, be rotated or be removed while its rows are learned.
            with files.spool_file(spool) as copy:
                ended = copied = 0
                while piece := file.read(min(1 << 20, size - copied)):
                    ended = copied + at + 1 if (at := piece.rfind(b"\n")) >= 0 else ended
                    copied += copy.write(piece)
                copy.truncate(ended if is_young else copied)
        return files.located(copy.name, spool), not is_young or ended == size

    def _add(self, file: _OpenFile) -> None:
        known = self._learned.get(file.key) or next(filter(file.starts_with, self._originals(file.key)), Learned())
        if file.starts_with(known):
            file.next_row = known.rows
        elif file.key not in self._renamed:
            self._replaced[file.key] = known
            name = file.records.files[0].name
            self._warn_once(f"{name} no longer has the rows that were learned, and counts as a new file.")
        for text in file.records.warnings:
            self._warn_once(text)
        self._note(file)
        if file.next_row < file.records.count:
            self._open.append(file)

    def _originals(self, key: str) -> list[Learned]:
        """Return the files that this one may be a compressed copy of: its namesake, and those that have gone."""
        stem = _stem(key)
        if stem is None:
            return []
        gone = {name: each for name, each in self._learned.items() if name not in self._listed} | self._replaced
        found = [each for name, each in gone.items() if _is_plain_with(name, stem)]
        return [*filter(None, [self._learned.get(key.rpartition(".")[0])]), *found]

    def _warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            self._warn(f"Warning: {text}")
