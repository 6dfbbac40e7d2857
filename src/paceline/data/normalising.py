"""Rewriting a table's text in the one plain form that the parsers read.

That form has no quotes, one row a line, and numbers without grouping marks. Its separator is a byte that text does
not hold. A row stays on the line where it began, so that messages can name it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Array, Bytes
from paceline.data.lines import MAX_LINE_BYTES, NEWLINE, RETURN, SPACE
from paceline.kernels.jit import compiled

CELL_MARK, ITEM_MARK = "\x1f", "\x1e"  # ASCII's own separators: here of cells, and of a list's items

_CELL_MARK, _QUOTE, _BACKSLASH, _POINT, _COMMA, _APOSTROPHE, _ZERO, _MINUS, _PLUS = b"\x1f\"\\.,'0-+"
_LOWER_E, _UPPER_E = b"eE"
_RESPELL, _EMPTY = 1, 2


@dataclass(frozen=True)
class Normaliser:
    separator: str
    width: int = 0
    pad: bool = False  # Whether short rows are filled up to the width.
    drop_empty: bool = False  # Whether a line of bare separators is no row.
    decimal_comma: bool = False
    respelled: tuple[int, ...] = ()  # The columns whose numbers may have grouping marks or a decimal comma.
    emptied: tuple[int, ...] = ()  # The columns that nothing reads.
    appended: tuple[str, ...] = ()  # Cells that each row gets at its end.

    def apply(self, read: Callable[[int, int], Bytes]) -> Iterator[Bytes]:
        """`read` returns up to so many bytes from a position."""
        treatments = np.zeros(self.width, np.uint8)
        treatments[list(self.respelled)], treatments[list(self.emptied)] = _RESPELL, _EMPTY
        ending = np.frombuffer(bytearray("".join(CELL_MARK + each for each in self.appended).encode()), np.uint8)
        form = ord(self.separator), _COMMA if self.decimal_comma else _POINT, self.pad, self.drop_empty
        at = 0
        # A row that starts in the window's first half ends within it, or is too long to be read anyway.
        while len(window := read(at, 3 * MAX_LINE_BYTES)):
            out = np.empty(2 * len(window) + self.width + len(ending) + 2, np.uint8)
            used, written = _tidy(window, MAX_LINE_BYTES, form, treatments, ending, out)
            yield out[:written]
            at += used

    def whole(self, text: bytes) -> bytes:
        content = np.frombuffer(text, np.uint8)
        return b"".join(piece.tobytes() for piece in self.apply(lambda at, size: content[at : at + size]))


@compiled
def _past_spaces(text: Bytes, at: int, separator: int) -> int:
    while at < len(text) and text[at] != separator and (text[at] == SPACE or text[at] == RETURN):
        at += 1
    return at


@compiled
def _closing_quote(text: Bytes, opening: int, separator: int, width: int) -> int:
    """Return where the quoted cell ends, or -1 if the quote is only a character that some text starts with."""
    at, separators, spans_lines = opening + 1, 0, False
    while at < len(text):
        if text[at] == _QUOTE:
            after = _past_spaces(text, at + 1, separator)
            if after == len(text) or text[after] == separator or text[after] == NEWLINE:
                return at
            if text[at + 1] == _QUOTE:
                at += 1
            elif text[at - 1] != _BACKSLASH:
                return -1
        separators += text[at] == separator
        spans_lines |= text[at] == NEWLINE
        if spans_lines and 2 < width <= separators + 1:  # It would swallow whole rows.
            return -1
        at += 1
    return -1


@compiled
def _digits(text: Bytes, at: int, stop: int) -> int:
    while at < stop and _ZERO <= text[at] <= _ZERO + 9:
        at += 1
    return at


@compiled
def _respell(text: Bytes, start: int, stop: int, point: int) -> int:
    """Turn a cell such as 1.234,5 into 1234.5 where it lies, and return its new end. Others stay as they are."""
    while start < stop and (text[start] == SPACE or text[start] == _MINUS or text[start] == _PLUS):
        start += 1
    whole, group = _digits(text, start, stop), _POINT + _COMMA - point
    if 0 < whole - start <= 3 and text[start] != _ZERO:
        while _digits(text, whole + 1, stop) == whole + 4 and text[whole] in (group, SPACE, _APOSTROPHE):
            whole += 4
    end = _digits(text, whole + 1, stop) if whole < stop and text[whole] == point else whole
    if end < stop and text[end] != SPACE and text[end] != _LOWER_E and text[end] != _UPPER_E:
        return stop
    written = start
    for at in range(start, stop):
        if at >= whole or _ZERO <= text[at] <= _ZERO + 9:
            text[written] = _POINT if at == whole < end else text[at]
            written += 1
    return written


@compiled
def _copy_quoted(text: Bytes, at: int, stop: int, out: Bytes, written: int) -> tuple[int, int]:
    """Return the new end of `out`, and how many line ends became spaces."""
    newlines = 0
    while at < stop:
        at += at + 1 < stop and text[at + 1] == _QUOTE and (text[at] == _QUOTE or text[at] == _BACKSLASH)
        newlines += text[at] == NEWLINE
        out[written] = SPACE if text[at] == NEWLINE or text[at] == _CELL_MARK else text[at]
        written += text[at] != RETURN
        at += 1
    return written, newlines


@compiled
def _tidy(
    text: Bytes, limit: int, form: tuple[int, int, bool, bool], treatments: Array, ending: Bytes, out: Bytes
) -> tuple[int, int]:
    """Rewrite the rows that start before `limit`, and return how much was read and how much written."""
    (separator, point, pad, drop_empty), width = form, len(treatments)
    at = written = 0
    while at < min(limit, len(text)) and written < len(text):
        row, column, newlines, filled = written, 0, 1, False
        while True:
            cell, at = written, _past_spaces(text, at, -1 if separator == SPACE else separator)
            if separator == SPACE and column and (at == len(text) or text[at] == NEWLINE):  # Spaces end the line.
                at, written = at + 1, written - 1
                break
            closing = _closing_quote(text, at, separator, width) if at < len(text) and text[at] == _QUOTE else -1
            if closing >= 0:
                written, more = _copy_quoted(text, at + 1, closing, out, written)
                at, newlines = _past_spaces(text, closing + 1, separator), newlines + more
            while at < len(text) and text[at] != separator and text[at] != NEWLINE:
                out[written] = text[at]
                written += text[at] != RETURN
                at += 1
            for place in range(cell, cell if filled else written):
                filled |= out[place] > SPACE
            if column < width and treatments[column]:
                written = _respell(out, cell, written, point) if treatments[column] == _RESPELL else cell
            column, at = column + 1, at + 1
            if at > len(text) or text[at - 1] == NEWLINE:
                break
            out[written] = _CELL_MARK
            written += 1
        while column > width > 0 and out[written - 1] == _CELL_MARK:  # Further cells that are empty.
            column, written = column - 1, written - 1
        if not filled and (drop_empty or column == 1):
            written = row
        else:
            for _ in range(width - column if pad else 0):
                out[written], written = _CELL_MARK, written + 1
            for byte in ending:
                out[written], written = byte, written + 1
        out[written : written + newlines] = NEWLINE
        written += newlines
    return at, written
