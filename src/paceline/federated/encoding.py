"""Turning rows into a model's inputs, by the features that the sites have agreed on.

`features["scaling"]` has a mean and a deviation for each of `numbers_of`. `features["categories"]` has, for each text
column, the hashed `values` that have an input of their own, and the count of `buckets` that all others share.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.column_kinds import LIST_MARKS
from paceline.data.dialect import column_key
from paceline.errors import InputError
from paceline.federated.cells import Items, items_of, spans
from paceline.federated.column_types import TEXT_KINDS, kind_of, merged_types
from paceline.federated.rows import ClientRows
from paceline.federated.secure.sketch import mixed
from paceline.federated.settings import FederatedSettings

_EARLIER_CATEGORY = {"values": [], "buckets": 32, "hashes": 1}  # of a model that stores none
_DAY, _YEAR_2020 = 86_400, 1_577_836_800
_CYCLES = (24, 7, 12)  # hours, weekdays and months
_TIME_LIMIT, _WEIGHT_LIMIT = 2.0, 10.0
_DENSE_VALUES = 1 << 22

Entries = tuple[Indices, Indices, Array]  # The row, the place and the value of inputs that are not 0.


class SparseInputs:
    """Inputs that are mostly zeros. Indexing gives some rows as a matrix, as an array's would."""

    def __init__(self, entries: Entries, shape: tuple[int, int]) -> None:
        rows, places, values = entries
        order, self.shape = rows.argsort(kind="stable"), shape
        self._places, self._values = places[order], values[order].astype(np.float32)
        self._starts = np.searchsorted(rows[order], np.arange(shape[0] + 1))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Indices | slice) -> Floats:
        chosen = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        sizes = self._starts[chosen + 1] - self._starts[chosen]
        dense, taken = np.zeros((len(chosen), self.shape[1]), np.float32), spans(self._starts[chosen], sizes)
        dense[np.repeat(np.arange(len(chosen)), sizes), self._places[taken]] = self._values[taken]
        return dense


ModelInputs = Floats | SparseInputs


def category_of(features: dict[str, Any], name: str) -> dict[str, Any]:
    return dict(features.get("categories", {}).get(name, _EARLIER_CATEGORY))


def width_of(features: dict[str, Any]) -> int:
    return sum(_width(features, name) for name in features["columns"]) or math.prod(features["shape"])


def outputs_of(features: dict[str, Any]) -> int:
    return len(features["classes"]) or 1


def is_regression(features: dict[str, Any]) -> bool:
    return features.get("classes") == []


def number_names(features: dict[str, Any]) -> list[str]:
    """Return the names of all that is scaled: numbers, vectors' entries, times, items' weights, and a target."""
    names = []
    for name, column_type in features["columns"].items():
        if (kind := kind_of(column_type)) == "vector":
            names += [f"{name}[{place}]" for place in range(_width(features, name))]
        elif kind not in ("category", "list"):
            names.append(name)
    return names + [features["label"]] * is_regression(features)


def numbers_of(rows: ClientRows, features: dict[str, Any], settings: FederatedSettings) -> Array:
    """Return a column for each of `number_names`, with NaN for blanks."""
    columns: list[Any] = [np.empty((len(rows), 0))]
    for name, column_type in features["columns"].items():
        if (kind := kind_of(column_type)) == "weighted":
            items, largest = column_items(rows, name, features, settings), np.full(len(rows), np.nan)
            np.fmax.at(largest, items.rows, np.abs(items.weights))
            columns.append(largest)
        elif kind not in TEXT_KINDS:
            cells = rows.column(name, column_type)
            columns.append(_days(cells) if kind == "time" else cells)
    return np.column_stack(columns + [rows.labels] * is_regression(features))


def column_items(rows: ClientRows, name: str, features: dict[str, Any], settings: FederatedSettings) -> Items:
    kind, _, separator = features["columns"][name].partition(":")
    # Cells of a hashed list may each have a separator of their own.
    named = LIST_MARKS.strip() if name in map(column_key, settings.lists) else "|"
    separators = separator + (settings.list_separator or named)
    cells = rows.column(name, features["columns"][name])
    return items_of(cells, separators, kind == "weighted", name in features.get("verbatim", ()))


def inputs_of(rows: ClientRows, features: dict[str, Any], settings: FederatedSettings) -> ModelInputs:
    """Return the inputs, with the columns in order of name. A column that the rows lack is blank."""
    if not (rows.columns and features["columns"]) and rows.shape != features["shape"]:
        raise InputError(
            f"A row of {rows.source} has the shape {rows.shape}, and one of the model {features['shape']}. "
            "Make them alike."
        )
    if not rows.columns:
        return rows.images.reshape(len(rows), width_of(features)) * np.float32(1 / 255)
    merged_types([("the model", features["columns"]), (rows.source, rows.columns)])
    pieces, at = [], 0
    for name in features["columns"]:
        pieces += [(own, at + places, values) for own, places, values in _entries(rows, name, features, settings)]
        at += _width(features, name)
    own, places, values = map(np.concatenate, zip(*pieces, strict=True))
    inputs = SparseInputs((own, places, values), (len(rows), at))
    return inputs[:] if len(rows) * at <= max(_DENSE_VALUES, 4 * len(values)) else inputs


def check_has_columns(rows: ClientRows, features: dict[str, Any]) -> None:
    for name in sorted(features["columns"].keys() - rows.columns.keys())[:1] if rows.columns else ():
        raise InputError(f"the model has the column {name!r}, and {rows.source} does not. Add it.")


def targets_of(rows: ClientRows, features: dict[str, Any]) -> Array:
    """Return each row's class as a number or, for regression, its label."""
    if rows.labels is None:
        raise InputError(f"{rows.source} has no labels, in a column {features['label']!r}. Add them, or use predict.")
    if is_regression(features):
        return rows.labels.astype(np.float32)
    names, indices = np.unique(rows.labels, return_inverse=True)
    for name in [name for name in names.tolist() if name not in features["classes"]][:1]:
        raise InputError(
            f"{rows.source} has the label {name!r}, but the model's are {', '.join(features['classes'][:20])}. Mend it."
        )
    return np.array([features["classes"].index(name) for name in names], np.int64)[indices]


def buckets_of(ids: Indices, category: dict[str, Any]) -> list[Indices]:
    """Return each id's bucket under each hash. With two hashes, two values hardly ever share both buckets."""
    hashes = [ids, (mixed(ids.astype(np.uint64), 0) >> np.uint64(1)).astype(np.int64)][: category["hashes"]]
    size = category["buckets"] // len(hashes)
    return [number * size + each % size for number, each in enumerate(hashes)]


def _width(features: dict[str, Any], name: str) -> int:
    kind, _, length = features["columns"][name].partition(":")
    if kind in TEXT_KINDS:
        category = category_of(features, name)
        return int(len(category["values"]) + category["buckets"])
    return int(length) if kind == "vector" else 1 + sum(_CYCLES) if kind == "time" else 1


def _entries(rows: ClientRows, name: str, features: dict[str, Any], settings: FederatedSettings) -> Iterator[Entries]:
    scaling, kind = features["scaling"] or {}, kind_of(features["columns"][name])
    if kind in TEXT_KINDS:
        items = column_items(rows, name, features, settings)
        mean, deviation = scaling.get(name, (1, 0))
        weights = (items.weights / max(1, mean + 2 * deviation)).clip(-_WEIGHT_LIMIT, _WEIGHT_LIMIT)
        yield from _category_entries(items._replace(weights=weights), category_of(features, name))
        return
    cells = rows.column(name, features["columns"][name])
    for place, column in enumerate(cells.T if kind == "vector" else [cells]):
        known = np.flatnonzero(~np.isnan(column))
        scale = scaling.get(f"{name}[{place}]" if kind == "vector" else name)
        if kind != "time":
            yield known, np.full(len(known), place), _scaled(column[known], scale)
            continue
        # A later time counts as the end of the training rows' span, and does not carry a trend on.
        trend = _scaled(_days(column[known]), scale).clip(-_TIME_LIMIT, _TIME_LIMIT)
        yield known, np.zeros(len(known), np.int64), trend
        seconds = column[known].astype(np.int64)
        months = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
        for number, count in enumerate((seconds // 3600, seconds // _DAY + 3, months)):
            yield known, 1 + sum(_CYCLES[:number]) + count % _CYCLES[number], np.ones(len(known))


def _category_entries(items: Items, category: dict[str, Any]) -> Iterator[Entries]:
    values = np.array(category["values"], np.int64)  # They are sorted.
    is_own = np.isin(items.ids, values)
    yield items.rows[is_own], values.searchsorted(items.ids[is_own]), items.weights[is_own]
    for buckets in buckets_of(items.ids[~is_own], category):
        yield items.rows[~is_own], len(values) + buckets, items.weights[~is_own] / math.sqrt(category["hashes"])


def _scaled(values: Array, scale: list[float] | None) -> Array:
    """With no scale, a number x becomes sign(x) log(1 + |x|)."""
    return np.asarray(
        np.sign(values) * np.log1p(np.abs(values)) if scale is None else (values - scale[0]) / (scale[1] or 1)
    )


def _days(seconds: Array) -> Array:
    """Count from a recent day, so that the span of the times shows in their magnitudes."""
    return np.asarray((seconds - _YEAR_2020) / _DAY)
