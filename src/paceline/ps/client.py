"""A worker's client for the parameter servers."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices, on_host
from paceline.kernels.jit import compiled
from paceline.ps.clipping import clipped_share
from paceline.ps.compression import Compression
from paceline.ps.layout import Layout, Values
from paceline.ps.ledger import Slice
from paceline.ps.placement import shard_name
from paceline.ps.store import Costs, NextSlice, Store
from paceline.transport.codecs import HALF, decoded
from paceline.transport.message import Message
from paceline.transport.sockets import GenerationChanged, Link, next_messages

# Gradients leave as soon as this much is ready for a server, and travel while the rest are computed.
# In shared memory nothing travels, so there one message for the slice is cheaper.
_SEND_BYTES = 256 << 10


class RemoteStore(Store):
    """A `Store` with one link to each shard's primary. Every slice goes to every shard, even if it has no ids there.

    `replicas` are pairs of a shard's number and a link. They get every push, but return no values.
    """

    everyone_steps = False

    def __init__(
        self,
        layout: Layout,
        links: Sequence[Link],
        compression: Compression | None = None,
        replicas: Sequence[tuple[int, Link]] = (),
        generation: int = 0,
    ) -> None:
        self.layout, self._links, self._everyone = layout, links, [*enumerate(links), *replicas]
        self.compression = compression or Compression(layout.spec)
        self.costs = Costs(float)
        self._shards = [shard_name(layout.servers, number) for number in range(layout.servers)]
        self._piece, self._generation, self._ticket = Slice(0, 0, 0, 0), generation, 0
        self._fields: dict[str, Any] = {}
        self._ids: Mapping[str, Ids] = {}
        self._places: dict[str, list[Indices]] = {}
        self._sightings: dict[str, Array] = {}
        self._unsent: list[dict[str, Array]] = [{} for _ in range(layout.servers)]
        self._sent = [0] * layout.servers  # messages of this slice's gradients
        self._norm_is_whole, self._unanswered = False, list[Link]()
        self._coming: NextSlice | None = None
        self._prefetched: Slice | None = None  # Its pull has been sent, and `_ids` and `_places` describe it.
        self._early_values: Values | None = None
        self._figures: dict[Link, dict[str, Any]] = {}

    def close(self) -> None:
        for _, link in self._everyone:
            link.close()

    def warm_up(self) -> None:
        """Compile what a step needs, so that the first one meets no deadline late."""
        if self.layout.spec.tables:
            nothing = np.zeros((0, 1), np.float32)
            put_rows(nothing, self.layout.route(np.zeros(0, np.uint64))[0], nothing)

    def claim(self, stop: int) -> int | None:
        self._ask("claim", self._everyone[:1], step=0, stop=stop)
        step = self._reply(self._links[0]).get("step", int)
        return step if step < stop else None

    def request(self, piece: Slice, ids: Mapping[str, Ids], **fields: Any) -> None:
        is_prefetched, self._prefetched, self._coming = piece == self._prefetched, None, None
        if not is_prefetched:
            self._early_values = None
            self._await_replicas()
        self.begin(piece)
        if not is_prefetched:
            self._ask_for_rows("pull", ids, **fields)
            for shard, link in self._everyone[len(self._links) :]:
                link.send(self._message("pull", shard, {}, ticket=self._ticket, to_replica=True))
                self._unanswered.append(link)

    def begin(self, piece: Slice) -> None:
        """Start on a slice without pulling its values."""
        self._piece, self._fields, self._sent = piece, dict(vars(piece)), [0] * len(self._sent)
        if self.compression.name != "none":
            self._fields["compress"] = self.compression.name
        if self.compression.pulls and len(piece):  # Scoring gets the values whole.
            self._fields["half"] = True

    def prefetch(self, coming: NextSlice) -> None:
        # A server queues one request for each worker, and clipping needs that place for the norm.
        if self.layout.slack == 0 and self.layout.spec.clip_norm is None:
            self._coming = coming

    def receive(self) -> Values:
        values, self._early_values = self._early_values, None
        return values or self._answers(dense=True)

    def look_up(self, name: str, ids: Ids) -> Floats:
        self._await_replicas()
        self._ask_for_rows("look up", {name: ids})
        return self._answers(dense=False).rows[name]

    def sight(self, name: str, sightings: Array) -> None:
        self._sightings[name] = sightings  # They leave with the gradient.

    def push(self, name: str, sums: Array, ids: Ids | None = None) -> None:
        self._await_replicas()
        start, sums = time.perf_counter(), on_host(sums)
        if ids is not None:
            self._ids, self._places = {name: ids}, {name: self.layout.route(ids)}
        lossy = self.compression.lossy([name], self._piece)
        for server, unsent in enumerate(self._unsent):
            if name in self.layout.spec.tables:
                rows = sums.take(self._places[name][server], axis=0)
                # A residual for each id would be another table, so rows lose no more than half precision does.
                unsent[name] = HALF.encode(rows.reshape(-1)) if "compress" in self._fields else rows
                unsent[f"{name}/ids"] = self._ids[name].take(self._places[name][server])
                if name in self._sightings:
                    unsent[f"{name}/sightings"] = self._sightings[name].take(self._places[name][server])
            elif span := self.layout.ranges[server].get(name):
                unsent[name] = lossy.encode(sums.reshape(-1), span) if lossy else sums.reshape(-1)[span]
                self.costs["dense_gradient_bytes"] += unsent[name].nbytes
            travels = self._links[server].arena is None
            if travels and sum(array.nbytes for array in unsent.values()) >= _SEND_BYTES:
                self._send(server)
        self.costs["communication_seconds"] += time.perf_counter() - start

    def count(self, count: float) -> None:
        self._fields["count"] = float(count)

    def figures(self) -> list[dict[str, Any]]:
        return [self._figures.get(link, {}) for link in self._links]

    def commit(self, rows: int) -> None:
        if not len(self._piece):  # In lockstep, a worker goes through a step in which it has no rows.
            return
        self.hand_over(rows)
        if self.layout.shares_norm and self.layout.spec.clip_norm is not None:
            self.release(clipped_share(self.norm_terms(), self.layout.spec.clip_norm))

    def hand_over(self, rows: int) -> None:
        self._await_replicas()
        start, fields = time.perf_counter(), dict[str, Any](rows=rows)
        if coming := self._coming and self._coming():
            (self._prefetched, self._ids), self._coming, self._ticket = coming, None, self._ticket + 1
            self._places = {name: self.layout.route(wanted) for name, wanted in self._ids.items()}
            fields["pull"] = {**vars(self._prefetched), "ticket": self._ticket}
            self._unanswered += [link for _, link in self._everyone[len(self._links) :]]
        for server, unsent in enumerate(self._unsent):
            for name, ids in self._ids.items() if "pull" in fields else ():
                unsent[f"{name}/pull"] = ids.take(self._places[name][server])
            self._send(server, **fields)
        self.costs["communication_seconds"] += time.perf_counter() - start

    def norm_terms(self) -> list[Mapping[str, Array]]:
        """Wait until the step is summed, and return each shard's terms of its squared norm."""
        self._ask("norm", self._everyone)
        replies = [self._reply(link) for _, link in self._everyone][: len(self._links)]
        self._norm_is_whole = all(reply.kind == "terms" for reply in replies)
        return [reply.arrays for reply in replies]

    def release(self, clipped: float) -> None:
        # A server lacks the terms only if it has applied the step, so another worker has released it.
        for shard, link in self._everyone if self._norm_is_whole else ():
            link.send(self._message("release", shard, {}, clipped=clipped))

    def await_applied(self) -> Callable[[], object]:
        """Ask every copy to confirm the slice's step. Return a function that waits for the confirmations."""
        if self._prefetched is not None:  # The next step's values say so.
            return self._receive_early
        self._ask("reach", self._everyone, step=self._piece.step + 1)
        return lambda: [self._reply(link) for _, link in self._everyone]

    def notify(self, kind: str, arrays: Mapping[str, Array] | None = None, **fields: Any) -> None:
        """Send every server a message that is no part of a slice."""
        for name, link in zip(self._shards, self._links, strict=True):
            link.send(Message(kind, {"generation": self._generation, "shard": name, **fields}, arrays or {}))

    def notices(self) -> list[Message]:
        """Wait for any server to send something."""
        start, messages = time.perf_counter(), next_messages(self._links)
        self.costs["wait_seconds"] += time.perf_counter() - start
        if any(each.kind == "fenced" for each in messages):
            raise GenerationChanged
        return messages

    def _receive_early(self) -> None:
        self._early_values = self._answers(dense=True)
        self._await_replicas()

    def _message(self, kind: str, shard: int, arrays: Mapping[str, Array], **fields: Any) -> Message:
        return Message(
            kind, {**self._fields, "generation": self._generation, "shard": self._shards[shard], **fields}, arrays
        )

    def _ask(self, kind: str, whom: Sequence[tuple[int, Link]], **fields: Any) -> None:
        self._await_replicas()
        self._ticket += 1
        for shard, link in whom:
            link.send(self._message(kind, shard, {}, ticket=self._ticket, **fields))

    def _ask_for_rows(self, kind: str, ids: Mapping[str, Ids], **fields: Any) -> None:
        start = time.perf_counter()
        self._ids, self._places = ids, {name: self.layout.route(wanted) for name, wanted in ids.items()}
        self._ticket += 1
        for server, link in enumerate(self._links):
            own = {name: ids[name].take(self._places[name][server]) for name in ids}
            link.send(self._message(kind, server, own, ticket=self._ticket, **fields))
        self.costs["communication_seconds"] += time.perf_counter() - start

    def _await_replicas(self) -> None:
        """Wait for the replicas. One may lag while this step is computed, but must catch up before the push."""
        while self._unanswered:
            self._reply(self._unanswered.pop())

    def _answers(self, dense: bool) -> Values:
        spec = self.layout.spec
        values = Values(
            {}, {name: np.empty((len(ids), spec.tables[name].dim), np.float32) for name, ids in self._ids.items()}
        )
        for server, link in enumerate(self._links):
            reply = self._reply(link)
            start = time.perf_counter()
            self.costs["pull_bytes"] += sum(array.nbytes for array in reply.arrays.values())
            for name, span in self.layout.ranges[server].items() if dense else ():
                if name in spec.carriers:
                    continue
                dtype = np.float32 if spec.rule else getattr(reply.arrays.get(name), "dtype", np.float32)
                flat = _pulled(reply, name, dtype, span.stop - span.start)
                if flat.size == math.prod(spec.dense[name]):
                    values.dense[name] = flat.reshape(spec.dense[name])
                else:
                    values.dense.setdefault(name, np.empty(spec.dense[name], flat.dtype)).reshape(-1)[span] = flat
            for name, rows in values.rows.items():
                places = self._places[name][server]
                put_rows(rows, places, _pulled(reply, name, np.float32, len(places), rows.shape[1]))
            self.costs["communication_seconds"] += time.perf_counter() - start
        return values

    def _reply(self, link: Link) -> Message:
        start = time.perf_counter()
        while (reply := link.receive()).fields.get("ticket") != self._ticket:
            pass  # It answers an earlier question.
        self.costs["wait_seconds"] += time.perf_counter() - start
        if reply.kind == "fenced":
            raise GenerationChanged
        if "figures" in reply.fields:
            self._figures[link] = reply.get("figures", dict)
        return reply

    def _send(self, server: int, **fields: Any) -> None:
        arrays, self._unsent[server] = self._unsent[server], {}
        message = self._message("push", server, arrays, number=self._sent[server], **fields)
        self._sent[server] += 1
        gradients = {name: array for name, array in arrays.items() if not name.endswith("/pull")}
        for link in (link for shard, link in self._everyone if shard == server):
            self.costs["gradient_bytes"] += sum(array.nbytes for array in gradients.values())
            is_replica = link is not self._links[server]
            link.send(Message("push", {**message.fields, "to_replica": True}, gradients) if is_replica else message)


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
