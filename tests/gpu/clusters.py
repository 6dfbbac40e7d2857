"""Several workers on the stand-in for a GPU, against one process. `test_gpu.py` runs these."""

import os
import signal
from collections import Counter

import graphs
import own_jobs
import pytest
import torch
from support import arrays, assert_close, assert_same_bits, json_lines, members, state, train

import paceline
from paceline import InputError

OWN = {"batch": 20, "shuffle": False, "quiet": True, "threads": 1}
MIXED = {"workers": 2, "device": "cuda,cpu"}


@pytest.fixture
def a_gpu_each(monkeypatch):
    monkeypatch.setenv("STAND_IN_GPUS", "own")


def summed_by(run):
    log = "".join(path.read_text() for path in (run / "logs").glob("worker*"))
    return {name for name in ("NCCL", "gloo") if f"All-reduce through {name}" in log}


@pytest.mark.parametrize(
    ("cluster", "sums"),
    [
        ({"workers": 2, "device": "cuda"}, {"gloo"}),  # They share one GPU.
        (MIXED, {"gloo"}),
        (MIXED | {"collective": "ring"}, set()),
        (MIXED | {"servers": 2}, set()),
    ],
    ids=str,
)
def test_a_click_model_is_that_of_one_cpu(rows, tmp_path, cluster, sums):
    train(rows, tmp_path / "one", dropout=0.2, holdout=0.1)
    train(rows, tmp_path / "run", dropout=0.2, holdout=0.1, **cluster)
    assert_close(state(tmp_path / "run"), state(tmp_path / "one"), 2e-5)
    assert summed_by(tmp_path / "run") == sums


def test_balancing_shares_a_batch_between_a_gpu_and_a_cpu_by_their_speeds(rows, tmp_path):
    settings = {"epochs": 20, "batch": 500, "optimizer": "sgd"}
    train(rows, tmp_path / "one", **settings)
    summary = train(rows, tmp_path / "run", slowdown=(4, 1), **MIXED, **settings)
    assert_close(state(tmp_path / "run"), state(tmp_path / "one"), 1e-4)
    assert summary["workers"][0]["rows"] < summary["workers"][1]["rows"] / 1.5


@pytest.mark.usefixtures("a_gpu_each")
def test_under_nccl_no_dense_tensor_crosses_in_a_step(rows, tmp_path, monkeypatch):
    def crossing(steps):
        (folder := tmp_path / f"log-{steps}").mkdir()
        monkeypatch.setenv("STAND_IN_LOG", str(folder))
        train(rows, tmp_path / str(steps), steps=steps, hidden=(400, 400), batch=20, workers=2, device="cuda")
        moved = Counter()
        for way, size in (line.split() for path in folder.iterdir() for line in path.read_text().splitlines()):
            moved[way] += int(size)
        return moved

    few, more = crossing(2), crossing(12)
    assert summed_by(tmp_path / "12") == {"NCCL"}
    assert more["pageable"] == few["pageable"]
    assert 0 < (more.total() - few.total()) / 10 < 50_000  # The dense tensors have 900,000 bytes.


@pytest.mark.usefixtures("a_gpu_each")
@pytest.mark.parametrize("cluster", [{"workers": 3}, {"workers": 2, "servers": 1}], ids=str)
def test_exact_runs_keep_their_bits_when_a_worker_is_killed(rows, tmp_path, cluster):
    killed, settings = [], {"device": "cuda", "exact": True, "epochs": 3, "grain": 34}

    def kill_once(kind, _):
        if kind == "epoch" and not killed:
            killed.append(members(tmp_path / "run")["worker", 1]["pid"])
            os.kill(killed[0], signal.SIGKILL)

    train(rows, tmp_path / "one", **settings)
    train(rows, tmp_path / "run", observe=kill_once, **cluster, **settings)
    assert "loss" in {each["event"] for each in json_lines(tmp_path / "run" / "events.jsonl")}
    assert_same_bits(state(tmp_path / "run"), state(tmp_path / "one"))


def test_exact_is_refused_on_gpus_and_cpus_together(rows, tmp_path):
    with pytest.raises(InputError, match="cannot hold on GPUs and CPUs together"):
        train(rows, tmp_path, exact=True, **MIXED)


@pytest.mark.usefixtures("a_gpu_each")
@pytest.mark.parametrize(
    "cluster",
    [MIXED, {"workers": 2, "device": "cuda", "partition": "random", "cache": 0.1, "half_features": True}],
    ids=str,
)
def test_a_graph_model_is_that_of_one_cpu(tmp_path, cluster):
    graphs.awkward(tmp_path / "graph")
    graphs.train(tmp_path / "graph", tmp_path / "one", optimizer="sgd", half_features="half_features" in cluster)
    graphs.train(tmp_path / "graph", tmp_path / "run", optimizer="sgd", **cluster)
    assert_close(state(tmp_path / "run"), state(tmp_path / "one"), 1e-5)


@pytest.mark.usefixtures("a_gpu_each")
@pytest.mark.parametrize("cluster", [MIXED, {"workers": 3, "device": "cuda"}, MIXED | {"servers": 1}], ids=str)
def test_a_users_model_is_a_plain_loops(tmp_path, cluster):
    paceline.train(own_jobs.elaborate(), out=tmp_path, steps=12, **OWN, **cluster)
    assert_close(own_jobs.comparable(arrays(tmp_path)), own_jobs.plain_loop(own_jobs.elaborate(), 12), 1e-5)


def test_the_wider_limits_of_check_hide_no_class_weight():
    def loss(model, batch):
        weight = torch.tensor([1, 1.2], device=batch[0].device)
        return torch.nn.functional.cross_entropy(model(*batch[:2]), batch[2], weight)

    found = paceline.check(
        own_jobs.job(own_jobs.Cnn, loss=loss), workers=2, device="cuda", batch=20, steps=2, quiet=True
    )
    assert not found["same"]
    assert "not a mean" in found["causes"][0]


@pytest.mark.usefixtures("a_gpu_each")
def test_check_passes_on_gpus(rows):
    assert paceline.check("ctr", rows, workers=2, device="cuda", hidden=(16,), batch=100, quiet=True)["same"]
    assert paceline.check(own_jobs.elaborate(), workers=2, device="cuda", batch=20, quiet=True)["same"]
