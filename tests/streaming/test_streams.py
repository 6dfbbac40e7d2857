"""Learning from rows as they arrive: each counts once, and the model is that of the same rows in files."""

import gzip
import json
import os
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pandas
import pytest
from running import Running
from sklearn.metrics import log_loss, roc_auc_score
from support import (
    COMMAND,
    DEADLINE_S,
    arrays,
    assert_same_bits,
    json_lines,
    state,
    synthetic_lines,
    train,
    wait_until,
    write,
)

import paceline
from paceline.data.formats import FormatSniffer
from paceline.data.options import ReadOptions
from paceline.errors import InputError
from paceline.metrics.objectives import BINARY
from paceline.metrics.scores import Scores
from paceline.models.rows import stream_trainer
from paceline.serving import exports
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.watching import Watcher
from paceline.streaming import folder as folders
from paceline.streaming import opening, pipe, publishing
from paceline.streaming.progressive import ProgressiveValidation
from paceline.trainer import checkpoints

LINEAR = {"job": "linear", "epochs": 1, "batch": 100, "exact": True}
FLAGS = ["--batch", 100, "--exact", "--stream", "--publish-every", 0.05]
LINES = synthetic_lines(3000)


def arrive(path, lines):
    write(draft := path.with_name(f".{path.name}"), lines)
    draft.rename(path)


class Source:
    def __init__(self, folder, spool):
        self.folder, self.notices = folder, []
        sniff = FormatSniffer(ReadOptions(data=(str(folder),)))
        self.stream = folders.FolderStream([str(folder)], sniff, spool, self.notices.append)

    def take(self, most=100):
        """Return the values of x in the next rows."""
        if not (rows := min(most, self.stream.waiting(most, look_now=True))):
            return []
        segment = self.stream.peek(rows)
        self.stream.advance(rows)
        return [int(segment.lines.record(row).replace(b"\x1f", b",").split(b",")[1]) for row in range(rows)]

    def restart(self):
        self.stream.seek(json.loads(json.dumps(self.stream.position())), self.stream.rows)


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "in").mkdir()
    return Source(folder, tmp_path)


def test_late_growing_and_rotated_files_give_each_row_once(source):
    log = source.folder / "now.csv"
    log.write_text("label,x\n0,1\n1,2\n0,3\n1,4")
    assert source.take(2) == [1, 2]
    source.restart()
    assert (source.take(), source.take()) == ([3], [])
    with log.open("a") as file:
        file.write('0\n1,"5"\n')
    (source.folder / "early.csv.tmp").write_text("label,x\n0,6\n")
    assert source.take() == [40, 5]
    with log.open("a") as file:
        file.write("0,7\n")
    log.rename(source.folder / "old.csv")
    log.write_text("label,x\n0,8\n")
    (source.folder / "early.csv.tmp").rename(source.folder / "early.csv")
    source.restart()
    assert (source.take(), source.take(), source.notices) == ([6, 8, 7], [], [])
    log.write_text("label,x\n0,9\n1,10\n")
    assert (source.take(), "counts as a new file" in source.notices[0]) == ([9, 10], True)


def test_a_log_that_is_compressed_counts_once_and_a_new_file_with_its_rows_again(source):
    (log := source.folder / "app.log").write_text(rows := "label,x\n0,1\n1,2\n")
    assert source.take(1) == [1]
    log.with_name("app.log.gz").write_bytes(gzip.compress(log.read_bytes()))
    assert (source.take(), source.take()) == ([2], [])
    log.with_name("app.log.1.gz").write_bytes(gzip.compress(f"{rows}0,3\n".encode()))
    log.unlink()
    source.restart()
    assert source.take() == [3]
    for name in ("a.csv", "b.csv"):  # The second often gets the first one's inode.
        log.with_name(name).write_text(rows)
        os.utime(log.with_name(name), (ord(name[0]),) * 2)
        assert source.take() == [1, 2]
        log.with_name(name).unlink()


def test_a_half_written_file_waits_and_one_that_stays_so_is_an_error(source):
    content = gzip.compress(b"label,x\n0,1\n1,2\n")
    (file := source.folder / "a.gz").write_bytes(content[:-9])
    (unended := source.folder / "b.csv").write_text("label,x\n0,3")
    assert source.take() == []
    file.write_bytes(content)
    os.utime(unended, (0, 0))
    assert source.take() == [1, 2, 3]
    file.with_name("c.gz").write_bytes(content[:-9])
    os.utime(file.with_name("c.gz"), (0, 0))
    with pytest.raises(InputError, match=r"c\.gz is cut off"):
        source.take()


def test_progressive_figures_are_those_of_the_scores():
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(size=5000).astype(np.float32), rng.random(5000).astype(np.float32)
    labels, validation = (rng.logistic(size=5000) < logits).astype(np.float32), ProgressiveValidation(None, 1.0)
    for rows in np.split(np.arange(5000), 5):
        validation.add(Scores(BINARY, logits[rows], labels[rows], weights=weights[rows]))
        validation = ProgressiveValidation(json.loads(json.dumps(validation.stored())), 1.0)
    assert validation.figures() == {
        "rows": 5000,
        "logloss": pytest.approx(log_loss(labels, 1 / (1 + np.exp(-logits)), sample_weight=weights), abs=1e-5),
        "auc": pytest.approx(roc_auc_score(labels, logits, sample_weight=weights), abs=1e-4),
    }


@pytest.fixture(autouse=True)
def _no_short_batches(monkeypatch):
    """In this process, a pipe's batches must not depend on how soon its writer gets a core."""
    monkeypatch.setattr(stream_trainer, "_FILL_SECONDS", DEADLINE_S)


@contextmanager
def named_pipe(path, text):
    os.mkfifo(path)
    (writer := threading.Thread(target=path.write_text, args=(text,), daemon=True)).start()
    yield path
    writer.join(DEADLINE_S)


@pytest.mark.parametrize("job", [LINEAR | {"alpha": 0.1}, {"job": "ctr", "hidden": (8,), "batch": 100, "epochs": 1}])
def test_a_pipe_gives_the_model_of_the_same_rows_in_a_file(tmp_path, monkeypatch, job):
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame({"x": rng.normal(size=950).round(2), "note": rng.choice(["a\nb", "c"], 950)})
    text = frame.assign(label=(rng.logistic(size=950) < 3 * frame.x) * 1).to_csv(index=False)
    (file := tmp_path / "rows.csv").write_text(text)
    whole = train(file, tmp_path / "file", base=job, shuffle=False)
    monkeypatch.setattr(pipe, "_PIECE_BYTES", 999)
    monkeypatch.setattr(pipe, "_READ_BYTES", 999)
    monkeypatch.setattr(pipe, "_QUOTE_SECONDS", DEADLINE_S)
    monkeypatch.setattr(opening, "_GATHER_SECONDS", DEADLINE_S)
    monkeypatch.setattr(opening, "_LONGEST_GATHER_SECONDS", DEADLINE_S)
    with named_pipe(tmp_path / "pipe", text) as path:
        summary = train(path, tmp_path / "run", base=job, stream=True, test=file)
    assert_same_bits(state(tmp_path / "run"), state(tmp_path / "file"))
    assert_same_bits(arrays(tmp_path / "run" / "exports"), arrays(tmp_path / "file"))
    assert summary["progressive"]["logloss"] == pytest.approx(whole["epochs"][0]["loss"])
    assert (summary["rows"], summary["test"]["rows"], summary["stopped_early"]) == (950, 950, False)
    assert not (tmp_path / "run" / ".incoming").exists()


def test_rows_that_a_pipe_gave_are_kept_until_they_are_learned(tmp_path):
    train(write(tmp_path / "rows", LINES[:900]), tmp_path / "file", base=LINEAR, shuffle=False)
    with named_pipe(tmp_path / "first", "\n".join(LINES[:700])) as path:
        train(path, tmp_path / "run", base=LINEAR, stream=True, steps=3)
    with named_pipe(tmp_path / "second", "\n".join(LINES[700:900])) as path:
        assert train(path, tmp_path / "run", base=LINEAR, resume=True)["progressive"]["rows"] == 900
    assert_same_bits(state(tmp_path / "run"), state(tmp_path / "file"))


def test_deltas_are_published_swapped_in_and_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "_DELTAS", 2)
    write(tmp_path / "in" / "rows", LINES[:1000])
    job = {"base": LINEAR, "stream": True, "checkpoint_every": 1}
    train(tmp_path / "in", run := tmp_path / "run", steps=1, **job)
    watcher = Watcher(run, None, [], ServerMetrics())
    train(tmp_path / "in", run, steps=9, resume=True, **job)
    published = [(each.manifest["step"], each.base is not None) for each in exports.exports_in(run / "exports")]
    assert published == [(5, False), (6, True), (7, True), (8, False), (9, True)]
    watcher.look(0)
    assert watcher.served.model == exports.read(run).digest()


def test_what_a_stream_cannot_do_is_refused(tmp_path, rows):
    for data, settings, reason in (
        (rows, {"stream": True, "holdout": 0.1}, "--holdout does not apply to --stream"),
        (rows, {"publish_every": 1}, "applies only with --stream"),
        (rows / "part-0.tsv", {"stream": True}, "is not a folder"),
    ):
        with pytest.raises(InputError, match=reason):
            train(data, tmp_path / "run", base=LINEAR, **settings)
    for number, (text, reason) in enumerate([("label,x\n", "no rows in standard input"), ("BZh91", "compressed")]):
        with named_pipe(tmp_path / str(number), text) as path, pytest.raises(InputError, match=reason):
            train(path, tmp_path / "run", base=LINEAR, stream=True)
    with (
        named_pipe(tmp_path / "pipe", "\n".join([*LINES[:150], "2"])) as path,
        pytest.raises(InputError, match="input, row 151"),
    ):
        train(path, tmp_path / "run", base=LINEAR, stream=True)


def learned(job, rows):
    def has_saved():
        with suppress(InputError, OSError):
            return checkpoints.pick(job.run).progress.rows == rows

    job.until(has_saved, f"{rows} rows are learned")


@pytest.mark.parametrize(
    ("cluster", "lost"),
    [
        (["--workers", 2], [("worker", 1)]),
        ([], []),
        (["--workers", 2, "--servers", 2], [("server", 0), ("coordinator", 0), ("worker", 0)]),
    ],
)
@pytest.mark.slow
def test_after_kills_each_row_of_a_folder_counts_once(tmp_path, cluster, lost):
    train(write(tmp_path / "rows", LINES), tmp_path / "file", base=LINEAR, shuffle=False)
    (folder := tmp_path / "in").mkdir()
    pieces = iter(enumerate(LINES[first : first + 500] for first in range(0, 3000, 500)))

    def more():
        number, lines = next(pieces)
        arrive(folder / f"{9 - number}.tsv", lines)
        return 500 * (number + 1)

    with Running(run := tmp_path / "run", "linear", folder, *FLAGS, *cluster) as job:
        learned(job, more())
        for member in lost:
            rows = more()
            os.kill(job.has(*member)["pid"], signal.SIGKILL)
            learned(job, rows)
        more()
    with Running(run, "linear", folder, *FLAGS, *cluster, "--auto-resume") as job:
        job.until(lambda: job.events("resume"), "it has resumed")
        for _ in range(4 - len(lost)):
            wait_until(
                lambda: len(checkpoints.pick(run).progress.stream["files"]) == len(os.listdir(folder)), "it has all"
            )
            more()
        learned(job, 3000)
        os.killpg(job.launcher.pid, signal.SIGTERM)
        assert job.launcher.wait(DEADLINE_S) == 0
    assert json.loads((run / "summary.json").read_text())["rows"] == 3000
    assert_same_bits(state(run), state(tmp_path / "file"))


def test_standard_input_is_learned_before_it_ends(tmp_path):
    arguments = map(str, [*COMMAND, "train", "linear", "-", *FLAGS, "--json", "--out", run := tmp_path / "run"])
    with subprocess.Popen([*arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            for rows, lines in ((250, LINES[:250]), (251, LINES[250:251])):
                print(*lines, sep="\n", file=process.stdin, flush=True)
                wait_until(
                    lambda rows=rows: (
                        process.poll() is not None
                        or (
                            (run / "metrics.jsonl").exists()
                            and rows in (each["rows"] for each in json_lines(run / "metrics.jsonl"))
                        )
                    ),
                    "they are learned",
                )
            summary = json.loads(process.communicate(timeout=DEADLINE_S)[0])
        finally:
            process.kill()
    assert (process.returncode, summary["progressive"]["rows"]) == (0, 251)
    assert json_lines(run / "metrics.jsonl")[-1]["progressive_logloss"] == summary["progressive"]["logloss"]
    assert paceline.load(run / "exports").step == summary["steps"]


def test_a_bad_row_among_a_pipes_first_loses_none_of_the_others(tmp_path):
    with named_pipe(tmp_path / "first", "\n".join([*LINES[:50], "2"])) as path, pytest.raises(InputError):
        train(path, tmp_path / "run", base=LINEAR, stream=True)
    with named_pipe(tmp_path / "second", "") as path:
        summary = train(path, tmp_path / "run", base=LINEAR, stream=True, resume=True, bad_rows="skip")
    assert (summary["rows"], summary["skipped_rows"]) == (50, 1)
