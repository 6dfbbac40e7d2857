"""One server's parameters and optimiser state. A one-process job has a single shard, called directly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.compiled.jit import compiled
from paceline.ps.layout import Layout, Part
from paceline.ps.ledger import Ledger, Slice
from paceline.tables.index import distinct
from paceline.tables.table import Table

_PART_BYTES = 8 << 20
_ONLY_ROW = np.zeros(1, np.int64)


@dataclass
class Contribution:
    """A slice's gradients for one shard, summed over its good rows. A table's follow its distinct ids."""

    rows: int = 0
    sums: dict[str, Array] = field(default_factory=dict)
    ids: dict[str, Ids] = field(default_factory=dict)


class Shard:
    """`age` is the count of steps that the state had already taken when this run's step 0 began."""

    def __init__(self, layout: Layout, server: int, step: int = 0, age: int = 0, stateful: bool = True) -> None:
        self.spec, self.stretches, self._age = layout.spec, layout.stretches[server], age
        states = self.spec.rule.states if stateful else 0
        self.ledger: Ledger[Contribution] = Ledger(step)
        self.tables = {name: Table(spec, states) for name, spec in self.spec.tables.items()}
        self._dense = {
            name: np.zeros((1, 1 + states, stretch.stop - stretch.start), np.float32)
            for name, stretch in self.stretches.items()
        }

    def dense_values(self) -> dict[str, Floats]:
        """Return flat views, which the next step changes."""
        return {name: block[0, 0] for name, block in self._dense.items()}

    def table_rows(self, ids: Mapping[str, Ids]) -> dict[str, Floats]:
        return {name: self.tables[name].read(wanted) for name, wanted in ids.items()}

    def push(self, piece: Slice, contribution: Contribution) -> None:
        """Take a slice's gradients, and apply the step once its slices cover the batch."""
        if complete := self.ledger.add(piece, contribution):
            self._apply([each for each in complete if each.rows])

    def usage(self) -> dict[str, int]:
        held = sum(table.nbytes for table in self.tables.values())
        held += sum(block.nbytes for block in self._dense.values())
        return {"ids": sum(map(len, self.tables.values())), "bytes": held}

    def dump(self, number: int) -> Part | None:
        """Return that part of the state, as views, or None past the last."""
        if self._dense and number == 0:
            return Part({(name, self.stretches[name].start): block[0] for name, block in self._dense.items()}, {})
        number -= bool(self._dense)
        for name, table in self.tables.items():
            rows_in_part = max(1, _PART_BYTES // table.rows.strides[0]) if len(table) else 1
            if (first := number * rows_in_part) < len(table):
                span = slice(first, first + rows_in_part)
                return Part({}, {name: (table.ids[span], table.rows[span])})
            number -= -(-len(table) // rows_in_part)
        return None

    def load(self, part: Part) -> None:
        """Take this shard's share of a part. Optimiser state is kept as far as both sides have it."""
        for (name, offset), block in part.dense.items():
            start, own = offset - self.stretches[name].start, self._dense[name][0]
            own[: len(block), start : start + block.shape[1]] = block[: len(own)]
        for name, (ids, rows) in part.tables.items():
            slots = self.tables[name].admit(ids)
            held = self.tables[name].rows
            held[slots, : rows.shape[1]] = rows[:, : held.shape[1]]

    def _apply(self, contributions: Sequence[Contribution]) -> None:
        if not contributions:
            return  # Every row was skipped: the step counts, and changes nothing.
        scale = 2.0 ** -(self.spec.fixed_point_bits or 0) / sum(each.rows for each in contributions)
        rule, step = self.spec.rule, self._age + self.ledger.step
        for name, block in self._dense.items():
            total = reduce(np.add, (each.sums[name] for each in contributions))
            rule.apply(block, _ONLY_ROW, total.reshape(1, -1), scale, step)
        for name, table in self.tables.items():
            ids, sums = _merged([(each.ids[name], each.sums[name]) for each in contributions])
            slots = table.admit(ids)
            rule.apply(table.rows, slots, sums, scale, step)


def _merged(gradients: Sequence[tuple[Ids, Array]]) -> tuple[Ids, Array]:
    if len(gradients) == 1:
        return gradients[0]
    ids, places = distinct(np.concatenate([ids for ids, _ in gradients]))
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
