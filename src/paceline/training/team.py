"""What the driver asks of the workers and servers together, and the answer for one process."""

from collections.abc import Iterator
from typing import Any, Protocol

from paceline.ps.layout import Layout, Part
from paceline.ps.shard import Shard
from paceline.ps.store import LocalStore
from paceline.training.learning import Training
from paceline.training.metrics import Scores
from paceline.training.setup import Setup
from paceline.training.shares import Schedule
from paceline.training.worker import Report, Worker


class Team(Protocol):
    def reset(self, step: int, age: int) -> None:
        """Forget all parameters, and stand at `step`."""

    def load(self, part: Part) -> None: ...

    def dump(self, step: int, gradient: bool = False) -> Iterator[Part]:
        """Yield the whole state after `step`, from one moment; or in a check, that step's gradient."""

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report | None]:
        """Take these steps, and end once they are applied. None says that nothing has come for a while."""

    def reschedule(self, schedule: Schedule) -> None:
        """During `train`, pass on a schedule that is settled further."""

    def evaluate(self, split: str, step: int) -> Iterator[Scores]: ...

    def usage(self, step: int) -> list[dict[str, Any]]:
        """Return each server's ids, bytes and the staleness that it has seen."""


class LocalTeam:
    def __init__(self, setup: Setup, training: Training) -> None:
        self._layout, self._training, self._checking = Layout(training.spec, 1), training, setup.checking
        self._store = LocalStore(self._shard(0, 0))
        self.learner = training.learner(alone=not setup.checking)
        self._worker = Worker(setup, self.learner, self._store, 0)
        self.learner.warm_up()

    def close(self) -> None:
        self._worker.close()

    def reset(self, step: int, age: int) -> None:
        self._store.shard = self._shard(step, age)

    def load(self, part: Part) -> None:
        self._store.shard.load(part if not part.whole else self._layout.split(part)[0])

    def dump(self, step: int, gradient: bool = False) -> Iterator[Part]:
        return iter([self._store.shard.gradient()]) if gradient else self._store.shard.parts()

    def _shard(self, step: int, age: int) -> Shard:
        shard = Shard(self._layout, 0, step, age, self._training.optimiser(self._layout, 0, step, in_worker=True))
        shard.keeps_last = self._checking
        return shard

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report]:
        return self._worker.train(first, stop, schedule)

    def reschedule(self, schedule: Schedule) -> None:
        raise AssertionError("one worker is never balanced")

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        return self._worker.evaluate(split, step)

    def usage(self, step: int) -> list[dict[str, Any]]:
        return [self._store.shard.usage()]
