"""Answering requests with a model of rows. Requests are scored together, and each fails alone."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from paceline.arrays import Array
from paceline.data.formats import SPARSE_FORMATS
from paceline.data.lines import Lines
from paceline.data.reading import columns_of
from paceline.data.records import Records
from paceline.data.requests import RequestReader, RequestRows
from paceline.errors import InputError, PacelineError
from paceline.models.rows.scorer import RowScorer
from paceline.models.rows.settings import RowSettings
from paceline.serving.mapped import Overwritten
from paceline.serving.predictor import PredictRequest, attempt, piece_rows, renumbered
from paceline.serving.work import Cost

_SAMPLES = {"criteo": b"0" + b"\t" * 39} | {name: format.example for name, format in SPARSE_FORMATS.items()}
_REQUEST_SECONDS = 3e-5


class RowPredictor:
    def __init__(self, scorer: RowScorer) -> None:
        settings = scorer.settings.as_type(RowSettings)
        self._reader = RequestReader(settings, scorer.model.input_features)
        self._scorer, self._compute = scorer, scorer.threads()
        columns, shapes = columns_of(scorer.model.input_features), (each.shape for each in scorer.dense.values())
        cells = len(columns.features) + sum(columns.vectors.values()) if columns else 0
        self.cost = Cost.of(_REQUEST_SECONDS, shapes, cells)
        sample = _SAMPLES.get(settings.format)
        # A blank record reaches the model, and quotes reach the code that only untidy text needs.
        self.answer(
            [PredictRequest(sample or b"{}", is_json=sample is None)] * 2 + [PredictRequest(b'"a"', is_json=False)]
        )

    def answer(self, requests: Sequence[PredictRequest]) -> list[Array | Exception]:
        answers = [attempt(self._read, request) for request in requests]
        read = {number: rows for number, rows in enumerate(answers) if isinstance(rows, RequestRows)}
        together: dict[int, Array] = {}
        with suppress(Exception):  # Then each is scored alone, which shows whose fault it is.
            if len(read) > 1 and len(variants := {self._variant(requests[number]) for number in read}) == 1:
                together = dict(zip(read, self._together(variants.pop(), list(read.values())), strict=True))
        for number, rows in read.items():
            skip_bad, chances = requests[number].skip_bad, together.get(number)
            is_done = chances is not None and (skip_bad or not _lacks_any(chances))
            answers[number] = chances if is_done else attempt(self._alone, rows, requests[number])
        return answers

    def pieces(self, request: PredictRequest) -> Iterator[Array]:
        content, size = request.content(), piece_rows(request, self.cost)
        if isinstance(content, bytes):
            rows = self._reader.text(content)
            for first in range(0, len(rows), size):
                yield self._alone(replace(rows, lines=rows.lines.take(slice(first, first + size))), request)
            return
        for first in range(0, len(content), size):  # Reading records can take longer than scoring them.
            try:
                yield self._alone(self._reader.records(content[first : first + size]), request)
            except Overwritten:
                raise
            except InputError as error:
                raise renumbered(error, first) from None

    def _read(self, request: PredictRequest) -> RequestRows | Array:
        content = request.content()
        rows = self._reader.records(content) if isinstance(content, list) else self._reader.text(content)
        return rows if len(rows) else np.zeros(0, np.float32)

    def _variant(self, request: PredictRequest) -> int:
        """Return what else a request asks for. Only those that ask for the same are scored together."""
        return 0

    def _predict(self, variant: int, records: Records, lines: Lines, skip_bad: bool) -> Array:
        return self._scorer.predict_lines(self._compute, records, lines, skip_bad)

    def _together(self, variant: int, parts: list[RequestRows]) -> list[Array]:
        rows = self._reader.join(parts)
        chances = self._predict(variant, rows.records, rows.lines, skip_bad=True)
        return list(np.split(chances, np.cumsum([len(each) for each in parts[:-1]])))

    def _alone(self, rows: RequestRows, request: PredictRequest) -> Array:
        try:
            return self._predict(self._variant(request), rows.records, rows.lines, request.skip_bad)
        except InputError:
            raise
        except PacelineError:
            row = bisect.bisect_left(range(len(rows)), True, key=lambda last: self._overflows(rows, last + 1))
            place = rows.records.locate(rows.lines.spans[min(row, len(rows) - 1), 2])
            raise InputError(f"{place}: its values are too large to score. Scale them as in training.") from None

    def _overflows(self, rows: RequestRows, count: int) -> bool:
        return isinstance(attempt(self._predict, 1, rows.records, rows.lines.take(slice(count)), True), PacelineError)


def _lacks_any(predictions: Array) -> bool:
    first = predictions[predictions.dtype.names[0]] if predictions.dtype.names else predictions
    return bool(np.isnan(first).any() if first.dtype.kind == "f" else any(each is None for each in first))
