"""A worker's side of the servers."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.compiled.jit import compiled
from paceline.ps.layout import Layout, Values
from paceline.ps.ledger import Slice
from paceline.wire.message import Message
from paceline.wire.sockets import Link

# Gradients leave as soon as this much is ready for a server, and travel while the rest are computed.
# In shared memory nothing travels, so there one message for the slice is cheaper.
_SEND_BYTES = 256 << 10


class RemoteStore:
    """A `Store` over one link to each server. Every slice goes to every server, even with nothing in it."""

    def __init__(self, layout: Layout, links: Sequence[Link], worker: int) -> None:
        self._layout, self._links, self._worker = layout, links, worker
        self.generation = 0
        self.communication_seconds = self.wait_seconds = 0.0
        self.gradient_bytes = 0
        self._fields: dict[str, int] = {}
        self._places: dict[str, list[Indices]] = {}
        self._ids: list[dict[str, Ids]] = []
        self._unsent: list[dict[str, Array]] = [{} for _ in range(layout.servers)]

    def warm_up(self) -> None:
        """Compile what a step needs, so that the first one meets no deadline late."""
        nothing = np.zeros((0, 1), np.float32)
        put_rows(nothing, self._layout.route(np.zeros(0, np.uint64))[0], nothing)

    def claim(self, stop: int) -> int | None:
        start = time.perf_counter()
        self._links[0].send(Message("claim", {"generation": self.generation, "step": 0, "stop": stop}))
        step = self._links[0].receive().get("step", int)
        self.wait_seconds += time.perf_counter() - start
        return step if step < stop else None

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        start = time.perf_counter()
        self._fields = vars(piece) | {"generation": self.generation, "worker": self._worker}
        self._places = {name: self._layout.route(wanted) for name, wanted in ids.items()}
        self._ids = [
            {name: wanted.take(self._places[name][server]) for name, wanted in ids.items()}
            for server in range(len(self._links))
        ]
        for link, own in zip(self._links, self._ids, strict=True):
            link.send(Message("pull", self._fields, own))
        self.communication_seconds += time.perf_counter() - start

    def receive(self) -> Values:
        spec = self._layout.spec
        values = Values(
            {name: np.empty(shape, np.float32) for name, shape in spec.dense.items()},
            {
                name: np.empty((sum(map(len, places)), spec.tables[name].dim), np.float32)
                for name, places in self._places.items()
            },
        )
        for server, link in enumerate(self._links):
            start = time.perf_counter()
            reply = link.receive()
            ready = time.perf_counter()
            self._fill(values, server, reply)
            self.wait_seconds += ready - start
            self.communication_seconds += time.perf_counter() - ready
        return values

    def push(self, name: str, sums: Array) -> None:
        start = time.perf_counter()
        for server, unsent in enumerate(self._unsent):
            if name in self._places:
                unsent[name] = sums.take(self._places[name][server], axis=0)
                unsent[f"{name}/ids"] = self._ids[server][name]
            elif stretch := self._layout.stretches[server].get(name):
                unsent[name] = sums.reshape(-1)[stretch]
            travels = self._links[server].network.arena is None
            if travels and sum(array.nbytes for array in unsent.values()) >= _SEND_BYTES:
                self._send(server, self._fields)
        self.communication_seconds += time.perf_counter() - start

    def commit(self, rows: int) -> None:
        start = time.perf_counter()
        for server in range(len(self._links)):
            self._send(server, self._fields | {"rows": rows})
        self.communication_seconds += time.perf_counter() - start

    def _fill(self, values: Values, server: int, reply: Message) -> None:
        for name, stretch in self._layout.stretches[server].items():
            values.dense[name].reshape(-1)[stretch] = reply.array(name, np.float32, stretch.stop - stretch.start)
        for name, rows in values.rows.items():
            places = self._places[name][server]
            put_rows(rows, places, reply.array(name, np.float32, len(places), rows.shape[1]))

    def _send(self, server: int, fields: Mapping[str, int]) -> None:
        arrays, self._unsent[server] = self._unsent[server], {}
        self.gradient_bytes += sum(array.nbytes for array in arrays.values())
        self._links[server].send(Message("push", fields, arrays))


@compiled
def put_rows(target: Floats, places: Indices, rows: Floats) -> None:
    for at in range(len(places)):
        place = np.uint64(places[at])
        for column in range(rows.shape[1]):
            target[place, column] = rows[at, column]
