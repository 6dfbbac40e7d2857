"""What changed from one model to a later one. Tables are compared and merged a block at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from paceline.arrays import Array, Ids
from paceline.serving.sorted_table import SortedTable, TableRows, TableWriter, id_ranges
from paceline.serving.sorting import merged
from paceline.serving.stored import StoredModel


@dataclass(frozen=True)
class Changes:
    """A whole model is its changes from nothing."""

    tensors: dict[str, Array] = field(default_factory=dict)
    tables: dict[str, SortedTable] = field(default_factory=dict)  # new and changed
    evicted: dict[str, SortedTable] = field(default_factory=dict)  # with no values

    @classmethod
    def between(cls, earlier: StoredModel, later: StoredModel) -> "Changes":
        changes = cls({name: each for name, each in later.tensors.items() if _differs(each, earlier.tensors.get(name))})
        for name, table in later.tables.items():
            if name in earlier.tables and earlier.tables[name].dim == table.dim:
                changes.tables[name], changes.evicted[name] = _compared(earlier.tables[name], table)
            else:
                changes.tables[name] = table
        for name, table in earlier.tables.items():
            if name not in later.tables or later.tables[name].dim != table.dim:
                changes.evicted[name] = SortedTable(0, [TableRows.of_ids(each.ids) for each in table.pieces])
        return changes


def applied(deltas: Iterable[Changes], earlier: StoredModel) -> StoredModel:
    """Return the model after all the deltas. However many change a table, it is written once, to scratch space."""
    tensors, layers = dict(earlier.tensors), {name: [table] for name, table in earlier.tables.items()}
    for delta in deltas:
        tensors |= delta.tensors
        for name, layer in (*delta.evicted.items(), *delta.tables.items()):
            layers.setdefault(name, []).append(layer)
    tables = {name: _flattened(each) for name, each in layers.items()}
    return replace(earlier, tensors=tensors, tables={name: each for name, each in tables.items() if len(each)})


def _flattened(layers: list[SortedTable]) -> SortedTable:
    if len(layers) == 1 and layers[0].dim:
        return layers[0]
    # Rows of another width were evicted before the table began again.
    dim = next((each.dim for each in reversed(layers) if each.dim), 0)
    writer = TableWriter(dim)
    for block in merged([each for each in layers if each.dim in (0, dim)]):
        writer.append(block)
    return writer.table()


def _differs(one: Array, other: Array | None) -> bool:
    return other is None or (one.dtype, one.shape) != (other.dtype, other.shape) or one.tobytes() != other.tobytes()


def _compared(earlier: SortedTable, later: SortedTable) -> tuple[SortedTable, SortedTable]:
    """Return the rows that are new or changed, and the ids that are gone."""
    changed, evicted = TableWriter(later.dim), TableWriter(0)
    for low, high in id_ranges([earlier, later]):
        old, new = (TableRows.joined(each.between(low, high), each.dim) for each in (earlier, later))
        places, is_same = _find(new.ids, old.ids)
        is_gone = np.ones(len(old.ids), bool)
        is_gone[places[is_same]] = False
        if len(old.ids):
            # By their bits, so that base plus delta is the model exactly, down to the sign of a zero.
            is_same &= (old.values.take(places, axis=0).view(np.uint32) == new.values.view(np.uint32)).all(axis=1)
        changed.append(new.take(np.flatnonzero(~is_same)))
        evicted.append(TableRows.of_ids(old.ids[is_gone]))
    return changed.table(), evicted.table()


def _find(ids: Ids, among: Ids) -> tuple[Array, Array]:
    """Return each id's place among rising ones, and whether it is there."""
    places = np.minimum(among.searchsorted(ids), len(among) - 1)
    return places, among[places] == ids if len(among) else np.zeros(len(ids), bool)
