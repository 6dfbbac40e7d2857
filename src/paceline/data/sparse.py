"""Rows of any number of (id, value) features, and what their text formats share."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids, Indices
from paceline.data.buckets import bucket
from paceline.data.lines import SPACE, TAB, Lines, quoted
from paceline.data.numbers import as_label
from paceline.data.records import Records
from paceline.data.targets import Target
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.keyed import draw, mix

COLON, BAR = b":|"
LARGEST_WEIGHT = 1e6
LARGEST_VALUE = 1e15  # FTRL squares gradients, and float32 must hold the result.

# A parser's verdict on a row is one of these, and where in the text the word at fault starts.
GOOD, NO_LABEL, BAD_LABEL, BAD_VALUE = range(4)
_FAULTS = {
    NO_LABEL: "a label is expected before {}",
    BAD_LABEL: "the label {} is not 1, 0 or -1; for other labels, give --task",
    BAD_VALUE: f"the value in {{}} is not a number within ±{LARGEST_VALUE:g}",
}


@dataclass(frozen=True)
class SparseRows:
    """Row i has the features `ids[offsets[i]:offsets[i + 1]]`, with those `values`."""

    positions: Indices  # among the lines that were read; a skipped row leaves a gap
    labels: Floats  # [rows], or with several labels [rows, labels]. NaN where there is none.
    weights: Floats
    offsets: Indices
    ids: Ids
    values: Floats
    fields: Array | None = None  # Each feature's column in a table, or its field in libffm.
    numbers: Array | None = None  # A table's, as float64 [rows, columns], with NaN for blanks.
    groups: Ids | None = None
    seconds: Array | None = None  # A table's times, as `numbers` are.

    def __len__(self) -> int:
        return len(self.positions)


def taken(rows: SparseRows, which: Indices) -> SparseRows:
    """Return these of the rows, in this order."""
    sizes = np.diff(rows.offsets)[which]
    offsets = np.append(0, sizes.cumsum())
    own = np.arange(offsets[-1]) + np.repeat(rows.offsets[which] - offsets[:-1], sizes)
    fields = None if rows.fields is None else rows.fields[own]
    of_rows = {
        name: each[which] for name in ("numbers", "groups", "seconds") if (each := getattr(rows, name)) is not None
    }
    first = rows.positions[which], rows.labels[which], rows.weights[which]
    return SparseRows(*first, offsets, rows.ids[own], rows.values[own], fields, **of_rows)


def by_field(rows: SparseRows, count: int) -> list[Ids]:
    """Return the ids in each of so many fields."""
    assert rows.fields is not None
    ends = np.bincount(rows.fields, minlength=count).cumsum()
    return np.split(rows.ids[rows.fields.astype(np.int16).argsort(kind="stable")], ends)[:count]


def filled_cells(rows: SparseRows, count: int) -> Indices:
    """Return how many of a table's rows have something in each field."""
    assert rows.fields is not None
    is_first = np.diff(rows.fields, prepend=-1, append=-1) != 0
    is_first[rows.offsets] = True
    return np.bincount(rows.fields[is_first[:-1]], minlength=count)[:count]


def in_buckets(ids: Ids, values: Floats) -> tuple[Ids, Floats]:
    """Return sparse features with each value beyond ±1 as a bucket, which is a feature of value 1."""
    _to_buckets(ids := ids.copy(), values := values.copy(), np.empty((1, 0)))
    return ids, values


@compiled
def _to_buckets(ids: Ids, values: Floats, no_edges: Array) -> None:
    for at in range(len(ids)):
        if abs(values[at]) > 1:
            ids[at], values[at] = draw(mix(ids[at]), bucket(no_edges, 0, float(values[at]))), 1


def usual_weight(weights: Floats) -> float:
    """Return the mean of the weights above 0, to two digits."""
    return float(f"{counted.mean():.2g}") if len(counted := weights[weights > 0]) else 1.0


def uneven_weights(rows: SparseRows) -> Floats | None:
    return None if (rows.weights == 1).all() else rows.weights


class LabelForm(NamedTuple):
    """A label is one of the `classes`, or a number within the bounds, or with neither it is 1, 0 or -1."""

    classes: Array
    least: float
    most: float


@borrowing
def sparse_label(number: float, form: LabelForm) -> float:
    """Return NaN for a number that is no label."""
    if form.least <= form.most:
        return number if form.least <= number <= form.most else math.nan
    for place in range(len(form.classes)):
        if form.classes[place] == number:
            return float(place)
    return math.nan if len(form.classes) else as_label(number)


class Parsed:
    """Room for a parser's output. A bad row leaves no features, so the good rows' stay contiguous."""

    def __init__(self, lines: Lines, least_bytes_per_feature: int, has_fields: bool, target: Target | None) -> None:
        self._lines, rows = lines, len(lines)
        classes, bounds = (target.classes, target.bounds) if target else ((), (math.inf, -math.inf))
        self.label_form = LabelForm(np.array(classes, float), *bounds)
        self._faults = _FAULTS | ({BAD_LABEL: f"the label {{}} is not {target.expected()}"} if target else {})
        # Pages that are never written cost nothing.
        room = int((lines.spans[:, 1] - lines.spans[:, 0]).sum()) // least_bytes_per_feature + rows
        self.verdicts = np.empty((rows, 2), np.int64)
        self.labels, self.weights = np.empty(rows, np.float32), np.ones(rows, np.float32)
        self.offsets = np.zeros(rows + 1, np.int64)
        self.ids, self.values = np.empty(room, np.uint64), np.empty(room, np.float32)
        self.fields = np.empty(room if has_fields else 0, np.int32)

    def good_rows(self, records: Records, skip_bad: bool, faults: dict[int, str]) -> SparseRows:
        good = np.flatnonzero(self.verdicts[:, 0] == GOOD)
        if len(good) < len(self._lines) and not skip_bad:
            bad = np.flatnonzero(self.verdicts[:, 0] != GOOD)
            records.refuse(self._lines, bad, lambda row: self._explain(row, self._faults | faults))
        count = self.offsets[-1]
        offsets = np.append(self.offsets[good], count)
        features = self.ids[:count], self.values[:count], self.fields[:count] if len(self.fields) else None
        return SparseRows(good, self.labels[good], self.weights[good], offsets, *features)

    def _explain(self, row: int, faults: dict[int, str]) -> str:
        fault, start = self.verdicts[row].tolist()
        record, at = self._lines.record(row), start - int(self._lines.spans[row, 0])
        word = quoted(b"".join(record[at:].split()[:1]))
        return f"column {len(record[:at].decode(errors='replace')) + 1}: {faults[fault].format(word)}."


@inlined
def is_gap(byte: np.uint8) -> bool:
    return (byte == SPACE) | (byte == TAB)  # type: ignore[no-any-return]


@inlined
def skip_gaps(text: Bytes, at: int, stop: int) -> int:
    while at < stop and is_gap(text[np.uint64(at)]):
        at += 1
    return at
