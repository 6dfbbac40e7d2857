"""Answering requests with a federated model of tables."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.dialect import SEPARATORS, column_key
from paceline.data.files import is_packed
from paceline.errors import BadRow, InputError
from paceline.federated.scorer import FederatedScorer
from paceline.serving.predictor import PredictRequest, TooLarge, attempt, piece_rows, renumbered
from paceline.serving.work import Cost
from paceline.temporary import scratch_folder

_REQUEST_SECONDS, _COLUMN_SECONDS, _BYTE_SECONDS = 2e-3, 2e-4, 2e-7
_MOST_OTHER_COLUMNS = 1000


class FederatedPredictor:
    """Reads each request like a file, so a CSV request needs its header."""

    def __init__(self, scorer: FederatedScorer) -> None:
        self._scorer, self._columns = scorer, len(scorer.features["columns"])
        self._fields = _fields_by_struct(scorer.features["columns"])
        self._shapes = [each.shape for each in scorer.dense.values()]
        self.cost = self._cost(self._columns)
        self.answer([PredictRequest(json.dumps(dict.fromkeys(scorer.features["columns"], 0)).encode(), is_json=True)])

    def answer(self, requests: Sequence[PredictRequest]) -> list[Array | Exception]:
        return [attempt(self._answer, request) for request in requests]

    def pieces(self, request: PredictRequest) -> Iterator[Array]:
        if request.skip_bad:
            raise InputError("A federated model skips no rows. Leave bad_rows out.")
        if not (content := request.content()):
            return
        if isinstance(content, list):
            content = [_with_fields(record, self._fields) for record in content] if self._fields else content
            names = _names_in(content)
            size = piece_rows(request, self._cost(len(names)))
            for first in range(0, len(content), size):
                try:
                    yield from self._predictions(_as_csv(content[first : first + size], names), size)
                except InputError as error:
                    raise renumbered(error, first) from None
        else:
            header = content.lstrip().partition(b"\n")[0].partition(b"\r")[0]
            cost = self._cost(1 + max(header.count(each.encode()) for each in SEPARATORS if each != " "))
            yield from self._predictions(content, piece_rows(request, cost))

    def _cost(self, columns: int) -> Cost:
        """Every column of a request is read, in every row, even if the model has no use for it."""
        if columns > (most := self._columns + _MOST_OTHER_COLUMNS):
            raise TooLarge(f"A request may have at most {most:,} columns. Leave out those that the model lacks.")
        columns = max(columns, self._columns)
        return Cost.of(_REQUEST_SECONDS + _COLUMN_SECONDS * columns, self._shapes, columns)._replace(
            text_byte=_BYTE_SECONDS
        )

    def _answer(self, request: PredictRequest) -> Array:
        return np.concatenate(list(self.pieces(request)) or [np.zeros(0, np.float32)])

    def _predictions(self, text: bytes, size: int) -> Iterator[Array]:
        if is_packed(text):
            raise InputError("The body is compressed, or is not text. Send plain rows.")
        with scratch_folder() as spool:
            (file := spool / "request").write_bytes(text)
            try:
                yield from self._scorer.predict_in_pieces(file, size)
            except InputError as error:
                fault = error.fault if isinstance(error, BadRow) else str(error)
                message = re.sub(rf"{re.escape(str(file))}, line (\d+)", lambda at: f"row {int(at[1]) - 1}", fault)
                raise InputError(message.replace(str(file), "the request")) from None


def _fields_by_struct(columns: Collection[str]) -> dict[str, list[str]]:
    fields: dict[str, list[str]] = {}
    for name in columns:
        if (struct := name.partition(".")[0]) not in columns:
            fields.setdefault(struct, []).append(name)
    return fields


def _with_fields(record: Any, fields: dict[str, list[str]]) -> Any:
    """Return the record with its structs' fields as columns."""
    if not isinstance(record, dict):
        return record
    found: dict[str, Any] = {}
    for key, value in record.items():
        if (names := fields.get(column_key(key))) and isinstance(value, dict | list | None):
            found |= {name: _field(value, name.split(".")[1:]) for name in names}
        else:
            found[key] = value
    return found


def _field(value: Any, path: list[str]) -> Any:
    if not path:
        return value
    if isinstance(value, list):  # In a list of structs, each field is a list of its own.
        return [_field(each, path) for each in value if isinstance(each, dict)]
    by_key = {column_key(key): each for key, each in value.items()} if isinstance(value, dict) else {}
    return _field(by_key.get(path[0]), path[1:])


def _names_in(records: list[Any]) -> list[str]:
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict) or all(value in (None, "") for value in record.values()):
            raise InputError(f"row {number}: a record must be an object, with a value for some column.")
    return list(dict.fromkeys(key for record in records for key in record))


def _as_csv(records: list[Any], names: list[str]) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), names)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode(errors="replace")
