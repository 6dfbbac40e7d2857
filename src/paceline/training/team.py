"""What the driver asks of the workers and servers together, and the answer for one process."""

from collections.abc import Iterator
from itertools import count
from typing import Any, Protocol

from paceline.ps.layout import Layout, Part
from paceline.ps.shard import Shard
from paceline.ps.store import LocalStore
from paceline.training.job import Job
from paceline.training.metrics import Scores
from paceline.training.setup import Setup
from paceline.training.shares import Schedule
from paceline.training.worker import Report, Worker


class Team(Protocol):
    def reset(self, step: int, age: int) -> None:
        """Forget all parameters, and stand at `step`."""

    def load(self, part: Part) -> None: ...

    def dump(self, step: int) -> Iterator[Part]:
        """Yield the whole state after `step`. Nobody is training, so it is from one moment."""

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report | None]:
        """Take these steps, and end once they are applied. None says that nothing has come for a while."""

    def evaluate(self, split: str, step: int) -> Iterator[Scores]: ...

    def usage(self, step: int) -> list[dict[str, Any]]:
        """Return each server's ids, bytes and the staleness that it has seen."""


class LocalTeam:
    def __init__(self, setup: Setup, job: Job) -> None:
        self._layout = Layout(job.spec, 1)
        self._store = LocalStore(Shard(self._layout, 0))
        self._worker = Worker(setup, job, self._store, 0)
        self._worker.warm_up()

    def close(self) -> None:
        self._worker.close()

    def reset(self, step: int, age: int) -> None:
        self._store.shard = Shard(self._layout, 0, step, age)

    def load(self, part: Part) -> None:
        self._store.shard.load(part)

    def dump(self, step: int) -> Iterator[Part]:
        numbers = count()
        while (part := self._store.shard.dump(next(numbers))) is not None:
            yield part

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report]:
        return self._worker.train(first, stop, schedule)

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        return self._worker.evaluate(split, step)

    def usage(self, step: int) -> list[dict[str, Any]]:
        return [self._store.shard.usage()]
