"""Exports and deltas: against the runs that they come from."""

import errno
import json
import shutil

import numpy as np
import own_jobs
import pytest
import safetensors.numpy
from graphs import awkward
from support import arrays, assert_same_bits, command, row, synthetic_lines, train, write

import paceline
from paceline import InputError
from paceline.federated.synthetic import write_sites
from paceline.serving import exporting, exports
from paceline.trainer import checkpoints


def export(run, out, since=None, checkpoint=None):
    return exporting.export(exports.read(run, checkpoint), out, since)


def stored(folder):
    """Read an export as another tool would."""
    names = json.loads((folder / "export.json").read_text())["parts"]
    return {key: array for name in names for key, array in safetensors.numpy.load_file(folder / name).items()}


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Three runs that evict, each from the one before; a full export of the first, and a delta for each other."""
    folder = tmp_path_factory.mktemp("days")
    for day in range(3):
        start = {"from": folder / f"run{day - 1}"} if day else {"max_age": 4}
        train(write(folder / f"{day}.tsv", synthetic_lines(300, day)), folder / f"run{day}", **start)
        export(folder / f"run{day}", folder / "exports" / f"day{day}", folder / "exports" if day else None)
    return folder


@pytest.fixture
def shelf(days, tmp_path):
    return shutil.copytree(days / "exports", tmp_path / "shelf")


def test_a_moved_export_of_a_cluster_scores_raw_rows_as_the_final_evaluation_did(rows, unseen_rows, tmp_path):
    summary = train(rows, tmp_path / "run", test=unseen_rows, shape=(1, 2), min_count=2, negative_rate=0.5)
    expected, chances = arrays(tmp_path / "run"), paceline.load(tmp_path / "run").predict(unseen_rows)
    written = json.loads(command("export", tmp_path / "run", tmp_path / "export", "--json").stdout)
    shutil.rmtree(tmp_path / "run")
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    assert paceline.load(moved).evaluate(unseen_rows) == summary["test"]
    raw = write(tmp_path / "raw", [line[2:] for line in unseen_rows.read_text().splitlines()])
    np.testing.assert_array_equal(np.array(command("predict", moved, raw).stdout.split(), np.float32), chances)
    renamed = {key.removeprefix("tensors/"): array for key, array in stored(moved).items()}
    renamed |= {f"embedding.{kind}": renamed.pop(f"{kind}/embedding") for kind in ("ids", "rows")}
    assert_same_bits(renamed, expected)
    assert written["rows"] == len(expected["embedding.ids"])
    assert str(tmp_path.parent) not in (moved / "export.json").read_text()


@pytest.mark.parametrize("job", ["linear", "graph", "federated", "module"])
def test_every_kind_of_job_exports_whole_and_as_a_delta(job, rows, tmp_path):
    given, data = job, rows if job == "linear" else tmp_path / "data"
    if job == "graph":
        awkward(data)
    elif job == "federated":
        data.mkdir()
        write_sites(data, 200, 0, 2)
    elif job == "module":
        given, data = own_jobs.job(), None
    for length in (1, 2):
        lasting = {"rounds" if job == "federated" else "steps": length}
        paceline.train(given, data, out=tmp_path / "run", resume=length > 1, quiet=True, threads=1, **lasting)
        export(tmp_path / "run", tmp_path / str(length), tmp_path / "1" if length > 1 else None, "last")
        run, exported = paceline.load(tmp_path / "run", "last"), paceline.load(tmp_path / str(length))
        assert_same_bits(exported.arrays(), run.arrays())
        assert str(tmp_path.parent) not in (tmp_path / str(length) / "export.json").read_text()
    if data is not None:
        np.testing.assert_array_equal(exported.predict(data), run.predict(data))


def test_a_delta_holds_only_the_rows_that_changed_and_the_ids_that_left(days):
    before, after = (arrays(days / f"run{day}") for day in (1, 2))
    old, new = (
        dict(zip(each["embedding.ids"], map(bytes, each["embedding.rows"]), strict=True)) for each in (before, after)
    )
    delta, changed = stored(days / "exports/day2"), sorted(key for key in new if old.get(key) != new[key])
    assert delta["ids/embedding"].tolist() == changed
    assert delta["evicted/embedding"].tolist() == sorted(old.keys() - new.keys())
    assert len(delta["evicted/embedding"]) > 0
    assert len(changed) < len(new)


def test_base_plus_deltas_equals_a_full_export(days, shelf, unseen_rows, tmp_path, monkeypatch):
    export(days / "run2", tmp_path / "full")
    export(shelf / "day2", tmp_path / "merged")
    assert_same_bits(stored(tmp_path / "merged"), stored(tmp_path / "full"))
    monkeypatch.setattr(exporting, "_PART_BYTES", 10_000)
    export(days / "run2", tmp_path / "in parts")
    assert export(days / "run2", shelf / "again", shelf)["rows"] == 0
    (shelf / "day0").rename(shelf / "renamed")
    for path in (shelf / "day2", shelf / "again", shelf, tmp_path / "in parts"):
        assert_same_bits(arrays(path), arrays(days / "run2"))
    np.testing.assert_array_equal(*(paceline.load(path).predict(unseen_rows) for path in (shelf, days / "run2")))


def test_an_evicted_id_scores_as_if_it_had_never_been_trained(days, shelf, tmp_path):
    train(write(tmp_path / "rare", [row(categories=["rare"])]), tmp_path / "with", **{"from": days / "run2"})
    train(days / "0.tsv", tmp_path / "without", epochs=2, **{"from": tmp_path / "with"})
    train(days / "0.tsv", tmp_path / "kept", epochs=2, max_age=99, **{"from": tmp_path / "with"})
    export(tmp_path / "with", shelf / "with", shelf)
    export(tmp_path / "without", shelf / "without", shelf)
    served, own, kept = (
        paceline.load(path).predict([tmp_path / "rare"] * 2)
        for path in (shelf / "without", tmp_path / "without", tmp_path / "kept")
    )
    assert served[0] == served[1] == own[0] != kept[0]


def test_a_wrong_or_missing_base_is_refused(days, shelf, trained, tmp_path):
    export(trained, tmp_path / "other" / "model")
    with pytest.raises(InputError, match="exported as 'day0', and is not"):
        paceline.load(shelf / "day2", base=tmp_path / "other/model")
    with pytest.raises(InputError, match="other features or shapes"):
        export(days / "run2", shelf / "odd", tmp_path / "other/model")
    with pytest.raises(InputError, match="is not an export"):
        export(days / "run2", shelf / "odd", days / "run1")
    apart = (shelf / "day1").rename(tmp_path / "apart")
    with pytest.raises(InputError, match=r"day2 is a delta.*'day1'.*--base"):
        paceline.load(shelf / "day2")
    assert_same_bits(paceline.load(shelf / "day2", base=[apart, shelf / "day0"]).arrays(), arrays(days / "run2"))


@pytest.mark.parametrize("pattern", ["day0/weights-00001*", "day2/weights-00002*", "day2/export.json"])
def test_damage_anywhere_in_a_chain_is_an_error_that_names_the_file(shelf, pattern):
    file = next(shelf.glob(pattern))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"export is damaged: .*{file.name}"):
        paceline.load(shelf)


def test_a_warm_start_needs_the_whole_run(days, shelf, tmp_path):
    with pytest.raises(InputError, match="no optimiser state"):
        train(days / "1.tsv", tmp_path / "new", **{"from": shelf / "day0"})
    run = shutil.copytree(days / "run0", tmp_path / "run")
    (checkpoints.pick(run).path / "part-00001.safetensors").unlink()
    for attempt in (lambda: train(days / "1.tsv", tmp_path / "new", **{"from": run}), lambda: export(run, shelf / "x")):
        with pytest.raises(InputError, match=r"part-00001\.safetensors cannot be read"):
            attempt()


def test_an_export_replaces_only_an_export_that_nothing_needs_and_only_whole(days, shelf, tmp_path, monkeypatch):
    for out, since, reason in (
        (days / "run0", None, "is not an export"),
        (shelf / "day0", None, "day1 needs"),
        (shelf / "day2", shelf / "day2", "its own base"),
    ):
        with pytest.raises(InputError, match=reason):
            export(days / "run2", out, since)
    export(days / "run0", live := tmp_path / "live")
    export(days / "run1", live)
    before = sorted(tmp_path.rglob("*"))
    assert len(list(live.iterdir())) == 3

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(exporting.saved, "write_manifest", fail)
    for out in (live, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            export(days / "run2", out)
    assert sorted(tmp_path.rglob("*")) == before
    assert_same_bits(arrays(live), arrays(days / "run1"))


def test_a_newer_format_and_a_choice_of_checkpoint_are_refused(shelf):
    with pytest.raises(InputError, match="holds one model"):
        paceline.load(shelf / "day0", "best")
    (file := shelf / "day0/export.json").write_text(file.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        paceline.load(shelf / "day0")


def test_a_delta_may_follow_a_run_that_had_another_group(days, shelf, tmp_path):
    train(days / "1.tsv", tmp_path / "run", group="C1", **{"from": days / "run2"})
    export(tmp_path / "run", shelf / "grouped", since=shelf / "day2")
    figures = paceline.load(shelf / "grouped").evaluate(days / "1.tsv")
    assert "group_auc" in figures
    assert figures == paceline.load(tmp_path / "run").evaluate(days / "1.tsv")
