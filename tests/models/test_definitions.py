"""Each compiled path against the PyTorch module that defines it, and a job that another package registers."""

import json
import os
import tomllib

import numpy as np
import pytest
import torch
from support import ROOT, SMALL, assert_close, assert_same_bits, command, state, train, write

import paceline
from paceline import jobs
from paceline.errors import UserCodeError
from paceline.metrics.objectives import BINARY, MULTICLASS
from paceline.metrics.scores import Scores

EXAMPLE = ROOT / "examples" / "fwfm"
SGD = {"optimizer": "sgd", "steps": 6}


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {**SMALL, "model": each, "dropout": 0.2, "embedding_l2": 0.01, "lr": 0.02}
            for each in ("dnn", "deepfm", "dcn")
        ),
        {"job": "linear", "batch": 100},
    ],
    ids=lambda settings: settings.get("model", "linear"),
)
def test_a_compiled_path_learns_what_its_module_does(rows, tmp_path, settings):
    train(rows, tmp_path / "first", base=settings | SGD | {"steps": 0})
    for kernel in ("auto", "autograd"):
        train(rows, tmp_path / kernel, base=settings | SGD, kernel=kernel)
    first, learned = state(tmp_path / "first"), state(tmp_path / "auto")
    assert all(np.abs(learned[name] - first[name]).max() > 1e-4 for name in first if "." not in name[-5:])
    assert_close(learned, state(tmp_path / "autograd"), 2e-6)


@pytest.mark.parametrize(("objective", "shape"), [(BINARY, (50,)), (MULTICLASS, (50, 4))])
def test_an_objectives_numpy_arithmetic_is_that_of_its_loss(objective, shape):
    rng = np.random.default_rng(0)
    logits, weights = 5 * rng.standard_normal(shape, np.float32), rng.random(50, np.float32)
    labels = rng.integers(0, shape[1] if shape[1:] else 2, 50).astype(np.float32)
    leaf = torch.from_numpy(logits).requires_grad_()
    total, count = objective.loss(leaf, torch.from_numpy(labels), torch.from_numpy(weights))
    assert (total.item(), count) == (pytest.approx(Scores(objective, logits, labels, 0, weights).loss(), 1e-5), 50)
    np.testing.assert_allclose(
        objective.gradient(logits, labels, weights), torch.autograd.grad(total, leaf)[0], atol=1e-6
    )


@pytest.fixture
def example_installed(tmp_path, monkeypatch):
    """As pip leaves it: the module on the path, and its entry point in a record of the package."""
    declared = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [line for group, named in declared.items() for line in (f"[{group}]", *map(" = ".join, named.items()))]
    write(tmp_path / "site/paceline_fwfm-1.0.dist-info/entry_points.txt", lines)
    write(tmp_path / "site/paceline_fwfm-1.0.dist-info/METADATA", ["Name: paceline-fwfm"])
    for folder in (EXAMPLE, tmp_path / "site"):
        monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (EXAMPLE, tmp_path / "site"))))
    jobs.installed.cache_clear()
    yield
    jobs.installed.cache_clear()


def test_another_packages_job_is_trained_scored_exported_and_reported(example_installed, rows, tmp_path):
    options = ["--pair-init", 0.3, "--dropout", 0.1, "--batch", 100, "--epochs", 2, "--lr", 0.01, "--exact"]
    said = command("train", "fwfm", rows, *options, "--test", rows, "--workers", 2, "--out", tmp_path / "run", "--json")
    settings = {"pair_init": 0.3, "dropout": 0.1, "batch": 100, "epochs": 2, "lr": 0.01, "exact": True}
    paceline.train("fwfm", rows, out=tmp_path / "alone", quiet=True, **settings)
    assert_same_bits(state(tmp_path / "run"), state(tmp_path / "alone"))
    assert "pair_init" in (tmp_path / "run/report.html").read_text()
    command("export", tmp_path / "run", tmp_path / "export")
    model = paceline.load(tmp_path / "export")
    assert model.evaluate(rows) == json.loads(said.stdout)["test"]
    assert model.evaluate(rows)["auc"] > 0.8
    np.testing.assert_array_equal(model.predict(rows), paceline.load(tmp_path / "alone").predict(rows))
    assert paceline.check("fwfm", rows, steps=2, workers=2, quiet=True)["same"]
    with pytest.raises(paceline.InputError, match="--pair-init does not apply to ctr"):
        paceline.train("ctr", rows, out=tmp_path / "ctr", pair_init=0.3)


@pytest.mark.parametrize(
    ("layer", "cause"), [(torch.nn.BatchNorm1d(1), "has the buffer"), (torch.nn.Dropout(), "Use inputs.dropout")]
)
def test_a_module_that_would_depend_on_the_cluster_is_refused(
    example_installed, rows, tmp_path, monkeypatch, layer, cause
):
    monkeypatch.setattr(jobs.job_type("fwfm"), "module", lambda *_: torch.nn.Sequential(layer), raising=False)
    with pytest.raises(paceline.InputError, match=cause):
        paceline.train("fwfm", rows, out=tmp_path / "run", quiet=True)


def test_a_job_that_cannot_be_loaded_is_named_and_stops_no_other(example_installed, rows, tmp_path, monkeypatch):
    monkeypatch.setitem(jobs.installed(), "typo", "paceline_fwfm:FwmJob")
    with pytest.raises(paceline.InputError, match="The job typo cannot be loaded from paceline_fwfm:FwmJob"):
        paceline.train("typo", rows, out=tmp_path / "typo", quiet=True)
    assert paceline.train("fwfm", rows, out=tmp_path / "run", quiet=True, pair_init=0.3, steps=1)


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_an_error_in_a_jobs_module_is_shown_as_its_own(example_installed, rows, tmp_path, monkeypatch, method):
    monkeypatch.setattr(f"paceline_fwfm.Fwfm.{method}", lambda *_: 1 / 0)
    with pytest.raises(UserCodeError, match=r"(?s)test_definitions\.py.*ZeroDivisionError"):
        paceline.train("fwfm", rows, out=tmp_path / "run", quiet=True)


@pytest.mark.slow
def test_check_points_at_a_module_that_mixes_rows(example_installed, rows, tmp_path):
    source = (EXAMPLE / "paceline_fwfm.py").read_text().replace("(joined, 0)", "(joined - joined.mean(0), 0)")
    write(tmp_path / "site/paceline_mixing.py", [source])
    write(
        tmp_path / "site/paceline_fwfm-1.0.dist-info/entry_points.txt",
        ["[paceline.jobs]", "mixing = paceline_mixing:FwfmJob"],
    )
    found = paceline.check("mixing", rows, steps=1, workers=2, quiet=True)
    assert not found["same"]
    assert "depends on other rows" in found["causes"][0]
