"""Keeping the newest export loaded. The old model answers until the new one is whole, checked and warm."""

import gc
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from paceline.errors import InputError, PacelineError, with_urls
from paceline.jobs import job_type
from paceline.serving import exports
from paceline.serving.leases import LeaseHolder
from paceline.serving.predictor import Predictor
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.stored import StoredModel

_LOOK_SECONDS, _RETRY_SECONDS = 0.25, 30.0

log = logging.getLogger(__name__)


class ServedModel(NamedTuple):
    answerer: Predictor
    job: str
    step: int
    model: str | None  # An export's digest.

    def about(self) -> dict[str, object]:
        return {"job": self.job, "step": self.step, "model": self.model}


class Watcher:
    """`path` is an export, a link to one, or a folder of them. It may be a run too, but then nothing is swapped.

    Of a run that learns from a stream, the exports that it publishes are served. `refresh` updates a bucket's mirror.
    """

    def __init__(
        self,
        path: Path,
        checkpoint: str | None,
        bases: Sequence[Path],
        gauges: ServerMetrics,
        refresh: Callable[[], object] = lambda: None,
    ) -> None:
        if checkpoint is None and (path / "checkpoints").is_dir() and exports.folders_in(path / exports.PUBLISHED):
            path /= exports.PUBLISHED
        self._path, self._bases, self._gauges, self._refresh = path, bases, gauges, refresh
        self._is_unreachable = False
        self._retry_at, self._files = math.inf, self._listing()
        self._export = exports.newest(path)
        self._leases = LeaseHolder()
        self._retired = weakref.WeakSet[Predictor]()
        source = self._export.path if self._export else path
        self._serve(exports.read(source, checkpoint, bases, self._leases.open), self._export)

    @contextmanager
    def watching(self) -> Iterator[None]:
        def watch() -> None:
            while self._export is not None and not stopped.wait(_LOOK_SECONDS):
                self.look(time.monotonic())

        stopped = threading.Event()
        threading.Thread(target=watch, name="watch", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def look(self, now_s: float) -> None:
        """Swap if there is a new export. One that failed is tried again when a file changes, and now and then."""
        if self._retired:  # A kept traceback can hold a model in a cycle, and with it the disk space of its table.
            gc.collect()
            self._retired.clear()
        if not self._refreshed():
            return
        if (files := self._listing()) == self._files and now_s < self._retry_at:
            return
        self._files, self._retry_at = files, math.inf
        try:
            export = exports.newest(self._path)
            if export is not None and (self._export is None or export.manifest != self._export.manifest):
                old = self.served.answerer
                self._serve(self._assembled(exports.chain(export, self._bases)), export)
                self._retired.add(old)
                self._gauges.swaps.labels("done").inc()
                log.info("Now serving %s, after step %s.", with_urls(str(export.path)), f"{self.served.step:,}")
        except Exception as error:
            self._retry_at = now_s + _RETRY_SECONDS
            self._gauges.swaps.labels("failed").inc()
            is_bug = not isinstance(error, PacelineError | OSError | MemoryError)
            log.warning("The old model stays. %s", with_urls(str(error)) or "Memory ran out.", exc_info=is_bug)

    def _refreshed(self) -> bool:
        try:
            self._refresh()
        except (PacelineError, OSError) as error:
            if not self._is_unreachable:
                log.warning("The old model stays. %s", error)
            self._is_unreachable = True
        else:
            self._is_unreachable = False
        return not self._is_unreachable

    def _assembled(self, chain: list[exports.Export]) -> StoredModel:
        """Apply only the deltas that follow the model being served, if it is among them."""
        for place, export in enumerate(chain[:-1]):
            if self._export is not None and export.model == self._export.model:
                with suppress(InputError):  # Its files have been overwritten, so they are read again.
                    return exports.assembled(chain[place:], self._leases.open, self._stored)
        return exports.assembled(chain, self._leases.open)

    def _serve(self, stored: StoredModel, export: exports.Export | None) -> None:
        if stored.failure:
            log.warning("Warning: this model has failed. %s", stored.failure)
        self.served = ServedModel(
            job_type(stored.settings.job).predictor(stored),
            stored.settings.job,
            stored.step,
            export.model if export else None,
        )
        self._export, self._stored = export, stored
        self._gauges.loaded_at.set_to_current_time()

    def _listing(self) -> set[tuple[Path, int, int, int]]:
        files = set()
        for folder in (self._path, *exports.folders_in(self._path)):
            with suppress(OSError):  # It is being replaced, and will differ at the next look.
                for file in folder.iterdir():
                    found = file.stat()
                    files.add((file, found.st_ino, found.st_size, found.st_ctime_ns))
        return files
