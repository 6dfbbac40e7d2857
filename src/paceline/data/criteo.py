"""Criteo's layout: a table of a label, 13 numbers and 26 categories, which needs no header."""

from collections import Counter

from paceline.data.dialect import Dialect, Row, column_key
from paceline.data.number_format import is_blank, is_number
from paceline.errors import InputError

NUMBERS, CATEGORIES = 13, 26
FEATURES = NUMBERS + CATEGORIES
COLUMNS = ("label", *(f"I{n + 1}" for n in range(NUMBERS)), *(f"C{n + 1}" for n in range(CATEGORIES)))

_KEYS = frozenset(map(column_key, COLUMNS[1:]))


def has_names(dialect: Dialect) -> bool:
    return set(map(column_key, dialect.names)) >= _KEYS


def is_criteo(dialect: Dialect, rows: list[Row]) -> bool:
    if dialect.header:
        return has_names(dialect) and sum(map(bool, dialect.names)) <= FEATURES + 1
    width = _width(dialect, rows)
    if width not in (FEATURES, FEATURES + 1) and not (dialect.padded and NUMBERS + 1 < width < FEATURES):
        return False
    rows = [row for row in rows if len(row) > NUMBERS + 1][:100]
    words = sum(not (is_blank(cell) or is_number(cell)) for row in rows for cell in row[:NUMBERS])
    categories = [cell for row in rows for cell in row[NUMBERS + 1 :] if cell]
    if dialect.separator == "\t" and width >= FEATURES:  # Any 40 numbers could have commas between.
        return 2 * words <= len(rows) and 2 * sum("." in cell for cell in categories) <= len(categories)
    return 2 * words <= len(rows) and 2 * sum(map(is_number, categories)) < len(categories)


def names_by_position(name: str, dialect: Dialect, rows: list[Row], label: str) -> tuple[str, ...]:
    """Whether the label's column is there is decided for the whole file."""
    whole = [row for row in rows if len(row) > NUMBERS]
    if dialect.padded:
        labelled = _width(dialect, rows) > FEATURES or _starts_with_labels(whole)
    elif not (labelled := _width(dialect, rows) != FEATURES) and (
        column_key(dialect.names[0]) in ("label", "click", "clicked") if dialect.header else _starts_with_labels(whole)
    ):
        raise InputError(
            f"{name}, line 1: the rows have {FEATURES} columns, but the first looks like a label, so another is "
            "missing and the rest would shift. Put it back; or, if these are no labels, start each row with a tab."
        )
    return (label,) * labelled + COLUMNS[1:]


def _width(dialect: Dialect, rows: list[Row]) -> int:
    if dialect.header or dialect.padded:
        return len(dialect.names) or max(map(len, rows))
    widths = Counter(len(row) if any(row[FEATURES + 1 :]) else min(len(row), FEATURES + 1) for row in rows)
    if widths[FEATURES] or widths[FEATURES + 1]:  # Other rows are bad ones, however many.
        return FEATURES + (widths[FEATURES + 1] >= widths[FEATURES])
    return max(widths, key=widths.__getitem__, default=0)


def _starts_with_labels(rows: list[Row]) -> bool:
    def all_counts(column: int) -> bool:
        return all(not cell or cell.lstrip("-").isdigit() for row in rows for cell in row[column : column + 1])

    # Shifted by a label, the last number stands where the first category should, unlike the categories after it.
    shifted = any(row[NUMBERS] for row in rows) and all_counts(NUMBERS)
    shifted = shifted and not all(map(all_counts, range(NUMBERS + 1, FEATURES)))
    return shifted and len(rows) >= 8 and {row[0] for row in rows} <= {"0", "1"}
