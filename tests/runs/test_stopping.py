"""A job that is told to stop saves first, and --auto-resume is one command for every start of it."""

import json
import os
import signal
import subprocess
import threading
from functools import partial

import pytest
from support import (
    COMMAND,
    DEADLINE_S,
    SMALL,
    assert_same_bits,
    state,
    synthetic_lines,
    train,
    wait_until,
    write,
)

import paceline
from paceline import signals
from paceline.errors import InputError, Stopped
from paceline.trainer import checkpoints
from paceline.trainer.folder import RunFolder

STUCK_JOB = """
import pathlib, time, torch, paceline

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if pathlib.Path("run/checkpoints").exists() and any(pathlib.Path("run/checkpoints").iterdir()):
            pathlib.Path("stuck").touch()
            time.sleep(999)
        return torch.ones(2)

job = paceline.Job(
    model=lambda: torch.nn.Linear(2, 1),
    optimizer=lambda parameters: torch.optim.SGD(parameters, 0.01),
    loss=lambda model, batch: model(batch).square().mean(),
    data=Rows(),
)
"""


def nightly(data, out, **settings):
    settings = SMALL | {"threads": 1, "device": "cpu"} | settings
    return paceline.train("ctr", data, out=out, auto_resume=True, quiet=True, **settings)


def signal_at_start(number):
    return lambda kind, _: kind == "metrics" and signal.raise_signal(number)


@pytest.fixture(autouse=True)
def usual_handlers():
    """A shell turns some signals off for the commands that it puts in the background."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", signals.STOP_SIGNALS)
def test_each_stop_signal_saves_and_the_same_command_ends_with_the_same_model(rows, trained, tmp_path, number):
    handlers = list(map(signal.getsignal, signals.STOP_SIGNALS))
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else Stopped):
        train(rows, tmp_path, epochs=2, observe=signal_at_start(number))
    assert list(map(signal.getsignal, signals.STOP_SIGNALS)) == handlers
    assert 0 < max(checkpoints.saved(tmp_path)) == RunFolder(tmp_path).events()[-1]["step"] < 22
    assert nightly(rows, tmp_path, epochs=2)["steps"] == 22
    assert_same_bits(state(tmp_path), state(trained))


def test_a_programs_own_handler_and_an_ignored_signal_are_left_alone():
    heard = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGINT, lambda *_: heard.append("own"))
    with signals.asked_to_stop() as stopping:
        signal.raise_signal(signal.SIGHUP), signal.raise_signal(signal.SIGINT)
    assert (stopping(), heard) == (False, ["own"])


def test_a_later_ctrl_c_stops_at_once_and_a_repeated_sigterm_does_not():
    with signals.asked_to_stop() as stopping:
        signal.raise_signal(signal.SIGTERM)
        stopping.asked_at -= 1
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_wait_that_never_polls_is_ended_at_the_timeout():
    with signals.asked_to_stop(0.05):
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(Stopped, match="stop_timeout"):
            threading.Event().wait(DEADLINE_S)


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [[], ["--workers", "2"]], ids=["alone", "cluster"])
def test_sigterm_ends_a_job_that_is_stuck(tmp_path, cluster):
    (tmp_path / "job.py").write_text(STUCK_JOB)
    options = ["--epochs", "9999", "--set", "stop_timeout=1", "--set", "timeout=999", *cluster, "--out", "run"]
    with subprocess.Popen([*COMMAND, "train", "job.py", *options], cwd=tmp_path, stderr=subprocess.PIPE) as launcher:
        try:
            wait_until(lambda: launcher.poll() is not None or (tmp_path / "stuck").exists(), "it is stuck")
            launcher.terminate()
            said = launcher.communicate(timeout=DEADLINE_S)[1].decode()
        finally:
            launcher.kill()
    assert launcher.returncode == 130, said
    assert "--set stop_timeout=SECONDS" in said


def test_auto_resume_starts_then_leaves_a_finished_run_alone_then_goes_further(rows, trained, tmp_path):
    for left in ("lost+found/file", ".config.toml.0123abcd.partial"):
        write(tmp_path / left, [])
    summary = nightly(rows, tmp_path)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert nightly(rows, tmp_path, workers=2) == summary == json.loads((tmp_path / "summary.json").read_text())
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert nightly(rows, tmp_path, test=rows)["test"]["rows"] == 1050
    assert nightly(rows, tmp_path, epochs=2)["steps"] == 22
    assert_same_bits(state(tmp_path), state(trained))


def test_auto_resume_refuses_what_is_not_this_run(rows, tmp_path):
    nightly(rows, tmp_path / "run")
    with pytest.raises(InputError, match="cannot change --seed"):
        nightly(rows, tmp_path / "run", seed=5)
    with pytest.raises(InputError, match="The data has changed"):
        nightly(write(tmp_path / "other", synthetic_lines(1050, seed=3)), tmp_path / "run")
    with pytest.raises(InputError, match=r"is not empty\. Name a new folder"):
        nightly(rows, tmp_path)


def test_auto_resume_goes_on_with_a_day_that_started_from_another_run(rows, trained, tmp_path):
    day = partial(train, rows, **{"from": trained})
    day(tmp_path / "whole")
    with pytest.raises(Stopped):
        day(tmp_path / "run", observe=signal_at_start(signal.SIGTERM))
    nightly(rows, tmp_path / "run", from_=trained)
    assert_same_bits(state(tmp_path / "run"), state(tmp_path / "whole"))


def test_a_finished_run_whose_model_is_damaged_does_not_pass_for_a_result(rows, tmp_path):
    nightly(rows, tmp_path)
    os.truncate(next(checkpoints.pick(tmp_path).path.glob("*.safetensors")), 10)
    with pytest.raises(InputError, match="The checkpoint is damaged"):
        nightly(rows, tmp_path, servers=1)
