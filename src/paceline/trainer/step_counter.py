"""Turning workers' reports into completed steps and metrics lines."""

import time
from collections.abc import Callable
from typing import Any

from paceline.config.schema import Settings
from paceline.metrics.evaluation import Meter
from paceline.metrics.scores import NOT_FINITE, Scores, pooled
from paceline.trainer.executor import Position
from paceline.trainer.health import all_skipped, note_step
from paceline.trainer.plan import Batches
from paceline.trainer.progress import Progress
from paceline.trainer.worker import SliceReport

_LINE_SECONDS = 0.5
_MOST_SKIPS = 100


class StepCounter:
    def __init__(
        self, progress: Progress, plan: Batches, settings: Settings, emit: Callable[[dict[str, Any]], None]
    ) -> None:
        self._in_order, self._plan, self._emit = settings.slack is not None, plan, emit
        self._earlier_seconds = progress.seconds
        self._began: float | None = None
        self._line_at, self._skips_in_a_row = 0.0, 0
        self.note_scores: Callable[[Scores], None] = lambda _: None  # It hears each complete step's.
        self.follow(progress)

    def follow(self, progress: Progress) -> None:
        """Continue counting from this progress. The clock is not reset."""
        self._progress, self._meter = progress, Meter(self._plan.batch)
        self._partial: dict[int, list[SliceReport]] = {}
        self._line: dict[str, Any] = {}

    def skip_to(self, position: Position, epoch_number: int) -> None:
        """Adopt the step and the count of rows that the shards report, since workers' reports may have been lost."""
        progress, self._partial = self._progress, {}
        if position != (progress.step, progress.rows):
            epoch = progress.epoch(epoch_number)
            epoch |= {"step": position.step, "rows": epoch["rows"] + position.rows - progress.rows}
            progress.step, progress.rows = position
            if epoch_number == 1:
                progress.skipped_rows = min(position.step * self._plan.batch, self._plan.rows) - position.rows

    def tick(self) -> float:
        """Bring the run's seconds up to now, and return them. The first call starts the clock."""
        now = time.perf_counter()
        self._began = now if self._began is None else self._began
        self._progress.seconds = self._earlier_seconds + now - self._began
        return self._progress.seconds

    def add(self, report: SliceReport | None) -> list[list[SliceReport]]:
        """Return the reports of each step that is now complete."""
        completed = []
        if report is not None:
            step = report.piece.step if self._in_order else self._progress.step
            self._partial.setdefault(step, []).append(report)
        while (reports := self._partial.get(self._progress.step)) and _cover_batch(reports):
            self._complete(self._partial.pop(self._progress.step))
            completed.append(reports)
            if not self._line:
                self.write_line()
        if self._line and self.tick() - self._line_at >= _LINE_SECONDS:
            self.write_line(even_unchanged=True)
        return completed

    def write_line(self, even_unchanged: bool = False) -> None:
        progress = self._progress
        if self._line.get("step") != progress.step:
            epoch = -(-progress.step // self._plan.steps_per_epoch)
            self._line = {"step": progress.step, "epoch": epoch, "rows": progress.rows} | self._meter.read()
        elif not even_unchanged:
            return
        self._line_at = self.tick()
        self._emit(self._line | {"seconds": self._line_at})

    def _complete(self, reports: list[SliceReport]) -> None:
        progress = self._progress
        reports.sort(key=lambda report: report.piece)
        scores, loss = pooled(report.scores for report in reports), sum(report.loss for report in reports)
        epoch = progress.epoch(progress.step // self._plan.steps_per_epoch + 1)
        rows, earlier = scores.count(), 0.0 if epoch["loss"] is None else progress.epoch_weight
        progress.epoch_weight = earlier + scores.weight()
        if progress.epoch_weight:
            epoch["loss"] = ((epoch["loss"] or 0) * earlier + loss) / progress.epoch_weight
        progress.step += reports[0].steps
        progress.rows += rows
        progress.skipped_rows += scores.skipped if epoch["epoch"] == 1 else 0
        epoch |= {"step": progress.step, "rows": epoch["rows"] + rows}
        if scores.totals:
            self._count_skip(bool(scores.totals.get(NOT_FINITE)), not scores.weight())
        self._meter.add(scores, loss)
        self.note_scores(scores)
        note_step(progress.fit, scores, loss, self._plan.rows)

    def _count_skip(self, is_not_finite: bool, is_empty: bool) -> None:
        progress, is_skipped = self._progress, is_not_finite or is_empty
        self._skips_in_a_row = (self._skips_in_a_row + 1) * is_skipped
        if is_skipped:
            progress.skipped_steps = (progress.skipped_steps or 0) + 1
        if self._skips_in_a_row >= _MOST_SKIPS:
            raise all_skipped(f"The {_MOST_SKIPS} steps up to step {progress.step:,}")


def _cover_batch(reports: list[SliceReport]) -> bool:
    return sum(len(report.piece) for report in reports) == reports[0].piece.size
