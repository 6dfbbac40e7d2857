"""Which servers hold each shard, and the step from which a job can continue after a failure."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Holder = TypeVar("Holder", bound=Hashable)


class ReplicaStatus(NamedTuple):
    """The progress of a complete copy of a shard.

    It has applied every step before `beyond`, except those in `gaps`, which only asynchronous training leaves.
    """

    beyond: int
    gaps: list[int]
    rows: int
    age: int
    earliest: int = 0  # It can still give the values from before this step, and before every later one.


def shard_name(count: int, number: int) -> str:
    """Return the name of shard `number` in a model that is split into `count` shards, such as "0/4"."""
    return f"{number}/{count}"


def parse_shard_name(name: str) -> tuple[int, int]:
    """Return a shard's number, and the count of shards."""
    number, _, count = name.partition("/")
    return int(number), int(count)


@dataclass(frozen=True)
class Placement(Generic[Holder]):
    """The servers that hold each shard. The first is the primary, from which values are pulled."""

    holders: tuple[tuple[Holder, ...], ...] = ()

    @classmethod
    def over(
        cls,
        servers: Sequence[Holder],
        replicas: int,
        machine: Callable[[Holder], Hashable] = lambda _: None,
        previous: "Placement[Holder] | None" = None,
    ) -> "Placement[Holder]":
        """Cut one shard for each server, and put its copies on different machines as far as there are any.

        The load is as even as that allows. Copies stay where they were in `previous`, unless it would be less even.
        """
        machines, replicas = {each: machine(each) for each in servers}, min(replicas, len(servers))
        holders = _filled([[each] for each in servers], replicas, machines)
        if previous is not None and len(previous.holders) == len(servers):
            kept = _filled([_kept(each, replicas, machines) for each in previous.holders], replicas, machines)
            if len(_loads(kept)) == len(servers) and _loads(kept) <= _loads(holders):
                holders = kept
        return cls(_primaries_first(holders))

    def names(self) -> list[str]:
        return [shard_name(len(self.holders), number) for number in range(len(self.holders))]

    def copies(self) -> list[tuple[Holder, str]]:
        return [(each, name) for name, holders in zip(self.names(), self.holders, strict=True) for each in holders]

    def primaries(self) -> list[tuple[Holder, str]]:
        return [(holders[0], name) for name, holders in zip(self.names(), self.holders, strict=True)]


@dataclass(frozen=True)
class RecoveryPlan(Generic[Holder]):
    """How to bring every copy to the same step: repeat the steps from `first` to `level`, and the `gaps`.

    A copy ignores the steps that it has already applied.
    """

    placement: Placement[Holder]
    first: int
    level: int
    gaps: list[int]
    age: int
    leader: Holder | None  # the worker whose own tensors the others copy


def agree(
    servers: Mapping[Holder, Mapping[str, ReplicaStatus]] | None,
    workers: Mapping[Holder, ReplicaStatus] | None,
    allreduce: bool,
    is_sync: bool = False,
) -> RecoveryPlan[Holder] | None:
    """Plan a recovery from the members' statuses, or return None if some state is lost.

    `servers` or `workers` is None if that role holds no parameters in this job. If it `is_sync`, a step that is
    repeated must be computed from the same values as before.
    """
    placement = Placement[Holder]() if servers is None else _whole_placement(servers)
    leader = max(workers, key=lambda each: workers[each].beyond) if workers else None
    if placement is None or (workers is not None and leader is None):
        return None
    statuses = [servers[holder][name] for holder, name in placement.copies()] if servers else []
    if allreduce:
        assert workers is not None and leader is not None  # noqa: PT018
        first = workers[leader].beyond
        # Workers step after the servers, and a server remembers the values of one step before.
        if any(not first <= each.beyond <= first + 1 for each in statuses):
            return None
        statuses.append(workers[leader])
    first, level = min(each.beyond for each in statuses), max(each.beyond for each in statuses)
    if is_sync and any(each.earliest > first for each in statuses):  # As of a copy that has only just been loaded.
        return None
    gaps = sorted({step for each in statuses for step in each.gaps if step < first})
    return RecoveryPlan(placement, first, level, gaps, statuses[0].age, leader)


def _whole_placement(servers: Mapping[Holder, Mapping[str, ReplicaStatus]]) -> Placement[Holder] | None:
    """Find a full set of shards. An interrupted move leaves copies of two layouts, at least one of them complete."""
    for count in sorted({parse_shard_name(name)[1] for held in servers.values() for name in held}):
        names = [shard_name(count, number) for number in range(count)]
        holders = [[server for server, held in servers.items() if name in held] for name in names]
        if all(holders):
            return Placement(_primaries_first(holders))
    return None


def _allowed(holders: Sequence[Holder], machines: Mapping[Holder, Hashable]) -> list[Holder]:
    """Return the servers that may take a shard's next copy: on a machine that has none, if there is one."""
    used, others = {machines[each] for each in holders}, [each for each in machines if each not in holders]
    return [each for each in others if machines[each] not in used] or others


def _kept(holders: Sequence[Holder], replicas: int, machines: Mapping[Holder, Hashable]) -> list[Holder]:
    kept: list[Holder] = []
    for each in holders:
        kept += [each] if len(kept) < replicas and each in _allowed(kept, machines) else []
    return kept


def _filled(holders: list[list[Holder]], replicas: int, machines: Mapping[Holder, Hashable]) -> list[list[Holder]]:
    """Add the copies that are missing. Among equals, a shard takes the next server after its own number."""
    places = {server: place for place, server in enumerate(machines)}
    for copies in range(replicas):
        short = {number: own for number, own in enumerate(holders) if len(own) == copies}
        choices = [
            sorted(_allowed(own, machines), key=lambda each: (places[each] - number) % len(places))
            for number, own in short.items()
        ]
        load = Counter(each for own in holders for each in own)
        for own, server in zip(short.values(), _balanced(choices, load), strict=True):
            own.append(server)
    return holders


def _loads(holders: list[list[Holder]]) -> list[int]:
    return sorted(Counter(each for own in holders for each in own).values(), reverse=True)


def _primaries_first(holders: list[list[Holder]]) -> tuple[tuple[Holder, ...], ...]:
    primaries = zip(_balanced(holders, Counter()), holders, strict=True)
    return tuple((first, *(each for each in own if each != first)) for first, own in primaries)


def _balanced(choices: list[list[Holder]], load: Counter[Holder]) -> list[Holder]:
    """Pick a server from each list, so that the load is as even as it can be.

    Each pick goes to the lightest server that it can reach, if need be by shifting earlier picks to others in their
    own lists. Picking greedily could leave the last lists with only heavy servers.
    """
    picks: dict[int, Holder] = {}
    picked: dict[Holder, list[int]] = {server: [] for own in choices for server in own}
    for number in range(len(choices)):
        lightest, queue, reached_by = min(load[each] for each in picked), deque([number]), dict[Holder, int]()
        while queue and not any(load[each] == lightest for each in reached_by):
            for server in choices[chooser := queue.popleft()]:
                if server not in reached_by:
                    reached_by[server] = chooser
                    queue += picked[server]
        server = min(reached_by, key=load.__getitem__)
        load[server] += 1
        while (chooser := reached_by[server]) != number:
            picked[server].append(chooser)
            picks[chooser], server = server, picks[chooser]
            picked[server].remove(chooser)
        picks[number] = server
        picked[server].append(number)
    return [picks[number] for number in range(len(choices))]
