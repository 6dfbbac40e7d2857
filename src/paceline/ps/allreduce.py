"""Dense gradients summed among the workers, each of which then steps its own copy. Tables stay on servers."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids
from paceline.ps.client import RemoteStore
from paceline.ps.clipping import clipped_share
from paceline.ps.layout import ModelSpec, Values
from paceline.ps.ledger import Slice
from paceline.ps.shard import Contribution, Shard
from paceline.ps.store import LocalStore, NextSlice, Store
from paceline.transport.ring import Collective
from paceline.transport.shared_sums import OutOfStep

# A bucket leaves as soon as it is full, and travels while the rest of the backward pass is computed.
# The first is small so that it starts early, and later ones grow, since each has a fixed cost.
_BUCKET_VALUES = (1 << 18, 1 << 20, 1 << 22)

_TALLIES = 5  # The rows in two digits, the count, the slices that are not finite, and the purpose.
COUNT_UNIT = 1 << 24  # Under --exact, a count is in fixed point too.


@dataclass
class _Bucket:
    places: dict[str, slice]
    values: Any  # The last bucket ends with the `_TALLIES`, and the number of slices that used each tensor.


class AllReduceStore(Store):
    """Every worker takes part in every step, even with no rows in it."""

    everyone_steps = True

    def __init__(self, spec: ModelSpec, local: LocalStore, collective: Collective, tables: RemoteStore) -> None:
        self._spec, self._local, self._collective, self._tables = spec, local, collective, tables
        self._buckets = _cut(spec, collective)
        self._bucket_of = {name: bucket for bucket in self._buckets for name in bucket.places}
        self._piece = Slice(0, 0, 0, 0)
        self._pushed: set[str] = set()
        self._seldom: dict[str, Array] = {}  # They wait until the counts have said who else has any.
        self._travelling: list[Callable[[], None]] = []
        self._tables_are_committed = self._has_updated = False
        self._count: float | None = None
        self.costs = tables.costs

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        self._piece, self._tables_are_committed, self._has_updated = piece, False, False
        self._forget_pushes()
        self._local.request(piece, {})
        self._tables.request(piece, ids)

    def prefetch(self, coming: NextSlice) -> None:
        self._tables.prefetch(coming)

    def receive(self) -> Values:
        return Values(self._local.receive().dense, self._tables.receive().rows)

    def look_up(self, name: str, ids: Ids) -> Floats:
        return self._tables.look_up(name, ids)

    def sight(self, name: str, sightings: Array) -> None:
        self._tables.sight(name, sightings)

    def push(self, name: str, sums: Array, ids: Ids | None = None) -> None:
        if name in self._spec.tables:
            self._tables.push(name, sums, ids)
            return
        self._pushed.add(name)
        if name not in self._bucket_of:
            self._seldom[name] = sums
            return
        start, bucket = time.perf_counter(), self._bucket_of[name]
        self._collective.put(bucket.values[bucket.places[name]], sums)
        # In one order on every worker, whichever tensors its own rows happened to use.
        for ready in self._buckets[len(self._travelling) : -1]:
            if not self._pushed.issuperset(ready.places):
                break
            self._send(ready)
        self.costs["communication_seconds"] += time.perf_counter() - start

    def count(self, count: float) -> None:
        self._count = count
        self._tables.count(count)

    def figures(self) -> list[dict[str, Any]]:
        return [*self._local.figures(), *self._tables.figures()]

    def update(self, rows: int, purpose: int) -> None:
        self._local.shard.update(self._total(rows, purpose))
        self._has_updated = True
        self._forget_pushes()

    def commit_tables(self, rows: int) -> None:
        """Send the tables' gradients now, so that the servers apply them while the dense ones are computed."""
        if len(self._piece) and not self._tables_are_committed:
            self._tables.hand_over(rows)
        self._tables_are_committed = True

    def commit(self, rows: int) -> None:
        if self._has_updated:
            self._local.shard.note_steps(1, self._piece.size)
            return
        self.commit_tables(rows)
        applied = self._tables.await_applied() if self._spec.clip_norm is None else None
        self._apply(self._local.shard, self._total(rows, 0), applied)

    def _forget_pushes(self) -> None:
        self._pushed, self._seldom, self._travelling, self._count = set(), {}, [], None

    def _total(self, rows: int, purpose: int) -> Contribution:
        """Return the sum of what all workers have pushed."""
        start, names = time.perf_counter(), list(self._spec.dense)
        tallies = self._buckets[-1].values[-_TALLIES - len(names) :]
        count, unit = rows if self._count is None else self._count, COUNT_UNIT if self._spec.fixed_point_bits else 1
        # float32 cannot add up every number of rows exactly.
        own = [*divmod(rows, 1024), 0 if math.isnan(count) else count * unit, math.isnan(count), purpose % 1021]
        self._collective.put(
            tallies, np.array([*own, *map(self._pushed.__contains__, names)], self._spec.gradient_dtype)
        )
        for bucket in self._buckets[len(self._travelling) :]:
            for name in bucket.places.keys() - self._pushed:
                bucket.values[bucket.places[name]] = 0
            self._send(bucket)
        sent = time.perf_counter()
        for wait in self._travelling:
            wait()
        self.costs["communication_seconds"] += sent - start
        self.costs["wait_seconds"] += time.perf_counter() - sent
        thousands, ones, counted, not_finite, purposes, *uses = tallies.tolist()
        if purposes != purpose % 1021 * self.peers.size:
            raise OutOfStep
        used = [name for name, count in zip(names, uses, strict=True) if count]
        buckets = [*self._buckets, *self._sum_seldom([name for name in used if name not in self._bucket_of])]
        views = {name: bucket.values[place] for bucket in buckets for name, place in bucket.places.items()}
        sums = {name: views[name] for name in used}
        return Contribution(int(1024 * thousands + ones), sums, count=math.nan if not_finite else counted / unit)

    def _sum_seldom(self, names: list[str]) -> list[_Bucket]:
        """Sum, in a second round, the tensors that have no place in a bucket."""
        if not names:
            return []
        start, places, size = time.perf_counter(), {}, 0
        for name in names:
            places[name] = slice(size, size := size + math.prod(self._spec.dense[name]))
        bucket = _Bucket(places, self._collective.buffer(size, self._spec.gradient_dtype))
        for name, sums in self._seldom.items():
            self._collective.put(bucket.values[places[name]], sums)
        self._send(bucket)
        self._travelling[-1]()
        self.costs["wait_seconds"] += time.perf_counter() - start
        return [bucket]

    def _apply(self, shard: Shard, total: Contribution, applied: Callable[[], object] | None) -> None:
        """Update the local copy, but only after the servers have: a step that they missed needs the old values."""
        step, size = self._piece.step, self._piece.size
        if applied is not None:
            applied()
        shard.push(Slice(step, 0, size, size), total)
        if step in shard.held and self._spec.clip_norm is not None:
            share = clipped_share([shard.held[step].terms, *self._tables.norm_terms()], self._spec.clip_norm)
            self._tables.release(share)
            self._tables.await_applied()()
            shard.release(step, share)

    def _send(self, bucket: _Bucket) -> None:
        lossy = self._tables.compression.lossy(list(bucket.places), self._piece)
        front = len(lossy.residual) if lossy else 0
        size = bucket.values[front:].nbytes + (lossy.codec.size(front) if lossy else 0)
        for name in ("gradient_bytes", "dense_gradient_bytes", "allreduce_bytes"):
            self.costs[name] += size
        self._travelling.append(self._collective.start_sum(bucket.values, lossy))


def _cut(spec: ModelSpec, collective: Collective) -> list[_Bucket]:
    groups: list[dict[str, slice]] = [{}]
    sizes = [0]
    for name, shape in spec.dense.items():
        if name in spec.seldom:
            continue
        if sizes[-1] >= _BUCKET_VALUES[min(len(sizes), len(_BUCKET_VALUES)) - 1]:
            groups, sizes = [*groups, {}], [*sizes, 0]
        groups[-1][name] = slice(sizes[-1], sizes[-1] + math.prod(shape))
        sizes[-1] += math.prod(shape)
    sizes[-1] += _TALLIES + len(spec.dense)
    return [
        _Bucket(places, collective.buffer(size, spec.gradient_dtype))
        for places, size in zip(groups, sizes, strict=True)
    ]
