"""From DATA arguments to plain files that can be read at any offset."""

import bz2
import glob
import gzip
import lzma
import os
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from paceline.data.lines import MAX_LINE_BYTES
from paceline.decoding import wide_encoding
from paceline.errors import NO_ROOM, InputError, PacelineError, describe_os_error


def _open_zstd(path: str) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(path, "zstd")


_UNPACKERS: dict[bytes | tuple[bytes, ...], Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    (b"(\xb5/\xfd", b"P*M\x18"): _open_zstd,  # The second starts what pzstd writes.
}
_PARQUET = b"PAR1"
_FOREIGN = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"\xd0\xcf\x11\xe0": "a spreadsheet"}
_FOREIGN |= {b"ARROW1": "an Arrow file"}
_HEAD_BYTES = 1 << 16
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.1, 2.0
_IN_MEMORY = " in memory>"


def expand(patterns: Iterable[str]) -> list[str]:
    """Return the files meant, in the order given; folders and globs in order of name."""
    files: list[str] = []
    for pattern in patterns:
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not matches and pattern.endswith(_IN_MEMORY):
            raise InputError(f"The run was given {shown_name(pattern)}, and keeps no copy. Give that table again.")
        if not matches:
            raise InputError(f"{pattern} does not exist and matches no file. Check the path.")
        # `**` matches folders and the files in them too.
        found = dict.fromkeys(file for match in matches for file in _files_under(match))
        if not found:
            raise InputError(f"{pattern} holds no data files. Runs, and names that start with . or _, are passed over.")
        files += found
    return files


def as_files(data: Any, spool: Path, name: str) -> Any:
    """Return paths as they are, and save each pandas, Polars or Arrow table among them under `spool`."""
    if isinstance(data, list | tuple):
        return [as_files(each, spool, f"{name} {number}") for number, each in enumerate(data, 1)]
    if hasattr(type(data), "collect"):
        raise InputError(f"A {type(data).__name__} holds no rows yet. Give what its collect() returns.")
    if not (hasattr(data, "__arrow_c_stream__") or hasattr(data, "columns")):
        return data
    from paceline.data.frames import save_table

    return save_table(data, spool / f"<{name}{_IN_MEMORY}")


def shown_name(path: str) -> str:
    """The file that holds a table from memory means nothing to its owner, so only what it stands for is named."""
    return os.path.basename(path) if path.endswith(_IN_MEMORY) else path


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


def plain_file(name: str, spool: Path) -> str:
    """Return `name`, or a copy under `spool` if it is a pipe, compressed, UTF-16, or ends lines with CR."""
    try:
        source = open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {describe_os_error(error)} Check the path and its permissions.") from None
    with source:
        # Another process cannot open this one's descriptors by name.
        ours_alone = name.startswith(("/dev/std", "/dev/fd/", "/proc/self/"))
        seekable = stat.S_ISREG(os.fstat(source.fileno()).st_mode) and not ours_alone
        path = name if seekable else _spooled(source, spool, name)
    try:
        return _narrowed(name, _unpacked(path, spool, name), spool)
    except (EOFError, zlib.error, lzma.LZMAError, UnicodeError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{name} is cut off or damaged ({error}). Copy or create it again.") from None


def unpacked(name: str, spool: Path) -> str:
    """Return `name`, or a copy under `spool` if it is compressed."""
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
    return any(map(head.startswith, (*_UNPACKERS, _PARQUET)))


def is_parquet(path: str) -> bool:
    head = _head(path)
    return head.startswith(_PARQUET) and b"\0" in head


def written(pieces: Iterable[Any], spool: Path) -> str:
    try:
        with tempfile.NamedTemporaryFile(dir=spool, delete=False) as copy:
            copy.writelines(pieces)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise PacelineError(
            f"There is no room in {spool} for a plain copy of the data. Set TMPDIR to a folder that has more."
        ) from None
    return copy.name


def _unpacked(path: str, spool: Path, rows_of: str | None = None) -> str:
    head = _head(path)
    for magic, unpack in _UNPACKERS.items():
        if head.startswith(magic):
            with unpack(path) as source:
                return _spooled(source, spool, rows_of)
    return path


def _narrowed(name: str, path: str, spool: Path) -> str:
    head = _head(path)
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise InputError(f"{name} is {kind}, which cannot be read. Unpack it, or save it as CSV or Parquet.")
    if head.startswith(_PARQUET):
        return path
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
