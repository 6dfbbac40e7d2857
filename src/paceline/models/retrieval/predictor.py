"""Answering requests with each query's best items."""

import numpy as np

from paceline.arrays import Array
from paceline.data.lines import Lines
from paceline.data.records import Records
from paceline.metrics.nearest import top_k
from paceline.models.retrieval.scorer import DEFAULT_TOP, RetrievalScorer
from paceline.models.rows.predictor import RowPredictor
from paceline.serving.predictor import PredictRequest, TooLarge

MOST_LISTED = 10_000
_SEARCH_SECONDS, _LISTED_SECONDS = 2e-10, 3e-6  # For each value of the items' vectors, and for each item in an answer.


class RetrievalPredictor(RowPredictor):
    _scorer: RetrievalScorer

    def __init__(self, scorer: RetrievalScorer) -> None:
        super().__init__(scorer)
        search = _SEARCH_SECONDS * scorer.ranker.vectors.size
        cost = self.cost._replace(listed=_LISTED_SECONDS, most_listed=min(MOST_LISTED, len(scorer.ranker.vectors)))
        self.cost = cost._replace(text_row=cost.text_row + search, record=cost.record + search)

    def _variant(self, request: PredictRequest) -> int:
        if (top := request.top(DEFAULT_TOP)) > MOST_LISTED:
            raise TooLarge(f"top may be at most {MOST_LISTED:,}. For more, use paceline predict.")
        return top

    def _predict(self, variant: int, records: Records, lines: Lines, skip_bad: bool) -> Array:
        vectors, positions = self._scorer.query_vectors(self._compute, records, lines, skip_bad)
        ranker, found = self._scorer.ranker, np.full(len(lines), None)
        places, scores = top_k(vectors, ranker.vectors, variant)
        for position, items, own in zip(positions, ranker.names[places].tolist(), scores.tolist(), strict=True):
            found[position] = [{"item": item, "score": round(score, 6)} for item, score in zip(items, own, strict=True)]
        return found
