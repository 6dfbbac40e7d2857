"""The experiments in examples/, at their quick size, and their designs at full size."""

import re
from pathlib import Path

import pytest
from experimenting import EXAMPLES, given, means, sheet

from paceline.experiments import scaling
from paceline.experiments.base import ExperimentRequest
from paceline.experiments.design import read_design


@pytest.fixture
def quick(tmp_path):
    def run(name, *options):
        results = given("experiment", EXAMPLES / f"{name}.toml", tmp_path, "--quick", *options)
        assert {row["synthetic"] for row in sheet(tmp_path / "results.csv")} == {"True"}
        titles = re.findall("^### .*", (tmp_path / "results.md").read_text(), re.MULTILINE)
        assert {("synthetic" in title, "emulated" in title) for title in titles} == {(True, results["emulated"])}
        return results

    return run


def full(name):
    return read_design(ExperimentRequest(EXAMPLES / f"{name}.toml", Path("unused"), False, {}, None, print), None)


def test_full_sizes():
    assert full("click").base.synthetic["data"] == 1_000_000
    assert (full("capacity").base.settings["epochs"], len(full("capacity").seeds)) == (50, 5)
    assert [len(full(name).variants) for name in ("ablation", "scaling", "failures", "federated")] == [11, 5, 8, 7]


@pytest.mark.parametrize(("cores", "slowdown"), [(2, (12,) * 3), (8, None)])
def test_workers_are_paced_only_if_they_outnumber_the_cores(monkeypatch, cores, slowdown):
    monkeypatch.setattr(scaling, "usable_cores", lambda: cores)
    assert full("scaling").variants[1].changes.get("slowdown") == slowdown


def test_click(quick, tmp_path):
    aucs = means(quick("click"), "auc")
    assert len(aucs) == 12
    assert aucs["hidden=400 batch=64 fraction=1"] != aucs["hidden=400 batch=64 fraction=0.01"]
    assert "AUC against fraction (synthetic)" in (tmp_path / "report.html").read_text()
    assert not list(tmp_path.glob("runs/*/checkpoints"))


@pytest.mark.slow
def test_capacity(quick, tmp_path, capsys):
    results = quick("capacity", "--epochs", 3)
    assert capsys.readouterr().err.startswith("Machine: ")
    assert "epochs = 3" in (tmp_path / "runs/equal.seed0/config.toml").read_text()
    assert results["emulated"]
    for metric in ("utilisation", "communication_share", "accuracy"):
        assert all(0 < mean <= 1 for mean in means(results, metric).values())


@pytest.mark.slow
def test_ablation(quick):
    results = quick("ablation")
    gains = {
        metric: {each["variant"]: each["gain"]["mean"] for each in found}
        for metric, found in results["ablation"].items()
    }
    assert gains["traffic_mb"]["communication"] > 0
    assert gains["feature_memory_mb"]["memory"] > gains["feature_memory_mb"]["communication"] == 0
    assert min(means(results, "peak_memory_mb").values()) > 0
    assert sum(each["beyond_sum"] is not None for each in results["ablation"]["seconds"]) == 5


@pytest.mark.slow
def test_scaling(quick, tmp_path):
    found = quick("scaling")["scaling"]
    assert [(row["workers"], row["ideal"]) for row in found["runs"]] == [(2, 1), (3, 1.5), (4, 2), (6, 3), (8, 4)]
    assert found["projected"]["runs"][-1]["workers"] == 256
    assert found["projected"]["model"]["pushed_bytes"] > 0
    assert "### Speed-up (projected, synthetic" in (tmp_path / "results.md").read_text()


@pytest.mark.slow
def test_failures(quick):
    results = quick("failures")
    assert set(means(results, "same_model").values()) == {1}
    assert {name for name, lost in means(results, "lost_seconds").items() if not lost} == {"undisturbed", "standby"}


@pytest.mark.slow
def test_federated(quick, tmp_path):
    spent = list(means(quick("federated"), "epsilon").values())
    assert spent[:3] == [None] * 3
    assert spent[3:] == pytest.approx([8, 2, 1, 0.25], rel=0.01)
    assert "Accuracy against epsilon" in (tmp_path / "report.html").read_text()
