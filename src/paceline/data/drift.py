"""Noticing a column that is no longer as it was in training: spelled anew by a spreadsheet, or emptied by a bad join.

The model could not use it, and its scores would be worse without any error.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.data.columns import Columns
from paceline.data.delimited import TableParser
from paceline.data.lines import Lines
from paceline.data.records import Records
from paceline.data.sparse import by_field, filled_cells

_COMMON_IDS, _LEAST_SHARE, _FEWEST_ROWS = 16, 0.3, 50
_REMEMBERED_IDS = 8 * _COMMON_IDS

Habits = dict[str, dict[str, Any]]


def habits(columns: Columns, records: Records, sample: Lines) -> Habits:
    """For each column that is mostly filled: its `common` ids, if few fill many cells, and whether it has `lists`."""
    found: Habits = {}
    for name, filled, cells in _surveyed(columns, records, sample):
        ids, counts = np.unique(cells, return_counts=True)
        top = np.argsort(-counts, kind="stable")[:_COMMON_IDS]
        if filled >= max(_FEWEST_ROWS, _LEAST_SHARE * len(sample)):
            common = ids[top].tolist() if counts[top].sum() >= _LEAST_SHARE * len(cells) else []
            found[name] = {"common": common, "lists": len(cells) > (1 + _LEAST_SHARE) * filled}
    return found


def merged(earlier: Habits, later: Habits) -> Habits:
    """Keep the later habits, and beside them the ids that were common of late, which the model still knows."""
    found: Habits = {}
    for name, habit in later.items():
        common = habit["common"] and [*dict.fromkeys(habit["common"] + earlier.get(name, {}).get("common", []))]
        found[name] = habit | {"common": common[:_REMEMBERED_IDS]}
    return found


def changes(columns: Columns, before: Habits, records: Records, sample: Lines) -> dict[str, list[str]]:
    """Return the columns that have changed, by what to say of them."""
    found: dict[str, list[str]] = {}
    for name, filled, cells in _surveyed(columns, records, sample):
        if name not in before or 0 < filled < _FEWEST_ROWS:
            continue
        if not filled:
            found.setdefault("every sampled cell is blank, unlike in training, in", []).append(name)
        elif before[name]["common"] and not np.isin(cells, np.array(before[name]["common"], np.uint64)).any():
            found.setdefault("none of the values that were common in training is in", []).append(name)
        elif before[name]["lists"] and len(cells) == filled:
            found.setdefault(f"no sampled cell has {columns.lists[name]!r} between its items in", []).append(name)
    return found


def _surveyed(columns: Columns, records: Records, sample: Lines) -> Iterator[tuple[str, int, Any]]:
    """Yield each feature's count of filled cells, and its ids."""
    rows = TableParser(columns, buckets=False, blanks=False)(records, sample, need_labels=False, skip_bad=True)
    assert rows.numbers is not None
    if len(rows) >= _FEWEST_ROWS:
        for name, numbers in zip(columns.numbers, rows.numbers.T, strict=False):
            yield name, int(np.isfinite(numbers).sum()), []
        filled = filled_cells(rows, len(columns.hashed)).tolist()
        yield from zip(columns.hashed, filled, by_field(rows, len(columns.hashed)), strict=True)
