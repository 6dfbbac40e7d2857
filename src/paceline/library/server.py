"""The parameter server's `Server`, extended with the requests of library clients.

A training job's ledger decides the order of the steps. Clients have no common step, so a shard's primary puts their
writes in order, and its replica repeats them in that order. It uses no socket and no clock.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids
from paceline.embedding.repeats import summed_by_id
from paceline.embedding.rules import Add
from paceline.embedding.table import HashTable, TableSpec
from paceline.library.definition import Definition
from paceline.ps.layout import Layout, ModelSpec, Part
from paceline.ps.server import Reply, Server
from paceline.ps.transfers import Outbox
from paceline.transport.message import DONE, BadMessage, Message
from paceline.transport.sockets import refusal

MAX_CALL_BYTES = 2 << 30
MAX_TABLES, MAX_CLIENTS = 4096, 1 << 16
WRITES = ("push", "fill", "clear")

layout_for = partial(Layout, ModelSpec({}, {}, Add(), open_tables=True))  # Each table brings its own rule.

_WINDOW = 16  # The writes that may be on their way to the replica.
_MAX_HELD_REPLIES = 4096  # A request that is dropped gets sent again.


@dataclass
class _OpenTable:
    definition: Definition
    table: HashTable
    steps: int = 0  # its count of pushes, for Adam's bias correction

    def push(self, ids: Ids, gradients: Floats, steps: int) -> None:
        self.steps += steps
        ids, sums = summed_by_id([(ids, gradients)])
        slots = self.table.admit(ids)
        self.definition.rule.apply(self.table.rows, slots, sums, 1.0, max(1, self.steps))

    def fill(self, ids: Ids, rows: Floats, steps: int) -> None:
        self.steps = max(self.steps, steps)
        self.table.restore(ids, rows)


class TableServer(Server):
    """A client numbers its requests. They are carried out in that order, and a write only once.

    Each write is one step of the shard. A primary holds back its replies until its replica has confirmed every step
    before them, so no client ever learns of a write that only one copy has.
    """

    def __init__(self, outbox: Outbox, number: int, count: int) -> None:
        self._outbox = outbox
        super().__init__(layout_for(count), number)

    def _reset(self, generation: int, step: int, age: int) -> None:
        super()._reset(generation, step, age)
        self._tables: dict[str, _OpenTable] = {}
        self._start_serving(None, "")

    def _start_serving(self, partner: str | None, name: str) -> None:
        """Number the requests and the steps from 0 again. `partner` is the address of the shard's other copy."""
        self._partner, self._name = partner, name
        self._next_request: OrderedDict[str, int] = OrderedDict()  # by client
        self._unconfirmed: deque[Message] = deque()  # the steps from `_confirmed` on
        self._held_replies: deque[tuple[int, Reply]] = deque()  # each with the count of steps that it waits for
        self.shard.ledger.step = self._confirmed = self._sent = 0

    def warm_up(self) -> None:
        """Compile what requests and transfers need. Call it on a copy that is then thrown away."""
        opened, ids = self._create(Definition("", TableSpec(1), None, Add())), np.zeros(20, np.uint64)
        opened.push(ids, opened.table.read(ids), 1)
        self._layout.split(Part({}, {"": (ids, ids.astype(np.float32))}))

    def handle(self, peer: bytes, message: Message) -> Iterator[Reply]:
        if "client" not in message.fields:
            yield from super().handle(peer, message)
        elif len(self._held_replies) < _MAX_HELD_REPLIES and (reply := self._client_reply(message)):
            self._held_replies.append((self.shard.ledger.step, (peer, reply)))
        while self._held_replies and self._held_replies[0][0] <= self._confirmed:
            yield self._held_replies.popleft()[1]

    def _reply(self, peer: bytes, message: Message) -> Message | None:
        """Handle a message from the coordinator, or from the shard's other copy."""
        step = message.get("step", int)
        if message.kind == "replicate":
            return self._replicate(message, step)
        if message.kind == "confirm":
            return self._confirm(step, message.get("missed", bool))
        if message.kind == "read write":
            return self._unconfirmed[step - self._confirmed]
        if message.kind == "serve":
            self._start_serving(message.fields.get("partner"), message.get("shard", str))
            for opened in self._tables.values():
                opened.steps = message.get("pushes", dict).get(str(opened.definition.attempt), 0)
            return DONE
        reply = None if message.kind == "open tables" else super()._reply(peer, message)
        for described in message.fields.get("tables", ()):  # A reset names them too.
            self._open(described)
        if message.kind == "open tables":
            pushes = {each.definition.attempt: each.steps for each in self._tables.values()}
            return Message("opened", {"pushes": pushes, "next_requests": self._next_request})
        return reply

    def _client_reply(self, request: Message) -> Message | None:
        if request.kind == "probe":
            if self._unconfirmed:  # The client may be waiting because the replica has missed a step.
                self._tell_partner("replicate", self._sent)
            return Message("probe", request.fields)
        try:
            reply = self._in_turn(request)
        except BadMessage as error:
            reply = refusal(error)
        return reply and Message(reply.kind, {**reply.fields, "number": request.fields.get("number")}, reply.arrays)

    def _in_turn(self, request: Message) -> Message | None:
        client, number = request.get("client", str)[:64], request.get("number", int)
        # The client has every answer below `floor`, so a client that was forgotten starts there.
        expected = max(self._next_request.get(client, 0), request.get("floor", int))
        if number > expected:
            return None  # An earlier request was lost. The client will send both again.
        self._expect(client, max(expected, number + 1))
        if request.kind not in WRITES:
            return self._read(request)
        write = self._checked_write(request)  # Also for a repeat, which must get the same answer.
        if number == expected:
            write()
            self.shard.note_steps(1, 0)
            if self._partner is None:
                self._confirmed += 1
            else:
                self._unconfirmed.append(Message("write", {"write": [request.kind, request.fields]}, request.arrays))
                self._send_unconfirmed()
        return DONE

    def _expect(self, client: str, number: int) -> None:
        self._next_request[client] = number
        self._next_request.move_to_end(client)
        if len(self._next_request) > MAX_CLIENTS:
            self._next_request.popitem(last=False)

    def _send_unconfirmed(self) -> None:
        while self._sent < self._confirmed + min(_WINDOW, len(self._unconfirmed)):
            write = self._unconfirmed[self._sent - self._confirmed]
            self._tell_partner("replicate", self._sent, write.arrays, **write.fields)
            self._sent += 1

    def _replicate(self, message: Message, step: int) -> Message | None:
        """On the replica: apply a write if it is the next. A message with no write asks whether any was missed."""
        has_write = "write" in message.fields
        if has_write and step == self.shard.ledger.step:
            kind, fields = message.get("write", list)
            request = Message(kind, fields, message.arrays)
            self._checked_write(request)()
            self._expect(request.get("client", str)[:64], request.get("number", int) + 1)
            self.shard.note_steps(1, 0)
        if "order" in message.fields:  # The coordinator relays it, during a regroup.
            return DONE
        self._tell_partner("confirm", self.shard.ledger.step, missed=not has_write and step > self.shard.ledger.step)
        return None

    def _confirm(self, steps: int, missed: bool) -> Message | None:
        while self._unconfirmed and self._confirmed < steps:
            self._unconfirmed.popleft()
            self._confirmed += 1
        self._sent = self._confirmed if missed else max(self._sent, self._confirmed)
        self._send_unconfirmed()
        return None

    def _tell_partner(self, kind: str, step: int, arrays: Mapping[str, Array] | None = None, **fields: object) -> None:
        fields |= {"generation": self._generation, "shard": self._name, "step": step}
        if self._partner is not None:
            self._outbox.send(self._partner, Message(kind, fields, arrays or {}))

    def _read(self, request: Message) -> Message:
        if request.kind == "usage":
            return Message("usage", self.shard.usage())
        if request.kind not in ("pull", "page"):
            raise BadMessage(f"A server does not know the message {request.kind!r:.60}.")
        opened = self._open(request.get("table", dict))
        if request.kind == "pull":
            return Message("values", arrays={"rows": opened.table.read(_ids(request, opened.definition))})
        ids, rows = opened.table.page(max(0, request.get("page", int)))
        rows = rows if request.get("state", bool) else rows[:, :1]
        # Copies, since they are sent while later pushes are applied.
        arrays: dict[str, Array] = {"ids": ids.copy(), "rows": rows.copy()}
        return Message("page", {"pages": opened.table.pages, "steps": opened.steps}, arrays)

    def _checked_write(self, request: Message) -> Callable[[], object]:
        opened = self._open(request.get("table", dict))
        definition, dim = opened.definition, opened.definition.spec.dim
        if request.kind == "clear":
            return partial(self._create, definition)
        ids, steps = _ids(request, definition), min(max(0, request.get("steps", int)), 2**62)
        if request.kind == "push":
            return partial(opened.push, ids, request.array("rows", np.float32, len(ids), dim), steps)
        return partial(opened.fill, ids, request.array("rows", np.float32, len(ids), None, dim), steps)

    def _open(self, described: dict[str, Any]) -> _OpenTable:
        """Every request carries its table's definition, so a table is created here when it is first used."""
        opened = self._tables.get(str(described.get("name")))
        if opened is not None and opened.definition.attempt == described.get("attempt"):
            return opened
        definition = Definition.from_description(described)
        if opened is not None and definition.attempt < opened.definition.attempt:
            raise BadMessage(f"Another client has taken over filling {definition.name!r}. Open it again.")
        if opened is None and len(self._tables) >= MAX_TABLES:
            raise BadMessage(f"A cluster holds at most {MAX_TABLES} tables.")
        return self._create(definition)

    def _create(self, definition: Definition) -> _OpenTable:
        table = self.shard.create_table(definition.name, definition.spec, definition.rule)
        self._tables[definition.name] = _OpenTable(definition, table)
        return self._tables[definition.name]


def _ids(request: Message, definition: Definition) -> Ids:
    ids, size = request.array("ids", np.uint64, None), definition.size
    if len(ids) * 4 * definition.spec.dim > MAX_CALL_BYTES:
        raise BadMessage(f"A call may move at most {MAX_CALL_BYTES >> 30} GiB.")
    if size is not None and len(ids) and int(ids.max()) >= size:
        raise BadMessage(f"The id {ids.max()} is outside the {size} keys of {definition.name!r}.")
    return ids
