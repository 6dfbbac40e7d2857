"""Telling a column's kind. A declared type is believed. Text is told by its values first, and by its name last."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from paceline.arrays import Array
from paceline.data.dialect import column_key
from paceline.data.headers import is_rounded_id
from paceline.data.normalising import ITEM_MARK
from paceline.data.number_format import INFINITY, NUMBER, is_blank
from paceline.data.samples import Declared, SampleColumn
from paceline.data.times import ISO_DATE, ISO_TIME

Warn = Callable[[str], None]

LIST_MARKS = "|;^, "

_GLANCE_CELLS, _GLANCE_LISTS, _MANY_VALUES = 2000, 200, 200
_LEAST_TREND = 0.25
_MOMENT = re.compile(r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}[ T][0-9]{1,2}:[0-9]{2}")
_ID_NAME = re.compile(r"(^|[\W_])((u|uu|user|item|ad|movie)?ids?|key|(zip|post)?code|zip|hash|sku|ip)($|[\W_\d])")
_MEASURE_NAME = re.compile(
    r"^(n|num)_(?!id$)|(^|_)(counts?|cnt|freq|frequency|len|length|size|total|sum|age|distance|score|rate|per)(_(?!id$)|$)"
)
_TIME_NAME = re.compile(r"time|date|epoch|(^|_)(ts|at|ms|ns)$")
_ROW_NUMBER_NAMES = ("id", "row", "row_id", "index", "impression_id", "request_id")
_DIGITS = re.compile(r"-?[0-9][0-9.,]*")
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?[0-9.,]+|-?[0-9.,]+ ?[^\W\d_]{0,4}[$€£¥%]?")
_WHOLE = re.compile(r"[-+]?[0-9]+(\.0*)?")
_VECTOR_ITEM = re.compile(rf"[^][()|;, \t{ITEM_MARK}]+")
_WEIGHTED_ITEM = re.compile(rf".+: ?({NUMBER.pattern})}}?")
_OF_DECLARED = {Declared.TIME: "times", Declared.LIST: "lists", Declared.VECTOR: "vectors", Declared.MAP: "weighted"}


def kind_of_column(name: str, column: SampleColumn, clicks: Array | None, warn: Warn) -> str:
    """Return the kind by the name of the option that would choose it, or "vectors"."""
    cells, declared = column.cells, column.declared
    if column_key(name) in _ROW_NUMBER_NAMES and len(set(cells)) == len(cells) >= _MANY_VALUES:
        return "ignore"
    if declared in _OF_DECLARED or declared is Declared.BYTES:
        return _OF_DECLARED.get(declared, "categories")
    for looked_at in (cells[:: 1 + len(cells) // _GLANCE_CELLS], cells):  # A few cells are enough to show text.
        counts = Counter({cell: count for cell, count in Counter(looked_at).items() if not is_blank(cell)})
        words = [cell for cell in counts if not (NUMBER.fullmatch(cell) or INFINITY.fullmatch(cell))]
        strays = sum(counts[word] for word in words)
        if strays > _GLANCE_CELLS / 4 or declared is Declared.STRING:
            break
    if kind := strays and _kind_of_words(name, counts, words, declared, warn):
        return kind
    if declared is Declared.STRING:
        if (
            not words
            and len(counts) > _MANY_VALUES / 2
            and 2 * len(counts) > counts.total()
            and not is_id(name, counts)
        ):
            warn(f"{name} holds strings, and so is read as categories. They look like numbers: if so, add --numbers.")
        return "categories"
    are_whole = all(map(_WHOLE.fullmatch, counts.keys() - words))
    # pandas turns a column of whole numbers into floats if one is missing, so those declare nothing.
    if declared is Declared.FLOAT and (words or not are_whole or "" not in cells):
        if are_whole and is_id(name, counts):
            warn(f"{name} holds floats, and so is read as numbers. If they are ids, add --categories.")
        return "numbers"
    if not counts or _has_id_digits(name, counts):
        return "categories"
    if strays > max(counts.total() / 50, counts.total() > 8) or len(words) > len(counts) / 2:
        with_units = len(words) > 20 and len({_DIGITS.sub("#", word) for word in words}) < 3
        with_units = with_units and all(_WITH_UNIT.fullmatch(word) for word in words)
        if with_units or (2 * strays < counts.total() and 2 * len(words) < len(counts) - 10):
            warn(
                f"{name} looks like numbers, but holds {words[0]!r:.40}, and so is read as categories. To have "
                + (
                    "numbers, remove the unit from its cells."
                    if with_units
                    else "numbers, name such cells with --missing."
                )
            )
        return "categories"
    if are_whole and clicks is not None and _neighbours_differ(as_numbers(cells), clicks):
        return "categories"
    if not is_id(name, counts):
        return "numbers"
    if clicks is None or not _has_trend(as_numbers(cells), clicks):
        return "categories"
    warn(
        f"{name} is named like an id, but the label follows its size, so it is read as numbers. "
        "If it is an id, add --categories."
    )
    return "numbers"


def _kind_of_words(name: str, counts: Counter[str], words: Sequence[str], declared: Declared, warn: Warn) -> str | None:
    """Return the kind of a column whose text has a structure: times, vectors or lists."""
    if ISO_TIME.fullmatch(max(words, key=counts.__getitem__)) and _mostly(ISO_TIME, counts.elements()):
        return None if declared is Declared.STRING and all(map(ISO_DATE.fullmatch, counts)) else "times"
    if len(words) > _MANY_VALUES and all(map(_MOMENT.match, words)):
        warn(
            f"{name} holds moments whose day and month cannot be told apart, and is ignored. "
            "Write them as 2024-01-31 13:45."
        )
        return "ignore"
    some = [*counts][:_GLANCE_LISTS]
    if holds_vectors(counts):
        return "vectors"
    if not (mark := list_mark(counts)) and ":" not in some[0]:
        return None
    items = [item for cell in some for item in cell.split(list_mark(counts, sure=True) or "|") if item != "{}"]
    weights = [found[1] for item in items if (found := _WEIGHTED_ITEM.fullmatch(item.strip("[]' ")))]
    if len(weights) >= 0.9 * len(items) > 0 and (some[0][0] == "{" or not all(map(_WHOLE.fullmatch, weights))):
        return "weighted"
    if mark and len(items) >= _MANY_VALUES and len(set(items)) > 0.8 * len(items) and ":" in items[0]:
        warn(f"The items of {name} hardly recur. If they are written name:weight, add --weighted.")
    elif (
        mark
        and len(set(items)) > _MANY_VALUES
        and any("." in item for item in items)
        and _mostly(NUMBER, (each.strip("[] ") for each in items))
    ):
        warn(f"The items of {name} hardly recur. To be a vector, its lists of numbers must all have one length.")
    return mark and "lists"


def _mostly(pattern: re.Pattern[str], cells: Iterable[str]) -> bool:
    fits = [pattern.fullmatch(cell) is not None for cell in cells]
    return sum(fits) >= 0.98 * len(fits)


def holds_vectors(counts: Counter[str]) -> bool:
    """Whether cells are lists of fractions, of one length. A few that recur, as the bands (0, 0.5] do, are names."""
    some = [*counts][:_GLANCE_LISTS]
    varies = len(counts) > min(_MANY_VALUES / 4, counts.total() / 2)
    return varies and vector_width(some) > 1 and any("." in cell or "e-" in cell for cell in some)


def vector_width(cells: Iterable[str]) -> int:
    """Return how many numbers each filled cell holds, or 0 if the cells are not all such lists of one length."""
    widths: set[int] = set()
    for cell in cells:
        items = cell.split(ITEM_MARK) if ITEM_MARK in cell else _VECTOR_ITEM.findall(cell)
        if not all(NUMBER.fullmatch(item) or INFINITY.fullmatch(item) or is_blank(item) for item in items):
            return 0
        widths |= {len(items)} if items and not is_blank(cell) else set()
    return widths.pop() if len(widths) == 1 else 0


def is_id(name: str, cells: Collection[str]) -> bool:
    """Whether whole numbers stand for things, as far as their digits and the column's name tell."""
    words = _words_of(name)
    is_named = bool(_ID_NAME.search(words)) and not _MEASURE_NAME.search(words)
    return _has_id_digits(name, cells) or (is_named and bool(_whole_parts(cells)))


def _has_id_digits(name: str, cells: Collection[str]) -> bool:
    """Whether whole numbers have leading zeros, or more digits than a quantity has."""
    wholes = _whole_parts(cells)
    long = sum(len(whole) > 11 for whole in wholes) > len(cells) / 2 and not _TIME_NAME.search(_words_of(name))
    return long or any(len(whole) > 2 and whole[0] == "0" for whole in wholes)


def _whole_parts(cells: Collection[str]) -> list[str]:
    """Return the digits of the whole numbers, if nearly all cells are such. A rounded id counts as a long one."""
    wholes = [cell.partition(".")[0] for cell in cells if cell.isdecimal() or _WHOLE.fullmatch(cell)]
    wholes += ["9" * 12 for cell in cells if "+" in cell and is_rounded_id(cell)]
    return wholes if len(wholes) >= 0.9 * len(cells) else []


def _words_of(name: str) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def _has_trend(values: Array, clicks: Array) -> bool:
    """Whether the label rises or falls with the values, far more than chance or the age of ids would explain."""
    known = ~np.isnan(values)
    distinct, places = np.unique(values[known], return_inverse=True)
    if len(distinct) < 20 or clicks[known].var() == 0:
        return False
    return bool(abs(np.corrcoef(places, clicks[known])[0, 1]) > max(_LEAST_TREND, 5 / len(distinct) ** 0.5))


def _neighbours_differ(values: Array, clicks: Array) -> bool:
    """Whether rows of one value share a click rate that the next value's rows do not: a quantity's would."""
    known = ~np.isnan(values)
    _, places, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    if len(counts) < 20 or 4 * counts[counts >= 5].sum() < counts.sum() or (variance := clicks[known].var()) == 0:
        return False
    errors = clicks[known] - clicks[known].mean()
    sums, squares = np.bincount(places, errors), np.bincount(places, errors**2)
    # Covariances of pairs of rows, weighted so that no common value outvotes the rest.
    weights = 1 / np.maximum(counts, 8) ** 1.5
    pairs, between = counts * (counts - 1), np.sqrt(weights[1:] * weights[:-1])
    same = weights @ (sums**2 - squares)
    next_to = between @ (sums[1:] * sums[:-1]) / (between @ (counts[1:] * counts[:-1]))
    # Where clicks are rare, a few coincidences give a large sum, which the second term allows for.
    deviation = max(variance * np.sqrt(2 * weights**2 @ pairs), np.sqrt(np.mean(errors**4) * weights.max() ** 2))
    return bool(same > 5 * deviation and next_to < same / (weights @ pairs) / 3)


def list_mark(counts: Counter[str], sure: bool = False) -> str | None:
    """Unless it is `sure`, items must recur in other company, which words of names and addresses hardly do."""
    if any(ITEM_MARK in cell for cell in counts) or (counts and all(cell[:1] + cell[-1:] == "[]" for cell in counts)):
        return "|"
    if sure and counts and all(cell[:1] + cell[-1:] == "{}" for cell in counts):  # A printed dict.
        return ","
    for mark in LIST_MARKS:
        parted = [cell.strip("[]{}").split(mark) for cell in counts if mark in cell]
        items = {item.strip(" '\"") for cell in parted for item in cell}
        sizes = {len(cell) for cell in parted} | ({1} if len(parted) < len(counts) else set())
        recur = 2 * len(items) < len(parted) or all(map(str.isdigit, items)) or mark in "|^"
        if parted and (sure or (20 * len(parted) >= len(counts) and recur and len(sizes) > 1 + (mark in ", "))):
            return mark
    return None


def as_numbers(cells: Sequence[str]) -> Array:
    """Return NaN for a cell that is no finite number."""
    numbers = {cell: float(cell) if NUMBER.fullmatch(cell) else np.nan for cell in set(cells)}
    return np.fromiter(map(numbers.__getitem__, cells), float, len(cells)).clip(-1e300, 1e300)
