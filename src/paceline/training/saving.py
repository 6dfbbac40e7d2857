"""Writing checkpoints on a thread of their own, one at a time, while training goes on."""

import copy
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path

import numpy as np

from paceline.ps.layout import Part
from paceline.training import checkpoints
from paceline.training.folder import RunFolder
from paceline.training.progress import Progress
from paceline.training.setup import Setup
from paceline.training.team import Disturbed, StateLost

_LOOK_SECONDS = 0.05

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, setup: Setup, counts_nonzero: bool) -> None:
        self._setup, self._counts_nonzero = setup, counts_nonzero
        self._saving: Future[None] | None = None
        self._abandoned = False

    def start(self, progress: Progress, read: Callable[[], Iterable[Part]]) -> None:
        assert self._saving is None
        self._saving = Future()
        threading.Thread(target=self._save, args=(self._saving, copy.deepcopy(progress), read), daemon=True).start()

    def check(self) -> None:
        """Raise whatever has made a save fail."""
        if self._saving is not None and self._saving.done():
            saving, self._saving = self._saving, None
            saving.result()

    def finish(self, look: Callable[[], None]) -> None:
        """Wait for any save, calling `look` meanwhile. Each read of a part has its own deadline."""
        while self._saving is not None and not wait([self._saving], _LOOK_SECONDS).done:
            look()
        self.check()

    def abandon(self, patience_s: float) -> None:
        """End any save after its next part, so that nothing writes to the folder once the job has let go of it."""
        self._abandoned = True
        self.wait(patience_s)

    def wait(self, patience_s: float) -> None:
        wait([self._saving] if self._saving else [], patience_s)

    def _save(self, saving: "Future[None]", progress: Progress, read: Callable[[], Iterable[Part]]) -> None:
        try:
            path = self._written(progress, read)
            pruned = checkpoints.prune(self._setup, progress, self._setup.plan().steps_per_epoch)
            log.info("Saved %s", path)
            RunFolder(self._setup.folder).record_event(
                "checkpoint", step=progress.step, path=f"checkpoints/{path.name}", pruned=pruned
            )
        except BaseException as error:
            saving.set_exception(error)
        else:
            saving.set_result(None)

    def _written(self, progress: Progress, read: Callable[[], Iterable[Part]]) -> Path:
        while True:  # Each disturbance is the loss of one of the servers.
            try:
                return checkpoints.save(self._setup, progress, self._watched(read(), progress))
            except StateLost:
                raise
            except Disturbed as loss:
                log.info("%s The save starts again, from a replica.", loss)

    def _watched(self, parts: Iterable[Part], progress: Progress) -> Iterator[Part]:
        nonzero = 0
        for part in parts:
            if self._abandoned:
                raise InterruptedError
            if self._counts_nonzero:
                nonzero += sum(int(np.count_nonzero(rows[:, 0])) for _, rows in part.tables.values())
            yield part
        progress.nonzero_weights = nonzero if self._counts_nonzero else None
