"""A table's rows as sparse rows: each category, each item of a list and each number's bucket is a feature."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids, Indices
from paceline.data import cells, times, typed_cells, typed_rows
from paceline.data.buckets import SMALL, bucket, bucket_tables
from paceline.data.column_kinds import as_numbers
from paceline.data.columns import Columns
from paceline.data.dialect import matched
from paceline.data.headers import listed
from paceline.data.lines import TYPED_HEADER_BYTES, Lines, fetch_ahead, find_marks, quoted
from paceline.data.normalising import ITEM_MARK
from paceline.data.records import Records
from paceline.data.sparse import LARGEST_WEIGHT, SparseRows
from paceline.data.text_files import DataFile
from paceline.data.typed_cells import BLANK, DIGITS_ROOM, NO_CATEGORY, Terms, is_text, marked_field
from paceline.data.typed_rows import LONG_TEXT, NULL, TEXT, find_cells
from paceline.errors import InputError
from paceline.kernels.hashing import hash_text
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.keyed import draw, key_for

# A file's map holds these, and then the column of each feature. A column that it lacks is -1.
_SEPARATOR, _WIDTH, _LABEL, _WEIGHT, _GROUP, _FEATURES = range(6)
_TYPED = -1  # In place of a separator.
_GOOD, _WRONG_WIDTH = 0, _WIDTH  # Any other verdict is the place in the map of the column at fault.


class _Buckets(NamedTuple):
    keys: Ids  # One for each number, or none if numbers get no buckets.
    edges: Array
    small: Array
    first_field: int
    blanks: bool


class _Times(NamedTuple):
    parts: Array  # [columns, parts]: whether each is used
    keys: Ids  # likewise
    edges: Array
    first_field: int
    blanks: bool


class _KnownLabels(NamedTuple):
    codes: Ids
    numbers: Array  # For typed cells.
    positives: int  # These come first.
    others_negative: bool
    rule: int


class _Form(NamedTuple):
    """A model's `Columns`, as compiled code takes them."""

    numbers: int
    categories: int
    rules: Indices  # of each category and list
    list_marks: Indices
    list_scales: Array
    vectors: Indices
    buckets: _Buckets
    times: _Times
    labels: _KnownLabels
    missing_hashes: Ids
    missing_numbers: Array
    reads_inf: bool
    drops_weightless: bool


class TableParser:
    """A category's id is XXH64 of its text, seeded with its column's place among the categories and then the lists.

    With `blanks`, a blank is a value like any other; without, it is no feature. With `learning`, a row of weight 0
    has no features, since an optimiser with momentum would move them.
    """

    def __init__(self, columns: Columns, *, buckets: bool, blanks: bool, learning: bool = False) -> None:
        self.columns, self._fields = columns, columns.fields(buckets)
        self._form = _form_of(columns, buckets, blanks, learning)
        self._places = lru_cache(64)(self._places_among)
        self._mapped: tuple[Records, Indices] | None = None

    def __call__(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> SparseRows:
        count, maps, files = len(lines), self.maps(records), records.file_numbers(lines)
        room = count * self._fields + (int(np.diff(lines.spans[:, :2]).sum()) // 2 + count if self.columns.lists else 0)
        verdicts, offsets, groups = np.empty(count, np.int64), np.zeros(count + 1, np.int64), np.empty(count, np.uint64)
        labels, weights = np.empty(count, np.float32), np.ones(count, np.float32)
        numbers, seconds = np.empty((count, self.columns.width)), np.empty((count, len(self.columns.times)))
        terms = np.empty(room, np.uint64), np.empty(room, np.float32), np.empty(room, np.int32)
        source = (
            lines.text,
            lines.spans,
            files,
            maps,
            np.append(0, lines.room_for_marks()),
            np.empty(DIGITS_ROOM, np.uint8),
        )
        outputs = labels, weights, groups, numbers, seconds, offsets
        any_unhashed = _parse(source, self._form, need_labels, verdicts, outputs, terms)
        good = np.flatnonzero(verdicts == _GOOD)
        if len(good) < count:
            if not skip_bad:

                def explain(row: int) -> str:
                    return self._explain(records.files[files[row]], maps[files[row]], lines.record(row), verdicts[row])

                records.refuse(lines, np.flatnonzero(verdicts), explain)
            labels, weights, groups = labels[good], weights[good], groups[good]
            numbers, seconds = numbers[good], seconds[good]
            offsets = np.append(offsets[good], offsets[-1])
        ids, values, fields = terms[0][: offsets[-1]], terms[1][: offsets[-1]], terms[2][: offsets[-1]]
        if any_unhashed:
            _hash_as_text(ids, fields)
        grouped = self.columns.group is not None and maps[:, _GROUP].min() >= 0
        return SparseRows(
            good, labels, weights, offsets, ids, values, fields, numbers, groups if grouped else None, seconds
        )

    def maps(self, records: Records) -> Indices:
        """Return each file's map. Raise if a file lacks a feature."""
        mapped = self._mapped
        if mapped is None or mapped[0] is not records:
            mapped = self._mapped = records, np.array([*map(self._map, records.files)])
        return mapped[1]

    def _map(self, file: DataFile) -> list[int]:
        if file.layout.dialect is None:  # It is empty.
            return [0] * (_FEATURES + len(self.columns.features))
        places = self._places(file.cell_names)
        if -1 in places[_FEATURES - _LABEL :]:
            lacking = [name for name, place in zip(self.columns.features, places[3:], strict=True) if place < 0]
            raise InputError(
                f"{file.name} lacks {listed(lacking)}, which the model reads. Its columns are "
                f"{listed(file.layout.dialect.names, 40)}. Add or rename what is missing; a column may be blank."
            )
        return [_TYPED if file.is_typed else ord(file.separator), len(file.cell_names), *places]

    def _places_among(self, names: tuple[str, ...]) -> list[int]:
        columns = self.columns
        return matched(
            [name or "" for name in (columns.label, columns.weight, columns.group, *columns.features)], names
        )

    def _explain(self, file: DataFile, mapped: Indices, record: bytes, verdict: int) -> str:
        assert file.layout.dialect is not None
        found, names = record.split(file.separator.encode()), file.layout.dialect.names
        if file.is_typed:
            texts = map(typed_rows.as_text, typed_rows.cells_in(record[TYPED_HEADER_BYTES:]))
            found = [text.replace(ITEM_MARK, ", ").encode() for text in texts]
        if verdict == _WRONG_WIDTH:
            hint = " Put quotes around a cell that holds the separator." if len(found) > len(names) else ""
            shape = "this file has no label column" if file.layout.unlabelled else listed(names, 3)
            return (
                f"column {min(len(found), len(names)) + 1}: {len(names)} columns are expected ({shape}), but the row "
                f"has {len(found)}.{hint}"
            )
        name = file.cell_names[place := mapped[verdict]]
        expected = self._expected(verdict, has_options=bool(file.path))
        return f"column {names.index(name) + 1} ({name}): {quoted(found[place])} is not {expected}"

    def _expected(self, verdict: int, has_options: bool) -> str:
        columns = self.columns
        if verdict < _FEATURES:
            return {_LABEL: f"{columns.labels}.", _WEIGHT: f"a weight from 0 to {LARGEST_WEIGHT:g}."}[verdict]
        name = columns.features[verdict - _FEATURES]
        hint = " (To train on the column as text, add --categories; for decimal commas, --decimal comma.)"
        return {
            "number": f"a number.{hint * has_options}",
            "category": "one value.",
            "list": "a list of plain values.",
            "vector": f"a list of {columns.vectors.get(name)} numbers.",
            "time": "a date or a time, such as 2024-01-31 13:45.",
        }[columns.kinds()[name]]


def _form_of(columns: Columns, buckets: bool, blanks: bool, learning: bool) -> _Form:
    def rule(name: str | None) -> int:
        return cells.VERBATIM if name in columns.verbatim else cells.NO_BLANK_WORDS if columns.missing else cells.USUAL

    lists, hashed, bucketed = sorted(columns.lists), len(columns.hashed), columns.width * buckets
    number_keys = np.array([key_for("number", column) for column in range(bucketed)], np.uint64)
    fitted = [columns.times[name] for name in sorted(columns.times)]
    parts = np.array([[part in each["parts"] for part in times.PARTS] for each in fitted], bool)
    time_keys = np.array([[key_for("time", at, part) for part in times.PARTS] for at in range(len(fitted))], np.uint64)
    time_edges = bucket_tables([each["edges"] for each in fitted], len(fitted))[0]
    shape = len(fitted), len(times.PARTS)
    labels = [*columns.labels.positives, *columns.labels.negatives]
    codes = np.array([cells.label_code(text, 0, len(text)) for text in map(_as_bytes, labels)], np.uint64)
    missing = as_numbers(columns.missing)
    return _Form(
        len(columns.numbers),
        len(columns.categories),
        np.array([*map(rule, columns.hashed)], np.int64),
        np.array([ord(columns.lists[name]) for name in lists], np.int64),
        np.array([columns.weighted.get(name, 0.0) for name in lists], np.float64),
        np.array([columns.vectors[name] for name in sorted(columns.vectors)], np.int64),
        _Buckets(number_keys, *bucket_tables(columns.edges, columns.width), hashed, blanks),
        _Times(parts.reshape(shape), time_keys.reshape(shape), time_edges, hashed + bucketed, blanks),
        _KnownLabels(
            codes,
            as_numbers(labels),
            len(columns.labels.positives),
            columns.labels.others_negative,
            rule(columns.label),
        ),
        np.array([_hash(_as_bytes(text), np.uint64(0)) for text in columns.missing], np.uint64),
        missing[~np.isnan(missing)],
        columns.reading_version > 1 and columns.edges is not None,
        columns.reading_version > 1 and learning,
    )


def _as_bytes(text: str) -> Bytes:
    return np.frombuffer(bytearray(text.encode()), np.uint8)


@compiled
def _hash(text: Bytes, seed: np.uint64) -> np.uint64:
    return hash_text(text, 0, len(text), seed)


def _hash_as_text(ids: Ids, fields: Array) -> None:
    """Give the fractions and times among the categories the ids of their texts. See `marked_field`."""
    for mark in np.unique(fields[fields < 0]).tolist():
        (field, is_time), places = divmod(~mark, 2), np.flatnonzero(fields == mark)
        bits, which = np.unique(ids[places], return_inverse=True)
        texts = map(typed_rows.time_text if is_time else typed_rows.float_text, bits.view(np.float64).tolist())
        ids[places] = np.array([_hash(_as_bytes(text), np.uint64(field)) for text in texts], np.uint64)[which]
        fields[places] = field


@inlined
def _cell(text: Bytes, marks: Indices, column: int, is_typed: bool, form: _Form) -> tuple[int, int, int]:
    """Return a cell's tag and bounds. A typed cell's tag stands where a text's separator would."""
    tag, start, stop = TEXT, marks[np.uint64(column)] + 1, marks[np.uint64(column + 1)]
    if is_typed:
        tag = int(np.int64(text[np.uint64(start - 1)]))
        start += 4 * (tag >= LONG_TEXT)
    if len(form.missing_hashes) and typed_cells.is_missing(
        text, tag, start, stop, form.missing_hashes, form.missing_numbers
    ):
        tag, stop = NULL, start
    return tag, start, stop


@inlined
def _label(text: Bytes, tag: int, start: int, stop: int, known: _KnownLabels) -> float:
    """Return 1 or 0, or NaN for a cell that is neither."""
    label, code, number = math.nan, np.uint64(0), math.nan
    if is_text(tag):
        code = cells.label_code(text, start, stop)
    else:
        number = typed_cells.number(text, tag, start, stop, False)[0]
    for place in range(len(known.codes)):
        if (known.codes[place] == code) | (known.numbers[place] == number):
            label = 1.0 if place < known.positives else 0.0
    if math.isnan(label) and known.others_negative:
        is_blank = cells.is_blank(text, start, stop, known.rule) if is_text(tag) else math.isnan(number)
        label = math.nan if is_blank else 0.0
    return label


@inlined
def _add_bucket(value: float, column: int, buckets: _Buckets, terms: Terms, count: int) -> int:
    known, whole = not math.isnan(value), np.int64(value if 0 <= value < SMALL else 0.0)
    place = int(np.int64(buckets.small[column, np.uint64(whole)]))
    if known & (whole != value):
        place = bucket(buckets.edges, column, value)
    at = np.uint64(count)
    terms[0][at], terms[1][at] = draw(buckets.keys[column], place if known else -1), 1
    terms[2][at] = buckets.first_field + column
    return count + (known | buckets.blanks)


@borrowing
def _add_times(seconds: Array, row: int, form: _Times, terms: Terms, count: int) -> int:
    field = form.first_field
    for column in range(seconds.shape[1]):
        value, known = seconds[row, column], not math.isnan(seconds[row, column])
        for part in range(form.parts.shape[1]):
            if form.parts[column, part]:
                place = -1
                if known:
                    place = (
                        bucket(form.edges, column, value) if part == times.PERIOD else times.cyclic_part(value, part)
                    )
                terms[0][count], terms[1][count], terms[2][count] = draw(form.keys[column, part], place), 1, field
                count, field = count + (known | form.blanks), field + 1
    return count


@borrowing
def _parse(
    source: tuple[Bytes, Indices, Indices, Indices, Indices, Bytes],
    form: _Form,
    need_labels: bool,
    verdicts: Indices,
    rows: tuple[Floats, Floats, Ids, Array, Array, Indices],
    terms: Terms,
) -> bool:
    """Return whether any field is marked, as `marked_field` does."""
    (text, spans, files, maps, marks, digits), (ids, values, fields) = source, terms
    (labels, weights, groups, numbers, seconds, offsets), buckets = rows, form.buckets
    first_category = _FEATURES + form.numbers
    first_vector = first_category + len(form.rules)
    count, any_marked = 0, False
    for row in range(len(spans)):
        fetch_ahead(text, spans, row)
        places, verdict = maps[files[row]], _GOOD
        is_typed, labels[row], offsets[row + 1] = places[_SEPARATOR] == _TYPED, math.nan, count
        if is_typed:
            is_whole = find_cells(text, spans[row, 0], spans[row, 1], marks) == places[_WIDTH]
        else:
            marks[0] = spans[row, 0] - 1
            found = find_marks(text, spans[row, 0], spans[row, 1], (places[_SEPARATOR],), marks[1:]) + 1
            # Further cells do no harm if they are empty.
            is_whole = found >= places[_WIDTH] and marks[found] - marks[places[_WIDTH]] <= found - places[_WIDTH]
        if not is_whole:
            verdicts[row] = _WRONG_WIDTH
            continue
        for column in range(form.numbers):
            tag, start, stop = _cell(text, marks, places[np.uint64(_FEATURES + column)], is_typed, form)
            value, valid = typed_cells.number(text, tag, start, stop, form.reads_inf)
            numbers[row, column] = value
            if not valid and verdict == _GOOD:
                verdict = _FEATURES + column
            if len(buckets.keys):
                count = _add_bucket(value, column, buckets, terms, count)
        for field in range(form.categories):
            tag, start, stop = _cell(text, marks, places[np.uint64(first_category + field)], is_typed, form)
            at, seed, rule = np.uint64(count), np.uint64(field), form.rules[np.uint64(field)]
            values[at], fields[at] = 1, field
            if tag <= NULL:
                ids[at], filled = cells.category(text, start, stop, seed, rule)
            else:
                ids[at], outcome = typed_cells.category(text, tag, start, stop, seed, rule, digits)
                fields[at], filled = marked_field(field, outcome), outcome != BLANK
                any_marked |= fields[at] < 0
                verdict = first_category + field if outcome == NO_CATEGORY else verdict
            count += filled | buckets.blanks
        for field in range(form.categories, len(form.rules)):
            cell, own = _cell(text, marks, places[first_category + field], is_typed, form), field - form.categories
            list_form = field, form.rules[field], form.list_scales[own]
            added = typed_cells.add_items(text, cell, form.list_marks[own], list_form, terms, count, digits)
            for term in range(count, added if is_typed else count):
                any_marked |= fields[term] < 0
            count, verdict = (added, verdict) if added >= 0 else (count, first_category + field)
        first = form.numbers
        for vector in range(len(form.vectors)):
            cell = _cell(text, marks, places[first_vector + vector], is_typed, form)
            if not typed_cells.read_vector(text, cell, numbers, row, first, form.vectors[vector]):
                verdict = first_vector + vector
            first += form.vectors[vector]
        for column in range(form.numbers, len(buckets.keys)):
            count = _add_bucket(numbers[row, column], column, buckets, terms, count)
        for column in range(seconds.shape[1]):
            place = first_vector + len(form.vectors) + column
            tag, start, stop = _cell(text, marks, places[place], is_typed, form)
            seconds[row, column], valid = typed_cells.time(text, tag, start, stop)
            verdict = verdict if valid else place
        if seconds.shape[1]:
            count = _add_times(seconds, row, form.times, terms, count)
        if places[_GROUP] >= 0:
            tag, start, stop = _cell(text, marks, places[_GROUP], is_typed, form)
            start, stop = cells.unwrapped(text, start, stop) if tag == TEXT else (start, stop)
            rule = cells.VERBATIM if is_typed else cells.USUAL
            groups[row] = typed_cells.category(text, tag, start, stop, np.uint64(0), rule, digits)[0]
        if need_labels and places[_WEIGHT] >= 0:
            tag, start, stop = _cell(text, marks, places[_WEIGHT], is_typed, form)
            weights[row] = weight = typed_cells.any_number(text, tag, start, stop)[0]
            verdict = verdict if 0 <= weight <= LARGEST_WEIGHT else _WEIGHT
        if need_labels and places[_LABEL] >= 0:
            tag, start, stop = _cell(text, marks, places[_LABEL], is_typed, form)
            labels[row] = _label(text, tag, start, stop, form.labels)
            verdict = _LABEL if math.isnan(labels[row]) else verdict
        verdicts[row] = verdict
        if verdict != _GOOD or (form.drops_weightless and weights[row] == 0):
            count = int(offsets[row])
        offsets[row + 1] = count
    return any_marked
