"""Who computes which positions of a batch. This is only scheduling: any answer gives the same sum."""

import bisect
import itertools
from dataclasses import dataclass, replace

from paceline.ps.ledger import Slice


@dataclass(frozen=True)
class Schedule:
    """The workers' shares of a batch, and the step from which each set applies. Slices are whole grains."""

    first_steps: tuple[int, ...]
    shares: tuple[tuple[float, ...], ...]
    grain: int = 1
    spare: int = 0  # So many rows at a batch's end join the last grain, and do not make one of their own.
    until: int | None = None  # From this step on, the shares are not yet decided.

    @classmethod
    def constant(cls, shares: tuple[float, ...], grain: int = 1, spare: int = 0) -> "Schedule":
        return cls((0,), (shares,), grain, spare)

    def settles(self, step: int) -> bool:
        return self.until is None or step < self.until

    def extended(self, shares: tuple[float, ...], until: int, done: int) -> "Schedule":
        """Return a schedule that also covers later steps, with these shares. Steps already covered do not change."""
        assert self.until is not None
        kept = max(0, bisect.bisect_right(self.first_steps, done) - 1)
        first_steps, every = self.first_steps[kept:], self.shares[kept:]
        if shares != every[-1]:
            first_steps, every = (*first_steps, self.until), (*every, shares)
        return replace(self, first_steps=first_steps, shares=every, until=until)

    def slice_of(self, worker: int, batch: Slice) -> Slice:
        """Return a worker's part of a whole batch, which may be empty."""
        shares = self.shares[bisect.bisect_right(self.first_steps, batch.step) - 1]
        running = [0.0, *itertools.accumulate(shares)]
        grains = max(1, -(-(batch.size - self.spare) // self.grain))
        edges = (round(grains * (running[edge] / running[-1])) for edge in (worker, worker + 1))
        start, stop = (batch.size if edge == grains else edge * self.grain for edge in edges)
        return Slice(batch.step, start, stop, batch.size)

    def grains_of(self, piece: Slice) -> list[Slice]:
        inner = range(piece.start + self.grain, min(piece.stop, piece.size - self.spare), self.grain)
        return [Slice(piece.step, *span, piece.size) for span in itertools.pairwise([piece.start, *inner, piece.stop])]


def default_grain(batch: int) -> int:
    """At least 8 grains to a batch, so that 8 workers can share it, and of at most 128 rows."""
    return max(1, min(128, batch // 8))
