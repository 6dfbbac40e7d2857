"""From DATA arguments to plain files that can be read at any offset."""

import bz2
import glob
import gzip
import lzma
import os
import re
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

from paceline import object_storage
from paceline.data import memory_tables
from paceline.data.lines import MAX_LINE_BYTES
from paceline.decoding import wide_encoding
from paceline.errors import MIRROR_FOLDER, NO_ROOM, InputError, PacelineError, describe_os_error
from paceline.object_storage import RemoteFile, StoredObject, is_url


def _open_zstd(path: str) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(path, "zstd")


_UNPACKERS: dict[bytes | tuple[bytes, ...], Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    (b"(\xb5/\xfd", b"P*M\x18"): _open_zstd,  # The second starts what pzstd writes.
}
PARQUET, IPC_FILE, IPC_STREAM, IN_MEMORY, TEXT = "Parquet", "Arrow file", "Arrow stream", "memory", "text"
_CONTAINERS = {b"PAR1": PARQUET, b"ARROW1\0": IPC_FILE, b"\xff\xff\xff\xff": IPC_STREAM}
_FOREIGN = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"\xd0\xcf\x11\xe0": "a spreadsheet"}
_HEAD_BYTES, _MAGIC_BYTES = 1 << 16, 8
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.1, 2.0
_REMOTE_PIECE_BYTES = 16 << 20


class CutOff(InputError):
    """A packed file, or one of Arrow's, ends too soon. It may still be being written."""


class LocatedFile(NamedTuple):
    path: str  # Of text, always a local file. Arrow can also read from a bucket, and from memory.
    container: str


def expand(patterns: Iterable[str]) -> list[str]:
    """Return the files meant, in the order given; folders and globs in order of name."""
    files: list[str] = []
    for pattern in patterns:
        if (found := matching(pattern)) is None and pattern.endswith(memory_tables.ENDING):
            raise InputError(f"The run was given {shown_name(pattern)}, and keeps no copy. Give that table again.")
        if found is None:
            raise InputError(f"{pattern} does not exist and matches no file. Check the path.")
        if not found:
            raise InputError(f"{pattern} holds no data files. Runs, and names that start with . or _, are passed over.")
        files += found
    return files


def matching(pattern: str) -> list[str] | None:
    """Return the data files that a pattern means, or None if it matches nothing at all."""
    if memory_tables.is_held(pattern):
        return [pattern]
    if is_url(pattern):
        return None if (objects := matching_objects(pattern)) is None else [each.url for each in objects]
    matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    # `**` matches folders and the files in them too.
    return [*dict.fromkeys(file for match in matches for file in _files_under(match))] if matches else None


def matching_objects(pattern: str) -> list[StoredObject] | None:
    """Return `matching` in a bucket, in the order that the same files would have on a disk."""
    parts = pattern.rstrip("/").split("/")
    fixed = next((place for place, part in enumerate(parts) if place > 2 and glob.has_magic(part)), len(parts))
    if fixed == len(parts) > 3 and (found := object_storage.find(pattern)):
        return [found]
    below = {each: each.url.split("/")[fixed:] for each in object_storage.listing("/".join(parts[:fixed]))}
    runs = tuple(
        each.url.partition("/checkpoints/step-")[0] + "/" for each in below if "/checkpoints/step-" in each.url
    )
    matches = sorted((each for each in below if _is_under(below[each], parts[fixed:])), key=below.__getitem__)
    data = [each for each in matches if not any(name.startswith((".", "_")) for name in below[each])]
    return [each for each in data if not each.url.startswith((*{*runs},))] if matches else None


def downloaded(url: str, spool: Path) -> Path:
    """Copy an object, or a folder's data files, for a reader that needs them all at hand."""
    local = spool / MIRROR_FOLDER / url.replace("://", "/", 1)
    for name in expand([url]):
        object_storage.download(name, local / name.removeprefix(url).lstrip("/"))
    return local


def _is_under(names: list[str], globs: list[str]) -> bool:
    if not (globs and names):
        return not globs
    if globs[0] == "**":
        return any(_is_under(names[skipped:], globs[1:]) for skipped in range(len(names)))
    return fnmatchcase(names[0], globs[0]) and _is_under(names[1:], globs[1:])


def shown_name(path: str) -> str:
    """The path of a table in memory means nothing to its owner, so only what it stands for is named."""
    return os.path.basename(path) if path.endswith(memory_tables.ENDING) else path


def _files_under(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    if os.path.isfile(os.path.join(path, "config.toml")) and os.path.isdir(os.path.join(path, "checkpoints")):
        return []  # A run's folder, kept beside its data.
    try:
        names = sorted(name for name in os.listdir(path) if not name.startswith((".", "_")))
    except OSError as error:
        raise InputError(f"Cannot list {describe_os_error(error)}") from None
    return [file for name in names for file in _files_under(os.path.join(path, name))]


def located(name: str, spool: Path) -> LocatedFile:
    """Return `name`, or a copy under `spool` of a pipe, a compressed file, or text that is remote or UTF-16."""
    if memory_tables.is_held(name):
        return LocatedFile(name, IN_MEMORY)
    if is_url(name):
        with RemoteFile(name) as remote:
            if (container := _container(head := remote.read(_MAGIC_BYTES))) in (PARQUET, IPC_FILE):
                return LocatedFile(name, container)
            path = written(chain([head], iter(lambda: remote.read(_REMOTE_PIECE_BYTES), b"")), spool)
    else:
        path = _seekable(name, spool)
    try:
        path = _unpacked(path, spool, name)
        container = _container(head := _head(path))
        return LocatedFile(_narrowed(name, path, head, spool) if container == TEXT else path, container)
    except (EOFError, zlib.error, lzma.LZMAError, UnicodeError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise CutOff(f"{name} is cut off or damaged ({error}). Copy or create it again.") from None


def _seekable(name: str, spool: Path) -> str:
    try:
        source = open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {describe_os_error(error)} Check the path and its permissions.") from None
    with source:
        # Another process cannot open this one's descriptors by name.
        ours_alone = name.startswith(("/dev/std", "/dev/fd/", "/proc/self/"))
        seekable = stat.S_ISREG(os.fstat(source.fileno()).st_mode) and not ours_alone
        return name if seekable else _spooled(source, spool, name)


def _container(head: bytes) -> str:
    is_text = bool(re.match(rb"[ -~\t\r\n]{8}", head))  # Such as a header that starts with PAR1.
    return next((kind for magic, kind in _CONTAINERS.items() if head.startswith(magic) and not is_text), TEXT)


def unpacked(name: str, spool: Path) -> str:
    """Return `name`, or a copy under `spool` if it is compressed."""
    if is_url(name):
        object_storage.download(name, copy := Path(written([], spool)))
        return unpacked(str(copy), spool)
    try:
        return _unpacked(name, spool)
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise InputError(f"{name} cannot be read, or is cut off or damaged ({error}). Copy it again.") from None


def stamp_of(status: os.stat_result) -> str:
    """What any write to a file changes, even one that keeps its size and restores its time."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def settled_stamp(path: str) -> str:
    """A file's clock is coarse, so one that was written just now could change and keep its stamp. It gets a blank."""
    status = os.stat(path)
    tick = _FINE_TICK_SECONDS if status.st_ctime_ns % 10**9 else _COARSE_TICK_SECONDS
    return stamp_of(status) if time.time() - status.st_ctime > tick else ""


def is_packed(head: bytes) -> bool:
    """Whether a file that starts so would be unpacked, to whatever size."""
    return any(map(head.startswith, (*_UNPACKERS, *_CONTAINERS)))


@contextmanager
def spool_file(spool: Path) -> Iterator[IO[bytes]]:
    try:
        with tempfile.NamedTemporaryFile(dir=spool, delete=False) as copy:
            yield copy
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise PacelineError(
            f"There is no room in {spool} for a plain copy of the data. Set TMPDIR to a folder that has more."
        ) from None


def written(pieces: Iterable[Any], spool: Path) -> str:
    with spool_file(spool) as copy:
        copy.writelines(pieces)
    return copy.name


def _unpacked(path: str, spool: Path, rows_of: str | None = None) -> str:
    head = _head(path)
    for magic, unpack in _UNPACKERS.items():
        if head.startswith(magic):
            with unpack(path) as source:
                return _spooled(source, spool, rows_of)
    return path


def _narrowed(name: str, path: str, head: bytes, spool: Path) -> str:
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise InputError(f"{name} is {kind}, which cannot be read. Unpack it, or save it as CSV or Parquet.")
    if wide := wide_encoding(head):
        encodings = wide, "utf-8"
    elif head.count(b"\r") > 2 * head.count(b"\n"):
        encodings = "latin-1", "latin-1"  # Keeps every byte; only the line ends change.
    else:
        return path
    with open(path, encoding=encodings[0]) as text:
        return written((piece.encode(encodings[1]) for piece in iter(lambda: text.read(1 << 20), "")), spool)


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES)


def _spooled(source: IO[bytes], spool: Path, rows_of: str | None) -> str:
    """Given the name of a file of rows, refuse a line that is too long before the rest is copied."""
    pieces = iter(lambda: source.read(1 << 20), b"")
    return written(pieces if rows_of is None else _with_short_lines(rows_of, pieces), spool)


def _with_short_lines(name: str, pieces: Iterable[bytes]) -> Iterator[bytes]:
    line, length = 1, 0
    for number, piece in enumerate(pieces):
        if number == 0 and (is_packed(piece) or piece.startswith(tuple(_FOREIGN))):
            yield from chain([piece], pieces)
            return
        end = piece.rfind(b"\n" if b"\n" in piece else b"\r")
        line, length = line + piece.count(b"\n"), length + len(piece) if end < 0 else len(piece) - end
        if length > 4 * MAX_LINE_BYTES:  # UTF-32 takes four bytes where UTF-8 takes one.
            raise too_long(f"{shown_name(name)}, line {line}")
        yield piece


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: the line is longer than {MAX_LINE_BYTES >> 20} MiB. Check that the file is text with one row a line."
    )
