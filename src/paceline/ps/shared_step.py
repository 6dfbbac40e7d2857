"""The synchronous step among processes that share memory.

Over sockets, N workers and S servers exchange 2NS messages a step, and each wakes a process. Here each worker posts
its gradients and its next slice's ids once, and the last to post tells the servers. Each server applies the step and
posts the next values once, and the last of them tells the workers. So a step takes N + S small messages.

The shards and their ledgers are those of any other step, and whatever is not posted goes over the sockets.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids, Indices
from paceline.ps.client import RemoteStore, put_rows
from paceline.ps.layout import Layout, Values
from paceline.ps.ledger import Slice
from paceline.ps.shard import Contribution, Shard
from paceline.ps.store import Store
from paceline.wire.mailbox import Addressed, Mailboxes, cut_at, to_all
from paceline.wire.message import BadMessage, Message

_NO_IDS = np.zeros(0, np.uint64)
_ARRAYS_PER_TABLE = 4  # its ids, their gradients, their sightings, and the next slice's ids


def can_share(layout: Layout) -> bool:
    """Return whether these servers' steps need nothing but one push and one pull."""
    return layout.slack == 0 and layout.spec.rule is not None and layout.spec.clip_norm is None


class _Routed(NamedTuple):
    """A table's distinct ids, grouped by server."""

    ids: Ids
    places: Indices  # of each, among the slice's ids
    cuts: Indices


class SharedStore(Store):
    """A worker's side. `workers` and `servers` are the numbers of their mailboxes, in order of rank."""

    everyone_steps = True

    def __init__(
        self, remote: RemoteStore, mailboxes: Mailboxes, workers: Sequence[int], servers: Sequence[int]
    ) -> None:
        self._remote, self._mailboxes, self._workers, self._servers = remote, mailboxes, list(workers), list(servers)
        self._layout, self._spec, self._rank = remote.layout, remote.layout.spec, self._workers.index(mailboxes.own)
        self._spans = {name: self._layout.spans_of(name) for name in self._spec.dense}
        self._nothing = to_all(_NO_IDS, len(servers))
        self._dense = {name: np.empty(shape, np.float32) for name, shape in self._spec.dense.items()}
        self._piece, self._ids = Slice(0, 0, 0, 0), dict[str, Ids]()
        self._routes: dict[str, _Routed] | None = None  # Set if the slice's values were asked for in the last post.
        self._coming: tuple[Slice, Mapping[str, Ids]] | None = None
        self._prefetched: tuple[Slice, dict[str, _Routed]] | None = None
        self._sums: dict[str, Array] = {}
        self._sightings: dict[str, Array] = {}
        self.costs = remote.costs
        mailboxes.clear()  # After a rollback, the same steps are posted again.

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        prefetched, self._prefetched, self._coming = self._prefetched, None, None
        self._piece, self._ids, self._sums, self._sightings = piece, dict(ids), {}, {}
        self._routes = prefetched[1] if prefetched and prefetched[0] == piece else None
        if self._routes is None:
            self._remote.request(piece, ids, rank=self._rank)

    def prefetch(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        self._coming = piece, ids

    def receive(self) -> Values:
        if self._routes is None:
            return self._remote.receive()
        while not any(each.fields.get("answered") == self._piece.step - 1 for each in self._remote.notices()):
            pass
        began, count = time.perf_counter(), 1 + len(self._dense) + len(self._routes)
        answers = [self._mailboxes.read(server, self._rank, count) for server in self._servers]
        if not all(len(answer[0]) for answer in answers):
            self._remote.request(self._piece, self._ids, rank=self._rank)
            return self._remote.receive()
        _, *parts = zip(*answers, strict=True)
        for (name, tensor), stretches in zip(self._dense.items(), parts, strict=False):
            flat = tensor.reshape(-1).view(np.uint8)
            for (start, stop), stretch in zip(self._spans[name].tolist(), stretches, strict=True):
                if start < stop:
                    flat[4 * start : 4 * stop] = stretch
        routed = zip(self._routes.items(), parts[len(self._dense) :], strict=True)
        rows = {name: self._in_order(name, route, found) for (name, route), found in routed}
        self.costs["pull_bytes"] += sum(array.nbytes for array in (self._dense | rows).values())
        self.costs["communication_seconds"] += time.perf_counter() - began
        return Values(self._dense, rows)

    def look_up(self, name: str, ids: Ids) -> Floats:
        raise AssertionError("a built-in model knows its ids before the step")

    def sight(self, name: str, sightings: Array) -> None:
        self._sightings[name] = sightings

    def push(self, name: str, sums: Array, ids: Ids | None = None) -> None:
        assert ids is None
        self._sums[name] = sums

    def commit(self, rows: int) -> None:
        began, step = time.perf_counter(), self._piece.step
        coming = self._routed(self._coming[1] if self._coming else {})
        fits = self._mailboxes.post(step, self._addressed(self._piece, rows, coming))
        self.costs["communication_seconds"] += time.perf_counter() - began
        if fits:
            self._prefetched = (self._coming[0], coming) if self._coming else None
            for name, sums in self._sums.items():
                self.costs["gradient_bytes"] += sums.nbytes + self._ids.get(name, _NO_IDS).nbytes
                self.costs["dense_gradient_bytes"] += sums.nbytes * (name in self._dense)
        else:
            self._push_over_sockets(rows)
            self._mailboxes.post(step, self._addressed(Slice(step, 0, 0, 0), 0, self._routed({})))
        began = time.perf_counter()
        if self._mailboxes.have_posted(self._workers, step):
            self._remote.notify("posted", step=step, workers=self._workers, servers=self._servers)
        self.costs["communication_seconds"] += time.perf_counter() - began

    def _routed(self, ids: Mapping[str, Ids]) -> dict[str, _Routed]:
        grouped = {name: self._layout.group(ids.get(name, _NO_IDS)) for name in self._spec.tables}
        return {name: _Routed(ids.get(name, _NO_IDS).take(each[0]), *each) for name, each in grouped.items()}

    def _in_order(self, name: str, route: _Routed, found: Sequence[Bytes]) -> Floats:
        rows = np.empty((len(route.ids), self._spec.tables[name].dim), np.float32)
        put_rows(rows, route.places, np.concatenate(found).view(np.float32).reshape(rows.shape))
        return rows

    def _addressed(self, piece: Slice, rows: int, coming: dict[str, _Routed]) -> list[Addressed]:
        """Return what `answer` reads. A slice with no good row has no gradients."""
        sums, nothing = self._sums if rows else {}, self._nothing
        arrays = [to_all(np.array([piece.start, piece.stop, piece.size, rows]), len(self._servers))]
        arrays += [(sums[name].reshape(-1), spans) if rows else nothing for name, spans in self._spans.items()]
        for name, (ids, places, cuts) in (self._routes or self._routed(self._ids)).items():
            own = [ids, sums[name].take(places, axis=0)] if rows else []
            own += [self._sightings[name].take(places)] if rows and self._spec.counts_sightings else []
            arrays += [cut_at(each, cuts) for each in own] + [nothing] * (_ARRAYS_PER_TABLE - 1 - len(own))
            arrays.append(cut_at(coming[name].ids, coming[name].cuts))
        return arrays

    def _push_over_sockets(self, rows: int) -> None:
        if not len(self._piece):
            return
        self._remote.begin(self._piece)
        for name, sightings in self._sightings.items():
            self._remote.sight(name, sightings)
        for name, sums in self._sums.items():
            self._remote.push(name, sums, self._ids.get(name))
        self._remote.commit(rows)


def answer(shard: Shard, index: int, mailboxes: Mailboxes, notice: Message) -> bool:
    """A server's side: apply a step's posts, and post the next values. Return whether all servers now have."""
    step, spec = notice.get("step", int), shard.spec
    workers, servers = notice.get("workers", list), notice.get("servers", list)
    if not (workers and all(type(each) is int and 0 <= each < len(mailboxes) for each in workers + servers)):
        raise BadMessage("The notice names a mailbox that this job does not have.")
    # Nobody waits for the answer to a step that was applied before its notice came: it is being taken again for
    # another server, or came over the sockets. Its posts may be gone already.
    if shard.ledger.step != step or mailboxes.have_posted([mailboxes.own], step):
        return False
    if not mailboxes.have_posted(workers, step):
        return False  # The notice is from before a rollback.
    count = 1 + len(spec.dense) + _ARRAYS_PER_TABLE * len(spec.tables)
    posts = [mailboxes.read(worker, index, count) for worker in workers]
    for post in posts:
        start, stop, size, rows = post[0].view(np.int64).tolist()
        if start < stop:
            shard.push(Slice(step, start, stop, size), _contribution(shard, step, rows, post))
    # If a slice is still on its way over a socket, or the values do not fit, the workers pull them.
    if shard.ledger.step != step + 1 or not mailboxes.post(step, _next_values(shard, posts)):
        mailboxes.post(step, [to_all(_NO_IDS, len(workers))] * (1 + len(spec.dense) + len(spec.tables)))
    return mailboxes.have_posted(servers, step)


def _contribution(shard: Shard, step: int, rows: int, post: list[Bytes]) -> Contribution:
    spec, found = shard.spec, Contribution(rows, read_at=step)
    if not rows:
        return found
    dtype = spec.gradient_dtype
    found.sums = {name: each.view(dtype) for name, each in zip(spec.dense, post[1:], strict=False) if len(each)}
    for number, (name, table) in enumerate(spec.tables.items()):
        first = 1 + len(spec.dense) + _ARRAYS_PER_TABLE * number
        ids, sums, sightings = post[first : first + 3]
        found.ids[name] = ids.view(np.uint64).copy()  # The shard remembers them for longer than the post lasts.
        found.sums[name], found.sightings[name] = sums.view(dtype).reshape(-1, table.dim), sightings.view(np.uint32)
    return found


def _next_values(shard: Shard, posts: list[list[Bytes]]) -> list[Addressed]:
    spec, dense, readers = shard.spec, shard.published(), len(posts)
    arrays = [to_all(np.ones(1, np.uint8), readers)]  # It is empty where the values are not posted.
    arrays += [to_all(dense.get(name, _NO_IDS), readers) for name in spec.dense]
    for number, table in enumerate(shard.tables.values(), 1):
        asked = [post[len(spec.dense) + _ARRAYS_PER_TABLE * number] for post in posts]
        cuts = np.cumsum([0, *map(len, asked)]) // 8
        arrays.append(cut_at(table.read(np.concatenate(asked).view(np.uint64)), cuts))
    return arrays
