"""From DATA arguments to plain UTF-8 files that can be read at any offset."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from paceline.errors import InputError, describe_os_error

_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_FOREIGN = {b"PAR1": "a Parquet file", b"PK\x03\x04": "a zip archive or a spreadsheet", b"(\xb5/\xfd": "zstd"}
_HEAD_BYTES = 1 << 16


def expand(patterns: Iterable[str]) -> list[str]:
    """Return the files meant, in the order given; folders and globs in order of name."""
    files: list[str] = []
    for pattern in patterns:
        matches = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not matches:
            raise InputError(f"{pattern} does not exist and matches no file. Check the path.")
        # `**` matches folders and the files in them too.
        found = dict.fromkeys(file for match in matches for file in _files_under(match))
        if not found:
            raise InputError(f"{pattern} holds no data files. Runs, and names that start with . or _, are passed over.")
        files += found
    return files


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


def plain_text(name: str, spool: Path) -> str:
    """Return `name`, or a copy under `spool` if it is a pipe, compressed, UTF-16, or ends lines with CR."""
    try:
        source = open(name, "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {describe_os_error(error)} Check the path and its permissions.") from None
    with source:
        # Another process cannot open this one's descriptors by name.
        ours_alone = name.startswith(("/dev/std", "/dev/fd/", "/proc/self/"))
        seekable = stat.S_ISREG(os.fstat(source.fileno()).st_mode) and not ours_alone
        path = name if seekable else _spooled(source, spool)
    try:
        return _decoded(name, _unpacked(path, spool), spool)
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


def _unpacked(path: str, spool: Path) -> str:
    head = _head(path)
    for magic, unpack in _UNPACKERS.items():
        if head.startswith(magic):
            with unpack(path) as source:
                return _spooled(source, spool)
    return path


def _decoded(name: str, path: str, spool: Path) -> str:
    head = _head(path)
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise InputError(f"{name} is {kind}, which cannot be read. Convert it to text.")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = "utf-16", "utf-8"
    elif b"\r" in head and b"\n" not in head:
        encodings = "latin-1", "latin-1"  # Keeps every byte; only the line ends change.
    else:
        return path
    with (
        open(path, encoding=encodings[0]) as text,
        tempfile.NamedTemporaryFile(dir=spool, delete=False) as copy,
    ):
        writer = io.TextIOWrapper(copy, encodings[1])
        shutil.copyfileobj(text, writer)
        writer.detach()
    return copy.name


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES)


def _spooled(source: IO[bytes], spool: Path) -> str:
    with tempfile.NamedTemporaryFile(dir=spool, delete=False) as copy:
        shutil.copyfileobj(source, copy, 1 << 20)
    return copy.name
