"""What goes wrong in unattended jobs: data that changes, models that fail, and outputs that collide."""

import errno
import gzip
import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import graphs
import numpy as np
import pytest
import torch
from support import COMMAND, DEADLINE_S, arrays, assert_same_bits, command, dataset, row, synthetic_lines, train, write

import paceline
from paceline import InputError, PacelineError
from paceline.cli.main import paceline as cli
from paceline.cli.options import as_text
from paceline.data import files
from paceline.serving import exporting, exports
from paceline.storage import replacing
from paceline.temporary import draft_folder, scratch_folder
from paceline.trainer import health
from paceline.trainer.progress import TrainingStats

LINEAR = {"job": "linear", "epochs": 1}


def given(*arguments):
    cli.main(list(map(str, arguments)), standalone_mode=False)


def warnings_of(*arguments, **settings):
    said = []
    train(*arguments, observe=lambda _, details: said.append(details.get("text", "")), **settings)
    return [text for text in said if text.startswith("Warning")]


def at_start(act):
    return lambda kind, _: act() if kind == "start" else None


def flipped(line):
    return "10"[int(line[0])] + line[1:]


@pytest.fixture
def old_files(monkeypatch):
    """As if the files had been written long ago, so that their stamps are trusted."""
    monkeypatch.setattr(files, "settled_stamp", lambda path: files.stamp_of(os.stat(path)))


@pytest.mark.parametrize("seed", range(8))
def test_any_edited_byte_is_noticed_and_its_file_named(tmp_path, seed):
    random, lines = np.random.default_rng(seed), synthetic_lines(600, seed)
    cuts = [0, *sorted(random.choice(np.arange(1, 600), 2, replace=False)), 600]
    paths = [write(tmp_path / f"{number}.tsv", lines[cuts[number] : cuts[number + 1]]) for number in range(3)]
    data, victim = dataset(tmp_path, *paths), paths[seed % 3]
    assert len(data.records.load(data.blocks)) == 600
    content = bytearray(victim.read_bytes())
    content[random.integers(len(content) - 1)] = ord("Z")
    victim.write_bytes(content)
    with pytest.raises(InputError, match=f"{victim}.* changed while"):
        data.records.load(data.blocks)


@pytest.mark.parametrize(("settings", "replaces"), [({}, False), ({"base": LINEAR}, True), ({"shape": (2, 1)}, True)])
def test_a_file_that_changes_during_a_run_stops_it(tmp_path, old_files, settings, replaces):
    lines = synthetic_lines(1000)
    file = write(tmp_path / "rows.tsv", lines)
    before = file.stat()

    def edit():
        write(tmp_path / "new.tsv" if replaces else file, map(flipped, lines)).replace(file)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(InputError, match=f"{file} changed while"):
        train(file, tmp_path / "run", observe=at_start(edit), steps=10**6, **settings)


def test_a_file_may_grow_during_a_run(tmp_path, old_files):
    file = write(tmp_path / "rows.tsv", synthetic_lines(500))
    train(file, tmp_path / "quiet")
    train(file, tmp_path / "run", observe=at_start(lambda: write(file, synthetic_lines(500) + synthetic_lines(9, 1))))
    assert_same_bits(arrays(tmp_path / "run"), arrays(tmp_path / "quiet"))


def test_a_graphs_features_that_change_stop_the_run(tmp_path):
    features = graphs.awkward(tmp_path / "graph")[1]
    edit = at_start(lambda: np.save(tmp_path / "graph/features.npy", -features))
    with pytest.raises(InputError, match=r"features\.npy changed while"):
        graphs.train(tmp_path / "graph", tmp_path / "run", observe=edit)


def test_resuming_on_a_cut_file_says_that_the_data_changed(tmp_path):
    train(file := write(tmp_path / "rows.tsv", synthetic_lines(500)), tmp_path / "run", steps=2)
    os.truncate(file, file.stat().st_size - 100)
    with pytest.raises(InputError, match=f"data has changed.*{file}"):
        train(file, tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    "settings", [{"lr": 100}, {"lr": 100, "holdout": 0.2}, {"base": LINEAR, "optimizer": "sgd", "lr": 1000}]
)
def test_a_model_that_has_blown_up_fails_and_is_not_exported(rows, tmp_path, settings):
    for resume in (False, True):
        with pytest.raises(PacelineError, match=r"Training has failed.*learning rate") as failure:
            train(rows, run := tmp_path / "run", resume=resume, **settings)
        assert failure.value.exit_status == 1
    assert not (run / "summary.json").exists()
    with pytest.raises(PacelineError, match="nothing was exported"):
        given("export", run, tmp_path / "export")
    assert not (tmp_path / "export").exists()
    with pytest.warns(UserWarning, match="has failed"):
        paceline.load(run)
    given("export", run, tmp_path / "export", "--checkpoint", "last")
    assert (tmp_path / "export/export.json").exists()


def test_a_graph_that_has_blown_up_fails(tmp_path):
    graphs.awkward(tmp_path / "graph")
    with pytest.raises(PacelineError, match="Training has failed"):
        graphs.train(tmp_path / "graph", tmp_path / "run", lr=100)


def test_a_validation_loss_of_nan_fails_the_run_at_once(tmp_path):
    inputs = torch.ones(8, 1)
    job = paceline.Job(
        model=lambda: torch.nn.Linear(1, 1),
        data=torch.utils.data.TensorDataset(inputs),
        valid=torch.utils.data.TensorDataset(inputs * math.nan),
        loss=lambda model, batch: model(batch[0]).square().mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1),
    )
    with pytest.raises(PacelineError, match=r"after step 2 .*validation loss is NaN"):
        paceline.train(job, out=tmp_path, batch=4, epochs=3, device="cpu", quiet=True)


@pytest.mark.parametrize(
    ("loss", "labels", "fails", "warns"),
    [
        (1.38, [1, 1], False, False),
        (1.39, [1, 1], False, True),
        (6.93, [1, 1], False, True),
        (6.94, [1, 1], True, False),
        (0.5, [9999, 1], False, True),
        (0.5, [100, 0], False, False),
        (1.4, [9999, 1], True, False),
        (math.nan, [1, 1], True, False),
    ],
)
def test_the_limits_are_twice_and_ten_times_a_constants_loss(loss, labels, fails, warns):
    found = health.of_loss("loss", loss, health.constant_loss(labels), len(labels))
    assert (bool(found.failure), bool(found.warnings)) == (fails, warns)


def test_a_day_with_odd_labels_gets_a_warning_and_a_usual_one_none(trained, tmp_path):
    lines, start = synthetic_lines(1000, 2), {"from": trained}
    assert not warnings_of(write(tmp_path / "usual.tsv", lines), tmp_path / "usual", **start)
    blank = write(tmp_path / "blank.tsv", ["0" + line[1:] for line in lines])
    assert "has the same label" in warnings_of(blank, tmp_path / "blank", **start)[-1]
    turned = write(tmp_path / "turned.tsv", map(flipped, lines))
    assert "in the --from run" in warnings_of(turned, tmp_path / "turned", **start)[-1]


def test_label_rates_are_compared_with_dropped_negatives_restored():
    fit = TrainingStats(labels=[1000, 1000], earlier_labels=[10_000, 1000])
    assert health.of_labels(fit, 1.0)
    assert not health.of_labels(fit, 0.1)
    assert not health.of_labels(TrainingStats(labels=[1000, 1], earlier_labels=[1000, 5]), 1.0)


def test_values_that_a_later_day_brought_are_familiar_and_its_delta_applies(tmp_path, recwarn):
    for day, start in enumerate([{}, {"from": tmp_path / "run0"}]):
        file = write(tmp_path / f"{day}.tsv", [row(n % 2, categories=[f"day{day}"]) for n in range(200)])
        train(file, tmp_path / f"run{day}", **start)
    for day in range(2):
        paceline.load(tmp_path / "run1").predict(tmp_path / f"{day}.tsv")
    assert not recwarn.list
    given("export", tmp_path / "run0", tmp_path / "full")
    given("export", tmp_path / "run1", tmp_path / "delta", "--since", tmp_path / "full")
    assert_same_bits(arrays(tmp_path / "delta"), arrays(tmp_path / "run1"))


def test_advice_names_the_flag_that_was_given(trained, rows):
    with pytest.raises(InputError, match=r"^--auto-resume cannot change --batch"):
        given("train", "ctr", rows, "--batch", 7, "--auto-resume", "--out", trained)


def test_a_url_that_cannot_be_used_is_refused_wherever_a_path_goes(trained, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for attempt in (
        lambda url: given("train", "ctr", rows, "--out", url),
        lambda url: given("train", "ctr", url, "--out", "run"),
        lambda url: given("export", trained, url),
        lambda url: given("predict", trained, rows, "-o", url),
        lambda url: given("data", "generate", "ctr", "--rows", 1, "--out", url),
        lambda url: paceline.train("ctr", rows, out=url),
        lambda url: paceline.train("ctr", rows, out=type(tmp_path)(url)),
        paceline.load,
    ):
        for scheme in ("https", "hdfs"):
            with pytest.raises(InputError, match=f"cannot use {scheme}://"):
                attempt(f"{scheme}://bucket/key")
    for words in (["predict", trained, rows, "-o"], ["data", "generate", "ctr", "--rows", 1, "--out"]):
        with pytest.raises(InputError, match="cannot use s3:// storage here"):
            given(*words, "s3://bucket/key")
    assert not list(tmp_path.iterdir())


def test_exports_to_one_folder_at_once_leave_one_of_them_whole(trained, tmp_path):
    models = [exports.read(trained, f"epoch:{epoch}") for epoch in (1, 2)]
    with ThreadPoolExecutor(4) as pool:
        for attempt in range(30):
            out = tmp_path / str(attempt // 2)  # New, and then one to replace.
            for each in [pool.submit(exporting.export, model, out) for model in 2 * models]:
                each.result(DEADLINE_S)
            assert exports.read(out).digest() in [model.digest() for model in models]
            assert set(os.listdir(out)) == {"export.json", *exports.Export.open(out).manifest["parts"]}
    assert len(os.listdir(tmp_path)) == 15


def test_what_a_killed_command_left_is_removed_and_nothing_else(tmp_path):
    script = f"""
import os, pathlib
from paceline import storage, temporary
here = pathlib.Path({str(tmp_path)!r})
with temporary.scratch_folder(here), temporary.draft_folder(here, "export"), storage.replacing(here / "scores"):
    os._exit(0)
"""
    (tmp_path / "paceline-0123abcd").mkdir()  # A user's own.
    with scratch_folder(tmp_path), draft_folder(tmp_path, "export"), replacing(tmp_path / "scores"):
        in_use = set(os.listdir(tmp_path))
        subprocess.run([sys.executable, "-c", script], check=True, timeout=DEADLINE_S)
        assert len(os.listdir(tmp_path)) == len(in_use) + 3
        with scratch_folder(tmp_path), draft_folder(tmp_path, "export"), replacing(tmp_path / "scores"):
            pass
        assert set(os.listdir(tmp_path)) == in_use | {"scores"}
    assert set(os.listdir(tmp_path)) == {"paceline-0123abcd", "scores"}


def test_a_full_disk_names_the_file(trained, rows, tmp_path):
    with pytest.raises(OSError, match="scores"), replacing(tmp_path / "scores"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert "/dev/full: No space" in command("predict", trained, rows, "-o", "/dev/full", status=1).stderr


def test_a_reader_that_leaves_early_is_no_failure(trained, rows):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*COMMAND, "predict", trained, rows], stdout=writing, stderr=subprocess.PIPE, timeout=DEADLINE_S
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_packed_line_that_is_too_long_is_refused_before_it_is_unpacked(tmp_path):
    (tmp_path / "rows.gz").write_bytes(gzip.compress(b"a,b\n1,2\n") + 500 * gzip.compress(b"x" * (1 << 20)))
    (spool := tmp_path / "spool").mkdir()
    with pytest.raises(InputError, match=r"rows\.gz, line 3: the line is longer"):
        dataset(spool, tmp_path / "rows.gz")
    assert sum(file.stat().st_size for file in spool.iterdir()) < 20 << 20


def test_only_formulas_are_guarded():
    for cell in ("=1", "+A1&B1", "-2+3", "@SUM(A1)", " =1", "-A1", "+cmd|x"):
        assert as_text(cell) == f"'{cell}"
    for cell in ("@ann", "+44", "-1.5", "-2e-3", "-", "a=b"):
        assert as_text(cell) == cell


def test_a_columns_name_cannot_steer_the_terminal(tmp_path):
    file = write(tmp_path / "rows.csv", ["label,\x1b]0;x\x07a\x9bb", *(f"{n % 2},v{n % 3}" for n in range(40))])
    said = command("train", "linear", file, "--out", tmp_path / "run").stderr
    assert r"\x1b]0;x\x07a\x9bb" in said
    said += command("train", "linear", file, "--label", "lacking", "--out", tmp_path / "other", status=2).stderr
    assert not set(said) & set("\x1b\x07\x9b")


def test_an_lstms_scores_do_not_depend_on_the_order_of_the_files_rows(tmp_path):
    features = graphs.awkward(tmp_path / "graph")[1]
    graphs.train(tmp_path / "graph", tmp_path / "run", aggregator="lstm")
    shutil.copytree(tmp_path / "graph", tmp_path / "shuffled")
    order = np.random.default_rng(0).permutation(len(features))
    header, *nodes = (tmp_path / "graph/nodes.csv").read_text().splitlines()
    write(tmp_path / "shuffled/nodes.csv", [header, *np.array(nodes)[order]])
    np.save(tmp_path / "shuffled/features.npy", features[order])
    one, other = (paceline.load(tmp_path / "run").predict_nodes(tmp_path / name) for name in ("graph", "shuffled"))
    np.testing.assert_allclose(other["probability"], one["probability"][order], atol=1e-6)
