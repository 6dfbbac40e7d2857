"""The coordinator's handle on the copies of the shards. Training and the client library both recover through it."""

from collections import Counter
from collections.abc import Sequence

from paceline.cluster.dispatcher import Dispatcher, Question
from paceline.cluster.membership import Membership, Peer
from paceline.ps.placement import Placement, ReplicaStatus
from paceline.transport.message import Message
from paceline.transport.sockets import PeerTimeout

Copy = tuple[Peer, str]  # a server, and the name of a shard that it holds


class ShardCopies:
    """Recovery trusts a copy only once it is sealed, that is, marked as fully loaded."""

    def __init__(self, membership: Membership, dispatcher: Dispatcher, replicas: int) -> None:
        self._membership, self._dispatcher, self._replicas = membership, dispatcher, replicas
        self.placement = Placement[Peer]()

    def ask_copies(self, copies: Sequence[Copy], message: Message) -> list[Message]:
        return self._dispatcher.ask(for_copies(copies, message))

    def halt(self, members: list[Peer]) -> dict[Peer, dict[str, ReplicaStatus]]:
        """Stop these members under a new generation. Return the progress of each one's sealed copies, by name."""
        self._membership.broken = self._membership.changed = False
        self._dispatcher.generation += 1
        replies = self._dispatcher.ask_all(members, self._dispatcher.order("halt"))
        return {
            peer: {name: ReplicaStatus(*each) for name, each in reply.get("statuses", dict).items()}
            for peer, reply in zip(members, replies, strict=True)
        }

    def move(self, servers: list[Peer], reset: Message) -> bool:
        """Call `spread`, unless these are the servers that hold the shards already. Return whether it was called."""
        if set(servers) == {server for server, _ in self.placement.copies()}:
            return False
        self.spread(servers, reset)
        return True

    def spread(self, servers: list[Peer], reset: Message) -> None:
        """Cut one shard for each of these servers, and give every shard its copies.

        `reset` is the order that creates an empty copy. The old copies stay until `drop_other_copies`.
        """
        old, new = self.placement, self._spread_over(servers, self.placement)
        fresh = [copy for copy in new.copies() if copy not in old.copies()]
        self.ask_copies(fresh, reset)
        is_recut = len(old.holders) != len(new.holders)
        routes = {source: [each for each in fresh if is_recut or each[1] == source[1]] for source in old.primaries()}
        self._transfer(
            {source: each for source, each in routes.items() if each}, len(new.holders), reset.get("step", int)
        )
        self.ask_copies(fresh, self._dispatcher.order("seal"))
        self.placement = new

    def drop_other_copies(self) -> None:
        copies, servers = self.placement.copies(), self._membership.present("server")
        kept = [[name for holder, name in copies if holder is server] for server in servers]
        self._dispatcher.ask(
            [(server, self._dispatcher.order("keep", shards=own)) for server, own in zip(servers, kept, strict=True)]
        )

    def _spread_over(self, servers: list[Peer], previous: Placement[Peer] | None = None) -> Placement[Peer]:
        return Placement.over(servers, self._replicas, lambda each: each.details["host"], previous)

    def _transfer(self, routes: dict[Copy, list[Copy]], shards: int, step: int) -> None:
        """In each round every source sends one part straight to its targets, who confirm it before the next."""
        dispatcher, expected = self._dispatcher, Counter[Peer]()
        self.ask_copies(list(routes), dispatcher.order("reach", step))
        number = 0
        while routes:
            orders = []
            for (server, name), targets in routes.items():
                places = [[None if each is server else each.details["address"], own] for each, own in targets]
                fields = {"shard": name, "number": number, "count": shards, "targets": places}
                orders.append((server, dispatcher.order("send part", step, None, **fields)))
            sent = {
                source: each for source, each in zip(routes, dispatcher.ask(orders), strict=True) if each.kind == "sent"
            }
            receivers = [routes[source][at][0] for source, each in sent.items() for at in each.get("targets", list)]
            expected.update(receivers)
            routes, number = {source: routes[source] for source in sent}, number + 1
            try:
                dispatcher.ask(
                    [
                        (each, dispatcher.order("await transfers", parts=expected[each]))
                        for each in dict.fromkeys(receivers)
                    ]
                )
            except PeerTimeout as error:
                raise PeerTimeout(
                    f"{error} It was waiting for rows from other servers, so check that the servers reach each "
                    "other at the addresses in cluster.json."
                ) from None


def for_copies(copies: Sequence[Copy], message: Message) -> list[Question]:
    return [(each, Message(message.kind, {**message.fields, "shard": name}, message.arrays)) for each, name in copies]
