"""Deciding what each column of a table is, from the settings and a sample."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paceline.arrays import Array
from paceline.data.buckets import fit_edges
from paceline.data.column_kinds import Warn, as_numbers, kind_of_column, list_mark, vector_width
from paceline.data.columns import Columns, named_kinds
from paceline.data.dialect import column_key, in_natural_order, is_unnamed
from paceline.data.headers import listed, resolved_name
from paceline.data.labels import Labels, label_key
from paceline.data.number_format import is_blank
from paceline.data.options import ReadOptions
from paceline.data.samples import Declared, SampleColumn
from paceline.data.targets import BINARY, MULTICLASS, REGRESSION, SOFT, Target, describe_target, tasks_for
from paceline.errors import InputError

_GLANCE_LISTS, _GLANCE_HISTORIES = 200, 2000
_READ_AS_TEXT = ("label", "categories", "lists", "weighted")
_EARLIEST_COUNT = 1e8  # seconds: in 1973, and above any date that is written as 20240131


def describe_columns(
    settings: ReadOptions, source: str, sample: dict[str, SampleColumn], rows: int, unread: Sequence[str], warn: Warn
) -> Columns:
    """`sample` is of so many `rows`. What needs parsed rows is left for `reading.describe` to fit."""
    names, is_criteo = list(sample), settings.format == "criteo"
    kinds = dict.fromkeys(unread, "ignore") | named_kinds(settings, names, source)
    sequences = _sequences(settings, names, kinds, source)
    kinds |= dict.fromkeys(sequences, "lists") | dict.fromkeys(sequences.values(), "categories")
    weight = next((name for name in kinds if kinds[name] == "weight"), None)
    sample = _rows_that_count(sample, weight, settings.missing)
    verbatim = [name for name in names if sample[name].has_strings]
    targets = describe_targets(settings, [name for name in kinds if kinds[name] == "label"], sample, warn)
    is_plain = len(targets) == 1 and targets[0].labels is not None
    clicks = _outcomes(targets[0], sample[targets[0].label].cells) if targets and not is_criteo else None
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
    marks = {name: settings.list_separator or _mark_of(sample[name]) for name in (*lists, *weighted)}
    for history, item in sequences.items():
        _warn_of_foreign_items(history, item, marks[history], sample, warn)
    return Columns(
        targets[0].label if is_plain else None,
        (is_plain and targets[0].labels) or Labels(),
        numbers,
        categories,
        marks,
        None if is_criteo else [fit_edges(as_numbers(sample[name].cells), rows) for name in numbers],
        weight,
        settings.group and resolved_name(settings.group, names),
        ignored,
        settings.reading_version,
        {name: _width_of(name, sample[name], source) for name in vectors},
        {name: {"parts": [], "edges": [], "counted": _is_counted(name, sample[name], source)} for name in times},
        dict.fromkeys(weighted, 1.0),
        [name for name in names if sequences.get(name, name) in verbatim and kinds[name] in _READ_AS_TEXT],
        settings.missing,
        () if is_plain else targets,
        sequences,
    )


def describe_targets(
    settings: ReadOptions, labels: Sequence[str], sample: dict[str, SampleColumn], warn: Warn
) -> list[Target]:
    tasks = tasks_for(settings.tasks(), labels) if labels else []
    if settings.format == "criteo" and tasks == [BINARY] and not settings.positive:
        return [Target(labels[0], BINARY, labels=Labels())]
    if settings.positive and BINARY not in tasks and labels:
        raise InputError("--positive applies only to a binary label. Leave it out.")
    positives = positives_of(settings.positive, tasks)
    found = []
    for key, (label, task, positive) in enumerate(zip(labels, tasks, positives, strict=True)):
        verbatim = sample[label].has_strings or bool(settings.missing)
        found.append(replace(describe_target(label, task, sample[label].cells, positive, verbatim), key=key))
        words = Counter(cell for cell in sample[label].cells if cell and is_blank(cell))
        for word, count in words.most_common(task == MULTICLASS and not verbatim):
            warn(
                f"the label {label} is {word!r} in {count:,} sampled rows, which is read as a missing label. If it is "
                "a class, add --missing ''."
            )
    return found


def _warn_of_foreign_items(history: str, item: str, mark: str, sample: dict[str, SampleColumn], warn: Warn) -> None:
    """A history that is written unlike its item shares no embedding with it, and nothing else would show that."""
    known = Counter(each.strip().removesuffix(".0") for each in sample[item].cells if each)
    items = {
        each.strip("[]'\" ") for cell in sample[history].cells[:_GLANCE_HISTORIES] for each in cell.split(mark)
    } - {""}
    items_repeat = 2 * len(known) < known.total()  # Otherwise two samples of them may well have none in common.
    if items and items_repeat and items.isdisjoint(known):
        warn(
            f"no sampled item of {history}, such as {min(items)!r:.40}, is a value of {item}, such as "
            f"{min(known)!r:.40}. Check --sequence, and that both columns write their ids alike."
        )


def positives_of(given: str | None, tasks: Sequence[str]) -> list[str | None]:
    """With several binary labels, --positive has a value for each, or one for all."""
    count = tasks.count(BINARY)
    values: list[str | None] = [*given.split(",")] if given and count > 1 and "," in given else [given] * count
    if len(values) != count:
        raise InputError(f"--positive has {len(values)} values for {count} binary labels. Give one for each.")
    return [values.pop(0) if task == BINARY else None for task in tasks]


def _outcomes(target: Target, cells: Sequence[str]) -> Array:
    """Return the label as two values, by which columns of ids are told from quantities."""
    if target.task in (SOFT, REGRESSION):
        numbers = as_numbers(cells)
        return np.asarray(numbers > (np.nanmean(numbers) if np.isfinite(numbers).any() else 0))
    keys = [*map(label_key, cells)]
    commonest = [key for key, _ in Counter(filter(None, keys)).most_common(1)]
    return np.isin(keys, target.labels.positives if target.labels else commonest)


def _sequences(settings: ReadOptions, names: Sequence[str], kinds: dict[str, str], source: str) -> dict[str, str]:
    found = {}
    for typed in settings.sequences():
        history, item = (resolved_name(each, names) for each in typed.split(":", 1))
        for name, kind in ((history, "lists"), (item, "categories")):
            if name not in names:
                raise InputError(
                    f"{source} has no column {name!r} for --sequence. Its columns are {listed(names, 40)}."
                )
            if kinds.get(name, kind) != kind or history == item:
                raise InputError(
                    f"--sequence {typed} needs {history} to be a list, and {item} a category. "
                    f"Leave out the other option that names {name}."
                )
        found[history] = item
    return found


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
