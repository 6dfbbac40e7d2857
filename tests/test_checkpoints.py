import errno
import json
import shutil

import numpy as np
import pytest
import xxhash
from support import arrays, assert_same_bits, json_lines, row, state, synthetic_lines, train, write

import paceline
from paceline.errors import InputError, PacelineError
from paceline.training import checkpoints
from paceline.training.folder import RunFolder


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def test_checkpoints_follow_each_epoch_and_every_n_steps(trained):
    assert list(checkpoints.saved(trained)) == [5, 10, 11, 15, 20, 22]
    picked = [checkpoints.pick(trained, each).progress.step for each in (None, "last", "epoch:1", "step:15")]
    assert picked == [22, 22, 11, 15]


@pytest.mark.parametrize(
    ("choice", "reason"),
    [("step:6", "steps 5, 10"), ("epoch:3", "up to 2"), ("epoch:0", "from 1"), ("best", "never"), ("5", "must be")],
)
def test_a_checkpoint_that_is_not_there_is_explained(trained, choice, reason):
    with pytest.raises(InputError, match=reason):
        paceline.load(trained, choice)


@pytest.mark.parametrize("name", ["part-00000.safetensors", "part-00001.safetensors", "manifest.json"])
@pytest.mark.parametrize("harm", ["remove", "cut", "alter"])
def test_damage_is_a_hard_error_that_names_the_file(copy, rows, name, harm):
    file = checkpoints.saved(copy)[22] / name
    content = file.read_bytes()
    file.unlink()
    if harm != "remove":
        altered = content.replace(b'"rows": 2100', b'"rows": 2101') if "json" in name else content[:-1] + b"\x55"
        file.write_bytes(altered if harm == "alter" else content[:-9])
    with pytest.raises(InputError, match=name):
        paceline.load(copy)
    with pytest.raises(InputError, match=name):
        train(rows, copy, resume=True, epochs=3)
    assert (copy / "summary.json").exists()
    assert_same_bits(arrays(copy, "epoch:1"), arrays(copy, "step:11"))


def test_a_newer_format_is_refused(copy):
    file = checkpoints.saved(copy)[22] / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        paceline.load(copy)


def test_a_full_disk_leaves_the_earlier_checkpoints(copy, rows, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("paceline.ps.saved.write_json", fail)
    with pytest.raises(PacelineError, match=r"No space left.*--resume"):
        train(rows, copy, resume=True, epochs=3)
    assert len(list((copy / "checkpoints").iterdir())) == 6
    assert checkpoints.pick(copy).progress.step == 22


def test_resuming_from_an_earlier_step_repeats_no_metrics_and_no_rows(copy, trained, rows):
    for step in (20, 22):
        shutil.rmtree(checkpoints.saved(copy)[step])
    assert train(rows, copy, resume=True, epochs=2)["rows"] == 2100
    assert_same_bits(state(copy), state(trained))
    steps = [line["step"] for line in json_lines(copy / "metrics.jsonl")]
    assert steps == sorted(steps)


def test_resuming_a_finished_run_trains_nothing(copy, trained, rows):
    assert train(rows, copy, resume=True, base={})["test"] == json.loads((trained / "summary.json").read_text())["test"]
    assert_same_bits(state(copy), state(trained))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"batch": 50}, "--batch from 100 to 50"),
        ({"seed": 1}, "--seed"),
        ({"hidden": 8}, "--hidden"),
        ({"exact": True}, "--exact"),
        ({"steps": 3}, "already at step 22"),
    ],
)
def test_resume_refuses_what_would_change_the_model(copy, rows, change, reason):
    before = (copy / "config.toml").read_text()
    with pytest.raises(InputError, match=reason):
        train(rows, copy, resume=True, **{"epochs": 2} | change)
    assert (copy / "config.toml").read_text() == before


def test_resume_knows_its_rows_by_content(copy, tmp_path):
    lines = synthetic_lines(1050)
    assert train(write(tmp_path / "moved", lines), copy, resume=True, epochs=3)["steps"] == 33
    lines[500] = str(1 - int(lines[500][0])) + lines[500][1:]
    with pytest.raises(InputError, match="training rows are not those"):
        train(write(tmp_path / "edited", lines), copy, resume=True, epochs=4)


def test_a_folder_is_never_overwritten_or_shared(copy, rows, tmp_path):
    with pytest.raises(InputError, match=r"not empty.*--resume"):
        train(rows, copy)
    with pytest.raises(InputError, match="no run to resume"):
        train(rows, tmp_path / "new", resume=True)
    with RunFolder(copy).claimed(), pytest.raises(InputError, match="in use"):
        train(rows, copy, resume=True)


def test_a_warm_start_keeps_the_ids_that_the_new_day_lacks(tmp_path):
    def day(name, keys):
        return write(tmp_path / name, [row(key % 2, categories=[key]) for key in keys])

    train(day("1.tsv", range(1, 1001)), tmp_path / "one")
    train(day("2.tsv", range(990, 1011)), tmp_path / "two", shape=(1, 3), **{"from": tmp_path / "one"})
    one, two = state(tmp_path / "one"), state(tmp_path / "two")
    assert len(two["embedding.ids"]) == 1010 + 25  # The other columns are blank, and each blank has an id.
    untouched = [xxhash.xxh64_intdigest(str(key).encode()) for key in range(1, 990)]
    kept = [
        each["embedding.rows"][np.isin(each["embedding.ids"], np.array(untouched, np.uint64))] for each in (one, two)
    ]
    assert len(kept[0]) == 989
    np.testing.assert_array_equal(*kept)


def test_a_warm_start_goes_on_as_a_second_epoch_would(rows, tmp_path):
    train(rows, tmp_path / "both", shuffle=False, epochs=2)
    train(rows, tmp_path / "first", shuffle=False)
    train(rows, tmp_path / "second", shuffle=False, seed=5, **{"from": tmp_path / "first"})
    assert_same_bits(state(tmp_path / "second"), state(tmp_path / "both"))
    with pytest.raises(InputError, match="--from cannot change --embedding-dim"):
        train(rows, tmp_path / "third", embedding_dim=5, **{"from": tmp_path / "first"})
