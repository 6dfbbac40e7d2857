"""Criteo rows: a label, 13 numbers and 26 categories, with tabs between and blanks for what is missing."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids, Indices
from paceline.compiled.hashing import hash_text
from paceline.compiled.jit import borrowing, inlined
from paceline.compiled.memory import load_word
from paceline.data.lines import TAB, Lines, fetch_ahead, find_marks, quoted
from paceline.data.numbers import as_label, leading_digits, parse_number
from paceline.data.records import FileLayout, Records
from paceline.errors import InputError

NUMBERS, CATEGORIES = 13, 26
FEATURES = NUMBERS + CATEGORIES
COLUMNS = ("label", *(f"I{n + 1}" for n in range(NUMBERS)), *(f"C{n + 1}" for n in range(CATEGORIES)))

_GOOD, _WRONG_WIDTH = -1, -2  # Any other verdict is the field at fault, counted from 0.
_SHAPE = f"a label, {NUMBERS} numbers and {CATEGORIES} categories, separated by tabs"


@dataclass(frozen=True)
class CriteoRows:
    """The good rows among some lines."""

    positions: Indices
    labels: Floats  # NaN where there is none
    numbers: Array  # float64 [rows, 13], NaN where blank
    ids: Ids  # [rows, 26]: XXH64 of the text, seeded with the category's number from 0

    def __len__(self) -> int:
        return len(self.positions)


def sniff(name: str, head: list[bytes]) -> FileLayout:
    """Decide from a file's first records whether it has a header and a label column."""
    rows = [record.split(b"\t") for record in head]
    header = len(rows[0]) in (FEATURES, FEATURES + 1) and all(map(_is_name, rows[0][1 : NUMBERS + 1]))
    if header:
        _check_order(name, [field.decode(errors="replace").strip(' "').upper() for field in rows[0]])
    widths = Counter(map(len, rows[header:]))
    if set(widths) == {1}:
        if b":" in head[-1] or b"|" in head[-1]:
            raise InputError(f"{name}, line 1: rows must be {_SHAPE}. For sparse rows, use: paceline train linear.")
        for separator, word in ((b",", "commas"), (b";", "semicolons"), (b" ", "spaces")):
            if head[-1].count(separator) >= NUMBERS:
                raise InputError(f"{name}, line 1: the columns are separated by {word}. Rows must be {_SHAPE}.")
    labelled = widths[FEATURES + 1] >= widths[FEATURES]
    if not labelled and _starts_with_labels(rows, header):
        raise InputError(
            f"{name}, line 1: the rows have {FEATURES} columns, but the first looks like a label, so another is "
            "missing and the rest would shift. Put it back; or, if these are no labels, start each row with a tab."
        )
    return FileLayout(header, labelled, "criteo")


def parse(records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> CriteoRows:
    labelled = records.labelled(lines)
    verdicts, labels, numbers, ids = parse_lines(lines, labelled, need_labels)
    good = np.flatnonzero(verdicts == _GOOD)
    if len(good) == len(lines):
        return CriteoRows(good, labels, numbers, ids)
    if not skip_bad:
        bad = np.flatnonzero(verdicts != _GOOD)
        records.refuse(lines, bad, lambda row: _explain(lines.record(row), int(verdicts[row]), bool(labelled[row])))
    return CriteoRows(good, labels[good], numbers[good], ids[good])


def _is_name(field: bytes) -> bool:
    name = field.strip(b' "')
    return any(byte > 127 or chr(byte).isalpha() for byte in name[:1]) and name.upper() not in (
        b"NA", b"N/A", b"NAN", b"NULL", b"NONE", b"INF",
    )  # fmt: skip


def _starts_with_labels(rows: list[list[bytes]], header: bool) -> bool:
    if header:
        return rows[0][0].strip(b' "').lower() in (b"label", b"click", b"clicked")
    whole = [row for row in rows if len(row) == FEATURES]

    def all_counts(column: int) -> bool:
        return all(not row[column] or row[column].lstrip(b"-").isdigit() for row in whole)

    # Shifted by a label, the last number stands where the first category should, unlike the categories after it.
    shifted = any(row[NUMBERS] for row in whole) and all_counts(NUMBERS)
    shifted = shifted and not all(map(all_counts, range(NUMBERS + 1, FEATURES)))
    return shifted and len(whole) >= 8 and {row[0] for row in whole} <= {b"0", b"1"}


def _check_order(name: str, names: list[str]) -> None:
    if set(COLUMNS[1:]) <= set(names) and tuple(names[-FEATURES:]) != COLUMNS[1:]:
        raise InputError(
            f"{name}, line 1: the header lists the columns in another order. "
            "They are read by position: put them as label, I1 to I13, C1 to C26."
        )


def _explain(record: bytes, verdict: int, labelled: bool) -> str:
    fields = record.split(b"\t")
    if verdict == _WRONG_WIDTH:
        width = FEATURES + labelled
        shape = _SHAPE if labelled else "this file has no label column"
        column = min(len(fields), width) + 1
        return f"column {column}: {width} columns are expected ({shape}), but the row has {len(fields)}."
    name = COLUMNS[verdict + (not labelled)]
    expected = "0 or 1" if name == "label" else "a number"
    return f"column {verdict + 1} ({name}): {quoted(fields[verdict])} is not {expected}."


def parse_lines(lines: Lines, labelled: Array, need_labels: bool) -> tuple[Indices, Floats, Array, Ids]:
    """Return each line's verdict, label, numbers and ids."""
    rows = len(lines)
    outputs = (
        np.empty(rows, np.int64),
        np.empty(rows, np.float32),
        np.empty((rows, NUMBERS)),
        np.empty((rows, CATEGORIES), np.uint64),
    )
    _parse(lines.text, lines.spans, labelled, need_labels, lines.room_for_marks(), *outputs)
    return outputs


@inlined
def _number(text: Bytes, start: int, end: int) -> tuple[float, bool]:
    """Most numbers are a few digits or blank, and are read without a branch on their length."""
    whole, digits = np.uint64(0), -1
    if start + 8 <= len(text):
        whole, digits = leading_digits(load_word(np.int64(text.ctypes.data) + start))
    value, valid = float(np.int64(whole)) if digits else math.nan, True
    if digits != end - start:
        value, valid = parse_number(text, start, end)
    return value, valid


@borrowing
def _parse(
    text: Bytes,
    spans: Indices,
    labelled: Array,
    need_labels: bool,
    tabs: Indices,
    verdicts: Indices,
    labels: Floats,
    numbers: Array,
    ids: Ids,
) -> None:
    for row in range(len(spans)):
        fetch_ahead(text, spans, row)
        start, first = spans[row, 0], 0 if labelled[row] else 1
        verdicts[row], labels[row] = _GOOD, math.nan
        if find_marks(text, start, spans[row, 1], (TAB,), tabs) != FEATURES - first:
            verdicts[row] = _WRONG_WIDTH
            continue
        for column in range(first, NUMBERS + 1):
            end = tabs[np.uint64(column - first)]
            value, valid = _number(text, start, end)
            if column:
                numbers[row, np.uint64(column - 1)] = value
            else:
                labels[row] = as_label(value)
                valid = valid and (not math.isnan(labels[row]) or (math.isnan(value) and not need_labels))
            if not valid and verdicts[row] == _GOOD:
                verdicts[row] = column - first
            start = end + 1
        for category in range(CATEGORIES):
            end = tabs[np.uint64(NUMBERS + 1 + category - first)]
            ids[row, category] = hash_text(text, start, end, np.uint64(category))
            start = end + 1
