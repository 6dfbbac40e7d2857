import pytest
from support import arrays, assert_same_bits, state, synthetic_lines, train, write

import paceline
from paceline.errors import InputError
from paceline.trainer import checkpoints
from paceline.trainer.executor import LocalExecutor, MembershipChanged
from paceline.trainer.progress import Progress

# An epoch has 11 steps, and the model soon learns its few rows by heart.
OVERFITS = {"epochs": 30, "lr": 0.02, "exact": True, "validate_every": 4, "patience": 3}


@pytest.fixture(scope="module")
def stopped(rows, unseen_rows, tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped") / "run"
    return run, train(rows, run, valid=unseen_rows, test=unseen_rows, keep_checkpoints=1, **OVERFITS)


def history(summary):
    ends = [each for each in summary["epochs"] if each["complete"]]
    return dict(sorted((each["step"], each["valid"]) for each in ends + summary["validations"]))


def assert_same_course(run, summary, stopped):
    assert history(summary) == history(stopped[1])
    for name in ("steps", "final_step", "stopped_early", "valid"):
        assert summary[name] == stopped[1][name]
    assert_same_bits(arrays(run), arrays(stopped[0]))
    assert_same_bits(state(run), state(stopped[0]))


def test_it_stops_once_patience_runs_out_and_keeps_the_best_model(stopped, unseen_rows):
    run, summary = stopped
    losses = {step: valid["logloss"] for step, valid in history(summary).items()}
    assert list(losses) == [step for step in range(1, summary["steps"] + 1) if step % 4 == 0 or step % 11 == 0]
    best = min(losses, key=losses.get)
    assert (summary["stopped_early"], summary["final_step"], list(losses)[-4]) == (True, best, best)
    model = paceline.load(run)
    assert model.step == best
    assert model.evaluate(unseen_rows) == summary["valid"] == summary["test"]


def test_best_by_chooses_another_figure(stopped, rows, unseen_rows, tmp_path):
    summary = train(rows, tmp_path, valid=unseen_rows, **OVERFITS, best_by="auc")
    areas = {step: valid["auc"] for step, valid in history(summary).items()}
    assert summary["final_step"] == max(areas, key=areas.get) != stopped[1]["final_step"]


def test_a_best_step_within_an_epoch_outlives_pruning(rows, tmp_path):
    # The better it knows its training rows, the worse it does on their opposites.
    opposites = write(tmp_path / "valid.tsv", [f"{1 - int(line[0])}{line[1:]}" for line in synthetic_lines(1050)])
    given = {"epochs": 2, "optimizer": "adam", "lr": 0.02, "validate_every": 4, "best_by": "auc"}
    summary = train(rows, tmp_path / "run", valid=opposites, keep_checkpoints=1, **given)
    assert (summary["final_step"], list(checkpoints.saved(tmp_path / "run"))) == (4, [4, 11, 20, 22])


def test_a_cluster_stops_at_the_same_step_with_the_same_model(stopped, rows, unseen_rows, tmp_path):
    assert_same_course(tmp_path, train(rows, tmp_path, valid=unseen_rows, shape=(2, 2), **OVERFITS), stopped)


def test_resuming_neither_spends_patience_nor_renews_it(stopped, rows, unseen_rows, tmp_path):
    last = stopped[1]["steps"]
    assert not train(rows, tmp_path, valid=unseen_rows, steps=last - 2, **OVERFITS)["stopped_early"]
    for _ in range(2):
        assert_same_course(tmp_path, train(rows, tmp_path, resume=True, base={}), stopped)
    assert train(rows, tmp_path, resume=True, base={}, patience=4)["steps"] > last


def test_a_recovery_during_each_save_changes_nothing(stopped, rows, unseen_rows, tmp_path, monkeypatch):
    disturbed, really = set(), LocalExecutor.freeze

    def freeze(executor, step):
        if step in disturbed:
            return really(executor, step)
        disturbed.add(step)
        raise MembershipChanged("A server is gone.")

    monkeypatch.setattr(LocalExecutor, "freeze", freeze)
    assert_same_course(tmp_path, train(rows, tmp_path, valid=unseen_rows, **OVERFITS), stopped)
    assert disturbed == set(history(stopped[1]))


@pytest.mark.parametrize(("losses", "is_over"), [([3, 2, 2], False), ([3, 2, 2, 2], True), ([2, 3, 1, 3], False)])
def test_an_equal_model_is_no_better_and_a_better_one_renews_patience(losses, is_over):
    measured = [{"step": step, "valid": {"loss": loss}} for step, loss in enumerate(losses, 1)]
    assert Progress(step=len(losses), validations=measured).is_out_of_patience(2) == is_over


@pytest.mark.parametrize("name", ["patience", "validate_every"])
def test_it_is_refused_without_validation_rows(rows, tmp_path, name):
    with pytest.raises(InputError, match=r"needs validation rows\. Give --valid DATA"):
        train(rows, tmp_path / "run", **{name: 2})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("every", "warns"), [(0, True), (3, False)])
def test_patience_that_could_never_run_out_gets_a_warning(rows, tmp_path, every, warns):
    said = []
    train(rows, tmp_path, holdout=0.1, patience=2, validate_every=every, observe=lambda _, told: said.append(told))
    assert any("too seldom" in told.get("text", "") for told in said) == warns
