"""The training loop of a stream: take the rows that have come, learn them, and now and then save and publish."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline import mirrors
from paceline.data.formats import FormatSniffer
from paceline.models.rows.settings import RowSettings
from paceline.serving.exports import PUBLISHED
from paceline.storage import location
from paceline.streaming import pipe
from paceline.streaming.folder import FolderStream, Learned
from paceline.streaming.opening import is_pipe
from paceline.streaming.progressive import ProgressiveValidation
from paceline.streaming.publishing import Publisher
from paceline.temporary import scratch_folder
from paceline.trainer import checkpoints
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.progress import Progress
from paceline.trainer.streams import Segment, StreamPlan
from paceline.trainer.trainer import Trainer

_REST_SECONDS = 0.02
_FILL_SECONDS = 0.5  # Then the rows that do not fill a batch are learned as a short one.
_SEGMENT_SECONDS, _MOST_SEGMENT_ROWS = 0.25, 1 << 18  # A save waits for the segment under way.
_PUBLISH_SECONDS, _PUBLISHING_SHARE = 1.0, 0.2


class StreamTrainer(Trainer):
    """A request to stop is a stream's usual end, so it finishes as it does when its input ends."""

    _plan: StreamPlan

    def run(self) -> dict[str, Any]:
        settings = self._settings = self._setup.settings.as_type(RowSettings)
        self._incoming = self._folder.incoming if is_pipe(settings.data) else None
        self._must_load, self._steps_in_segment = True, 1
        self._short_since: float | None = None
        self._saved_at, self._saving_s, self._saver.after_saving = 0.0, 0.0, self._publish
        with ExitStack() as held:
            patterns, name = ((str(self._incoming),), pipe.NAME) if self._incoming else (settings.data, "")
            spool = held.enter_context(scratch_folder())
            self._source = FolderStream(patterns, FormatSniffer(self._as_first_written()), spool, self._notify, name)
            self._published = self._folder.path / PUBLISHED
            if settings.publish:
                self._published = held.enter_context(mirrors.mirrored()).of_exports(location(settings.publish))
            self._warnings: list[str] = []
            self._publisher = Publisher(self._published, self._warnings.append)
            self._notify(f"Publishing to {self._published}. SIGTERM or Ctrl-C ends the stream.")
            return super().run()

    def _as_first_written(self) -> RowSettings:
        """A few rows show little of how they are written, so later ones are read as the first were."""
        settings, file = self._settings, self._plan.dataset.records.files[0]
        if (first := file.layout.dialect) is None or file.is_arrow:
            return settings
        if self._incoming and not first.header:
            settings = replace(settings, header=False)
        decimal = ("comma" if first.decimal_comma else "point") if settings.decimal == "auto" else settings.decimal
        return replace(settings, decimal=decimal, separator=settings.separator or first.separator)

    def _restore(self) -> None:
        super()._restore()
        stored = self._progress.stream or {}
        self._source.seek(stored.get("files", {}), stored.get("rows", 0))
        self._validation = ProgressiveValidation(stored.get("progressive"), self._settings.negative_rate)
        self._step_counter.note_scores = self._validation.add
        self._begin(Segment.of(first_step=self._progress.step))

    def _begin(self, segment: Segment) -> None:
        assert self._setup.stream is not None
        self._setup.stream.current.segment, self._counted = segment, 0

    def _next_stop(self) -> int:
        return min(super()._next_stop(), self._plan.known_steps)

    def _go_on(self) -> dict[str, Any]:
        progress, has_ended = self._progress, False
        self._monitor.start()
        while not (has_ended or self._stopping() or progress.step >= self._last_step):
            if progress.step == self._plan.known_steps:
                has_ended = not self._take_segment()
            if progress.step < self._next_stop():
                self._train_segment()
            elif not has_ended and not self._is_due():
                self._executor.rest(_REST_SECONDS)
            self._saver.check()
            while self._warnings:
                self._notify(self._warnings.pop(0))
            if self._is_due():
                self._pause()
        if progress.step > self._paused_at or not (self._saved_at or checkpoints.saved(self._folder.path)):
            self._pause()
        self._timeline.write()
        return self._finish()

    def _take_segment(self) -> bool:
        """Begin the next segment, if enough rows have come. Return whether any more may."""
        self._count_rows()
        batch, has_ended = self._plan.batch, self._incoming is not None and pipe.has_ended(self._incoming)
        wanted = self._steps_in_segment * batch
        rows = min(wanted, self._source.waiting(wanted, look_now=has_ended))
        self._short_since = (self._short_since or time.monotonic()) if 0 < rows < batch else None
        if rows >= batch or (
            self._short_since and (has_ended or time.monotonic() - self._short_since >= _FILL_SECONDS)
        ):
            self._begin(self._source.peek(rows - rows % batch or rows, self._progress.step, batch))
            self._short_since = None
        return bool(rows) or not has_ended

    def _train_segment(self) -> None:
        first, began = self._progress.step, time.monotonic()
        self._train()
        pace = (self._progress.step - first) / max(1e-6, time.monotonic() - began)
        most = max(1, _MOST_SEGMENT_ROWS // self._plan.batch)
        self._steps_in_segment = min(most, max(2, round(pace * _SEGMENT_SECONDS)))

    def _count_rows(self) -> None:
        """Move the source's position up to the last step."""
        learned = self._plan.rows_before(self._progress.step)
        self._source.advance(learned - self._counted)
        self._counted, self._progress.skipped_rows = learned, self._source.rows - self._progress.rows

    def _is_due(self) -> bool:
        step, every = self._progress.step, self._settings.checkpoint_every
        if step == self._paused_at or (every and step % every == 0):
            return step > self._paused_at
        interval_s = self._settings.publish_every or max(_PUBLISH_SECONDS, self._saving_s / _PUBLISHING_SHARE)
        is_late = time.monotonic() - self._saved_at >= interval_s
        # A pipe's writer waits while the rows that no checkpoint has yet fill the folder.
        is_full = (
            self._incoming and pipe.size_of(self._incoming, _finished(self._source.position())) > pipe.MOST_BYTES / 2
        )
        return bool(is_late or is_full) and not self._saver.is_busy

    def _pause(self) -> None:
        self._count_rows()
        position = {"rows": self._source.rows, "files": self._source.position()}
        self._progress.stream = position | {"progressive": self._validation.stored()}
        self._saver.finish(self._look)
        self._saved_at = time.monotonic()
        super()._pause()

    def _publish(self, checkpoint: Path, progress: Progress) -> None:
        for name in _finished(progress.stream["files"]) if self._incoming and progress.stream else ():
            (self._folder.incoming / name).unlink(missing_ok=True)
        if export := self._publisher.publish(Checkpoint.open(checkpoint)):
            if self._settings.publish:
                mirrors.push(self._published)
            self._folder.record_event("publish", step=progress.step, export=export.name)
        self._saving_s = time.monotonic() - self._saved_at

    def _emit(self, line: dict[str, Any]) -> None:
        figures = self._validation.figures()
        super()._emit(line | {f"progressive_{name}": figures[name] for name in figures if name != "rows"})

    def _completed(self, summary: dict[str, Any]) -> dict[str, Any]:
        return summary | {"stopped_early": False, "progressive": self._validation.figures()}


def _finished(position: dict[str, str]) -> list[str]:
    return [name for name, each in position.items() if Learned.from_stored(each).stamp.size >= 0]
