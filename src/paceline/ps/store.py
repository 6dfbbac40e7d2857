"""The interface through which a worker reads and updates parameters, and its one-process implementation."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from paceline.arrays import Array, Floats, Ids
from paceline.ps.layout import Values
from paceline.ps.ledger import Slice
from paceline.ps.peers import ALONE, Peers
from paceline.ps.shard import Contribution, Shard

Costs = defaultdict[str, float]  # Running totals by name: seconds, bytes, and counts.
# Returns the next slice and its ids, if they have been read by now. Stores call it as late as possible.
NextSlice = Callable[[], tuple[Slice, Mapping[str, Ids]] | None]


class Store(Protocol):
    """For each slice, a worker calls `request`, `receive`, `push` once for each gradient, and `commit`.

    Scoring only calls the first two. Methods that have a body here are optional for subclasses.
    """

    everyone_steps: bool  # Whether a worker with no rows in a step must still go through it.
    takes_step_blocks: bool = False  # Whether a slice goes through request, submit and commit instead.
    costs: Costs
    peers: Peers = ALONE
    lockstep: bool = False  # Whether a worker with no rows must still run the model. See `ModelSpec.lockstep`.

    def claim(self, stop: int) -> int | None:
        """Under async, return a step before `stop` that nobody else has taken, if one is left."""
        raise AssertionError("async keeps everything on servers")

    def claim_step_blocks(self, first: int, count: int) -> Iterator[int]:
        """Yield numbers that nobody else has taken, among the `count` step blocks that start at step `first`."""
        raise AssertionError("it takes no step blocks")

    def submit(self, rows: Mapping[str, Array]) -> Callable[[], Floats]:
        """Hand over a step block's parsed rows. After the commit, the result waits for their logits."""
        raise AssertionError("it takes no step blocks")

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        """Ask for the values once the slice may be computed. Each table's ids are distinct."""

    def prefetch(self, coming: NextSlice) -> None:
        """Offer this worker's slice of the next step, so that the request for it can leave with the gradients."""
        return None

    def receive(self) -> Values: ...

    def look_up(self, name: str, ids: Ids) -> Floats:
        """After `receive`, return more rows of a table."""

    def sight(self, name: str, sightings: Array) -> None:
        """Report how many rows contain each requested id, for a table that admits ids by count. Call before `push`."""

    def push(self, name: str, sums: Array, ids: Ids | None = None) -> None:
        """Submit a gradient, which the store then owns. A table's is for the ids requested, or for these `ids`."""

    def count(self, count: float) -> None:
        """Say how many terms the slice's loss sums, if that is not its rows. The step divides by all slices' counts.

        The step is skipped if they add up to 0, or if any is NaN.
        """
        raise AssertionError("its models count rows")

    def update(self, rows: int, purpose: int) -> None:
        """Sum and apply what has been pushed, without ending the step. After that, `commit` only ends it.

        Every worker must give the same `purpose`.
        """
        raise AssertionError("servers apply whole steps")

    def figures(self) -> list[dict[str, Any]]:
        """Return the latest `Shard.figures` that each shard has told."""
        return []

    def commit_tables(self, rows: int) -> None:
        """Say that only dense gradients are still to come, so that the tables can be stepped meanwhile."""
        return None

    def commit(self, rows: int) -> None:
        """Finish the slice. `rows` is the number of its rows that were not skipped."""


def computing_clock(store: Store) -> float:
    """Return a clock reading that leaves out the time spent communicating and waiting."""
    return time.perf_counter() - store.costs["communication_seconds"] - store.costs["wait_seconds"]


class LocalStore(Store):
    everyone_steps = False

    def __init__(self, shard: Shard) -> None:
        self.shard, self.costs = shard, Costs(float)
        self._piece, self._contribution = Slice(0, 0, 0, 0), Contribution()
        self._has_updated = False
        self.before_stepping: Callable[[], None] = lambda: None

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        self._piece, self._contribution = piece, Contribution(ids=dict(ids))
        self._has_updated = False

    def receive(self) -> Values:
        shapes, optimiser = self.shard.spec.dense, self.shard.optimiser
        values = optimiser.values() if self._piece.size else optimiser.values() | optimiser.averages()
        dense = {name: flat.reshape(shapes[name]) for name, flat in values.items()}
        return Values(dense, self.shard.table_rows(self._contribution.ids))

    def look_up(self, name: str, ids: Ids) -> Floats:
        return self.shard.tables[name].read(ids)

    def sight(self, name: str, sightings: Array) -> None:
        self._contribution.sightings[name] = sightings

    def push(self, name: str, sums: Array, ids: Ids | None = None) -> None:
        self._contribution.sums[name] = sums
        if ids is not None:
            self._contribution.ids[name] = ids

    def count(self, count: float) -> None:
        self._contribution.count = count

    def update(self, rows: int, purpose: int) -> None:
        contribution, self._contribution, self._has_updated = self._contribution, Contribution(), True
        contribution.rows = rows
        self.shard.update(contribution)

    def figures(self) -> list[dict[str, Any]]:
        return [self.shard.figures()]

    def commit(self, rows: int) -> None:
        if self._has_updated:
            self.shard.note_steps(1, rows)
            return
        self._contribution.rows = rows
        self.before_stepping()
        self.shard.push(self._piece, self._contribution)
