"""Each job on the stand-in for a GPU, against the CPU; and what crosses in a step. `test_gpu.py` runs these."""

from collections import Counter
from dataclasses import replace

import graphs
import numpy as np
import own_jobs
import pytest
import shop
import stand_in_gpu
import torch
from loop_script import Training
from plain import as_arrays, gap
from support import ROOT, arrays, assert_close, assert_same_bits, state, train, write
from torch import nn

import paceline
from paceline.arrays import on_host
from paceline.embedding.rules import SGD, Adagrad, Adam, Momentum
from paceline.errors import PacelineError
from paceline.gpu import upload
from paceline.jobs import BUILT_IN, Entry
from paceline.models.layers.dropout import drop
from paceline.models.layers.modules import dropped
from paceline.ps.device_optimiser import DeviceOptimiser
from paceline.ps.layout import Layout, ModelSpec, Part
from paceline.ps.optimiser import RuleOptimiser
from paceline.trainer.batch import RowGradients
from paceline.trainer.device_sums import DeviceSum
from paceline.trainer.gradient_sums import GradientSum

GPU, slow = f"{stand_in_gpu.NAME}:0", pytest.mark.slow
OWN = {"batch": 20, "shuffle": False, "quiet": True, "threads": 1}


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    torch.use_deterministic_algorithms(False)


def crossing(run):
    before = Counter(stand_in_gpu.crossed)
    run()
    return stand_in_gpu.crossed - before


def in_a_step(run):
    """Return the bytes that a step adds, by way. `run` is given a count of steps."""
    few, more = (crossing(lambda steps=steps: run(steps)) for steps in (2, 5))
    return Counter({way: (more[way] - few[way]) / 3 for way in more})


def test_the_stand_in_refuses_what_a_gpu_refuses_and_counts_what_crosses():
    here = torch.ones(3, device=GPU)
    with pytest.raises(RuntimeError, match="same device"):
        here + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        here.numpy()
    moves = crossing(lambda: (torch.ones(2).to(GPU), upload(np.ones(5, np.float32), GPU), here.cpu(), here[0].item()))
    assert moves == {"pageable": 8, "pinned": 20, "down": 16}


@pytest.mark.parametrize("rule", [SGD(0.1), Momentum(0.1), Adagrad(0.1), Adam(0.01)], ids=str)
@pytest.mark.parametrize("bits", [None, 30])
def test_a_step_has_the_bits_of_the_cpus(rule, bits):
    random, shapes = np.random.default_rng(0), {"a": (7, 11), "b": (3,), "c": (130,)}
    layout = Layout(ModelSpec(shapes, {}, rule, bits, decays={"a": 0.03, "c": 0.0}), 1)
    plain, device = RuleOptimiser(layout, 0), DeviceOptimiser(layout, 0, GPU)
    first = {(name, 0): random.standard_normal((1, np.prod(shape)), np.float32) for name, shape in shapes.items()}
    for each in (plain, device):
        each.load(Part(first, {}))
    for step in range(1, 7):
        sizes = {
            name: random.standard_normal(shape) * 10.0 ** random.integers(-20, 2, shape)
            for name, shape in shapes.items()
        }
        sums = {name: (each * 2.0 ** (bits or 0)).astype(layout.spec.gradient_dtype) for name, each in sizes.items()}
        plain.step_dense(sums, scale := 2.0 ** -(bits or 0) / 37, 1.0, step)
        device.step_dense(
            {name: upload(each, GPU) for name, each in sums.items()} if step % 2 else sums, scale, 1.0, step
        )
    assert_same_bits(next(device.parts()).dense, next(plain.parts()).dense)


def test_fixed_point_sums_have_the_bits_of_the_cpus_and_its_limit():
    random, plain, device = np.random.default_rng(0), GradientSum("t", 30, (9, 4)), DeviceSum("t", 30, (9, 4))
    for _ in range(3):
        values = (random.integers(-99, 99, (50, 4)) * 2.0 ** random.integers(-33, 3, (50, 4))).astype(np.float32)
        plain.add(terms := RowGradients(random.integers(9, size=50), values))
        device.add(RowGradients(*(upload(each, GPU) for each in terms)))
    np.testing.assert_array_equal(on_host(device.total), plain.total)
    for bad in (np.nan, 2.0**21):
        (total := DeviceSum("t", 30, None)).add(torch.tensor([bad], device=GPU))
        with pytest.raises(PacelineError, match="gradient of t is beyond"):
            _ = total.total


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_draws_as_the_cpu_does(rate):
    values, rows, key = (
        np.random.default_rng(0).standard_normal((40, 70), np.float32),
        np.arange(40) * 977,
        np.uint64(2**63 + 5),
    )
    found = on_host(dropped(upload(values, GPU), rows, key, rate))
    drop(values, rows, key, rate)
    np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "deepfm", "dropout": 0.3, "embedding_l2": 0.01, "holdout": 0.1},
        pytest.param({"model": "dcn", "optimizer": "adagrad"}, marks=slow),
        pytest.param({"optimizer": "sgd", "exact": True, "min_count": 2}, marks=slow),
    ],
    ids=str,
)
def test_a_click_model_is_the_cpus(rows, tmp_path, settings):
    summaries = [train(rows, tmp_path / each, device=each, **settings) for each in ("cpu", "cuda")]
    states = [state(tmp_path / each) for each in ("cuda", "cpu")]
    for each in states if "optimizer" not in settings else ():
        # Adagrad's sums of squares reach hundreds, where float32's own steps are larger. The rule uses their roots.
        each["embedding.rows"][:, 1] **= 0.5
    assert_close(*states, 2e-5)
    if "holdout" in settings:
        assert summaries[0]["valid"]["logloss"] == pytest.approx(summaries[1]["valid"]["logloss"], abs=1e-5)


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("retrieval", {"hidden": 8, "dropout": 0.2, "embedding_l2": 0.01}),
        ("ctr", shop.SEVERAL | {"model": "din", "sequence": "history:item"}),
        ("ctr", shop.SEVERAL | {"model": "mmoe", "dropout": 0.2}),
        ("ctr", shop.SEVERAL | {"model": "model.py"}),
    ],
    ids=str,
)
@slow
def test_a_recommender_is_the_cpus(shop_log, tmp_path, monkeypatch, job, settings):
    monkeypatch.chdir(write(tmp_path / "model.py", [shop.TOWER]).parent)
    given = [shop.settings_for(job, **settings, device=each, holdout=0.1, steps=8) for each in ("cpu", "cuda")]
    summaries = [paceline.train(job, shop_log, out=tmp_path / each["device"], quiet=True, **each) for each in given]
    assert_close(arrays(tmp_path / "cuda"), arrays(tmp_path / "cpu"), 2e-5)
    assert summaries[0]["valid"]["loss"] == pytest.approx(summaries[1]["valid"]["loss"], abs=1e-4)


@slow
def test_a_job_from_outside_is_the_cpus(rows, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "fwfm")
    monkeypatch.setitem(BUILT_IN, "fwfm", Entry("paceline_fwfm:FwfmJob", "paceline_fwfm:FwfmSettings"))
    for each in ("cpu", "cuda"):
        train(rows, tmp_path / each, base={"job": "fwfm", "batch": 100, "epochs": 1}, device=each)
    assert_close(state(tmp_path / "cuda"), state(tmp_path / "cpu"), 2e-5)


@pytest.mark.parametrize(
    "more", [{}, pytest.param({"exact": True, "grain": 10, "dropout": 0.2, "precision": "bf16"}, marks=slow)], ids=str
)
def test_a_click_step_moves_its_rows_alone_and_resumes_with_the_same_bits(rows, tmp_path, more):
    settings = {"hidden": (400, 400), "batch": 20, "device": "cuda", **more}
    moved = in_a_step(lambda steps: train(rows, tmp_path / str(steps), steps=steps, **settings))
    features = 20 * 39  # Each has at most one row of the table, of 4 values, and 14 bytes of its own.
    assert moved["pageable"] == 0
    assert 0 < moved["pinned"] < features * (16 + 14) + 2000
    assert 0 < moved["down"] < features * (32 if more else 16) + 200  # The dense tensors have 900,000 bytes.
    train(rows, tmp_path / "2", resume=True, steps=5, **settings)
    assert_same_bits(state(tmp_path / "2"), state(tmp_path / "5"))


@pytest.mark.parametrize(
    ("is_sparse", "settings"),
    [
        (False, {"aggregator": "mean"}),
        pytest.param(True, {"aggregator": "maxpool", "exact": True, "epochs": 1}, marks=slow),
        pytest.param(True, {"aggregator": "mean"}, marks=slow),
        pytest.param(False, {"aggregator": "meanpool", "half_features": True}, marks=slow),
        pytest.param(False, {"aggregator": "maxpool", "exact": True, "input_dropout": 0.2}, marks=slow),
        pytest.param(False, {"aggregator": "lstm", "validation": "sampled"}, marks=slow),
    ],
    ids=str,
)
def test_a_graph_model_is_the_cpus(tmp_path, is_sparse, settings):
    graphs.awkward(tmp_path / "graph", is_sparse=is_sparse)
    found = [
        graphs.train(tmp_path / "graph", tmp_path / each, device=each, optimizer="sgd", **settings)
        for each in ("cpu", "cuda")
    ]
    assert_close(state(tmp_path / "cuda"), state(tmp_path / "cpu"), 1e-5)
    assert found[0]["test"]["logloss"] == pytest.approx(found[1]["test"]["logloss"], abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "link", "edge_weight": "w", "symmetric": False},
        {"task": "link", "model": "gat", "exact": True, "grain": 20},
        {"model": "sage", "edge_weight": "w", "input_dropout": 0.2, "symmetric": True},
        {"task": "link", "model": "layers.py"},
    ],
    ids=str,
)
@slow
def test_a_typed_graphs_model_is_the_cpus(tmp_path, monkeypatch, settings):
    graphs.shop(tmp_path / "graph")
    monkeypatch.chdir(tmp_path)
    layers = "[GCNConv(shape.inputs, 8), SAGEConv(8, shape.outputs)]"
    (tmp_path / "layers.py").write_text(f"from torch_geometric.nn.conv import *\nmodel = lambda shape: {layers}\n")
    settings = settings | {
        "typed": True,
        "embedding_dim": 6,
        "optimizer": "sgd",
        "lr": 0.05,
        "steps": 2,
        "holdout": 0.2,
    }
    found = [graphs.train(tmp_path / "graph", tmp_path / each, device=each, **settings) for each in ("cpu", "cuda")]
    assert_close(state(tmp_path / "cuda"), state(tmp_path / "cpu"), 1e-5)
    assert found[0]["valid"] == pytest.approx(found[1]["valid"], abs=1e-4)


@pytest.mark.parametrize("fits", [True, pytest.param(False, marks=slow)])
@slow
def test_a_graph_step_moves_numbers_of_nodes_if_the_features_fit_and_else_their_rows(tmp_path, monkeypatch, fits):
    graphs.awkward(folder := tmp_path / "graph", 400)
    np.save(folder / "features.npy", np.random.default_rng(0).standard_normal((400, 300), np.float32))
    monkeypatch.setenv("STAND_IN_BYTES", str(1 << 30 if fits else 1000))
    settings = {"hidden": 200, "batch": 10, "device": "cuda", "prefetch": False}
    moved, nodes = in_a_step(lambda steps: graphs.train(folder, tmp_path / str(steps), steps=steps, **settings)), 10 * 5
    assert moved["pageable"] == 0
    assert (0 if fits else 10 * 2400) < moved["pinned"] < nodes * (64 if fits else 2500)
    assert moved["down"] == 10 * 3 * 4  # the logits


@pytest.mark.parametrize(
    "more",
    [{}, pytest.param({"exact": True, "grain": 5}, marks=slow), pytest.param({"micro_batch": 8}, marks=slow)],
    ids=str,
)
def test_a_users_model_is_a_plain_loops(tmp_path, more):
    paceline.train(own_jobs.elaborate(), out=tmp_path, device="cuda", steps=8, **OWN, **more)
    assert_close(own_jobs.comparable(arrays(tmp_path)), own_jobs.plain_loop(own_jobs.elaborate(), 8), 1e-5)


def wide(norm=nn.Identity, dtype=torch.float32):
    def model():
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 900), norm(900), nn.Dropout(0.5), nn.Linear(900, 2)).to(dtype)

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0].to(dtype)).float(), batch[2])

    return own_jobs.job(model, loss=loss, optimizer=torch.optim.Adam, clip_norm=0.5)


@pytest.mark.parametrize(
    ("job", "more"),
    [
        (wide(nn.BatchNorm1d), {"skip_non_finite": True}),
        pytest.param(wide(dtype=torch.bfloat16), {"micro_batch": 8}, marks=slow),
        pytest.param(replace(wide(), clip_norm=None), {"exact": True}, marks=slow),
    ],
    ids=["batch norm", "bfloat16", "exact"],
)
def test_a_users_step_moves_its_batch_alone_and_draws_alike_when_resumed(tmp_path, job, more):
    def run(steps, out=None, **resume):
        paceline.train(job, out=tmp_path / str(out or steps), device="cuda", steps=steps, **OWN, **more, **resume)

    moved = in_a_step(run)
    assert (moved["pageable"], moved["pinned"]) == (0, 20 * (36 * 4 + 4 * 8 + 8))
    assert 0 < moved["down"] < 200
    run(5, out=2, resume=True)
    assert_same_bits(arrays(tmp_path / "2"), arrays(tmp_path / "5"))


@pytest.mark.parametrize("kind", ["gan", pytest.param("gather", marks=slow)])
def test_a_users_loop_is_a_plain_one(tmp_path, kind):
    training = Training(kind)
    for each in (training.model, training.average):
        each.to(GPU)
    with training.loop(tmp_path, quiet=True, steps=6) as loop:
        for batch in loop:
            training.body(batch, loop.step)
    assert_close(
        as_arrays({name: each.cpu() for name, each in training.held().items()}),
        as_arrays(Training(kind).plainly(6)),
        2e-5,
    )


@pytest.fixture
def table(tmp_path):
    values = np.random.default_rng(0).standard_normal((120, 5))
    return write(
        tmp_path / "rows.csv", ["a,b,c,d,e,label", *(f"{','.join(map(str, row))},{int(row[0] > 0)}" for row in values)]
    )


def federate(table, out, **settings):
    given = {"label": "label", "model": "mlp", "hidden": 300, "clients": 2, "rounds": 2, "batch": 20, "threads": 1}
    return paceline.train("federated", table, out=out, quiet=True, **given | settings)


def test_federated_clients_learn_what_the_cpus_do_and_keep_their_weights_between_steps(table, tmp_path):
    federate(table, tmp_path / "cpu", device="cpu", momentum=0.5)
    moved = [
        crossing(
            lambda epochs=epochs: federate(
                table, tmp_path / str(epochs), device="cuda", momentum=0.5, local_epochs=epochs
            )
        )
        for epochs in (1, 2)
    ]
    assert_close(arrays(tmp_path / "1"), arrays(tmp_path / "cpu"), 1e-5)
    steps, more = 2 * 2 * 3, moved[1] - moved[0]
    assert more["pageable"] == 0
    assert 0 < more["pinned"] / steps <= 20 * (10 * 4 + 8)
    assert 0 < more["down"] / steps < 50


FEDERATED_JOB = """
import paceline, torch
data = torch.utils.data.TensorDataset(torch.arange(240.0).view(40, 6).sin(), torch.arange(40) % 2)
layers = lambda: torch.nn.Sequential(torch.nn.Linear(6, 30), torch.nn.Dropout(0.5), torch.nn.Linear(30, 2))
loss = lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
job = paceline.Job(model=layers, data=data, loss=loss, optimizer=torch.optim.SGD)
"""


@slow
def test_federated_clients_draw_by_the_seed_on_a_gpu_too(tmp_path):
    (job := tmp_path / "job.py").write_text(FEDERATED_JOB)
    settings = {"model": str(job), "clients": 2, "device": "cuda", "exact": True, "quiet": True}
    paceline.train("federated", out=tmp_path / "whole", rounds=2, **settings)
    assert torch.are_deterministic_algorithms_enabled()
    paceline.train("federated", out=tmp_path / "resumed", rounds=1, **settings)
    paceline.train("federated", out=tmp_path / "resumed", rounds=2, resume=True, **settings)
    assert_same_bits(arrays(tmp_path / "resumed", "last"), arrays(tmp_path / "whole", "last"))


@slow
def test_private_federated_steps_run(table, tmp_path):
    private = {"epsilon": 5.0, "delta": 1e-4, "privacy_unit": "row", "hidden": 8}
    assert federate(table, tmp_path / "run", device="cuda", **private)["epsilon"] <= 5


@slow
@pytest.mark.parametrize("job", ["ctr", "graph", "federated"])
def test_bfloat16_rounds_a_little(rows, table, tmp_path, job):
    graphs.awkward(tmp_path / "graph")
    run = {
        "ctr": lambda out, **settings: train(rows, out, optimizer="sgd", model="dcn", **settings),
        "graph": lambda out, **settings: graphs.train(tmp_path / "graph", out, optimizer="sgd", **settings),
        "federated": lambda out, **settings: federate(table, out, **settings),
    }[job]
    run(tmp_path / "start", device="cpu", lr=1e-12)
    run(tmp_path / "fp32", device="cpu")
    for device in ("cpu", "cuda"):
        run(tmp_path / device, device=device, precision="bf16")
    start, fp32, *rounded = (
        {name: each for name, each in arrays(tmp_path / run, "last").items() if each.dtype == np.float32}
        for run in ("start", "fp32", "cpu", "cuda")
    )
    assert all(1e-4 < gap(each, fp32, start) < 0.1 for each in rounded)
