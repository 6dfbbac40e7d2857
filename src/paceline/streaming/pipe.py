"""Standard input as a folder that keeps growing. A thread writes what arrives into small files, each with the header.

The command holds the pipe, while the trainer may run in another process, and be replaced. Rows stay in the folder until
a checkpoint has learned them, so neither a recovery nor --resume loses any that were read.
"""

import os
import select
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.data import files
from paceline.data.formats import FormatSniffer
from paceline.data.lines import MAX_LINE_BYTES
from paceline.data.options import ReadOptions
from paceline.decoding import cleaned
from paceline.errors import InputError, describe_os_error
from paceline.trainer.folder import INCOMING

NAME = "standard input"
MOST_BYTES = 256 << 20  # Then the pipe's writer waits.

_ENDED = ".ended"  # It holds the reason, if the input has failed.
_PIECE_BYTES, _READ_BYTES, _HEAD_LINES = 4 << 20, 1 << 20, 1000
_GATHER_SECONDS, _QUOTE_SECONDS, _STOP_SECONDS = 0.1, 1.0, 5.0


def has_ended(folder: Path) -> bool:
    """Whether all of the input is in the folder. Raise if it could not be read."""
    with suppress(FileNotFoundError):
        if failure := (folder / _ENDED).read_text():
            raise InputError(failure)
        return True
    return False


class Pipe:
    def __init__(self, path: str, settings: ReadOptions, folder: Path) -> None:
        self._descriptor = os.dup(0) if path == "/dev/stdin" else os.open(path, os.O_RDONLY)
        self._settings, self.folder = settings, folder
        folder.mkdir(exist_ok=True)
        (folder / _ENDED).unlink(missing_ok=True)
        self._header: bytes | None = None
        self._lock, self._stopping, self._number = threading.Lock(), threading.Event(), time.time_ns()
        self._thread = threading.Thread(target=self._run, name="pipe", daemon=True)
        self._thread.start()

    @contextmanager
    def writing_to(self, run: Path) -> Iterator[None]:
        """Move on to the run's folder, which a new run has only once its first rows have passed."""
        with self._lock:
            (folder := run / INCOMING).mkdir(exist_ok=True)
            for name in sorted(os.listdir(self.folder), key=lambda name: (name == _ENDED, name)):
                if not (folder / name).exists():
                    shutil.move(self.folder / name, folder / name)
            self.folder = folder
        try:
            yield
        finally:
            self._stopping.set()
            self._thread.join(_STOP_SECONDS)
            if not any(name[0] != "." for name in os.listdir(folder)):
                shutil.rmtree(folder, ignore_errors=True)

    def _run(self) -> None:
        failure = ""
        try:
            self._copy()
        except InputError as error:
            failure = str(error)
        except OSError as error:
            failure = f"Cannot keep {NAME} in {self.folder}: {describe_os_error(error)}"
        finally:
            os.close(self._descriptor)
        with suppress(OSError):
            self._write(_ENDED, failure.encode())

    def _copy(self) -> None:
        pending, since = bytearray(), 0.0
        while not self._stopping.is_set():
            if select.select([self._descriptor], [], [], _GATHER_SECONDS / 2)[0]:
                if not (more := os.read(self._descriptor, _READ_BYTES)):
                    self._keep(bytes(pending))
                    return
                since = since if pending else time.monotonic()
                pending += more
            if len(pending) < _PIECE_BYTES and (not pending or time.monotonic() - since < _GATHER_SECONDS):
                continue
            end = self._end_of_rows(pending, is_late=time.monotonic() - since >= _QUOTE_SECONDS)
            if end:
                self._keep(bytes(pending[:end]))
                pending, since = pending[end:], time.monotonic()
                self._wait_for_room()
        self._keep(bytes(pending[: pending.rfind(b"\n") + 1]))

    def _end_of_rows(self, pending: bytearray, is_late: bool) -> int:
        """Return how much can be written, which is 0 while a header is alone or a quote may still be closed."""
        end = pending.rfind(b"\n") + 1
        if len(pending) - end > MAX_LINE_BYTES:
            raise files.too_long(NAME)
        if self._header is None and pending.count(b"\n", 0, _READ_BYTES) < 2 and not is_late:
            return 0
        if pending.count(b'"', 0, end) % 2 and not is_late and len(pending) < 2 * _PIECE_BYTES:
            return pending.rfind(b"\n", 0, pending.rfind(b'"', 0, end)) + 1
        return end

    def _keep(self, rows: bytes) -> None:
        if not rows.strip():
            return
        if self._header is None:
            self._header, rows = self._split_header(rows)
        self._number += 1
        self._write(f"{self._number:020d}", self._header + rows)

    def _split_header(self, text: bytes) -> tuple[bytes, bytes]:
        if files.is_packed(text) or b"\0" in text[:100]:
            raise InputError(
                f"--stream reads plain text from {NAME}, and this is compressed, binary or UTF-16. Convert it on its "
                "way, as with zcat, or stream a folder of such files."
            )
        lines = text.split(b"\n", _HEAD_LINES)[:_HEAD_LINES]
        head = [cleaned(line.rstrip(b"\r"), self._settings.encoding) for line in lines]
        dialect = FormatSniffer(self._settings)(NAME, head).dialect
        size = sum(len(line) + 1 for line in lines[: dialect.skipped if dialect else 0])
        return text[:size], text[size:]

    def _write(self, name: str, content: bytes) -> None:
        with self._lock:
            (draft := self.folder / ".draft").write_bytes(content)
            draft.rename(self.folder / name)

    def _wait_for_room(self) -> None:
        while size_of(self.folder) >= MOST_BYTES and not self._stopping.wait(_GATHER_SECONDS):
            pass


def size_of(folder: Path, names: list[str] | None = None) -> int:
    size = 0
    for name in os.listdir(folder) if names is None else names:
        with suppress(FileNotFoundError):
            size += (folder / name).stat().st_size
    return size
