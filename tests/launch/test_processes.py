"""However a job ends, it says why and leaves nothing behind."""

import os
import pty
import shutil
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import faults
import psutil
import pytest
from running import Running
from support import (
    COMMAND,
    DEADLINE_S,
    assert_same_bits,
    command,
    is_running,
    json_lines,
    members,
    state,
    synthetic_lines,
    train,
    wait_until,
    write,
)

from paceline.errors import PacelineError
from paceline.trainer import checkpoints

TINY = ["--hidden", "8", "--batch", "100", "--set", "max_restarts=0"]
CLUSTER = ["--workers", "2", "--servers", "2"]


@pytest.fixture
def start():
    """Start jobs in their own process groups, and end whatever a failed test leaves."""
    launchers = []

    def start(data, run, *options):
        arguments = [*COMMAND, "train", "ctr", data, *TINY, *options, "--out", run]
        launchers.append(subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, process_group=0))
        return launchers[-1]

    yield start
    for launcher in launchers:
        with suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
        launcher.communicate()


@pytest.fixture
def endless(start, tmp_path):
    def endless(*options):
        data, run = write(tmp_path / "rows", synthetic_lines(20_000)), tmp_path / "run"
        launcher = start(data, run, "--epochs", "100000", *options)
        metrics = run / "metrics.jsonl"
        wait_until(lambda: launcher.poll() is not None or (metrics.exists() and json_lines(metrics)), "step 1")
        assert launcher.poll() is None, launcher.stderr.read()
        return launcher, run

    return endless


def ended(launcher):
    errors = launcher.communicate(timeout=DEADLINE_S)[1]
    return launcher.returncode, errors


def assert_nothing_left(run):
    assert not [key for key, each in members(run).items() if is_running(each["pid"])]
    if address := members(run).get(("coordinator", 0), {}).get("address"):
        assert not Path(address.removeprefix("ipc://")).parent.exists()


@pytest.mark.parametrize(
    ("send", "number", "cluster"),
    [
        (os.killpg, signal.SIGINT, []),
        (os.killpg, signal.SIGINT, CLUSTER),
        pytest.param(os.killpg, signal.SIGUSR1, CLUSTER, marks=pytest.mark.slow),
        (os.kill, signal.SIGTERM, CLUSTER),
    ],
)
def test_an_interrupted_job_saves_and_leaves_nothing(endless, send, number, cluster):
    launcher, run = endless(*cluster)
    send(launcher.pid, number)
    status, errors = ended(launcher)
    assert status == 130
    assert f"Interrupted after step {max(checkpoints.saved(run)):,}, which is saved" in errors
    assert "Traceback" not in errors
    assert "Warning" not in errors.partition("step")[2]
    assert_nothing_left(run)


@pytest.mark.slow
def test_a_closed_terminal_saves_a_checkpoint_unless_under_nohup(rows, tmp_path):
    terminal, its_other_end = pty.openpty()
    arguments = [*COMMAND, "train", "ctr", rows, *TINY, *CLUSTER, "--steps", "999999999", "--out", tmp_path / "run"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_other_end)
    with subprocess.Popen(["setsid", "--ctty", *arguments], env=os.environ | {"TERM": "xterm"}, **streams) as launcher:
        try:
            os.close(its_other_end)
            while b"loss" not in os.read(terminal, 1 << 16):
                pass
            os.close(terminal)
            assert launcher.wait(DEADLINE_S) == 130
        finally:
            launcher.kill()
    assert json_lines(tmp_path / "run/events.jsonl")[-1]["event"] == "stop"
    with Running(tmp_path / "run", "--resume", *CLUSTER, before=["nohup"]) as job:
        job.goes_on()
        os.killpg(job.launcher.pid, signal.SIGHUP)
        job.goes_on(), job.goes_on()
        assert len(job.events("stop")) == 1
        assert not job.events("loss")


def test_a_removed_temporary_folder_is_named(endless):
    launcher, run = endless(*CLUSTER)
    shutil.rmtree(sockets := Path(members(run)["coordinator", 0]["address"].removeprefix("ipc://")).parent)
    status, errors = ended(launcher)
    assert status == 1
    assert f"Error: The job's temporary folder {sockets} has been removed" in errors


def test_a_killed_launcher_takes_its_processes_with_it(endless):
    launcher, run = endless(*CLUSTER)
    assert len(members(run)) == 5
    launcher.kill()
    wait_until(lambda: not any(is_running(each["pid"]) for each in members(run).values()), "all have ended")
    sockets = Path(members(run)["coordinator", 0]["address"].removeprefix("ipc://")).parent
    wait_until(lambda: not sockets.exists(), "their parent has tidied up")


@pytest.mark.parametrize(
    "victim",
    [
        ("worker", 1),
        pytest.param(("server", 0), marks=pytest.mark.slow),
        pytest.param(("coordinator", 0), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_killed_member_is_named(endless, victim):
    launcher, run = endless(*CLUSTER)
    os.kill(members(run)[victim]["pid"], signal.SIGKILL)
    status, errors = ended(launcher)
    assert status == 1
    assert f"Error: {victim[0]} {victim[1]} (process" in errors
    assert "SIGKILL" in errors
    assert_nothing_left(run)


@pytest.mark.parametrize(
    "victim",
    [
        pytest.param(("worker", 1), marks=pytest.mark.slow),
        pytest.param(("server", 1), marks=pytest.mark.slow),
        ("coordinator", 0),
    ],
    ids=str,
)
def test_a_frozen_member_is_named_at_the_deadline(endless, victim):
    launcher, run = endless(*CLUSTER, "--set", "heartbeat_timeout=2")
    os.kill(members(run)[victim]["pid"], signal.SIGSTOP)
    status, errors = ended(launcher)
    assert status == 1
    assert f"Error: {victim[0]} {victim[1]} (process" in errors
    assert "frozen" in errors
    assert "by someone" not in errors
    assert_nothing_left(run)


def test_a_workers_exception_is_shown_first_with_its_role(start, rows, tmp_path):
    with faults.injected({("worker", 2): faults.raise_in_commit}):
        status, errors = ended(start(rows, tmp_path / "run", "--workers", "3"))
    assert status == 1
    assert "Error: worker 2: Traceback" in errors
    assert errors.count("Traceback") == 1
    assert "ZeroDivisionError" in errors
    assert "ZeroDivisionError" in (tmp_path / "run" / "logs" / "worker2.log").read_text()
    assert_nothing_left(tmp_path / "run")


def test_a_server_killed_during_a_save_leaves_only_whole_checkpoints(start, rows, tmp_path):
    run, options = tmp_path / "run", ["--exact", "--epochs", "1", "--checkpoint-every", "3"]
    with faults.injected({("server", 1): partial(faults.die_once_in_the_second_save, run, tmp_path / "died")}):
        assert ended(start(rows, run, *CLUSTER, *options))[0] == 1
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000000003"]
    train(rows, run, resume=True, base={})
    train(rows, tmp_path / "whole", exact=True, checkpoint_every=3, base={"hidden": 8, "batch": 100, "epochs": 1})
    for step in checkpoints.saved(tmp_path / "whole"):
        assert_same_bits(state(run, f"step:{step}"), state(tmp_path / "whole", f"step:{step}"))


def test_a_bad_row_met_by_a_worker_is_bad_input(tmp_path):
    lines = synthetic_lines(40_000)
    lines[130] = "bad"  # Outside the sample that is read before the start.
    options = [write(tmp_path / "rows", lines), *TINY, "--no-shuffle", "--steps", 3, "--out", tmp_path / "run"]
    errors = command("train", "ctr", *options, *CLUSTER, status=2).stderr
    assert f"Error: worker 0: {tmp_path}/rows, line 131, column 2" in errors
    assert_nothing_left(tmp_path / "run")
    assert "Bad rows skipped: 1" in command("train", "ctr", *options, "--resume", "--bad-rows", "skip").stdout


@pytest.mark.slow
def test_two_jobs_at_once_never_meet(start, rows, tmp_path):
    jobs = [start(rows, tmp_path / seed, "--workers", "2", "--exact", "--seed", seed) for seed in "12"]
    assert [ended(job)[0] for job in jobs] == [0, 0]
    for seed in "12":
        train(rows, tmp_path / f"alone{seed}", exact=True, seed=seed, base={"hidden": 8, "batch": 100})
        assert_same_bits(state(tmp_path / seed), state(tmp_path / f"alone{seed}"))


@pytest.mark.parametrize("jobs", [3, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_jobs_back_to_back_each_end_with_their_last_step_saved(rows, tmp_path, jobs):
    train(rows, tmp_path / "alone", steps=2)
    descriptors = psutil.Process().num_fds()
    for number in range(jobs):
        train(rows, tmp_path / str(number), steps=2, shape=(1, 1))
        assert_nothing_left(tmp_path / str(number))
        assert_same_bits(state(tmp_path / str(number)), state(tmp_path / "alone"))
    assert psutil.Process().num_fds() <= descriptors


def test_a_member_that_never_joins_is_named(rows, tmp_path):
    with (
        faults.injected({("worker", 0): faults.never_join}),
        pytest.raises(PacelineError, match=r"No answer from .*worker 0"),
    ):
        train(rows, tmp_path / "run", shape=(1, 1), start_timeout=1)
