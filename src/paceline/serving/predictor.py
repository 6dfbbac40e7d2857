"""From requests' bodies to their predictions. Requests are scored together, and each fails alone."""

import bisect
import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.arrays import Array
from paceline.data.files import is_packed
from paceline.data.formats import SPARSE_FORMATS
from paceline.data.requests import RequestReader, RequestRows
from paceline.errors import BadRow, InputError, PacelineError
from paceline.models.rows.scorer import RowScorer
from paceline.serving.model import scorer_of
from paceline.serving.stored import StoredModel
from paceline.temporary import scratch_folder

MAX_ROWS = 100_000

_SAMPLES = {"criteo": b"0" + b"\t" * 39} | {name: format.example for name, format in SPARSE_FORMATS.items()}


class PredictRequest(NamedTuple):
    body: bytes
    is_json: bool
    skip_bad: bool = False


class TooLarge(InputError):
    """A request is past a limit."""


class Predictor(Protocol):
    def answer(self, requests: Sequence[PredictRequest]) -> list[Array | Exception]:
        """Return each request's predictions, or what is wrong with it."""


def answerer_of(stored: StoredModel) -> Predictor:
    """Return one that is ready: whatever it needs is compiled."""
    job = stored.settings.job
    if job in ("ctr", "linear"):
        return RowPredictor(stored)
    if job == "federated" and stored.features.get("columns") and not stored.settings.model.endswith(".py"):
        return FederatedPredictor(stored)
    is_own = job == "module" or stored.settings.model.endswith(".py")
    kind = {"graph": "a graph's", "module": "your own"}.get(job, "federated, of images or of your own module")
    raise InputError(
        f"serve takes ctr and linear models, and built-in federated models of tables, but this one is {kind}. "
        f"Use {'' if is_own else 'paceline predict, or '}paceline.load in a server of your own."
    )


def _attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except Exception as error:
        return InputError(error.fault) if isinstance(error, BadRow) else error  # Its remedy is the command's flag.


def _content(request: PredictRequest) -> bytes | list[Any]:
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


class RowPredictor:
    def __init__(self, stored: StoredModel) -> None:
        scorer = RowScorer(stored)
        self._reader = RequestReader(stored.settings, stored.features)
        self._predict = partial(scorer.predict_lines, scorer.threads())
        sample = _SAMPLES.get(stored.settings.format)
        # A blank record reaches the model, and quotes reach the code that only untidy text needs.
        self.answer(
            [PredictRequest(sample or b"{}", is_json=sample is None)] * 2 + [PredictRequest(b'"a"', is_json=False)]
        )

    def answer(self, requests: Sequence[PredictRequest]) -> list[Array | Exception]:
        answers = [_attempt(self._read, request) for request in requests]
        read = {number: rows for number, rows in enumerate(answers) if isinstance(rows, RequestRows)}
        together: dict[int, Array] = {}
        with suppress(Exception):  # Then each is scored alone, which shows whose fault it is.
            together = dict(zip(read, self._together(list(read.values())), strict=True)) if len(read) > 1 else {}
        for number, rows in read.items():
            skip_bad, chances = requests[number].skip_bad, together.get(number)
            is_done = chances is not None and (skip_bad or not np.isnan(chances).any())
            answers[number] = chances if is_done else _attempt(self._alone, rows, skip_bad)
        return answers

    def _read(self, request: PredictRequest) -> RequestRows | Array:
        content = _content(request)
        rows = self._reader.records(content) if isinstance(content, list) else self._reader.text(content)
        return rows if len(rows) else np.zeros(0, np.float32)

    def _together(self, parts: list[RequestRows]) -> list[Array]:
        rows = self._reader.join(parts)
        chances = self._predict(rows.records, rows.lines, skip_bad=True)
        return list(np.split(chances, np.cumsum([len(each) for each in parts[:-1]])))

    def _alone(self, rows: RequestRows, skip_bad: bool) -> Array:
        try:
            return self._predict(rows.records, rows.lines, skip_bad)
        except InputError:
            raise
        except PacelineError:
            row = bisect.bisect_left(range(len(rows)), True, key=lambda last: self._overflows(rows, last + 1)) + 1
            raise InputError(f"row {row}: its values are too large to score. Scale them as in training.") from None

    def _overflows(self, rows: RequestRows, count: int) -> bool:
        return isinstance(_attempt(self._predict, rows.records, rows.lines.take(slice(count)), True), PacelineError)


class FederatedPredictor:
    """Each request is read as a file would be, and so needs its header."""

    def __init__(self, stored: StoredModel) -> None:
        self._scorer = scorer_of(stored)
        self.answer([PredictRequest(json.dumps(dict.fromkeys(stored.features["columns"], 0)).encode(), is_json=True)])

    def answer(self, requests: Sequence[PredictRequest]) -> list[Array | Exception]:
        return [_attempt(self._answer, request) for request in requests]

    def _answer(self, request: PredictRequest) -> Array:
        if request.skip_bad:
            raise InputError("A federated model skips no rows. Leave bad_rows out.")
        if not (content := _content(request)):
            return np.zeros(0, np.float32)
        if is_packed(text := _as_csv(content) if isinstance(content, list) else content):
            raise InputError("The body is compressed, or is not text. Send plain rows.")
        with scratch_folder() as spool:
            (file := spool / "request").write_bytes(text)
            try:
                return np.concatenate(list(self._scorer.predict_batches(file, "error")))
            except InputError as error:
                message = re.sub(rf"{re.escape(str(file))}, line (\d+)", lambda at: f"row {int(at[1]) - 1}", str(error))
                raise InputError(message.replace(str(file), "the request")) from None


def _as_csv(records: list[Any]) -> bytes:
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict) or all(value in (None, "") for value in record.values()):
            raise InputError(f"row {number}: a record must be an object, with a value for some column.")
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(key for record in records for key in record)))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode(errors="replace")
