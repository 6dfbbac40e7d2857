"""Rows that come in memory, as a server gets them: raw text in the format trained on, or JSON records."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from paceline.data.columns import Columns
from paceline.data.dialect import SEPARATORS, Dialect, column_key, matched, split_rows
from paceline.data.headers import listed
from paceline.data.lines import MAX_LINE_BYTES, Lines, split
from paceline.data.normalising import CELL_MARK, ITEM_MARK
from paceline.data.options import ReadOptions
from paceline.data.reading import columns_of
from paceline.data.records import WITH_COMMENTS, Records
from paceline.data.text_files import DataFile, FileLayout
from paceline.data.typed_rows import RowEncoder
from paceline.decoding import cleaned, wide_encoding
from paceline.errors import InputError

_NAME, _LONGEST_HEADER = "The request", 1 << 18
_DECIMAL_COMMA = re.compile(rb"(^|;)[-+]?[0-9.]+,([0-9]{1,2}|[0-9]{4,})(;|\r?$)", re.MULTILINE)
_NO_DIGESTS = np.zeros(1, np.uint64)
_BREAKS = str.maketrans(dict.fromkeys(f"\n\r{CELL_MARK}", " "))


@dataclass(frozen=True)
class _InMemory(Records):
    """Its blocks are single records."""

    def locate(self, offset: int) -> str:
        return f"row {self.block_offsets.searchsorted(offset) + 1}"


@dataclass(frozen=True)
class RequestRows:
    records: Records
    lines: Lines

    def __len__(self) -> int:
        return len(self.lines)


def in_memory(text: bytes, layout: FileLayout, is_tidy: bool = False, typed_rows: int = 0) -> RequestRows:
    content = np.frombuffer(bytearray(text + b"\n"), np.uint8)
    spans = np.empty((typed_rows or text.count(b"\n") + 1, 3), np.int64)
    count = split(content, np.array([len(content)]), np.zeros(1, np.int64), spans, layout.format in WITH_COMMENTS)
    file = DataFile(_NAME, "", 0, len(text), layout, is_tidy, is_typed=typed_rows > 0)
    return RequestRows(_InMemory((file,), count, spans[:count, 2], _NO_DIGESTS), Lines(content, spans[:count]))


class RequestReader:
    """A few rows show little of how they are written, so what they do not say is as it was in training."""

    def __init__(self, settings: ReadOptions, features: dict[str, Any]) -> None:
        self._settings, self._columns = settings, columns_of(features)
        self._trained: dict[str, Any] = features.get("dialect", {})
        names = self._trained.get("names", ())
        self._structs = {name.rsplit(".", depth + 1)[0] for name in names for depth in range(name.count("."))} - {
            *names
        }
        labels, read = (self._columns.label_names, self._columns.features) if self._columns else ((), ())
        self._names, self._unlabelled = tuple(names), tuple(name for name in names if name not in labels)
        self._header_words = [column_key(name).partition("_")[0] for name in read[:4]]
        self._with_header, self._dialect = lru_cache(64)(self._dialect_of_header), lru_cache(64)(self._dialect_of)
        self._keyed = lru_cache(64)(self._keys_of_record)

    def text(self, body: bytes) -> RequestRows:
        if wide := wide_encoding(body[:256]):
            body = body.decode(wide, "replace").encode()
        body = cleaned(body, self._settings.encoding)
        body = body.replace(b"\r", b"\n") if b"\n" not in body else body
        if self._columns is None:
            return self._checked(in_memory(body, FileLayout(self._settings.format)))
        first, _, rest = body.lstrip(b"\r\n").partition(b"\n")
        if len(first) > MAX_LINE_BYTES:
            raise _too_long(1)
        if dialect := self._header(first):
            body = rest
        else:
            dialect = self._by_position(body.split(b"\n", 20)[:20])
        if dialect.separator == ";" and self._trained["separator"] != ";" and _DECIMAL_COMMA.search(body):
            numbers = set(map(column_key, self._columns.numbers))
            places = tuple(place for place, name in enumerate(dialect.names) if column_key(name) in numbers)
            dialect = replace(dialect, decimal_comma=True, respelled=places)
        if tidy := b'"' in body or dialect.needs_tidying:
            body = dialect.tidying(drop_empty=False).whole(body)
        return self._checked(in_memory(body, FileLayout(self._settings.format, None, dialect), tidy))

    def records(self, records: Sequence[Any]) -> RequestRows:
        """A key that a record leaves out is a blank."""
        if self._columns is None:
            raise InputError(
                f"This model reads {self._settings.format} rows, which have no columns. Send them as text."
            )
        rows, is_typed, row_of = [], self._columns.reading_version > 1, RowEncoder().row
        for number, record in enumerate(records, 1):
            if not isinstance(record, dict):
                raise InputError(f"row {number}: a record must be an object, with a key for each column.")
            record = _with_fields(record, self._structs) if self._structs else record
            keys, unknown = self._keyed(tuple(record))
            if unknown is not None and None in keys:
                raise InputError(
                    f"row {number}: the model has no column {unknown!r:.60}, and the record lacks "
                    f"{self._columns.features[keys.index(None)]}. Mend the name, or give every column."
                )
            values = [None if key is None else record[key] for key in keys]
            _check_depth(self._columns, values := [*map(_pairs_as_dict, values)] if is_typed else values, number)
            rows.append(row_of(values) if is_typed else _line(values))
        layout = FileLayout(self._settings.format, None, Dialect(CELL_MARK, tuple(self._columns.features), False, 0))
        text = b"".join(rows) if is_typed else cleaned(b"\n".join(rows))
        return self._checked(in_memory(text, layout, True, len(rows) * is_typed))

    def join(self, parts: Sequence[RequestRows]) -> RequestRows:
        if len(parts) == 1:
            return parts[0]
        shifts = np.cumsum([0, *(len(part.lines.text) for part in parts[:-1])])
        spans = np.concatenate([part.lines.spans + shift for part, shift in zip(parts, shifts, strict=True)])
        files = tuple(file for part in parts for file in part.records.files)
        lines = Lines(np.concatenate([part.lines.text for part in parts]), spans)
        return RequestRows(_InMemory(files, len(spans), spans[:, 2], _NO_DIGESTS), lines)

    def _checked(self, rows: RequestRows) -> RequestRows:
        if len(rows.lines.text) <= MAX_LINE_BYTES:
            return rows
        spans = rows.lines.spans
        for row in np.flatnonzero(spans[:, 1] - spans[:, 0] > MAX_LINE_BYTES)[:1]:
            raise _too_long(row + 1)
        return rows

    def _header(self, line: bytes) -> Dialect | None:
        """Most first lines are rows, and hold no column's name."""
        lower = line.decode().casefold()
        may_be_header = len(line) < _LONGEST_HEADER and any(word in lower for word in self._header_words)
        return self._with_header(line) if may_be_header else None

    def _dialect_of_header(self, line: bytes) -> Dialect | None:
        assert self._columns is not None
        wanted = {column_key(name): name for name in self._columns.features}
        for separator in dict.fromkeys([self._trained["separator"], *SEPARATORS]):
            names = split_rows([line.removeprefix(b"# ")], separator)[0]
            if 2 * len(found := wanted.keys() & set(map(column_key, names))) > len(wanted):
                if lacking := [name for key, name in wanted.items() if key not in found]:
                    raise InputError(f"The header lacks {listed(lacking)}, which the model reads. Add what is missing.")
                return self._dialect(separator, tuple(names), header=True)
        return None

    def _by_position(self, lines: list[bytes]) -> Dialect:
        """The rows have the columns of the first training file, with its label or without."""
        names, unlabelled = self._names, self._unlabelled
        trained = "," if self._trained["separator"] == CELL_MARK else self._trained["separator"]
        for separator in dict.fromkeys([trained, *SEPARATORS]):
            text = b"\n".join(lines)
            rows = map(len, split_rows(lines, separator)) if b'"' in text or separator == " " else None
            widths = [*(rows or (line.count(separator.encode()) + 1 for line in lines))]
            if len(names) in widths or len(unlabelled) in widths:
                labelled = widths.count(len(names)) >= widths.count(len(unlabelled))
                return self._dialect(separator, names if labelled else unlabelled, header=False)
        return self._dialect(trained, names, header=False)

    def _dialect_of(self, separator: str, names: tuple[str, ...], header: bool) -> Dialect:
        trained, dialect = self._trained, Dialect(separator, names, header, 0)
        if separator != trained["separator"] or not (trained["respelled"] or trained["padded"]):
            return dialect
        marked = {column_key(trained["names"][place]) for place in trained["respelled"]}
        respelled = tuple(place for place, name in enumerate(names) if column_key(name) in marked)
        # With no header, a short row could as well be one that lacks its label.
        padded = trained["padded"] and header
        return replace(dialect, padded=padded, decimal_comma=trained["decimal_comma"], respelled=respelled)

    def _keys_of_record(self, keys: tuple[str, ...]) -> tuple[list[str | None], str | None]:
        """Return the key of each feature, and a key that names no column."""
        assert self._columns is not None
        known = set(map(column_key, self._trained["names"]))
        unknown = next((key for key in keys if column_key(key) not in known), None)
        return [keys[place] if place >= 0 else None for place in matched(self._columns.features, keys)], unknown


def _with_fields(record: dict[str, Any], structs: set[str], prefix: str = "") -> dict[str, Any]:
    """Return a record with the fields of its structs as columns, as `arrow_sources.Leaf` names them."""
    found: dict[str, Any] = {}
    for key, value in record.items():
        if (
            (name := prefix + key) in structs
            and isinstance(value, list)
            and all(isinstance(each, dict) for each in value)
        ):
            value = {
                field: [each.get(field) for each in value] for field in {field for each in value for field in each}
            }
        if name in structs and isinstance(value, dict | None):
            found |= _with_fields(value or {}, structs, f"{name}.")
        else:
            found[name] = value
    return found


def _pairs_as_dict(value: Any) -> Any:
    """Arrow gives a map to Python as a list of pairs."""
    is_map = isinstance(value, list) and value and all(isinstance(each, list) and len(each) == 2 for each in value)
    return {str(key): each for key, each in value} if is_map else value


def _check_depth(columns: Columns, values: list[Any], row: int) -> None:
    for place, value in enumerate(values):
        if isinstance(value, list | dict):
            name = columns.features[place]
            if name not in columns.lists and name not in columns.vectors:
                raise InputError(f"row {row}: {name} must be one value.")
            items = [*value.values()] if isinstance(value, dict) and columns.reading_version > 1 else value
            if isinstance(items, dict) or any(isinstance(each, list | dict) for each in items):
                raise InputError(f"row {row}: {name} must be a list of plain values.")


def _line(values: list[Any]) -> bytes:
    """Return a record as a model of the first release reads it."""
    cells = (ITEM_MARK.join(map(_cell, each if isinstance(each, list) else [each])) for each in values)
    return (CELL_MARK.join(cells) + CELL_MARK).encode(errors="replace")


def _cell(value: object) -> str:
    if isinstance(value, str):
        return value if value.isprintable() else value.replace("\r\n", " ").translate(_BREAKS)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)


def _too_long(row: int) -> InputError:
    return InputError(f"row {row}: the line is longer than {MAX_LINE_BYTES >> 20} MiB. Send one row a line.")
