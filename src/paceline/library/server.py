"""A server's share of the clients' tables. It holds no socket, so tests can drive it with any order of messages."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.embedding.repeats import summed_by_id
from paceline.embedding.rules import SGD
from paceline.embedding.shards import LOGICAL_SHARDS
from paceline.embedding.table import HashTable, TableSpec
from paceline.library.definition import Definition
from paceline.ps.layout import route
from paceline.transport.message import BadMessage, Message
from paceline.transport.sockets import refusal

MAX_CALL_BYTES = 2 << 30
MAX_TABLES = 4096

_MAX_CLIENTS = 1 << 16
_WRITES = ("push", "fill", "clear")
_DONE = Message("done")

CHANGES = (*_WRITES, "fence", "shed")


@dataclass
class _Held:
    definition: Definition
    table: HashTable
    steps: int = 0

    @classmethod
    def empty(cls, definition: Definition) -> "_Held":
        return cls(definition, HashTable(definition.spec, definition.rule.states))


class TableServer:
    """A client numbers its requests. They are carried out in that order, and a write only once.

    Every request carries its table's definition, so a table comes to exist here when it is first used.
    """

    def __init__(self) -> None:
        self._generation = 0
        self._held: dict[str, _Held] = {}
        self._expected: OrderedDict[str, int] = OrderedDict()

    @staticmethod
    def warm_up() -> None:
        """Compile on throwaway state, so that no client meets a deadline late."""
        table, ids = HashTable(TableSpec(1), 0), np.zeros(20, np.uint64)
        distinct, sums = summed_by_id([(ids, table.read(ids))])
        slots = table.admit(ids)[: len(distinct)]
        SGD(1).apply(table.rows, slots, sums, 1.0, 1)

    def handle(self, message: Message) -> Message | None:
        if message.kind == "probe":
            return Message("probe", message.fields)
        try:
            reply = self._in_turn(message)
        except BadMessage as error:
            reply = refusal(error)
        return reply and Message(reply.kind, {**reply.fields, "number": message.fields.get("number")}, reply.arrays)

    def export(self) -> Iterator[Message]:
        """Yield what makes an empty server's `absorb` a copy of this one."""
        yield Message("clients", {"generation": self._generation, "expected": self._expected})
        for held in self._held.values():
            for ids, rows in map(held.table.page, range(max(1, held.table.pages))):
                yield Message(
                    "rows", {"table": held.definition.describe(), "steps": held.steps}, {"ids": ids, "rows": rows}
                )

    def absorb(self, message: Message) -> None:
        """Take a message of `export`, or a request that the original has carried out."""
        if message.kind == "clients":
            self._generation = message.get("generation", int)
            self._expected = OrderedDict(message.get("expected", dict))
        elif message.kind == "rows":
            _fill(self._open(message), message.arrays["ids"], message.arrays["rows"], message.get("steps", int))
        else:  # It has not seen the reads between the writes.
            self.handle(Message(message.kind, {**message.fields, "floor": message.get("number", int)}, message.arrays))

    def _in_turn(self, message: Message) -> Message | None:
        client, number = message.get("client", str)[:64], message.get("number", int)
        # The client has every answer below `floor`, so a client that was forgotten starts there.
        expected = max(self._expected.get(client, 0), message.get("floor", int))
        repeated_write = number < expected and message.kind in _WRITES
        if message.get("generation", int) < self._generation and not repeated_write:
            return Message("moved")
        if number > expected:
            return None  # An earlier request was lost. The client will send both again.
        self._expected[client] = max(expected, number + 1)
        self._expected.move_to_end(client)
        if len(self._expected) > _MAX_CLIENTS:
            self._expected.popitem(last=False)
        if message.kind not in _WRITES:
            return self._question(message)
        write = self._checked_write(message)  # Also for a repeat, which must get the same answer.
        if not repeated_write:
            write()
        return _DONE

    def _question(self, message: Message) -> Message:
        if message.kind == "fence":
            self._generation = message.get("generation", int)
            return Message("tables", {"tables": [held.definition.describe() for held in self._held.values()]})
        if message.kind == "shed":
            self._shed(message.array("leaving", np.int64, LOGICAL_SHARDS))
            return _DONE
        if message.kind == "usage":
            tables = [held.table for held in self._held.values()]
            return Message("usage", {"ids": sum(map(len, tables)), "bytes": sum(table.nbytes for table in tables)})
        if message.kind == "pull":
            held = self._open(message)
            return Message("rows", arrays={"rows": held.table.read(_ids(message, held))})
        if message.kind == "page":
            held = self._open(message)
            ids, rows = held.table.page(max(0, message.get("page", int)))
            # Copies, since they are sent while later pushes are applied.
            arrays: dict[str, Array] = {
                "ids": ids.copy(),
                "rows": (rows if message.get("state", bool) else rows[:, :1]).copy(),
            }
            return Message("page", {"pages": held.table.pages, "steps": held.steps}, arrays)
        raise BadMessage(f"A server does not know the message {message.kind!r:.60}.")

    def _checked_write(self, message: Message) -> Callable[[], None]:
        held = self._open(message)
        definition, dim = held.definition, held.definition.spec.dim
        if message.kind == "clear":
            return lambda: self._held.update({definition.name: _Held.empty(definition)})
        ids, steps = _ids(message, held), min(max(0, message.get("steps", int)), 2**62)
        if message.kind == "push":
            gradients = message.array("rows", np.float32, len(ids), dim)
            return lambda: _push(held, ids, gradients, steps)
        rows = message.array("rows", np.float32, len(ids), None, dim)
        return lambda: _fill(held, ids, rows, steps)

    def _open(self, message: Message) -> _Held:
        described = message.get("table", dict)
        held = self._held.get(str(described.get("name")))
        if held is not None and held.definition.attempt == described.get("attempt"):
            return held
        definition = Definition.from_description(described)
        if held is not None and definition.attempt < held.definition.attempt:
            raise BadMessage(f"Another client has taken over filling {definition.name!r}. Open it again.")
        if held is None and len(self._held) >= MAX_TABLES:
            raise BadMessage(f"A cluster holds at most {MAX_TABLES} tables.")
        self._held[definition.name] = _Held.empty(definition)
        return self._held[definition.name]

    def _shed(self, leaving: Indices) -> None:
        """Forget the logical shards marked 1."""
        for held in self._held.values():
            kept = _Held.empty(held.definition).table
            for ids, rows in map(held.table.page, range(held.table.pages)):
                staying = route(ids, leaving.clip(0, 1), 2)[0]
                kept.restore(ids[staying], rows[staying])
            held.table = kept


def _ids(message: Message, held: _Held) -> Ids:
    ids, size = message.array("ids", np.uint64, None), held.definition.size
    if len(ids) * 4 * held.definition.spec.dim > MAX_CALL_BYTES:
        raise BadMessage(f"A call may move at most {MAX_CALL_BYTES >> 30} GiB.")
    if size is not None and len(ids) and int(ids.max()) >= size:
        raise BadMessage(f"The id {ids.max()} is outside the {size} keys of {held.definition.name!r}.")
    return ids


def _push(held: _Held, ids: Ids, gradients: Floats, steps: int) -> None:
    held.steps += steps
    ids, sums = summed_by_id([(ids, gradients)])
    slots = held.table.admit(ids)
    held.definition.rule.apply(held.table.rows, slots, sums, 1.0, max(1, held.steps))


def _fill(held: _Held, ids: Ids, rows: Floats, steps: int) -> None:
    held.steps = max(held.steps, steps)
    held.table.restore(ids, rows)
