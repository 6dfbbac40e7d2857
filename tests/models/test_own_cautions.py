"""What `train` finds out about a user's job before it starts, and how it identifies their data."""

import itertools
import json
import random
import shutil
import threading
from functools import partial

import numpy as np
import own_jobs
import pytest
import torch
from own_jobs import BATCH, ROWS, All, Cnn, job, plain_loop
from support import ROOT, arrays, assert_close
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.nn import functional
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

import paceline
from paceline import InputError
from paceline.cluster.running_job import running
from paceline.config.sources import gather
from paceline.models.pytorch import forking
from paceline.models.pytorch.data_digest import DataDigest
from paceline.runs.prepare import prepare

train = partial(paceline.train, batch=BATCH, steps=4, shuffle=False, device="cpu", threads=1, quiet=True)


def said(own, tmp_path, **settings):
    lines = []
    with running(own):
        given = gather({"job": "module", "batch": BATCH, "device": "cpu", "threads": 1} | settings)
        prepare(given, tmp_path, tmp_path, None, False, lines.append)
    return [line for line in lines if "computing threads" not in line]


def uniform():
    """Like a new language model, it gives every target the same loss."""
    model = Cnn()
    for parameter in model.layers[5].parameters():
        nn.init.zeros_(parameter)
    return model


def over_tokens(model, batch):
    targets = torch.where(batch[1] < 20, batch[1] % 2, -100)
    return functional.cross_entropy(model(*batch[:2])[:, :, None].expand(-1, -1, 4), targets)


def in_batch_negatives(model, batch):
    found = model(*batch[:2])
    return functional.cross_entropy(found @ found.T, torch.arange(len(found)))


def penalised(model, batch):
    return own_jobs.loss(model, batch) + sum(each.square().sum() for each in model.parameters())


def with_backbone(learns=True):
    model = Cnn(nn.Dropout)
    model.layers.eval().requires_grad_(learns)
    model.spare = nn.Linear(1, 1)
    return model


class Anneals:
    def __init__(self, optimiser):
        self.model = optimiser.model

    def step(self):
        self.model.temperature = random.random()


def knowing_its_model(parameters):
    optimiser = own_jobs.sgd(parameters)
    optimiser.model = parameters.module
    return optimiser


class ScheduleFree(torch.optim.SGD):
    def eval(self):
        pass


def linear_job(labels, model=lambda: nn.Linear(2, 2), **options):
    inputs = torch.randn(len(labels), 2, generator=torch.Generator().manual_seed(0))
    return job(
        model,
        data=TensorDataset(inputs, labels),
        loss=lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1], **options),
    )


ONE_POSITIVE = (torch.arange(400) == 7).long()
MOSTLY_IGNORED = torch.where(torch.arange(400) % 100 == 0, 1, -100)
TWO, EXACT = {"workers": 2}, {"exact": True, "grain": 4}


@pytest.mark.parametrize(
    ("own", "settings", "start", "words"),
    [
        (job(uniform, loss=over_tokens), TWO, "Warning: the loss will be computed on each worker's", "not a mean"),
        (job(Cnn, loss=in_batch_negatives), EXACT, "Warning: the loss will be computed on each grain of 4", "in-batch"),
        (job(partial(Cnn, nn.Dropout), loss=in_batch_negatives), EXACT, "Warning: the loss", "not a mean"),
        (job(Cnn, loss=lambda m, b: own_jobs.loss(m, b) * len(b[0])), TWO, "Warning: the loss", "is a sum"),
        (job(Cnn, loss=lambda m, b: own_jobs.loss(m, b) * torch.rand(())), TWO, "The loss is", "could not test"),
        (job(partial(Cnn, lambda: nn.BatchNorm2d(4))), EXACT, "Warning: the model's batch norm", "grain of 4"),
        (linear_job(ONE_POSITIVE, weight=torch.tensor([1.0, 50.0])), TWO, "Warning: the loss", "class weights"),
        (linear_job(MOSTLY_IGNORED), EXACT, "Warning: the loss", "ignored targets"),
        (linear_job(torch.full((20,), -100)), EXACT, "The loss is", "was not finite"),
        (linear_job(ONE_POSITIVE, lambda: nn.Sequential(nn.Linear(2, 2).eval())), {}, "Warning: model[0] will", ""),
        (job(with_backbone), {}, "Warning: layers will learn in eval mode", ".train()"),
        (job(partial(with_backbone, False)), {}, "layers will stay in eval mode", ""),
        (job(Cnn, optimizer=ScheduleFree), {}, "Warning: ScheduleFree has an eval()", ""),
        (job(Cnn, optimizer=knowing_its_model, schedule=Anneals), {"servers": 1}, "Warning: the opt", "temperature"),
    ],
)
def test_what_will_differ_from_a_plain_loop_is_said_at_the_start(tmp_path, own, settings, start, words):
    (line,) = said(own, tmp_path, **settings)
    assert line.startswith(start)
    assert words in line


@pytest.mark.parametrize(
    ("own", "settings"),
    [
        (job(All), TWO),
        (job(Cnn, loss=own_jobs.in_half), TWO),
        (job(Cnn, loss=penalised), {"workers": 2, "servers": 2}),
        (job(partial(Cnn, nn.Dropout)), EXACT),
        (job(lambda: Cnn(nn.Dropout).eval()), {}),
        (job(Cnn, loss=in_batch_negatives), {}),
        (job(Cnn, loss=in_batch_negatives), {"workers": 2, "sync": "async"}),
    ],
)
def test_nothing_is_said_of_a_job_that_trains_as_a_plain_loop(tmp_path, own, settings):
    assert said(own, tmp_path, **settings) == []


def test_a_nan_that_only_a_grain_has_is_not_blamed_on_the_learning_rate(tmp_path):
    with pytest.raises(InputError, match=r"NaN on a grain of 4 rows, but is [\d.]+ on the whole batch"):
        train(linear_job(MOSTLY_IGNORED[:BATCH]), out=tmp_path, **EXACT)


def test_a_buffer_that_gets_its_shape_from_the_first_batch_is_refused_with_a_remedy_that_works(tmp_path):
    def observed(warm):
        model = nn.Sequential(PerChannelMinMaxObserver(ch_axis=1), nn.Linear(2, 2))
        if warm:
            model(torch.zeros(1, 2))
        return model

    with pytest.raises(InputError, match=r"changes its shape.*run one batch through the model"):
        said(linear_job(ONE_POSITIVE, partial(observed, False)), tmp_path)
    assert said(linear_job(ONE_POSITIVE, partial(observed, True)), tmp_path) == []


def test_trials_leave_no_trace_in_the_users_objects(tmp_path):
    def counting():
        calls, made = itertools.count(1), []

        def model():  # The same one every time, as when it was loaded beforehand.
            made[:] = made or [own_jobs.Eventful(thaw_at=2)]
            return made[0]

        def loss(*given):
            return own_jobs.loss(*given) * next(calls)

        return job(model, loss=loss, test=own_jobs.data(9, 1), metrics=own_jobs.accuracy)

    train(counting(), out=tmp_path, exact=True, grain=BATCH)
    assert_close(arrays(tmp_path), plain_loop(counting(), 4), 1e-7)


def test_a_trial_that_fails_or_hangs_only_warns(tmp_path, monkeypatch):
    lines = said(job(Cnn, loss=lambda *_: 1 / 0), tmp_path, workers=2)
    assert "could not tell whether the loss is a mean over rows, since it raised ZeroDivisionError" in lines[-1]
    monkeypatch.setattr(forking, "_SECONDS", 0)
    with pytest.raises(forking.TrialFailed, match="took over 0 seconds"):
        forking.in_fork(threading.Event().wait)


class Held(Dataset):
    def __init__(self, pixels, ids, labels):
        self.pixels, self.columns, self.labels = pixels.numpy(), {"ids": ids}, labels.tolist()
        self.reads, self.cache = 0, [None] * len(labels)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.reads += 1
        self.cache[index] = self.pixels[index], self.columns["ids"][index], self.labels[index]
        return self.cache[index]


FORMS = {
    "tensors": TensorDataset,
    "a list of tuples": lambda *columns: list(zip(*columns, strict=True)),
    "a list of dicts": lambda *columns: [{"row": [each[at].tolist() for each in columns]} for at in range(ROWS)],
    "parts": lambda *columns: Subset(ConcatDataset([TensorDataset(*columns)] * 2), range(ROWS)),
    "a class": Held,
    "part of a class": lambda *columns: Subset(Held(*columns), list(range(ROWS))),
}


@pytest.mark.parametrize("form", FORMS)
def test_one_changed_value_in_any_column_changes_the_digest(form):
    def digest(changed):
        columns = own_jobs.data().tensors
        if changed is not None:
            columns[changed].view(ROWS, -1)[1, -1] += 1
        return DataDigest(FORMS[form](*columns)).digest

    assert digest(None) == digest(None)
    assert len({digest(changed) for changed in (None, 0, 1, 2)}) == 4


def test_files_may_lie_in_another_folder_on_another_machine():
    one, moved, other = (DataDigest([name]).digest for name in ("/a/1.png", "/b/c/1.png", "/a/2.png"))
    assert one == moved != other


@pytest.mark.parametrize("form", [TensorDataset, Held])
def test_resume_refuses_a_changed_label_outside_the_sample(tmp_path, form):
    columns = own_jobs.data().tensors
    own = job(Cnn, data=form(*columns))
    train(own, out=tmp_path, steps=1)
    train(own, out=tmp_path, steps=2, resume=True)
    columns[2][1] ^= 1
    with pytest.raises(InputError, match="The data has changed"):
        train(job(Cnn, data=form(*columns)), out=tmp_path, resume=True)


def test_what_is_checked_of_other_data_is_said(tmp_path):
    (line,) = said(job(Cnn, data=Held(*own_jobs.data().tensors)), tmp_path)
    assert "its length and 32 of its items, and its attributes pixels, columns, labels." in line


class Augmented(TensorDataset):
    def __getitem__(self, index):
        pixels, *rest = super().__getitem__(index)
        return pixels + np.random.default_rng().random(), *rest


def test_data_with_its_own_generator_resumes_once_it_is_unchecked(tmp_path):
    own = job(Cnn, data=Augmented(*own_jobs.data().tensors))
    train(own, out=tmp_path, steps=1)
    with pytest.raises(InputError, match="check_data=false"):
        train(own, out=tmp_path, resume=True)
    assert train(own, out=tmp_path, resume=True, check_data=False)["steps"] == 4
    with pytest.raises(InputError, match="The data has changed"):
        train(job(Cnn, data=own_jobs.data(ROWS - 1)), out=tmp_path, resume=True, check_data=False)


def test_a_run_of_the_first_release_resumes_on_its_data_and_on_no_other(tmp_path):
    def counted(offset):
        inputs = torch.arange(offset, offset + 100.0)[:, None] / 64
        return paceline.Job(
            model=lambda: nn.Linear(1, 1),
            data=TensorDataset(inputs, 2 * inputs),
            loss=lambda model, batch: functional.mse_loss(model(batch[0]), batch[1]),
            optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        )

    run = shutil.copytree(ROOT / "tests/stored_own/format-1", tmp_path / "run")
    (manifest,) = run.glob("checkpoints/*/manifest.json")
    assert json.loads(manifest.read_text())["fingerprints"]["train"].endswith(":0:100")
    with pytest.raises(InputError, match="The data has changed"):
        train(counted(1), out=run, resume=True)
    train(counted(0), out=run, resume=True)
    train(counted(0), out=tmp_path / "new")
    assert_close(arrays(run), arrays(tmp_path / "new"), 1e-6)
