"""Users' own models against a plain PyTorch loop, in one process and on clusters."""

import random
import subprocess
import sys
from functools import partial, wraps
from types import SimpleNamespace

import numpy as np
import own_jobs
import pytest
import torch
from own_jobs import BATCH, All, Cnn, Mlp, TwoTowers, comparable, elaborate, job, plain_loop
from support import DEADLINE_S, ROOT, arrays, assert_close, assert_same_bits, command
from torch import nn

import paceline
from paceline import InputError, PacelineError, optim
from paceline.ps.allreduce import AllReduceStore
from paceline.ps.client import RemoteStore
from paceline.ps.layout import Layout, ModelSpec
from paceline.ps.ledger import Slice
from paceline.ps.shard import Shard
from paceline.ps.store import LocalStore

train = partial(paceline.train, batch=BATCH, steps=20, shuffle=False, device="cpu", threads=1, quiet=True)
SHAPES = {
    "one process": {},
    "1 server and 1 worker": {"servers": 1},
    "2x2": {"workers": 2, "servers": 2},
    "all-reduce on 3": {"workers": 3},
    "a ring beside 2 servers": {"workers": 2, "servers": 2, "allreduce": True, "collective": "ring"},
}
RARER = ("1 server and 1 worker", "2x2", "a ring beside 2 servers")


@pytest.mark.parametrize("model", [Mlp, Cnn, TwoTowers])
def test_one_process_matches_a_plain_loop(tmp_path, model):
    train(job(model), out=tmp_path)
    assert_close(comparable(arrays(tmp_path)), plain_loop(job(model)), 1e-7)


@pytest.mark.parametrize("shape", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARER)) for name in SHAPES])
def test_groups_schedule_and_clipping_match_a_plain_loop_on_every_cluster(tmp_path, shape):
    summary = train(elaborate(), out=tmp_path, **SHAPES[shape])
    assert_close(comparable(arrays(tmp_path)), plain_loop(elaborate()), 1e-5)
    assert summary["rows"] == sum(worker["rows"] for worker in summary["workers"]) == 202 + 180
    model, test = All(), elaborate().test[:]
    model.load_state_dict(paceline.load(tmp_path).state_dict())
    expected = {
        "rows": 45,
        "loss": own_jobs.loss(model, test).item(),
        "accuracy": own_jobs.accuracy(model, test)["accuracy"].item(),
    }
    assert summary["test"] == pytest.approx(expected)


def test_buckets_leave_in_one_order_whichever_tensors_a_worker_used():
    sent, spec = [], ModelSpec(dict.fromkeys("abc", (1 << 20,)), {}, optim.SGD(1.0))
    collective = SimpleNamespace(
        buffer=np.zeros, put=np.copyto, start_sum=lambda values, _: sent.append(values[0]) or int
    )
    local = LocalStore(Shard(Layout(spec, 1), 0))
    store = AllReduceStore(spec, local, collective, RemoteStore(Layout(spec.divided(True)[1], 0), []))
    for step, (names, early, every) in enumerate([("abc", [1, 2], [1, 2, 3]), ("cb", [], [0, 2, 3])]):
        sent.clear()
        store.request(Slice(step, 0, 1, 1), {})
        for name in names:
            store.push(name, np.full(1 << 20, 1 + "abc".index(name), np.float32))
        assert sent == early
        store.commit(1)
        assert sent == every
    assert [values[0] for values in local.shard.optimiser.values().values()] == [-1, -4, -6]


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.NAdam, torch.optim.Rprop, torch.optim.Adafactor]
)
def test_any_optimiser_resumes_as_if_it_had_not_stopped(tmp_path, kind):
    own = job(Mlp, optimizer=kind, schedule=partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=20))
    train(own, out=tmp_path, steps=7)
    train(own, out=tmp_path, resume=True)
    assert_same_bits(arrays(tmp_path), plain_loop(own))


class Doubling(torch.optim.SGD):
    def step(self):
        super().step()
        super().step()


def hooked(parameters):
    optimiser = own_jobs.sgd(parameters)
    optimiser.register_step_pre_hook(lambda each, *_: each.param_groups[0].update(lr=0.3))
    return optimiser


def patched(parameters):
    optimiser = own_jobs.sgd(parameters)
    optimiser.step = wraps(step := optimiser.step)(lambda: step() or step())
    return optimiser


@pytest.mark.parametrize("optimizer", [partial(Doubling, lr=0.01), hooked, patched])
def test_what_a_user_adds_to_a_step_is_kept(tmp_path, optimizer):
    train(job(Mlp, optimizer=optimizer), out=tmp_path, steps=3)
    assert_same_bits(arrays(tmp_path), plain_loop(job(Mlp, optimizer=optimizer), 3))


def test_sparse_gradients_and_doubles_match_a_plain_loop(tmp_path):
    class Lookup(nn.Embedding):
        def forward(self, pixels, ids):
            return super().forward(ids[:, 0])

    own = job(lambda: Lookup(40, 2, sparse=True).double(), optimizer=torch.optim.SparseAdam)
    train(own, out=tmp_path, steps=9)
    train(own, out=tmp_path, resume=True)
    assert_close(arrays(tmp_path), plain_loop(own), 1e-12)


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = own_jobs.data()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        pixels, ids, label = self.rows[index]
        return pixels + torch.rand(()) + np.random.rand() + random.random(), ids, label


class Stochastic(All):
    def __init__(self):
        super().__init__()
        self.cnn = Cnn(lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(0.3)))


@pytest.mark.slow
def test_exact_holds_with_dropout_batch_normalisation_augmentation_and_clipping(tmp_path):
    own = job(Stochastic, data=Noisy(), optimizer=torch.optim.Adam, clip_norm=0.4)
    exact = partial(train, own, exact=True, shuffle=True)
    exact(out=tmp_path / "alone")
    exact(out=tmp_path / "many", steps=6, workers=2, servers=2)
    exact(out=tmp_path / "many", workers=3, resume=True)
    found = arrays(tmp_path / "many")
    assert_same_bits(found, arrays(tmp_path / "alone"))
    assert found["cnn.layers.1.0.num_batches_tracked"] == 20
    assert (found["cnn.layers.1.0.running_var"] != 1).all()


@pytest.mark.slow
def test_buffers_are_averaged_by_rows_with_a_warning(tmp_path, capsys):
    own = job(partial(Cnn, lambda: nn.BatchNorm2d(4)))
    train(own, out=tmp_path / "alone")
    assert_same_bits(arrays(tmp_path / "alone"), plain_loop(own))
    train(own, out=tmp_path / "many", steps=1, workers=2, shares=(3, 1), collective="ring", quiet=False)
    assert "batch normalisation will act on each worker's slice" in capsys.readouterr().err
    name = "layers.1.running_mean"
    np.testing.assert_allclose(arrays(tmp_path / "many")[name], plain_loop(own, 1)[name], atol=1e-7)


@pytest.mark.parametrize("mode", [pytest.param("ssp:2", marks=pytest.mark.slow), "async"])
@pytest.mark.slow
def test_stale_modes_use_every_row_and_learn(tmp_path, mode):
    summary = train(elaborate(TwoTowers), out=tmp_path, steps=None, epochs=6, sync=mode, workers=2, servers=2)
    assert [epoch["rows"] for epoch in summary["epochs"]] == [202] * 6
    assert summary["epochs"][-1]["loss"] < summary["epochs"][0]["loss"]


def test_a_table_is_stepped_once_by_the_mean_gradient_of_a_repeated_key(tmp_path):
    def model():
        return nn.ModuleDict(
            {
                "a": paceline.nn.Embedding(1, std=0),
                "b": paceline.nn.Embedding(1, std=0, optimizer=paceline.optim.Adagrad(0.5)),
            }
        )

    rows = [(7, 1.0), (7, 2.0), (-1, 8.0), (7, 4.0)]
    own = job(model, data=rows, loss=lambda m, batch: ((m.a(batch[0]) + m.b(batch[0]))[:, 0] * batch[1]).mean())
    train(own, out=tmp_path, steps=1)
    found = {name: each.ravel().tolist() for name, each in arrays(tmp_path).items()}
    assert found == {
        "a.ids": [7, 2**64 - 1],
        "b.ids": [7, 2**64 - 1],
        "a.rows": pytest.approx([-0.0175, -0.02]),
        "b.rows": [-0.5, -0.5],
    }


def test_a_loaded_table_gives_unseen_ids_their_values_from_training(tmp_path):
    train(job(TwoTowers), out=tmp_path, steps=1, seed=5)
    torch.manual_seed(5)
    fresh, loaded, unseen = TwoTowers().eval(), TwoTowers().eval(), torch.tensor([10**15])
    assert not torch.equal(loaded.user(unseen), fresh.user(unseen))
    loaded.load_state_dict(paceline.load(tmp_path).state_dict())
    assert torch.equal(loaded.user(unseen), fresh.user(unseen))
    with pytest.raises(TypeError, match="integers"):
        loaded.user(unseen.float())


def test_the_best_epoch_has_the_lowest_validation_loss(tmp_path):
    own = job(Mlp, optimizer=partial(torch.optim.Adam, lr=0.05))
    summary = train(own, out=tmp_path, steps=None, epochs=12, holdout=0.2, fraction=0.5)
    best = min(summary["epochs"], key=lambda epoch: epoch["valid"]["loss"])
    assert (summary["final_step"], summary["valid"]["rows"], best["rows"]) == (best["step"], 40, 81)
    assert best["epoch"] < 12


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({"optimizer": torch.optim.LBFGS}, {}, "LBFGS computes the loss several times"),
        ({"schedule": torch.optim.lr_scheduler.ReduceLROnPlateau}, {}, "needs a metric"),
        ({"optimizer": torch.optim.RMSprop}, {}, "towers.user cannot be stepped row by row as RMSprop"),
        ({"optimizer": lambda _: own_jobs.sgd(Mlp().parameters())}, {}, "another model"),
        ({"model": Mlp()}, {}, "must be a function"),
        ({"model": lambda: nn.LazyLinear(2)}, {}, "no shape yet"),
        ({"loss": lambda model, batch: model(*batch[:2])}, {}, r"shape \[8, 2\]"),
        ({"data": torch.utils.data.DataLoader(own_jobs.data())}, {}, "map-style"),
        ({"data": (torch.ones(9, 2), torch.ones(9))}, {}, "TensorDataset"),
        ({"test": own_jobs.data(), "metrics": lambda *_: {"loss": 0}}, {}, "another name"),
        ({"data": []}, {}, "no items"),
        ({}, {"lr": 0.1}, "not a setting of your own model"),
        ({}, {"workers": 2, "device": "cpu,cpu,cpu"}, "3 devices for 2 workers"),
        ({}, {"workers": 2, "allreduce": True, "sync": "async"}, "needs every parameter on servers"),
    ],
)
def test_what_cannot_work_is_refused_before_it_starts(tmp_path, changes, options, reason):
    with pytest.raises(InputError, match=reason):
        train(job(**changes), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_changed_model_is_not_resumed(tmp_path):
    train(job(Mlp), out=tmp_path, steps=1)
    with pytest.raises(InputError, match="the optimiser was SGD and is Adam"):
        train(job(Mlp, optimizer=torch.optim.Adam), out=tmp_path, resume=True)
    with pytest.raises(InputError, match="load_state_dict"):
        paceline.load(tmp_path).predict("rows")


def test_a_loss_with_no_gradient_stops_the_job(tmp_path):
    with pytest.raises(InputError, match="has no gradient"):
        train(job(Mlp, loss=lambda *given: own_jobs.loss(*given).detach()), out=tmp_path)


def test_the_callers_generators_go_on_as_if_nothing_had_run(tmp_path):
    def draws(between):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(5)
        between()
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert draws(lambda: train(job(Mlp), out=tmp_path, steps=2)) == draws(int)


def test_a_loss_that_is_not_finite_stops_the_job(tmp_path):
    with pytest.raises(PacelineError, match="diverged"):
        train(job(Mlp, optimizer=partial(torch.optim.SGD, lr=1e20)), out=tmp_path)


SCRIPT = """
import os, sys, numpy, torch, paceline

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("table", torch.tensor(numpy.random.default_rng().random((50, 1)), dtype=torch.float32))

def loss(model, ids):
    if os.environ.get("FAIL") and 40 in ids:
        raise KeyError("row 40")
    return ((model(model.table[ids]) - 3 * model.table[ids]) ** 2).mean()

job = paceline.Job(model=Net, data=range(50), loss=loss, optimizer=lambda each: torch.optim.SGD(each, lr=0.5))
"""


@pytest.mark.slow
def test_a_script_without_a_main_guard_learns_from_a_constant_table_that_no_seed_repeats(tmp_path):
    ending = """
paceline.train(job, out="run", workers=2, servers=1, batch=5, epochs=15)
print("once")
import dataclasses
paceline.train(dataclasses.replace(job, schedule=torch.optim.lr_scheduler.LinearLR), out="alone")
assert not {"torch._dynamo", "sympy"} & sys.modules.keys(), "Each would slow every process's start."
"""
    (tmp_path / "script.py").write_text(SCRIPT + ending)
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, timeout=DEADLINE_S) == b"once\n"
    assert arrays(tmp_path / "run")["weight"].item() == pytest.approx(3, abs=0.01)
    assert "__main__" in command("train", "script.py", "--out", "again", cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize(
    "cluster", [[], pytest.param(["--workers", "2"], marks=pytest.mark.slow)], ids=["alone", "all-reduce"]
)
def test_the_users_traceback_comes_first(tmp_path, monkeypatch, cluster):
    (tmp_path / "job.py").write_text(SCRIPT)
    monkeypatch.setenv("FAIL", "1")
    arguments = [sys.executable, "-m", "paceline", "train", "job.py", "--no-shuffle", *cluster, "--out", "run"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE_S)
    heading, frame, *_, last = done.stderr[done.stderr.index("Error: ") :].splitlines()
    assert (done.returncode, last) == (1, "KeyError: 'row 40'")
    assert heading == f"Error: {'worker 1: ' * bool(cluster)}Traceback (most recent call last):"
    assert 'job.py", line 11, in loss' in frame


def test_the_example_learns(tmp_path):
    summary = paceline.train(ROOT / "examples/two_towers.py", out=tmp_path, epochs=3, batch=256, threads=1, quiet=True)
    assert summary["test"]["accuracy"] > 0.9


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("cluster", [{"device": "cuda"}, {"workers": 2, "device": "cuda:0,cpu"}], ids=str)
def test_a_gpu_matches_a_plain_loop(tmp_path, cluster):
    train(elaborate(), out=tmp_path, **cluster)
    assert_close(comparable(arrays(tmp_path)), plain_loop(elaborate()), 1e-3)


@pytest.mark.parametrize(
    ("kind", "arguments", "is_warned"),
    [
        ("StepLR", (1, 0.5), True),
        ("StepLR", (30, 0.5), False),
        ("MultiStepLR", ([2, 3],), True),
        ("MultiStepLR", ([2, 90],), False),
        ("CosineAnnealingLR", (3,), True),
        ("ExponentialLR", (0.5,), True),
        ("ExponentialLR", (0.999,), False),
    ],
)
def test_a_schedule_that_counts_epochs_gets_a_warning(tmp_path, capsys, kind, arguments, is_warned):
    own = job(Mlp, schedule=lambda optimizer: getattr(torch.optim.lr_scheduler, kind)(optimizer, *arguments))
    train(own, out=tmp_path, batch=4, epochs=3, steps=0, quiet=False)
    assert ("seems to count epochs" in capsys.readouterr().err) == is_warned
