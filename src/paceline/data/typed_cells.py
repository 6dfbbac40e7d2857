"""What one cell means, whatever its tag, in compiled code. Text takes the paths of `cells`."""

import math

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids
from paceline.data import cells
from paceline.data.lines import SPACE
from paceline.data.normalising import ITEM_MARK
from paceline.data.numbers import LARGEST
from paceline.data.times import from_count, parse_time
from paceline.data.typed_rows import (
    BYTES,
    FALSE,
    FLOAT,
    LIST,
    LONG_TEXT,
    MAP,
    NEGATIVE,
    NULL,
    TEXT,
    TIME,
    TRUE,
    cell_at,
    word_in,
)
from paceline.kernels.hashing import hash_text
from paceline.kernels.jit import borrowing, inlined

Terms = tuple[Ids, Floats, Array]  # Each feature's id, value and field.

# What a cell gave as a category. A fraction or a time has no text here, so Python hashes it later, from its bits.
BLANK, FILLED, FRACTION, MOMENT, NO_CATEGORY = range(5)
DIGITS_ROOM = 32

_LARGEST_ITEM_WEIGHT = 10.0  # After scaling. One absurd value must not swamp its batch.
_ITEM_MARK = ord(ITEM_MARK)
_BRACKET, _QUOTE, _APOSTROPHE, _COMMA, _COLON, _MINUS, _ZERO, _NINE = b"[\"',:-09"
_BETWEEN_NUMBERS = (*b"[]()|;, \t", _ITEM_MARK)


@inlined
def is_text(tag: int) -> bool:
    return tag <= NULL or tag in (TRUE, FALSE, LONG_TEXT)


@inlined
def _float_in(text: Bytes, start: int, stop: int) -> float:
    return float(np.uint64(word_in(text, start, stop)).view(np.float64))


@inlined
def number(text: Bytes, tag: int, start: int, stop: int, reads_inf: bool) -> tuple[float, bool]:
    """Return a cell's number, NaN for a blank, and whether it was either."""
    if tag < NULL:
        value, valid = cells.number(text, start, stop)
        if not valid and reads_inf:
            value = cells.infinity(text, start, stop)
            valid = not math.isnan(value)
    elif tag < NEGATIVE:
        value, valid = float(word_in(text, start, stop)) if tag > NULL else math.nan, True
    elif tag == FLOAT:
        value, valid = min(max(_float_in(text, start, stop), -LARGEST), LARGEST), True
    else:
        value, valid = float(np.int64(word_in(text, start, stop))) if tag == NEGATIVE else math.nan, tag == NEGATIVE
    return value, valid


@borrowing
def any_number(text: Bytes, tag: int, start: int, stop: int) -> tuple[float, bool]:
    """`number` as a call, for the cells that are too rare to repeat its code for."""
    return number(text, tag, start, stop, True)


@borrowing
def is_missing(text: Bytes, tag: int, start: int, stop: int, hashes: Ids, numbers: Array) -> bool:
    """Whether a cell is one of the texts of --missing, or has the value of one."""
    start, stop = cells.trimmed(text, start, stop) if is_text(tag) else (start, stop)
    hashed = hash_text(text, start, stop if is_text(tag) else start, np.uint64(0))
    value, found = any_number(text, tag, start, stop)[0] if len(numbers) else math.nan, False
    for each in hashes:
        found |= is_text(tag) and each == hashed
    for each in numbers:
        found |= each == value
    return found


@borrowing
def category(
    text: Bytes, tag: int, start: int, stop: int, seed: np.uint64, rule: int, digits: Bytes
) -> tuple[np.uint64, int]:
    """Return a cell's id, which is that of the text that a CSV file would hold, and what it gave."""
    if is_text(tag):
        hashed, filled = cells.any_category(text, start, stop, seed, rule)
        return hashed, FILLED if filled else BLANK
    if tag >= BYTES:
        return hash_text(text, start, stop, seed), NO_CATEGORY if tag > BYTES else FILLED if start < stop else BLANK
    word, is_negative = word_in(text, start, stop), tag == NEGATIVE
    if tag == TIME:
        return word, MOMENT
    if tag == FLOAT:
        value = _float_in(text, start, stop)
        if value != np.floor(value) or abs(value) >= 2.0**53:
            return word, FRACTION
        word, is_negative = np.uint64(np.int64(value)), value < 0
    rest, at = np.uint64(0) - word if is_negative else word, len(digits)
    while rest or at == len(digits):
        at -= 1
        digits[at], rest = np.uint64(_ZERO) + rest % np.uint64(10), rest // np.uint64(10)
    digits[at - 1] = _MINUS
    return hash_text(digits, at - is_negative, len(digits), seed), FILLED


@inlined
def marked_field(field: int, outcome: int) -> int:
    """A negative field tells Python that the id is still a fraction's or a time's bits."""
    return field if outcome <= FILLED else ~(2 * field + (outcome == MOMENT))


@inlined
def _scaled(weight: float, scale: float) -> float:
    return min(max(weight * scale, -_LARGEST_ITEM_WEIGHT), _LARGEST_ITEM_WEIGHT)


@borrowing
def _add_text_item(text: Bytes, start: int, stop: int, form: tuple[int, int, float], terms: Terms, count: int) -> int:
    (field, rule, scale), (ids, values, fields), weight = form, terms, 1.0
    colon = stop - 1 if scale else start
    while colon > start and text[colon] != _COLON:
        colon -= 1
    if colon > start:
        first, last = cells.unwrapped(text, colon + 1, stop)
        value, valid = any_number(text, int(np.int64(TEXT)), first, last)
        weight, stop = (value, colon) if valid else (weight, stop)
    ids[count], filled = cells.item(text, start, stop, np.uint64(field), rule)
    values[count], fields[count] = _scaled(weight, scale), field
    return count + (filled and not math.isnan(weight))


@borrowing
def add_text_items(
    text: Bytes, start: int, stop: int, mark: int, form: tuple[int, int, float], terms: Terms, count: int
) -> int:
    """`form` is the list's field, its rule, and its scale if its items have weights."""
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
            count = _add_text_item(text, start, end, form, terms, count)
            start = end + 1
    return count


@borrowing
def add_items(
    text: Bytes,
    cell: tuple[int, int, int],
    mark: int,
    form: tuple[int, int, float],
    terms: Terms,
    count: int,
    digits: Bytes,
) -> int:
    """Add a list's items, and return the new count of terms, or -1 if the cell is no such list.

    Items without weights share the weight of one category.
    """
    (tag, at, limit), (field, rule, scale), (ids, values, fields), first = cell, form, terms, count
    if is_text(tag):
        count, at = add_text_items(text, at, limit, mark, form, terms, count), limit
    elif tag == MAP and not scale:
        return -1
    while at < limit:
        own, start, at = cell_at(text, at, limit) if tag >= LIST else (tag, at, limit)
        if at > limit:
            return -1
        if scale and tag == LIST and is_text(own):
            count = _add_text_item(text, start, at, form, terms, count)
            continue
        ids[count], outcome = category(text, own, start, at, np.uint64(field), rule, digits)
        weight, valid = 1.0, outcome != NO_CATEGORY
        if tag == MAP and at < limit:
            own, start, at = cell_at(text, at, limit)
            weight, valid = any_number(text, own, start, at) if valid and at <= limit else (weight, False)
        if not valid:
            return -1
        values[count], fields[count] = _scaled(weight, scale), marked_field(field, outcome)
        count += outcome != BLANK and not math.isnan(weight)
    for term in range(first, first if scale else count):
        values[term] = 1 / (count - first)
    return count


@borrowing
def read_vector(text: Bytes, cell: tuple[int, int, int], numbers: Array, row: int, first: int, width: int) -> bool:
    """Fill so many of a row's numbers, and return whether the cell held just those, or was blank."""
    (tag, at, limit), count = cell, 0
    for column in range(first, first + width):
        numbers[row, column] = math.nan
    if tag != LIST and (not is_text(tag) or cells.is_blank(text, at, limit, int(np.int64(cells.USUAL)))):
        return is_text(tag)
    while at < limit:
        own, start = int(np.int64(TEXT)), at
        if tag == LIST:
            own, start, at = cell_at(text, at, limit)
        else:
            while at < limit and np.int64(text[at]) not in _BETWEEN_NUMBERS:
                at += 1
            if at == start:
                at += 1
                continue
        if at > limit or count == width:
            return False
        numbers[row, first + count], valid = any_number(text, own, start, at)
        count += 1
        if not valid:
            return False
    return count in (0, width)


@borrowing
def time(text: Bytes, cell: tuple[int, int, int], is_counted: bool) -> tuple[float, bool]:
    """Return a cell's seconds since 1970, NaN for a blank, and whether it was either."""
    tag, start, stop = cell
    if tag == TIME:
        return _float_in(text, start, stop), True
    count, valid = any_number(text, tag, start, stop)
    if valid or not is_text(tag):
        return from_count(count), valid and (is_counted or math.isnan(count))
    start, stop = cells.trimmed(text, start, stop)
    seconds = parse_time(text, start, stop)
    return seconds, not math.isnan(seconds)
