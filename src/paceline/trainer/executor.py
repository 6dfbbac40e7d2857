"""The interface through which the trainer reaches the workers and servers, and its one-process version."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from paceline.errors import PacelineError
from paceline.metrics.scores import Scores
from paceline.ps.layout import Layout, Part
from paceline.ps.saved import WrittenPart, write_part
from paceline.ps.shard import Shard, Snapshot
from paceline.ps.store import LocalStore
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.learning import Training
from paceline.trainer.setup import Setup
from paceline.trainer.slicing import Schedule
from paceline.trainer.worker import SliceReport, Worker

# Fills a draft of a checkpoint, and yields each part once it is on disk; or None, while it waits for others.
WriteParts = Callable[[Path], Iterator[WrittenPart | None]]


class MembershipChanged(PacelineError):
    """A member has come, left or stopped answering. Any method of an executor may raise it; then call `regroup`."""


class StateLost(MembershipChanged):
    """A checkpoint that was being written cannot be completed, or a worker cannot undo a step that was interrupted."""


class PlanChanged(MembershipChanged):
    """A worker has found that the run differs from its plan. It is raised there, and again by the executor.

    Either an iterable data set has ended after so many `rows` or, with None, the user's loop wants no more steps.
    """

    def __init__(self, rows: int | None = None) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        return "The loop has been left." if self.rows is None else f"The data ends after {self.rows:,} items."


class Position(NamedTuple):
    """How far training has come: the steps that are applied, and the rows that they held."""

    step: int
    rows: int


class Executor(Protocol):
    workers: list[int]  # each rank's index
    partition: dict[str, Any] | None  # the report on the workers' parts of the data, if they have any

    def regroup(self) -> Position | None:
        """Halt all work, take in joins and losses, and return the last applied step. None if state is lost."""

    def reset(self, position: Position, age: int) -> None:
        """Drop all parameters, and set the step and the count of rows to `position`."""

    def load(self, part: Part) -> None: ...

    def restore(self, checkpoint: Checkpoint) -> Iterator[float]:
        """Load every part, and yield the share that is done as it grows. Damage is raised as `CheckpointDamaged`."""

    def verify(self, checkpoint: Checkpoint) -> Iterator[float]:
        """Read the parts as `restore` does, but keep the state as it is."""

    def dump(self, step: int, gradient: bool = False) -> Iterator[Part]:
        """Yield the whole state after `step`; or in a check, that step's gradient."""

    def freeze(self, step: int) -> WriteParts:
        """Snapshot the state after `step`, and return a function that writes it from another thread.

        If a server is lost during the write, the function may be called again.
        """

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[SliceReport | Position | None]:
        """Take the steps from `first` up to `stop`, yielding the workers' reports.

        It yields None when nothing has arrived for a while, and a `Position` once all the steps are applied.
        """

    def late_reports(self) -> Iterator[SliceReport]:
        """After `regroup`, yield the reports that an interrupted `train` missed. They have the old ranks."""

    def reschedule(self, schedule: Schedule) -> None:
        """During `train`, send the workers a schedule that covers more steps."""

    def evaluate(self, split: str, step: int) -> Iterator[Scores]: ...

    def validated(self, step: int, figure: float) -> None:
        """Pass a validation's figure on to every copy of the optimiser."""

    def usage(self, step: int) -> list[dict[str, Any]]:
        """Return each server's ids, bytes and the staleness that it has seen."""

    def look(self) -> None:
        """Check that the members are alive, while the trainer waits for something else."""

    def rest(self, seconds: float) -> None:
        """Wait a moment for a stream's next rows. Members may come and go meanwhile."""


class LocalExecutor:
    """The `Executor` of a run with no cluster. It calls one worker and one shard directly."""

    def __init__(self, setup: Setup, training: Training) -> None:
        self._layout, self._training, self._checking = Layout(training.spec, 1), training, setup.checking
        self._store, self._has_state = LocalStore(self._shard(0, 0)), False
        self.learner, self.workers = training.learner(alone=not setup.checking), [0]
        self.partition: dict[str, Any] | None = None
        self._worker = Worker(setup, self.learner, self._store)
        self.learner.warm_up()

    def close(self) -> None:
        self._worker.close()

    def regroup(self) -> Position | None:
        """One process has no members to halt. What it has read ahead may follow an outdated plan."""
        self._worker.regroup(self._store, 0, 1)
        return Position(self._store.shard.ledger.step, self._store.shard.rows) if self._has_state else None

    def reset(self, position: Position, age: int) -> None:
        self._store.shard, self._has_state = self._shard(position.step, age), True
        self._store.shard.rows = position.rows

    def load(self, part: Part) -> None:
        self._store.shard.load(part if not part.whole else self._layout.split(part)[0])

    def restore(self, checkpoint: Checkpoint) -> Iterator[float]:
        for number, part in enumerate(checkpoint.parts(), 1):
            self.load(part)
            yield number / len(checkpoint.checksums)

    def verify(self, checkpoint: Checkpoint) -> Iterator[float]:
        return (number / len(checkpoint.checksums) for number, _ in enumerate(checkpoint.parts(), 1))

    def dump(self, step: int, gradient: bool = False) -> Iterator[Part]:
        return iter([self._store.shard.gradient()]) if gradient else self._store.shard.parts()

    def freeze(self, step: int) -> WriteParts:
        snapshot = Snapshot(self._store.shard)
        return lambda draft: (write_part(draft, number, snapshot[number]) for number in range(len(snapshot)))

    def _shard(self, step: int, age: int) -> Shard:
        shard = Shard(self._layout, 0, step, age, self._training.optimiser(self._layout, 0, step, in_worker=True))
        shard.keeps_last = self._checking
        return shard

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[SliceReport]:
        return self._worker.train(first, stop, schedule)

    def late_reports(self) -> Iterator[SliceReport]:
        return iter(())

    def reschedule(self, schedule: Schedule) -> None:
        raise AssertionError("one worker is never balanced")

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        return self._worker.evaluate(split, step)

    def validated(self, step: int, figure: float) -> None:
        self._store.shard.optimiser.validated(step, figure)

    def usage(self, step: int) -> list[dict[str, Any]]:
        return [self._store.shard.usage()]

    def look(self) -> None:
        """It has no other members."""

    def rest(self, seconds: float) -> None:
        time.sleep(seconds)
