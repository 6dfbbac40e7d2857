"""What the step loop does with a slice of queries."""

from collections.abc import Iterator

from paceline.data.lines import Lines
from paceline.metrics.scores import Scores
from paceline.models.retrieval.batch import PairBatch
from paceline.models.retrieval.catalogue import Catalogue
from paceline.models.retrieval.model import TwoTowers
from paceline.models.retrieval.ranking import Ranker
from paceline.models.rows.learner import RowLearner, RowTraining
from paceline.models.rows.model import FeatureBatch
from paceline.ps.ledger import Slice
from paceline.ps.store import Store
from paceline.trainer.plan import BatchPlan, RowDataset
from paceline.trainer.setup import Setup

_SCORES_AT_ONCE, _MOST_ROWS = 1 << 30, 4096  # So that a large catalogue still gives a sign of life now and then.


def ranked_rows(items: int) -> int:
    return max(16, min(_MOST_ROWS, _SCORES_AT_ONCE // items))


class RetrievalTraining(RowTraining):
    _model: TwoTowers

    def learner(self, alone: bool) -> "RetrievalLearner":
        return RetrievalLearner(self._setup, self._model, alone)


class RetrievalLearner(RowLearner):
    _model: TwoTowers

    def __init__(self, setup: Setup, model: TwoTowers, alone: bool) -> None:
        super().__init__(setup, model, alone)
        self._catalogue, self.read = Catalogue.from_arrays(setup.attachments), self._read

    def _read(self, piece: Slice) -> tuple[Lines, Slice]:
        return self._plan.read(self._plan.whole(piece.step)), piece

    def _rehearsal(self, lines: Lines, piece: Slice) -> PairBatch:
        return self.parse((lines, piece), skip_bad=True)

    def parse(self, read: tuple[Lines, Slice], /, skip_bad: bool = False) -> PairBatch:
        return self._model.pairs(self._plan.dataset.records, *read, self._catalogue, skip_bad or self._skip_bad)

    def learn(self, store: Store, piece: Slice, batch: FeatureBatch) -> Scores:
        outputs = self._logits(store, piece, batch)
        return Scores(self._model.retrieval, outputs, batch.labels, len(piece) - len(batch), batch.weights)

    def evaluate(self, store: Store, split: str, step: int, worker: int, workers: int) -> Iterator[Scores]:
        dataset = self._setup.datasets[split]
        assert isinstance(dataset, RowDataset)
        plan = BatchPlan(dataset, ranked_rows(len(self._catalogue)))
        if numbers := range(worker, plan.steps_per_epoch, workers):
            ranker = Ranker(self._model, store, step, self._catalogue)
            for lines in (plan.read(plan.whole(number)) for number in numbers):
                batch, answers = self._model.labelled(dataset.records, lines, self._skip_bad)
                yield ranker.scores(self._compute, store, batch, answers, len(lines))
