"""Real processes are killed, frozen, added and let go, and the bits are those of one undisturbed process."""

import json
import os
import signal
import socket
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial

import faults
import pytest
from graphs import awkward
from running import Running
from support import (
    DEADLINE_S,
    ROOT,
    arrays,
    assert_same_bits,
    command,
    free_ports,
    is_running,
    json_lines,
    members,
    needs_namespaces,
    state,
    synthetic_lines,
    train,
    wait_until,
    write,
)

import paceline
from paceline.trainer import checkpoints
from paceline.transport import keys

CLICKS = {"hidden": 8, "embedding_dim": 2, "batch": 100, "exact": True, "bad_rows": "skip"}
OFTEN = ["--checkpoint-every", 7, "--set", "keep_epochs=2", "--set", "heartbeat_timeout=3"]

OWN_JOB = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import own_jobs, torch, paceline
from torch import nn

class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = own_jobs.TwoTowers()
        self.cnn = own_jobs.Cnn(lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Dropout()))
        self.register_buffer("constant", torch.randn(2))

    def forward(self, *inputs):
        return self.towers(*inputs) + self.cnn(*inputs) + self.constant

job = paceline.Job(
    model=Both, data=own_jobs.data(), clip_norm=0.5, optimizer=lambda each: torch.optim.Adam(each, 1e-3),
    loss=lambda model, batch: nn.functional.cross_entropy(model(*batch[:2]), batch[2]),
)
"""


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    lines = synthetic_lines(20_000)
    lines[5::300] = ["bad"] * len(lines[5::300])
    return write(tmp_path_factory.mktemp("clicks") / "rows", lines)


def flags(settings):
    return [each for name, value in settings.items() for each in ("--set", f"{name}={value}")]


def assert_as_undisturbed(run, steps, job, data=None, **settings):
    alone = run.with_name("alone")
    paceline.train(job, data, out=alone, steps=steps, threads=1, keep_epochs=1, quiet=True, **settings)
    assert_same_bits(arrays(run, "last") | state(run), arrays(alone, "last") | state(alone))
    found, expected = (checkpoints.pick(each, "last").progress for each in (run, alone))
    assert (found.step, found.rows, found.skipped_rows) == (steps, expected.rows, expected.skipped_rows)
    assert [each["rows"] for each in found.epochs] == [each["rows"] for each in expected.epochs]
    logged = [line["step"] for line in json_lines(run / "metrics.jsonl")]
    assert logged == sorted(logged)


def test_ctr_survives_the_loss_of_each_role_and_members_that_come_and_go(clicks, tmp_path):
    cluster = ["--workers", 2, "--servers", 2, "--slowdown", "3,3"]
    with Running(tmp_path / "run", "ctr", clicks, *flags(CLICKS), *OFTEN, *cluster) as job:
        job.goes_on()
        assert job.lose("worker", 1)["by"] == "the other workers"
        assert job.lose("server", 0)["by"] == "the last checkpoint"
        assert job.lose("coordinator", 0)["seconds"] > 0
        assert job.lose("worker", 0, signal.SIGSTOP)["replayed_steps"] == 0
        guests = job.join("worker"), job.join("server")
        job.has("server", 2), job.has("worker", 2), job.goes_on()
        job.release("server", 0), job.release("worker", 1)
        guests[0].terminate()
        assert guests[0].wait(DEADLINE_S) == 0
        job.goes_on()
        steps = job.stop()
        assert guests[1].wait(DEADLINE_S) == 130
    assert_as_undisturbed(job.run, steps, "ctr", clicks, **CLICKS)
    summary = train(clicks, job.run, resume=True, steps=steps + 1, base={})
    assert [each["role"] for each in summary["takeovers"]] == ["worker", "server", "coordinator", "worker"]
    assert summary["recoveries"] == 4


@pytest.mark.slow
def test_linear_with_replicas_and_a_standby_replays_nothing(clicks, tmp_path):
    settings = {"batch": 100, "exact": True, "bad_rows": "skip"}
    cluster = ["--workers", 1, "--standby", 1, "--servers", 2, "--set", "replicas=2"]
    with Running(tmp_path / "run", "linear", clicks, *flags(settings), *OFTEN, *cluster) as job:
        job.goes_on()
        spare = job.has("standby", 0)["pid"]
        assert job.lose("worker", 0)["by"] == "standby 0"
        assert job.has("worker", 0)["pid"] == spare
        for index, how in ((0, signal.SIGKILL), (1, signal.SIGSTOP)):
            takeover = job.lose("server", index, how)
            assert (takeover["by"], takeover["replayed_steps"]) == ("its replicas", 0)
            job.has("server", index), job.goes_on(), job.goes_on()
        job.has("standby", 0)
        steps = job.stop()
    assert_as_undisturbed(job.run, steps, "linear", clicks, **settings)


@pytest.mark.slow
def test_a_graphs_standby_takes_the_partition_over_under_all_reduce(tmp_path):
    awkward(tmp_path / "graph", 2000)
    settings = {"hidden": 8, "batch": 40, "fanouts": "3,3", "exact": True}
    cluster = ["--workers", 3, "--standby", 1, "--partition", "equal", "--set", "collective=ring"]
    with Running(tmp_path / "run", "graph", tmp_path / "graph", *flags(settings), *OFTEN, *cluster) as job:
        job.goes_on()
        assert job.lose("worker", 1)["by"] == "standby 0"
        job.lose("coordinator", 0)
        job.has("standby", 0), job.lose("worker", 0, signal.SIGSTOP)
        job.has("standby", 0), job.release("standby", 0)
        assert job.lose("worker", 2)["by"] == "the other workers"
        steps = job.stop()
    assert_as_undisturbed(job.run, steps, "graph", tmp_path / "graph", **settings)


@pytest.mark.slow
def test_links_with_sharded_embeddings_survive_the_loss_of_a_worker_and_of_a_server(tmp_path):
    awkward(tmp_path / "graph", 2000)
    settings = {
        "task": "link",
        "hidden": 8,
        "embedding_dim": 4,
        "negatives": 8,
        "batch": 40,
        "grain": 20,
        "exact": True,
    }
    cluster = ["--workers", 2, "--partition", "equal"]
    with Running(tmp_path / "run", "graph", tmp_path / "graph", *flags(settings), *OFTEN, *cluster) as job:
        job.goes_on()
        assert job.lose("worker", 1)["by"] == "the other workers"
        assert job.lose("server", 0)["by"] == "the last checkpoint"
        steps = job.stop()
    assert_as_undisturbed(job.run, steps, "graph", tmp_path / "graph", **settings)


@pytest.mark.slow
def test_an_own_model_with_tables_buffers_and_clipping_survives_on_gloo(tmp_path):
    file, settings = write(tmp_path / "job.py", [OWN_JOB]), {"batch": 20, "exact": True, "grain": 5}
    with Running(tmp_path / "run", file, *flags(settings), *OFTEN, "--workers", 3) as job:
        job.goes_on()
        assert job.lose("worker", 0)["replayed_steps"] == 0
        job.lose("worker", 2, signal.SIGSTOP)
        job.lose("server", 0)
        job.has("worker", 0), job.has("worker", 2), job.goes_on()
        steps = job.stop()
    assert_as_undisturbed(job.run, steps, file, **settings)


@needs_namespaces
@pytest.mark.slow
def test_on_ray(clicks, tmp_path, request):
    # Short enough for the job's own sockets, and too long for Ray's.
    scratch = tempfile.TemporaryDirectory(prefix="s" * 40, dir="/tmp")
    request.addfinalizer(scratch.cleanup)
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cluster = ["--on", "ray", "--workers", 2, "--servers", 2, "--slowdown", "3,3"]
    env = os.environ | {"RAY_ADDRESS": "", "HOME": str(tmp_path), "XDG_CONFIG_HOME": "", "XDG_CACHE_HOME": cache}
    env["TMPDIR"] = scratch.name
    keys.create(tmp_path / ".config/paceline/keys")  # A private Ray has another home, and must find it all the same.
    with Running(tmp_path / "run", "ctr", clicks, *flags(CLICKS), *OFTEN, *cluster, before=isolated, env=env) as job:
        job.goes_on()
        for member in (("worker", 1), ("server", 1), ("coordinator", 0)):
            job.lose(*member)
        job.has("worker", 1), job.goes_on()
        steps = job.stop()
    assert_as_undisturbed(job.run, steps, "ctr", clicks, **CLICKS)


@pytest.mark.slow
def test_each_launcher_of_a_spread_job_starts_its_own_member_again(clicks, tmp_path):
    job_options, (port,) = ["ctr", clicks, *flags(CLICKS), *OFTEN, "--on", "env", "--servers", 1], free_ports(1)

    def ranked(rank):
        slot = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        return Running(tmp_path / f"run{rank}", *job_options, env=os.environ | slot)

    with ranked(0) as job, ranked(1) as other:
        job.goes_on()
        for member in (("server", 0), ("coordinator", 0), ("worker", 0)):
            job.lose(*member)
        steps = job.stop()
        assert other.launcher.wait(DEADLINE_S) == 130
    assert_as_undisturbed(job.run, steps, "ctr", clicks, **CLICKS)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"min_count": 2, "max_ids": 1024, "max_age": 4}], ids=["all ids", "limits"])
def test_deaths_between_two_servers_in_a_save_and_in_the_final_scoring(rows, unseen_rows, tmp_path, limits):
    deaths = {
        ("worker", 1): partial(faults.die_once_between_two_servers, 2, tmp_path / "a"),
        ("worker", 0): partial(faults.die_once_while_scoring, tmp_path / "b"),
        ("server", 1): partial(faults.die_once_in_the_second_save, tmp_path / "run", tmp_path / "c"),
    }
    settings = CLICKS | limits | {"epochs": 1, "checkpoint_every": 3, "test": unseen_rows}
    cluster = ["--workers", 2, "--servers", 2, "--set", "replicas=2", "--balance", "off", "--json"]
    with faults.injected(deaths):
        summary = json.loads(
            command("train", "ctr", rows, *flags(settings), *cluster, "--out", tmp_path / "run").stdout
        )
    expected = train(rows, tmp_path / "alone", base=settings)
    assert (summary["recoveries"], summary["rows"], summary["test"]) == (3, 1050, expected["test"])
    assert not any(each["replayed_steps"] for each in summary["takeovers"])
    for step in (3, 6, 9, 11):
        assert_same_bits(state(tmp_path / "run", f"step:{step}"), state(tmp_path / "alone", f"step:{step}"))


@pytest.mark.slow
def test_a_row_that_crashes_every_worker_ends_the_job(rows, tmp_path):
    poisoned, run = partial(faults.abort_on_the_first_row_of_step, 4), tmp_path / "run"
    with faults.injected({("worker", 0): poisoned, ("worker", 1): poisoned}):
        said = command(
            "train", "ctr", rows, *flags(CLICKS), "--workers", 2, "--servers", 1, "--out", run, status=1
        ).stderr
    assert "was killed by SIGABRT. 4 workers in a row were lost at step 5, so a row of that batch" in said
    assert not any(is_running(each["pid"]) for each in members(run).values())


@pytest.mark.slow
def test_a_step_of_five_heartbeat_timeouts_that_holds_the_gil_is_no_death(rows, tmp_path):
    options = [*flags(CLICKS), "--servers", 1, "--set", "heartbeat_timeout=2", "--out", tmp_path / "run", "--json"]
    with faults.injected({("worker", 0): partial(faults.hold_the_gil_in_step, 3, 10)}):
        summary = json.loads(command("train", "ctr", rows, *options).stdout)
    assert summary["recoveries"] == 0
    assert summary["workers"][0]["compute_seconds"] >= 10


@pytest.mark.slow
def test_a_large_tensor_through_a_throttled_proxy_is_no_death(rows, tmp_path):
    def forward(source, target):
        with suppress(OSError):
            while chunk := source.recv(1 << 15):
                target.sendall(chunk)
                carried.append(len(chunk))
                time.sleep(len(chunk) / 1.5e6)

    def accept():
        with suppress(OSError):
            while True:
                near, far = held.enter_context(door.accept()[0]), held.enter_context(socket.socket(socket.AF_UNIX))
                far.connect((tmp_path / "bound").read_text().removeprefix("ipc://"))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=forward, args=ends, daemon=True).start()

    with ExitStack() as held:
        proxy = f"{held.enter_context(tempfile.TemporaryDirectory(dir='/tmp'))}/proxy"
        door, carried = held.enter_context(socket.create_server(proxy, family=socket.AF_UNIX)), []
        threading.Thread(target=accept, daemon=True).start()
        settings = {"steps": 2, "exact": True}
        cluster = flags({"servers": 1, "heartbeat_timeout": 2, "shared_memory": False, "max_restarts": 0})
        with faults.injected({("server", 0): partial(faults.advertise_a_proxy, f"ipc://{proxy}", tmp_path / "bound")}):
            command("train", "ctr", rows, *flags(settings), *cluster, "--out", tmp_path / "run")
        door.shutdown(socket.SHUT_RDWR)
    assert sum(carried) > 10e6
    assert_as_undisturbed(tmp_path / "run", 2, "ctr", rows, exact=True)


@pytest.mark.parametrize("settings", [{"sync": "async", "shape": (2, 2)}, {"compress": "int8", "workers": 2}], ids=str)
def test_without_exactness_every_row_still_counts_once(rows, tmp_path, settings):
    death = partial(faults.die_once_after_a_push, 5, tmp_path / "died")
    with faults.injected({("worker", 0): death, ("worker", 1): death}):
        summary = train(rows, tmp_path / "run", epochs=2, **settings)
    assert (summary["recoveries"], [each["rows"] for each in summary["epochs"]]) == (1, [1050, 1050])
    (loss,) = (each for each in json_lines(tmp_path / "run/events.jsonl") if each["event"] == "loss")
    assert loss.get("residual_lost", False) == ("compress" in settings)


@pytest.mark.slow
def test_a_worker_that_is_stuck_but_alive_is_named(rows, tmp_path):
    options = ["--workers", 2, "--servers", 1, "--set", "timeout=2", "--out", tmp_path / "run"]
    with faults.injected({("worker", 1): faults.hang_in_commit}):
        said = command("train", "ctr", rows, *flags(CLICKS), *options, status=1)
    assert "No answer from worker 1 for 2 seconds" in said.stderr


@pytest.mark.parametrize(
    "cluster", [[], pytest.param(["--workers", 2, "--servers", 2], marks=pytest.mark.slow)], ids=["alone", "cluster"]
)
def test_sigterm_to_everyone_saves_and_sigkill_to_everyone_loses_only_the_steps_since(clicks, tmp_path, cluster):
    with Running(tmp_path / "run", "ctr", clicks, *flags(CLICKS), *OFTEN, *cluster) as job:
        job.goes_on()
        os.killpg(job.launcher.pid, signal.SIGTERM)
        assert job.launcher.wait(DEADLINE_S) == 130
    assert max(checkpoints.saved(job.run)) == job.events("stop")[0]["step"]
    assert job.events("restart") == job.events("leave") == job.events("loss") == []
    with Running(job.run, "--resume", *cluster) as job:
        job.goes_on()
        job.members()
    wait_until(lambda: not any(map(is_running, job.pids)), "all have ended")
    assert "No cluster of yours is running" in command("cluster", "join", job.run, status=2).stderr
    train(clicks, job.run, resume=True, steps=(steps := max(checkpoints.saved(job.run)) + 3), base={})
    assert_as_undisturbed(job.run, steps, "ctr", clicks, **CLICKS)
