"""Reading delimited text files into columns."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from paceline.arrays import Array, Floats, Indices
from paceline.data.files import plain_text
from paceline.errors import InputError

_SEPARATORS = ",\t;|"
_HEAD_LINES = 20
_BLANKS = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "?", "#N/A"]
_NUMBER = r"^\s*([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|" + "|".join(_BLANKS).replace("?", r"\?") + r")\s*$"


@dataclass(frozen=True)
class Columns:
    path: Path
    text: dict[str, Any]  # Arrow strings, without spaces around them
    numbers: dict[str, Any]  # Arrow floats, with nulls for blanks
    first_line: int
    kept: Indices | None = None  # The rows that are not empty, if any is.

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.first_line + (row if self.kept is None else int(self.kept[row]))}"

    def matrix(self) -> Floats:
        """Return the numbers, with NaN for blanks."""
        rows = np.empty((len(next(iter(self.numbers.values()))), len(self.numbers)), np.float32)
        for number, column in enumerate(self.numbers.values()):
            rows[:, number] = column.to_numpy()
        return rows


def read_table(
    path: Path, spool: Path, needed: Sequence[str], optional: Sequence[str] = (), numbers: bool = False
) -> Columns:
    """Read the named columns as text and, with `numbers`, all others that have a name as floats."""
    source = plain_text(str(path), spool)
    skipped, separator, header = _find_header(path, source, needed)
    names = [name.lower() if name.lower() in (*needed, *optional) else name for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Rename or remove one.")
    text = [name for name in names if name in (*needed, *optional)]
    # pandas writes its row numbers under no name, and they are no feature.
    floats = [name for name in names if numbers and name and name not in text and not name.startswith("Unnamed: ")]
    unique = [name or f"\0{number}" for number, name in enumerate(names)]
    return _read(path, source, (skipped + 1, separator), unique, text, floats)


def read_text(path: Path, spool: Path) -> Columns:
    """Read every column that has a name as text. The header is the first line that is not empty."""
    source = plain_text(str(path), spool)
    with open(source, encoding="utf-8-sig", errors="replace", newline="") as file:
        head = list(islice(file, _HEAD_LINES))
    widest = max(_SEPARATORS, key=lambda separator: sum(line.count(separator) for line in head))
    rows = [next(csv.reader([line[:100_000]], delimiter=widest, skipinitialspace=True), []) for line in head]
    skipped = next((number for number, row in enumerate(rows) if sum(bool(each.strip()) for each in row) > 1), None)
    if skipped is None:
        raise InputError(
            f"{path} has no header with two columns or more. Name the label and the features on a first line."
        )
    names = [name.strip() for name in rows[skipped]]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r}. Rename or remove one.")
    text = [name for name in names if name and not name.startswith("Unnamed: ")]
    return _read(path, source, (skipped + 1, widest), [name or f"\0{n}" for n, name in enumerate(names)], text, [])


def as_numbers(column: Any) -> tuple[Array, int | None]:
    """Return text as numbers, with NaN for blanks and for what is no number; and the first row of that kind."""
    column = pc.replace_substring_regex(column, r"^([-+]?\d+),(\d{1,2}|\d{4,})$", r"\1.\2")  # a decimal comma
    wrong = pc.invert(pc.match_substring_regex(column, _NUMBER))
    numbers = pc.cast(pc.if_else(pc.or_(wrong, is_blank(column)), None, column), pa.float64())
    return np.asarray(numbers.to_numpy()), first(wrong)


def read_numbers(path: Path, spool: Path, whole: bool = False) -> Columns:
    """Read a file of numbers with commas between and no header. With `whole`, as text for `indices`."""
    source = plain_text(str(path), spool)
    with open(source, encoding="utf-8-sig", errors="replace") as file:
        names = [str(number + 1) for number in range(file.readline().count(",") + 1)]
    return _read(path, source, (0, ","), names, *((names, []) if whole else ([], names)))


def indices(columns: Columns, name: str) -> Indices:
    column = columns.text[name]
    if (row := first(pc.invert(pc.match_substring_regex(column, r"^\d{1,18}$")))) is not None:
        raise InputError(f"{columns.place(row)}: {column[row].as_py()!r:.60} is not a node's number. Mend it.")
    return np.asarray(pc.cast(column, pa.int64()).to_numpy(), np.int64)


def first(mask: Any) -> int | None:
    row = pc.index(mask, True).as_py()
    return None if row < 0 else int(row)


def is_blank(column: Any) -> Any:
    return pc.is_in(column, pa.array(_BLANKS, column.type))


def _find_header(path: Path, source: str, needed: Sequence[str]) -> tuple[int, str, list[str]]:
    with open(source, encoding="utf-8-sig", errors="replace", newline="") as file:
        head = list(islice(file, _HEAD_LINES))
    for number, line in enumerate(head):
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                names = [
                    name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                ]
                if set(needed) <= {name.lower() for name in names}:
                    return number, separator, names
    found = f"starts with {head[0].strip()!r:.100}" if head else "is empty"
    raise InputError(f"{path} needs a header that names {' and '.join(needed)}, but {found}. Add or rename the header.")


def _read(
    path: Path, source: str, form: tuple[int, str], names: list[str], text: list[str], floats: list[str]
) -> Columns:
    skipped, separator = form

    def attempt(kind: Any, point: str = ".", threads: bool = True) -> Any:
        types = dict.fromkeys(text, pa.large_string()) | dict.fromkeys(floats, kind)
        with open(source, "rb") as file:  # Given a name, Arrow would unpack it again by its ending.
            for _ in range(skipped):
                file.readline()
            if not file.peek(1):
                return pa.schema(types).empty_table()
            return arrow_csv.read_csv(
                pa.memory_map(source),
                arrow_csv.ReadOptions(column_names=names, skip_rows=skipped, block_size=8 << 20, use_threads=threads),
                arrow_csv.ParseOptions(
                    delimiter=separator,
                    ignore_empty_lines=False,
                    newlines_in_values=True,
                    invalid_row_handler=None if threads else _skip_spaces,
                ),
                arrow_csv.ConvertOptions(
                    column_types=types, include_columns=list(types), null_values=_BLANKS, decimal_point=point
                ),
            )

    for point in ".," if floats and separator != "," else ".":
        with suppress(pa.ArrowInvalid):
            return _without_empty_rows(path, attempt(pa.float32(), point), text, floats, skipped + 1)
    try:
        table = attempt(pa.large_string(), threads=False)  # On one thread, Arrow knows the row of a fault.
    except pa.ArrowInvalid as error:
        remedy = "Save it as UTF-8" if "UTF8" in str(error) else "Mend that row"
        raise InputError(f"{path} cannot be read. {error!s:.300}. {remedy}.") from None
    for name in floats:
        if (row := first(pc.invert(pc.match_substring_regex(table[name], _NUMBER)))) is not None:
            raise InputError(
                f"{path}, line {skipped + 1 + row}: column {name} is {table[name][row].as_py()!r:.60}, but a feature "
                "must be a number. Mend it, or turn the column into numbers, or remove it."
            )
        trimmed = pc.utf8_trim_whitespace(table[name])
        numbers = pc.cast(pc.if_else(is_blank(trimmed), None, trimmed), pa.float32())
        table = table.set_column(table.column_names.index(name), name, numbers)
    return _without_empty_rows(path, table, text, floats, skipped + 1)


def _skip_spaces(row: Any) -> str:
    return "error" if row.text.strip(f" \x1a{_SEPARATORS}") else "skip"


def _without_empty_rows(path: Path, table: Any, text: list[str], floats: list[str], first_line: int) -> Columns:
    words = {name: pc.utf8_trim_whitespace(table[name]) for name in text}
    numbers = {name: table[name] for name in floats}
    filled = reduce(pc.or_, [*(pc.not_equal(each, "") for each in words.values()), *map(pc.is_valid, numbers.values())])
    if pc.all(filled).as_py() is not False:
        return Columns(path, words, numbers, first_line)
    words, numbers = ({name: each.filter(filled) for name, each in group.items()} for group in (words, numbers))
    return Columns(path, words, numbers, first_line, np.flatnonzero(filled.to_numpy()))
