"""One server's parameters and optimiser state. A one-process job has a single shard, called directly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.compiled.jit import compiled
from paceline.ps.layout import Layout, Part
from paceline.ps.ledger import ArrivalLedger, Ledger, Slice
from paceline.tables.index import distinct
from paceline.tables.table import Table

_ONLY_ROW = np.zeros(1, np.int64)


@dataclass
class Contribution:
    """A slice's gradients for one shard, summed over its good rows. A table's follow its distinct ids."""

    rows: int = 0
    sums: dict[str, Array] = field(default_factory=dict)
    ids: dict[str, Ids] = field(default_factory=dict)
    read_at: int | None = None  # The steps that had been applied when its values were pulled.


class Staleness(NamedTuple):
    """How many steps were applied between a slice's pull and its own step."""

    slices: int = 0
    total: int = 0
    most: int = 0

    def with_slice(self, missed: int) -> "Staleness":
        return Staleness(self.slices + 1, self.total + missed, max(self.most, missed))


class Shard:
    """`age` is the count of steps that the state had already taken when this run's step 0 began."""

    def __init__(self, layout: Layout, server: int, step: int = 0, age: int = 0, stateful: bool = True) -> None:
        self.staleness = Staleness()
        self.spec, self.stretches, self._age = layout.spec, layout.stretches[server], age
        states = self.spec.rule.states if stateful else 0
        self.ledger: Ledger[Contribution] = ArrivalLedger(step) if layout.slack is None else Ledger(step, layout.slack)
        self.tables = {name: Table(spec, states) for name, spec in self.spec.tables.items()}
        self.dense = {
            name: np.zeros((1, 1 + states, stretch.stop - stretch.start), np.float32)
            for name, stretch in self.stretches.items()
        }

    def dense_values(self) -> dict[str, Floats]:
        """Return flat views, which the next step changes."""
        return {name: block[0, 0] for name, block in self.dense.items()}

    def table_rows(self, ids: Mapping[str, Ids]) -> dict[str, Floats]:
        return {name: self.tables[name].read(wanted) for name, wanted in ids.items()}

    def push(self, piece: Slice, contribution: Contribution) -> None:
        """Take a slice's gradients, and apply the step once its slices cover the batch."""
        for step, complete in self.ledger.add(piece, contribution):
            for each in complete:
                missed = 0 if each.read_at is None else step - 1 - each.read_at
                self.staleness = self.staleness.with_slice(missed)
            self._apply([each for each in complete if each.rows], step)

    def usage(self) -> dict[str, Any]:
        held = sum(table.nbytes for table in self.tables.values())
        held += sum(block.nbytes for block in self.dense.values())
        return {"ids": sum(map(len, self.tables.values())), "bytes": held, "staleness": self.staleness}

    def dump(self, number: int) -> Part | None:
        """Return that part of the state, as views, or None past the last."""
        if self.dense and number == 0:
            return Part({(name, self.stretches[name].start): block[0] for name, block in self.dense.items()}, {})
        number -= bool(self.dense)
        for name, table in self.tables.items():
            if number < table.pages:
                return Part({}, {name: table.page(number)})
            number -= table.pages
        return None

    def load(self, part: Part) -> None:
        """Take this shard's share of a part. Optimiser state is kept as far as both sides have it."""
        for (name, offset), block in part.dense.items():
            start, own = offset - self.stretches[name].start, self.dense[name][0]
            own[: len(block), start : start + block.shape[1]] = block[: len(own)]
        for name, (ids, rows) in part.tables.items():
            self.tables[name].restore(ids, rows)

    def _apply(self, contributions: Sequence[Contribution], step: int) -> None:
        if not contributions:
            return  # Every row was skipped: the step counts, and changes nothing.
        rule = self.spec.rule
        rows = sum(each.rows for each in contributions) if rule.takes_mean else 1
        scale = 2.0 ** -(self.spec.fixed_point_bits or 0) / rows
        for name, block in self.dense.items():
            total = reduce(np.add, (each.sums[name] for each in contributions))
            rule.apply(block, _ONLY_ROW, total.reshape(1, -1), scale, self._age + step)
        for name, table in self.tables.items():
            gradients = [(each.ids[name], each.sums[name]) for each in contributions]
            ids, sums = gradients[0] if len(gradients) == 1 else summed_by_id(gradients)
            slots = table.admit(ids)
            rule.apply(table.rows, slots, sums, scale, self._age + step)


def summed_by_id(gradients: Sequence[tuple[Ids, Array]]) -> tuple[Ids, Array]:
    """Return the distinct ids, and the sum of each one's rows."""
    ids, places = distinct(np.concatenate([ids for ids, _ in gradients]))
    if len(gradients) == 1 and len(ids) == len(places):
        return gradients[0]
    total = np.zeros((len(ids), gradients[0][1].shape[1]), gradients[0][1].dtype)
    for _, sums in gradients:
        _add_rows(total, places[: len(sums)], sums)
        places = places[len(sums) :]
    return ids, total


@compiled
def _add_rows(total: Array, places: Indices, sums: Array) -> None:
    for at in range(len(places)):
        place = np.uint64(places[at])
        for column in range(sums.shape[1]):
            total[place, column] += sums[at, column]
