import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from paceline.config.schema import Settings
from paceline.metrics.evaluation import Meter, evaluate
from paceline.metrics.objectives import BINARY
from paceline.metrics.ranking import auc
from paceline.metrics.scores import Scores
from paceline.ps.ledger import Slice
from paceline.trainer.executor import Position
from paceline.trainer.plan import Batches
from paceline.trainer.progress import Progress
from paceline.trainer.step_counter import StepCounter
from paceline.trainer.worker import SliceReport


def scores(chances, labels):
    chances = np.array(chances)
    return Scores(BINARY, np.log(chances / (1 - chances)).astype(np.float32), np.array(labels, np.float32))


def test_auc_is_pooled_over_shards_and_not_averaged():
    assert evaluate([scores([0.1, 0.2], [0, 1]), scores([0.8, 0.9], [0, 1])])["auc"] == 0.75
    assert evaluate([scores([0.1, 0.8], [0, 0]), scores([0.2, 0.9], [1, 1])])["auc"] == 0.75


@pytest.mark.parametrize("seed", range(5))
def test_auc_is_exact_for_crowded_and_tied_scores(seed):
    rng = np.random.default_rng(seed)
    chances = rng.integers(1000, 2000, 5000) / 1e7
    labels = rng.random(5000) < (chances - 1e-4) * 1e4
    figures = evaluate([scores(chances[:7], labels[:7]), scores(chances[7:], labels[7:])])
    assert figures["auc"] == pytest.approx(roc_auc_score(labels, chances), abs=1e-12)
    assert figures["logloss"] == pytest.approx(log_loss(labels, chances), rel=1e-6)


def test_undefined_figures_are_none():
    assert auc(np.ones(3), np.ones(3)) is None
    undefined = ("auc", "logloss", "predicted_rate", "observed_rate", "calibration_ratio", "calibration_error")
    assert evaluate([]) == {"rows": 0, "skipped_rows": 0} | dict.fromkeys(undefined)


def test_extreme_logits_stay_finite():
    logits = np.array([-1e30, 1e30], np.float32)
    assert BINARY.predictions(logits).tolist() == [0, 1]
    assert Scores(BINARY, logits, np.array([1, 1], np.float32)).loss() == pytest.approx(1e30)


def test_the_running_auc_forgets_old_batches():
    meter = Meter(10**6)
    meter.add(scores([0.9, 0.1] * 5000, [0, 1] * 5000), 1.0)
    meter.add(scores([0.9, 0.1] * 5000, [1, 0] * 5000), 3.0)
    assert meter.read() == {"loss": 4 / 20_000, "auc": 0.5, "batch_auc": 1.0}
    meter.add(scores([0.9, 0.1] * 5000, [1, 0] * 5000), 1.0)
    assert meter.read() == {"loss": 1 / 10_000, "auc": 1.0, "batch_auc": 1.0}


def test_an_epochs_loss_is_the_mean_of_the_reports_that_came():
    progress = Progress(step=2, rows=20, epoch_weight=20.0, epochs=[{"epoch": 1}])
    tally = StepCounter(progress, Batches(20, 10), Settings(batch=10), lambda _: None)
    tally.skip_to(Position(3, 30), 2)
    tally.add(SliceReport(0, Slice(3, 0, 10, 10), Scores.of_totals({"rows": 10, "loss": 4.0}), 4.0, {}))
    assert (progress.epochs[1]["rows"], progress.epochs[1]["loss"]) == (20, 0.4)
