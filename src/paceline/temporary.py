"""Drafts and scratch folders. Each is locked while in use, so a later command can remove what a killed one left."""

import fcntl
import glob
import os
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

from paceline.errors import PacelineError

DRAFT_SUFFIX = ".partial"

_RANDOM = "[0-9a-f]" * 8
_LOCK_SECONDS = 60.0


def scratch_folder(parent: str | None = None) -> AbstractContextManager[Path]:
    """A folder in TMPDIR, or in `parent`, that only this user can enter."""
    return _folder(Path(parent or tempfile.gettempdir()), "paceline-", "")


def draft_folder(parent: Path, name: str) -> AbstractContextManager[Path]:
    """A hidden folder in which to build `name`."""
    return _folder(parent, f".{name}.", DRAFT_SUFFIX)


@contextmanager
def draft_file(path: Path) -> Iterator[IO[bytes]]:
    """A hidden file beside `path`, for the caller to rename."""
    prefix = f".{path.name}."
    _remove_abandoned(path.parent, prefix, DRAFT_SUFFIX)
    with _held(path.with_name(prefix + secrets.token_hex(4) + DRAFT_SUFFIX)) as file:
        yield file


def locked(folder: Path) -> AbstractContextManager[IO[bytes]]:
    """Keep others who ask for this lock waiting. It is a file, since NFS cannot lock a folder."""
    return _held(folder / f".lock{DRAFT_SUFFIX}")


@contextmanager
def _folder(parent: Path, prefix: str, suffix: str) -> Iterator[Path]:
    # Named for the host, since some shared file systems do not show one host the locks of another.
    mark = f".in-use-on-{socket.gethostname()}"
    _remove_abandoned(parent, prefix, suffix, mark)
    (folder := parent / (prefix + secrets.token_hex(4) + suffix)).mkdir(0o700)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try_lock(descriptor)  # systemd's cleaner of /tmp passes over a folder that is locked.
        with (folder / ".unmarked").open("wb") as file:
            try_lock(file)
            os.rename(file.name, folder / mark)  # Only now, so that nobody finds the mark unlocked.
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


@contextmanager
def _held(path: Path) -> Iterator[IO[bytes]]:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with path.open("wb") as file:
            # Whoever held it before may have removed it since it was opened.
            if try_lock(file) and os.fstat(file.fileno()).st_nlink:
                try:
                    yield file
                finally:
                    path.unlink(missing_ok=True)
                return
        time.sleep(0.01)
    raise PacelineError(f"Another command has held {path} for {_LOCK_SECONDS:.0f} s. Let it end, and try again.")


def try_lock(file: IO[bytes] | int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # Some file systems have no locks, and work must go on there.
    return True


def _remove_abandoned(parent: Path, prefix: str, suffix: str, mark: str = "") -> None:
    """Remove this user's drafts that nobody has locked or, with a `mark`, the folders whose mark nobody has."""
    for left in parent.glob(glob.escape(prefix) + _RANDOM + suffix):
        with suppress(OSError):
            if left.is_symlink() or left.stat().st_uid != os.getuid():
                continue
            with (left / mark).open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(left) if mark else left.unlink()
