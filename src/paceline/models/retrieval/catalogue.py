"""The items among which a model chooses: each one's id, its value as the user wrote it, and its features."""

from dataclasses import dataclass, fields, replace
from itertools import pairwise

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids, Indices
from paceline.data import cells
from paceline.data.columns import Columns
from paceline.data.delimited import TableParser
from paceline.data.lines import Lines
from paceline.data.records import BLOCK_ROWS, Records
from paceline.data.samples import sample_columns
from paceline.data.sparse import SparseRows, taken
from paceline.embedding.index import distinct
from paceline.embedding.table import HashTable, TableSpec
from paceline.errors import InputError
from paceline.models.rows.fields import FieldReader
from paceline.trainer.plan import RowDataset

_SCANNED_BLOCKS = 256


class ItemParser:
    """Reads the item's columns. A row whose item is blank is a bad row."""

    def __init__(self, columns: Columns, key: str, buckets: bool) -> None:
        self.key, self._parse = key, TableParser(replace(columns, weight=None), buckets=buckets, blanks=True)
        self._field, self._blank = columns.hashed.index(key), cells.hashed("", columns.key_of(key))

    def __call__(self, records: Records, lines: Lines, skip_bad: bool) -> tuple[SparseRows, Ids]:
        """Return the good rows, and each one's item."""
        rows = self._parse(records, lines, need_labels=False, skip_bad=skip_bad)
        keys = rows.ids[rows.fields == self._field]
        if not (is_blank := keys == self._blank).any():
            return rows, keys
        if not skip_bad:
            records.refuse(lines, rows.positions[is_blank], lambda _: f"column {self.key}: the item is blank.")
        return taken(rows, np.flatnonzero(~is_blank)), keys[~is_blank]


@dataclass(frozen=True)
class Catalogue:
    """The items are in the order of their keys. Their features are as in `SparseRows`."""

    keys: Ids
    shares: Floats  # of the training rows
    name_offsets: Indices
    names: Bytes
    offsets: Indices
    ids: Ids
    values: Floats
    fields: Array
    numbers: Array

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def of(cls, rows: SparseRows, keys: Ids, names: list[bytes], shares: Floats) -> "Catalogue":
        rows, names = taken(rows, order := keys.argsort()), [names[at] for at in order.tolist()]
        assert rows.fields is not None
        assert rows.numbers is not None
        texts = np.cumsum([0, *map(len, names)]), np.frombuffer(b"".join(names), np.uint8)
        return cls(keys[order], shares[order], *texts, rows.offsets, rows.ids, rows.values, rows.fields, rows.numbers)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "Catalogue":
        """Compiled code follows its offsets and fields, so the model checks those before it is used."""
        if lacking := [each.name for each in fields(cls) if each.name not in arrays]:
            raise InputError(f"The model lacks its items' {lacking[0]}. Export it again.")
        return cls(**{each.name: arrays[each.name] for each in fields(cls)})

    def is_consistent(self, field_count: int, number_count: int) -> bool:
        for edges, end in ((self.offsets, len(self.ids)), (self.name_offsets, len(self.names))):
            if len(edges) != len(self) + 1 or edges[0] != 0 or edges[-1] != end or (np.diff(edges) < 0).any():
                return False
        has_sizes = len(self.ids) == len(self.values) == len(self.fields) and self.numbers.shape == (
            len(self),
            number_count,
        )
        return has_sizes and bool(((self.fields >= 0) & (self.fields < field_count)).all())

    def rows(self) -> SparseRows:
        every = np.ones(len(self), np.float32)
        return SparseRows(
            np.arange(len(self)), every, every, self.offsets, self.ids, self.values, self.fields, self.numbers
        )

    def raw_names(self) -> list[bytes]:
        text, offsets = self.names.tobytes(), self.name_offsets.tolist()
        return [text[start:stop] for start, stop in pairwise(offsets)]

    def places(self, keys: Ids) -> Indices:
        """Return -1 for an item that it lacks."""
        places = self.keys.searchsorted(keys).clip(max=len(self) - 1)
        return np.where(self.keys[places] == keys, places, -1)

    def for_columns(self, before: FieldReader, after: FieldReader) -> "Catalogue":
        """Return the items as a model with other columns reads them. They have nothing in a new column."""
        places = {name: at for at, name in enumerate(after.field_names)}
        moved = np.array([places.get(name, -1) for name in before.field_names], np.int32)[self.fields]
        kept, numbers = moved >= 0, np.full((len(self), after.numbers), np.nan)
        for at, name in enumerate(after.number_names):
            numbers[:, at] = self.numbers[:, before.number_names.index(name)] if name in before.number_names else np.nan
        offsets = np.append(0, kept.cumsum())[self.offsets]
        return replace(
            self, offsets=offsets, ids=self.ids[kept], values=self.values[kept], fields=moved[kept], numbers=numbers
        )

    def with_earlier(self, earlier: "Catalogue") -> "Catalogue":
        """Add the items that only an earlier run has seen. No training row has them now."""
        kept, names = np.flatnonzero(self.places(earlier.keys) < 0), earlier.raw_names()
        rows = joined([self.rows(), taken(earlier.rows(), kept)])
        keys, shares = np.append(self.keys, earlier.keys[kept]), np.pad(self.shares, (0, len(kept)))
        return Catalogue.of(rows, keys, self.raw_names() + [names[at] for at in kept.tolist()], shares)


def joined(parts: list[SparseRows]) -> SparseRows:
    arrays = (
        np.concatenate([getattr(each, name) for each in parts]) for name in ("ids", "values", "fields", "numbers")
    )
    offsets = np.cumsum(np.concatenate([[0], *(np.diff(each.offsets) for each in parts)]))
    every = np.ones(len(offsets) - 1, np.float32)
    return SparseRows(np.arange(len(every)), every, every, offsets, *arrays)


def scanned(dataset: RowDataset, parse: ItemParser, skip_bad: bool) -> Catalogue:
    """Read all the rows, from the last to the first, so that each item has the features of its latest row."""
    seen, counts, records = HashTable(TableSpec(1), 0), np.zeros(0), dataset.records
    parts, every_key, names = list[SparseRows](), list[Ids](), list[bytes]()
    for first in reversed(range(dataset.first, dataset.stop, size := _SCANNED_BLOCKS * BLOCK_ROWS)):
        lines = RowDataset(records, first, min(first + size, dataset.stop)).sample(_SCANNED_BLOCKS + 1)
        rows, keys = parse(records, lines, skip_bad)
        (found, which), known = distinct(keys), len(seen)
        slots, latest = seen.admit(found), np.zeros(len(found), np.int64)
        latest[which] = np.arange(len(which))
        counts = np.pad(counts, (0, len(seen) - known))
        counts[slots] += np.bincount(which, minlength=len(found))
        if len(new := np.sort(latest[slots >= known])):  # In the files' order, in which their cells come.
            parts.append(taken(rows, new))
            every_key.append(keys[new])
            column = sample_columns(records, lines.take(rows.positions[new]), [parse.key])[parse.key]
            names += [each.encode() for each in column.cells]
    if not len(seen):
        raise InputError(f"No good row has an item in {parse.key}. Check the files.")
    keys = np.concatenate(every_key)
    return Catalogue.of(joined(parts), keys, names, (counts[seen.admit(keys)] / len(dataset)).astype(np.float32))
