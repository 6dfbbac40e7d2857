"""How a model reads rows: what is learned from a sample, stored with the model, and applied to every later file."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from paceline.arrays import Array
from paceline.config.catalogue import as_typed
from paceline.data import wabbit
from paceline.data.buckets import fit_edges
from paceline.data.column_choice import describe_columns
from paceline.data.columns import Columns
from paceline.data.delimited import TableParser
from paceline.data.dialect import SEPARATORS, column_key, is_unnamed
from paceline.data.drift import changes, habits, merged
from paceline.data.formats import SPARSE_FORMATS, Parser
from paceline.data.headers import all_named, listed, resolved_name
from paceline.data.lines import Lines
from paceline.data.numbers import LARGEST
from paceline.data.options import OF_COLUMNS, ReadOptions
from paceline.data.records import Records
from paceline.data.samples import sample_columns
from paceline.data.targets import (
    BINARY,
    MULTICLASS,
    REGRESSION,
    SOFT,
    Target,
    are_soft,
    fitted,
    tasks_for,
    with_classes,
)
from paceline.data.times import fit_time
from paceline.data.typed_rows import float_text
from paceline.errors import InputError
from paceline.kernels.hashing import HASH_NAME

_SAMPLE_CELLS, _FAMILIAR_ROWS = 700_000, 2000
_PLURALS = {"number": "Numbers", "category": "Categories", "list": "Lists", "vector": "Vectors", "time": "Times"}
_PLURALS |= {"weight": "Weight", "group": "Group"}
_INFINITE = ("inf", "-inf", "+inf", "Inf", "-Inf", "INF", "-INF", "Infinity", "-Infinity")
_PROBING_SCALE = 2.0**-60  # So small that no weight is clipped.

Reading = TypeVar("Reading", bound=ReadOptions)

_TO_ADD = "To learn from a new column, give --from with --add COLUMN."
_AS_BEFORE = "Check that the values are written as they were in training."
SPARSE_LABEL = "label"
SAMPLE_BLOCKS = 128  # of the rows from which columns are described and defaults chosen


def describe(
    settings: ReadOptions,
    records: Records,
    sample: Lines,
    warn: Callable[[str], None],
    rows: int = 0,
    some: bool = False,
) -> dict[str, Any]:
    """Return the features that say how rows become ids and numbers. `rows` are to be expected, if not just these.

    With `some`, they are only a part of a model's, and so may be labels alone.
    """
    if settings.format in SPARSE_FORMATS:
        return {"hash": HASH_NAME} | _sparse_target(settings, records, sample)
    first = next(file for file in records.files if file.layout.dialect)
    dialect = first.layout.dialect
    assert dialect is not None
    sample = sample.take(slice(None, None, 1 + len(sample) * len(dialect.names) // _SAMPLE_CELLS))
    is_plain_criteo = settings.format == "criteo" and not settings.positive and settings.tasks() == BINARY
    cells = sample_columns(records, sample.take(slice(0)) if is_plain_criteo else sample, dialect.names)
    rows, unread = rows or records.count, [dialect.names[place] for place in dialect.unread if dialect.names[place]]
    columns = describe_columns(settings, first.name, cells, rows, unread, lambda text: warn(f"Warning: {text}"))
    if not (columns.features or some):
        raise InputError(f"{first.name} has no column of features beside its label. Add some, or ignore fewer.")
    if columns.vectors or columns.times or columns.weighted:
        columns = _fitted(columns, records, sample, rows)
    for name in columns.numbers:
        if count := sum(map(cells[name].cells.count, _INFINITE)):
            warn(f"Warning: {name} is infinite in {count:,} of {len(sample):,} sampled rows. Those are clipped.")
    usual = habits(columns, records, _thinned(sample))
    return {"hash": HASH_NAME, "columns": columns.stored(), "dialect": asdict(dialect), "habits": usual}


def _sparse_target(settings: ReadOptions, records: Records, sample: Lines) -> dict[str, Any]:
    (task,) = tasks_for(settings.tasks(), [SPARSE_LABEL])
    labels = sparse_labels(settings, records, sample)
    if task == BINARY and not are_soft(labels):
        return {}
    target = fitted(Target(SPARSE_LABEL, SOFT if task == BINARY else task), labels)
    if task == MULTICLASS:
        target = replace(target, classes=with_classes(SPARSE_LABEL, (), Counter(map(float_text, labels.tolist()))))
    return {"targets": [asdict(target)]}


def sparse_labels(settings: ReadOptions, records: Records, lines: Lines) -> Array:
    """Return the numbers that sparse rows have for labels."""
    parse = partial(SPARSE_FORMATS[settings.format].parse, target=Target(SPARSE_LABEL, REGRESSION))
    return parse(records, lines, need_labels=True, skip_bad=True).labels


def targets_of(features: dict[str, Any]) -> list[Target]:
    """Return them as they are stored: none for one label with two values."""
    return [*map(Target.from_stored, features.get("columns", features).get("targets", ()))]


def every_target(features: dict[str, Any]) -> list[Target]:
    """Return a target for each label, however it is stored."""
    if (targets := targets_of(features)) or (columns := columns_of(features)) is None:
        return targets or [Target(SPARSE_LABEL, BINARY)]
    return [Target(columns.label, BINARY, labels=columns.labels)] if columns.label else []


def with_targets(features: dict[str, Any], targets: list[Target]) -> dict[str, Any]:
    stored = {"targets": [*map(asdict, targets)]}
    return features | ({"columns": features["columns"] | stored | {"label": None}} if "columns" in features else stored)


def _fitted(columns: Columns, records: Records, sample: Lines, rows: int) -> Columns:
    """Add what only parsed rows show: the buckets of vectors and times, and the scale of items' weights."""
    unfitted = replace(columns, edges=None, weighted=dict.fromkeys(columns.weighted, _PROBING_SCALE))
    parsed = TableParser(unfitted, buckets=False, blanks=False, learning=True)(
        records, sample, need_labels=True, skip_bad=True
    )
    assert parsed.numbers is not None
    assert parsed.seconds is not None
    numbers = parsed.numbers[parsed.weights > 0, len(columns.numbers) :]
    edges = [fit_edges(np.where(np.abs(each) < LARGEST, each, np.nan), rows) for each in numbers.T]
    seconds = zip(sorted(columns.times), parsed.seconds[parsed.weights > 0].T, strict=True)
    sizes = {name: np.abs(parsed.values[parsed.fields == columns.hashed.index(name)]) for name in columns.weighted}
    return replace(
        columns,
        edges=None if columns.edges is None else columns.edges + edges,
        times={name: columns.times[name] | fit_time(each, rows) for name, each in seconds},
        weighted={name: 1 / max(1.0, _high(each) / _PROBING_SCALE) for name, each in sizes.items()},
    )


def _high(sizes: Array) -> float:
    return float(np.quantile(sizes, 0.99)) if len(sizes) else 0.0


def with_habits_of(features: dict[str, Any], records: Records, sample: Lines) -> dict[str, Any]:
    """Return the features of a model that has also learned from these rows."""
    if (columns := columns_of(features)) is None or not (later := habits(columns, records, _thinned(sample))):
        return features
    return features | {"habits": merged(features["habits"], later)}


def _thinned(sample: Lines) -> Lines:
    return sample.take(slice(None, None, 1 + len(sample) // _FAMILIAR_ROWS))


def strange_columns(features: dict[str, Any], records: Records, sample: Lines, remedy: str = _AS_BEFORE) -> list[str]:
    """Return warnings of the columns that are not as they were in training."""
    columns = columns_of(features)
    return [
        f"{records.files[0].name}: {change} {listed(names)}. {remedy}"
        for change, names in (changes(columns, features["habits"], records, sample) if columns else {}).items()
    ]


def regrouped(settings: ReadOptions, features: dict[str, Any]) -> dict[str, Any]:
    """The group only sorts the results, so a run that starts from another's model may name its own."""
    if "columns" not in features or settings.group is None:
        return features
    return features | {"columns": features["columns"] | {"group": resolved_name(settings.group, settings.columns)}}


def columns_of(features: dict[str, Any]) -> Columns | None:
    return Columns.from_stored(features["columns"]) if "columns" in features else None


def parser_for(
    settings: ReadOptions,
    features: dict[str, Any],
    *,
    buckets: bool = True,
    blanks: bool = False,
    namespaces: bool = False,
) -> Parser:
    """With `namespaces`, Vowpal Wabbit's features have fields."""
    if features["hash"] != HASH_NAME:
        raise InputError(f"The model's ids come from the hash {features['hash']}, which this paceline lacks.")
    target = next(iter(targets_of(features)), None)
    if settings.format == "vw":
        return partial(wabbit.parse, text_values=settings.reading_version > 1, fields=namespaces, target=target)
    if settings.format in SPARSE_FORMATS:
        return partial(SPARSE_FORMATS[settings.format].parse, target=target)
    return TableParser(Columns.from_stored(features["columns"]), buckets=buckets, blanks=blanks, learning=True)


def with_found(settings: Reading, records: Records) -> Reading:
    """Return the settings with what the first file has shown, to which later files are held."""
    layout = next(file.layout for file in records.files if file.layout.format)
    columns = all_named(layout.dialect.names) if layout.dialect and layout.format == "table" else ()
    found = replace(
        settings, format=layout.format, label=settings.label or layout.label, columns=settings.columns or columns
    )
    checked = (*OF_COLUMNS, "bucket_values", "sequence", "pretrained")
    for name in (name for name in checked if getattr(found, name, None) and found.why_inapplicable(name)):
        raise InputError(f"{as_typed(name)} {found.why_inapplicable(name)}. Leave it out.")
    return found


def check_columns(features: dict[str, Any], train: Records, warn: Callable[[str], None]) -> None:
    """Training needs the weight and the group too, and says what it passes over."""
    if (columns := columns_of(features)) is None:
        return
    known, told = set(map(column_key, [*columns.kinds(), *features["dialect"]["names"]])), False
    for file in train.files:
        names = {column_key(name): name for name in file.layout.dialect.names} if file.layout.dialect else {}
        for option, name in (("--weight", columns.weight), ("--group", columns.group)):
            if names and name and column_key(name) not in names:
                raise InputError(f"{file.name} has no column {name!r} for {option}. Add it.")
        if not told and (new := listed([names[key] for key in names if key not in known])):
            warn(f"Warning: {file.name} also has {new}, which the model was not made with, and passes over. {_TO_ADD}")
            told = True


def summary(features: dict[str, Any]) -> list[str]:
    """Return what was detected, in lines to print."""
    if (columns := columns_of(features)) is None:
        return []
    dialect, kinds = features["dialect"], columns.kinds()
    written = [(SEPARATORS | {" ": "spaces"}).get(dialect["separator"], repr(dialect["separator"]))]
    if written != ["Parquet"]:
        written = [f"{written[0]} between cells", "a header" if dialect["header"] else "no header"]
    written += ["decimal commas"] * dialect["decimal_comma"]
    label = f"; label {columns.label}, positive {columns.labels.positives[0]}" if columns.label else ""
    lines = [f"Table: {', '.join(written)}{label}"]
    lines += [f"Label{'s' * (len(columns.targets) > 1)}: {'; '.join(map(str, columns.targets))}"] * bool(
        columns.targets
    )
    for kind, title in (_PLURALS | {"ignored": "Ignored"}).items():
        names = [name for name in kinds if kinds[name] == kind and not is_unnamed(name)]
        shown = [f"{name:.40}{_details(columns, name)}" for name in names[:40]]
        lines += (
            [f"{title}: {', '.join(shown)}" + f" and {len(names) - 40:,} more" * (len(names) > 40)] if names else []
        )
    return lines


def _details(columns: Columns, name: str) -> str:
    if name in columns.sequences:
        return f" (of {columns.sequences[name]}, in order)"
    if name in columns.lists:
        return f" (by {columns.lists[name]!r}{', with weights' * (name in columns.weighted)})"
    if name in columns.vectors:
        return f" ({columns.vectors[name]:,} numbers)"
    return f" ({', '.join(columns.times[name]['parts'])})" if name in columns.times else ""
