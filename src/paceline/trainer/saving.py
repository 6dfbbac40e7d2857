"""Writing checkpoints on a thread of their own, one at a time, while training goes on."""

import copy
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from paceline import mirrors
from paceline.ps.saved import WrittenPart
from paceline.trainer import checkpoints
from paceline.trainer.executor import MembershipChanged, StateLost, WriteParts
from paceline.trainer.folder import RunFolder
from paceline.trainer.progress import Progress
from paceline.trainer.setup import Setup

_LOOK_SECONDS = 0.05

log = logging.getLogger(__name__)


class Saver:
    """Runs one save at a time. If a save fails, the next `check` or `finish` raises its error."""

    def __init__(self, setup: Setup, counts_nonzero: bool) -> None:
        self._setup, self._counts_nonzero = setup, counts_nonzero
        self._saving: Future[None] | None = None
        self._abandoned = False
        self.after_saving: Callable[[Path, Progress], None] = lambda *_: None  # It runs on the saving thread.

    @property
    def is_busy(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def start(self, progress: Progress, write: WriteParts) -> None:
        assert self._saving is None
        self._saving = Future()
        threading.Thread(target=self._save, args=(self._saving, copy.deepcopy(progress), write), daemon=True).start()

    def check(self) -> None:
        """Raise whatever has made a save fail."""
        if self._saving is not None and self._saving.done():
            saving, self._saving = self._saving, None
            saving.result()

    def finish(self, look: Callable[[], None]) -> None:
        """Wait for any save, calling `look` meanwhile. Each part has its own deadline."""
        while self._saving is not None and not wait([self._saving], _LOOK_SECONDS).done:
            look()
        self.check()

    def abandon(self, patience_s: float) -> None:
        """Stop any save after its current part, so that nothing writes to the folder after the job has unlocked it."""
        self._abandoned = True
        self.wait(patience_s)

    def wait(self, patience_s: float) -> None:
        wait([self._saving] if self._saving else [], patience_s)

    def _save(self, saving: "Future[None]", progress: Progress, write: WriteParts) -> None:
        try:
            path = self._written(progress, write)
            pruned = checkpoints.prune(self._setup, progress, self._setup.plan().steps_per_epoch)
            self.after_saving(path, progress)
            mirrors.push(Path(self._setup.folder), with_logs=False)
            log.info("Saved %s", path)
            RunFolder(self._setup.folder).record_event(
                "checkpoint", step=progress.step, path=f"checkpoints/{path.name}", pruned=pruned
            )
        except BaseException as error:
            saving.set_exception(error)
        else:
            saving.set_result(None)

    def _written(self, progress: Progress, write: WriteParts) -> Path:
        while True:  # It repeats only when a server is lost.
            try:
                return checkpoints.commit(self._setup, progress, partial(self._watched, write, progress))
            except StateLost:
                raise
            except MembershipChanged as loss:
                log.info("%s The save starts again, from a replica.", loss)

    def _watched(self, write: WriteParts, progress: Progress, draft: Path) -> Iterator[WrittenPart]:
        nonzero = 0
        for part in write(draft):
            if self._abandoned:
                raise InterruptedError
            if part is not None:
                nonzero += part.nonzero_weights
                yield part
        progress.nonzero_weights = nonzero if self._counts_nonzero else None
