"""Estimating the work of a request, in seconds on one core. Its size says little: `{}` is a whole row of any width.

The estimate depends only on the request and the model's shape, so a request that is too large is so on any machine.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

_ROW, _WEIGHT = 2e-6, 6e-11
_TEXT_BYTE, _JSON_BYTE = 5e-9, 1e-7
_TEXT_CELL, _RECORD_CELL = 3e-8, 6e-7  # Text is parsed by compiled code, and records by Python.


class Cost(NamedTuple):
    """What a model takes for each request, and for each row in it."""

    request: float
    text_row: float
    record: float
    text_byte: float = _TEXT_BYTE
    repeated_byte: float = 2e-8  # of a context, for each candidate
    listed: float = 0.0  # For each of the best items that a row is answered with,
    most_listed: int = 0  # of which there are at most so many.

    @classmethod
    def of(cls, request: float, shapes: Iterable[tuple[int, ...]], columns: int) -> "Cost":
        """`shapes` are those of the dense tensors."""
        row = _ROW + _WEIGHT * sum(map(math.prod, shapes))
        return cls(request, row + _TEXT_CELL * columns, row + _RECORD_CELL * columns)

    def of_reading(self, body: bytes, is_json: bool) -> float:
        return len(body) * (self.text_byte + _JSON_BYTE * is_json)
