"""A server's own access to checkpoints, where it shares storage with the coordinator.

Messages name a checkpoint, a draft or a part, and never give a path. So a server touches nothing outside the run's
folder and the checkpoint from which the run started.
"""

import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from paceline.errors import PacelineError
from paceline.ps.layout import Part
from paceline.ps.saved import DRAFT_PREFIX, CheckpointDamaged, WrittenPart, read_part, write_part
from paceline.ps.shard import Snapshot
from paceline.storage import sync_folder
from paceline.transport.message import BadMessage

ORIGIN = "origin"  # In place of a name: the checkpoint of --from.

log = logging.getLogger(__name__)


class PartWriter:
    """Writes a snapshot's parts into a draft, numbered from `first`. Another thread may watch it, and cancel it."""

    def __init__(self, snapshot: Snapshot, draft: Path, first: int, shard: str) -> None:
        self._snapshot: Snapshot | None = snapshot
        self._count, self._draft, self._first, self._shard = len(snapshot), draft, first, shard
        self._reading = threading.Lock()
        self.written: list[WrittenPart] = []
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            for number in range(self._count):
                written = write_part(self._draft, self._first + number, self._read(number), self._shard)
                if number == self._count - 1:  # The coordinator's own sync may not cover this machine's entries.
                    sync_folder(self._draft)
                self.written.append(written)
        except Exception as error:
            log.info("Stopped writing shard %s to %s: %r", self._shard, self._draft, error)
            self.error = error.with_traceback(None)  # Its frames would keep a part in memory.

    def cancel(self) -> None:
        """Return once the snapshot is no longer read, without waiting for the disk."""
        with self._reading:
            self._snapshot = None

    def _read(self, number: int) -> Part:
        with self._reading:
            if self._snapshot is None:
                raise PacelineError("Its snapshot was dropped.")
            return self._snapshot[number]


def _on_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="checkpoint", daemon=True).start()


class CheckpointFiles:
    """`folders` are the places where this machine may have the run's folder. `start` runs work in the background."""

    def __init__(
        self,
        folders: Sequence[str],
        origin: str | None = None,
        start: Callable[[Callable[[], None]], None] = _on_a_thread,
    ) -> None:
        self._folders, self._origin, self._start = [*map(Path, dict.fromkeys(folders))], origin, start

    def write(self, snapshot: Snapshot, draft: str, first: int, shard: str) -> PartWriter | None:
        """Start writing, or return None if this machine cannot write to the draft folder.

        The coordinator has just created the folder under a random name, so a server sees it only on shared storage.
        Servers never create it, so a server that has been replaced cannot write into a later checkpoint.
        """
        _check_name(draft, rf"{re.escape(DRAFT_PREFIX)}[0-9a-f]+", "a draft")
        for path in (folder / draft for folder in self._folders):
            if os.access(path, os.W_OK | os.X_OK):
                self._start((writer := PartWriter(snapshot, path, first, shard)).run)
                return writer
        return None

    def read(self, checkpoint: str, name: str, checksum: str) -> Part | None:
        """Return a part, or None if this machine has no file of that name with that checksum."""
        _check_name(checkpoint, rf"step-[0-9]+|{ORIGIN}", "a checkpoint")
        _check_name(name, r"part-[0-9]+\.safetensors", "a part")
        if checkpoint == ORIGIN:
            places = [Path(self._origin)] if self._origin else []
        else:
            places = [folder / "checkpoints" / checkpoint for folder in self._folders]
        for place in places:
            with suppress(CheckpointDamaged):
                return read_part(place, name, checksum)
        return None


def _check_name(name: str, pattern: str, what: str) -> None:
    if not re.fullmatch(pattern, name):
        raise BadMessage(f"{name!r:.80} is not the name of {what}.")
