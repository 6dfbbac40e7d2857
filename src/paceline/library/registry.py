"""What the coordinator knows: the servers, the tables and the clocks. It takes the time as an argument."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from paceline.library.clocks import ClockState
from paceline.library.definition import Definition
from paceline.library.server import MAX_CLIENTS, MAX_TABLES
from paceline.transport.message import DONE, BadMessage, Message
from paceline.transport.sockets import refusal

MAX_CLOCK_WORKERS = 1 << 16

_MAX_WAITING = 1 << 16  # A question that is dropped gets asked again.


@dataclass(frozen=True)
class ShardMap:
    generation: int
    primaries: list[tuple[str, str]]  # the address and the name of the server that answers for each shard


def predecessor(shard: int, former_count: int) -> int:
    """Return the shard whose count of pushes this one continues after a regroup. A new shard continues shard 0's."""
    return shard if shard < former_count else 0


@dataclass
class _TableEntry:
    definition: Definition
    creator: str
    ready: bool
    lease_ends: float = 0.0
    filled: int = 0


class Registry:
    """Every request may be repeated. One that must wait is answered "pending" now, and in full when it can be."""

    def __init__(self) -> None:
        self.shard_map = ShardMap(0, [])
        self._applied: dict[str, tuple[int, list[int]]] = {}  # by client: a generation, and each shard's next request
        self._tables: dict[str, _TableEntry] = {}
        self._clocks: dict[str, ClockState] = {}
        self._attempts = count(1)
        self._waiting: dict[tuple[bytes, int], Message] = {}

    def tables(self) -> list[dict[str, Any]]:
        return [entry.definition.describe() for entry in self._tables.values()]

    def record_applied(self, next_requests: list[dict[str, int]]) -> None:
        """Remember how far each shard got with each client's requests, in the generation that has just ended."""
        for client in set().union(*next_requests):
            self._applied.pop(client, None)
            self._applied[client] = self.shard_map.generation, [each.get(client, 0) for each in next_requests]
        self._applied = dict(list(self._applied.items())[-MAX_CLIENTS:])

    def handle(self, peer: bytes, message: Message, now: float) -> Iterator[tuple[bytes, Message]]:
        if message.kind == "probe":
            yield peer, Message("probe", message.fields)
            return
        number = message.fields.get("number")
        key = peer, number if type(number) is int else -1
        self._waiting.pop(key, None)
        reply = self._answer(message, now)
        yield peer, _numbered(reply, key[1])
        for (asker, asked), question in list(self._waiting.items()):
            # With no time given, no lease is granted: whoever asked may be gone by now.
            if (answer := self._answer(question, None)).kind != "pending":
                del self._waiting[asker, asked]
                yield asker, _numbered(answer, asked)
        if reply.kind == "pending" and len(self._waiting) < _MAX_WAITING:
            self._waiting[key] = message

    def _answer(self, message: Message, now: float | None) -> Message:
        try:
            if message.kind == "register":
                generation, applied = self._applied.get(message.get("client", str), (0, []))
                is_current = generation == message.get("generation", int)
                return Message("shard_map", vars(self.shard_map) | {"applied": applied if is_current else []})
            if message.kind == "list":
                ready = [entry.definition.describe() for entry in self._tables.values() if entry.ready]
                return Message("tables", {"tables": ready})
            if message.kind == "open":
                return self._open(message, now)
            if message.kind in ("filling", "filled", "abandon"):
                return self._fill(message, now or 0.0)
            if message.kind in ("join", "tick", "finish"):
                return self._clock(message)
            raise BadMessage(f"The coordinator does not know the message {message.kind!r:.60}.")
        except BadMessage as error:
            return refusal(error)

    def _open(self, message: Message, now: float | None) -> Message:
        name, client = message.get("name", str), message.get("request", str)
        entry = self._tables.get(name)
        if entry is None or not (entry.ready or entry.creator == client):
            if now is None or (entry is not None and now < entry.lease_ends):
                reason = (
                    f"another client is filling the table {name!r}, and has sent {entry.filled if entry else 0} rows"
                )
                return Message("pending", {"reason": reason})
            if "table" not in message.fields:
                return Message("absent")
            if entry is None and len(self._tables) >= MAX_TABLES:
                raise BadMessage(f"A cluster holds at most {MAX_TABLES} tables.")
            definition = Definition.from_description(message.get("table", dict) | {"name": name})
            definition = replace(definition, attempt=next(self._attempts))
            entry = _TableEntry(definition, client, not message.get("fills", bool), now + message.get("lease", float))
            self._tables[name] = entry
        return Message("table", {"table": entry.definition.describe(), "created": entry.creator == client})

    def _fill(self, message: Message, now: float) -> Message:
        name = message.get("name", str)
        entry = self._tables.get(name)
        if entry is None or entry.creator != message.get("request", str):
            raise BadMessage(f"Filling {name!r} stalled, so another client took over. Open it again.")
        if message.kind == "filling":
            entry.filled, entry.lease_ends = message.get("rows", int), now + message.get("lease", float)
        elif message.kind == "filled":
            entry.ready = True
        else:
            entry.lease_ends = -1.0
        return DONE

    def _clock(self, message: Message) -> Message:
        name, worker, client = message.get("name", str), message.get("worker", int), message.get("request", str)
        clock = self._clocks.get(name)
        if message.kind == "join":
            shape = message.get("workers", int), message.get("staleness", int)
            if not 0 < shape[0] <= MAX_CLOCK_WORKERS or (clock is None and len(self._clocks) >= MAX_TABLES):
                raise BadMessage(f"A cluster keeps at most {MAX_TABLES} clocks, of {MAX_CLOCK_WORKERS} workers each.")
            clock = clock or ClockState(name, *shape)
            step = clock.join(worker, client, *shape)
            self._clocks[name] = clock
            return Message("joined", {"step": step})
        if message.kind == "finish":
            if clock is not None and clock.holders.get(worker) == client:
                clock.finished.add(worker)
                if len(clock.finished) == clock.workers:
                    del self._clocks[name]  # Its name is free for another loop.
            return DONE
        if clock is None:
            raise BadMessage(f"The clock {name!r} has finished.")
        clock.complete(worker, client, step := message.get("step", int))
        if behind := clock.behind(step):
            return Message("pending", {"reason": "; ".join(map(clock.describe_worker, behind[:10]))})
        return DONE


def _numbered(reply: Message, number: int) -> Message:
    return Message(reply.kind, {**reply.fields, "number": number}, reply.arrays)
