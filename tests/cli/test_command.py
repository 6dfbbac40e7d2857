import json
import os
import pty
import subprocess
import sys
import tomllib
from contextlib import suppress

import pytest
import torch
from support import COMMAND, assert_same_bits, command, json_lines, members, row, state, train, write

from paceline.cli.display import summary_lines
from paceline.config.sources import build, gather
from paceline.errors import InputError
from paceline.machine import usable_cores


def test_a_run_folder_holds_what_scripts_rely_on(rows, unseen_rows, tmp_path):
    options = ["--test", unseen_rows, "--holdout", 0.1, "--epochs", 2, "--batch", 100, "--workers", 2, "--servers", 2]
    done = command("train", "ctr", rows, *options, "--out", tmp_path, "--json")
    summary = json.loads(done.stdout)
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    assert [summary[name] for name in ("steps", "rows", "skipped_rows", "recoveries")] == [20, 1890, 0, 0]
    assert summary["rows_per_second"] == summary["rows"] / summary["seconds"]
    assert (summary["valid"]["rows"], summary["test"]["rows"]) == (105, 301)
    assert all(epoch["seconds"] > 0 and epoch["valid"]["auc"] for epoch in summary["epochs"])
    times = {f"{name}_seconds" for name in ("reading", "compute", "communication", "wait")}
    assert [worker.keys() for worker in summary["workers"]] == [
        {"rows", "utilisation", "gradient_bytes", "feature_bytes", *times}
    ] * 2
    assert [server.keys() for server in summary["servers"]] == [{"ids", "bytes", "busy_seconds", "traffic_bytes"}] * 2
    traffic = [server["traffic_bytes"] for server in summary["servers"]]
    assert min(traffic) > 0.3 * sum(traffic) > 0.3 * (summary["gradient_bytes"] + summary["pull_bytes"])
    assert summary["gradient_bytes"] > 20 * 2 * 430_000 * 4
    assert summary["imbalance"] >= 0
    assert f"Server 1: {summary['servers'][1]['ids']:,} ids, " in "\n".join(summary_lines(summary))

    lines = json_lines(tmp_path / "metrics.jsonl")
    assert (lines[0]["step"], lines[0]["epoch"], lines[-1]["step"], lines[-1]["rows"]) == (1, 1, 20, 1890)
    assert lines[0].keys() == {"step", "epoch", "rows", "seconds", "loss", "auc", "batch_auc"}
    events = [event["event"] for event in json_lines(tmp_path / "events.jsonl")]
    assert [each for each in events if each != "rebalance"] == ["join"] * 4 + [
        "start",
        "checkpoint",
        "checkpoint",
        "finish",
    ]
    assert {path.stem for path in (tmp_path / "logs").iterdir()} == {f"{role}{n}" for role, n in members(tmp_path)}
    assert "epoch 2 step 20 loss" in (tmp_path / "logs" / "worker1.log").read_text()
    assert tomllib.loads((tmp_path / "config.toml").read_text())["threads"] == max(1, usable_cores() // 2)
    assert "lr 0.0005, embedding_lr 0.2, batch 100" in done.stderr


def test_a_runs_config_repeats_it_bit_for_bit_from_any_folder(rows, tmp_path):
    command("train", "ctr", rows.name, "--hidden", "30,9", "--fraction", 0.5, "--out", tmp_path / "a", cwd=rows.parent)
    command("train", "--config", "a/config.toml", "--out", "b", cwd=tmp_path)
    assert_same_bits(state(tmp_path / "b"), state(tmp_path / "a"))
    assert (tmp_path / "b" / "config.toml").read_text() == (tmp_path / "a" / "config.toml").read_text()


def test_flags_win_over_a_config_and_renew_what_it_derived(trained):
    given = gather({"workers": "2", "optimizer": "sgd"}, ["seed=3"], trained / "config.toml")
    assert (given["workers"], given["seed"], given["hidden"]) == (2, 3, (24, 16))
    assert not {"threads", "lr"} & given.keys()


def test_only_a_whole_list_loses_its_brackets():
    given = gather({"numbers": "age,price [usd]"}, ["ignore=['a', 'b']", "hidden=[8, 4]"])
    assert given == {"numbers": ("age", "price [usd]"), "ignore": ("a", "b"), "hidden": (8, 4)}


@pytest.mark.parametrize(
    ("assignment", "reason"),
    [
        ("epoch=2", "Did you mean 'epochs'"),
        ("epochs", "has no value"),
        ("batch=0", "from 1 to"),
        ("batch=1.5", "whole number"),
        ("lr=nan", "above 0"),
        ("hidden=400,x", "a list with commas"),
        ("fraction=2", "at most 1"),
        ("optimizer=lbfgs", "one of adam"),
        ("grain=8", "only with --exact"),
    ],
)
def test_a_bad_setting_is_refused(assignment, reason):
    with pytest.raises(InputError, match=reason):
        build(gather({}, [assignment]))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"holdout": 0.0001}, "none to validate"),
        ({"holdout": 0.1, "valid": "x"}, "only one"),
        ({"shape": (2, 0)}, "--servers 0"),
        ({"shape": (2, 1), "shares": "1,2,3"}, "3 values for 2 workers"),
        ({"test": "missing.tsv"}, "does not exist"),
        ({"precision": "bf16", "kernel": "native"}, "only fp32"),
    ],
)
def test_a_refused_job_leaves_no_folder(rows, tmp_path, settings, reason):
    with pytest.raises(InputError, match=reason):
        train(rows, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_bad_test_row_is_found_before_training(rows, tmp_path):
    test = write(tmp_path / "[red]test", [row(), row("7")])
    done = command("train", "ctr", rows, "--test", test, "--out", tmp_path / "run", "--json", status=2)
    assert "[red]test, line 2, column 1" in json.loads(done.stdout)["error"]
    assert not (tmp_path / "run").exists()


def test_an_expanded_glob_after_test_is_not_trained_on(rows, unseen_rows, tmp_path):
    refused = command("train", "ctr", unseen_rows, "--test", *sorted(rows.iterdir()), "--out", tmp_path, status=2)
    assert "part-1.tsv would be trained on" in refused.stderr
    done = command("train", "ctr", "--test", rows / "part-1.tsv", rows, "--steps", 0, "--out", tmp_path)
    assert "part-1.tsv is also trained on" in done.stderr


def test_a_run_inside_its_data_folder_resumes(tmp_path):
    write(tmp_path / "rows.tsv", [row()] * 300)
    train(tmp_path, tmp_path / "run", steps=1)
    assert train(tmp_path, tmp_path / "run", resume=True)["rows"] == 300


def test_rows_that_are_all_bad_are_refused_even_when_skipping(tmp_path):
    with pytest.raises(InputError, match=r"Not one of 2 .* line 1"):
        train(write(tmp_path / "rows", ["a", "b"]), tmp_path / "run", bad_rows="skip", format="criteo")


@pytest.mark.parametrize(
    "arguments", [["train"], ["train", "x", "--out", "y"], ["eval", "none", "x"], ["fly"]], ids=str
)
def test_bad_usage_exits_with_2(arguments, tmp_path):
    assert "Error" in command(*arguments, status=2, cwd=tmp_path).stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused(rows, tmp_path):
    assert "needs a CUDA GPU" in command("train", "ctr", rows, "--device", "cuda", "--out", tmp_path, status=2).stderr


@pytest.mark.slow
def test_workers_can_train_on_a_pipe(rows, tmp_path):
    text = "".join(path.read_text() for path in sorted(rows.iterdir()))
    command("train", "ctr", "-", "--hidden", 8, "--servers", 1, "--threads", 1, "--out", tmp_path / "piped", input=text)
    train(rows, tmp_path / "files", base={"hidden": 8})
    assert_same_bits(state(tmp_path / "piped"), state(tmp_path / "files"))


def test_a_terminal_gets_a_progress_bar(rows, tmp_path):
    screen, terminal = pty.openpty()
    arguments = [*COMMAND, "train", "ctr", rows, "--hidden", "8", "--out", tmp_path]
    with subprocess.Popen(arguments, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert all(word in shown.decode() for word in ("━", " loss ", " batch AUC ", " left "))


def test_generated_rows_do_not_depend_on_the_file_count(tmp_path):
    for files in (1, 3):
        command("data", "generate", "ctr", "--rows", 100, "--files", files, "--out", tmp_path / str(files))
    one, three = ("".join(path.read_text() for path in sorted((tmp_path / name).iterdir())) for name in "13")
    assert one == three
    assert one.count("\n") == 100
    assert "not empty" in command("data", "generate", "ctr", "--rows", 1, "--out", tmp_path, status=2).stderr


def test_the_demo_learns_on_two_servers_and_two_workers(tmp_path):
    summary = json.loads(command("demo", "--rows", 5000, "--json", cwd=tmp_path).stdout)
    assert (len(summary["workers"]), len(summary["servers"])) == (2, 2)
    assert summary["test"]["auc"] > 0.62
    assert not list(tmp_path.iterdir())


def test_help_needs_no_numerics_and_a_cpu_job_no_pytorch(rows, tmp_path):
    script = f"""
import sys, pathlib, paceline.cli.main
assert "numpy" not in sys.modules
from paceline.runs.train import train
given = dict(data=({str(rows)!r},), steps=1, device="cpu", kernel="native")
train(given, pathlib.Path({str(tmp_path)!r}), resume=False, observe=print)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
