"""Scratch space on disk. Its files have no names, so none outlives its process, however that ends."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from paceline.arrays import Array, Bytes
from paceline.errors import PacelineError

_SPILL_BYTES = 256 << 10
_ON_DISK = "/var/tmp"


def folder() -> str:
    """Return the temporary folder, unless its files would take memory and those of /var/tmp would not."""
    try:
        usual = tempfile.gettempdir()
    except OSError:
        return _ON_DISK
    return _ON_DISK if is_in_memory(usual) and os.access(_ON_DISK, os.W_OK) and not is_in_memory(_ON_DISK) else usual


def is_in_memory(path: str) -> bool:
    with suppress(OSError):
        device = os.stat(path).st_dev
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return mount.partition(" - ")[2].startswith(("tmpfs ", "ramfs "))
    return False


def new_file() -> IO[bytes]:
    return tempfile.TemporaryFile(prefix="paceline-", dir=folder())


@contextmanager
def explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PacelineError(
            f"Cannot write a scratch copy of the model's table in {folder()}: {error.strerror}. "
            "Make room there, or set TMPDIR to a folder on a disk that has room for twice the table."
        ) from None


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing flushes, which fails again on a full disk.
        file.close()


class Buffer:
    """Bytes that are appended, and then read as one array. They stay in memory only while they are few."""

    def __init__(self) -> None:
        self._held = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, array: Array) -> None:
        self._held += np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        if len(self._held) >= _SPILL_BYTES:
            self._spill()

    def finish(self) -> Bytes:
        if self._file is None:
            return np.frombuffer(self._held, np.uint8)
        self._spill()
        with explaining_failure(), self._file as file:
            file.flush()
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def _spill(self) -> None:
        # Written, not stored through a mapping: there a full disk would be a SIGBUS, and not an error.
        with explaining_failure():
            if self._file is None:
                self._file = new_file()
                weakref.finalize(self, _discard, self._file)
            self._file.write(self._held)
        self._held.clear()
