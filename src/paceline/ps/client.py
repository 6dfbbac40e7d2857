"""A worker's side of the servers."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices, on_host
from paceline.compiled.jit import compiled
from paceline.ps.clipping import clipped_share
from paceline.ps.compression import Compression
from paceline.ps.layout import Layout, Values
from paceline.ps.ledger import Slice
from paceline.ps.store import Costs
from paceline.wire.codecs import HALF, decoded
from paceline.wire.message import Message
from paceline.wire.sockets import Link

# Gradients leave as soon as this much is ready for a server, and travel while the rest are computed.
# In shared memory nothing travels, so there one message for the slice is cheaper.
_SEND_BYTES = 256 << 10


class RemoteStore:
    """A `Store` over one link to each server. Every slice goes to every server, even with nothing in it."""

    everyone_steps = False

    def __init__(
        self, layout: Layout, links: Sequence[Link], worker: int, compression: Compression | None = None
    ) -> None:
        self._layout, self._links, self._worker = layout, links, worker
        self.compression = compression or Compression(layout.spec)
        self.generation, self.costs = 0, Costs(float)
        self._piece = Slice(0, 0, 0, 0)
        self._fields: dict[str, Any] = {}
        self._ids: Mapping[str, Ids] = {}
        self._places: dict[str, list[Indices]] = {}
        self._unsent: list[dict[str, Array]] = [{} for _ in range(layout.servers)]
        self._norm_is_whole = False

    def warm_up(self) -> None:
        """Compile what a step needs, so that the first one meets no deadline late."""
        if self._layout.spec.tables:
            nothing = np.zeros((0, 1), np.float32)
            put_rows(nothing, self._layout.route(np.zeros(0, np.uint64))[0], nothing)

    def claim(self, stop: int) -> int | None:
        self._links[0].send(Message("claim", {"generation": self.generation, "step": 0, "stop": stop}))
        step = self._reply(self._links[0]).get("step", int)
        return step if step < stop else None

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        self._piece, self._fields = piece, vars(piece) | {"generation": self.generation, "worker": self._worker}
        if self.compression.name != "none":
            self._fields["compress"] = self.compression.name
        if self.compression.pulls and len(piece):  # Scoring gets the values whole.
            self._fields["half"] = True
        self._ask("pull", ids)

    def receive(self) -> Values:
        return self._answers(dense=True)

    def look_up(self, name: str, ids: Ids) -> Floats:
        self._ask("look up", {name: ids})
        return self._answers(dense=False).rows[name]

    def push(self, name: str, sums: Array, ids: Ids | None = None) -> None:
        start, sums = time.perf_counter(), on_host(sums)
        if ids is not None:
            self._ids, self._places = {name: ids}, {name: self._layout.route(ids)}
        lossy = self.compression.lossy([name], self._piece)
        for server, unsent in enumerate(self._unsent):
            if name in self._layout.spec.tables:
                rows = sums.take(self._places[name][server], axis=0)
                # A residual for each id would be another table, so rows lose no more than half precision does.
                unsent[name] = HALF.encode(rows.reshape(-1)) if "compress" in self._fields else rows
                unsent[f"{name}/ids"] = self._ids[name].take(self._places[name][server])
            elif stretch := self._layout.stretches[server].get(name):
                unsent[name] = lossy.encode(sums.reshape(-1), stretch) if lossy else sums.reshape(-1)[stretch]
                self.costs["dense_gradient_bytes"] += unsent[name].nbytes
            travels = self._links[server].network.arena is None
            if travels and sum(array.nbytes for array in unsent.values()) >= _SEND_BYTES:
                self._send(server, self._fields)
        self.costs["communication_seconds"] += time.perf_counter() - start

    def commit(self, rows: int) -> None:
        self.hand_over(rows)
        if self._layout.shares_norm and self._layout.spec.clip_norm is not None:
            self.release(clipped_share(self.norm_terms(), self._layout.spec.clip_norm))

    def hand_over(self, rows: int) -> None:
        start = time.perf_counter()
        for server in range(len(self._links)):
            self._send(server, self._fields | {"rows": rows})
        self.costs["communication_seconds"] += time.perf_counter() - start

    def norm_terms(self) -> list[Mapping[str, Array]]:
        """Wait until the step is summed, and return each server's terms of its squared norm."""
        for link in self._links:
            link.send(Message("norm", self._fields))
        replies = [self._reply(link) for link in self._links]
        self._norm_is_whole = all(reply.kind == "terms" for reply in replies)
        return [reply.arrays for reply in replies]

    def release(self, clipped: float) -> None:
        # A server lacks the terms only if it is past the step, and then another worker has told them all.
        for link in self._links if self._norm_is_whole else ():
            link.send(Message("release", {**self._fields, "clipped": clipped}))

    def _ask(self, kind: str, ids: Mapping[str, Ids]) -> None:
        start = time.perf_counter()
        self._ids, self._places = ids, {name: self._layout.route(wanted) for name, wanted in ids.items()}
        for server, link in enumerate(self._links):
            link.send(Message(kind, self._fields, {name: ids[name].take(self._places[name][server]) for name in ids}))
        self.costs["communication_seconds"] += time.perf_counter() - start

    def _answers(self, dense: bool) -> Values:
        spec = self._layout.spec
        values = Values(
            {}, {name: np.empty((len(ids), spec.tables[name].dim), np.float32) for name, ids in self._ids.items()}
        )
        for server, link in enumerate(self._links):
            reply = self._reply(link)
            start = time.perf_counter()
            self.costs["pull_bytes"] += sum(array.nbytes for array in reply.arrays.values())
            for name, stretch in self._layout.stretches[server].items() if dense else ():
                dtype = np.float32 if spec.rule else getattr(reply.arrays.get(name), "dtype", np.float32)
                flat = _pulled(reply, name, dtype, stretch.stop - stretch.start)
                if flat.size == math.prod(spec.dense[name]):
                    values.dense[name] = flat.reshape(spec.dense[name])
                else:
                    values.dense.setdefault(name, np.empty(spec.dense[name], flat.dtype)).reshape(-1)[stretch] = flat
            for name, rows in values.rows.items():
                places = self._places[name][server]
                put_rows(rows, places, _pulled(reply, name, np.float32, len(places), rows.shape[1]))
            self.costs["communication_seconds"] += time.perf_counter() - start
        return values

    def _reply(self, link: Link) -> Message:
        start = time.perf_counter()
        reply = link.receive()
        self.costs["wait_seconds"] += time.perf_counter() - start
        return reply

    def _send(self, server: int, fields: Mapping[str, Any]) -> None:
        arrays, self._unsent[server] = self._unsent[server], {}
        self.costs["gradient_bytes"] += sum(array.nbytes for array in arrays.values())
        self._links[server].send(Message("push", fields, arrays))


def _pulled(reply: Message, name: str, dtype: Any, *shape: int) -> Array:
    if name in reply.arrays:
        return reply.array(name, dtype, *shape)
    return decoded(reply, f"{name}/half", HALF, math.prod(shape)).reshape(shape)


@compiled
def put_rows(target: Floats, places: Indices, rows: Floats) -> None:
    for at in range(len(places)):
        place = np.uint64(places[at])
        for column in range(rows.shape[1]):
            target[place, column] = rows[at, column]
