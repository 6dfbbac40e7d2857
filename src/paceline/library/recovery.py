"""The library's regroup, which follows a server's loss or arrival. It uses no socket and no clock.

It is a training job's regroup, with one difference. There, workers compute an unfinished step again. Here, clients send
their unanswered requests again, once the coordinator has told them which of their writes were applied.
"""

from typing import Any

from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.membership import Membership, Peer
from paceline.cluster.shard_copies import ShardCopies
from paceline.library.registry import Registry, ShardMap, predecessor
from paceline.ps.placement import Placement, ReplicaStatus, agree
from paceline.transport.message import Message


class TableCopies(ShardCopies):
    def __init__(self, membership: Membership, dispatcher: Dispatcher, replicas: int, registry: Registry) -> None:
        super().__init__(membership, dispatcher, replicas)
        self._registry, self._was_serving = registry, False
        self._pushes: list[dict[str, int]] = [{}]  # each shard's count of pushes to each table, when it last served

    def regroup(self) -> bool:
        """Serve the tables from the servers that are present. Return False if a shard has lost all of its copies.

        If it raises `MembershipChanged`, call it again.
        """
        servers, order = self._membership.present("server"), self._dispatcher.order
        if self._was_serving and any(all(each.gone for each in holders) for holders in self.placement.holders):
            return False  # Nobody is halted, so the other shards go on serving.
        statuses = self.halt(servers)
        if plan := agree(statuses, None, allreduce=False):
            # An interrupted move may leave a third copy, which no primary would keep up to date.
            self.placement = Placement(tuple(holders[: self._replicas] for holders in plan.placement.holders))
        elif self.placement.holders:
            return False
        if self._was_serving:
            self._catch_up(statuses)
        tables = self._open_tables()
        staying = [each for each in servers if not each.leaving]
        # Replicas stand in for a server whose replacement is starting, since that moves fewer rows than a new cut.
        if len(staying) >= len(self.placement.holders) or not self._membership.awaited:
            self.spread(staying, order("reset", rows=0, age=0, tables=tables))
        self.drop_other_copies()
        self._serve()
        self._dispatcher.progressed()
        return True

    def _catch_up(self, statuses: dict[Peer, dict[str, ReplicaStatus]]) -> None:
        """Relay the writes that a primary has applied and its replica has not."""
        for name, holders in zip(self.placement.names(), self.placement.holders, strict=True):
            steps = {each: statuses[each][name].beyond for each in holders}
            behind, ahead = min(steps, key=steps.__getitem__), max(steps, key=steps.__getitem__)
            for step in range(steps[behind], steps[ahead]):
                (write,) = self.ask_copies([(ahead, name)], self._dispatcher.order("read write", step))
                relayed = self._dispatcher.order("replicate", step, write.arrays, write=write.get("write", list))
                self.ask_copies([(behind, name)], relayed)

    def _open_tables(self) -> list[dict[str, Any]]:
        """Give every copy the same tables, and return them. Record what the shards applied while they last served."""
        tables, copies = self._registry.tables(), self.placement.copies()
        replies = self.ask_copies(copies, self._dispatcher.order("open tables", tables=tables))
        if self._was_serving:
            primaries = set(self.placement.primaries())
            opened = [reply for copy, reply in zip(copies, replies, strict=True) if copy in primaries]
            self._registry.record_applied([each.get("next_requests", dict) for each in opened])
            self._pushes, self._was_serving = [each.get("pushes", dict) for each in opened] or [{}], False
        return tables

    def _serve(self) -> None:
        orders: list[tuple[Peer, Message]] = []
        for number, (name, holders) in enumerate(zip(self.placement.names(), self.placement.holders, strict=True)):
            pushes = self._pushes[predecessor(number, len(self._pushes))]
            for server in holders:
                partner = next((each.details["address"] for each in holders if each is not server), None)
                orders.append((server, self._dispatcher.order("serve", shard=name, partner=partner, pushes=pushes)))
        self._dispatcher.ask(orders)
        primaries = [(each.details["address"], each.name) for each, _ in self.placement.primaries()]
        self._registry.shard_map, self._was_serving = ShardMap(self._dispatcher.generation, primaries), True
