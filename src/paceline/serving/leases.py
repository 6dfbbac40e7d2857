"""Keeping a server's mapped files safe from being overwritten in place, as `cp` does.

While a process holds a read lease on a file, Linux holds back whoever opens it for writing, by default for up to
45 seconds. That is time enough to move the mapping to a private copy. So a file is copied only if it has to be.
"""

import logging
import threading
import weakref
from pathlib import Path

from paceline.errors import PacelineError
from paceline.serving import scratch
from paceline.serving.mapped import MappedFile

_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


class LeaseHolder:
    """Its thread ends when it is dropped, and a lease when its file is."""

    def __init__(self) -> None:
        self._leased = _LeasedFiles()
        threading.Thread(target=self._leased.watch, name="leases", daemon=True).start()
        weakref.finalize(self, self._leased.stopped.set)

    def open(self, path: Path, checksum: str) -> MappedFile:
        """An `Opener`."""
        file = MappedFile(path, checksum, _protect)
        if file.is_leased:
            self._leased.add(file)
        return file


class _LeasedFiles:
    def __init__(self) -> None:
        self._files, self._lock, self.stopped = weakref.WeakSet[MappedFile](), threading.Lock(), threading.Event()

    def add(self, file: MappedFile) -> None:
        with self._lock:
            self._files.add(file)

    def watch(self) -> None:
        while not self.stopped.wait(_POLL_SECONDS):
            self._yield_to_writers()

    def _yield_to_writers(self) -> None:
        with self._lock:
            wanted = [each for each in self._files if each.has_waiting_writer()]
            self._files -= wanted
        for file in wanted:
            _copy(file)


def _protect(file: MappedFile) -> None:
    if file.lease():
        return
    if scratch.is_in_memory(scratch.folder()):
        _warn(file, "It cannot be leased, and a copy would take memory. Set TMPDIR to a folder on a disk.")
    else:
        _copy(file)


def _copy(file: MappedFile) -> None:
    try:
        file.move_to_scratch()
    except PacelineError as error:
        _warn(file, str(error))


def _warn(file: MappedFile, reason: str) -> None:
    log.warning("Requests will fail if %s is overwritten in place. %s", file.path, reason)
