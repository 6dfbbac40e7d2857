"""The schedule of a run: whose share is what, among the workers of the moment."""

from statistics import fmean

from paceline.training.balance import Balancer
from paceline.training.costs import effort_in
from paceline.training.folder import RunFolder
from paceline.training.setup import Setup
from paceline.training.shares import Schedule
from paceline.training.team import Team
from paceline.training.worker import Report


class Pacing:
    def __init__(self, setup: Setup, team: Team) -> None:
        self._setup, self._team = setup, team
        self._shares: dict[int, float] = {}  # by each worker's index, as multiples of the mean
        self._balancer: Balancer | None = None

    def restart(self, step: int) -> None:
        """The workers may have changed. Each starts from its last share, and a new one from the mean."""
        settings, team = self._setup.settings, self._team
        if not self._shares:
            given = settings.shares or (team.partition["speeds"] if team.partition else settings.speeds) or (1.0,)
            self._shares = {index: share / fmean(given) for index, share in enumerate(given)}
        self._fixed = self._setup.schedule(tuple(self._shares.get(index) or 1.0 for index in team.workers))
        self._balancer = None
        if settings.balance and len(team.workers) > 1 and settings.slack is not None:
            self._balancer = Balancer(self._fixed, min(settings.batch, self._setup.plan().rows), step, settings.slack)

    @property
    def schedule(self) -> Schedule:
        return self._balancer.schedule if self._balancer else self._fixed

    def observe(self, completed: list[list[Report]], step: int) -> None:
        if (balancer := self._balancer) is None or completed[0][0].claimed:
            return
        before = balancer.schedule
        for reports in completed:
            balancer.observe(map(effort_in, reports))
        if balancer.renew(step):
            self._team.reschedule(balancer.schedule)
            if (shares := balancer.schedule.shares[-1]) != before.shares[-1]:
                self._shares |= {
                    index: share / fmean(shares) for index, share in zip(self._team.workers, shares, strict=True)
                }
                parts, emulated = [round(each / sum(shares), 4) for each in shares], bool(self._setup.settings.slowdown)
                RunFolder(self._setup.folder).record_event(
                    "rebalance", step=before.until, workers=self._team.workers, shares=parts, emulated=emulated
                )
