"""What each column of a table is to a model. It is decided once, from a sample, and stored."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data import criteo
from paceline.data.buckets import fit_edges
from paceline.data.dialect import column_key, in_natural_order, is_unnamed
from paceline.data.headers import is_rounded_id, listed, resolved_name
from paceline.data.labels import Labels, describe_labels, label_key
from paceline.data.normalising import ITEM_MARK
from paceline.data.number_format import NUMBER, is_blank
from paceline.data.options import ReadOptions
from paceline.errors import InputError

LIST_MARKS = "|;^, "

_GLANCE_CELLS, _MANY_MOMENTS = 2000, 200
_MOMENT = re.compile(r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}[ T][0-9]{1,2}:[0-9]{2}")
_ID_NAME = re.compile(r"(^|[\W_])((u|uu|user|item|ad|movie)?ids?|key|(zip|post)?code|zip|hash|sku|ip)($|[\W_\d])")
_TIME_NAME = re.compile(r"time|date|epoch|(^|_)(ts|at|ms|ns)$")
_ROW_NUMBER_NAMES = ("id", "row", "row_id", "index", "impression_id", "request_id")
_DIGITS = re.compile(r"-?[0-9][0-9.,]*")
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?[0-9.,]+|-?[0-9.,]+ ?[^\W\d_]{0,4}[$€£¥%]?")
_WHOLE = re.compile(r"[-+]?[0-9]+(\.0*)?")


@dataclass(frozen=True)
class Columns:
    """Each kind's names are sorted, so that the order of a file's columns changes nothing."""

    label: str | None
    labels: Labels
    numbers: list[str]
    categories: list[str]
    lists: dict[str, str]  # with what parts each one's items
    edges: list[list[float]] | None  # of each number's buckets. None: the fixed ones for Criteo's counts.
    weight: str | None = None
    group: str | None = None
    ignored: Sequence[str] = ()

    @property
    def features(self) -> list[str]:
        return [*self.numbers, *self.hashed]

    @property
    def hashed(self) -> list[str]:
        return [*self.categories, *sorted(self.lists)]

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Columns":
        return replace(cls(**stored), labels=Labels(**stored["labels"]))

    def kinds(self) -> dict[str, str]:
        groups = {"ignored": self.ignored, "label": [self.label], "weight": [self.weight], "group": [self.group]}
        groups |= {"number": self.numbers, "category": self.categories, "list": list(self.lists)}
        return {name: kind for kind, names in groups.items() for name in names if name}


CRITEO = Columns(
    "label", Labels(), [*criteo.COLUMNS[1 : criteo.NUMBERS + 1]], [*criteo.COLUMNS[criteo.NUMBERS + 1 :]], {}, None
)


def named_kinds(
    settings: ReadOptions, names: Sequence[str], source: str, optional: Sequence[str] = ()
) -> dict[str, str]:
    """Return the kind of each column that the settings name. Those of `optional` options may be absent.

    A group may be a feature too.
    """
    options = {"label": [settings.label], "weight": [settings.weight], "ignore": settings.ignore}
    options |= {"numbers": settings.numbers, "categories": settings.categories, "lists": settings.lists}
    chosen: dict[str, str] = {}
    for option, typed in [*options.items(), ("group", [settings.group])]:
        for name in (resolved_name(each, names) for each in typed if each):
            if name not in names and option in optional:
                continue
            if name not in names:
                raise InputError(
                    f"{source} has no column {name!r} for --{option}. Its columns are {listed(names, 40)}."
                )
            if chosen.setdefault(name, option) != option and (option != "group" or chosen[name] == "label"):
                raise InputError(f"The column {name} is named by both --{chosen[name]} and --{option}. Leave one out.")
    return chosen


def describe_columns(
    settings: ReadOptions, source: str, cells: dict[str, Sequence[str]], rows: int, warn: Callable[[str], None]
) -> Columns:
    """`cells` are each column's in a sample of so many `rows`."""
    names = list(cells)
    kinds, is_criteo = named_kinds(settings, names, source), settings.format == "criteo"
    label, weight = (next((name for name in kinds if kinds[name] == kind), None) for kind in ("label", "weight"))
    labels = Labels()
    if label is not None and (settings.positive or not is_criteo):
        labels = describe_labels(label, cells[label], settings.positive)
    clicks = np.isin([*map(label_key, cells[label])], labels.positives) if label and not is_criteo else None
    for name in (name for name in names if name not in kinds):
        if is_unnamed(name):
            kinds[name] = "ignore"
        elif is_criteo:
            kinds[name] = {"i": "numbers", "c": "categories"}.get(column_key(name)[0], "ignore")
        else:
            kinds[name] = kind_of_column(name, cells[name], clicks, warn)
    numbers, categories, lists, ignored = (
        in_natural_order(name for name in names if kinds[name] == kind)
        for kind in ("numbers", "categories", "lists", "ignore")
    )
    if not (numbers or categories or lists):
        raise InputError(f"{source} has no column of features beside its label. Add some, or ignore fewer.")
    marks = {name: settings.list_separator or _list_mark(Counter(cells[name]), sure=True) or "|" for name in lists}
    edges = None if is_criteo else [fit_edges(_values(cells[name]), rows) for name in numbers]
    group = settings.group and resolved_name(settings.group, names)
    return Columns(label, labels, numbers, categories, marks, edges, weight, group, ignored)


def kind_of_column(name: str, cells: Sequence[str], clicks: Array | None, warn: Callable[[str], None]) -> str:
    if column_key(name) in _ROW_NUMBER_NAMES and len(set(cells)) == len(cells) >= 200:
        return "ignore"
    for looked_at in (cells[:: 1 + len(cells) // _GLANCE_CELLS], cells):  # A few cells are enough to show text.
        counts = Counter({cell: count for cell, count in Counter(looked_at).items() if not is_blank(cell)})
        words = [cell for cell in counts if not NUMBER.fullmatch(cell)]
        if (strays := sum(counts[word] for word in words)) > _GLANCE_CELLS / 4:
            break
    if len(words) > _MANY_MOMENTS and all(map(_MOMENT.match, words)):
        warn(f"{name} holds moments, which never come again, and is ignored. Its hour or weekday would be of use.")
        return "ignore"
    if strays and _list_mark(counts):
        return "lists"
    if not counts or is_id(name, counts):
        return "categories"
    if strays > max(counts.total() / 50, counts.total() > 8) or len(words) > len(counts) / 2:
        with_units = len(words) > 20 and len({_DIGITS.sub("#", word) for word in words}) < 3
        with_units = with_units and all(_WITH_UNIT.fullmatch(word) for word in words)
        if with_units or (2 * strays < counts.total() and 2 * len(words) < len(counts) - 10):
            warn(f"{name} looks like numbers, but holds {words[0]!r:.40}, and so is read as categories.")
        return "categories"
    wholes = all(map(_WHOLE.fullmatch, counts.keys() - words))
    return "categories" if wholes and clicks is not None and _neighbours_differ(_values(cells), clicks) else "numbers"


def is_id(name: str, cells: Sequence[str] | Counter[str]) -> bool:
    """Whether whole numbers stand for things, as far as the column's name and their digits tell."""
    wholes = [cell.partition(".")[0] for cell in cells if cell.isdecimal() or _WHOLE.fullmatch(cell)]
    rounded = sum(is_rounded_id(cell) for cell in cells if "+" in cell)
    if len(wholes) + rounded < 0.9 * len(cells):
        return False
    words = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    long = rounded + sum(len(whole) > 11 for whole in wholes) > len(cells) / 2 and not _TIME_NAME.search(words)
    return long or bool(_ID_NAME.search(words)) or any(len(whole) > 2 and whole[0] == "0" for whole in wholes)


def _neighbours_differ(values: Array, clicks: Array) -> bool:
    """Whether rows of one value share a click rate that the next value's rows do not: a quantity's would."""
    known = ~np.isnan(values)
    _, places, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    if len(counts) < 20 or 4 * counts[counts >= 5].sum() < counts.sum() or (variance := clicks[known].var()) == 0:
        return False
    errors = clicks[known] - clicks[known].mean()
    sums, squares = np.bincount(places, errors), np.bincount(places, errors**2)
    # Covariances of pairs of rows, weighted so that no common value outvotes the rest.
    weights = 1 / np.maximum(counts, 8) ** 1.5
    pairs, between = counts * (counts - 1), np.sqrt(weights[1:] * weights[:-1])
    same = weights @ (sums**2 - squares)
    next_to = between @ (sums[1:] * sums[:-1]) / (between @ (counts[1:] * counts[:-1]))
    # Where clicks are rare, a few coincidences give a large sum, which the second term allows for.
    deviation = max(variance * np.sqrt(2 * weights**2 @ pairs), np.sqrt(np.mean(errors**4) * weights.max() ** 2))
    return bool(same > 5 * deviation and next_to < same / (weights @ pairs) / 3)


def _list_mark(counts: Counter[str], sure: bool = False) -> str | None:
    """Unless it is `sure`, items must recur in other company, which words of names and addresses hardly do."""
    if any(ITEM_MARK in cell for cell in counts) or (counts and all(cell[:1] + cell[-1:] == "[]" for cell in counts)):
        return "|"
    for mark in LIST_MARKS:
        parted = [cell.strip("[]{}").split(mark) for cell in counts if mark in cell]
        items = {item.strip(" '\"") for cell in parted for item in cell}
        sizes = {len(cell) for cell in parted} | ({1} if len(parted) < len(counts) else set())
        recur = 2 * len(items) < len(parted) or all(map(str.isdigit, items)) or mark in "|^"
        if parted and (sure or (20 * len(parted) >= len(counts) and recur and len(sizes) > 1 + (mark in ", "))):
            return mark
    return None


def _values(cells: Sequence[str]) -> Array:
    numbers = {cell: float(cell) if NUMBER.fullmatch(cell) else np.nan for cell in set(cells)}
    return np.fromiter(map(numbers.__getitem__, cells), float, len(cells)).clip(-1e300, 1e300)
