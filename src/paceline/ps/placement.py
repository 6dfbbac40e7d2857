"""Which server holds which copy of the state, and from where a job can go on after a halt. Pure bookkeeping."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Holder = TypeVar("Holder", bound=Hashable)


class Stand(NamedTuple):
    """Where a whole copy stands: every step before `beyond` is applied, but for the `gaps` of async."""

    beyond: int
    gaps: list[int]
    rows: int
    age: int


def portion_name(count: int, number: int) -> str:
    """Name one of the `count` portions into which a layout cuts the state."""
    return f"{number}/{count}"


@dataclass(frozen=True)
class Placement(Generic[Holder]):
    """Each portion's holders. Values are pulled from the first."""

    holders: tuple[tuple[Holder, ...], ...] = ()

    @classmethod
    def over(cls, servers: Sequence[Holder], replicas: int) -> "Placement[Holder]":
        count = len(servers)
        turns = range(min(replicas, count))
        return cls(tuple(tuple(servers[(number + turn) % count] for turn in turns) for number in range(count)))

    def names(self) -> list[str]:
        return [portion_name(len(self.holders), number) for number in range(len(self.holders))]

    def copies(self) -> list[tuple[Holder, str]]:
        return [(each, name) for name, holders in zip(self.names(), self.holders, strict=True) for each in holders]

    def primaries(self) -> list[tuple[Holder, str]]:
        return [(holders[0], name) for name, holders in zip(self.names(), self.holders, strict=True)]


@dataclass(frozen=True)
class Agreement(Generic[Holder]):
    """The job is level once the steps from `first` to `level`, and the `gaps`, are taken again. None applies twice."""

    placement: Placement[Holder]
    first: int
    level: int
    gaps: list[int]
    age: int
    leader: Holder | None  # the worker whose own tensors the others copy


def agree(
    servers: Mapping[Holder, Mapping[str, Stand]] | None, workers: Mapping[Holder, Stand] | None, allreduce: bool
) -> Agreement[Holder] | None:
    """Return None if some state is lost. `servers` or `workers` is None if that role holds nothing in this job."""
    placement = Placement[Holder]() if servers is None else _whole_placement(servers)
    leader = max(workers, key=lambda each: workers[each].beyond) if workers else None
    if placement is None or (workers is not None and leader is None):
        return None
    stands = [servers[holder][name] for holder, name in placement.copies()] if servers else []
    if allreduce:
        assert workers is not None and leader is not None  # noqa: PT018
        first = workers[leader].beyond
        # Workers step after the servers, and a server remembers the values of one step before.
        if any(not first <= each.beyond <= first + 1 for each in stands):
            return None
        stands.append(workers[leader])
    first, level = min(each.beyond for each in stands), max(each.beyond for each in stands)
    gaps = sorted({step for each in stands for step in each.gaps if step < first})
    return Agreement(placement, first, level, gaps, stands[0].age, leader)


def _whole_placement(servers: Mapping[Holder, Mapping[str, Stand]]) -> Placement[Holder] | None:
    """A move that was cut short leaves copies of two layouts, of which at least one is whole."""
    for count in sorted({int(name.partition("/")[2]) for held in servers.values() for name in held}):
        holders: list[tuple[Holder, ...]] = []
        for number in range(count):
            having = [server for server, held in servers.items() if portion_name(count, number) in held]
            holders.append(tuple(sorted(having, key=lambda server: [each[:1] for each in holders].count((server,)))))
        if all(holders):
            return Placement(tuple(holders))
    return None
