"""What each column of a table is to a model. It is decided once, from a sample, and stored."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from paceline.data import criteo
from paceline.data.buckets import fit_edges
from paceline.data.column_kinds import Warn, as_numbers, kind_of_column, list_mark, vector_width
from paceline.data.dialect import column_key, in_natural_order, is_unnamed
from paceline.data.headers import listed, resolved_name, resolved_names
from paceline.data.labels import Labels, describe_labels, label_key
from paceline.data.options import KIND_OPTIONS, ReadOptions
from paceline.data.samples import Declared, SampleColumn
from paceline.errors import InputError

_GLANCE_LISTS = 200
_EARLIEST_COUNT = 1e8  # seconds: in 1973, and above any date that is written as 20240131


@dataclass(frozen=True)
class Columns:
    """Each kind's names are sorted, so that the order of a file's columns changes nothing."""

    label: str | None
    labels: Labels
    numbers: list[str]
    categories: list[str]
    lists: dict[str, str]  # with what parts each one's items
    edges: list[list[float]] | None  # of each number's buckets, and then the vectors'. None: the fixed ones for Criteo.
    weight: str | None = None
    group: str | None = None
    ignored: Sequence[str] = ()
    # A model of the first release has none of the rest.
    reading_version: int = 1
    vectors: dict[str, int] = field(default_factory=dict)  # with each one's length
    times: dict[str, dict[str, Any]] = field(default_factory=dict)  # with what `times.fit_time` gives
    weighted: dict[str, float] = field(default_factory=dict)  # The lists whose items have weights, with their scale.
    verbatim: Sequence[str] = ()  # Those that were declared as strings, in which NA is a value and 1.0 is not 1.
    missing: Sequence[str] = ()  # What --missing gave.

    @property
    def features(self) -> list[str]:
        return [*self.numbers, *self.hashed, *sorted(self.vectors), *sorted(self.times)]

    @property
    def hashed(self) -> list[str]:
        return [*self.categories, *sorted(self.lists)]

    @property
    def width(self) -> int:
        """Count the numbers, with those in vectors."""
        return len(self.numbers) + sum(self.vectors.values())

    def fields(self, buckets: bool) -> int:
        """Count the fields: the categories, the lists, perhaps each number's bucket, and the parts of the times."""
        return len(self.hashed) + self.width * buckets + sum(len(each["parts"]) for each in self.times.values())

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Columns":
        return replace(cls(**stored), labels=Labels(**stored["labels"]))

    def kinds(self) -> dict[str, str]:
        groups = {"ignored": self.ignored, "label": [self.label], "weight": [self.weight], "group": [self.group]}
        groups |= {"number": self.numbers, "category": self.categories, "list": list(self.lists)}
        groups |= {"vector": list(self.vectors), "time": list(self.times)}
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
    options |= {option: getattr(settings, option) for option in KIND_OPTIONS}
    chosen: dict[str, str] = {}
    for option, typed in [*options.items(), ("group", [settings.group])]:
        for name in resolved_names([each for each in typed if each], names):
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
    settings: ReadOptions, source: str, sample: dict[str, SampleColumn], rows: int, unread: Sequence[str], warn: Warn
) -> Columns:
    """`sample` is of so many `rows`. What needs parsed rows is left for `reading.describe` to fit."""
    names, is_criteo = list(sample), settings.format == "criteo"
    kinds = dict.fromkeys(unread, "ignore") | named_kinds(settings, names, source)
    label, weight = (next((name for name in kinds if kinds[name] == kind), None) for kind in ("label", "weight"))
    sample = _rows_that_count(sample, weight, settings.missing)
    verbatim = [name for name in names if sample[name].has_strings]
    labels = Labels()
    if label is not None and (settings.positive or not is_criteo):
        labels = describe_labels(
            label, sample[label].cells, settings.positive, label in verbatim or bool(settings.missing)
        )
    clicks = np.isin([*map(label_key, sample[label].cells)], labels.positives) if label and not is_criteo else None
    for name, column in sample.items():
        if name in kinds:
            kinds[name] = _as_declared(kinds[name], column)
        elif is_unnamed(name):
            kinds[name] = "ignore"
        elif is_criteo:
            kinds[name] = {"i": "numbers", "c": "categories"}.get(column_key(name)[0], "ignore")
        else:
            kinds[name] = kind_of_column(name, column, clicks, warn)
    numbers, categories, lists, weighted, vectors, times, ignored = (
        in_natural_order(name for name in names if kinds[name] == kind)
        for kind in ("numbers", "categories", "lists", "weighted", "vectors", "times", "ignore")
    )
    if not (numbers or categories or lists or weighted or vectors or times):
        raise InputError(f"{source} has no column of features beside its label. Add some, or ignore fewer.")
    return Columns(
        label,
        labels,
        numbers,
        categories,
        {name: settings.list_separator or _mark_of(sample[name]) for name in (*lists, *weighted)},
        None if is_criteo else [fit_edges(as_numbers(sample[name].cells), rows) for name in numbers],
        weight,
        settings.group and resolved_name(settings.group, names),
        ignored,
        settings.reading_version,
        {name: _width_of(name, sample[name], source) for name in vectors},
        {name: {"parts": [], "edges": [], "counted": _is_counted(name, sample[name], source)} for name in times},
        dict.fromkeys(weighted, 1.0),
        [name for name in verbatim if kinds[name] in ("label", "categories", "lists", "weighted")],
        settings.missing,
    )


def _rows_that_count(
    sample: dict[str, SampleColumn], weight: str | None, missing: Sequence[str]
) -> dict[str, SampleColumn]:
    """Leave out the rows that weigh nothing, and blank the cells that --missing names."""
    if weight is not None and (kept := as_numbers(sample[weight].cells) != 0).any():
        sample = {name: column.where(kept.tolist()) for name, column in sample.items()}
    numbers = as_numbers(missing)
    for column in sample.values() if missing else ():
        same = np.isin(as_numbers(column.cells), numbers).tolist()
        column.cells = [
            "" if equal or cell in missing else cell for cell, equal in zip(column.cells, same, strict=True)
        ]
    return sample


def _as_declared(kind: str, column: SampleColumn) -> str:
    """--numbers makes a vector of lists, and --lists leaves a map its weights."""
    if kind == "numbers" and (column.declared in (Declared.LIST, Declared.VECTOR) or _width_in(column) > 1):
        return "vectors"
    return "weighted" if kind == "lists" and column.declared is Declared.MAP else kind


def _is_counted(name: str, column: SampleColumn, source: str) -> bool:
    """Whether times are counted from 1970. Otherwise a number among them is a bad row, as a spreadsheet's would be."""
    counts = as_numbers(column.cells)
    counts = counts[~np.isnan(counts)]
    is_counted = 2 * len(counts) > sum(map(bool, column.cells))
    if is_counted and np.median(counts) < _EARLIEST_COUNT:
        raise InputError(
            f"{source}: {name} holds {counts[0]:.0f}, which is too small for seconds since 1970. Write its dates as "
            "2024-01-31, or read it with --numbers or --categories."
        )
    return is_counted


def _mark_of(column: SampleColumn) -> str:
    is_typed = column.declared in (Declared.LIST, Declared.VECTOR, Declared.MAP)
    return (not is_typed and list_mark(Counter(filter(None, column.cells)), sure=True)) or "|"


def _width_in(column: SampleColumn) -> int:
    return vector_width([*filter(None, column.cells)][:_GLANCE_LISTS])


def _width_of(name: str, column: SampleColumn, source: str) -> int:
    if not (width := _width_in(column)):
        raise InputError(
            f"{source}: {name} is read as a vector, but its lists are not all numbers, or differ in length. Pad them "
            f"to one length, or read them as categories with --lists {name}, or add --ignore {name}."
        )
    return width
