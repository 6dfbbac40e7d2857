import json
import os
import shutil

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from support import assert_same_bits, command, row, state, synthetic_lines, write

import paceline


def test_a_moved_run_scores_raw_rows_as_the_final_evaluation_did(trained, unseen_rows, tmp_path):
    moved = tmp_path / "moved"
    shutil.copytree(trained / "checkpoints", moved / "checkpoints")
    lines = unseen_rows.read_text().splitlines()
    written = command("predict", moved, write(tmp_path / "new", [line[2:] for line in lines])).stdout.splitlines()
    chances, labels = np.array(written, float), [int(line[0]) for line in lines]
    final = json.loads((trained / "summary.json").read_text())["test"]
    assert roc_auc_score(labels, chances) == pytest.approx(final["auc"], abs=1e-12)
    assert log_loss(labels, chances) == pytest.approx(final["logloss"], abs=1e-6)
    assert json.loads(command("eval", moved, unseen_rows, "--json").stdout) == final
    np.testing.assert_array_equal(chances.astype(np.float32), paceline.load(moved).predict(unseen_rows))


def test_an_unseen_id_scores_the_same_alone_and_in_a_batch_and_is_not_stored(trained, tmp_path):
    model, novel = paceline.load(trained), row(categories=["never seen"])
    before = model.arrays()
    alone = model.predict(write(tmp_path / "alone", [novel]))
    among = model.predict(write(tmp_path / "among", [novel, *synthetic_lines(5000, 3), novel]))
    assert alone[0] == among[0] == among[-1]
    assert_same_bits(model.arrays(), before)


def test_one_evaluation_does_not_affect_the_next(trained, rows, unseen_rows):
    model = paceline.load(trained)
    model.evaluate(rows)
    assert model.evaluate(unseen_rows) == paceline.load(trained).evaluate(unseen_rows)


@pytest.mark.slow
def test_ids_do_not_depend_on_pythons_hash_seed(rows, tmp_path):
    outputs = []
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        cluster = ["--workers", 2] if seed == "2" else []
        command("train", "ctr", rows, "--hidden", 8, "--exact", *cluster, "--out", tmp_path / seed, env=environment)
        outputs.append(command("predict", tmp_path / "1", rows, env=environment).stdout)
    assert outputs[0] == outputs[1]
    assert_same_bits(state(tmp_path / "1"), state(tmp_path / "2"))
    assert json.loads(next(tmp_path.glob("1/checkpoints/*/manifest.json")).read_text())["features"]["hash"] == "xxh64"


def test_large_numbers_as_categories_stay_distinct(trained, tmp_path):
    keys = [2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**64 - 1]
    assert len(set(paceline.load(trained).predict(write(tmp_path / "rows", [row(categories=[k]) for k in keys])))) == 5


def test_a_skipped_row_keeps_its_line_and_a_failure_keeps_the_old_output(trained, tmp_path):
    data, output = write(tmp_path / "rows", [row(""), "bad", row("")]), write(tmp_path / "out", ["old"])
    assert "line 2" in command("predict", trained, data, "-o", output, status=2).stderr
    assert output.read_text() == "old\n"
    command("predict", trained, data, "-o", output, "--bad-rows", "skip")
    first, skipped, last = output.read_text().splitlines()
    assert (skipped, first, len(first.lstrip("0."))) == ("nan", last, 9)
    printed = command("predict", trained, "-", "--bad-rows", "skip", "--json", input=data.read_text()).stdout
    assert json.loads(printed) == {"rows": 2, "skipped_rows": 1, "predictions": [float(first), None, float(first)]}
    assert "also an input" in command("predict", trained, data, "-o", data, status=2).stderr


def test_files_with_and_without_labels_can_be_predicted_together_but_not_evaluated(trained, tmp_path):
    model = paceline.load(trained)
    both = [write(tmp_path / "a", [row()]), write(tmp_path / "empty", []), write(tmp_path / "b", [row(None)])]
    first, second = model.predict(both)
    assert first == second
    assert len(model.predict(both[1])) == 0
    with pytest.raises(paceline.InputError, match="no label column"):
        model.evaluate(both)


def test_an_unfinished_run_says_which_step_is_used(trained, unseen_rows, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("summary.json"))
    done = command("predict", run, unseen_rows, "-o", "-")
    assert "has not finished. This is its model after step 22" in done.stderr
    assert len(done.stdout.splitlines()) == 301


def test_evaluating_only_bad_rows_is_an_error(trained, tmp_path):
    with pytest.raises(paceline.InputError, match="All 2 rows are bad"):
        paceline.load(trained).evaluate(write(tmp_path / "rows", [row("")] * 2), bad_rows="skip")
