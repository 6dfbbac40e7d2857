"""What the server asks of a job, and how a request's body is read."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from paceline.arrays import Array
from paceline.errors import BadRow, InputError

MAX_ROWS = 100_000


class PredictRequest(NamedTuple):
    body: bytes
    is_json: bool
    skip_bad: bool = False


class TooLarge(InputError):
    """A request is past a limit."""


class Predictor(Protocol):
    def answer(self, requests: Sequence[PredictRequest]) -> list[Array | Exception]:
        """Return each request's predictions, or what is wrong with it."""


def attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except Exception as error:
        return InputError(error.fault) if isinstance(error, BadRow) else error  # Its remedy is the command's flag.


def content_of(request: PredictRequest) -> bytes | list[Any]:
    """Return raw rows, or records."""
    content = _from_json(request.body) if request.is_json else request.body
    # A header is a line too. Lines are counted before they are read, so that a refusal is quick.
    if (len(content) if isinstance(content, list) else max(map(content.count, (b"\n", b"\r"))) - 1) > MAX_ROWS:
        raise TooLarge(f"A request may have at most {MAX_ROWS:,} rows. Send them in several.")
    return content


def _from_json(body: bytes) -> bytes | list[Any]:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}. Send raw rows as text/plain.") from None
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
