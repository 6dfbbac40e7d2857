"""A part of an export or a checkpoint: verified, then mapped read-only. Renaming or deleting it changes nothing."""

import ctypes
import fcntl
import hashlib
import mmap
import os
import resource
import signal
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.ps.saved import CheckpointDamaged
from paceline.serving import scratch, tensor_files

_READ_BYTES = 256 << 10
_MAP_FIXED = 0x10


class Overwritten(InputError):
    def __init__(self, file: Path) -> None:
        super().__init__(
            f"{file} was overwritten while its model was in use. Restore it, or load the model again. "
            "To replace a model safely, copy it under a new name and then rename it."
        )


class MappedFile:
    """`prepare` is called on the open file before anything of it is read."""

    def __init__(self, path: Path, checksum: str, prepare: Callable[["MappedFile"], None] = lambda _: None) -> None:
        self.path, self._checksum = path, checksum
        self.is_leased = self._is_copy = False
        self._content: Array | None = None
        self._verdict = (0, 0, 0), False  # Its size and times when it was last hashed, and whether it matched.
        try:
            with ExitStack() as on_failure:
                self._descriptor = os.open(path, os.O_RDONLY)
                close = weakref.finalize(self, _close, self._descriptor)
                close.atexit = False  # Other threads may still be using it.
                # At once, since a traceback would keep the lease on a file that is about to be mended.
                on_failure.callback(close)
                _allow_more_files(self._descriptor)
                prepare(self)
                self.arrays = self._mapped()
                on_failure.pop_all()
        except OSError as error:
            raise CheckpointDamaged(path, f"cannot be read ({error.strerror})") from None

    def check(self) -> None:
        """Raise if the content has changed. Call it before a read, to avoid a SIGBUS, and after, to trust the read."""
        if self.is_leased or self._is_copy:
            return
        if (stamp := self._stamp()) != self._verdict[0]:  # A rename, or a copy of the same bytes, also changes it.
            self._verdict = stamp, self._matches(self._descriptor)
        if not self._verdict[1]:
            raise Overwritten(self.path)

    def lease(self) -> bool:
        """Try to hold writers back. Only a file's owner can, while nobody writes it, and not on every file system."""
        with suppress(OSError):
            # A writer is announced by a signal. The default, SIGIO, would end the process, but this one is ignored.
            fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self.is_leased = True
        return self.is_leased

    def has_waiting_writer(self) -> bool:
        return fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK

    def move_to_scratch(self) -> None:
        """Put a private copy in the file's place. Its arrays keep their addresses, so other threads may read on.

        Its lease ends, even if this fails.
        """
        try:
            with scratch.explaining_failure(), scratch.new_file() as copy:
                copy.writelines(_blocks(self._descriptor))
                copy.flush()
                if self._content is not None:
                    if not self._matches(copy.fileno()):
                        raise Overwritten(self.path)
                    _map_over(self._content, copy.fileno())
                self._is_copy = True
                _end_lease(self._descriptor)
                os.dup2(copy.fileno(), self._descriptor, inheritable=False)
        finally:
            self.is_leased = False
            _end_lease(self._descriptor)

    def _mapped(self) -> dict[str, Array]:
        self._verdict = self._stamp(), self._matches(self._descriptor)
        if not self._verdict[1]:
            raise CheckpointDamaged(self.path, "does not match its checksum")
        try:
            self._content = np.frombuffer(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
            return tensor_files.views(self._content)
        except ValueError:
            raise CheckpointDamaged(self.path, "is not a safetensors file") from None

    def _stamp(self) -> tuple[int, int, int]:
        found = os.fstat(self._descriptor)
        return found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def _matches(self, descriptor: int) -> bool:
        hashed = hashlib.sha256()
        for block in _blocks(descriptor):
            hashed.update(block)
        return hashed.hexdigest() == self._checksum


Opener = Callable[[Path, str], MappedFile]


def _blocks(descriptor: int) -> Iterator[bytes]:
    """Read, not mapped, since the file may be shrinking."""
    offset = 0
    while block := os.pread(descriptor, _READ_BYTES, offset):
        offset += len(block)
        yield block


def _end_lease(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _close(descriptor: int) -> None:
    _end_lease(descriptor)  # The mapping has a duplicate of the descriptor, which would keep it.
    os.close(descriptor)


def _allow_more_files(descriptor: int) -> None:
    """A large table has more parts than the usual soft limit of 1,024 open files allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard and descriptor > soft // 2:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * soft), hard))


def _map_over(content: Array, descriptor: int) -> None:
    """Python's mmap cannot choose its address."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    address = content.ctypes.data
    if call(address, len(content), mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
