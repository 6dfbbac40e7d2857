"""A user's model under federated training, against `train`; and runs that fail or are stopped."""

import copy
import json
import signal
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import arrays, assert_same_bits, json_lines, write
from torch.utils.data import TensorDataset

import paceline
from paceline import gpu
from paceline.cli.main import paceline as command_line
from paceline.config.sources import build
from paceline.errors import PacelineError, Stopped, UserCodeError
from paceline.federated import Client, stopping, updates
from paceline.federated.models import FederatedModel
from paceline.federated.synthetic import write_sites
from paceline.trainer import devices

JOB = """
import signal, torch, paceline
from torch import nn
from torch.ao.quantization import MinMaxObserver

class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False).eval()
        self.left_out, self.unused, self.first, self.second = (nn.Linear(4, 4) for _ in range(4))
        self.second.weight = self.first.weight
        self.norm, self.observer, self.codes = nn.BatchNorm1d(4), MinMaxObserver(), nn.Embedding(2, 4, sparse=True)
        self.head = nn.LazyLinear(2)
        self.head(torch.zeros(1, 4))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
        self.register_buffer("odd", torch.tensor([-0.0, torch.nan, 1 / 3], dtype=torch.float64))
        self.register_buffer("ids", torch.tensor([2**62 + 1, 0]))
        self.register_buffer("kept", torch.tensor([True, False]))
        self.register_buffer("narrow", torch.tensor([0.1]).bfloat16())
        self.register_buffer("halved", torch.tensor([0.1]).half())
        self.register_buffer("links", torch.eye(2).to_sparse())
        self.register_buffer("turns", torch.ones(2, dtype=torch.complex64), persistent=False)
        self.register_buffer("places", torch.arange(4).expand(1, -1), persistent=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("cache", torch.zeros(4), persistent=False)
        self.is_cached = False

    def forward(self, rows):
        if not self.is_cached:
            self.cache, self.is_cached = torch.ones(4), True
        assert self.cache.all()
        self.calls += 1
        values = self.left_out(self.backbone(self.observer(rows))) @ self.mask.softmax(1) * self.cache
        values = self.second(self.first(values + self.codes((rows[:, 0] > 0).long())).tanh())
        return self.head(self.norm(values)) / self.calls

def loss(model, batch):
    {before}
    return nn.functional.cross_entropy(model(batch[0]), batch[1])

job = paceline.Job(
    model=lambda: {model},
    data=torch.utils.data.TensorDataset(torch.randn({rows}, 4, dtype=torch.{dtype}) - 1, torch.arange({rows}) % 2),
    loss=loss,
    optimizer=lambda all: torch.optim.SGD([p for n, p in all.module.named_parameters() if "left_out" not in n], 0.05),
)
"""
TRAINED = ("first", "second", "norm", "observer.m", "codes", "head")


def job_file(folder, model="Zoo()", rows=24, dtype="float32", before="pass"):
    return write(folder / "job.py", [JOB.format(model=model, rows=rows, dtype=dtype, before=before)])


def built(file):
    exec(file.read_text(), names := {})
    torch.manual_seed(0)
    return names["job"].model()


def federate(file, out, **settings):
    paceline.train("federated", model=file, out=out, **{"rounds": 2, "threads": 1} | settings)
    return paceline.load(out).state_dict()


@pytest.mark.parametrize(
    ("model", "dtype", "clients", "tolerance"),
    [("Zoo()", "float32", 1, 1e-6), ("nn.Linear(4, 2).double()", "float64", 3, 1e-15)],
)
def test_full_batch_rounds_give_what_train_gives(tmp_path, model, dtype, clients, tolerance):
    file = job_file(tmp_path, model, dtype=dtype)
    paceline.train(file, out=tmp_path / "train", epochs=2, batch=24, threads=1)
    found, expected = federate(file, tmp_path / "run", clients=clients), paceline.load(tmp_path / "train").state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, equal_nan=True)
    built(file).load_state_dict(expected)


def test_the_state_loads_strictly_and_what_training_does_not_touch_keeps_its_bits(tmp_path, capsys):
    model, settings = built(file := job_file(tmp_path)), {"clients": 3, "compress": "topk:0.5", "strategy": "fedadam"}
    before = copy.deepcopy(model.state_dict())
    model.load_state_dict(federate(file, tmp_path / "run", rounds=3, **settings))
    for name, each in model.state_dict().items():
        is_same = torch.equal(*(one.to_dense().reshape(-1).view(torch.uint8) for one in (each, before[name])))
        assert is_same != name.startswith(TRAINED), name
    assert -5 < model.observer.min_val < -1 < model.observer.max_val < 5
    assert model.norm.num_batches_tracked == 3
    assert (
        "stay in eval mode, with no dropout and with their stored batch statistics: backbone."
        in capsys.readouterr().err
    )
    # A new process has a new module, so this shows that no client has left anything in the one that they share.
    federate(file, tmp_path / "resumed", rounds=1, **settings)
    federate(file, tmp_path / "resumed", rounds=3, resume=True, **settings)
    assert_same_bits(arrays(tmp_path / "resumed"), arrays(tmp_path / "run"))


def test_a_secure_sum_treats_every_kind_of_buffer_as_a_plain_round_does(tmp_path):
    plain, secure = (
        federate(job_file(tmp_path), tmp_path / str(on), clients=3, secure_aggregation=on) for on in (False, True)
    )
    torch.testing.assert_close(secure, plain, rtol=0, atol=1e-6, equal_nan=True)


def test_the_jobs_own_optimiser_takes_the_steps_of_train(tmp_path, capsys):
    file = job_file(tmp_path, "nn.Linear(4, 2)")
    file.write_text(file.read_text().replace("optim.SGD", "optim.AdamW"))
    paceline.train(file, out=tmp_path / "train", epochs=3, batch=24, threads=1)
    found = federate(file, tmp_path / "own", clients=1, rounds=1, local_epochs=3, optimizer="job")
    torch.testing.assert_close(found, paceline.load(tmp_path / "train").state_dict(), rtol=0, atol=1e-6)
    federate(file, tmp_path / "sgd", clients=1, rounds=1)
    assert capsys.readouterr().err.count("not those of the job's AdamW. To use it, add --optimizer job") == 1


def test_parts_of_the_job_that_clients_never_run_are_warned_of(tmp_path, capsys):
    file = job_file(tmp_path, "nn.Linear(4, 2)")
    hooked = """
def hooked(parameters):
    (optimiser := torch.optim.SGD(parameters, 0.05)).register_step_post_hook(lambda *_: None)
    return optimiser

job = paceline.Job(model=job.model, data=job.data, loss=loss, optimizer=hooked, clip_norm=1.0, average=0.9)
"""
    file.write_text(file.read_text() + hooked)
    federate(file, tmp_path / "run", clients=1, rounds=1)
    said = capsys.readouterr().err
    assert "the step of the job's SGD and its hooks never run" in said
    assert "does not use the job's clip_norm" in said
    assert "does not use the job's average" in said


def test_an_infinite_entry_becomes_the_mean_of_the_clients_that_gave_it_a_value():
    start = np.array([np.inf, -np.inf, 1], np.float32)
    sent = [updates.buffer_update(np.array([each, -np.inf, 5], np.float32), start) for each in (2, 6)]
    assert updates.averaged(start, [*sent, None], [1, 3, 4]).tolist() == [5, -np.inf, 3]
    assert not updates.stays_finite(updates.buffer_update(np.full(3, np.inf, np.float32), start), start)


def test_a_client_of_one_row_is_left_out_of_batch_normalisation_by_name(tmp_path, capsys):
    file = job_file(tmp_path, "nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))", rows=5)
    assert federate(file, tmp_path / "run", clients=3)["0.num_batches_tracked"] == 2
    assert capsys.readouterr().err.count("client 2 is withheld (it has one row, which is too few") == 1
    with pytest.raises(paceline.InputError, match="client 0, round 1: Batch normalisation needs two rows"):
        federate(file, tmp_path / "single", clients=2, batch=1)


def test_your_own_client_keeps_eval_mode_and_masks_and_outlives_a_lone_row(tmp_path):
    model, rows = built(job_file(tmp_path)), TensorDataset(torch.randn(3, 4), torch.tensor([0, 1, 0]))
    lone, other = (Client({"no_models": 2}, model, rows, id).local_train(model).update for id in range(2))
    assert not any(each.to_dense().nan_to_num().any() for each in lone.values())
    assert [other[name].any() for name in ("backbone.1.running_mean", "mask", "norm.running_mean")] == [0, 0, 1]


@pytest.mark.parametrize(
    ("model", "before", "said"),
    [
        ("type('M', (nn.Linear,), {'get_extra_state': lambda _: 1})(4, 2)", "pass", "_extra_state is neither"),
        ("nn.LazyLinear(2)", "pass", "weight has no shape yet"),
        ("nn.Linear(4, 2).requires_grad_(False)", "pass", "nothing would learn"),
        ("nn.Linear(4, 2)", "return torch.zeros(())", "has no gradient"),
        ("Zoo()", "model.ids = torch.arange(5)", "The buffer ids changes its shape"),
    ],
)
def test_what_train_refuses_is_refused(tmp_path, model, before, said):
    with pytest.raises(paceline.InputError, match=said):
        federate(job_file(tmp_path, model, before=before), tmp_path / "run", clients=2)


def test_sigterm_ends_a_round_that_would_take_long_and_the_same_command_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0)
    file = job_file(tmp_path, "nn.Linear(4, 2)", before=f"signal.raise_signal({signal.SIGTERM:d})")
    with pytest.raises(Stopped, match="Go on with --resume"):
        federate(file, tmp_path / "run", clients=1, local_epochs=2)
    assert not json_lines(tmp_path / "run/metrics.jsonl")
    assert [(each["event"], each["step"]) for each in json_lines(tmp_path / "run/events.jsonl")] == [
        ("start", 0),
        ("stop", 0),
    ]
    again = {"model": job_file(tmp_path, "nn.Linear(4, 2)"), "clients": 1, "rounds": 2, "threads": 1, "resume": True}
    first, finished = (paceline.train("federated", out=tmp_path / "run", **again) for _ in range(2))
    assert (finished["rounds"], finished["epochs"]) == (2, first["epochs"])


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    write_sites(folder := tmp_path_factory.mktemp("sites"), 150, 0, 2)
    return folder


PRIVATE = {"epsilon": 100, "delta": 1e-5, "privacy_unit": "row", "batch": 150}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"lr": 1000}, "final training loss is"),
        ({"lr": 1e6, "model": "mlp", "batch": 150, "rounds": 6}, "no longer finite"),
        ({"lr": 1e30, "model": "mlp", "batch": 150, "valid": True}, "validation loss is NaN"),
        ({"lr": 1e4, "valid": True} | PRIVATE, "validation loss is [0-9]"),
    ],
)
def test_a_model_that_has_blown_up_fails_again_on_resume_and_is_not_exported(sites, tmp_path, settings, said):
    given = {"rounds": 2, "ignore": "patient"} | settings | {"valid": sites if "valid" in settings else None}
    for resume in (False, True):
        with pytest.raises(PacelineError, match=f"Training has failed.*{said}") as failure:
            paceline.train("federated", sites, out=tmp_path / "run", resume=resume, **given)
        assert failure.value.exit_status == 1
    with pytest.raises(PacelineError, match="nothing was exported"):
        command_line.main(["export", str(tmp_path / "run"), str(tmp_path / "export")], standalone_mode=False)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"lr": 15}, "Warning: the model's final training loss is"),
        ({"lr": 1e4, "test": True} | PRIVATE, "Warning: the model's test loss is"),
        ({"weight": "pressure"}, None),  # Weights of about 130 must not pass for a loss of that size.
    ],
)
def test_a_poor_model_is_warned_of(sites, tmp_path, capsys, settings, said):
    rows = write(tmp_path / "rows.csv", (sites / "site-001.csv").read_text().replace(",,", ",100,").splitlines())
    given = (
        {"rounds": 2, "clients": 2, "ignore": "patient"} | settings | {"test": sites if "test" in settings else None}
    )
    paceline.train("federated", rows, out=tmp_path / "run", **given)
    assert said in capsys.readouterr().err if said else "Warning" not in capsys.readouterr().err
    assert json.loads((tmp_path / "run/summary.json").read_text())["rounds"] == 2


def test_a_traceback_from_the_users_loss_has_none_of_pacelines_frames(tmp_path):
    with pytest.raises(UserCodeError, match="ZeroDivisionError") as raised:
        federate(job_file(tmp_path, "nn.Linear(4, 2)", before="1 / 0"), tmp_path / "run", clients=2)
    assert str(Path(paceline.__file__).parent) not in str(raised.value)


def test_each_worker_takes_the_next_gpu(monkeypatch):
    monkeypatch.setattr(devices, "count_gpus", lambda: 2)
    monkeypatch.setattr(gpu, "take", Mock(side_effect=KeyError))
    for worker in range(3):
        with pytest.raises(KeyError):
            _ = FederatedModel(build({"job": "federated", "model": "job.py", "device": "cuda"}), {}, worker).module
    assert [call.args[0] for call in gpu.take.call_args_list] == ["cuda:0", "cuda:1", "cuda:0"]
