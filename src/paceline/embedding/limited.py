"""A table that admits an id only once enough rows have held it, and evicts those longest unseen."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.embedding import index, recent
from paceline.embedding.growing import GrowingArray
from paceline.embedding.index import MISSING
from paceline.embedding.recent import RecentIds, Rings
from paceline.embedding.shards import LOGICAL_SHARDS
from paceline.embedding.table import PAGE_BYTES, KeptRows, Page, TableSpec, gather
from paceline.kernels.jit import borrowing, compiled

# Of each logical shard. A counter must outlast the wait for its id's next rows, so there are more than there are ids.
_COUNTERS_PER_ID, _FEWEST_COUNTERS, _COUNTERS_WITHOUT_MAX_IDS = 4, 64, 8192
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class Limits:
    min_count: int = 1
    max_ids: int | None = None
    max_age: int | None = None

    def quotas(self) -> Indices:
        """Return each logical shard's share of `max_ids`."""
        each, left = divmod(min(self.max_ids or _NO_LIMIT, _NO_LIMIT), LOGICAL_SHARDS)
        return np.where(np.arange(LOGICAL_SHARDS) < left, each + 1, each)

    def counter_quotas(self) -> Indices:
        if self.max_ids is None:
            return np.full(LOGICAL_SHARDS, _COUNTERS_WITHOUT_MAX_IDS)
        return np.maximum(_COUNTERS_PER_ID * self.quotas(), _FEWEST_COUNTERS)

    def described(self) -> list[str]:
        """Return lines for the user, if there are any limits."""
        limits = [f"admitted once {self.min_count:,} rows have held them"] * (self.min_count > 1)
        limits += [f"at most {self.max_ids:,}"] if self.max_ids else []
        limits += [f"evicted after {self.max_age:,} steps unseen"] if self.max_age else []
        lines = [f"Ids: {', '.join(limits)}"] if limits else []
        if self.max_ids and self.max_ids < LOGICAL_SHARDS:
            lines.append(
                f"Warning: --max-ids is shared out among {LOGICAL_SHARDS:,} logical shards. At {self.max_ids:,}, the "
                f"ids in {LOGICAL_SHARDS - self.max_ids:,} of them can never be kept, however common. Raise it."
            )
        return lines


class LimitedTable:
    """An id without a row reads as its first values, whether it is new, waiting to be admitted, or evicted."""

    def __init__(self, spec: TableSpec, states: int, limits: Limits) -> None:
        self.spec, self._law, self._min_count = spec, spec.law(), limits.min_count
        self._held = RecentIds(limits.quotas(), limits.max_age)
        self._waiting = RecentIds(limits.counter_quotas(), limits.max_age)
        self._rows = GrowingArray((1 + states, spec.dim), np.float32)
        self._kept: Callable[[], KeptRows | None] = lambda: None

    def __len__(self) -> int:
        return len(self._held)

    @property
    def rows(self) -> Floats:
        """A view by slot, with one spare row at the end, which is no id's."""
        return self._rows.array[: self._held.extent + 1]

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self._held.nbytes + self._waiting.nbytes

    def read(self, ids: Ids) -> Floats:
        return gather(self._rows.array, self._held.find(ids), ids, self._law)

    def sight(self, ids: Ids, sightings: Array | None, step: int) -> Indices:
        """Admit and evict for a step, given its distinct ids and, if they are counted, the rows that hold each.

        Return each id's place in `rows`, or MISSING. The places hold until the next call, evicted or not.
        """
        slots, fresh, _ = self.sight_steps(ids, np.array([0, len(ids)]), sightings, np.array([step]))
        slots[slots == self._held.extent] = MISSING
        self.rows[fresh] = 0
        fresh = fresh[fresh < self._held.extent]
        self.rows[fresh, 0] = gather(self.rows, np.full(len(fresh), MISSING), self._held.ids_in(fresh), self._law)
        return slots

    def sight_steps(
        self, ids: Ids, cuts: Indices, sightings: Array | None, steps: Indices
    ) -> tuple[Indices, Indices, Indices]:
        """Admit and evict for several steps, whose ids lie between `cuts`. A step numbered 0 is passed over.

        No row is written. Return each id's place in `rows` during its step, which is the spare row for one that is
        not admitted; the places that must be set to first values before a step; and where each step's of those start.
        """
        assert sightings is not None or self._min_count == 1
        bounds = int(steps[steps > 0].min(initial=steps.max())), int(steps.max())
        sizes = len(ids), int(np.diff(cuts).max())
        held = self._held.rings(*bounds, *sizes)
        waiting = self._waiting.rings(*bounds, *(sizes if self._min_count > 1 else (0, 0)))
        counts = np.zeros(0, np.uint32) if sightings is None else np.ascontiguousarray(sightings, np.uint32)
        slots, fresh, starts = np.empty(len(ids), np.int64), np.empty(len(ids) + len(steps), np.int64), 0 * cuts
        room = np.empty(sizes[1], np.uint64), np.empty(sizes[1], np.int64), np.empty(sizes[1], np.int64)
        _sight(held, waiting, self._min_count, (ids, cuts, counts, steps), room, slots, fresh, starts)
        del held, waiting  # Arrays that are in view would be copied to grow.
        fresh = fresh[: starts[-1]]
        for places in (slots, fresh) if self._min_count > 1 else ():
            np.putmask(places, places == MISSING, self._held.extent)
        self._make_room(slots)
        return slots, fresh, starts

    def restore(self, page: Page, step: int) -> None:
        """Ids from a table that had no limits count as seen at `step`."""
        steps = np.array(max(1, step)) if page.last_steps is None else page.last_steps
        self._make_room(slots := self._held.restore(page.ids, steps))
        self.rows[slots] = 0
        self.rows[slots, : page.rows.shape[1]] = page.rows[:, : self.rows.shape[1]]

    def restore_counters(self, counters: Ids) -> None:
        if self._min_count > 1:
            slots = self._waiting.restore(counters[:, 0].copy(), counters[:, 1])
            self._waiting.counts[slots] = counters[:, 2]

    def contents(self) -> "Contents":
        """Return the table as it is until its next step."""
        return Contents(self._held, self._waiting, KeptRows(self._rows, self._held.extent))

    def freeze(self) -> "Contents":
        """Return the table as it is now, whatever changes later. Only the latest that is returned stays true."""
        contents = self.contents()
        self._kept = weakref.ref(contents.kept)
        return contents

    def _make_room(self, changing: Indices) -> None:
        kept = self._kept()
        with nullcontext() if kept is None else kept.lock:
            self._rows.reserve(self._held.extent + 1)
            if kept is not None:
                kept.keep(changing)


class Contents:
    """A limited table's rows and counters, in pages. Another thread may read them."""

    def __init__(self, held: RecentIds, waiting: RecentIds, kept: KeptRows) -> None:
        self.kept, self._members = kept, held.members()
        slots, ids, steps = waiting.members()
        counters, size = np.column_stack([ids, steps, waiting.counts[slots]]), PAGE_BYTES // 24
        self.counters: list[Ids] = [counters[first : first + size] for first in range(0, len(ids), size)]
        self.pages = -(-len(held) // kept.page_rows)

    def page(self, number: int) -> Page:
        (slots, ids, steps), size = self._members, self.kept.page_rows
        span = slice(number * size, (number + 1) * size)
        return Page(ids[span], self.kept.read(slots[span]), steps[span])


@borrowing
def _sight(
    held: Rings,
    waiting: Rings,
    min_count: int,
    seen: tuple[Ids, Indices, Array, Indices],
    room: tuple[Ids, Indices, Indices],
    slots: Indices,
    fresh: Indices,
    starts: Indices,
) -> None:
    (ids, cuts, sightings, steps), (missing, places, counters), count = seen, room, 0
    for number in range(len(steps)):
        step, first, stop, size = steps[number], cuts[number], cuts[number + 1], 0
        index.fill_slots(held.entries, held.ids, 0, ids[first:stop], False, slots[first:stop])
        recent.touch(held, slots[first:stop], step)
        for at in range(np.uint64(first), np.uint64(stop)):
            missing[np.uint64(size)], places[np.uint64(size)] = ids[at], at
            size += slots[at] == MISSING
        if min_count > 1:
            index.fill_slots(waiting.entries, waiting.ids, 0, missing[:size], False, counters[:size])
            recent.see(waiting, missing[:size], counters[:size], step)
            fresh[count], count = MISSING, count + 1
        for at in range(size):
            if min_count > 1:
                if recent.count_up(waiting, counters[at], sightings[places[at]]) < min_count:
                    continue
                recent.drop(waiting, counters[at])
            slots[places[at]] = fresh[count] = recent.add(held, missing[at], step)
            count += 1
        starts[number + 1] = count
        if step:
            recent.forget(held, step)
        if step and min_count > 1:
            recent.forget(waiting, step)


@compiled
def rows_holding(offsets: Indices, places: Array, count: int) -> Array:
    """Return how many rows hold each of `count` ids. Row i holds `places[offsets[i] : offsets[i + 1]]`."""
    sightings, last_row = np.zeros(count, np.uint32), np.full(count, -1)
    for row in range(len(offsets) - 1):
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            place = np.uint64(places[at])
            sightings[place] += last_row[place] != row
            last_row[place] = row
    return sightings
