"""The click job under every launcher, against one process, bit for bit."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import faults
import psutil
import pytest
from running import Running
from support import (
    COMMAND,
    DEADLINE_S,
    ROOT,
    assert_same_bits,
    free_ports,
    is_running,
    json_lines,
    members,
    needs_namespaces,
    state,
    train,
    wait_until,
)

JOB = ["--hidden", "24,16", "--embedding-dim", "4", "--batch", "100", "--epochs", "1", "--exact", "--threads", "1"]


@pytest.fixture(scope="module")
def alone(rows, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    train(rows, run, exact=True)
    return state(run)


@pytest.fixture
def start(rows, tmp_path):
    started = []

    def start(variables, *options, before=(), data=rows, out="run"):
        arguments = [*before, *COMMAND, "train", "ctr", data, *JOB, *options, "--out", tmp_path / out, "--json"]
        environment = (
            os.environ | {"XDG_CONFIG_HOME": str(tmp_path)} | dict(each.split("=") for each in variables.split())
        )
        errors = (tmp_path / f"errors-{len(started)}").open("w+")
        process = subprocess.Popen(
            list(map(str, arguments)), stdout=subprocess.PIPE, stderr=errors, env=environment, process_group=0
        )
        process.said = lambda: open(errors.name).read()  # noqa: SIM115
        started.append((process, errors))
        return process

    yield start
    for process, errors in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        errors.close()


def ended(process, status=0):
    output = process.communicate(timeout=DEADLINE_S)[0]
    assert process.returncode == status, process.said()
    return output


def rank(number, size, port, host="127.0.0.1"):
    return f"RANK={number} WORLD_SIZE={size} MASTER_ADDR={host} MASTER_PORT={port}"


@pytest.mark.parametrize(
    "options",
    [[], ["--set", "collective=torch"], ["--set", "collective=ring", "--listen", "127.0.0.2"]],
    ids=["sharded", "gloo", "ring"],
)
@pytest.mark.slow
def test_a_server_beside_each_worker(start, alone, tmp_path, options):
    assert len(json.loads(ended(start("", "--workers", 3, *options)))["servers"]) == 3
    assert_same_bits(state(tmp_path / "run"), alone)


@pytest.mark.slow
def test_torchrun(start, alone, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 3, "--no-python"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", *free_ports(1)]
    assert json.loads(ended(start("", "--on", "env", "--servers", 1, before=torchrun)))["rows"] == 1050  # Only once.
    assert_same_bits(state(tmp_path / "run"), alone)
    assert sorted(members(tmp_path / "run")) == [("coordinator", 0), ("server", 0), ("worker", 0), ("worker", 1)]


@pytest.mark.slow
def test_paddles_variables(start, alone, tmp_path):
    ports = free_ports(2)
    shared = f"PADDLE_TRAINERS=2 PADDLE_PSERVER_IP=127.0.0.1 PADDLE_PSERVER_PORTS={ports[0]},{ports[1]}"
    everyone = [
        start(f"{shared} PADDLE_TRAINING_ROLE={role} PADDLE_TRAINER_ID={number}", "--on", "env")
        for role in ("TRAINER", "PSERVER")
        for number in range(2)
    ]
    assert [json.loads(ended(each))["rows"] for each in everyone] == [1050] * 4
    assert_same_bits(state(tmp_path / "run"), alone)
    assert members(tmp_path / "run")["server", 1]["address"] == f"tcp://127.0.0.1:{ports[1]}"


@pytest.fixture
def machines(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "benchmarks")])
    from namespaces import bridged

    with bridged(3) as three:
        yield three


@needs_namespaces
@pytest.mark.parametrize(
    "options",
    [
        pytest.param(["--servers", 1], marks=pytest.mark.slow),
        [],
        pytest.param(["--set", "trusted_network=true"], marks=pytest.mark.slow),
    ],
    ids=["server", "ring", "gloo"],
)
def test_three_machines_with_their_own_files_and_folders(start, machines, rows, alone, tmp_path, options):
    def on(number, *more):
        data = shutil.copytree(rows, tmp_path / f"rows{number}", dirs_exist_ok=True)
        return start(
            rank(number, 3, 29500, machines[0].host),
            "--on",
            "env",
            *options,
            *more,
            before=machines[number].enter,
            data=data,
            out=str(number),
        )

    assert b"paceline keys new" in ended(on(1), 2)
    for process in [on(number, "--keys", machines[number].keys) for number in range(3)]:
        ended(process)
    assert_same_bits(state(tmp_path / "0"), alone)
    assert [[path.name for path in (tmp_path / number).iterdir()] for number in "12"] == [["logs"]] * 2
    assert ("through gloo" in (tmp_path / "1/logs/worker1.log").read_text()) == ("--set" in options)
    assert (tmp_path / "1/logs/server1.log").exists() == ("--servers" not in options)


@pytest.mark.slow
def test_a_command_that_is_lost_with_its_worker_and_server_replays_no_step(rows, tmp_path):
    (port,), often = free_ports(1), ["--checkpoint-every", 7, "--set", "keep_epochs=2"]

    def ranked(number):
        variables = dict(each.split("=") for each in rank(number, 2, port).split())
        options = [*JOB, *often, "--on", "env", "--listen", f"127.0.0.1:{port}"]
        return Running(tmp_path / f"run{number}", "ctr", rows, *options, env=os.environ | variables)

    def holds_a_shard():
        job.has("worker", 1), job.has("server", 1), job.goes_on()

    with ranked(0) as job:
        with ranked(1):  # Leaving the block kills all of its processes at once.
            job.goes_on()
            ports = [job.has(role, index)["address"] for role in ("worker", "server") for index in range(2)]
            assert ports == [f"tcp://127.0.0.1:{port + offset}" for offset in range(4)]
        job.until(lambda: len(job.events("takeover")) == 2, "both are taken over")
        with ranked(1) as again:
            holds_a_shard()
            job.lose("server", 1), job.lose("worker", 1)
            holds_a_shard()
            again.launcher.terminate()
            assert again.launcher.wait(DEADLINE_S) == 0
        job.goes_on()
        steps = job.stop()
    assert sorted((each["role"], each["index"]) for each in job.events("leave")) == [("server", 1), ("worker", 1)]
    assert [each["replayed_steps"] for each in job.events("takeover")] == [0] * 4
    assert "the last checkpoint" not in {each["by"] for each in job.events("takeover")}
    train(rows, tmp_path / "alone", exact=True, steps=steps, keep_epochs=1)
    assert_same_bits(state(job.run), state(tmp_path / "alone"))


@pytest.mark.slow
def test_an_error_in_a_followers_server_ends_every_command_and_is_named(start, tmp_path):
    (port,) = free_ports(1)
    with faults.injected({("server", 1): faults.raise_on_any_request}):
        commands = [start(rank(number, 2, port), "--on", "env") for number in range(2)]
    for process in commands:
        error = json.loads(ended(process, 1))["error"]
        assert error.startswith("server 1: Traceback")
        assert "ZeroDivisionError" in error


@pytest.mark.slow
def test_strays_are_refused_by_name_and_the_job_goes_on(start, unseen_rows, alone, tmp_path):
    (port,), options = free_ports(1), ["--on", "env", "--servers", 1]
    first, second = (start(rank(number, 3, port), *options) for number in (0, 2))
    wait_until((tmp_path / "run/logs/server0.log").exists, "the server is in")
    strays = {
        "duplicate": start(rank(2, 3, port), *options),
        "--seed is 4": start(rank(1, 3, port), *options, "--seed", 4),
        "train data differs": start(rank(1, 3, port), *options, data=unseen_rows),
    }
    for reason, stray in strays.items():
        assert reason in json.loads(ended(stray, 2))["error"]
    wait_until(lambda: "for worker 1." in first.said(), "it says who is missing")
    assert all(reason in first.said() for reason in strays)
    for process in (start(rank(1, 3, port), *options), first, second):
        ended(process)
    assert_same_bits(state(tmp_path / "run"), alone)


@pytest.mark.slow
def test_a_second_pod_with_one_index_does_not_exit_as_bad_input_does(start, tmp_path):
    (port,) = free_ports(1)
    pod = f"WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} JOB_COMPLETION_INDEX="
    first, *_ = (start(pod + index, "--on", "env") for index in "01")
    wait_until((tmp_path / "run/logs/worker1.log").exists, "the first pod 1 is in")
    assert "duplicate" in json.loads(ended(start(pod + "1", "--on", "env"), 1))["error"]
    start(pod + "2", "--on", "env")
    ended(first)


def test_a_rank_0_that_cannot_start_tells_the_others_why(start, tmp_path):
    (port,) = free_ports(1)
    commands = [start(rank(number, 2, port), "--on", "env", data=tmp_path / "missing") for number in range(2)]
    first, second = (json.loads(ended(each, 2))["error"] for each in commands)
    assert second == f"worker 1: The coordinator has not started. {first}"


def test_both_sides_give_up_at_the_deadline_and_say_who_is_missing(start):
    ports, options = free_ports(2), ["--on", "env", "--set", "start_timeout=2", "--set", "collective=ring"]
    leader, follower = start(rank(0, 3, ports[0]), *options), start(rank(1, 3, ports[1]), *options)
    assert "worker 1, worker 2, server 1, server 2 for 2 seconds" in json.loads(ended(leader, 1))["error"]
    assert f"coordinator at tcp://127.0.0.1:{ports[1] + 1009}" in json.loads(ended(follower, 1))["error"]


@pytest.mark.parametrize(
    ("victim", "named"), [(2, "server 0 (process"), pytest.param(0, "coordinator", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_lost_launcher_ends_the_others_and_is_named(start, tmp_path, victim, named):
    (port,), metrics = free_ports(1), tmp_path / "run/metrics.jsonl"
    everyone = [
        start(rank(number, 3, port), "--on", "env", "--servers", 1, "--steps", 10**9, "--set", "max_restarts=0")
        for number in range(3)
    ]
    wait_until(lambda: metrics.exists() and json_lines(metrics), "step 1")
    everyone.pop(victim).kill()
    assert all(named in json.loads(ended(each, 1))["error"] for each in everyone)
    wait_until(
        lambda: not any(is_running(each["pid"]) for each in members(tmp_path / "run").values()), "all have ended"
    )


@pytest.mark.slow
def test_a_finished_run_tells_every_rank_and_is_left_as_it_is(start, rows, tmp_path):
    summary, (port,) = train(rows, tmp_path / "run", exact=True), free_ports(1)
    ranks = [start(rank(number, 2, port), "--on", "env", "--auto-resume") for number in range(2)]
    assert [json.loads(ended(each)) for each in ranks] == [summary] * 2
    assert json.loads((tmp_path / "run/summary.json").read_text()) == summary


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_has_lost_its_first_rank(rows, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--no-python"]
    torchrun += ["--max-restarts", 1, "--master-addr", "127.0.0.1", "--master-port", *free_ports(1)]
    options = [*JOB, "--set", "keep_epochs=2", "--on", "env", "--auto-resume"]
    with Running(tmp_path / "run", "ctr", rows, *options, before=torchrun) as job:
        job.goes_on()
        psutil.Process(job.has("coordinator", 0)["pid"]).parent().parent().kill()
        job.until(lambda: job.events("resume"), "it is resumed")
        job.goes_on()
        job.launcher.terminate()
        job.launcher.wait(DEADLINE_S)
    train(rows, tmp_path / "alone", exact=True, steps=job.events("stop")[-1]["step"], keep_epochs=1)
    assert_same_bits(state(job.run), state(tmp_path / "alone"))


@pytest.mark.slow
@needs_namespaces
def test_a_lost_worker_is_not_mistaken_for_one_with_its_process_id_in_another_container(rows, tmp_path):
    (port,), contained = free_ports(1), ["unshare", "--pid", "--fork", "--mount-proc"]

    def ranked(number):
        variables = dict(each.split("=") for each in rank(number, 2, port).split())
        options = [*JOB, "--set", "keep_epochs=2", "--on", "env", "--listen", f"127.0.0.1:{port}"]
        with faults.injected({faults.FORK_SERVER: partial(faults.number_children_from, 5001)}):
            return Running(
                tmp_path / f"run{number}", "ctr", rows, *options, before=contained, env=os.environ | variables
            )

    with ranked(0) as job:
        with ranked(1):
            job.goes_on()
            assert job.has("worker", 0)["pid"] == job.has("worker", 1)["pid"]
        job.until(lambda: len(job.events("takeover")) >= 2, "the other container's worker and server are taken over")
        job.goes_on()
    assert sorted((each["role"], each["index"]) for each in job.events("loss")) == [("server", 1), ("worker", 1)]
