"""Each objective against its definition in PyTorch, and its figures against scikit-learn."""

import json

import numpy as np
import pytest
import torch
from sklearn import metrics

from paceline.cluster.messages import read_scores, scores_message
from paceline.metrics.evaluation import evaluate
from paceline.metrics.heads import Head, Heads
from paceline.metrics.nearest import top_k
from paceline.metrics.objectives import BINARY, MULTICLASS, MULTILABEL, Regression
from paceline.metrics.registry import objective_from
from paceline.metrics.scores import Scores

ROWS, STARS = 300, Regression(3.5, 1.2)
HEADS = Heads((Head("liked", BINARY), Head("kind", MULTICLASS, 3, 0.5), Head("stars", STARS, weight=2.0)))


def example(name):
    rng = np.random.default_rng(0)
    coins, stars, kinds = rng.integers(2, size=(ROWS, 4)), rng.normal(3.5, 1.2, ROWS), rng.integers(3, size=ROWS)
    together = np.where(rng.random((ROWS, 3)) < 0.3, np.nan, np.stack([coins[:, 0], kinds, stars], 1))
    objective, width, labels = {
        "soft": (BINARY, (), rng.random(ROWS).round(1)),
        "regression": (STARS, (), stars),
        "multilabel": (MULTILABEL, (4,), coins),
        "heads": (HEADS, (5,), together),
    }[name]
    logits, weights = rng.standard_normal((ROWS, *width), np.float32), rng.random(ROWS, np.float32)
    return Scores(objective, logits, labels.astype(np.float32), 0, weights)


@pytest.mark.parametrize("name", ["soft", "regression", "multilabel", "heads"])
def test_losses_and_gradients_are_those_of_the_definition_and_scores_survive_a_message(name):
    scores = example(name)
    objective, logits = scores.objective, torch.tensor(scores.logits, requires_grad=True)
    total, count = objective.loss(logits, torch.tensor(scores.labels), torch.tensor(scores.weights))
    total.backward()
    assert (scores.loss(), count) == (pytest.approx(total.item(), rel=1e-5), ROWS)
    gradient = objective.gradient(scores.logits, scores.labels, scores.weights)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-5)
    assert objective_from(json.loads(json.dumps(objective.described()))) == objective
    assert evaluate([read_scores(scores_message(scores))]) == evaluate([scores])


def test_each_head_is_measured_on_the_rows_that_have_its_label():
    scores = example("heads")
    found = evaluate([scores.rows(slice(100)), scores.rows(slice(100, None))])
    liked, kind, stars = (~np.isnan(each) for each in scores.labels.T)
    assert [each["rows"] for each in found["labels"].values()] == [liked.sum(), kind.sum(), stars.sum()]
    area = metrics.roc_auc_score(scores.labels[liked, 0], scores.logits[liked, 0], sample_weight=scores.weights[liked])
    right = scores.logits[kind, 1:4].argmax(1) == scores.labels[kind, 1]
    pair, weights = (scores.labels[stars, 2], 3.5 + 1.2 * scores.logits[stars, 4]), scores.weights[stars]
    assert found["labels"]["liked"]["auc"] == pytest.approx(area)
    assert found["labels"]["kind"]["accuracy"] == pytest.approx(np.average(right, weights=scores.weights[kind]))
    assert found["labels"]["stars"]["rmse"] == pytest.approx(
        metrics.root_mean_squared_error(*pair, sample_weight=weights)
    )
    assert found["labels"]["stars"]["mae"] == pytest.approx(metrics.mean_absolute_error(*pair, sample_weight=weights))
    assert found["loss"] == pytest.approx(scores.loss() / scores.weight())


def test_a_soft_label_counts_as_that_share_of_positive_rows():
    logits = np.float32([-1, 0, 2])
    soft = evaluate([Scores(BINARY, logits, np.float32([0.25, 0.75, 0.5]))])
    hard = evaluate([Scores(BINARY, logits.repeat(4), np.float32([1, 0, 0, 0, 1, 1, 1, 0, 1, 1, 0, 0]))])
    assert soft["rows"] == 3
    for name in ("auc", "logloss", "observed_rate", "predicted_rate"):
        assert soft[name] == pytest.approx(hard[name])


def test_multilabel_figures_are_micro_f1_and_the_mean_auc():
    scores = example("multilabel")
    found = evaluate([Scores(MULTILABEL, scores.logits, scores.labels)])
    assert found["f1"] == pytest.approx(metrics.f1_score(scores.labels, scores.logits > 0, average="micro"))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(scores.labels, scores.logits))


@pytest.mark.parametrize(("items", "k"), [(0, 3), (5, 9), (9000, 1), (9000, 50)])
def test_top_k_is_the_start_of_a_stable_sort(items, k):
    rng = np.random.default_rng(items)
    queries, vectors = (rng.integers(-3, 4, (rows, 3)).astype(np.float32) for rows in (260, items))  # Many ties.
    places, scores = top_k(queries, vectors, k)
    products = queries @ vectors.T
    np.testing.assert_array_equal(places, np.argsort(-products, 1, kind="stable")[:, :k])
    np.testing.assert_array_equal(scores, np.take_along_axis(products, places, 1))
