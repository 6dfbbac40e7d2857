"""The linear job against plain references, on every shape of cluster."""

import json
import math
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import support
from sklearn.metrics import log_loss, roc_auc_score
from support import SHARED, arrays, assert_close, assert_same_bits, command, json_lines, needs_real_rows, state, write

import paceline
from paceline.errors import InputError, PacelineError

train = partial(support.train, base={"job": "linear", "epochs": 1, "shuffle": False})
FTRL = {"alpha": 0.3, "beta": 0.5, "l1": 0.4, "l2": 0.2}


def examples(count, seed=0):
    rng, truth = np.random.default_rng(seed), np.random.default_rng(9).standard_normal(60)
    rows = [{int(key): round(rng.normal(), 3) for key in rng.integers(60, size=rng.integers(8))} for _ in range(count)]
    return [(int(rng.logistic() < sum(truth[key] * value for key, value in row.items())), row) for row in rows]


def libsvm(path, rows):
    return write(path, [" ".join([str(label), *(f"{k}:{v}" for k, v in row.items())]) for label, row in rows])


def gradients(rows, weight):
    total = defaultdict(float)
    for label, row in rows:
        row = row | {"intercept": 1}
        error = 1 / (1 + math.exp(-sum(weight(key) * value for key, value in row.items()))) - label
        for key, value in row.items():
            total[key] += error * value
    return total


def plain_ftrl(rows, batch, alpha, beta, l1, l2):
    z, n = defaultdict(float), defaultdict(float)

    def weight(i):
        return 0 if abs(z[i]) <= l1 else -(z[i] - math.copysign(l1, z[i])) / ((beta + n[i] ** 0.5) / alpha + l2)

    for first in range(0, len(rows), batch):
        for i, g in gradients(rows[first : first + batch], weight).items():
            z[i] += g - ((n[i] + g * g) ** 0.5 - n[i] ** 0.5) / alpha * weight(i)
            n[i] += g * g
    return as_arrays({i: weight(i) for i in z})


def plain_descent(rows, batch, rate):
    weights = defaultdict(float)
    for first in range(0, len(rows), batch):
        for key, total in gradients(own := rows[first : first + batch], weights.__getitem__).items():
            weights[key] -= rate * total / len(own)
    return as_arrays(weights)


def as_arrays(weights):
    ids = sorted(weights.keys() - {"intercept"})
    rows = np.array([[weights[key]] for key in ids])
    return {"weights.ids": np.array(ids), "weights.rows": rows, "intercept": np.array([weights["intercept"]])}


@pytest.mark.parametrize(
    ("batch", "mode"),
    [(1, {}), (7, {"threads": 2}), (128, {}), (128, {"exact": True}), (9000, {}), (128, {"shape": (3, 2)})],
    ids=str,
)
def test_ftrl_equals_a_plain_reference(tmp_path, batch, mode):
    rows = examples(5001)
    summary = train(libsvm(tmp_path / "rows", rows), tmp_path / "run", batch=batch, **FTRL | {"l1": 4}, **mode)
    expected = plain_ftrl(rows, batch, **FTRL | {"l1": 4})
    assert_close(arrays(tmp_path / "run"), expected, 2e-5)
    assert 0 < summary["nonzero_weights"] == np.count_nonzero(expected["weights.rows"]) < 60
    assert (summary["steps"], summary["rows"]) == (math.ceil(5001 / batch), 5001)
    lines = json_lines(tmp_path / "run" / "metrics.jsonl")
    assert (lines[0]["step"], lines[-1]["step"]) == (1, summary["steps"])


@pytest.mark.parametrize("mode", [{}, {"exact": True}, {"shape": (2, 2)}], ids=str)
def test_gradient_descent_equals_a_plain_reference(tmp_path, mode):
    rows = examples(1001)
    train(libsvm(tmp_path / "rows", rows), tmp_path / "run", optimizer="sgd", lr=0.7, **mode)
    assert_close(arrays(tmp_path / "run"), plain_descent(rows, 128, 0.7), 1e-6)


@pytest.mark.parametrize("optimizer", ["ftrl", "sgd"])
def test_exact_gives_the_same_bits_in_step_blocks_and_on_a_cluster(tmp_path, optimizer):
    data = write(
        tmp_path / "rows", [*libsvm(tmp_path / "rows", examples(900)).read_text().splitlines(), *["bad"] * 200]
    )
    common = {"exact": True, "shuffle": True, "epochs": 2, "bad_rows": "skip", "optimizer": optimizer, "batch": 8}
    alone = train(data, tmp_path / "alone", **common)
    train(data, tmp_path / "many", steps=30, **common)
    many = train(data, tmp_path / "many", resume=True, shape=(3, 2), **common)
    assert_same_bits(state(tmp_path / "many"), state(tmp_path / "alone"))
    assert alone["skipped_rows"] == many["skipped_rows"] == 200


def test_exact_refuses_to_overflow_in_a_step_block(tmp_path):
    with pytest.raises(PacelineError, match="exact_bits"):
        train(write(tmp_path / "rows", ["1 3:1e9"]), tmp_path / "run", exact=True)


def test_going_on_in_a_new_process_equals_one_go_even_for_weights_at_zero(tmp_path):
    first, second = libsvm(tmp_path / "a", examples(256)), libsvm(tmp_path / "b", examples(300, 1))
    train([first, second], tmp_path / "both", **FTRL)
    train(first, tmp_path / "first", **FTRL)
    assert np.count_nonzero(arrays(tmp_path / "first")["weights.rows"] == 0) > 0
    options = ["--epochs", 1, "--no-shuffle", "--from", tmp_path / "first"]
    command("train", "linear", second, *options, "--out", tmp_path / "second")
    assert_same_bits(state(tmp_path / "second"), state(tmp_path / "both"))
    with pytest.raises(InputError, match="cannot change --optimizer from ftrl to sgd"):
        train(second, tmp_path / "other", optimizer="sgd", **{"from": tmp_path / "first"})


@pytest.mark.slow
def test_two_features_on_four_servers_equal_one_server(tmp_path):
    data = write(tmp_path / "rows", ["1 1:1", "1 1:1", "0 2:1", "0 2:1", "1", "0"] * 5)
    for servers in (1, 4):
        train(data, tmp_path / str(servers), batch=2, shape=(2, servers))
    assert_same_bits(state(tmp_path / "4"), state(tmp_path / "1"))


def test_rows_with_no_features_or_no_weight_leave_a_finite_model(tmp_path):
    summary = train(write(tmp_path / "rows", ["1 0 |a b", "-1 0 |"]), tmp_path / "run", batch=1, beta=0)
    assert not any(array.any() for name, array in arrays(tmp_path / "run").items() if name != "weights.ids")
    assert (summary["epochs"][0]["loss"], summary["nonzero_weights"]) == (None, 0)


@pytest.mark.parametrize("shape", [None, (2, 1)], ids=str)
def test_a_weight_counts_as_that_many_rows(tmp_path, shape):
    rows = [(label, "|" + "".join(f" {k}:{v}" for k, v in row.items())) for label, row in examples(90)]
    weighted = write(tmp_path / "weighted", [f"{label} {at % 3} {rest}" for at, (label, rest) in enumerate(rows)])
    repeated = write(tmp_path / "repeated", [f"{y} {rest}" for at, (y, rest) in enumerate(rows) for _ in range(at % 3)])
    one = train(weighted, tmp_path / "one", batch=30, test=weighted, shape=shape)
    other = train(repeated, tmp_path / "other", batch=30, test=repeated)
    chances = paceline.load(tmp_path / "one").predict(weighted)
    np.testing.assert_allclose(chances, paceline.load(tmp_path / "other").predict(weighted), atol=1e-6)
    assert one["epochs"][0]["loss"] == pytest.approx(other["epochs"][0]["loss"])
    given = {"y_true": [label for label, _ in rows], "sample_weight": np.arange(90) % 3}
    assert one["test"]["auc"] == pytest.approx(roc_auc_score(y_score=chances, **given))
    assert one["test"]["logloss"] == pytest.approx(log_loss(given.pop("y_true"), chances, **given))


def test_large_indices_stay_distinct(tmp_path):
    ids = [0, 2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**64 - 1]
    train(write(tmp_path / "rows", [f"{at % 2} {key}:1" for at, key in enumerate(ids)]), tmp_path / "run", shape=(1, 2))
    found = arrays(tmp_path / "run")
    assert found["weights.ids"].tolist() == ids
    assert np.sign(found["weights.rows"][:, 0]).tolist() == [-1, 1] * 3


def test_rows_to_predict_need_no_label_and_unseen_ids_weigh_nothing(tmp_path):
    train(libsvm(tmp_path / "rows", examples(500)), tmp_path / "run")
    model = paceline.load(tmp_path / "run")
    chances = model.predict(write(tmp_path / "new", ["3:2", "1 3:2", "3:2 999:5"]))
    found = model.arrays()
    expected = 1 / (1 + math.exp(-2 * found["weights.rows"][3, 0] - found["intercept"][0]))
    assert chances.tolist() == pytest.approx([expected] * 3)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"lr": 0.1}, "--alpha"),
        ({"optimizer": "sgd", "l1": 1}, "only with --optimizer ftrl"),
        ({"optimizer": "adam"}, "must be one of ftrl, sgd"),
        ({"hidden": 8}, "does not apply to linear"),
        ({"device": "cuda"}, "must be one of auto, cpu"),
        ({"job": "ctr", "alpha": 1}, "does not apply to ctr"),
        ({"format": "vw"}, "look like libsvm"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, settings, reason):
    with pytest.raises(InputError, match=reason):
        train(libsvm(tmp_path / "rows", examples(9)), tmp_path / "run", **settings)


def test_a_runs_config_repeats_it(tmp_path):
    command("train", "linear", libsvm(tmp_path / "rows", examples(500)), "--l1", 1, "--out", tmp_path / "a")
    done = command("train", "--config", tmp_path / "a" / "config.toml", "--out", tmp_path / "b")
    assert_same_bits(state(tmp_path / "b"), state(tmp_path / "a"))
    assert "Non-zero weights: " in done.stdout


def test_the_default_rate_of_gradient_descent_suits_online_learning(tmp_path):
    data = write(tmp_path / "rows", support.synthetic_lines(5000))
    assert train(data, tmp_path / "run", optimizer="sgd", batch=1)["epochs"][0]["loss"] < 0.6


@pytest.mark.parametrize(
    ("lines", "warning"), [(["1 |a:3", "0 |b"], "has a feature"), (["1 3:1", "2 3:1"], "the label 1")]
)
def test_rows_that_cannot_teach_anything_bring_a_warning(tmp_path, lines, warning):
    notices = []
    train(
        write(tmp_path / "rows", lines * 300), tmp_path / "run", bad_rows="skip", observe=lambda _, d: notices.append(d)
    )
    assert warning in notices[0]["text"]


@pytest.mark.slow
def test_the_demo_learns():
    assert json.loads(command("demo", "linear", "--rows", 10_000, "--json").stdout)["test"]["auc"] > 0.66


@needs_real_rows
def test_defaults_learn_real_rows(tmp_path):
    def test(data, held_out):
        return train(SHARED / data, tmp_path / data, test=SHARED / held_out, base={"job": "linear"})["test"]

    census = test("libsvm/a9a", "libsvm/a9a.t")
    assert census["auc"] >= 0.90
    assert census["logloss"] <= 0.328
    assert test("criteo-narrow/train.tsv", "criteo-narrow/test.tsv")["auc"] >= 0.72


@pytest.mark.parametrize("limits", [{}, {"min_count": 2, "max_age": 3, "optimizer": "sgd"}], ids=["ftrl", "limited"])
def test_workers_that_only_parse_give_the_bits_of_one_process_even_without_exact(tmp_path, limits):
    lines = libsvm(tmp_path / "rows", examples(1000)).read_text().splitlines()
    data = write(tmp_path / "rows", [*lines, "bad", "1"] * 70)
    common = {"shuffle": True, "epochs": 2, "bad_rows": "skip", "holdout": 0.01, "checkpoint_every": 400, **limits}
    alone, many = train(data, tmp_path / "alone", **common), train(data, tmp_path / "many", workers=3, **common)
    assert_same_bits(state(tmp_path / "many"), state(tmp_path / "alone"))
    for name in ("steps", "rows", "skipped_rows", "valid"):
        assert many[name] == alone[name]
    assert [each["loss"] for each in many["epochs"]] == pytest.approx([each["loss"] for each in alone["epochs"]])
    assert (many["pull_bytes"], sum(worker["rows"] for worker in many["workers"])) == (0, alone["rows"])
