"""A table's rows as sparse rows: each category, each item of a list and each number's bucket is a feature."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from paceline.arrays import Array, Ids, Indices
from paceline.data import cells, times, typed_rows
from paceline.data.buckets import bucket_tables
from paceline.data.column_kinds import as_numbers
from paceline.data.columns import Columns
from paceline.data.dialect import matched
from paceline.data.headers import listed
from paceline.data.labels import label_key
from paceline.data.lines import TYPED_HEADER_BYTES, Lines, quoted
from paceline.data.normalising import ITEM_MARK
from paceline.data.records import Records
from paceline.data.sparse import LARGEST_WEIGHT, SparseRows
from paceline.data.table_kernels import (
    FEATURES,
    GOOD,
    GROUP,
    LABEL,
    TYPED,
    WEIGHT,
    WRONG_WIDTH,
    KnownLabels,
    NestedForm,
    NumberBuckets,
    RowForm,
    TargetForm,
    TimeParts,
    add_nested,
    parse_rows,
)
from paceline.data.targets import Target
from paceline.data.text_files import DataFile
from paceline.data.typed_cells import DIGITS_ROOM, Terms
from paceline.errors import InputError
from paceline.kernels.keyed import key_for


class TableParser:
    """A category's id is XXH64 of its text, seeded with its column's key.

    With `blanks`, a blank is a value like any other; without, it is no feature. With `learning`, a row of weight 0
    has no features, since an optimiser with momentum would move them.
    """

    def __init__(self, columns: Columns, *, buckets: bool, blanks: bool, learning: bool = False) -> None:
        self.columns, self._fields = columns, columns.fields(buckets)
        self._row_form, self._nested_form = _forms_of(columns, buckets, blanks, learning)
        self._seeds, self._cells = [*map(columns.key_of, columns.hashed)], [*columns.features, *_targets_in(columns)]
        self._nested_columns = len(columns.lists) + len(columns.vectors) + len(columns.times)
        self._places = lru_cache(64)(self._places_among)
        self._mapped: tuple[Records, Indices] | None = None

    def __call__(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> SparseRows:
        count, maps, files = len(lines), self.maps(records), records.file_numbers(lines)
        verdicts, offsets, groups = np.empty(count, np.int64), np.zeros(count + 1, np.int64), np.empty(count, np.uint64)
        labels, weights = np.empty(count, np.float32), np.ones(count, np.float32)
        numbers, seconds = np.empty((count, self.columns.width)), np.empty((count, len(self.columns.times)))
        nested, digits = np.empty((count, self._nested_columns, 3), np.int64), np.empty(DIGITS_ROOM, np.uint8)
        source = lines.text, lines.spans, files, maps, np.append(0, lines.room_for_marks()), digits
        targets = np.empty((count, len(self.columns.targets)), np.float32)
        outputs, terms = (labels, targets, weights, groups, numbers, nested, offsets), _room_for(count * self._fields)
        any_unhashed = parse_rows(source, self._row_form, need_labels, verdicts, outputs, terms)
        if self._nested_columns:
            items = int((nested[verdicts == GOOD, :, 2] - nested[verdicts == GOOD, :, 1]).sum()) // 2 + nested.size
            plain, terms = terms, _room_for(count * self._fields + items)
            rows = nested, weights, numbers, seconds, offsets
            any_unhashed |= add_nested(lines.text, digits, self._nested_form, verdicts, rows, plain, terms)
        if self.columns.targets:
            labels = targets if len(self.columns.targets) > 1 else targets[:, 0]
        good = np.flatnonzero(verdicts == GOOD)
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
            _hash_as_text(ids, fields, self._seeds)
        grouped = self.columns.group is not None and maps[:, GROUP].min() >= 0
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
            return [0] * (FEATURES + len(self._cells))
        places = self._places(file.cell_names)
        if -1 in (of_features := places[3 : 3 + len(self.columns.features)]):
            lacking = [name for name, place in zip(self.columns.features, of_features, strict=True) if place < 0]
            raise InputError(
                f"{file.name} lacks {listed(lacking)}, which the model reads. Its columns are "
                f"{listed(file.layout.dialect.names, 40)}. Add or rename what is missing; a column may be blank. "
                "To train on without it, give --from with --ignore."
            )
        return [TYPED if file.is_typed else ord(file.separator), len(file.cell_names), *places]

    def _places_among(self, names: tuple[str, ...]) -> list[int]:
        columns = self.columns
        return matched([name or "" for name in (columns.label, columns.weight, columns.group, *self._cells)], names)

    def _explain(self, file: DataFile, mapped: Indices, record: bytes, verdict: int) -> str:
        assert file.layout.dialect is not None
        found, names = record.split(file.separator.encode()), file.layout.dialect.names
        if file.is_typed:
            texts = map(typed_rows.as_text, typed_rows.cells_in(record[TYPED_HEADER_BYTES:]))
            found = [text.replace(ITEM_MARK, ", ").encode() for text in texts]
        if verdict == WRONG_WIDTH:
            hint = " Put quotes around a cell that holds the separator." if len(found) > len(names) else ""
            shape = "this file has no label column" if file.layout.unlabelled else listed(names, 3)
            return (
                f"column {min(len(found), len(names)) + 1}: {len(names)} columns are expected ({shape}), but the row "
                f"has {len(found)}.{hint}"
            )
        name = file.cell_names[place := mapped[verdict]]
        expected = self._expected(verdict, has_options=bool(file.path))
        if verdict == LABEL and (cell := found[place].strip()) == b"":
            expected += " If a blank means no click, write 0 there, since skipping would lose those rows."
        elif verdict == LABEL and cell.isdigit() and "1" in self.columns.labels.positives:
            expected += " If it counts clicks, write 1 for any count, since skipping would lose those rows."
        return f"column {names.index(name) + 1} ({name}): {quoted(found[place])} is not {expected}"

    def _expected(self, verdict: int, has_options: bool) -> str:
        columns = self.columns
        if verdict < FEATURES:
            return {LABEL: f"{columns.labels}.", WEIGHT: f"a weight from 0 to {LARGEST_WEIGHT:g}."}[verdict]
        if verdict - FEATURES >= len(columns.features):
            return f"{columns.targets[verdict - FEATURES - len(columns.features)].expected()}."
        name = columns.features[verdict - FEATURES]
        hint = " (To train on the column as text, add --categories; for decimal commas, --decimal comma.)"
        return {
            "number": f"a number.{hint * has_options}",
            "category": "one value.",
            "list": "a list of plain values.",
            "vector": f"a list of {columns.vectors.get(name)} numbers.",
            "time": "a date or a time, such as 2024-01-31 13:45.",
        }[columns.kinds()[name]]


def _forms_of(columns: Columns, buckets: bool, blanks: bool, learning: bool) -> tuple[RowForm, NestedForm]:
    def rule(name: str | None) -> int:
        return cells.VERBATIM if name in columns.verbatim else cells.NO_BLANK_WORDS if columns.missing else cells.USUAL

    lists, hashed, bucketed = sorted(columns.lists), len(columns.hashed), columns.width * buckets
    numbers = columns.number_names()[:bucketed]
    number_keys = np.array([key_for("number", columns.key_of(name) + at) for name, at in numbers], np.uint64)
    number_buckets = NumberBuckets(number_keys, *bucket_tables(columns.edges, columns.width), hashed, blanks)
    labels, missing = [*columns.labels.positives, *columns.labels.negatives], as_numbers(columns.missing)
    drops_weightless = columns.reading_version > 1 and learning
    row_form = RowForm(
        len(columns.numbers),
        np.array([*map(rule, columns.categories)], np.int64),
        np.array([*map(columns.key_of, columns.categories)], np.uint64),
        number_buckets,
        KnownLabels(
            _codes(labels),
            as_numbers(labels),
            len(columns.labels.positives),
            columns.labels.others_negative,
            rule(columns.label),
        ),
        _target_form(columns.targets, [*map(rule, _targets_in(columns))]),
        np.array([cells.hashed(text, 0) for text in columns.missing], np.uint64),
        missing[~np.isnan(missing)],
        columns.reading_version > 1 and columns.edges is not None,
        drops_weightless,
    )
    fitted = [columns.times[name] for name in sorted(columns.times)]
    parts = np.array([[part in each["parts"] for part in times.PARTS] for each in fitted], bool)
    own_keys = map(columns.key_of, sorted(columns.times))
    keys = np.array([[key_for("time", key, part) for part in times.PARTS] for key in own_keys], np.uint64)
    shape, edges = (len(fitted), len(times.PARTS)), bucket_tables([each["edges"] for each in fitted], len(fitted))[0]
    counted = np.array([each["counted"] for each in fitted], bool)
    return row_form, NestedForm(
        len(columns.numbers),
        len(columns.categories),
        np.array([*map(rule, lists)], np.int64),
        np.array([*map(columns.key_of, lists)], np.int64),
        np.array([ord(columns.lists[name]) for name in lists], np.int64),
        np.array([columns.weighted.get(name, 0.0) for name in lists], np.float64),
        np.array([columns.vectors[name] for name in sorted(columns.vectors)], np.int64),
        number_buckets,
        TimeParts(parts.reshape(shape), keys.reshape(shape), counted, edges, hashed + bucketed, blanks),
        drops_weightless,
    )


def _targets_in(columns: Columns) -> list[str]:
    return [each.label for each in columns.targets]


def _target_form(targets: Sequence[Target], rules: list[int]) -> TargetForm:
    known = [
        [*((text, 1) for text in each.labels.positives), *((text, 0) for text in each.labels.negatives)]
        if each.labels
        else [(label_key(text), number) for number, text in enumerate(each.classes)]
        for each in targets
    ]
    texts = [text for each in known for text, _ in each]
    return TargetForm(
        np.cumsum([0, *map(len, known)]),
        _codes(texts),
        as_numbers(texts),
        np.array([label for each in known for _, label in each], float),
        np.array([0 if each.labels and each.labels.others_negative else np.nan for each in targets], float),
        np.array([each.bounds for each in targets], float).reshape(-1, 2),
        np.array(rules, np.int64),
    )


def _codes(labels: Sequence[str]) -> Ids:
    return np.array([cells.label_code(text, 0, len(text)) for text in map(cells.as_bytes, labels)], np.uint64)


def _room_for(count: int) -> Terms:
    return np.empty(count, np.uint64), np.empty(count, np.float32), np.empty(count, np.int32)


def _hash_as_text(ids: Ids, fields: Array, seeds: Sequence[int]) -> None:
    """Give the fractions and times among the categories the ids of their texts. See `marked_field`."""
    for mark in np.unique(fields[fields < 0]).tolist():
        (field, is_time), places = divmod(~mark, 2), np.flatnonzero(fields == mark)
        bits, which = np.unique(ids[places], return_inverse=True)
        texts = map(typed_rows.time_text if is_time else typed_rows.float_text, bits.view(np.float64).tolist())
        ids[places] = np.array([cells.hashed(text, seeds[field]) for text in texts], np.uint64)[which]
        fields[places] = field
