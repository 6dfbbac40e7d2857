"""Regression, SCAFFOLD, early stopping, --from and fine-tuning, against plain references."""

import numpy as np
import pandas
import pytest
from federating import patients, saved, simulate
from support import arrays, assert_close, assert_same_bits, json_lines

import paceline
from paceline.cli.main import paceline as command_line
from paceline.federated.participant import Participant
from paceline.federated.rounds import Round


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Three sites whose stays follow age, each with a slope of its own."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("sites")
    for number, (count, slope) in enumerate([(40, 1.0), (60, 3.0), (100, -0.5)]):
        age = rng.normal(40 + 10 * number, 5 + 4 * number, count).round(1)
        saved(folder / f"{number}.csv", pandas.DataFrame({"age": age, "stay": (500 + slope * age).round(2)}))
    return folder


def pooled(folder):
    return pandas.concat([*map(pandas.read_csv, sorted(folder.iterdir()))])


STAY = {"task": "regression", "batch": 100}


@pytest.mark.parametrize("is_fused", [True, False])
def test_regression_reaches_least_squares_and_sites_add_up_its_figures(rows, tmp_path, monkeypatch, is_fused):
    monkeypatch.setattr(Participant, "is_fused", staticmethod(lambda *_: is_fused))
    table, summary = pooled(rows), simulate(rows, tmp_path / "run", lr=0.9, rounds=6, test=rows, **STAY)
    best = np.polyval(np.polyfit(table["age"], table["stay"], 1), table["age"])
    np.testing.assert_allclose(paceline.load(tmp_path / "run").predict(table), best, atol=1e-2)
    assert summary["test"]["rmse"] == pytest.approx(np.std(best - table["stay"]), rel=1e-5)
    assert json_lines(tmp_path / "run/metrics.jsonl")[-1]["rmse"] == summary["test"]["rmse"]


def test_fine_tuning_gains_where_sites_differ_and_their_figures_add_up(rows, tmp_path):
    summary = simulate(rows, tmp_path, lr=0.2, holdout=0.25, fine_tune=300, **STAY)
    before = [each["before"] for each in summary["fine_tuned"]]
    assert all(each["gain"]["rmse"] > each["before"]["rmse"] / 2 for each in summary["fine_tuned"])
    counts = [each["rows"] for each in before]
    assert summary["valid"]["rows"] == sum(counts) == 50
    assert summary["valid"]["mae"] == pytest.approx(np.average([each["mae"] for each in before], weights=counts))
    assert summary["valid"]["rmse"] ** 2 == pytest.approx(
        np.average([each["rmse"] ** 2 for each in before], weights=counts)
    )


@pytest.mark.parametrize("is_fused", [True, False])
def test_scaffold_equals_a_plain_loop_through_a_lost_update_and_a_restart(rows, tmp_path, monkeypatch, is_fused):
    add = Round.add_update
    monkeypatch.setattr(Participant, "is_fused", staticmethod(lambda *_: is_fused))
    monkeypatch.setattr(
        Round,
        "add_update",
        lambda own, client, update: (own.task.fields["round"], client) == (2, 1) or add(own, client, update),
    )
    simulate(rows, tmp_path, strategy="scaffold", control_weight=0.8, local_epochs=4, lr=0.1, **STAY)
    simulate(None, tmp_path, resume=True, rounds=5)
    table, counts = pooled(rows), np.array([40, 60, 100])
    scaled = ((table - table.mean()) / table.std(ddof=0)).to_numpy()
    inputs, targets = (
        np.split(each, [40, 100]) for each in (np.column_stack([scaled[:, 0], np.ones(200)]), scaled[:, 1])
    )
    weights, velocity, average, own = np.zeros(2), 0, 0, np.zeros((3, 2))
    for number in range(1, 6):
        clients, common, moves = [0, 2] if number == 2 else [0, 1, 2], counts @ own / 200, []
        for client in clients:
            local, gradients = weights, []
            for _ in range(4):
                gradients.append(inputs[client].T @ (inputs[client] @ local - targets[client]) / counts[client])
                local = local - 0.1 * (gradients[-1] + 0.8 * (common - own[client]))
            own[client] = np.mean(gradients, axis=0)
            moves.append(local - weights)
        weights = weights + (velocity := 0.5 * velocity + np.average(moves, axis=0, weights=counts[clients]))
        average = average + 11 / (number + 10) * (weights - average)
    assert_close(arrays(tmp_path), {"layers.0.weight": average[None, :1], "layers.0.bias": average[1:]}, 1e-5)


def test_patience_stops_a_run_and_keeps_its_best_round(tmp_path):
    train = patients(100, 0)
    summary = simulate(
        train, tmp_path, valid=train.assign(disease=1 - train["disease"]), clients=2, rounds=30, patience=2
    )
    assert summary["stopped_early"]
    assert summary["rounds"] == summary["final_step"] + 2 == paceline.load(tmp_path).step + 2 < 30
    with pytest.raises(paceline.InputError, match="--patience needs validation rows"):
        simulate(train, tmp_path / "none", patience=2)


def test_from_goes_on_with_the_weights_and_the_columns_of_another_run(tmp_path):
    train, common = patients(100, 0), {"clients": 1, "batch": 100}
    simulate(train, tmp_path / "whole", rounds=4, **common)
    simulate(train, tmp_path / "first", rounds=2, **common)
    simulate(train, tmp_path / "second", rounds=2, from_=tmp_path / "first", **common)
    assert_close(arrays(tmp_path / "second"), arrays(tmp_path / "whole"), 1e-7)
    simulate(patients(50, 1), tmp_path / "other", from_=tmp_path / "first", clients=2)
    assert_same_bits(*({"inputs": paceline.load(tmp_path / name).inputs(train)} for name in ("other", "first")))


def test_predict_gives_the_probability_of_each_class(tmp_path):
    table = patients(90, 0)[["weight", "disease", "smoker"]]
    simulate(table, tmp_path / "run", clients=2)
    words = [
        "predict",
        tmp_path / "run",
        saved(tmp_path / "new.csv", table),
        "--probabilities",
        "-o",
        tmp_path / "out.csv",
    ]
    command_line.main([*map(str, words)], standalone_mode=False)
    model, found = paceline.load(tmp_path / "run"), pandas.read_csv(tmp_path / "out.csv")
    odds = np.exp(model.inputs(table) @ model.arrays()["layers.0.weight"].T + model.arrays()["layers.0.bias"])
    assert list(found) == ["smoker", "smoker=current", "smoker=former", "smoker=never"]
    assert found["smoker"].tolist() == model.predict(table).tolist()
    np.testing.assert_allclose(found.iloc[:, 1:], odds / odds.sum(axis=1, keepdims=True), atol=1e-6)
    messy = saved(tmp_path / "messy.csv", ["weight,disease", "70,1", "heavy,0", "80,0"])
    assert [each is None for each in model.predict(messy, bad_rows="skip")] == [False, True, False]
