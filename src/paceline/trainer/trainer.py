"""The training loop of a run: load, train to each checkpoint, validate, save, and score the final model.

A member may join or be lost at any point. The executor then regroups, and training goes on from the last step that the
shards applied. If some state is lost, it goes on from the last checkpoint.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError, Stopped
from paceline.metrics.evaluation import Evaluation
from paceline.metrics.scores import Scores
from paceline.signals import StopRequest
from paceline.storage import write_json
from paceline.trainer import checkpoints, folder, health
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.costs import CostSummary, server_figures
from paceline.trainer.executor import Executor, MembershipChanged, PlanChanged, Position, StateLost
from paceline.trainer.job_type import step_job
from paceline.trainer.learning import Measuring, Training
from paceline.trainer.progress import Progress, TrainingStats
from paceline.trainer.recoveries import RecoveryLog
from paceline.trainer.resources import ResourceMonitor
from paceline.trainer.saving import Saver
from paceline.trainer.scheduler import SliceScheduler
from paceline.trainer.setup import Setup
from paceline.trainer.step_counter import StepCounter
from paceline.trainer.timeline import Timeline

# Hears ("notice", {"text"}), ("start", {"step", "last_step"}), ("metrics", line), ("epoch", record) and,
# within an epoch, ("validation", {"step", "valid"}). A member's prints are ("output", {"text", "is_error"}).
Observer = Callable[[str, dict[str, Any]], None]

_LAST_SAVE_SECONDS, _ABANDON_SECONDS = 60.0, 5.0
_NOTICE_SECONDS = 10.0

log = logging.getLogger(__name__)


class Trainer:
    """Decides when to train, validate and save. The executor does the work, in this process or on a cluster.

    Once `stopping` is set, it saves and raises `Stopped`. A `successor` replaces a coordinator that was lost.
    """

    def __init__(
        self,
        setup: Setup,
        job: Training,
        executor: Executor,
        observe: Observer,
        stopping: StopRequest,
        successor: bool = False,
    ) -> None:
        self._setup, self._job, self._executor, self._observe, self._stopping = setup, job, executor, observe, stopping
        self._folder, self._plan = folder.RunFolder(setup.folder), setup.plan()
        self._saver, self._scheduler = Saver(setup, job.counts_nonzero), SliceScheduler(setup, executor)
        self._takeovers, self._started = RecoveryLog(self._folder, setup.launched_at, self._notify), successor
        self._successor, self._trainers, self._is_cut_short = successor, list[int](), False
        self._is_saved = False
        self._go_back(checkpoints.last_unverified(self._folder.path, self._notify) if successor else None)
        # `_must_load` means that the members' state is unusable, whatever step they report.
        self._must_load, self._reached = not successor, self._progress.step
        if successor and (line := self._folder.last_metrics()):
            self._reached, self._progress.seconds = line["step"], max(line["seconds"], self._progress.seconds)
        self._step_counter = StepCounter(self._progress, self._plan, setup.settings, self._emit)
        self._open_costs()
        self._timeline, self._monitor = Timeline(self._folder), ResourceMonitor(self._folder, setup.settings.device)

    def run(self) -> dict[str, Any]:
        """Train to the end, regrouping after each change of members, and return the run's summary."""
        try:
            while True:  # The executor raises another error once it has had too many of these.
                try:
                    self._regroup()
                    return self._go_on()
                except MembershipChanged as disturbance:
                    self._timeline.write()
                    log.info("%s", disturbance)
                    self._must_load |= isinstance(disturbance, StateLost)
                    self._reached = max(self._reached, self._progress.step)
                    if isinstance(disturbance, PlanChanged):
                        self._change_plan(disturbance.rows)
        except Exception:
            self._saver.wait(_LAST_SAVE_SECONDS)  # Let a save finish, since the run can be resumed from it.
            raise
        finally:
            self._monitor.close()
            self._saver.abandon(_ABANDON_SECONDS)

    def _change_plan(self, rows: int | None) -> None:
        if rows is None:
            self._is_cut_short = True
        elif self._setup.bookmark is not None:
            self._setup.bookmark["rows"] = rows
            self._settle_last_step()

    def _regroup(self) -> None:
        """Halt the members and agree on a step. Load a checkpoint if their state is missing or unusable."""
        position = self._executor.regroup()
        self._must_load |= position is None or not self._paused_at <= position.step <= self._next_stop()
        if loads := self._must_load:
            with suppress(StateLost):
                self._saver.finish(self._executor.look)
            self._restore()
            self._must_load = False
        else:
            assert position is not None
            self._count_late_reports(position)
            self._step_counter.skip_to(position, self._epoch_number())
        step = self._progress.step
        if self._is_cut_short:
            self._last_step, self._is_saved = step, self._is_saved and (step > 0 or self._setup.resumed)
        self._folder.summary.unlink(missing_ok=True)  # Only now, so that a run that cannot be resumed keeps it.
        self._folder.forget_metrics_after(step)
        self._scheduler.restart(step)
        self._takeovers.note(self._reached, step, loads and self._started)
        self._observe("start", {"step": step, "last_step": self._last_step})
        if not self._started or (self._successor and not self._has_announced_start()):
            self._folder.record_event("resume" if self._setup.resumed else "start", step=step)
            self._started = True

    def _count_late_reports(self, position: Position) -> None:
        """Count the reports that arrived during a regroup, except those of steps that will be taken again.

        Under async there is no way to tell which steps those are, so none is counted.
        """
        for report in self._executor.late_reports():
            if self._setup.settings.slack is not None and report.piece.step + report.steps <= position.step:
                self._costs.charge(report, self._trainers[report.worker])
                self._step_counter.add(report)

    def _has_announced_start(self) -> bool:
        events = (each for each in self._folder.events() if each["time"] >= self._setup.launched_at)
        return any(each["event"] in ("start", "resume") for each in events)

    def _open_costs(self) -> None:
        self._costs = CostSummary(self._setup.settings, self._progress.step)
        self._earlier_seconds = self._progress.seconds

    def _restore(self) -> None:
        """Load the run's last undamaged checkpoint, or else its initial state. Loading also verifies it."""

        def load(own: Checkpoint | None) -> None:
            self._go_back(own)
            self._step_counter.follow(self._progress)
            self._load(self._origin, self._progress)

        may_have_saved = self._started or self._setup.resumed
        if not (may_have_saved and checkpoints.last_whole(self._folder.path, self._notify, load)):
            load(None)
        if not self._started:  # A damaged checkpoint may have moved the start back.
            self._reached = self._progress.step
            self._open_costs()

    def _go_back(self, own: Checkpoint | None) -> None:
        """Reset the counters to those of one of the run's checkpoints or, given None, to its start."""
        self._origin = own or (Checkpoint.open(Path(self._setup.origin)) if self._setup.origin else None)
        self._progress = self._origin.progress if self._origin else Progress()
        if not (is_saved := own is not None or self._setup.resumed):
            kept = self._origin.settings.negative_rate_of("train") if self._origin else 1.0
            fit = TrainingStats(earlier_labels=self._progress.fit.labels, earlier_negative_rate=kept)
            self._progress = Progress(age=self._progress.age + self._progress.step, fit=fit)
        self._progress.best_by = self._setup.best_by()
        if self._setup.bookmark is not None:
            self._setup.bookmark.update(self._progress.bookmark or {})
        self._settle_last_step()
        self._paused_at, self._is_saved = self._progress.step, is_saved or self._last_step > 0

    def _settle_last_step(self) -> None:
        """Apply early stopping. It depends only on saved progress, so a resumed run stops at the same step."""
        is_over = self._is_cut_short or self._progress.is_out_of_patience(self._setup.settings.patience)
        self._last_step = self._progress.step if is_over else self._setup.last_step()

    def _load(self, checkpoint: Checkpoint | None, progress: Progress) -> None:
        log.info("Loading %s", checkpoint.path if checkpoint else "the first values")
        self._executor.reset(Position(progress.step, progress.rows), progress.age)
        if checkpoint is None:
            for part in self._job.initial_parts():
                self._executor.load(part)
        else:
            self._follow(f"Fetching {checkpoint.path}", checkpoint.fetch())
            self._follow(f"Loading {checkpoint.path}", self._executor.restore(checkpoint))

    def _follow(self, doing: str, shares: Iterator[float]) -> None:
        """Report the progress of a long read, which also shows the launcher that this process is not stuck."""
        said_at = time.monotonic()
        for share in shares:
            if self._stopping():
                raise Stopped("Interrupted while a checkpoint was being read. Go on with --resume.")
            if time.monotonic() - said_at >= min(_NOTICE_SECONDS, self._setup.settings.timeout):
                said_at = time.monotonic()
                self._notify(f"{doing}: {share:.0%} done.")

    def _go_on(self) -> dict[str, Any]:
        """Train, validate and save until the last step, and return the summary."""
        progress = self._progress
        self._monitor.start()
        while self._paused_at < self._last_step or not self._is_saved:
            if progress.step < self._next_stop() and not self._stopping():
                self._train()
            if progress.step > self._paused_at or not self._is_saved:
                self._pause()
            if health.is_not_a_number(progress.valid):
                self._saver.finish(self._executor.look)
                self._judge(progress, None)
            if self._stopping() and progress.step < self._last_step:
                self._timeline.write()
                self._saver.finish(self._watch_save)
                self._takeovers.close_if_past(None)
                self._folder.record_event("stop", step=progress.step)
                raise Stopped(f"Interrupted after step {progress.step:,}, which is saved. Go on with --resume.")
        return self._finish()

    def _finish(self) -> dict[str, Any]:
        progress = self._progress
        self._saver.finish(self._watch_save)
        if progress.skipped_steps == progress.step:
            raise health.all_skipped(f"The run's {progress.step:,} steps")
        summary = {
            "format": folder.FORMAT,
            "steps": progress.step,
            "rows": progress.rows,
            "skipped_rows": progress.skipped_rows,
            **({"skipped_steps": progress.skipped_steps} if progress.skipped_steps else {}),
            "seconds": progress.seconds,
            "rows_per_second": progress.rows / progress.seconds if progress.seconds else None,
            "epochs": progress.epochs,
            "validations": progress.validations,
            "stopped_early": progress.step < self._setup.last_step() and not self._is_cut_short,
            **server_figures(self._executor.usage(progress.step)),
            **self._costs.summary(progress.seconds - self._earlier_seconds, self._takeovers.seconds()),
            **self._score_final_model(),
            "peak_memory_bytes": self._monitor.peak_memory(),
        }
        self._takeovers.close_if_past(None)
        summary |= self._takeovers.summary() | (
            {"partition": self._executor.partition} if self._executor.partition else {}
        )
        write_json(self._folder.summary, summary := self._completed(summary))
        self._folder.record_event("finish", step=progress.step)
        return summary

    def _completed(self, summary: dict[str, Any]) -> dict[str, Any]:
        """A subclass may add to the summary."""
        return summary

    def _next_stop(self) -> int:
        """Return the next step at which to save: an epoch's end, a due checkpoint or validation, or the last."""
        settings = self._setup.settings
        periods = filter(None, (self._plan.steps_per_epoch, settings.checkpoint_every, settings.validate_every))
        return min(self._last_step, *((self._paused_at // period + 1) * period for period in periods))

    def _epoch_number(self) -> int:
        return self._paused_at // self._plan.steps_per_epoch + 1

    def _train(self) -> None:
        """Take the steps up to the next checkpoint, and record the workers' reports."""
        progress, step_counter, executor = self._progress, self._step_counter, self._executor
        epoch, began = progress.epoch(self._epoch_number()), step_counter.tick()
        self._trainers = executor.workers
        try:
            for heard in executor.train(progress.step, self._next_stop(), self._scheduler.schedule):
                if isinstance(heard, Position):
                    step_counter.skip_to(heard, self._epoch_number())
                    continue
                if heard is not None:
                    self._costs.charge(heard, executor.workers[heard.worker])
                if completed := step_counter.add(heard):
                    self._scheduler.observe(completed, progress.step)
                    self._timeline.add(completed, executor.workers, progress.step)
                    self._takeovers.close_if_past(progress.step)
                self._saver.check()
                if self._stopping() and self._setup.settings.workers:
                    raise MembershipChanged("Stopping.")  # A regroup halts all workers at the same step.
                if self._stopping():
                    break
            step_counter.write_line()
        finally:
            epoch["seconds"] += (seconds := step_counter.tick() - began)
            self._costs.training_seconds += seconds

    def _pause(self) -> None:
        """Validate if that is due, or if an epoch or the run has ended, and start saving."""
        progress, every = self._progress, self._setup.settings.validate_every
        complete = progress.step % self._plan.steps_per_epoch == 0
        due = not complete and every > 0 and progress.step % every == 0
        found = None
        if complete or due or progress.step == self._last_step:
            found = self._evaluate("valid", progress.step, self._paced)
        progress.valid = found.figures if found else None
        if progress.epochs:
            progress.epochs[-1] |= {"complete": complete, "valid": progress.valid}
        if due:
            progress.note_validation()
        if progress.valid and (complete or due) and progress.step and self._job.spec.follows_validation:
            figure = progress.deciding_figure(progress.valid)
            self._executor.validated(progress.step, math.nan if figure is None else float(figure))
        progress.bookmark = self._setup.bookmark and dict(self._setup.bookmark)
        progress.curves = found.curves() if found and progress.best_step() == progress.step else None
        if self._setup.settings.slack != 0:
            self._timeline.note_staleness(self._executor.usage(progress.step))
        self._saver.finish(self._look)
        self._saver.start(progress, self._executor.freeze(progress.step))
        self._paused_at, self._is_saved = progress.step, True
        self._settle_last_step()
        if progress.step == self._last_step:
            self._timeline.write()
        if progress.epochs and (complete or progress.step == self._last_step):
            self._observe("epoch", progress.epochs[-1])
        elif due:
            self._observe("validation", progress.validations[-1])

    def _paced(self, batches: Iterator[Scores]) -> Iterator[Scores]:
        for scores in batches:
            self._beat()
            yield scores

    def _unhurried(self, batches: Iterator[Scores]) -> Iterator[Scores]:
        for scores in batches:
            self._stopping.extend()
            yield scores

    def _look(self) -> None:
        self._executor.look()
        self._beat()

    def _watch_save(self) -> None:
        self._executor.look()
        self._stopping.extend()

    def _beat(self) -> None:
        """Keep writing metrics lines during a validation or a save, and let a requested stop wait for it."""
        self._stopping.extend()
        if self._progress.step < self._last_step:  # After that the run's clock has stopped.
            self._step_counter.add(None)

    def _score_final_model(self) -> dict[str, Any]:
        final = checkpoints.pick(self._folder.path)
        step = final.progress.step
        if step != self._progress.step and "test" in self._setup.datasets:
            self._must_load = True
            self._load(final, final.progress)
        elif step != self._progress.step:
            # A final model that is damaged must not pass for a result.
            self._follow(f"Fetching {final.path}", final.fetch())
            self._follow(f"Verifying {final.path}", self._executor.verify(final))
        figures, curves = {"valid": final.progress.valid, "test": None}, {"valid": final.progress.curves}
        for split in figures:
            if not figures[split] and (found := self._evaluate(split, step, self._unhurried)):
                figures[split], curves[split] = found.figures, found.curves()
        self._folder.record_curves(curves)
        if health.is_not_a_number(self._progress.valid):  # A run that failed for this reason has been resumed.
            self._judge(self._progress, None)
        self._judge(final.progress, figures["test"])
        counts = {"nonzero_weights": final.progress.nonzero_weights} if self._job.counts_nonzero else {}
        return {"final_step": step} | figures | counts

    def _judge(self, progress: Progress, test: dict[str, Any] | None) -> None:
        found = health.of_model(progress, test)
        if found.failure:
            raise PacelineError(
                f"Training has failed, as the model after step {progress.step:,} shows. {found.failure} "
                "Then start a new run, with another --out."
            )
        for text in (*found.warnings, *health.of_labels(progress.fit, self._setup.settings.negative_rate_of("train"))):
            self._notify(f"Warning: {text}")

    def _evaluate(self, split: str, step: int, paced: Callable[[Any], Any] = iter) -> Evaluation | None:
        if split not in self._setup.datasets:
            return None
        found = Evaluation(paced(self._executor.evaluate(split, step)), self._setup.settings.negative_rate_of(split))
        if found.outputs and isinstance(self._job, Measuring):
            found.figures |= self._job.measure(found.outputs)
        log.info("step %d %s %s", step, split, found.figures)
        return found

    def _emit(self, line: dict[str, Any]) -> None:
        self._folder.record_metrics(line)
        self._observe("metrics", line)

    def _notify(self, text: str) -> None:
        log.info("%s", text)
        self._observe("notice", {"text": text})


def trainer_type(setup: Setup) -> type[Trainer]:
    return step_job(setup.settings).trainer(setup) or Trainer
