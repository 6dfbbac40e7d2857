"""A table's lines as sparse rows: each category, each item of a list and each number's bucket is a feature."""

import math
from functools import lru_cache

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids, Indices
from paceline.data import cells
from paceline.data.buckets import SMALL, bucket, bucket_tables
from paceline.data.columns import Columns
from paceline.data.dialect import column_key
from paceline.data.headers import listed
from paceline.data.lines import SPACE, Lines, fetch_ahead, find_marks, quoted
from paceline.data.normalising import ITEM_MARK
from paceline.data.records import Records
from paceline.data.sparse import LARGEST_WEIGHT, SparseRows
from paceline.data.text_files import TextFile
from paceline.errors import InputError
from paceline.kernels.jit import borrowing, inlined
from paceline.kernels.keyed import draw, key_for

# A file's map holds these, and then the column of each feature. A column that it lacks is -1.
_SEPARATOR, _WIDTH, _LABEL, _WEIGHT, _GROUP, _FEATURES = range(6)
_GOOD, _WRONG_WIDTH = 0, _WIDTH  # Any other verdict is the place in the map of the column at fault.
_ITEM_MARK = ord(ITEM_MARK)
_BRACKET, _QUOTE, _APOSTROPHE, _COMMA, _NINE = b"[\"',9"


class TableParser:
    """A category's id is XXH64 of its text, seeded with its column's place among the categories and then the lists.

    With `blanks`, a blank is a value like any other; without, it is no feature.
    """

    def __init__(self, columns: Columns, *, buckets: bool, blanks: bool) -> None:
        self.columns, numbers = columns, len(columns.numbers)
        self._fields = len(columns.hashed) + numbers * buckets
        keys = np.array([key_for("number", column) for column in range(numbers * buckets)], np.uint64)
        marks = np.array([ord(columns.lists[name]) for name in sorted(columns.lists)], np.int64)
        self._form = (len(columns.categories), marks, keys, *bucket_tables(columns.edges, numbers), blanks)
        labels = columns.labels
        texts = (np.frombuffer(bytearray(each.encode()), np.uint8) for each in (*labels.positives, *labels.negatives))
        codes = np.array([cells.label_code(text, 0, len(text)) for text in texts], np.uint64)
        self._labels = codes, len(labels.positives), labels.others_negative
        self._places = lru_cache(64)(self._places_among)
        self._mapped: tuple[Records, Indices] | None = None

    def __call__(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> SparseRows:
        count, maps, files = len(lines), self.maps(records), records.file_numbers(lines)
        room = count * self._fields + (int(np.diff(lines.spans[:, :2]).sum()) // 2 if self.columns.lists else 0)
        verdicts, offsets, groups = np.empty(count, np.int64), np.zeros(count + 1, np.int64), np.empty(count, np.uint64)
        labels, weights = np.empty(count, np.float32), np.ones(count, np.float32)
        numbers = np.empty((count, len(self.columns.numbers)))
        terms = np.empty(room, np.uint64), np.empty(room, np.float32), np.empty(room, np.int32)
        source = lines.text, lines.spans, files, maps, np.append(0, lines.room_for_marks())
        _parse(
            source, self._form, self._labels, need_labels, verdicts, (labels, weights, groups, numbers, offsets), terms
        )
        good = np.flatnonzero(verdicts == _GOOD)
        if len(good) < count:
            if not skip_bad:

                def explain(row: int) -> str:
                    return self._explain(records.files[files[row]], maps[files[row]], lines.record(row), verdicts[row])

                records.refuse(lines, np.flatnonzero(verdicts), explain)
            labels, weights, groups, numbers = labels[good], weights[good], groups[good], numbers[good]
            offsets = np.append(offsets[good], offsets[-1])
        ids, values, fields = terms[0][: offsets[-1]], terms[1][: offsets[-1]], terms[2][: offsets[-1]]
        grouped = self.columns.group is not None and maps[:, _GROUP].min() >= 0
        return SparseRows(good, labels, weights, offsets, ids, values, fields, numbers, groups if grouped else None)

    def maps(self, records: Records) -> Indices:
        """Return each file's map. Raise if a file lacks a feature."""
        mapped = self._mapped
        if mapped is None or mapped[0] is not records:
            mapped = self._mapped = records, np.array([*map(self._map, records.files)])
        return mapped[1]

    def _map(self, file: TextFile) -> list[int]:
        if file.layout.dialect is None:  # It is empty.
            return [0] * (_FEATURES + len(self.columns.features))
        places = self._places(names := file.layout.dialect.names)
        if -1 in places[_FEATURES - _LABEL :]:
            lacking = [name for name, place in zip(self.columns.features, places[3:], strict=True) if place < 0]
            raise InputError(
                f"{file.name} lacks {listed(lacking)}, which the model reads. Its columns are {listed(names, 40)}. "
                "Add or rename what is missing; a column may be blank."
            )
        return [ord(file.separator), len(names), *places]

    def _places_among(self, names: tuple[str, ...]) -> list[int]:
        places, columns = {column_key(name): place for place, name in enumerate(names)}, self.columns
        wanted = (columns.label, columns.weight, columns.group, *columns.features)
        return [places.get(column_key(name), -1) if name else -1 for name in wanted]

    def _explain(self, file: TextFile, mapped: Indices, record: bytes, verdict: int) -> str:
        assert file.layout.dialect is not None
        found, names = record.split(file.separator.encode()), file.layout.dialect.names
        if verdict == _WRONG_WIDTH:
            hint = " Put quotes around a cell that holds the separator." if len(found) > len(names) else ""
            shape = "this file has no label column" if file.layout.unlabelled else listed(names, 3)
            return (
                f"column {min(len(found), len(names)) + 1}: {len(names)} columns are expected ({shape}), but the row "
                f"has {len(found)}.{hint}"
            )
        place = mapped[verdict]
        expected = {_LABEL: str(self.columns.labels), _WEIGHT: f"a weight from 0 to {LARGEST_WEIGHT:g}"}
        hint = " (To train on the column as text, add --categories; for decimal commas, --decimal comma.)"
        return f"column {place + 1} ({names[place]}): {quoted(found[place])} is not " + (
            f"{expected[verdict]}." if verdict in expected else f"a number.{hint * bool(file.path)}"
        )


@inlined
def _label(text: Bytes, start: int, stop: int, known: tuple[Ids, int, bool], needed: bool) -> tuple[float, bool]:
    codes, positives, others_negative = known
    code, label = cells.label_code(text, start, stop), math.nan
    for place in range(len(codes)):
        label = (1.0 if place < positives else 0.0) if codes[place] == code else label
    valid = not math.isnan(label)
    if not valid and cells.is_blank(text, start, stop):
        valid = not needed
    elif not valid and others_negative:
        label, valid = 0.0, True
    return label, valid


@inlined
def _bounds(marks: Indices, column: int) -> tuple[int, int]:
    return marks[np.uint64(column)] + 1, marks[np.uint64(column + 1)]


@borrowing
def add_items(
    text: Bytes, start: int, stop: int, mark: int, field: int, terms: tuple[Ids, Floats, Array], count: int
) -> int:
    """A list's items share the weight of one category."""
    (ids, values, fields), first = terms, count
    printed, quote = start < stop and text[start] == _BRACKET, 0
    for end in range(start, stop + 1):
        parts = end == stop or text[end] == _ITEM_MARK
        if parts or not printed:
            parts = parts or text[end] == mark
        elif text[end] == quote or (not quote and (text[end] == _QUOTE or text[end] == _APOSTROPHE)):
            quote = 0 if quote else int(np.int64(text[end]))
        elif not quote:  # Python prints ['a', 'b'], and numpy ['a' 'b'] or [1 2].
            parts = text[end] == _COMMA or (text[end] == SPACE and end + 1 < stop and text[end + 1] <= _NINE)
        if parts:
            hashed, filled = cells.item(text, start, end, np.uint64(field))
            if filled:
                ids[count], fields[count] = hashed, field
                count += 1
            start = end + 1
    for term in range(first, count):
        values[term] = 1 / (count - first)
    return count


@borrowing
def _parse(
    source: tuple[Bytes, Indices, Indices, Indices, Indices],
    form: tuple[int, Indices, Ids, Array, Array, bool],
    known_labels: tuple[Ids, int, bool],
    need_labels: bool,
    verdicts: Indices,
    rows: tuple[Floats, Floats, Ids, Array, Indices],
    terms: tuple[Ids, Floats, Array],
) -> None:
    (text, spans, files, maps, marks), (categories, list_marks, keys, edges, small, blanks) = source, form
    (labels, weights, groups, numbers, offsets), (ids, values, fields) = rows, terms
    count, first_category, hashed_fields = 0, _FEATURES + numbers.shape[1], categories + len(list_marks)
    for row in range(len(spans)):
        fetch_ahead(text, spans, row)
        places, verdict = maps[files[row]], _GOOD
        marks[0], labels[row], offsets[row + 1] = spans[row, 0] - 1, math.nan, count
        found = find_marks(text, spans[row, 0], spans[row, 1], (places[_SEPARATOR],), marks[1:]) + 1
        # Further cells do no harm if they are empty.
        if found < places[_WIDTH] or marks[found] - marks[places[_WIDTH]] > found - places[_WIDTH]:
            verdicts[row] = _WRONG_WIDTH
            continue
        for column in range(numbers.shape[1]):
            start, stop = _bounds(marks, places[np.uint64(_FEATURES + column)])
            value, valid = cells.number(text, start, stop)
            numbers[row, column] = value
            if not valid and verdict == _GOOD:
                verdict = _FEATURES + column
            if len(keys):
                known = not math.isnan(value)
                whole = np.int64(value if 0 <= value < SMALL else 0.0)
                place = int(np.int64(small[column, np.uint64(whole)]))
                if known & (whole != value):
                    place = bucket(edges, column, value)
                at = np.uint64(count)
                ids[at], values[at], fields[at] = draw(keys[column], place if known else -1), 1, hashed_fields + column
                count += known | blanks
        for field in range(categories):
            start, stop = _bounds(marks, places[np.uint64(first_category + field)])
            at = np.uint64(count)
            ids[at], filled = cells.category(text, start, stop, np.uint64(field))
            values[at], fields[at] = 1, field
            count += filled | blanks
        for field in range(categories, hashed_fields):
            start, stop = _bounds(marks, places[first_category + field])
            count = add_items(text, start, stop, list_marks[field - categories], field, terms, count)
        if places[_GROUP] >= 0:
            start, stop = _bounds(marks, places[_GROUP])
            groups[row] = cells.item(text, start, stop, np.uint64(0))[0]
        if places[_WEIGHT] >= 0:
            start, stop = _bounds(marks, places[_WEIGHT])
            weight, valid = cells.number(text, start, stop)
            weights[row] = weight if 0 <= weight <= LARGEST_WEIGHT else 1
            verdict = verdict if 0 <= weight <= LARGEST_WEIGHT or not need_labels else _WEIGHT
        if places[_LABEL] >= 0:
            start, stop = _bounds(marks, places[_LABEL])
            labels[row], valid = _label(text, start, stop, known_labels, need_labels)
            verdict = verdict if valid else _LABEL
        verdicts[row] = verdict
        count = count if verdict == _GOOD else int(offsets[row])
        offsets[row + 1] = count
