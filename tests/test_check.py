"""`paceline check` names what was planted, and passes what is sound."""

import importlib.metadata
import itertools
import json
import os
from functools import partial

import numpy as np
import own_jobs
import pytest
import torch
from own_jobs import All, Cnn, job
from support import command
from torch import nn
from torch.nn import functional

import paceline
from paceline.modules.built import Built
from paceline.modules.diagnosis import diagnose
from paceline.modules.reading import ItemReader

check = partial(paceline.check, batch=20, device="cpu", threads=1, workers=2, collective="ring", quiet=True)


class Remembers(nn.Module):
    mean = 0.0

    def forward(self, hidden):
        hidden, self.mean = hidden - self.mean, 0.5 * self.mean + hidden.mean().item()
        return hidden


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.tensor(0))

    def forward(self, hidden):
        self.rows += len(hidden)
        return hidden


class Noise(nn.Module):
    def forward(self, hidden):
        return hidden + torch.randn_like(hidden)


def losses(model, batch):
    return functional.cross_entropy(model(*batch[:2]), batch[2], reduction="none")


def counting(calls=itertools.count(1)):  # noqa: B008
    return lambda model, batch: losses(model, batch).mean() * next(calls)


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        (job(partial(Cnn, lambda: nn.BatchNorm2d(4))), "Batch normalisation (layers.1)"),
        (job(partial(Cnn, nn.Dropout)), "randomness (layers.1)"),
        (job(partial(Cnn, Noise)), "randomness draws"),
        (job(Cnn, loss=lambda model, batch: losses(model, batch).sum()), "is a sum"),
        (job(Cnn, loss=lambda model, batch: losses(model, batch).mean().sqrt()), "not a mean"),
        (job(Cnn, loss=lambda m, b: functional.cross_entropy(m(*b[:2]), b[2], torch.tensor([1.0, 9]))), "not a mean"),
        (job(partial(Cnn, Remembers)), "Hidden state: layers.1.mean"),
        (job(Cnn, loss=counting()), "Hidden state or"),
        (job(partial(Cnn, Counts)), "Hidden state: the buffer layers.1.rows"),
        (job(All), None),
    ],
)
def test_each_cause_is_told_from_the_others(own, cause):
    found = diagnose(Built(own, 0), ItemReader(own, "data", 0), np.arange(20))
    assert [cause in each for each in found] == [True] * bool(cause)


def test_a_fault_is_found_at_its_first_step():
    found = check(job(partial(Cnn, Remembers)))
    assert (found["same"], found["first_step"]) == (False, 2)
    assert found["parameter"].startswith("layers.")
    assert found["max_difference"] > 1e-5
    assert "Hidden state" in found["causes"][0]


class Unseeded(own_jobs.TensorDataset):
    def __getitem__(self, index):
        pixels, *rest = super().__getitem__(index)
        return pixels + os.getpid() % 1000 / 1000, *rest


class Projects(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.tensor(np.random.default_rng().random())

    def forward(self, hidden):
        return hidden * self.scale


def test_data_and_initial_values_that_differ_between_processes_are_named():
    found = check(job(partial(Cnn, Projects), data=Unseeded(*own_jobs.data().tensors)))
    assert (found["same"], found["first_step"]) == (False, 1)
    assert [each[:34] for each in found["causes"]] == [
        "The data differs between processes",
        "Initial values differ between proc",
    ]
    assert "layers.1.scale" in found["causes"][1]


def test_a_sound_job_passes_with_adam_and_its_idle_parameters_are_reported():
    def adam(parameters):
        model = parameters.module
        others = [each for each in parameters if each is not model.mlp.head.bias and each is not model.mlp.first.bias]
        return torch.optim.Adam([{"params": others}, {"params": [model.mlp.head.bias], "lr": 0}], lr=0.01)

    found = check(job(optimizer=adam, clip_norm=0.4), servers=2, collective=None, steps=12)
    assert (found["same"], found["first_step"], found["parameter"], found["steps"]) == (True, None, None, 12)
    assert 0 < found["max_difference"] < 1e-5
    assert [" ".join(each.split()[:4]) for each in found["causes"]] == [
        "mlp.unused.bias gets no gradient",
        "mlp.unused.weight gets no gradient",
        "mlp.head.bias has a gradient",
        "mlp.first.bias never moves: the",
    ]


def test_the_command_exits_with_1_where_runs_differ_and_exact_mends_them(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(
        "import own_jobs, torch\njob = own_jobs.job(lambda: own_jobs.Cnn(lambda: torch.nn.BatchNorm2d(4)))"
    )
    monkeypatch.setenv("PYTHONPATH", os.path.dirname(__file__))
    found = json.loads(command("check", "job.py", "--workers", 2, "--json", status=1, cwd=tmp_path).stdout)
    assert (found["same"], found["first_step"], len(found["causes"])) == (False, 1, 1)
    mended = command("check", "job.py", "--workers", 2, "--exact", "--steps", 3, cwd=tmp_path).stdout
    assert "agrees with one process over 3 steps. The largest difference is 0." in mended
    assert {path.name for path in tmp_path.iterdir()} <= {"job.py", "__pycache__"}


@pytest.mark.parametrize("kind", ["ctr", "linear"])
def test_the_built_in_jobs_pass(rows, kind):
    found = json.loads(command("check", kind, rows, "--json").stdout)
    assert (found["same"], found["causes"], found["steps"]) == (True, [], 10)


def test_with_no_job_the_machine_is_checked():
    found = json.loads(command("check", "--json").stdout)
    assert (found["versions"]["torch"], found["problems"]) == (importlib.metadata.version("torch"), [])
    assert found["ports"] == {"loopback": True, "unix": True}
    assert "Cores: " in command("check").stdout
