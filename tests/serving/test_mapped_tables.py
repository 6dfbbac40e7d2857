"""Mapped tables: against dictionaries in memory, and with their files changed under them."""

import errno
import hashlib
import os
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import stored
from support import arrays, assert_same_bits, train, write

import paceline
from paceline import InputError, PacelineError
from paceline.config.schema import Settings
from paceline.embedding.table import HashTable, TableSpec
from paceline.ps import saved
from paceline.serving import deltas, exporting, exports, lookup, scratch, sorted_table, sorting, tensor_files
from paceline.serving.sorted_table import SortedTable, TableRows
from paceline.serving.stored import StoredModel
from paceline.trainer import checkpoints

IDS = {
    "hashes": lambda random, count: random.integers(2**64, size=count, dtype=np.uint64),
    "indices": lambda random, count: random.integers(2 * count + 1, size=count, dtype=np.uint64),
    "both ends": lambda random, count: random.integers(-count, count + 1, size=count).view(np.uint64),
    "skewed": lambda random, count: (2 ** random.uniform(0, 63, count)).astype(np.uint64),
}


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a few hundred rows take many blocks, several merge passes, and files."""
    monkeypatch.setattr(sorted_table, "_BLOCK_BYTES", 600)
    monkeypatch.setattr(sorting, "_RUN_BYTES", 400)
    monkeypatch.setattr(sorting, "_FAN_IN", 3)
    monkeypatch.setattr(scratch, "_SPILL_BYTES", 500)


def random_rows(random, kind, count, dim):
    ids = np.unique(IDS[kind](random, count))
    return TableRows(ids, random.standard_normal((len(ids), dim), np.float32))


def in_pieces(random, rows):
    cuts = np.sort(random.integers(len(rows.ids) + 1, size=4))
    return SortedTable(rows.values.shape[1], map(TableRows, np.split(rows.ids, cuts), np.split(rows.values, cuts)))


def listed(table):
    return list(zip(table.copy("ids").tolist(), map(bytes, table.copy("rows")), strict=True))


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize(("count", "buckets"), [(0, 99), (1, 99), (2, 1), (900, 1), (900, 50), (900, 9999)])
def test_a_lookup_reads_as_a_hash_table_does(kind, count, buckets, monkeypatch):
    monkeypatch.setattr(lookup, "_MAX_BUCKETS", buckets)
    monkeypatch.setattr(lookup, "_PIECE_ROWS", 300)
    random, spec = np.random.default_rng(count + buckets), TableSpec(3, spread=0.1, key=5)
    rows, reference = random_rows(random, kind, count, 3), HashTable(spec, 0)
    reference.restore(rows.ids, rows.values[:, None])
    ends = np.array([0, 2**63, 2**64 - 1], np.uint64)
    wanted = random.permutation(np.concatenate([rows.ids, rows.ids + 1, rows.ids - 1, IDS[kind](random, 99), ends]))
    assert lookup.Lookup(in_pieces(random, rows), spec).read(wanted).tobytes() == reference.read(wanted).tobytes()


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize("dim", [1, 200])
def test_sorting_in_runs_equals_sorting_at_once(kind, dim, small_blocks):
    random, sorter = np.random.default_rng(dim), sorting.Sorter(dim)
    rows = random_rows(random, kind, 500, dim)
    for places in np.array_split(random.permutation(len(rows.ids)), 3):
        sorter.add(rows.take(places))
    assert listed(sorter.table()) == listed(SortedTable(dim, [rows]))


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize("seed", range(3))
def test_deltas_hold_what_changed_and_add_up_to_each_model(kind, seed, small_blocks):
    random = np.random.default_rng(seed)
    every, models, changes = random_rows(random, kind, 400, 2), [], []
    for share in random.permutation([0, 0.02, 0.5, 0.9, 0.9, 1]):
        every.values[random.random(len(every.ids)) < 0.2] += 1
        table = in_pieces(random, every.take(np.flatnonzero(random.random(len(every.ids)) < share)))
        models.append(model := StoredModel(Settings(), {}, 0, {}, {"t": table} if len(table) else {}))
        if len(models) > 1:
            changes.append(delta := deltas.Changes.between(models[-2], model))
            old, new = (dict(listed(each.table("t", 2))) for each in models[-2:])
            changed, evicted = (each.get("t", SortedTable(2)) for each in (delta.tables, delta.evicted))
            assert listed(changed) == [(key, value) for key, value in new.items() if old.get(key) != value]
            assert evicted.copy("ids").tolist() == sorted(old.keys() - new.keys())
            assert listed((whole := deltas.applied(changes, models[0])).table("t", 2)) == list(new.items())
            assert whole.digest() == model.digest()


def test_files_are_read_and_written_as_the_safetensors_library_does():
    ids, rows = np.arange(7, dtype=np.uint64), np.arange(21, dtype=np.float32).reshape(7, 3)
    written = tensor_files.buffers({"ids/é": np.split(ids, [2]), "rows/é": np.split(rows, [5])})
    assert b"".join(written) == safetensors.numpy.save({"ids/é": ids, "rows/é": rows})
    given = {f"{kind}{shape}": np.ones(shape, kind) for kind in "?bhilBHILefd" for shape in ((), (0, 2), (3, 1))}
    found = tensor_files.views(np.frombuffer(safetensors.numpy.save(given, {"a": "b"}), np.uint8))
    assert_same_bits(found, given)
    assert all(found[key].dtype == given[key].dtype for key in given)


@pytest.mark.parametrize("source", ["runs/ctr", "exports/full", "exports/delta"])
def test_a_stored_model_keeps_its_digest(source, tmp_path, small_blocks):
    old = stored.FOLDER / "format-1"
    expected = exports.newest(old / ("exports/full" if source == "runs/ctr" else source)).model
    assert exporting.export(exports.read(old / source), tmp_path / "again")["model"] == expected


def test_a_checkpoints_parts_may_have_any_names_and_any_order(trained, tmp_path):
    folder = checkpoints.pick(run := shutil.copytree(trained, tmp_path / "run")).path
    manifest = saved.read_manifest(folder)
    parts = {(folder / name).rename(folder / f"x{name}").name: each for name, each in manifest["parts"].items()}
    saved.write_manifest(folder / saved.MANIFEST, manifest | {"parts": dict(reversed(parts.items()))})
    assert_same_bits(arrays(run), arrays(trained))


@pytest.fixture
def export(trained, tmp_path):
    exporting.export(exports.read(trained), tmp_path / "export")
    return tmp_path / "export"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda ids, rows: {"ids": ids[::-1].copy(), "rows": rows}, "out of order"),
        (lambda ids, rows: {"ids": ids, "rows": rows[1:]}, "wrong types or shapes"),
        (lambda ids, rows: {"ids": ids.astype(np.uint32), "rows": rows}, "wrong types or shapes"),
        (lambda ids, rows: {"ids": ids}, "wrong types or shapes"),
        (lambda ids, rows: {"ids": ids, "rows": rows[:, 1:].copy()}, "rows of 3 values"),
        (lambda ids, rows: {}, "not a safetensors file"),
    ],
)
def test_an_export_that_another_program_wrote_wrongly_is_refused(export, change, problem):
    part, manifest = next(export.glob("weights-00001*")), saved.read_manifest(export, exports.MANIFEST)
    found = safetensors.numpy.load(part.read_bytes())
    changed = {f"{key}/embedding": each for key, each in change(*(found[key] for key in sorted(found))).items()}
    part.write_bytes(content := safetensors.numpy.save(changed) if changed else b"\x02" + bytes(7) + b"[]")
    manifest["parts"][part.name] = hashlib.sha256(content).hexdigest()
    saved.write_manifest(export / exports.MANIFEST, manifest)
    with pytest.raises(InputError, match=problem):
        paceline.load(export)


def test_a_loaded_model_notices_an_overwritten_file_and_outlives_a_deleted_one(export, unseen_rows, tmp_path):
    model, read, part = paceline.load(export), exports.read(export), next(export.glob("weights-00001*"))
    expected, content = model.predict(unseen_rows), part.read_bytes()
    for wrong in (b"", content[:-400] + bytes(400)):
        part.write_bytes(wrong)
        for use in (lambda: model.predict(unseen_rows), model.arrays, lambda: exporting.export(read, tmp_path / "x")):
            with pytest.raises(InputError, match=f"{part.name} was overwritten"):
                use()
    part.write_bytes(content)
    shutil.rmtree(export)
    np.testing.assert_array_equal(model.predict(unseen_rows), expected)


def test_a_full_export_needs_no_scratch_space_and_a_run_explains_a_lack_of_it(export, trained, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(scratch, "_SPILL_BYTES", 1)
    monkeypatch.setattr(scratch, "new_file", fail)
    paceline.load(export)
    with pytest.raises(PacelineError, match=r"scratch copy.*No space.*TMPDIR"):
        paceline.load(trained)


def test_scratch_files_avoid_memory_and_have_no_names(trained, tmp_path, monkeypatch):
    assert scratch.is_in_memory("/dev/shm") == (" /dev/shm tmpfs " in Path("/proc/mounts").read_text())
    (memory := tmp_path / "memory").mkdir(), (disk := tmp_path / "disk").mkdir()
    monkeypatch.setattr(scratch.tempfile, "tempdir", str(memory))
    monkeypatch.setattr(scratch, "is_in_memory", lambda path: path == str(memory))
    monkeypatch.setattr(scratch, "_ON_DISK", str(disk))
    monkeypatch.setattr(scratch, "_SPILL_BYTES", 1)
    model = paceline.load(trained)
    assert str(disk) in Path("/proc/self/maps").read_text()
    assert os.listdir(memory) == os.listdir(disk) == []
    del model
    assert str(disk) not in Path("/proc/self/maps").read_text()


def test_no_step_from_a_checkpoint_to_scores_allocates_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(sorted_table, "_BLOCK_BYTES", 1 << 17)
    monkeypatch.setattr(sorting, "_RUN_BYTES", 1 << 19)
    train(rows := write(tmp_path / "rows", ["1 1:1", "0 2:1"]), tmp_path / "run", base={"job": "linear", "epochs": 1})
    paceline.load(tmp_path / "run").predict(rows)
    folder, ids = checkpoints.pick(tmp_path / "run").path, np.random.default_rng(0).permutation(10**6) + 9
    content = safetensors.numpy.save({"ids/weights": ids.astype("u8"), "rows/weights": np.ones((len(ids), 1, 1), "f4")})
    (folder / "more").write_bytes(content)
    manifest = saved.read_manifest(folder)
    manifest["parts"]["more"] = hashlib.sha256(content).hexdigest()
    saved.write_manifest(folder / saved.MANIFEST, manifest)
    tracemalloc.start()
    try:
        exporting.export(model := exports.read(tmp_path / "run"), tmp_path / "full")
        half = SortedTable(1, model.tables["weights"].cut(0, len(ids) // 2))
        exporting.export(replace(model, tables={"weights": half}), tmp_path / "delta", tmp_path / "full")
        models = [paceline.load(tmp_path / name) for name in ("full", "delta")]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.3 * len(content)
    np.testing.assert_array_equal(*(each.predict(rows) for each in models))
