"""What the step loop asks of the parameters' home, and the answer for one process."""

from collections.abc import Mapping
from typing import Protocol

from paceline.arrays import Array, Ids
from paceline.ps.layout import Values
from paceline.ps.ledger import Slice
from paceline.ps.shard import Contribution, Shard


class Store(Protocol):
    """A slice goes through request, receive, push for each gradient, then commit. Scoring stops at receive."""

    communication_seconds: float
    wait_seconds: float
    gradient_bytes: int

    def claim(self, stop: int) -> int | None:
        """Under async, return a step before `stop` that nobody else has taken, if one is left."""

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        """Ask for the values once the slice may be computed. Each table's ids are distinct."""

    def receive(self) -> Values: ...

    def push(self, name: str, sums: Array) -> None:
        """Hand over a gradient, summed over the slice's rows. The caller must not change it afterwards."""

    def commit(self, rows: int) -> None:
        """Close the slice, which had this many good rows."""


class LocalStore:
    communication_seconds = wait_seconds = 0.0
    gradient_bytes = 0

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self._piece, self._contribution = Slice(0, 0, 0, 0), Contribution()

    def claim(self, stop: int) -> int | None:
        raise AssertionError("async always has a server")

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        self._piece, self._contribution = piece, Contribution(ids=dict(ids))

    def receive(self) -> Values:
        shapes = self.shard.spec.dense
        dense = {name: flat.reshape(shapes[name]) for name, flat in self.shard.dense_values().items()}
        return Values(dense, self.shard.table_rows(self._contribution.ids))

    def push(self, name: str, sums: Array) -> None:
        self._contribution.sums[name] = sums

    def commit(self, rows: int) -> None:
        self._contribution.rows = rows
        self.shard.push(self._piece, self._contribution)
