"""How a table spells its numbers: with a decimal point or a comma, and with or without marks between thousands."""

import re
from collections.abc import Mapping
from itertools import filterfalse, islice

from paceline.data.numbers import BLANKS
from paceline.errors import InputError

NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)

_GROUPED = r"[-+]?([1-9][0-9]{0,2}([G '][0-9]{3})+|[0-9]+|(?=[P][0-9]))([P][0-9]+)?([eE][-+]?[0-9]+)?"
_WITH_POINT, _WITH_COMMA = (re.compile(_GROUPED.replace("P", mark).replace("G", group)) for mark, group in (".,", ",."))


def is_blank(cell: str) -> bool:
    return cell.lower() in BLANKS


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in (NUMBER, _WITH_POINT, _WITH_COMMA))


def find_spelling(
    name: str, columns: Mapping[int, list[str]], separator: str, decimal: str
) -> tuple[bool, tuple[int, ...]]:
    """Return whether numbers have a decimal comma, and the columns whose numbers need respelling."""
    numeric = {place: marked for place, cells in columns.items() if (marked := _marked_numbers(cells)) is not None}
    pointed = {place for place, marked in numeric.items() if not all(map(_WITH_COMMA.fullmatch, marked))}
    with_commas = {place for place, marked in numeric.items() if not all(map(_fits_a_point, marked))} - pointed
    if with_commas and decimal != "point" and (not pointed or separator != "," or decimal == "comma"):
        return True, tuple(sorted(with_commas) if pointed else numeric)
    if decimal == "comma" and not pointed:
        return True, tuple(numeric)
    for place, marked in numeric.items() if decimal == "auto" and not pointed and separator not in ", " else ():
        # Between tabs, 1.234 is taken for a decimal, unless whole numbers beside it suggest thousands.
        doubtful = separator == ";" or any(cell.isdigit() and cell != "0" for cell in columns[place])
        for cell in (cell for cell in sorted(marked) if "," in cell or (doubtful and "." in cell)):
            raise InputError(
                f"{name} has numbers such as {cell}, and nothing shows whether that mark parts thousands or "
                "decimals. Say which mark the decimals follow: --decimal point, or --decimal comma."
            )
    cells = (cell for marked in numeric.values() for cell in marked)
    return False, tuple(numeric) if any(
        _WITH_POINT.fullmatch(each) and not NUMBER.fullmatch(each) for each in cells
    ) else ()


def _fits_a_point(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or _WITH_POINT.fullmatch(cell))


def _marked_numbers(cells: list[str]) -> list[str] | None:
    """Return a column's numbers that are more than digits, or None if it is text. One slip is its own row's fault."""
    marked = [cell for cell in set(cells) if not (cell.isdigit() or is_blank(cell) or INFINITY.fullmatch(cell))]
    slips = len([*islice(filterfalse(is_number, marked), 2)])
    return [*filter(is_number, marked)] if slips <= (len(marked) > 9) else None
