"""`paceline check` names what was planted, and passes what is sound."""

import importlib.metadata
import itertools
import json
import os
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import own_jobs
import pytest
import torch
from own_jobs import All, Cnn, Coupled, job
from support import ROOT, command
from torch import nn
from torch.nn import functional

import paceline
from paceline.cluster.running_job import running
from paceline.config.sources import gather
from paceline.models.pytorch import slice_step
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.diagnosis import diagnose
from paceline.models.pytorch.forward_writes import ForwardWrites
from paceline.models.pytorch.item_reader import ItemReader
from paceline.models.pytorch.optimiser_state import OptimiserState
from paceline.models.pytorch.training import ModuleTraining
from paceline.runs.prepare import prepare
from paceline.trainer.check import Checker
from paceline.trainer.executor import LocalExecutor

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
@pytest.mark.filterwarnings("ignore:Outside paceline")
def test_each_cause_is_told_from_the_others(own, cause):
    found = diagnose(BuiltModel(own, 0), ItemReader(own, "data", 0), np.arange(20))
    assert [cause in each for each in found] == [True] * bool(cause)


def check_here(own, tmp_path, theirs=None, **settings):
    """A second executor in this process stands for the cluster. It runs `theirs`, if that is given."""
    given = gather({"job": "module", "batch": 20, "steps": 8, "device": "cpu", "threads": 1} | settings)
    with running(own):
        setup = replace(prepare(given, tmp_path, tmp_path, None, False, lambda _: None), checking=True)
    with running(theirs or own):
        cluster = LocalExecutor(setup, ModuleTraining(setup, "cpu"))
    with running(own), closing(cluster):
        return Checker(setup, ModuleTraining(setup, "cpu"), cluster, [], lambda *_: None).run()


class Attends(nn.Module):
    """The keys' bias has a gradient that is all rounding, of which Adam makes whole steps."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(6))

    def forward(self, pixels, ids):
        return self.layer(pixels[:, 0], self.mask)[:, -1, :2]


@pytest.mark.parametrize(
    ("own", "settings"),
    [
        (own_jobs.eventful(clip_norm=0.3), {}),
        (own_jobs.eventful(), {"exact": True}),
        (job(Attends, optimizer=torch.optim.Adam, clip_norm=0.1), {}),
        (job(Attends, optimizer=torch.optim.Adam), {"exact": True}),
        (own_jobs.elaborate(), {}),
        (job(Cnn, loss=own_jobs.in_half), {"exact": True}),
    ],
)
def test_a_sound_job_agrees_with_a_plain_loop(tmp_path, own, settings):
    assert check_here(own, tmp_path, **settings)["same"]


LOADED = own_jobs.warm_towers()


def loaded():
    return LOADED


def test_a_model_that_was_made_once_on_import_is_copied_for_the_plain_loop(tmp_path):
    assert check_here(job(loaded), tmp_path, job(partial(deepcopy, LOADED)))["same"]


def accumulating(parameter):
    parameter.total, parameter.grad = getattr(parameter, "total", 0) + parameter.grad, None
    return parameter.total.clone()


@pytest.mark.parametrize(
    ("planted", "first_step", "cause"),
    [
        ((slice_step, "_pop_gradient", accumulating), 2, "neither agrees with a plain PyTorch loop"),
        ((OptimiserState, "rest", lambda *_: {}), 2, "keep state that no checkpoint holds"),
        ((ForwardWrites, "apply", lambda *_: None), 1, "what is saved after the step does not"),
    ],
    ids=["gradients are never zeroed", "the groups' state is not saved", "what the loss writes is lost"],
)
def test_a_fault_that_one_process_shares_with_the_cluster_is_found(tmp_path, monkeypatch, planted, first_step, cause):
    monkeypatch.setattr(*planted)
    found = check_here(own_jobs.eventful(), tmp_path)
    assert (found["same"], found["first_step"]) == (False, first_step)
    assert cause in found["causes"][0]


@pytest.mark.parametrize(
    ("optimizer", "parameter"),
    [(Coupled, "average"), (partial(own_jobs.averaging, kind=lambda each: Coupled(each[-2:])), "layers.0")],
    ids=["an average is saved at its first values", "an optimiser sees only some tensors"],
)
def test_what_the_cluster_alone_saves_wrongly_is_found(tmp_path, optimizer, parameter):
    found = check_here(own_jobs.eventful(), tmp_path, own_jobs.eventful(optimizer=optimizer))
    assert (found["same"], found["parameter"][: len(parameter)]) == (False, parameter)


def test_a_rate_too_small_to_move_a_weight_is_compared_all_the_same(tmp_path, monkeypatch):
    """Prodigy's starts at 1e-6."""

    def slow(parameters, seen=slice(None)):
        def grow(*_):
            optimiser.param_groups[0]["d"] += sum(each.grad.abs().sum().item() for each in parameters[seen])

        optimiser = torch.optim.SGD([{"params": parameters, "d": 0.0}], lr=1e-9)
        optimiser.register_step_post_hook(grow)
        return optimiser

    own = job(Cnn, optimizer=slow)
    assert check_here(own, tmp_path)["same"]
    divided = check_here(own, tmp_path, job(Cnn, optimizer=partial(slow, seen=slice(2))))
    monkeypatch.setattr(OptimiserState, "rest", lambda *_: {})
    for found, step in ((divided, 1), (check_here(own, tmp_path), 2)):
        assert (found["same"], found["first_step"], found["parameter"]) == (False, step, "param_groups[0]['d']")


def test_state_in_a_hooks_closure_is_found_since_no_checkpoint_holds_it(tmp_path):
    def warming_up(parameters):
        optimiser, steps = own_jobs.sgd(parameters), itertools.count(1)
        optimiser.register_step_pre_hook(lambda *_: optimiser.param_groups[0].update(lr=0.01 * next(steps)))
        return optimiser

    found = check_here(job(Cnn, optimizer=warming_up), tmp_path)
    assert (found["same"], found["first_step"]) == (False, 2)
    assert "no checkpoint holds" in found["causes"][0]


def test_exact_does_not_excuse_a_loss_that_is_not_a_mean(tmp_path):
    found = check_here(job(Cnn, loss=lambda *given: losses(*given).max()), tmp_path, exact=True)
    assert (found["same"], found["first_step"]) == (False, 1)
    assert "not a mean" in found["causes"][1]


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_command_exits_with_1_where_runs_differ_and_exact_mends_them(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(
        "import own_jobs, torch\njob = own_jobs.job(lambda: own_jobs.Cnn(lambda: torch.nn.BatchNorm2d(4)))"
    )
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests")
    found = json.loads(command("check", "job.py", "--workers", 2, "--json", status=1, cwd=tmp_path).stdout)
    assert (found["same"], found["first_step"], len(found["causes"])) == (False, 1, 1)
    mended = command("check", "job.py", "--workers", 2, "--exact", "--steps", 3, cwd=tmp_path).stdout
    assert "agrees with one process over 3 steps. The largest difference is 0." in mended
    assert {path.name for path in tmp_path.iterdir()} <= {"job.py", "__pycache__"}


@pytest.mark.parametrize("kind", ["ctr", "linear"])
def test_the_built_in_jobs_pass(rows, kind):
    found = json.loads(command("check", kind, rows, "--json").stdout)
    assert (found["same"], found["causes"], found["steps"]) == (True, [], 10)


@pytest.mark.slow
def test_with_no_job_the_machine_is_checked():
    found = json.loads(command("check", "--json").stdout)
    assert (found["versions"]["torch"], found["problems"]) == (importlib.metadata.version("torch"), [])
    assert found["ports"] == {"loopback": True, "unix": True}
    assert "Cores: " in command("check").stdout
