"""What people expect of a trainer: callbacks, averages, plateaus, metrics, logging, arguments and scoring."""

import json
import warnings
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pytest
import torch
from plain import as_arrays, batches_in_order, plain_model
from sklearn import metrics
from support import ROOT, arrays, assert_close, assert_same_bits, command, json_lines, write
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

import paceline
from paceline import InputError
from paceline.experiments.base import ExperimentRequest
from paceline.experiments.design import read_design
from paceline.models.pytorch.arguments import typed_arguments

ROWS, BATCH, PER_EPOCH = 50, 10, 5
train = partial(paceline.train, batch=BATCH, shuffle=False, device="cpu", threads=1, quiet=True)


def data(rows=ROWS, seed=0):
    inputs = torch.randn(rows, 7, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs[:, :6], (inputs[:, 0] + inputs[:, 6] > 0.5).long())


def loss(model, batch):
    return functional.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1].float())


def job(**fields):
    usual = {
        "model": lambda: nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)),
        "data": data(),
        "loss": loss,
    }
    usual |= {"predict": lambda model, batch: model(batch[0]).sigmoid(), "target": lambda batch: batch[1]}
    return paceline.Job(**usual | {"optimizer": partial(torch.optim.SGD, lr=0.5, momentum=0.9)} | fields)


def loaded(run, checkpoint=None):
    (model := job().model()).load_state_dict(paceline.load(run, checkpoint).state_dict())
    return model


class Shrinking:
    """It has state, and writes to the model."""

    def __init__(self):
        self.seen = {"steps": 0}

    def __call__(self, step, model):
        self.seen["steps"] += 1
        assert step == self.seen["steps"]
        model[2].weight.data.mul_(1 - 0.1 / self.seen["steps"])
        paceline.log(seen=self.seen["steps"] == step)

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


def logging_loss(model, batch):
    paceline.log(input_mean=batch[0].mean())
    if batch[0][0, 0] == data().tensors[0][0, 0] and model.training:
        print("The first row")
        warnings.warn("Mind the first row", stacklevel=1)
    return loss(model, batch)


def on_plateau(optimizer):
    return ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.02)


def by_hand(epochs):
    """Return the averaged model, each epoch's validation loss, and each step's rate and gradient norm."""
    kept, losses, figures, callback = {}, [], {}, Shrinking()

    def after_step(step, model, optimizer):
        norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
        figures[step] = optimizer.param_groups[0]["lr"], norm
        if not kept:
            kept.update(
                average=AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7)), plateau=on_plateau(optimizer)
            )
        callback(step, model)
        if step > 2:
            kept["average"].update_parameters(model)
        if step % PER_EPOCH == 0:
            losses.append(loss(kept["average"], data(33, 1).tensors).item())
            kept["plateau"].step(losses[-1])

    plain_model(job(), batches_in_order(ROWS, BATCH, epochs * PER_EPOCH), after_step)
    return as_arrays(kept["average"].module), losses, figures


@pytest.mark.filterwarnings("ignore:Mind the first row")
@pytest.mark.parametrize(
    "cluster",
    [{}, *(pytest.param({"workers": 2} | each, marks=pytest.mark.slow) for each in ({}, {"servers": 2}))],
    ids=str,
)
def test_callbacks_an_average_and_a_plateau_resume_as_a_plain_loop_goes_on(tmp_path, capsys, cluster):
    logged, (expected, losses, figures) = [], by_hand(6)
    for steps, options in ((13, {}), (30, cluster)):
        own = job(
            loss=logging_loss, valid=data(33, 1), test=data(9, 2), schedule=on_plateau, average=0.7, average_from=2
        )
        own = replace(own, callbacks=[Shrinking()], loggers=[lambda *given: logged.append(given)], metrics=["auc"])
        capsys.readouterr()
        summary = train(own, out=tmp_path, steps=steps, auto_resume=True, **options)
    assert_close(arrays(tmp_path, "last"), expected, 1e-5)
    assert [each["valid"]["loss"] for each in summary["epochs"]] == pytest.approx(losses, rel=1e-4)
    assert figures[30][0] < figures[14][0] < 0.5, "The rate falls before and after the stop."
    assert summary["test"]["loss"] == pytest.approx(loss(loaded(tmp_path), data(9, 2).tensors).item())
    lines = json_lines(tmp_path / "metrics.jsonl")
    lag = "servers" in cluster  # A worker hears of a step with the next one's values.
    assert (lines[-1]["lr"], lines[-1]["grad_norm"]) == pytest.approx(figures[30 - lag], rel=1e-4)
    assert lines[0]["input_mean"] == pytest.approx(data().tensors[0][:BATCH].mean().item())
    assert lines[-1]["seen"] == 1
    assert {step: values["valid_loss"] for step, values in logged if "valid_auc" in values}[30] == pytest.approx(
        losses[-1], rel=1e-4
    )
    assert [step for step, values in logged if "grad_norm" in values].count(30) == 1
    assert logged[-1][1]["test_loss"] == summary["test"]["loss"]
    report, printed = (tmp_path / "report.html").read_text(), capsys.readouterr()
    assert all(title in report for title in ("Learning rate", "Gradient norm", "input_mean"))
    assert printed.out.count("The first row") == 3
    assert not cluster or "Mind the first row" in printed.err


def test_the_average_is_of_what_the_callbacks_leave(tmp_path):
    def clamp(step, model):
        for each in model.parameters():
            each.data.clamp_(-0.01, 0.01)

    train(job(average=0.9, callbacks=[clamp]), out=tmp_path, steps=3)
    assert max(abs(each).max() for each in arrays(tmp_path).values()) <= 0.0100001


def test_an_equal_average_is_that_of_pytorch(tmp_path):
    kept = []

    def after_step(step, model, _):
        kept.append(kept[0] if kept else AveragedModel(model))
        kept[0].update_parameters(model)

    plain_model(job(), batches_in_order(ROWS, BATCH, 8), after_step)
    train(job(average="equal"), out=tmp_path, steps=8)
    assert_close(arrays(tmp_path), as_arrays(kept[0].module), 1e-6)


def test_the_norm_is_from_before_clipping_and_a_failing_logger_only_warns(tmp_path):
    with pytest.warns(UserWarning, match="A logger failed at step 1"):
        train(job(clip_norm=0.01, loggers=[lambda *_: 1 / 0]), out=tmp_path, steps=1)
    assert json_lines(tmp_path / "metrics.jsonl")[0]["grad_norm"] == pytest.approx(by_hand(1)[2][1][1], rel=1e-5)


def test_metrics_are_of_the_whole_set_and_choose_the_model(tmp_path):
    own = {"auc": "auc", "f1": "f1", "accuracy": "accuracy", "rmse": "rmse", "mae": "mae"}
    own["precision"] = lambda predictions, targets: metrics.average_precision_score(targets, predictions)
    summary = train(job(valid=(valid := data(97, 1)), metrics=own), out=tmp_path, epochs=8, best_by="f1")
    scores, labels = loaded(tmp_path)(valid.tensors[0]).sigmoid().detach()[:, 0], valid.tensors[1]
    assert summary["valid"] == pytest.approx(
        {
            "rows": 97,
            "loss": metrics.log_loss(labels, scores),
            "auc": metrics.roc_auc_score(labels, scores),
            "f1": metrics.f1_score(labels, scores > 0.5),
            "accuracy": metrics.accuracy_score(labels, scores > 0.5),
            "rmse": metrics.root_mean_squared_error(labels, scores),
            "mae": metrics.mean_absolute_error(labels, scores),
            "precision": metrics.average_precision_score(labels, scores),
        },
        rel=1e-5,
    )
    by_f1, by_loss = (
        max(summary["epochs"], key=lambda each: sign * each["valid"][name]) for name, sign in (("f1", 1), ("loss", -1))
    )
    assert summary["final_step"] == by_f1["step"] != by_loss["step"]


@pytest.mark.heavy
def test_several_classes_and_torchmetrics_objects(tmp_path):
    torchmetrics = pytest.importorskip("torchmetrics")
    inputs = torch.randn(90, 6, generator=torch.Generator().manual_seed(0))
    rows = TensorDataset(inputs, (inputs[:, :3] + inputs[:, 3:].roll(1, 0)).argmax(1))
    theirs = {"their_auc": torchmetrics.AUROC("multiclass", num_classes=3)}
    theirs["their_f1"] = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    own = job(
        model=lambda: nn.Linear(6, 3), data=rows, valid=rows, predict=lambda model, batch: model(batch[0]),
        loss=lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
        metrics={"auc": "auc", "f1": "f1"} | theirs,
    )  # fmt: skip
    found = train(own, out=tmp_path, epochs=2, best_by="their_auc")["valid"]
    assert (found["auc"], found["f1"]) == pytest.approx((found["their_auc"], found["their_f1"]))
    assert 0.6 < found["auc"] < 1


def test_a_metric_of_a_batch_may_have_its_own_count(tmp_path):
    own = job(
        test=data(37, 1),
        metrics=lambda model, batch: {"of_positives": (batch[0][batch[1] == 1, 0].sum(), batch[1].sum())},
    )
    inputs, labels = data(37, 1).tensors
    assert train(own, out=tmp_path, steps=1)["test"]["of_positives"] == pytest.approx(
        inputs[labels == 1, 0].mean().item()
    )


@pytest.mark.parametrize(
    ("fields", "options", "reason"),
    [
        ({"valid": data()}, {"best_by": "auc"}, "metrics are loss"),
        ({"metrics": ["auc"]}, {"best_by": "auc"}, "needs a metric of validation rows"),
        ({"valid": data(), "metrics": {"mine": lambda *_: 1}}, {"best_by": "mine"}, "max:mine or min:mine"),
        ({"valid": data(), "metrics": ["auc"], "schedule": ReduceLROnPlateau}, {"best_by": "auc"}, "mode='min'"),
        ({"metrics": ["area"]}, {}, "must be one of auc"),
        ({"metrics": ["auc"], "target": None}, {}, "compares predictions with targets"),
        ({"test": data(), "metrics": ["f1"], "predict": lambda _, batch: batch[0][:, 0]}, {}, "Apply a sigmoid"),
        ({"test": data(), "metrics": ["auc"], "target": lambda batch: batch[0]}, {}, "one target for each"),
        ({"callbacks": print}, {}, "list of functions"),
        ({"average": 2}, {}, "a decay such as"),
        ({"loss": lambda *_: paceline.log(lr=1)}, {}, "reported already"),
        ({}, {"arg": {"lr": 1}}, "needs a function that makes the job"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, fields, options, reason):
    with pytest.raises(InputError, match=reason):
        train(job(**fields), out=tmp_path, **options)


def sized(lr: float = 0.1, width: int = 4):
    model = partial(lambda: nn.Sequential(nn.Linear(6, width), nn.Linear(width, 1)))
    return job(model=model, optimizer=partial(torch.optim.SGD, lr=lr))


def test_arguments_stay_with_a_run_and_pass_to_the_next(tmp_path):
    train(sized, out=tmp_path / "first", steps=2, arg={"width": 3, "lr": 0.2})
    train(sized, out=tmp_path / "first", steps=4, resume=True, arg=["lr=0.2"])
    assert_same_bits(
        arrays(tmp_path / "first"), as_arrays(plain_model(sized(0.2, 3), batches_in_order(ROWS, BATCH, 4)))
    )
    with pytest.raises(InputError, match=r"cannot change --arg lr from 0\.2 to 0\.3"):
        train(sized, out=tmp_path / "first", resume=True, arg={"lr": 0.3})
    train(sized, out=tmp_path / "next", from_=tmp_path / "first", arg={"lr": 0.01})
    assert (arrays(tmp_path / "next")["0.bias"].shape, json_lines(tmp_path / "next/metrics.jsonl")[0]["lr"]) == (
        (3,),
        0.01,
    )
    assert paceline.load(tmp_path / "next", job=sized).predict(data(7)).shape == (7,)


def test_arguments_take_the_types_that_the_function_names():
    def function(
        a: int,
        b: "float | None" = 1,
        c: str = "",
        d=False,
        e: tuple[int, ...] = (),
        f=0,
        g: Literal["x", 2] = "x",
        **more,
    ):
        pass

    given = {"a": "3", "b": "none", "c": "007", "d": "true", "e": "4,5", "f": "0.5", "g": "2", "h": "1e-3", "i": "text"}
    expected = {"a": 3, "b": None, "c": "007", "d": True, "e": (4, 5), "f": 0.5, "g": 2, "h": 0.001, "i": "text"}
    assert repr(typed_arguments(function, given)) == repr(expected)
    for wrong, reason in [
        ({}, "needs a, which has no default"),
        ({"a": 1.5}, "a whole number"),
        ({"a": 1, "g": "y"}, "one of x, 2"),
    ]:
        with pytest.raises(InputError, match=reason):
            typed_arguments(function, wrong)
    with pytest.raises(InputError, match=r"no argument rate\. It takes lr, width"):
        typed_arguments(sized, {"rate": 1})


CLASSIFIER = ROOT / "examples/pytorch/image_classifier.py"


def test_an_experiment_varies_arguments(tmp_path):
    lines = [
        "[base]",
        f'source = "{CLASSIFIER}"',
        "arg.rows = 40",
        "[grid]",
        "arg.lr = [0.1, 0.2]",
        '"arg.width" = [2]',
    ]
    design = read_design(ExperimentRequest(write(tmp_path / "grid.toml", lines), tmp_path, False, {}, None, print), 1)
    found = [
        {name: each for name, each in design.settings(variant, 0).items() if "arg" in name}
        for variant in design.variants
    ]
    assert found == [{"arg.rows": 40, "arg.lr": lr, "arg.width": 2} for lr in (0.1, 0.2)]


@pytest.mark.slow
def test_tune_searches_a_rate_and_a_width(tmp_path):
    lines = ["trials = 3", "[base]", f'source = "{CLASSIFIER}"', "arg.rows = 80", "[search]"]
    lines += ["arg.lr = {low = 0.01, high = 0.5, log = true}", "arg.width = {low = 2, high = 6}"]
    command("tune", write(tmp_path / "study.toml", lines), "--out", tmp_path / "study")
    summary = train(CLASSIFIER, out=tmp_path / "best", config=tmp_path / "study/best.toml", steps=1)
    assert 2 <= len(arrays(tmp_path / "best")["1.weight"]) <= 6
    assert summary["valid"]["rows"] == 20


def test_eval_and_predict_take_a_data_set_a_split_or_a_path(tmp_path):
    own = job(test=data(23, 1), metrics=["auc"], read=lambda path: data(int(path), 3))
    summary = train(own, out=tmp_path, holdout=0.2)
    model = paceline.load(tmp_path, job=own)
    assert [model.evaluate(split) for split in ("valid", "test")] == [summary["valid"], summary["test"]]
    for given in (data(31, 3), "31"):
        np.testing.assert_allclose(
            model.predict(given), loaded(tmp_path)(data(31, 3).tensors[0]).sigmoid().detach()[:, 0], 1e-6
        )
    with pytest.raises(InputError, match="not the one that this run trained"):
        paceline.load(tmp_path, job=sized)
    with pytest.raises(InputError, match="does not say how to read"):
        paceline.load(tmp_path, job=job()).predict("rows.csv")


@pytest.mark.slow
def test_the_commands_take_arguments_and_score_with_the_job(tmp_path):
    run, with_job = tmp_path / "run", ("--job", CLASSIFIER)
    summary = json.loads(
        command("train", CLASSIFIER, "--arg", "rows=80", "--arg", "width=3", "--out", run, "--json").stdout
    )
    assert json.loads(command("eval", run, "test", *with_job, "--json").stdout) == pytest.approx(summary["test"])
    chances = np.loadtxt(command("predict", run, "valid", *with_job).stdout.splitlines(), delimiter=",")
    np.testing.assert_allclose(chances.sum(1), np.ones(20), 1e-6)
    assert f"--job {CLASSIFIER}" in command("eval", run, "test", status=2).stderr
