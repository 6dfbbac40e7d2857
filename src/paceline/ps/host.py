"""The shard copies that one server process holds, and the routing of messages to them.

It uses no socket and no clock, so tests can deliver messages in any order.
"""

from collections.abc import Callable, Iterator

from paceline.ps.files import CheckpointFiles
from paceline.ps.layout import Layout, Part
from paceline.ps.placement import parse_shard_name
from paceline.ps.server import Reply, Server
from paceline.ps.snapshots import Snapshots
from paceline.ps.transfers import Arrivals, Outbox
from paceline.transport.message import DONE, BadMessage, Message, answering
from paceline.transport.sockets import refusal

_FENCED = Message("fenced")


class ShardHost:
    """`make(number, count)` returns an empty copy of a shard. `layout(count)` says what each shard owns."""

    def __init__(
        self,
        make: Callable[[int, int], Server],
        layout: Callable[[int], Layout],
        files: CheckpointFiles,
        outbox: Outbox,
    ) -> None:
        self._make, self._layout, self._files, self._outbox = make, layout, files, outbox
        self._generation, self._last_order = 0, (0, 0)
        self.copies: dict[str, Server] = {}
        self.traffic_bytes = 0  # of the arrays in pulls, their answers and pushes
        self._snapshots, self._arrivals = Snapshots(files), Arrivals()

    def handle(self, peer: bytes, message: Message) -> Iterator[Reply]:
        try:
            if message.kind in Snapshots.QUESTIONS:  # A save continues when the generation changes.
                yield peer, answering(message, self._snapshots.answer(message))
            elif message.kind == "transfer":  # Its sender reads no answer.
                self._receive(message)
                yield from self._arrivals.confirmation()
            elif self._is_stale(message):
                yield peer, answering(message, _FENCED)
            elif message.kind == "await transfers":
                self._arrivals.expect(peer, message)
                yield from self._arrivals.confirmation()
            elif reply := self._own_reply(message):
                yield peer, answering(message, reply)
            else:
                self._count(message)
                for recipient, answer in self.copies[message.get("shard", str)].handle(peer, message):
                    self._count(answer)
                    yield recipient, answer
        except BadMessage as error:
            yield peer, answering(message, refusal(error))

    def _count(self, message: Message) -> None:
        if message.kind in ("pull", "look up", "values", "push", "step_block", "logits"):
            self.traffic_bytes += sum(array.nbytes for array in message.arrays.values())

    def _is_stale(self, message: Message) -> bool:
        generation = message.get("generation", int)
        if generation < self._generation:
            return True
        if message.fields.get("order") is True:  # A repeated or late order must not undo later ones.
            if (order := (generation, message.get("ticket", int))) <= self._last_order:
                return True
            self._last_order = order
        return False

    def _own_reply(self, message: Message) -> Message | None:
        if message.kind == "halt":
            self._generation, self._arrivals = message.get("generation", int), Arrivals()
            self._outbox.close()
            statuses = {name: server.halt(self._generation) for name, server in self.copies.items()}
            return Message("halted", {"statuses": {name: status for name, status in statuses.items() if status}})
        if message.kind == "keep":
            kept = message.get("shards", list)
            self.copies = {name: server for name, server in self.copies.items() if name in kept}
            self._outbox.close()
            return DONE
        if message.kind == "load file":
            return self._load_file(message)
        name = message.get("shard", str)
        if message.kind == "reset" and name not in self.copies:
            self.copies[name] = self._make(*parse_shard_name(name))
        if name not in self.copies:
            return _FENCED
        if message.kind == "freeze":
            return self._snapshots.freeze(message, self.copies[name].shard)
        return self._send_part(name, message) if message.kind == "send part" else None

    def _load_file(self, order: Message) -> Message:
        """Read and verify one file of a checkpoint, and load it into the shards that the order names, if any."""
        shards = order.get("shards", list)
        if not all(name in self.copies for name in shards):
            return _FENCED
        part = self._files.read(order.get("checkpoint", str), order.get("file", str), order.get("sha256", str))
        if part is None:
            return Message("no storage")
        shares = self._layout(parse_shard_name(shards[0])[1]).split(part) if shards else []
        for name in shards:
            self._ask(name, Message("load", {"step": 0}, shares[parse_shard_name(name)[0]].arrays()))
        return DONE

    def _send_part(self, source: str, order: Message) -> Message:
        """Send a shard's next part to its new owners. The reply lists the targets that were sent something."""
        number, targets = order.get("number", int), order.get("targets", list)
        dumped = self._ask(source, Message("dump", {"step": order.get("step", int), "number": number}))
        if dumped.kind == "done":
            return DONE
        shares = self._layout(order.get("count", int)).split(Part.from_arrays(dict(dumped.arrays)))
        sent = []
        for place, (address, name) in enumerate(targets):
            arrays = shares[parse_shard_name(name)[0]].arrays()
            if arrays:
                fields = {"generation": self._generation, "shard": name, "source": source, "number": number}
                if address is None:
                    self._receive(Message("transfer", fields, arrays))
                else:
                    self._outbox.send(address, Message("transfer", fields, arrays))
                sent.append(place)
        return Message("sent", {"targets": sent})

    def _receive(self, transfer: Message) -> None:
        name = transfer.get("shard", str)
        is_current = transfer.get("generation", int) == self._generation and name in self.copies
        if is_current and self._arrivals.is_new(transfer):
            self._ask(name, Message("load", {"step": 0}, transfer.arrays))
            self._arrivals.add(transfer)

    def _ask(self, name: str, question: Message) -> Message:
        """Call a local copy directly. Training is paused, so it answers at once."""
        fields = {**question.fields, "generation": self._generation}
        ((_, reply),) = self.copies[name].handle(b"", Message(question.kind, fields, question.arrays))
        if reply.kind not in ("done", "part"):
            raise BadMessage(f"Shard {name} cannot {question.kind} a part: {reply.fields.get('reason', reply.kind)}")
        return reply
