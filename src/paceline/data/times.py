"""Dates and times as features. Each gives its period, and perhaps its hour, weekday and month."""

import math
import re
from typing import Any

import numpy as np

from paceline.arrays import Array, Bytes
from paceline.data.buckets import fit_edges
from paceline.data.lines import SPACE
from paceline.kernels.jit import borrowing, inlined

PERIOD, HOUR, WEEKDAY, MONTH = range(4)
PARTS = ("period", "hour", "weekday", "month")

_CLOCK = r"[0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)? ?(Z|UTC|[-+][0-9]{2}(:?[0-9]{2})?)?"
ISO_DATE = re.compile(r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])")
ISO_TIME = re.compile(rf"{ISO_DATE.pattern}([ T]{_CLOCK})?|(?=..:..:){_CLOCK}")

_DAY = 86_400
_ZERO, _MINUS, _PLUS, _COLON, _POINT, _T, _Z, _U, _C = b"0-+:.TZUC"


def fit_time(seconds: Array, rows: int) -> dict[str, Any]:
    """Return the parts that a column gives, and the edges of its periods.

    A value that training never saw, such as the next month, would shift every score. So a part is used only if the
    sample spans its whole cycle, and all later times fall in the last period.
    """
    known = seconds[~np.isnan(seconds)]
    span = np.ptp(known) if len(known) else 0
    cycles = {
        "hour": span >= 0.95 * _DAY and (known % _DAY).any(),
        "weekday": span >= 6 * _DAY,
        "month": span >= 335 * _DAY,
    }
    return {
        "parts": ["period", *(part for part, is_whole in cycles.items() if is_whole)],
        "edges": fit_edges(known, rows),
    }


@inlined
def from_count(count: float) -> float:
    """Return the seconds since 1970 of a count of seconds, or of milli-, micro- or nanoseconds, told by its size."""
    for _ in range(3):
        count = count / 1000 if abs(count) >= 1e11 else count
    return float(np.floor(count))


@inlined
def _digits(text: Bytes, at: int, count: int, stop: int) -> int:
    """Return a number of so many digits, or one far below 0 if they are not there."""
    number = 0 if at + count <= stop else -(10**6)
    for place in range(at, min(at + count, stop)):
        number = number * 10 + int(np.int64(text[place])) - _ZERO if _ZERO <= text[place] <= _ZERO + 9 else -(10**6)
    return number


@borrowing
def parse_time(text: Bytes, at: int, stop: int) -> float:
    """Return an ISO 8601 date or time as whole seconds since 1970, in UTC if it names its zone. NaN if it is none."""
    days = 0
    if stop - at >= 10 and text[at + 4] == text[at + 7] == _MINUS:
        year, month, day = _digits(text, at, 4, stop), _digits(text, at + 5, 2, stop), _digits(text, at + 8, 2, stop)
        if year < 0 or not (1 <= month <= 12 and 1 <= day <= 31):
            return math.nan
        year, month = year - (month < 3), (month + 9) % 12  # Years start in March, so that leap days end them.
        days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469
        if at + 10 == stop:
            return float(days * _DAY)
        at += 11 if text[at + 10] == SPACE or text[at + 10] == _T else stop
    hour, minute, second = _digits(text, at, 2, stop), _digits(text, at + 3, 2, stop), 0
    if not (0 <= hour <= 24 and 0 <= minute < 60 and text[at + 2] == _COLON):
        return math.nan
    at += 5
    if at < stop and text[at] == _COLON:
        second, at = _digits(text, at + 1, 2, stop), at + 3
    while at < stop and (text[at] == _POINT or text[at] == SPACE or _ZERO <= text[at] <= _ZERO + 9):
        at += 1
    east, is_valid = 0, at == stop or (at + 1 == stop and text[at] == _Z)
    if at + 3 == stop and text[at] == _U:
        is_valid = text[at + 1] == _T and text[at + 2] == _C
    elif at + 3 <= stop <= at + 6 and (text[at] == _PLUS or text[at] == _MINUS):
        east = _digits(text, at + 1, 2, stop) * 60 + (_digits(text, stop - 2, 2, stop) if at + 3 < stop else 0)
        is_valid, east = east >= 0, east if text[at] == _PLUS else -east
    return float(days * _DAY + hour * 3600 + (minute - east) * 60 + second) if is_valid and second >= 0 else math.nan


@inlined
def cyclic_part(seconds: float, part: int) -> int:
    """Return the hour, the weekday from Monday as 0, or the month from January as 0."""
    whole = int(np.int64(min(max(seconds, -1e15), 1e15)))
    days = whole // _DAY
    if part != MONTH:
        return whole // 3600 % 24 if part == HOUR else (days + 3) % 7
    day = (days + 719_468) % 146_097  # Of a cycle of 400 years that starts in March.
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    return ((5 * (day - 365 * year - year // 4 + year // 100) + 2) // 153 + 2) % 12
