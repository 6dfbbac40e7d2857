"""Keeping the newest whole export loaded. The old model answers until the new one is whole, checked and warm."""

import gc
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from paceline.errors import InputError, PacelineError, with_urls
from paceline.serving import exports
from paceline.serving.leases import LeaseHolder
from paceline.serving.mapped import Opener
from paceline.serving.predictor import Predictor
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.served import ServedModel
from paceline.serving.stored import StoredModel

_LOOK_SECONDS, _RETRY_SECONDS = 0.25, 30.0

log = logging.getLogger(__name__)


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
        load: Callable[[StoredModel, str | None], ServedModel] = ServedModel.of,
    ) -> None:
        if checkpoint is None and (path / "checkpoints").is_dir() and exports.folders_in(path / exports.PUBLISHED):
            path /= exports.PUBLISHED
        self._path, self._bases, self._gauges, self._refresh = path, bases, gauges, refresh
        self._load, self._is_unreachable = load, False
        self._retry_at, self._files = math.inf, self._listing()
        self._export: exports.Export | None = None
        self._leases = LeaseHolder()
        self._retired = weakref.WeakSet[Predictor]()
        try:
            export = exports.newest(path)
            source = export.path if export else path
            self._serve(exports.read(source, checkpoint, bases, self._leases.open), export)
        except InputError as error:
            if checkpoint is not None or not self._serve_earlier():
                raise
            self._note_failure(time.monotonic(), f"Warning: serving {self._name()}, and not the newest export.", error)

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
        old, old_job = self.served.answerer, self.served.job
        try:
            self._swap(now_s)
        except Exception as error:
            self._note_failure(now_s, "The old model stays.", error)
        if self.served.answerer is not old:
            self._retired.add(old)
            self._gauges.swaps.labels("done").inc()
            log.info("Now serving %s, after step %s.", self._name(), f"{self.served.step:,}")
            if self.served.job != old_job:
                log.warning(
                    "Warning: it is a %s model, and the one before was a %s model. If that is not meant, keep each "
                    "model's exports in a folder of its own.", self.served.job, old_job,
                )  # fmt: skip

    def _swap(self, now_s: float) -> None:
        try:
            export = exports.newest(self._path)
            if export is not None and (self._export is None or export.manifest != self._export.manifest):
                self._serve(self._assembled(export, self._leases.open), export)
        except InputError as error:
            if not self._serve_earlier():
                raise
            self._note_failure(now_s, "Warning: the newest export is passed over.", error)

    def _serve_earlier(self) -> bool:
        """Serve the newest export in the folder that is whole, if it is newer than the one being served."""
        served = _created(self._export) if self._export else ""
        found = [each for each in exports.exports_in(self._path) if _created(each) > served]
        with suppress(InputError):
            if (failed := exports.newest(self._path)) is None:  # It is a run, whatever lies in it.
                return False
            found = [each for each in found if each != failed]
        open_file = cache(self._leases.open)  # Deltas share their bases, which need checking only once.
        for export in sorted(found, key=_created, reverse=True):
            try:
                self._serve(self._assembled(export, open_file), export)
            except InputError as error:
                log.warning("Warning: %s is passed over. %s", with_urls(str(export.path)), with_urls(str(error)))
            else:
                return True
        return False

    def _note_failure(self, now_s: float, outcome: str, error: Exception) -> None:
        self._retry_at = now_s + _RETRY_SECONDS
        self._gauges.swaps.labels("failed").inc()
        is_bug = not isinstance(error, PacelineError | OSError | MemoryError)
        log.warning("%s %s", outcome, with_urls(str(error)) or "Memory ran out.", exc_info=is_bug)

    def _name(self) -> str:
        return with_urls(str(self._export.path if self._export else self._path))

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

    def _assembled(self, last: exports.Export, open_file: Opener) -> StoredModel:
        """Apply only the deltas that follow the model being served, if it is among them."""
        chain = exports.chain(last, self._bases)
        for place, export in enumerate(chain[:-1]):
            if self._export is not None and export.model == self._export.model:
                with suppress(InputError):  # Its files have been overwritten, so they are read again.
                    return exports.assembled(chain[place:], open_file, self.served.stored)
        return exports.assembled(chain, open_file)

    def _serve(self, stored: StoredModel, export: exports.Export | None) -> None:
        if stored.failure:
            log.warning("Warning: this model has failed. %s", stored.failure)
        self.served, self._export = self._load(stored, export.model if export else None), export
        self._gauges.loaded_at.set_to_current_time()

    def _listing(self) -> set[tuple[Path, int, int, int]]:
        files = set()
        for folder in (self._path, *exports.folders_in(self._path)):
            with suppress(OSError):  # It is being replaced, and will differ at the next look.
                for file in folder.iterdir():
                    found = file.stat()
                    files.add((file, found.st_ino, found.st_size, found.st_ctime_ns))
        return files


def _created(export: exports.Export) -> str:
    return str(export.manifest["created"])
