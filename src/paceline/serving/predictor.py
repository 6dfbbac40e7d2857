"""What the server asks of a job, and how a request's body is read."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any, Protocol

import numpy as np

from paceline.arrays import Array
from paceline.errors import BadRow, InputError
from paceline.serving.work import Cost

MAX_ROWS = 100_000
MAX_KEYS, MAX_LISTS = 100_000, 1_000_000  # Neither one record nor the decoding of JSON can be split into turns.
MAX_REPEATED_BYTES = 64 << 20
MAX_WORK, PIECE_WORK = 10.0, 0.05  # in estimated seconds

_LONG_JSON_BYTES = 1 << 16


class PredictRequest:
    """Its body is decoded once, by the first thread that needs it."""

    def __init__(self, body: bytes, is_json: bool, skip_bad: bool = False, options: Mapping[str, str] = {}) -> None:
        self.body, self.is_json, self.skip_bad, self.options = body, is_json, skip_bad, options  # from the URL
        self.has_candidates, self.repeated_bytes = False, 0  # Those of a context, which each candidate gets.
        # Not a cached_property, which in Python 3.11 would make all requests wait for the one being decoded.
        self._content: bytes | list[Any] | None = None
        self._rows = 0
        self._fault: InputError | None = None

    @property
    def rows(self) -> int:
        """Count the records, or the lines. A header is a line too."""
        self._decoded()
        return self._rows

    @property
    def has_records(self) -> bool:
        return isinstance(self._decoded(), list)

    def content(self) -> bytes | list[Any]:
        """Return raw rows, or records."""
        content = self._decoded()
        if self._fault:
            raise copy(self._fault)  # The one that is kept must have no traceback, which would hold this request.
        return content

    def _decoded(self) -> bytes | list[Any]:
        if self._content is None:
            try:
                self._content = self._from_json() if self.is_json else self.body
            except InputError as error:
                self._content, self._fault = [], copy(error)
            self._rows = len(self._content) if isinstance(self._content, list) else _count_lines(self._content)
        return self._content

    def _from_json(self) -> bytes | list[Any]:
        given = _loaded(self.body)
        if not isinstance(given, dict) or given.keys() != {"context", "candidates"}:
            return _rows_of(given)
        context, candidates = given["context"], given["candidates"]
        if not isinstance(context, dict) or not isinstance(candidates, list):
            raise InputError("context must be an object, and candidates a list of objects.")
        self.has_candidates, self.repeated_bytes = True, len(json.dumps(context)) * len(candidates)
        if self.repeated_bytes > MAX_REPEATED_BYTES:
            raise TooLarge(f"The context times the candidates may take {MAX_REPEATED_BYTES >> 20} MiB. Send fewer.")
        return [context | each if isinstance(each, dict) else each for each in candidates]

    def top(self, default: int) -> int:
        if not re.fullmatch(r"[1-9][0-9]{0,8}", given := self.options.get("top", str(default))):
            raise InputError(f"top is {given!r:.60}, but must be a whole number of at least 1.")
        return int(given)


class TooLarge(InputError):
    """A request is past a limit."""


class Predictor(Protocol):
    """One thread may call `answer` while another is in `pieces`."""

    cost: Cost

    def answer(self, requests: Sequence[PredictRequest]) -> list[Array | Exception]:
        """Return each request's predictions, or what is wrong with it."""

    def pieces(self, request: PredictRequest) -> Iterator[Array]:
        """Yield a large request's predictions in order. Between two yields there is little work."""


def attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except Exception as error:
        return InputError(error.fault) if isinstance(error, BadRow) else error  # Its remedy is the command's flag.


def checked_work(request: PredictRequest, cost: Cost) -> float:
    """Return the estimated seconds of a request's bytes and rows. No row has been read yet, so a refusal is quick."""
    if request.rows - (not request.has_records) > MAX_ROWS:
        raise TooLarge(f"A request may have at most {MAX_ROWS:,} rows. Send them in several.")
    reading, row = cost.of_reading(request.body, request.is_json), cost.record if request.has_records else cost.text_row
    reading += request.repeated_bytes * cost.repeated_byte
    row += cost.listed * min(request.top(1), cost.most_listed) if cost.listed else 0
    if (work := reading + request.rows * row) > MAX_WORK and request.rows > 1:
        most = max(1, int(request.rows * MAX_WORK / work))
        raise TooLarge(f"With this model, a request may have at most {most:,} such rows. Send them in several.")
    return work


def piece_rows(request: PredictRequest, cost: Cost) -> int:
    return max(1, int(request.rows * PIECE_WORK / max(PIECE_WORK, checked_work(request, cost))))


def renumbered(error: InputError, first: int) -> InputError:
    """Return the error of a piece that starts after `first` rows, with its row counted from the request's start."""
    text = error.fault if isinstance(error, BadRow) else str(error)
    return InputError(re.sub(r"^row (\d+)", lambda row: f"row {int(row[1]) + first}", text))


def _count_lines(text: bytes) -> int:
    def count(end: int) -> int:  # On a long text, numpy is ten times as fast.
        return text.count(end) if len(text) < 4096 else int(np.count_nonzero(np.frombuffer(text, np.uint8) == end))

    return max(map(count, b"\n\r")) + (not text.endswith((b"\n", b"\r")))


def _checked_object(found: dict[str, Any]) -> dict[str, Any]:
    if len(found) > MAX_KEYS:
        raise TooLarge(f"An object may have at most {MAX_KEYS:,} keys. Leave out those that the model does not read.")
    return found


def _loaded(body: bytes) -> Any:
    if body.count(b"[") > MAX_LISTS:
        raise TooLarge(f"A request may have at most {MAX_LISTS:,} lists. Send the rows in several.")
    try:
        # The parser holds the GIL, and other threads get it only while it calls back into Python.
        return json.loads(body, object_hook=_checked_object if len(body) > _LONG_JSON_BYTES else None)
    except TooLarge:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}. Send raw rows as text/plain.") from None


def _rows_of(given: Any) -> bytes | list[Any]:
    if isinstance(given, dict):
        is_wrapper = given.keys() in ({"records"}, {"rows"})
        given = next(iter(given.values())) if is_wrapper else [given]
    if not isinstance(given, list):
        raise InputError('The JSON must be a record, a list of them, or {"records": [...]}.')
    if not (given and isinstance(given[0], str)):
        return given
    for number, line in enumerate(given, 1):
        if not isinstance(line, str) or not line.rstrip("\r\n") or "\n" in line.rstrip("\r\n"):
            raise InputError(f"row {number}: in a list of raw rows, each must be a string of one line.")
    return "\n".join(line.rstrip("\r\n") for line in given).encode(errors="replace")
