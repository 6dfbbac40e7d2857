"""Keeping a run's `Schedule` up to date as the workers' speeds and number change."""

from statistics import fmean

from paceline.trainer.balance import Balancer
from paceline.trainer.costs import effort_in
from paceline.trainer.executor import Executor
from paceline.trainer.folder import RunFolder
from paceline.trainer.setup import Setup
from paceline.trainer.slicing import Schedule
from paceline.trainer.worker import SliceReport


class SliceScheduler:
    def __init__(self, setup: Setup, executor: Executor) -> None:
        self._setup, self._executor = setup, executor
        self._shares: dict[int, float] = {}  # by each worker's index, as multiples of the mean
        self._balancer: Balancer | None = None

    def restart(self, step: int) -> None:
        """The workers may have changed. Each starts from its last share, and a new one from the mean."""
        settings, executor = self._setup.settings, self._executor
        if not self._shares:
            given = (
                settings.shares or (executor.partition["speeds"] if executor.partition else settings.speeds) or (1.0,)
            )
            self._shares = {index: share / fmean(given) for index, share in enumerate(given)}
        self._fixed = self._setup.schedule(tuple(self._shares.get(index) or 1.0 for index in executor.workers))
        self._balancer = None
        if settings.balance and len(executor.workers) > 1 and settings.slack is not None:
            lead = settings.slack + self._setup.features.get("read_ahead", 0)
            self._balancer = Balancer(self._fixed, min(settings.batch, self._setup.plan().rows), step, lead)

    @property
    def schedule(self) -> Schedule:
        return self._balancer.schedule if self._balancer else self._fixed

    def observe(self, completed: list[list[SliceReport]], step: int) -> None:
        if (balancer := self._balancer) is None or completed[0][0].claimed:
            return
        before = balancer.schedule
        for reports in completed:
            balancer.observe(map(effort_in, reports))
        if balancer.renew(step):
            self._executor.reschedule(balancer.schedule)
            if (shares := balancer.schedule.shares[-1]) != before.shares[-1]:
                self._shares |= {
                    index: share / fmean(shares) for index, share in zip(self._executor.workers, shares, strict=True)
                }
                parts, emulated = [round(each / sum(shares), 4) for each in shares], bool(self._setup.settings.slowdown)
                RunFolder(self._setup.folder).record_event(
                    "rebalance", step=before.until, workers=self._executor.workers, shares=parts, emulated=emulated
                )
