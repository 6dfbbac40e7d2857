"""Writing files so that a reader, or a crash, never sees half of one."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from paceline.errors import NO_ROOM, InputError
from paceline.temporary import draft_file

Location = Path | str  # A string is a URL in a bucket.


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` only if the block ends well."""
    with writing_to(path), draft_file(path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, path)


@contextmanager
def writing_to(place: Path | str) -> Iterator[None]:
    """Give a full disk's error a place. The system names none for a failed write."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM and error.filename is None:
            error.filename = str(place)
        raise


def as_url(path: object) -> str | None:
    """Return a place in a bucket as a URL, even if `Path` has dropped one of its slashes."""
    found = re.fullmatch(r"(s3|gs):/+(.*)", str(path), re.I) if isinstance(path, str | Path) else None
    if found and not re.match(r"[\w][\w.-]*(/|$)", found[2]):
        raise InputError(f"{path} names no bucket. Write it as {found[1].lower()}://BUCKET/FOLDER.")
    return f"{found[1].lower()}://{found[2]}".rstrip("/") if found else None


def location(path: str | os.PathLike[str]) -> Location:
    return as_url(path) or local_path(path)


def local_path(path: str | os.PathLike[str]) -> Path:
    """Refuse a URL, which would otherwise become a folder named after its scheme. `Path` drops one of its slashes."""
    pattern = r"([A-Za-z][A-Za-z0-9+.-]+):/" + ("" if isinstance(path, Path) else "/")
    if found := re.match(pattern, os.fspath(path)):
        raise InputError(
            f"{os.fspath(path)} is a URL, and paceline cannot use {found[1]}:// storage{' here' * bool(as_url(path))}. "
            "Give a path on a local or mounted file system, and copy to or from there."
        )
    return Path(path)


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
