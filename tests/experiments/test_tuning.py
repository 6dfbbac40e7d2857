"""`paceline tune`."""

import shutil
import sys

import pytest
from experimenting import EXAMPLES, given, results_in, sheet, toml

from paceline.config.sources import gather
from paceline.errors import InputError
from paceline.experiments.base import ExperimentRequest
from paceline.experiments.search import Goal, read_search
from paceline.runs.train import train

STUDY = """
trials = 8
random_trials = 5
[goal]
metric = "logloss"
[base]
job = "linear"
epochs = 3
threads = 1
alpha = 0.1
[search]
alpha = { low = 1e-5, high = 1, log = true }
batch = [50, 100]
"""


def trained_with_best(out):
    return train(gather({}, (), out / "best.toml"), out / "best", resume=False, observe=lambda *_: None)


def course(results):
    return [(each["settings"], each["status"], each["quality"]) for each in results["trials"]]


@pytest.fixture(scope="module")
def studied(rows, unseen_rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("studied")
    given("tune", toml(folder, STUDY), folder / "out", "--data", rows, "--test", unseen_rows)
    return folder / "out"


def test_poor_trials_are_pruned_and_the_best_config_repeats_its_result(studied):
    results = results_in(studied)
    finished, pruned = (
        [each for each in results["trials"] if each["status"] == name] for name in ("finished", "pruned")
    )
    assert results["trials"][0]["settings"]["alpha"] == 0.1
    assert {len(each["curve"]) for each in finished} == {3}
    assert min(len(each["curve"]) for each in pruned) == 2
    summary = trained_with_best(studied)
    assert summary["valid"]["logloss"] == results["best"]["quality"] == min(each["quality"] for each in finished)
    assert summary["test"]["rows"] == 301
    assert len(sheet(studied / "results.csv")) == 8


def test_a_resumed_study_goes_the_same_way_and_never_opens_the_test_rows(studied, rows, tmp_path):
    shutil.copytree(studied, out := tmp_path / "out")
    for number in (6, 7):
        (out / f"records/trial{number:05d}.json").unlink()
    results = given("tune", toml(tmp_path, STUDY), out, "--data", rows, "--test", tmp_path / "absent")
    assert course(results) == course(results_in(studied))
    with pytest.raises(InputError, match="whose batch was"):
        given("tune", toml(tmp_path, STUDY.replace("100", "200")), out, "--data", rows)


@pytest.mark.slow
def test_the_ready_study_stops_each_trial_at_the_target(tmp_path):
    results = given("tune", EXAMPLES / "tune_graph.toml", tmp_path, "--quick")
    assert results["searched"] == ["batch", "lr", "compress", "balance"]
    assert [(each["status"], len(each["curve"])) for each in results["trials"]] == [("finished", 1)] * 2
    assert not list(tmp_path.glob("runs/*/summary.json"))  # It would hold figures on the graph's test split.
    assert trained_with_best(tmp_path)["valid"]["accuracy"] >= results["goal"]["target"]


def test_if_no_trial_reaches_the_target_the_nearest_is_kept(tmp_path, capsys):
    text = "trials = 2\n[base]\njob = 'federated'\nrounds = 2\nstrategy = 'fedavg'"
    text += "\n[search]\nlr = {low = 0.01, high = 1}\nproximal = [0.1]"
    text += "\nstrategy = ['fedavg', 'fedprox']\n[synthetic]\nrows = 500"
    results = given("tune", toml(tmp_path, text), tmp_path / "out", "--target", 1)
    assert [(each["status"], len(each["curve"])) for each in results["trials"]] == [("missed", 2)] * 2
    assert results["trials"][0]["settings"].keys() == {"lr", "strategy"}  # FedAvg has no use for the other.
    assert "No trial reached the target" in capsys.readouterr().out
    assert trained_with_best(tmp_path / "out")["valid"]["accuracy"] == max(
        each["quality"] for each in results["trials"]
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "nothing to search"),
        ("[search]\nlr = {low = 1, high = 0.1}", "low must be under high"),
        ("[search]\nlr = {low = 1}", r"\[search.lr\]: high is missing"),
        ("[search]\noptimizer = {low = 'adam', high = 'sgd'}", "List its choices"),
        ("[search]\nseed = [1, 2]", "must be the same in every trial"),
        ("[search]\nlr = [1, 2]\n[base]\njob = 'linear'", "does not apply to FTRL"),
        ("[search]\nlr = [1, 2]\n[goal]\ntarget = 78", "between 0 and 1"),
        ("[search]\nfanouts = [1, 2]", "does not apply to ctr"),
        ("[search]\nlr = [1, 2]\n[goal]\nmetric = 'test.auc'", "one of auc, logloss"),
        ("[search]\nlr = [1, 2]\n[base]\njob = 'federated'\ndata = 'FILE'\ntest = 'FILE'", "Add --valid"),
    ],
)
def test_a_bad_study_is_refused(tmp_path, text, said):
    with pytest.raises(InputError, match=said):
        given("tune", toml(tmp_path, text.replace("FILE", __file__)), tmp_path / "out")


@pytest.mark.parametrize(
    ("job", "task", "goal"),
    [
        ("graph", "link", Goal("mrr", True, None)),
        ("graph", "regression", Goal("rmse", False, None)),
        ("graph", "multilabel", Goal("auc", True, None)),
        ("graph", "node", Goal("accuracy", True, None)),
        ("ctr", "regression", Goal("rmse", False, None)),
    ],
)
def test_the_default_goal_follows_the_task(rows, tmp_path, job, task, goal):
    file = toml(tmp_path, f"[base]\njob = '{job}'\ntask = '{task}'\ndata = '{rows}'\n[search]\nlr = [0.1, 0.2]")
    assert read_search(ExperimentRequest(file, tmp_path / "out", False, {}, None, print), None, None).goal == goal


def test_one_label_of_several_can_be_the_goal(shop_log, tmp_path):
    base = "job = 'linear'\nlabel = 'clicked,bought'\nepochs = 1\nthreads = 1"
    file = toml(tmp_path, f"trials = 2\n[goal]\nmetric = 'bought.auc'\n[base]\n{base}\n[search]\nalpha = [0.1, 0.5]")
    given("tune", file, tmp_path / "out", "--data", shop_log)
    assert all(each["quality"] > 0.9 for each in results_in(tmp_path / "out")["trials"])


def test_without_optuna_the_install_command_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match=r"pip install -e '.\[tune\]'"):
        given("tune", EXAMPLES / "tune_graph.toml", tmp_path)


def test_no_point_is_tried_twice_and_a_study_ends_when_none_is_left(rows, tmp_path):
    text = "trials = 9\n[base]\njob = 'linear'\nsteps = 1\nthreads = 1\n[search]\nbatch = [10, 20, 30]"
    results = given("tune", toml(tmp_path, text), tmp_path / "out", "--data", rows)
    assert sorted(each["settings"]["batch"] for each in results["trials"]) == [10, 20, 30]
