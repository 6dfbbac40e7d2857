"""Writing files so that a reader, or a crash, never sees half of one."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from paceline.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` only if the block ends well."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def json_checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_format(path: Path, found: object, known: int) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{path} has no valid format version. Restore it from a copy.")
    if found > known:
        raise InputError(f"{path} has format {found}, but this paceline reads up to {known}. Upgrade paceline.")


def refuse_newer(path: Path, known: int) -> None:
    """Before a JSON file is replaced or put to use. One that is missing or damaged is left to the caller."""
    try:
        found = json.loads(path.read_bytes())["format"]
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return
    if type(found) is int and found > known:
        check_format(path, found, known)
