"""Answering requests with a federated model of tables."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.files import is_packed
from paceline.errors import InputError
from paceline.serving.predictor import PredictRequest, attempt, content_of
from paceline.serving.scorer import Scorer
from paceline.temporary import scratch_folder


class FederatedPredictor:
    """Reads each request like a file, so a CSV request needs its header."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self.answer([PredictRequest(json.dumps(dict.fromkeys(scorer.features["columns"], 0)).encode(), is_json=True)])

    def answer(self, requests: Sequence[PredictRequest]) -> list[Array | Exception]:
        return [attempt(self._answer, request) for request in requests]

    def _answer(self, request: PredictRequest) -> Array:
        if request.skip_bad:
            raise InputError("A federated model skips no rows. Leave bad_rows out.")
        if not (content := content_of(request)):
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
