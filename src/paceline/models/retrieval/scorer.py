"""Scoring with a retrieval model: each query's best items, and the vectors for an index of the user's own."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property

import numpy as np

from paceline.arrays import Array, Floats
from paceline.data.lines import Lines
from paceline.data.memory_tables import table_names
from paceline.data.records import Records
from paceline.data.sparse import SparseRows
from paceline.errors import InputError
from paceline.metrics.nearest import top_k
from paceline.metrics.scores import Scores
from paceline.models.retrieval.batch import ITEM
from paceline.models.retrieval.catalogue import Catalogue, scanned
from paceline.models.retrieval.learner import ranked_rows
from paceline.models.retrieval.model import TwoTowers, tower_features
from paceline.models.retrieval.ranking import Ranker, query_vectors
from paceline.models.rows.importance import LabelledSample
from paceline.models.rows.row_files import open_rows
from paceline.models.rows.scorer import Kept, Predict, RowScorer, Score
from paceline.ps.layout import attached_among
from paceline.serving.scorer import Data, Piece, Wanted
from paceline.spreadsheets import as_text
from paceline.trainer.compute import ComputePool
from paceline.trainer.plan import RowDataset

DEFAULT_TOP = 10
_LISTED_AT_ONCE = 1 << 18


class RetrievalScorer(RowScorer):
    model: TwoTowers
    numbers_rows = True

    @cached_property
    def ranker(self) -> Ranker:
        """That of the items of training."""
        return Ranker(self.model, self.store(), self.step, Catalogue.from_arrays(attached_among(self._tensors)))

    def _ranker_of(self, items: Sequence[str]) -> Ranker:
        if not items:
            return self.ranker
        with table_names() as tables:
            records = open_rows(self.model.settings, tower_features(self.features, ITEM), items, tables.folder)
            catalogue = scanned(RowDataset(records, 0, records.count), self.model.item_parser, skip_bad=False)
        return Ranker(self.model, self.store(), self.step, catalogue)

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        raise InputError("A retrieval model gives a list for each query. Use predict_table(data, top=10).")

    def piece_rows(self, wanted: Wanted) -> int:
        return max(1, min(super().piece_rows(wanted), _LISTED_AT_ONCE // (wanted.top or DEFAULT_TOP)))

    def predicting(self, wanted: Wanted) -> Predict:
        if wanted.probabilities or (wanted.embeddings and (wanted.items or wanted.top)):
            raise InputError("A retrieval model gives either the --top of some --items, or the queries' --embeddings.")
        ranker = None if wanted.embeddings else self._ranker_of(wanted.items)

        def predict(
            compute: ComputePool, records: Records, lines: Lines, skip_bad: bool, kept: Kept, first: int
        ) -> Piece:
            vectors, positions = self.query_vectors(compute, records, lines, skip_bad)
            if ranker is None:
                every = np.full((len(lines), self.model.outputs), np.nan, np.float32)
                every[positions] = vectors
                return Piece.of({"embedding": every}, kept)
            places, scores = top_k(vectors, ranker.vectors, wanted.top or DEFAULT_TOP)
            rows, ranks = positions.repeat(places.shape[1]), np.tile(np.arange(places.shape[1]) + 1, len(places))
            found = {"row": first + rows, "rank": ranks, "item": ranker.names[places.ravel()], "score": scores.ravel()}
            columns = Piece.of(found, {name: each.take(rows) for name, each in kept.items()}).columns
            return Piece(columns, len(lines), len(lines) - len(positions))

        return predict

    def query_vectors(
        self, compute: ComputePool, records: Records, lines: Lines, skip_bad: bool
    ) -> tuple[Floats, Array]:
        """Return those of the good rows, and their positions."""
        batch = self.model.batch_of(self.model.parser(records, lines, need_labels=False, skip_bad=skip_bad))
        return query_vectors(self.model, compute, self.store(), self.step, batch), batch.positions

    def predictions_of(self, rows: SparseRows) -> Floats:
        with closing(self.threads(1)) as compute:
            return query_vectors(self.model, compute, self.store(), self.step, self.model.batch_of(rows))

    def evaluated_rows(self) -> int:
        return ranked_rows(len(self.ranker.catalogue))

    def labelled_scores(
        self, compute: ComputePool, records: Records, lines: Lines, skip_bad: bool
    ) -> tuple[Array, Scores]:
        batch, answers = self.model.labelled(records, lines, skip_bad)
        return batch.positions, self.ranker.scores(compute, self.store(), batch, answers, len(lines))

    def sampled(
        self, compute: ComputePool, records: Records, lines: Lines, skip_bad: bool
    ) -> tuple[LabelledSample, Score]:
        """Only the query's features are shuffled, since an item's are the catalogue's."""
        batch, answers = self.model.labelled(records, lines, skip_bad)

        def score(rows: SparseRows) -> Scores:
            return self.ranker.scores(compute, self.store(), self.model.batch_of(rows), answers, len(rows))

        return LabelledSample(self.model, records, lines.take(batch.positions), skip_bad), score

    def item_vectors(self, items: Sequence[str]) -> dict[str, Array]:
        ranker = self._ranker_of(items)
        return {"item": ranker.names.copy(), "vector": ranker.vectors.copy()}

    def index_files(self) -> Iterator[tuple[str, Iterable[bytes]]]:
        """Yield the items' vectors, and their values in the same order."""
        np.save(vectors := io.BytesIO(), self.ranker.vectors)
        yield "item_vectors.npy", [vectors.getvalue()]
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerows([as_text(each)] for each in ["item", *map(str, self.ranker.names)])
        yield "items.csv", [text.getvalue().encode()]
