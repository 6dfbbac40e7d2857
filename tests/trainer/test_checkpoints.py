import errno
import json
import shutil

import numpy as np
import pytest
import xxhash
from support import arrays, assert_same_bits, json_lines, row, state, synthetic_lines, train, write

import paceline
from paceline.embedding import table
from paceline.embedding.rules import Adam
from paceline.errors import InputError, PacelineError
from paceline.ps.layout import Layout, ModelSpec
from paceline.ps.ledger import Slice
from paceline.ps.shard import Contribution, Shard, Snapshot
from paceline.trainer import checkpoints
from paceline.trainer.folder import RunFolder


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
def test_damage_is_an_error_that_names_the_file_and_resume_goes_on_from_the_one_before(copy, trained, rows, name, harm):
    file = checkpoints.saved(copy)[22] / name
    content = file.read_bytes()
    file.unlink()
    if harm != "remove":
        altered = content.replace(b'"rows": 2100', b'"rows": 2101') if "json" in name else content[:-1] + b"\x55"
        file.write_bytes(altered if harm == "alter" else content[:-9])
    with pytest.raises(InputError, match=name):
        paceline.load(copy)
    assert_same_bits(arrays(copy, "epoch:1"), arrays(copy, "step:11"))
    said = []
    train(rows, copy, resume=True, epochs=2, observe=lambda _, details: said.append(details.get("text", "")))
    assert name in said[0]
    assert "Resuming after step 20." in said
    assert len(list((copy / "damaged").iterdir())) == 1
    assert_same_bits(state(copy), state(trained))


def test_with_no_whole_checkpoint_resume_refuses_and_moves_nothing(copy, rows):
    for path in (saved := checkpoints.saved(copy)).values():
        (path / "part-00001.safetensors").unlink()
    with pytest.raises(InputError, match=r"step-000000022/part-00001"):
        train(rows, copy, resume=True, epochs=3)
    assert checkpoints.saved(copy) == saved


def test_step_checkpoints_are_pruned_and_epochs_and_the_best_stay_unless_told(rows, unseen_rows, tmp_path):
    common = {"checkpoint_every": 2, "keep_checkpoints": 2, "valid": unseen_rows, "lr": 0.05}
    train(rows, tmp_path, epochs=3, **common)
    assert list(checkpoints.saved(tmp_path)) == [11, 22, 30, 32, 33]
    best = train(rows, tmp_path, epochs=6, resume=True, keep_epochs=1, **common)["final_step"]
    assert best < 55
    assert list(checkpoints.saved(tmp_path)) == [best, 62, 64, 66]


@pytest.mark.parametrize("seed", range(5))
def test_a_snapshot_is_of_one_moment_while_rows_change_and_are_added(monkeypatch, seed):
    monkeypatch.setattr(table, "PAGE_BYTES", 500)
    random, shard = (
        np.random.default_rng(seed),
        Shard(Layout(ModelSpec({"w": (3,)}, {"t": table.TableSpec(2)}, Adam()), 1), 0),
    )

    def step():
        ids = np.unique(random.integers(50 * (1 + shard.ledger.step), size=60).astype(np.uint64))
        sums = {"w": np.ones(3, np.float32), "t": random.standard_normal((len(ids), 2), np.float32)}
        shard.push(Slice(shard.ledger.step, 0, 1, 1), Contribution(1, sums, {"t": ids}))

    for _ in range(5):
        step()
    expected, snapshot = [part.copy() for part in shard.parts()], Snapshot(shard)
    assert len(snapshot) == len(expected) > 4
    for number in [*random.permutation(len(snapshot))] * 2:
        step()
        assert_same_bits(snapshot[number].arrays(), expected[number].arrays())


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
