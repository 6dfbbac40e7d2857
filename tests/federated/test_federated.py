"""Federated clients, rounds and simulations, against pooled training and plain loops."""

import copy
import gzip
import json
import os
import signal
import struct

import numpy as np
import pytest
import torch
from federating import simulate
from support import SHARED, arrays, assert_close, assert_same_bits, command, json_lines, write
from torch import nn
from torch.utils.data import TensorDataset

import paceline
from paceline.cli.main import paceline as command_line
from paceline.config.sources import gather
from paceline.federated import Client, fused
from paceline.federated.clipping import ClipBound, clipped
from paceline.federated.rounds import GlobalModel
from paceline.federated.run import federate
from paceline.federated.settings import FederatedSettings
from paceline.federated.splits import split_rows
from paceline.federated.synthetic import write_sites
from paceline.trainer.folder import RunFolder
from paceline.transport.message import Message

CONFIG = {"no_models": 1, "batch_size": 8, "lr": 0.1, "momentum": 0.0, "local_epochs": 2}


def points(rows=103):
    inputs = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    write_sites(folder := tmp_path_factory.mktemp("sites"), 600, 0, 3)
    return folder


def test_a_clients_threshold_is_numpys_percentile_of_all_its_norms_across_rounds_and_restarts():
    model, config = nn.Linear(4, 2), CONFIG | {"percentile": 30}
    before, client = copy.deepcopy(model.state_dict()), Client(config, model, points(), 0)
    first = client.local_train(model)
    (restarted := Client(config, model, points(), 0)).load_state_dict(client.state_dict())
    results = [each.local_train(model) for each in (client, restarted)]
    assert len(client.grad_norms) == 2 * 2 * 13
    assert first.threshold == np.percentile(client.grad_norms[:26], 30)
    assert results[0].threshold == results[1].threshold == np.percentile(client.grad_norms, 30)
    assert results[0].epochs[1]["mean_norm"] == pytest.approx(np.mean(client.grad_norms[-13:]))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_shares_leave_no_row_out_and_one_full_batch_step_is_pooled_training():
    model, config = nn.Linear(4, 2), CONFIG | {"no_models": 5, "batch_size": 103, "local_epochs": 1}
    results = [Client(config, model, points(), number).local_train(model) for number in range(5)]
    nn.functional.cross_entropy(model(points().tensors[0]), points().tensors[1]).backward()
    assert sum(each.rows for each in results) == 103
    mean = sum(each.update["weight"] * each.rows / 103 for each in results)
    torch.testing.assert_close(mean, -0.1 * model.weight.grad, rtol=0, atol=1e-6)
    with pytest.raises(paceline.InputError, match="from 0 to no_models - 1"):
        Client(config, model, points(), 5)


def test_momentum_and_the_proximal_term_match_torchs_sgd():
    model, (inputs, labels) = nn.Linear(4, 2), points().tensors
    config = CONFIG | {"batch_size": 103, "local_epochs": 5, "momentum": 0.8, "proximal": 0.5}
    update, plain = Client(config, model, points(), 0).local_train(model).update, copy.deepcopy(model)
    optimiser = torch.optim.SGD(plain.parameters(), 0.1, 0.8)
    for _ in range(5):
        optimiser.zero_grad()
        pull = sum(
            (one - other.detach()).square().sum()
            for one, other in zip(plain.parameters(), model.parameters(), strict=True)
        )
        (nn.functional.cross_entropy(plain(inputs), labels) + 0.25 * pull).backward()
        optimiser.step()
    torch.testing.assert_close(model.weight + update["weight"], plain.weight)


def test_percentile_clipping_rescues_a_run_with_spikes_and_no_nan_reaches_the_history():
    inputs, labels = points(400).tensors
    spiky, wrong, losses = inputs.clone(), labels.clone(), []
    spiky[::57] *= 3000
    wrong[::57], spiky[5] = 1 - wrong[::57], torch.nan
    for percentile in (None, 50):
        torch.manual_seed(0)
        client = Client(CONFIG | {"percentile": percentile}, model := nn.Linear(4, 2), TensorDataset(spiky, wrong), 0)
        update = client.local_train(model).update
        model.load_state_dict({name: each + update[name] for name, each in model.state_dict().items()})
        losses.append(nn.functional.cross_entropy(model(inputs), labels).item())
        assert np.isfinite(client.grad_norms).sum() == len(client.grad_norms) == 98
    assert losses[1] < 0.4 < 10 < losses[0]


@pytest.mark.parametrize(("widths", "batch"), [((5, 3), 1), ((37, 90, 26, 4), 10), ((9, 30, 2), 100)])
def test_the_fused_epoch_equals_a_plain_loop(widths, batch):
    torch.manual_seed(0)
    layers, inputs, labels = (
        nn.ModuleList(map(nn.Linear, widths, widths[1:])),
        torch.randn(203, widths[0]),
        torch.randint(widths[-1], (203,)),
    )
    order, values = (
        np.random.default_rng(0).permutation(203),
        {f"layers.{name}": each.numpy().copy() for name, each in layers.state_dict().items()},
    )
    found, _ = fused.train(values, inputs.numpy(), labels.numpy(), [order], batch, 0.05)
    net = nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU())][:-1])
    for rows in torch.from_numpy(order).split(batch):
        net.zero_grad()
        nn.functional.cross_entropy(net(inputs[rows]), labels[rows]).backward()
        for each in net.parameters():
            each.data -= 0.05 * each.grad
    assert_close(found, {f"layers.{name}": each.numpy() for name, each in layers.state_dict().items()}, 1e-5)


def test_clipping_is_by_the_norm_over_all_tensors_and_leaves_zero_alone():
    found, within = clipped({"a": np.array([3.0]), "b": np.array([0, 4.0])}, 1)
    assert (found["a"][0], found["b"][1], within) == (pytest.approx(0.6), pytest.approx(0.8), False)
    assert clipped({"a": np.zeros(1)}, 1) == ({"a": 0}, True)


@pytest.mark.parametrize(("first", "quantile"), [(0.01, 0.5), (10_000, 0.5), (1, 0.9)])
def test_an_adaptive_bound_settles_at_its_quantile_from_either_side(first, quantile):
    bound, norms = ClipBound(first, quantile), np.arange(1, 101)
    for _ in range(300):
        bound.adapt(int((norms <= bound.value).sum()), 100, 100)
    assert bound.value == pytest.approx(100 * quantile, abs=1.5)


def model_of(rows, **settings):
    values = {
        "w": np.zeros(2, np.float32),
        "mean": np.zeros(1, np.float32),
        "var": np.ones(1, np.float32),
        "count": np.array(0),
    }
    given = FederatedSettings(job="federated", clients=len(rows), per_round=len(rows), **settings)
    return GlobalModel(given, values, ["mean", "var", "count"], rows, None)


def update_of(attempt=1, **changes):
    tensors = {"w": [1, 1], "mean": [0], "var": [-0.999], "count": 2} | changes
    return Message("update", {"attempt": attempt}, {name: np.array(each, np.float32) for name, each in tensors.items()})


@pytest.mark.parametrize(("strategy", "weight"), [("fedavg", 4), ("median", 3), ("fedadam", 5 * 0.4 / 0.401)])
def test_buffers_are_plain_means_under_every_strategy(strategy, weight):
    state = model_of([10, 30], strategy=strategy, server_lr=5)
    (round := state.begin(1, 1)).add_update(0, update_of())
    round.add_update(1, update_of(w=[5, 5], mean=[4], count=5))
    state.finish(round)
    assert_close(
        state.values,
        {"w": np.full(2, weight), "mean": np.array([3]), "var": np.array([0.001]), "count": np.array(4)},
        1e-5,
    )
    assert state.values["count"].dtype == np.int64
    assert list(model_of([10], buffers="local").begin(1, 1).shapes) == ["w"]


def test_bad_updates_are_set_aside_and_a_round_without_quorum_or_rows_changes_nothing():
    state = model_of([1, 1, 1, 1], quorum=2, clip="adaptive:0.5")
    round = state.begin(1, 1)
    for client, update in [
        (0, update_of()),
        (0, update_of()),
        (1, update_of(0)),
        (2, update_of(w=[1])),
        (3, update_of(w=[1, np.nan])),
    ]:
        round.add_update(client, update)
    assert round.rejected == [(0, "repeated"), (1, "late"), (2, "wrongly shaped"), (3, "not finite")]
    empty = model_of([0, 0])
    assert state.finish(round) == empty.finish(empty.begin(1, 1)) == {"applied": False}
    assert (state.values["w"].tolist(), empty.values["w"].tolist(), state.bound.value) == ([0, 0], [0, 0], 0.1)


def test_the_order_of_arrival_changes_no_bit():
    draws, results = np.random.default_rng(0), set()
    updates = [update_of(w=[each, 1]) for each in (1e30, 1.0, -1e30, 3.0, 1e-3)]
    for _ in range(20):
        round = (state := model_of([7] * 5)).begin(1, 1)
        for client in draws.permutation(5).tolist():
            round.add_update(client, updates[client])
        state.finish(round)
        results.add(state.values["w"].tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("how", "most"), [("iid", 10), ("shards", 2), ("dirichlet:0.01", 4)])
def test_a_split_gives_each_row_to_one_client_and_keeps_groups_whole(how, most):
    labels = np.arange(2000) // 2 % 10
    for groups in (None, np.arange(2000) // 2):
        shares = split_rows(how, labels, 10, 0, groups)
        assert sorted(np.concatenate(shares)) == list(range(2000))
        assert np.median([len(set(labels[each])) for each in shares]) <= most
    assert all(len(set(each // 2)) * 2 == len(each) for each in shares)


def test_one_full_batch_round_equals_pooled_training_with_pooled_scaling(sites, tmp_path):
    common = {"rounds": 1, "batch": 600, "model": "mlp", "hidden": 7, "ignore": "patient", "lr": 0.5}
    simulate(sites, tmp_path / "three", **common)
    simulate(sites, tmp_path / "pooled", clients=1, **common)
    assert_close(arrays(tmp_path / "three"), arrays(tmp_path / "pooled"), 1e-6)
    assert np.abs(arrays(tmp_path / "pooled")["layers.0.bias"]).max() > 1e-3


@pytest.mark.slow
def test_workers_and_a_stop_give_the_same_bits_with_norms_residuals_and_adams_state(sites, tmp_path):
    common = {"clip": "percentile:50", "compress": "topk:0.3", "strategy": "fedadam", "per_round": 2, "exact": True}
    summary = simulate(sites, tmp_path / "alone", rounds=5, **common)
    simulate(sites, tmp_path / "many", workers=2, **common)
    paceline.train("federated", out=tmp_path / "many", resume=True, rounds=5, compress="topk:0.3", quiet=True)
    assert_same_bits(arrays(tmp_path / "many"), arrays(tmp_path / "alone"))
    assert "epsilon" not in summary
    assert '"threshold": 0.' in (tmp_path / "alone/logs/coordinator0.log").read_text()


def test_a_stop_changes_no_bit_with_norms_residuals_and_adams_state(sites, tmp_path):
    common = {"clip": "percentile:50", "compress": "topk:0.3", "strategy": "fedadam", "per_round": 2, "batch": 100}
    simulate(sites, tmp_path / "whole", rounds=4, ignore="patient", **common)
    simulate(sites, tmp_path / "stopped", rounds=2, ignore="patient", **common)
    simulate(None, tmp_path / "stopped", resume=True, rounds=4, compress="topk:0.3")
    assert_same_bits(arrays(tmp_path / "stopped"), arrays(tmp_path / "whole"))


@pytest.mark.slow
def test_a_worker_that_is_killed_is_restarted_and_changes_no_bit(sites, tmp_path):
    def kill_after_round_one(kind, details):
        if kind == "metrics" and details["round"] == 1:
            os.kill(RunFolder(tmp_path / "many").processes()[-1]["pid"], signal.SIGKILL)

    given = gather({"job": "federated", "data": sites, "rounds": 3, "threads": 1, "workers": 2, "compress": "int8"})
    assert federate(given, tmp_path / "many", resume=False, observe=kill_after_round_one)["recoveries"] == 1
    simulate(sites, tmp_path / "alone", compress="int8")
    assert_same_bits(arrays(tmp_path / "many"), arrays(tmp_path / "alone"))


def test_images_train_score_and_predict_classes(tmp_path, capsys):
    (folder := tmp_path / "images").mkdir()
    for name, count in (("train", 240), ("t10k", 30)):
        labels = (np.arange(count) % 3).astype(np.uint8)
        pixels = np.repeat(np.eye(3, 4, dtype=np.uint8)[labels] * 255, 4, axis=1)
        (folder / f"{name}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4I", 0x803, count, 4, 4) + pixels.tobytes())
        )
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels.tobytes())
    for model in ("mlp", "cnn"):
        summary = simulate(folder, tmp_path / model, clients=2, rounds=4, model=model)
        assert summary["test"] == paceline.load(tmp_path / model).evaluate(folder)
        assert paceline.load(tmp_path / model).predict(folder).tolist() == labels.tolist()
    assert [(line["round"], line["accuracy"]) for line in json_lines(tmp_path / "mlp/metrics.jsonl")][-1] == (4, 1.0)
    command_line.main(["predict", str(tmp_path / "mlp"), str(folder)], standalone_mode=False)
    assert capsys.readouterr().out.split()[:3] == ["0", "1", "2"]


def test_a_client_warns_of_a_misspelt_key_and_of_taking_no_step(caplog):
    model, broken = nn.Linear(4, 2), TensorDataset(torch.full((9, 4), torch.nan), torch.zeros(9).long())
    caplog.set_level("WARNING")
    Client(CONFIG | {"global_epochs": 3}, model, points(), 0).local_train(model)
    assert not caplog.text
    Client(CONFIG | {"percentil": 90}, model, broken, 0).local_train(model)
    assert "meant to be 'percentile'" in caplog.text
    assert "took no step" in caplog.text


def test_new_rows_are_scaled_as_in_training_whatever_else_their_file_has(tmp_path):
    simulate(write(tmp_path / "rows.csv", ["age,label", "10,0", "30,1"]), tmp_path / "run", clients=1)
    new = write(tmp_path / "new.csv", ["name,age", "a,40", "b,"])
    assert paceline.load(tmp_path / "run").inputs(new).tolist() == [[2.0], [0.0]]


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["age,label", "1,0"], "has the column 'cholesterol', and .* does not"),
        (["patient,age,pressure,cholesterol,glucose,pulse,died", "p,1,1,1,1,1,0"], "The label is 'label' in .*'died'"),
        (["patient,age,pressure,chol,glucose,pulse,label", "p,1,1,1,1,1,0"], "'chol'.*--rename"),
        (
            ["patient,age,pressure,cholesterol,glucose,pulse,label", "p,old,1,1,1,1,0"],
            "'age' holds numbers in site-000, and text in other",
        ),
        (
            ["patient,age,pressure,cholesterol,glucose,pulse,label", "p,1,1,1,1,1,"],
            "line 2: the label 'label' is missing",
        ),
        (["patient,age,pressure,cholesterol,glucose,pulse,label", "p,1,1,1,1,1,yes"], "other has the labels yes"),
        (["age,label", "1,0", "2,1", "1O,1"], "line 4: age is '1O', among numbers"),
    ],
)
def test_tables_that_do_not_fit_are_refused_by_name(sites, tmp_path, lines, said):
    with pytest.raises(paceline.InputError, match=said):
        simulate([sites, write(tmp_path / "other.csv", lines)], tmp_path / "run")


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "fashion-mnist").is_dir(), reason="../shared/data is absent")
def test_the_fedavg_papers_setting_learns_real_images(tmp_path):
    options = ["--clients", 100, "--per-round", 10, "--batch", 10, "--out", tmp_path, "--json"]
    summary = json.loads(command("train", "federated", SHARED / "fashion-mnist", *options).stdout)
    assert summary["rounds"] == 50
    assert summary["test"]["accuracy"] >= 0.83


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "heart").is_dir(), reason="../shared/data is absent")
def test_four_real_hospitals_learn_under_privacy_with_no_scaling_given(tmp_path):
    budget = {"epsilon": 8, "delta": 1e-5, "privacy_unit": "row", "rounds": 50}
    assert simulate(SHARED / "heart/train", tmp_path, test=SHARED / "heart/test.csv", **budget)["test"]["auc"] >= 0.8


@pytest.mark.skipif(not (SHARED / "heart").is_dir(), reason="../shared/data is absent")
@pytest.mark.slow
def test_four_real_hospitals_come_within_two_points_of_pooling(tmp_path):
    data = [SHARED / "heart/train", "--test", SHARED / "heart/test.csv"]
    compared = json.loads(command("train", "federated", *data, "--compare", "--out", tmp_path, "--json").stdout)[
        "compare"
    ]
    assert compared["federated"]["accuracy"] >= compared["pooled"]["accuracy"] - 0.02
    assert compared["federated"]["accuracy"] > max(each["alone"]["accuracy"] for each in compared["sites"])
