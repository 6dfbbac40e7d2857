"""A server's process: the copies of portions that it holds, each a `Server`. It holds no socket and no clock."""

from collections.abc import Callable, Iterator

from paceline.ps.server import Reply, Server
from paceline.ps.shard import Snapshot
from paceline.wire.message import BadMessage, Message, answering
from paceline.wire.sockets import refusal

_DONE = Message("done")


class Host:
    """`make` returns the server of a portion, given its number and the count of portions."""

    def __init__(self, make: Callable[[int, int], Server]) -> None:
        self._make, self._generation, self._last_order = make, 0, (0, 0)
        self.copies: dict[str, Server] = {}
        self.traffic_bytes = 0  # of the arrays in pulls, their answers and pushes
        self._snapshots: dict[str, tuple[int, Snapshot]] = {}

    def handle(self, peer: bytes, message: Message) -> Iterator[Reply]:
        try:
            reply = self._own_reply(message)
            if reply is None:
                self._count(message)
                for asker, answer in self.copies[message.get("portion", str)].handle(peer, message):
                    self._count(answer)
                    yield asker, answer
                return
        except BadMessage as error:
            reply = refusal(error)
        yield peer, answering(message, reply)

    def _count(self, message: Message) -> None:
        if message.kind in ("pull", "look up", "values", "push", "stride", "logits"):
            self.traffic_bytes += sum(array.nbytes for array in message.arrays.values())

    def _own_reply(self, message: Message) -> Message | None:
        if message.kind in ("read snapshot", "thaw"):  # A save goes on through any change of generation.
            return self._from_snapshot(message)
        generation = message.get("generation", int)
        if generation < self._generation:
            return Message("fenced")
        if message.fields.get("order") is True:  # A repeat or a straggler must not undo what came after it.
            if (order := (generation, message.get("ticket", int))) <= self._last_order:
                return Message("fenced")
            self._last_order = order
        if message.kind == "halt":
            self._generation = generation
            stands = {name: server.halt(generation) for name, server in self.copies.items()}
            return Message("halted", {"stands": {name: stand for name, stand in stands.items() if stand}})
        if message.kind == "keep":
            kept = message.get("portions", list)
            self.copies = {name: server for name, server in self.copies.items() if name in kept}
            return _DONE
        name = message.get("portion", str)
        if message.kind == "reset" and name not in self.copies:
            self.copies[name] = self._make(*map(int, name.split("/")))
        if name not in self.copies:
            return Message("fenced")
        if message.kind == "freeze":
            self._snapshots[name] = message.get("step", int), (snapshot := Snapshot(self.copies[name].shard))
            return Message("frozen", {"parts": len(snapshot)})
        return None

    def _from_snapshot(self, message: Message) -> Message:
        step = message.get("step", int)
        if message.kind == "thaw":
            self._snapshots = {name: each for name, each in self._snapshots.items() if each[0] != step}
            return _DONE
        frozen_at, snapshot = self._snapshots.get(message.get("portion", str), (None, None))
        if snapshot is None or frozen_at != step or not 0 <= message.get("number", int) < len(snapshot):
            raise BadMessage(f"There is no such part of the state after step {step}.")
        return Message("part", arrays=snapshot[message.get("number", int)].arrays())
