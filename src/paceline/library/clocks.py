"""A clock for users' loops. Pure bookkeeping, with no sockets and no time."""

from dataclasses import dataclass, field

from paceline.transport.message import BadMessage


@dataclass
class ClockState:
    """A worker may begin step t once every unfinished worker has completed t - staleness steps."""

    name: str
    workers: int
    staleness: int
    steps: dict[int, int] = field(default_factory=dict)
    holders: dict[int, str] = field(default_factory=dict)
    finished: set[int] = field(default_factory=set)

    def join(self, worker: int, client: str, workers: int, staleness: int) -> int:
        """Return the steps that the worker has completed, so that a restarted one goes on from there."""
        for setting, has, asked in (("workers", self.workers, workers), ("staleness", self.staleness, staleness)):
            if has != asked:
                raise BadMessage(f"The clock {self.name!r} runs with {setting}={has}, not {asked}.")
        if not 0 <= worker < workers:
            raise BadMessage(f"The clock {self.name!r} has no worker {worker}.")
        self.holders[worker] = client
        self.finished.discard(worker)
        return self.steps.setdefault(worker, 0)

    def complete(self, worker: int, client: str, steps: int) -> None:
        if self.holders.get(worker) != client:
            raise BadMessage(f"Another client has joined {self.name!r} as worker {worker}. Give each its own number.")
        self.steps[worker] = max(self.steps[worker], steps)

    def behind(self, step: int) -> list[int]:
        """Return the workers that must catch up before anyone begins this step."""
        unfinished = (worker for worker in range(self.workers) if worker not in self.finished)
        return [worker for worker in unfinished if self.steps.get(worker, 0) < step - self.staleness]

    def describe_worker(self, worker: int) -> str:
        where = f"has completed {self.steps[worker]} steps" if worker in self.steps else "has not joined"
        return f"worker {worker} of the clock {self.name!r} {where}"
