"""How a model reads rows: what is learned from a sample, stored with the model, and applied to every later file."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

from paceline.config.catalogue import as_typed
from paceline.data.columns import Columns, describe_columns
from paceline.data.delimited import TableParser
from paceline.data.dialect import SEPARATORS, column_key, is_unnamed
from paceline.data.drift import changes, habits, merged
from paceline.data.formats import SPARSE_FORMATS, Parser
from paceline.data.headers import all_named, listed, resolved_name
from paceline.data.lines import Lines
from paceline.data.options import OF_COLUMNS, ReadOptions
from paceline.data.records import Records
from paceline.errors import InputError
from paceline.kernels.hashing import HASH_NAME

_SAMPLE_CELLS, _FAMILIAR_ROWS = 700_000, 2000
_PLURALS = {"number": "Numbers", "category": "Categories", "list": "Lists", "weight": "Weight", "group": "Group"}

Reading = TypeVar("Reading", bound=ReadOptions)

SAMPLE_BLOCKS = 128  # of the rows from which columns are described and defaults chosen


def describe(settings: ReadOptions, records: Records, sample: Lines, warn: Callable[[str], None]) -> dict[str, Any]:
    """Return the features that say how rows become ids and numbers."""
    if settings.format in SPARSE_FORMATS:
        return {"hash": HASH_NAME}
    first = next(file for file in records.files if file.layout.dialect)
    dialect = first.layout.dialect
    assert dialect is not None
    sample = sample.take(slice(None, None, 1 + len(sample) * len(dialect.names) // _SAMPLE_CELLS))
    is_plain_criteo = settings.format == "criteo" and not settings.positive  # Its columns' kinds need no rows.
    cells = _cells(records, sample.take(slice(0)) if is_plain_criteo else sample, dialect.names)
    columns = describe_columns(settings, first.name, cells, records.count, lambda text: warn(f"Warning: {text}"))
    usual = habits(columns, records, _thinned(sample))
    return {"hash": HASH_NAME, "columns": columns.stored(), "dialect": asdict(dialect), "habits": usual}


def with_habits_of(features: dict[str, Any], records: Records, sample: Lines) -> dict[str, Any]:
    """Return the features of a model that has also learned from these rows."""
    if (columns := columns_of(features)) is None or not (later := habits(columns, records, _thinned(sample))):
        return features
    return features | {"habits": merged(features["habits"], later)}


def _thinned(sample: Lines) -> Lines:
    return sample.take(slice(None, None, 1 + len(sample) // _FAMILIAR_ROWS))


def strange_columns(features: dict[str, Any], records: Records, sample: Lines) -> list[str]:
    """Return warnings of the columns that are not as they were in training."""
    columns = columns_of(features)
    return [
        f"{records.files[0].name}: {change} {listed(names)}. The model can use only what is written as it was."
        for change, names in (changes(columns, features["habits"], records, sample) if columns else {}).items()
    ]


def regrouped(settings: ReadOptions, features: dict[str, Any]) -> dict[str, Any]:
    """The group only sorts the results, so a run that starts from another's model may name its own."""
    if "columns" not in features or settings.group is None:
        return features
    return features | {"columns": features["columns"] | {"group": resolved_name(settings.group, settings.columns)}}


def columns_of(features: dict[str, Any]) -> Columns | None:
    return Columns.from_stored(features["columns"]) if "columns" in features else None


def parser_for(format: str, features: dict[str, Any], *, buckets: bool = True, blanks: bool = False) -> Parser:
    if features["hash"] != HASH_NAME:
        raise InputError(f"The model's ids come from the hash {features['hash']}, which this paceline lacks.")
    if format in SPARSE_FORMATS:
        return SPARSE_FORMATS[format].parse
    return TableParser(Columns.from_stored(features["columns"]), buckets=buckets, blanks=blanks)


def with_found(settings: Reading, records: Records) -> Reading:
    """Return the settings with what the first file has shown, to which later files are held."""
    layout = next(file.layout for file in records.files if file.layout.format)
    columns = all_named(layout.dialect.names) if layout.dialect and layout.format == "table" else ()
    found = replace(
        settings, format=layout.format, label=settings.label or layout.label, columns=settings.columns or columns
    )
    for name in (name for name in OF_COLUMNS if layout.dialect is None and getattr(settings, name)):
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
            warn(f"Warning: {file.name} also has {new}, which the model was not made with, and passes over.")
            told = True


def summary(features: dict[str, Any]) -> list[str]:
    """Return what was detected, in lines to print."""
    if (columns := columns_of(features)) is None:
        return []
    dialect, kinds = features["dialect"], columns.kinds()
    written = [SEPARATORS.get(dialect["separator"], repr(dialect["separator"]))]
    if written != ["Parquet"]:
        written = [f"{written[0]} between cells", "a header" if dialect["header"] else "no header"]
    written += ["decimal commas"] * dialect["decimal_comma"]
    label = f"; label {columns.label}, positive {columns.labels.positives[0]}" if columns.label else ""
    lines = [f"Table: {', '.join(written)}{label}"]
    for kind, title in (_PLURALS | {"ignored": "Ignored"}).items():
        names = [name for name in kinds if kinds[name] == kind and not is_unnamed(name)]
        names = [f"{name} (by {columns.lists[name]!r})" if kind == "list" else name for name in names]
        lines += [f"{title}: {listed(names, 40)}"] if names else []
    return lines


def _cells(records: Records, sample: Lines, names: tuple[str, ...]) -> dict[str, Any]:
    """Return each named column's cells in those of the sampled rows that have all their columns."""
    numbers, cells = records.file_numbers(sample), {name: list[str]() for name in names if name}
    for number in dict.fromkeys(numbers.tolist()):
        file, lines = records.files[number], sample.take((numbers == number).nonzero()[0])
        assert file.layout.dialect is not None
        own = file.layout.dialect.names
        rows = (lines.record(row).decode(errors="replace").split(file.separator) for row in range(len(lines)))
        whole = [row for row in rows if len(row) >= len(own) and not any(row[len(own) :])]
        by_key = dict(zip(map(column_key, own), zip(*whole, strict=False), strict=False))
        for name, column in cells.items():
            column += map(str.strip, by_key.get(column_key(name), [""] * len(whole)))
    return cells
