"""The course of a run: restore, train to each stop, validate, save, and score the final model."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from paceline.ps.layout import Part
from paceline.ps.shard import Staleness
from paceline.storage import write_json
from paceline.training import checkpoints, folder, metrics
from paceline.training.balance import Balancer
from paceline.training.checkpoints import Checkpoint
from paceline.training.costs import Accounts, effort_in
from paceline.training.learning import Training
from paceline.training.progress import Progress
from paceline.training.setup import Setup
from paceline.training.tally import Tally
from paceline.training.team import Team
from paceline.training.worker import Report

# Hears ("notice", {"text"}), ("start", {"step", "last_step"}), ("metrics", line) and ("epoch", record).
Observer = Callable[[str, dict[str, Any]], None]

log = logging.getLogger(__name__)


class Driver:
    def __init__(
        self, setup: Setup, job: Training, team: Team, observe: Observer, partition: dict[str, Any] | None = None
    ) -> None:
        self._setup, self._job, self._team, self._observe, self._partition = setup, job, team, observe, partition
        self._folder = folder.RunFolder(setup.folder)
        self._steps_per_epoch, self._last_step = setup.plan().steps_per_epoch, setup.last_step()

    def run(self) -> dict[str, Any]:
        settings, progress = self._setup.settings, self._restore()
        progress.best_by = settings.best_by if settings.job == "graph" else None
        self._accounts, earlier_seconds = Accounts(settings, progress.step), progress.seconds
        self._balancer = None
        if settings.balance and settings.workers > 1 and settings.slack is not None:
            batch = min(settings.batch, self._setup.plan().rows)
            self._balancer = Balancer(self._setup.schedule(), batch, progress.step, settings.slack)
        self._folder.summary.unlink(missing_ok=True)
        self._folder.forget_metrics_after(progress.step)
        self._observe("start", {"step": progress.step, "last_step": self._last_step})
        self._folder.record_event("resume" if self._setup.resumed else "start", step=progress.step)
        tally = Tally(progress, self._steps_per_epoch, settings, self._emit)
        if self._last_step == 0 and not self._setup.resumed:
            self._pause(progress, tally)
        while progress.step < self._last_step:
            self._train(progress, tally, self._next_stop(progress.step))
            self._pause(progress, tally)
        summary = {
            "format": folder.FORMAT,
            "steps": progress.step,
            "rows": progress.rows,
            "skipped_rows": progress.skipped_rows,
            "recoveries": 0,
            "seconds": progress.seconds,
            "rows_per_second": progress.rows / progress.seconds if progress.seconds else None,
            "epochs": progress.epochs,
            **_server_figures(self._team.usage(progress.step)),
            **self._accounts.summary(progress.seconds - earlier_seconds),
        }
        summary |= {"partition": self._partition} if self._partition else {}
        summary |= self._score_final_model(progress)
        write_json(self._folder.summary, summary)
        self._folder.record_event("finish", step=progress.step)
        return summary

    def _restore(self) -> Progress:
        if self._setup.origin is None:
            self._team.reset(0, 0)
            for part in self._job.initial_parts():
                self._team.load(part)
            return Progress()
        origin = Checkpoint.open(Path(self._setup.origin))
        progress = origin.progress
        if not self._setup.resumed:
            progress = Progress(age=progress.age + progress.step)
        self._load(origin, progress)
        return progress

    def _load(self, checkpoint: Checkpoint, progress: Progress) -> None:
        log.info("Loading %s", checkpoint.path)
        self._team.reset(progress.step, progress.age)
        for part in checkpoint.parts():
            self._team.load(part)

    def _next_stop(self, step: int) -> int:
        periods = filter(None, (self._steps_per_epoch, self._setup.settings.checkpoint_every))
        return min(self._last_step, *((step // period + 1) * period for period in periods))

    def _train(self, progress: Progress, tally: Tally, stop: int) -> None:
        epoch = progress.epoch(progress.step // self._steps_per_epoch + 1)
        began = tally.tick()
        schedule = self._balancer.schedule if self._balancer else self._setup.schedule()
        for report in self._team.train(progress.step, stop, schedule):
            if report is not None:
                self._accounts.charge(report)
            if (completed := tally.add(report)) and self._balancer:
                self._rebalance(self._balancer, completed, progress.step)
        assert progress.step == stop
        tally.write_line()
        epoch["seconds"] += (seconds := tally.tick() - began)
        epoch["complete"] = stop % self._steps_per_epoch == 0
        self._accounts.training_seconds += seconds

    def _rebalance(self, balancer: Balancer, completed: list[list[Report]], step: int) -> None:
        before = balancer.schedule
        for reports in completed:
            balancer.observe(map(effort_in, reports))
        if balancer.renew(step):
            self._team.reschedule(balancer.schedule)
            if (shares := balancer.schedule.shares[-1]) != before.shares[-1]:
                parts, emulated = [round(each / sum(shares), 4) for each in shares], bool(self._setup.settings.slowdown)
                self._folder.record_event("rebalance", step=before.until, shares=parts, emulated=emulated)

    def _pause(self, progress: Progress, tally: Tally) -> None:
        """Validate if an epoch or the run has ended, and save."""
        ended = progress.step % self._steps_per_epoch == 0 or progress.step == self._last_step
        # After the last step the run's clock has stopped, and so have its metrics.
        paced = tally.beating if progress.step < self._last_step else iter
        progress.valid = self._evaluate("valid", progress.step, paced) if ended else None
        if progress.epochs:
            progress.epochs[-1]["valid"] = progress.valid
        parts = paced(self._team.dump(progress.step))
        path = checkpoints.save(self._setup, progress, _counted(parts, progress) if self._job.counts_nonzero else parts)
        log.info("Saved %s", path)
        self._folder.record_event("checkpoint", step=progress.step, path=f"checkpoints/{path.name}")
        if ended and progress.epochs:
            self._observe("epoch", progress.epochs[-1])

    def _score_final_model(self, last: Progress) -> dict[str, Any]:
        final = checkpoints.pick(self._folder.path)
        step = final.progress.step
        if step != last.step and "test" in self._setup.datasets:
            self._load(final, final.progress)
        valid = final.progress.valid or self._evaluate("valid", step)
        counts = {"nonzero_weights": final.progress.nonzero_weights} if self._job.counts_nonzero else {}
        return {"final_step": step, "valid": valid, "test": self._evaluate("test", step)} | counts

    def _evaluate(self, split: str, step: int, paced: Callable[[Any], Any] = iter) -> dict[str, Any] | None:
        if split not in self._setup.datasets:
            return None
        figures = metrics.evaluate(paced(self._team.evaluate(split, step)))
        log.info("step %d %s %s", step, split, figures)
        return figures

    def _emit(self, line: dict[str, Any]) -> None:
        self._folder.record_metrics(line)
        self._observe("metrics", line)


def _counted(parts: Iterable[Part], progress: Progress) -> Iterator[Part]:
    """Count the tables' non-zero values on their way to a checkpoint."""
    progress.nonzero_weights = 0
    for part in parts:
        progress.nonzero_weights += sum(int(np.count_nonzero(rows[:, 0])) for _, rows in part.tables.values())
        yield part


def _server_figures(usage: list[dict[str, Any]]) -> dict[str, Any]:
    seen = [Staleness(*server.pop("staleness")) for server in usage]
    mean = sum(each.total for each in seen) / max(1, sum(each.slices for each in seen))
    return {"servers": usage, "staleness": {"max": max((each.most for each in seen), default=0), "mean": mean}}
