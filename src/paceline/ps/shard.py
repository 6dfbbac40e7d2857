"""One server's parameters and optimiser state. A one-process job has a single shard, called directly."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices, on_host
from paceline.embedding.index import MISSING, distinct
from paceline.embedding.limited import Contents, LimitedTable
from paceline.embedding.repeats import summed_by_id
from paceline.embedding.rules import Rule
from paceline.embedding.table import FrozenTable, HashTable, Page, TableSpec
from paceline.ps.clipping import FACTOR, clipped_share, dense_terms, table_terms
from paceline.ps.layout import NUMBER, Layout, Part
from paceline.ps.ledger import ArrivalLedger, Ledger, Slice
from paceline.ps.optimiser import Optimiser, RuleOptimiser


@dataclass
class Contribution:
    """A slice's gradients for one shard, summed over its good rows. A table's follow its distinct ids."""

    rows: int = 0
    sums: dict[str, Array] = field(default_factory=dict)
    ids: dict[str, Ids] = field(default_factory=dict)
    read_at: int | None = None  # The steps that had been applied when its values were pulled.
    step: int = 0
    sightings: dict[str, Array] = field(default_factory=dict)  # The rows that hold each id, if they are counted.
    size: int = 0  # of the whole batch
    count: float | None = None  # See `Store.count`. By default it is the rows.


class Staleness(NamedTuple):
    """How many steps were applied between a slice's pull and its own step."""

    slices: int = 0
    total: int = 0
    most: int = 0

    def with_slice(self, missed: int) -> "Staleness":
        return Staleness(self.slices + 1, self.total + missed, max(self.most, missed))


@dataclass
class SummedGradients:
    """A step's gradient: these sums times `scale` and `per_count`."""

    number: int  # among the steps applied, from 1
    dense: dict[str, Array]
    tables: dict[str, tuple[Ids, Array]]
    scale: float
    rows: int = 0
    terms: dict[str, Array] = field(default_factory=dict)  # of its squared norm, if it is to be clipped
    sightings: dict[str, Array] = field(default_factory=dict)
    per_count: float = 1.0  # Turns a mean over the rows into one over what the loss counts. 0 skips the step.


class PreviousValues(NamedTuple):
    """The values that a step changed, as they were before it."""

    step: int
    dense: dict[str, Array]
    rows: dict[str, tuple[Ids, Floats]]


class Snapshot:
    """A shard's state at one moment. Its parts can be read in any order while training continues."""

    def __init__(self, shard: "Shard") -> None:
        self._parts = [part.copy() for part in shard.optimiser.parts()]
        self._pages = [page for name, table in shard.tables.items() for page in _pages(name, table.freeze())]

    def __len__(self) -> int:
        return len(self._parts) + len(self._pages)

    def __getitem__(self, number: int) -> Part:
        return self._parts[number] if number < len(self._parts) else self._pages[number - len(self._parts)]()


def _pages(name: str, table: HashTable | FrozenTable | Contents) -> Iterator[Callable[[], Part]]:
    """Yield a function that reads each part of a table."""

    def page(number: int) -> Part:
        return Part.of_page(name, Page(*table.page(number)))

    yield from (partial(page, number) for number in range(table.pages))
    for counters in table.counters if isinstance(table, Contents) else ():
        yield partial(Part, {}, {}, counters={name: counters})


class Shard:
    """`age` is the count of steps that the state had already taken when this run's step 0 began."""

    def __init__(
        self, layout: Layout, server: int, step: int = 0, age: int = 0, optimiser: Optimiser | None = None
    ) -> None:
        self.spec, self.ranges, self.age = layout.spec, layout.ranges[server], age
        self._shares_norm = layout.shares_norm
        self.optimiser = optimiser or RuleOptimiser(layout, server)
        self.ledger: Ledger[Contribution] = ArrivalLedger(step) if layout.slack is None else Ledger(step, layout.slack)
        self.tables = {name: self._table(name) for name in self.spec.tables}
        self.staleness, self._slices_by_staleness = Staleness(), Counter[int]()
        self.held: dict[int, SummedGradients] = {}  # Steps that are summed, and wait to hear the global norm.
        self.keeps_last = False
        self.last: SummedGradients | None = None
        self.clipped = 1.0  # The factor of the last step.
        self.rows = 0  # The good rows of the steps applied.
        # A step that was applied here and not elsewhere is computed again, from the same values.
        self.keeps_past, self._past = False, PreviousValues(-1, {}, {})
        self._published: dict[str, Array] | None = None

    def published(self, step: int | None = None) -> dict[str, Array]:
        """Return a copy of the dense values: the latest, or those from before `step` if it is being repeated."""
        if step == self._past.step:
            return self._past.dense
        if self._published is None:
            self._published = {name: flat.copy() for name, flat in self.optimiser.values().items()}
        return self._published

    def table_rows(self, ids: Mapping[str, Ids], step: int | None = None) -> dict[str, Floats]:
        rows = {name: self.tables[name].read(wanted) for name, wanted in ids.items()}
        for name in rows.keys() & self._past.rows.keys() if step == self._past.step else ():
            changed, before = self._past.rows[name]
            places = distinct(np.concatenate([changed, ids[name]]))[1][len(changed) :]
            rows[name][places < len(changed)] = before[places[places < len(changed)]]
        return rows

    def earliest_step(self) -> int:
        """Return the earliest step that could be computed again from the values that it had here."""
        if not (self.tables or self.ranges):
            return 0
        return self.ledger.beyond - (0 <= self._past.step == self.ledger.beyond - 1)

    def halt(self) -> None:
        """Forget every step that is not applied."""
        self.ledger.take_back(list(self.held))
        self.held.clear()

    def push(self, piece: Slice, contribution: Contribution) -> None:
        """Take a slice's gradients, and apply the step once its slices cover the batch."""
        contribution.step, contribution.size = piece.step, piece.size
        for number, complete in self.ledger.add(piece, contribution):
            for each in complete:
                missed = 0 if each.read_at is None else number - 1 - each.read_at
                self.staleness = self.staleness.with_slice(missed)
                self._slices_by_staleness[missed] += 1
            # If every row was skipped, the step counts, and changes nothing.
            if contributions := [each for each in complete if each.rows]:
                self.held[complete[0].step] = summed = self._summed(number, contributions)
                if not self._shares_norm:
                    self.release(complete[0].step, self._clipped_alone(summed))
            else:
                self._remember(complete[0].step)
                self.optimiser.skip_step(self.age + number)

    def update(self, contribution: Contribution) -> None:
        """Apply a whole batch's gradients without ending the step, which `note_steps` then does."""
        summed = self._summed(self.ledger.step + 1, [replace(contribution, size=contribution.rows)])
        self._apply(self.ledger.step, summed, self._clipped_alone(summed))

    def _clipped_alone(self, summed: SummedGradients) -> float:
        return 1.0 if self.spec.clip_norm is None else clipped_share([summed.terms], self.spec.clip_norm)

    def release(self, step: int, clipped: float) -> None:
        """Apply a step that is held, with its gradient multiplied by `clipped`."""
        if (summed := self.held.pop(step, None)) is not None:
            self.rows += summed.rows
            self._apply(step, summed, clipped)

    def _remember(self, step: int) -> None:
        if self.keeps_past:
            self._past = PreviousValues(step, self.published(), {})

    def _apply(self, step: int, summed: SummedGradients, clipped: float) -> None:
        if self.keeps_last:  # Copied, since an optimiser may change a gradient in place.
            self.last = replace(summed, dense={name: on_host(sums).copy() for name, sums in summed.dense.items()})
        number = self.age + summed.number
        self._remember(step)
        self._published, self.clipped, factor = None, clipped, clipped * summed.per_count
        if not summed.per_count:
            self.optimiser.skip_step(number)
            return
        table_scale = summed.scale * factor * (summed.rows if self.spec.table_rule else 1)
        for name in summed.tables:
            slots, sums = self._admit(name, step, summed)
            self.optimiser.step_table(name, self.tables[name].rows, slots, sums, table_scale, number)
        self.optimiser.step_dense(summed.dense, summed.scale, factor, number)

    def figures(self) -> dict[str, Any]:
        """Return the optimiser's figures of the last step, with the factor by which its gradient was clipped."""
        return (found := self.optimiser.figures()) and found | {"clipped": self.clipped}

    def create_table(self, name: str, spec: TableSpec, rule: Rule) -> HashTable:
        """Add an empty table for library clients, in place of any with that name."""
        self.tables[name] = table = HashTable(spec, rule.states)
        return table

    def note_steps(self, steps: int, rows: int) -> None:
        """Record steps that were applied directly to the parameters, without `push`."""
        self.ledger.step += steps
        self._published, self.rows = None, self.rows + rows

    def usage(self) -> dict[str, Any]:
        held = self.optimiser.nbytes + sum(table.nbytes for table in self.tables.values())
        counts = [self._slices_by_staleness[missed] for missed in range(self.staleness.most + 1)]
        ids = sum(map(len, self.tables.values()))
        return {"ids": ids, "bytes": held, "staleness": self.staleness, "staleness_counts": counts}

    def parts(self) -> Iterator[Part]:
        """Yield the whole state, as views."""
        yield from self.optimiser.parts()
        for name, table in self.tables.items():
            yield from (read() for read in _pages(name, table if isinstance(table, HashTable) else table.contents()))

    def gradient(self) -> Part:
        """Return the last step's gradient, before clipping, if `keeps_last` was set; and the step's numbers."""
        last = self.last or SummedGradients(0, {}, {}, 1.0)
        scale = last.scale * last.per_count
        dense: dict[Any, Array] = {
            (name, self.ranges[name].start): sums.reshape(1, -1) * (last.scale if name in self.spec.buffers else scale)
            for name, sums in last.dense.items()
        }
        tables: dict[str, Any] = {name: (ids, sums[:, None] * scale) for name, (ids, sums) in last.tables.items()}
        numbers = self.optimiser.numbers() | ({FACTOR: self.clipped} if last.dense or last.tables else {})
        return Part(dense, tables, {(name, NUMBER): np.array(each) for name, each in numbers.items()})

    def load(self, part: Part) -> None:
        """Load this shard's share of a part. Optimiser state that only one side has is skipped."""
        self._published = None
        self.optimiser.load(part)
        for name, (ids, rows) in part.tables.items():
            if isinstance(table := self.tables[name], HashTable):
                table.restore(ids, rows)
            else:
                table.restore(Page(ids, rows, part.last_steps.get(name)), self.age + self.ledger.step)
        for name, counters in part.counters.items():
            if isinstance(table := self.tables[name], LimitedTable):
                table.restore_counters(counters)

    def _table(self, name: str) -> HashTable | LimitedTable:
        spec, states, limits = self.spec.tables[name], self.optimiser.states(name), self.spec.limits
        return HashTable(spec, states) if limits is None else LimitedTable(spec, states, limits)

    def _admit(self, name: str, step: int, summed: SummedGradients) -> tuple[Indices, Array]:
        """Return the slots of the ids that this step changes, and their sums."""
        table, (ids, sums) = self.tables[name], summed.tables[name]
        if isinstance(table, HashTable):
            slots = table.admit(ids)
            if self.keeps_past:
                self._past.rows[name] = ids, table.values_at(slots, ids)
            return slots, sums
        if self.keeps_past:
            self._past.rows[name] = ids, table.read(ids)
        slots = table.sight(ids, summed.sightings.get(name), self.age + summed.number)
        admitted = np.flatnonzero(slots != MISSING)
        return (slots, sums) if len(admitted) == len(ids) else (slots[admitted], sums.take(admitted, axis=0))

    def _summed(self, number: int, contributions: Sequence[Contribution]) -> SummedGradients:
        rows = sum(each.rows for each in contributions)
        summed = SummedGradients(
            number, {}, {}, 2.0 ** -(self.spec.fixed_point_bits or 0) / (rows if self.spec.takes_mean else 1), rows
        )
        count = math.fsum(each.rows if each.count is None else each.count for each in contributions)
        is_shared_out = self.spec.rule is None and not self.spec.takes_mean  # Divided by the size already.
        summed.per_count = (
            (contributions[0].size if is_shared_out else rows) / count if count > 0 else 0.0
        )  # NaN is not above 0.
        if not summed.per_count:
            return summed
        for name in self.ranges:
            if sums := [each.sums[name] for each in contributions if name in each.sums]:
                summed.dense[name] = reduce(operator.add, sums)
        for name in self.tables:
            if gradients := [(each.ids[name], each.sums[name]) for each in contributions if name in each.sums]:
                summed.tables[name] = gradients[0] if len(gradients) == 1 else summed_by_id(gradients)
            if self.spec.counts_sightings and gradients:
                counts = [
                    (each.ids[name], each.sightings[name][:, None]) for each in contributions if name in each.sums
                ]
                summed.sightings[name] = (counts[0] if len(counts) == 1 else summed_by_id(counts))[1][:, 0]
        if self.spec.clip_norm is not None:
            learned, scale = summed.dense.keys() - self.spec.buffers, summed.scale * summed.per_count
            summed.terms = dense_terms({name: summed.dense[name] for name in learned}, scale)
            summed.terms |= {name: table_terms(*each, scale) for name, each in summed.tables.items()}
        return summed
