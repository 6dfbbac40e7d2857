"""Group AUC, calibration and downsampled negatives, each against a plain computation."""

import json

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score, roc_curve
from support import command, train, write

import paceline
from paceline.cluster.messages import read_scores, scores_message
from paceline.errors import InputError
from paceline.metrics.evaluation import Evaluation, evaluate
from paceline.metrics.objectives import BINARY, MULTICLASS
from paceline.metrics.scores import Scores

LINEAR = {"job": "linear", "batch": 100, "epochs": 1}


def plainly(chances, labels, weights):
    edges = np.sort(chances)[[len(chances) * tenth // 10 for tenth in range(1, 10)]]
    bins = np.array([sum(edges <= chance) for chance in chances])
    gaps = [abs(weights[bins == each] @ (chances - labels)[bins == each]) for each in range(10)]
    predicted, observed = (np.average(each, weights=weights) for each in (chances, labels))
    return {
        "auc": roc_auc_score(labels, chances, sample_weight=weights),
        "logloss": log_loss(labels, chances, sample_weight=weights),
        "predicted_rate": predicted,
        "observed_rate": observed,
        "calibration_ratio": predicted / observed,
        "calibration_error": sum(gaps) / weights.sum(),
    }


def assert_has(figures, expected):
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=2e-6)


def drawn(seed, weighted, rows=600):
    """Rows with many ties, in groups whose ids differ only in bits that a float would lose."""
    rng = np.random.default_rng(seed)
    logits = (rng.integers(-40, 10, rows) / 10).astype(np.float32)
    labels = (rng.random(rows) < BINARY.predictions(logits)).astype(np.float32)
    weights = rng.uniform(0.1, 3, rows).astype(np.float32) if weighted else None
    return Scores(BINARY, logits, labels, 0, weights, groups=~rng.zipf(1.5, rows).astype(np.uint64))


def cut(scores, count):
    columns = [scores.logits, scores.labels, scores.weights, scores.groups]
    for own in np.array_split(np.arange(scores.count()), count):
        logits, labels, weights, groups = (None if each is None else each[own] for each in columns)
        yield read_scores(scores_message(Scores(BINARY, logits, labels, 0, weights, groups=groups)))


@pytest.mark.parametrize("rate", [1, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
def test_figures_match_a_plain_computation_in_any_order_of_arrival(weighted, rate):
    scores = drawn(0, weighted)
    chances, labels = BINARY.predictions(scores.logits).astype(np.float64), scores.labels.astype(np.float64)
    weights = np.where(labels > 0, 1, 1 / rate) * (scores.weights if weighted else 1)
    groups = [scores.groups == each for each in np.unique(scores.groups)]
    mixed = [own for own in groups if len(set(labels[own])) == 2]
    assert 1 < len(mixed) < len(groups)
    areas = [roc_auc_score(labels[own], chances[own], sample_weight=weights[own]) for own in mixed]
    parts = list(cut(scores, 7))
    figures = evaluate(parts, rate)
    assert_has(figures, plainly(chances, labels, weights))
    assert_has(figures, {"group_auc": np.average(areas, weights=[weights[own].sum() for own in mixed])})
    assert (figures["groups"], figures["one_class_groups"]) == (len(mixed), len(groups) - len(mixed))
    assert evaluate(reversed(parts), rate) == figures


def test_a_cluster_and_eval_give_the_group_auc_of_the_predictions(tmp_path):
    rng = np.random.default_rng(0)
    users, items = rng.integers(40, size=(2, 9000))  # Three batches of scoring, so both workers have some.
    labels = (rng.random(9000) < items / 60) & (users > 0)
    lines = [f"u{user},i{item},{label:d}" for user, item, label in zip(users, items, labels, strict=True)]
    table = write(tmp_path / "rows.csv", ["user,item,click", *lines])
    columns = {"label": "click", "group": "user", "negative_rate": 0.5}
    figures = train(table, tmp_path / "run", test=table, shape=(2, 1), steps=5, **columns)["test"]
    model, weights = paceline.load(tmp_path / "run"), np.where(labels, 1, 2)
    chances, groups = model.predict(table), [users == user for user in range(1, 40)]
    areas = [roc_auc_score(labels[own], chances[own]) for own in groups]
    expected = np.average(areas, weights=[weights[own].sum() for own in groups])
    assert_has(figures, {"group_auc": expected, "groups": 39, "one_class_groups": 1})
    assert model.evaluate(table) == figures
    assert "Group AUC" in (tmp_path / "run/report.html").read_text()


def test_groups_of_one_class_have_no_auc():
    labels = np.array([0, 0, 1], np.float32)
    figures = evaluate([Scores(BINARY, labels, labels, groups=np.array([5, 5, 6], np.uint64))])
    assert [figures[name] for name in ("auc", "group_auc", "groups", "one_class_groups")] == [1, None, 0, 2]


def test_the_roc_points_lie_on_the_exact_curve():
    scores = drawn(1, weighted=True)
    wrong, right = Evaluation([scores]).curves()["roc"]
    exact = roc_curve(scores.labels, scores.logits, sample_weight=scores.weights)[:2]
    np.testing.assert_allclose(right, np.interp(wrong, *exact), atol=1e-3)


def test_many_classes_are_calibrated_by_the_predicted_one():
    logits = np.log(np.tile(np.array([0.2, 0.7, 0.1], np.float32), (4, 1)))
    assert Evaluation([Scores(MULTICLASS, logits, np.array([1, 1, 1, 2], np.float32))]).curves()["calibration"] == [
        [0.7],
        [0.75],
    ]


@pytest.fixture(scope="module")
def downsampled(tmp_path_factory):
    """A run on a fifth of the negatives, and a day with all of them."""
    folder, rng = tmp_path_factory.mktemp("downsampled"), np.random.default_rng(0)
    for name, kept in (("train", 0.2), ("kept", 0.2), ("whole", 1)):
        ids = rng.integers(1, 9, 20_000)
        labels = rng.random(len(ids)) < ids / 50
        keeps = labels | (rng.random(len(ids)) < kept)
        write(folder / name, [f"{label:d} {each}:1" for label, each in zip(labels[keeps], ids[keeps], strict=True)])
    return folder, train(folder / "train", folder / "run", base=LINEAR, test=folder / "kept", negative_rate=0.2)


def test_corrected_scores_are_calibrated_on_all_rows(downsampled, tmp_path):
    folder, _ = downsampled
    plain = train(folder / "train", tmp_path, base=LINEAR, test=folder / "whole")
    assert plain["test"]["calibration_ratio"] > 3
    done = command("eval", folder / "run", folder / "whole", "--negative-rate", 1, "--json")
    assert json.loads(done.stdout)["calibration_ratio"] == pytest.approx(1, abs=0.1)
    raw, corrected = (paceline.load(run).predict(folder / "kept") for run in (tmp_path, folder / "run"))
    np.testing.assert_allclose(corrected, raw / (raw + (1 - raw) / 0.2), rtol=1e-6)


def test_every_figure_can_be_recomputed_from_the_prediction_file(downsampled):
    folder, summary = downsampled
    chances = np.array(command("predict", folder / "run", folder / "kept").stdout.split(), float)
    labels = np.array([float(line[0]) for line in (folder / "kept").read_text().splitlines()])
    assert_has(summary["test"], plainly(chances, labels, np.where(labels > 0, 1, 5.0)))
    assert paceline.load(folder / "run").evaluate(folder / "kept") == summary["test"]


def test_held_out_files_may_have_kept_another_share_than_a_holdout(downsampled, tmp_path):
    folder, rates = downsampled[0], {"negative_rate": 0.2, "held_out_negative_rate": 1}
    summary = train(folder / "train", tmp_path, base=LINEAR, holdout=0.3, test=folder / "whole", **rates)
    assert [summary[split]["observed_rate"] for split in ("valid", "test")] == pytest.approx([0.09] * 2, abs=0.015)
    with pytest.raises(InputError, match="--negative-rate is 0"):
        paceline.load(tmp_path).evaluate(folder / "whole", negative_rate=0)
