"""Who computes which positions of a batch. This is only scheduling: any answer gives the same sum."""

import bisect
import itertools
from dataclasses import dataclass

from paceline.ps.ledger import Slice


@dataclass(frozen=True)
class Schedule:
    """Workers' shares, each set in force from its step on. Slices are cut between grains."""

    first_steps: tuple[int, ...]
    shares: tuple[tuple[float, ...], ...]
    grain: int = 1

    @classmethod
    def constant(cls, shares: tuple[float, ...], grain: int = 1) -> "Schedule":
        return cls((0,), (shares,), grain)

    def slice_of(self, worker: int, batch: Slice) -> Slice:
        """Return a worker's part of a whole batch, which may be empty."""
        shares = self.shares[bisect.bisect_right(self.first_steps, batch.step) - 1]
        running = [0.0, *itertools.accumulate(shares)]
        grains = -(-batch.size // self.grain)
        start, stop = (
            min(batch.size, round(grains * (running[edge] / running[-1])) * self.grain) for edge in (worker, worker + 1)
        )
        return Slice(batch.step, start, stop, batch.size)


def default_grain(batch: int) -> int:
    """At least 8 grains to a batch, so that 8 workers can share it, and of at most 128 rows."""
    return max(1, min(128, batch // 8))
