"""Feature crosses: one more feature for each combination of a row's features from some fields."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.data import wabbit
from paceline.data.headers import listed, resolved_name
from paceline.data.reading import columns_of
from paceline.data.sparse import LARGEST_VALUE, SparseRows
from paceline.errors import InputError
from paceline.kernels.jit import borrowing, compiled
from paceline.kernels.keyed import draw, mix

ALL = "all"
MOST_IN_ROW = 10_000

_ANY, _NONE = -1, -2  # In place of a field.


class Crosses:
    """A cross's id is mix(Σ draw(id, 0)) over its features, and its value is the product of theirs."""

    def __init__(self, typed: Sequence[str], format: str, features: dict[str, Any]) -> None:
        self._format, self._columns = format, columns_of(features)
        self.named = {each: self._fields_of(each) for each in typed}
        found = {own for each in self.named.values() for own in each}
        found = {each for each in found if each[2] != _NONE or each[0] == _ANY or ALL not in typed}
        self._fields = np.array(sorted(found), np.int64).reshape(-1, 3)

    def _fields_of(self, cross: str) -> list[tuple[int, ...]]:
        if cross == ALL:
            return [(_ANY, _ANY, _NONE)]
        if not 2 <= len(names := cross.split(":")) <= 3:
            raise InputError(f"--cross {cross} must name two or three columns, as in user:item, or be {ALL}.")
        return [(*sorted(each), _NONE)[:3] for each in product(*(self._named(name.strip()) for name in names))]

    def _named(self, name: str) -> list[int]:
        """A vector or a time has several fields."""
        if self._columns is not None:
            features, fields = self._columns.features, self._columns.field_names(buckets=True)
            if (name := resolved_name(name, features)) not in features:
                raise InputError(f"--cross names {name!r}, but the features are {listed(features, 40)}.")
            return [at for at, (own, _) in enumerate(fields) if own == name]
        if self._format == "vw":
            return [wabbit.field_of(name)]
        if self._format == "libffm" and name.isdecimal():
            return [int(name) & 0x7FFFFFFF]
        raise InputError(
            f"--cross names {name!r}, but libsvm has no fields and libffm numbers them. Give --cross {ALL}."
        )

    def fields(self) -> list[list[int]]:
        """Return those of each cross. -1 stands for any."""
        return [[field for field in each if field != _NONE] for each in self._fields.tolist()]

    def unseen(self, sample: SparseRows) -> list[str]:
        """Return the crosses of which these rows have none."""
        counts = {name: self._counts(sample, np.array(own, np.int64)) for name, own in self.named.items()}
        return [name for name, each in counts.items() if not each.any()]

    def added(self, rows: SparseRows) -> SparseRows:
        """Return the rows with the crosses after each one's own features. They no longer have fields."""
        counts = self._counts(rows, self._fields)
        if len(counts) and counts.max() > MOST_IN_ROW:
            raise InputError(
                f"--cross would give a row more than {MOST_IN_ROW:,} features. Cross fewer columns, or shorter lists."
            )
        offsets = rows.offsets + np.append(0, counts.cumsum())
        ids, values = np.empty(offsets[-1], np.uint64), np.empty(offsets[-1], np.float32)
        _cross((rows.offsets, rows.ids, rows.values, _fields_in(rows)), self._fields, counts, ids, values)
        return replace(rows, offsets=offsets, ids=ids, values=values, fields=None)

    def _counts(self, rows: SparseRows, fields: Indices) -> Indices:
        counts, features = np.zeros(len(rows), np.int64), (rows.offsets, rows.ids, rows.values, _fields_in(rows))
        _cross(features, fields, counts, rows.ids[:0], rows.values[:0])
        return counts


def _fields_in(rows: SparseRows) -> Array:
    return np.zeros(len(rows.ids), np.int32) if rows.fields is None else rows.fields


@compiled
def _mixed(feature: np.uint64) -> np.uint64:
    return draw(feature, 0)  # `mix` alone would leave libsvm's index 0 at 0.


@compiled
def _product(one: float, other: float) -> float:
    return min(max(one * other, -LARGEST_VALUE), LARGEST_VALUE)


@borrowing
def _cross(
    rows: tuple[Indices, Ids, Floats, Array], crosses: Indices, counts: Indices, ids: Ids, values: Floats
) -> None:
    """Count each row's crosses or, given room, write its features and those. No feature is crossed with itself."""
    (offsets, own_ids, own_values, fields), count, writes = rows, 0, len(ids) > 0
    for row in range(len(counts)):
        start, stop = offsets[row], offsets[row + 1]
        for at in range(start, stop if writes else start):
            ids[count], values[count], count = own_ids[at], own_values[at], count + 1
        first = count
        for cross in range(len(crosses)):
            one, two, three = crosses[cross, 0], crosses[cross, 1], crosses[cross, 2]
            for a in range(start, stop):
                if count - first > MOST_IN_ROW or (one != _ANY and fields[a] != one):
                    continue
                for b in range(a + 1 if one == two else start, stop):
                    if count - first > MOST_IN_ROW or (two != _ANY and fields[b] != two):
                        continue
                    pair, value = _mixed(own_ids[a]) + _mixed(own_ids[b]), _product(own_values[a], own_values[b])
                    if three == _NONE and writes:
                        ids[count], values[count] = mix(pair), value
                    count += three == _NONE
                    for c in range(stop if three == _NONE else b + 1 if two == three else start, stop):
                        if fields[c] == three and writes:
                            ids[count], values[count] = mix(pair + _mixed(own_ids[c])), _product(value, own_values[c])
                        count += fields[c] == three
        counts[row] = count - first
