"""The synchronous step among processes that share memory.

Over sockets, N workers and S servers exchange 2NS messages a step, and each wakes a process. Here each worker posts
its gradients and its next slice's ids once, and the last to post tells the servers. Each server applies the step and
posts the next values once, and the last of them tells the workers. So a step takes N + S small messages.

The shards and their ledgers are those of any other step, and whatever is not posted goes over the sockets.
"""

import time
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices, on_host
from paceline.embedding.repeats import summed_by_id
from paceline.ps.client import RemoteStore, put_rows
from paceline.ps.layout import Layout, Values
from paceline.ps.ledger import Slice
from paceline.ps.shard import Contribution, Shard
from paceline.ps.store import NextSlice, Store
from paceline.transport.mailbox import Addressed, Mailboxes, cut_at, to_all
from paceline.transport.message import BadMessage, Message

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
        self._byte_spans = {name: 4 * spans for name, spans in self._spans.items()}
        self._nothing = to_all(_NO_IDS, len(servers))
        self._dense = {name: np.empty(shape, np.float32) for name, shape in self._spec.dense.items()}
        self._piece, self._ids = Slice(0, 0, 0, 0), dict[str, Ids]()
        self._routes: dict[str, _Routed] | None = None  # Set if the slice's values were asked for in the last post.
        self._coming: NextSlice | None = None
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

    def prefetch(self, coming: NextSlice) -> None:
        self._coming = coming

    def receive(self) -> Values:
        if self._routes is None:
            return self._remote.receive()
        while not any(each.fields.get("answered") == self._piece.step - 1 for each in self._remote.notices()):
            pass
        try:
            return self._posted_values(self._routes) or self._pulled_values()
        except BadMessage:
            self._pulled_values()  # A worker that was replaced while frozen finds later posts, and is shut out here.
            raise

    def _pulled_values(self) -> Values:
        self._remote.request(self._piece, self._ids, rank=self._rank)
        return self._remote.receive()

    def _posted_values(self, routes: dict[str, _Routed]) -> Values | None:
        """Return None if a server's values did not fit in its mailbox."""
        began, mailboxes = time.perf_counter(), self._mailboxes
        posted, *spans = mailboxes.locate(self._servers, self._rank, 1 + len(self._dense) + len(routes))
        if not mailboxes.joined(posted, np.uint8).all():
            return None
        for (name, tensor), ranges in zip(self._dense.items(), spans, strict=False):
            mailboxes.scatter(ranges, tensor, self._byte_spans[name])
        routed = zip(routes.items(), spans[len(self._dense) :], strict=True)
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
        self._sums[name] = on_host(sums)

    def commit(self, rows: int) -> None:
        began, step = time.perf_counter(), self._piece.step
        coming = self._coming and self._coming()
        routes = self._routed(coming[1] if coming else {})
        fits = self._mailboxes.post(step, self._addressed(self._piece, rows, routes))
        self.costs["communication_seconds"] += time.perf_counter() - began
        if fits:
            self._prefetched = (coming[0], routes) if coming else None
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

    def _in_order(self, name: str, route: _Routed, found: Indices) -> Floats:
        dim = self._spec.tables[name].dim
        posted, spans = cut_at(np.empty((len(route.ids), dim), np.float32), route.cuts)
        self._mailboxes.scatter(found, posted, 4 * dim * spans)
        put_rows(rows := np.empty_like(posted), route.places, posted)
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
    posts = mailboxes.locate(workers, index, 1 + len(spec.dense) + _ARRAYS_PER_TABLE * len(spec.tables))
    for piece, rows, ranks in _runs(step, mailboxes.joined(posts[0], np.int64).reshape(len(workers), 4).tolist()):
        shard.push(piece, _contribution(shard, mailboxes, np.ascontiguousarray(posts[1:, ranks]), step, rows))
    # If a slice is still on its way over a socket, or the values do not fit, the workers pull them.
    if shard.ledger.step != step + 1 or not mailboxes.post(step, _next_values(shard, mailboxes, posts[1:])):
        mailboxes.post(step, [to_all(np.zeros(1, np.uint8), len(workers))] * (1 + len(spec.dense) + len(spec.tables)))
    return mailboxes.have_posted(servers, step)


def _runs(step: int, headers: list[list[int]]) -> list[tuple[Slice, int, slice]]:
    """Join slices that follow each other, which are usually all. Return each run's good rows and ranks too."""
    runs: list[list[int]] = []
    for rank, (start, stop, size, rows) in enumerate(headers):
        if start < stop and runs and runs[-1][1] == start:
            runs[-1][1], runs[-1][3], runs[-1][5] = stop, runs[-1][3] + rows, rank + 1
        elif start < stop:
            runs.append([start, stop, size, rows, rank, rank + 1])
    return [(Slice(step, start, stop, size), rows, slice(*ranks)) for start, stop, size, rows, *ranks in runs]


def _contribution(shard: Shard, mailboxes: Mailboxes, posts: Indices, step: int, rows: int) -> Contribution:
    spec, dtype, found = shard.spec, shard.spec.gradient_dtype, Contribution(rows, read_at=step)
    for name, spans in zip(spec.dense, posts, strict=False):
        if span := shard.ranges.get(name):
            found.sums[name] = mailboxes.total(spans, dtype, span.stop - span.start)
    for number, (name, table) in enumerate(spec.tables.items()):
        first = len(spec.dense) + _ARRAYS_PER_TABLE * number
        ids, sums = mailboxes.joined(posts[first], np.uint64), mailboxes.joined(posts[first + 1], dtype)
        found.ids[name], found.sums[name] = summed_by_id([(ids, sums.reshape(len(ids), table.dim))])
        if spec.counts_sightings:
            sightings = mailboxes.joined(posts[first + 2], np.uint32).reshape(len(ids), 1)
            found.sightings[name] = summed_by_id([(ids, sightings)])[1][:, 0]
    return found


def _next_values(shard: Shard, mailboxes: Mailboxes, posts: Indices) -> list[Addressed]:
    spec, dense, readers = shard.spec, shard.published(), posts.shape[1]
    nothing = to_all(_NO_IDS, readers)
    arrays = [to_all(np.ones(1, np.uint8), readers)]  # It is 0 where the values are not posted.
    arrays += [to_all(dense[name], readers) if name in dense else nothing for name in spec.dense]
    for number, table in enumerate(shard.tables.values(), 1):
        asked = posts[len(spec.dense) + _ARRAYS_PER_TABLE * number - 1]
        cuts = np.array([0, *accumulate((stop - start) // 8 for start, stop in asked.tolist())])
        arrays.append(cut_at(table.read(mailboxes.joined(asked, np.uint64)), cuts))
    return arrays
