"""How a table's file is written, told from its first lines: separator, header, and the spelling of numbers."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from paceline.data.normalising import CELL_MARK, Normaliser
from paceline.data.number_format import find_spelling, is_blank, is_number
from paceline.data.options import ReadOptions
from paceline.errors import InputError

MAX_COLUMNS = 20_000
SEPARATORS = {CELL_MARK: "Parquet", "\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", "\x01": "Ctrl-A"}

LABEL_NAMES = ("label", "target", "click", "clicked", "is_click", "class", "y", "outcome", "converted")

Row = list[str]

_TITLE_LINES, _TYPICAL_ROWS = 50, 100


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: tuple[str, ...]  # Of every column, as written. Empty while a file without a header has been given none.
    header: bool
    skipped: int  # lines above the first row
    padded: bool = False  # Whether empty cells at the rows' ends were cut off.
    decimal_comma: bool = False
    respelled: tuple[int, ...] = ()
    unread: tuple[int, ...] = ()  # The columns that are left out of a file's copy.
    appended: tuple[str, ...] = ()  # A text file's values in its last columns, which its folders name.

    @property
    def needs_tidying(self) -> bool:
        return bool(self.padded or self.respelled or self.unread or self.appended or self.separator == " ")

    def tidying(self, drop_empty: bool) -> Normaliser:
        form = self.padded, drop_empty, self.decimal_comma, self.respelled, self.unread, self.appended
        return Normaliser(self.separator, len(self.names) - len(self.appended), *form)


@lru_cache(2 * MAX_COLUMNS)
def column_key(name: str) -> str:
    """Names match whatever their case, and whether spaces, hyphens or underscores part their words.

    numpy starts its header with a comment's mark, which is no part of the first name.
    """
    return re.sub(r"[\s_-]+", "_", name.strip().removeprefix("# ").casefold())


def matched(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the place of each wanted column among a file's, or -1. Names with one key must be spelled alike."""
    exact = {name: place for place, name in enumerate(names) if name}
    others, asked = exact.keys() - {*wanted}, {*wanted} - exact.keys()
    counts = Counter(map(column_key, others)), Counter(map(column_key, asked))
    loose = {key: exact[name] for name in others if counts[0][key := column_key(name)] == counts[1][key] == 1}
    return [exact.get(name, loose.get(column_key(name), -1)) if name else -1 for name in wanted]


def in_natural_order(names: Iterable[str]) -> list[str]:
    """C2 comes before C10."""
    return sorted(
        sorted(names), key=lambda name: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), column_key(name))
    )


def is_unnamed(name: str) -> bool:
    """pandas writes its row numbers under no name, and they are no feature."""
    return not name or bool(re.fullmatch(r"unnamed:?_?[\d.]+|_index_level_\d+_", column_key(name)))


def split_rows(lines: Sequence[bytes], separator: str, width: int = 0) -> list[Row]:
    """Return each line's cells. A row that spans lines is on the first, and leaves the others empty."""
    text = b"\n".join(lines)
    if separator == " " or (b'"' in text and separator != CELL_MARK):
        text, separator = Normaliser(separator, width).whole(text + b"\n")[:-1], CELL_MARK
    return [[*map(str.strip, line.split(separator))] for line in text.decode(errors="replace").split("\n")]


def find_dialect(
    name: str, head: Sequence[bytes], settings: ReadOptions, known: Collection[str] = ()
) -> tuple[Dialect, list[Row]]:
    """Return the dialect, and the rows of `head`. `known` are names that a header may be recognised by."""
    separator, lines = _separated(name, head, settings.separator, known)
    numbered = [(number, row) for number, row in enumerate(lines) if len(row) > 1 or row[0]]
    found = 0 if separator == CELL_MARK else _header([row for _, row in numbered], settings.header, known)
    if found is None:
        names, skipped, rows = [], 0, [row for _, row in numbered]  # Then a title cannot be told from a bad row.
    else:
        names, skipped, rows = numbered[found][1], numbered[found][0] + 1, [row for _, row in numbered[found + 1 :]]
        while skipped < len(head) and head[skipped].strip() and lines[skipped] == [""]:  # A name has a line break.
            skipped += 1
        names = names[1:] if separator == " " and names[0] == "#" else names
        names = ["", *names] if skipped < len(head) and _has_row_names(head[skipped], names, rows) else names
        check_names(name, names)
    rows = [row for row in rows if any(row)]
    width = len(names) or max(map(len, rows), default=0)
    # Only where the whole head is like that: one short row among full ones has lost something.
    short = sum(len(row) < width for row in rows)
    padded = short >= max(2, len(rows) / 100) and all(row[-1] for row in rows)
    lists, cells = set(map(column_key, settings.lists)), "".join(map("".join, rows))
    comma, respelled = False, tuple[int, ...]()
    if separator != CELL_MARK and (settings.decimal == "comma" or any(mark in cells for mark in ",. '")):
        columns = dict(enumerate(_columns_of(rows, width)))
        singles = {place: each for place, each in columns.items() if not names or column_key(names[place]) not in lists}
        comma, respelled = find_spelling(name, singles, separator, settings.decimal)
    return Dialect(separator, tuple(names), bool(names), skipped, padded, comma, respelled), rows


def _has_row_names(first: bytes, names: Row, rows: list[Row]) -> bool:
    """R writes each row's name in quotes, or its number, and no heading above those."""
    if not rows or any(len(row) != len(names) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    own = [row[0] for row in rows]
    return own == [str(number + 1) for number in range(len(own))] or (first[:1] == b'"' and len({*own}) == len(own))


def _has_spaces_between(sample: Sequence[bytes], known: Collection[str]) -> bool:
    """As numpy and R write by default. All rows must have one width and some numbers, since prose has spaces too."""
    lines = [line for line in sample if line.strip()]
    if column_key(lines[0].decode(errors="replace").strip('" ')) in map(column_key, known):
        return False
    rows = split_rows(lines[len(lines) > 1 :], " ")
    widths = {*map(len, rows)}
    return len(widths) == 1 and min(widths) > 1 and any(map(_mostly_numbers, _columns_of(rows, min(widths))))


def _separated(
    name: str, head: Sequence[bytes], preferred: str | None, known: Collection[str]
) -> tuple[str, list[Row]]:
    sample = head[: _TITLE_LINES + _TYPICAL_ROWS]
    text = b"\n".join(sample)
    present = [each for each in (preferred, *SEPARATORS) if each and each.encode() in text]
    if len(present) > 1 and present[0] not in (preferred, CELL_MARK):
        widths = {each: Counter(len(row) for row in split_rows(sample, each) if len(row) > 1) for each in present}
        most = max(each.total() for each in widths.values())

        def regularity(separator: str) -> tuple[int, float]:
            ((width, rows),) = widths[separator].most_common(1) or [(0, 0)]
            return rows, width - 1.5 * (separator == ",")  # Decimal commas can be as regular as the separators.

        present = [max((each for each in present if widths[each].total() >= 0.9 * most), key=regularity)]
    separator = present[0] if present else ","
    bare = [re.sub(rb'"[^"]*"', b"", line) for line in sample[1:] or sample]
    is_in_use = bool(present) and (separator == preferred or any(separator.encode() in line for line in bare))
    if not is_in_use and b" " in text and separator != CELL_MARK and _has_spaces_between(sample, known):
        return " ", split_rows(head, " ")
    width = Counter(line.count(separator.encode()) + 1 for line in sample if line).most_common(1)[0][0]
    if width > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns, and the most is {MAX_COLUMNS:,}. Write such rows as libsvm.")
    return separator, split_rows(head, separator, width)


def _header(rows: list[Row], asked: bool | None, known: Collection[str]) -> int | None:
    """Return which row names the columns. Titles may stand above it."""
    keys, top = set(map(column_key, known)), rows[:_TITLE_LINES]
    matches = [len(keys.intersection(map(column_key, row))) * (len(row) > 1 or len(rows[-1]) == 1) for row in top]
    if keys and 2 * max(matches) >= len(keys):
        return matches.index(max(matches))
    if matches[0] == len(top[0]) == len(rows[-1]):  # Few of the columns, as a retrieval model's queries have.
        return 0
    typical = rows[-min(_TYPICAL_ROWS, max(1, len(rows) // 2)) :]
    width = sorted(len(row) - _trailing_blanks(row) for row in typical)[len(typical) // 2]
    numeric = [place for place, cells in enumerate(_columns_of(typical, width)) if _mostly_numbers(cells)]
    candidates = []
    for place, row in enumerate(top):
        if 2 * sum(map(bool, row)) <= max(width, 2) and not any(map(is_number, row[:1])):
            continue  # A title.
        if asked is False or not (asked or _names_columns(row, rows[place + 1 :], numeric)):
            break
        candidates.append(place)
        if asked or not numeric:
            break
    # A row of groups above the names, or of units below them, repeats itself.
    return max(candidates, key=lambda place: len({*top[place]} - {""}), default=None)


def _names_columns(row: Row, below: list[Row], numeric: list[int]) -> bool:
    if len(row) > 2 and row == [*map(str, range(len(row)))]:  # As pandas numbers them.
        return True
    seen = {cell for each in below[:_TYPICAL_ROWS] if each != row for cell in each}
    has_values = any(is_number(cell) or is_blank(cell) for cell in row)
    if numeric and has_values and 4 * sum(cell in seen for cell in row if cell) > max(4, len(row)):
        return False  # It is a row that has shifted.
    if numeric:
        words = [cell for place in numeric if place < len(row) and not is_blank(cell := row[place])]
        return bool(words) and 2 * sum(not is_number(cell) for cell in words) > len(words) - (len(words) > 2)
    recurring = {cell for each in below for cell, other in zip(row, each, strict=False) if cell and cell == other}
    names_label = any(column_key(cell) in LABEL_NAMES and len(cell) > 1 and cell not in recurring for cell in row)
    return (names_label or not recurring) and not any(map(is_number, row))


def _columns_of(rows: Sequence[Row], width: int) -> list[list[str]]:
    return [[row[place] if place < len(row) else "" for row in rows] for place in range(width)]


def _trailing_blanks(row: Row) -> int:
    return next((count for count, cell in enumerate(reversed(row)) if cell), len(row))


def _mostly_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if not is_blank(cell)]
    return bool(filled) and sum(map(is_number, filled)) >= 0.9 * len(filled)


def check_names(name: str, names: Sequence[str], by_key: bool = False) -> None:
    """With `by_key`, also refuse names that differ only in what `column_key` leaves out."""
    seen: dict[str, str] = {}
    for each in (each for each in names if not is_unnamed(each)):
        if (key := column_key(each) if by_key else each) in seen and seen[key] == each:
            raise InputError(f"{name} has two columns named {each!r:.80}. Rename or remove one.")
        if seen.setdefault(key, each) != each:
            raise InputError(
                f"{name} has the columns {seen[key]!r:.80} and {each!r:.80}, whose names differ only in case, hyphens "
                "or spaces, and so count as one here. Rename or remove one."
            )
