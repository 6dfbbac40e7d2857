"""A user's own loop: in one process, under each launcher, and with workers lost at each point of its body."""

import os
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from loop_script import Training
from plain import as_arrays
from support import (
    COMMAND,
    DEADLINE_S,
    arrays,
    assert_close,
    assert_same_bits,
    free_ports,
    is_running,
    json_lines,
    members,
    wait_until,
)
from torch import nn

import paceline
from paceline import InputError, PacelineError
from paceline.runs import train as runs

SCRIPT = Path(__file__).parents[1] / "loop_script.py"
STEPS = 18


def run_here(kind, out, **options):
    with (training := Training(kind)).loop(out, quiet=True, **options) as loop:
        for batch in loop:
            training.body(batch, loop.step)
    return as_arrays(training.held())


def plainly(kind, steps=STEPS):
    return as_arrays(Training(kind).plainly(steps))


@pytest.mark.parametrize(
    ("kind", "options"), [("gather", {}), ("gan", {}), ("parts", {}), ("parts", {"exact": True})], ids=str
)
def test_one_process_resumes_with_all_that_was_handed_over(tmp_path, kind, options):
    run_here(kind, tmp_path, steps=7, **options)
    found = run_here(kind, tmp_path, **options)
    assert_close(found, plainly(kind), 2e-5)
    assert_same_bits(arrays(tmp_path), {name: found[name] for name in Training(kind).model.state_dict()})
    assert_same_bits(run_here(kind, tmp_path, **options), found)  # A finished run is only loaded.


def simple(out, rows=30, model=None, lr=0.1, **options):
    torch.manual_seed(0)
    model = model or nn.Linear(3, 1)
    optimizer, data = torch.optim.SGD(model.parameters(), lr=lr), torch.randn(rows, 3)
    options = {name: each(optimizer) if name == "schedule" else each for name, each in options.items()}
    return model, optimizer, paceline.Loop(model, optimizer, data, **{"batch": 10, "out": out, "quiet": True} | options)


def test_the_loop_steps_a_schedule_that_the_body_does_not_and_says_where_it_is(tmp_path):
    model, optimizer, loop = simple(
        tmp_path, epochs=2, schedule=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    )
    group, seen = optimizer.param_groups[0], []
    with loop:
        for batch in loop:
            seen.append(
                (group["lr"], loop.step(model(batch).mean()), loop.steps, loop.epoch, loop.ends_epoch, loop.rank)
            )
            paceline.log(rows_seen=len(batch))
    assert seen == [(0.1 / 2**at, True, at + 1, 1 + at // 3, at % 3 == 2, 0) for at in range(6)]
    assert (loop.summary["steps"], model.weight.grad) == (6, None)
    assert {name: json_lines(tmp_path / "metrics.jsonl")[-1][name] for name in ("lr", "rows_seen")} == {
        "lr": 0.1 / 32,
        "rows_seen": 10,
    }


@pytest.mark.parametrize(
    ("leaves_at", "is_stepped", "steps"), [(4, True, 4), (4, False, 3), (1, False, 0), (3, True, 3)]
)
def test_break_saves_the_run_which_a_later_script_goes_on_with(tmp_path, leaves_at, is_stepped, steps):
    def train(out, leaves_at=None):
        model, _, loop = simple(out, epochs=3)
        with loop:
            for number, batch in enumerate(loop, 1):
                if number != leaves_at or is_stepped:
                    loop.step(model(batch).square().mean())
                if number == leaves_at:
                    break
        assert_same_bits(arrays(out), as_arrays(model))
        return loop.steps

    assert (train(tmp_path / "cut", leaves_at), train(tmp_path / "cut"), train(tmp_path / "whole")) == (steps, 9, 9)
    assert_same_bits(arrays(tmp_path / "cut"), arrays(tmp_path / "whole"))


def test_validation_chooses_the_model_and_steps_a_plateau(tmp_path):
    plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0, factor=0.5)
    model, optimizer, loop = simple(
        tmp_path, epochs=4, holdout=0.3, valid_loss=lambda model, _: -model.bias[0], schedule=plateau
    )
    with loop:
        for batch in loop:
            loop.step(model(batch).mean())
    assert (loop.summary["final_step"], optimizer.param_groups[0]["lr"], model.training) == (3, 0.1 / 8, True)
    assert_same_bits(arrays(tmp_path, "last"), as_arrays(model))


def test_the_scripts_own_error_passes_through_and_the_run_is_freed(tmp_path):
    handler, (model, _, loop) = signal.getsignal(signal.SIGTERM), simple(tmp_path, checkpoint_every=1)
    with pytest.raises(KeyError), loop:  # noqa: PT012
        for batch in loop:
            loop.step(model(batch).mean())
            {1: None}[loop.steps]
    assert (json_lines(tmp_path / "events.jsonl")[-1]["message"], signal.getsignal(signal.SIGTERM)) == (
        "KeyError: 2",
        handler,
    )
    with simple(tmp_path)[2] as again:
        assert again.steps == 1


def test_a_loop_runs_on_any_thread_as_a_notebook_may(tmp_path):
    found = []
    (thread := threading.Thread(target=lambda: found.append(run_here("gan", tmp_path, steps=3)))).start()
    thread.join(DEADLINE_S)
    assert_close(found[0], plainly("gan", 3), 1e-5)


def test_a_changed_rate_is_warned_of_and_other_state_is_refused(tmp_path, capsys):
    with simple(tmp_path, steps=0)[2], pytest.raises(InputError, match="belongs in the body"):
        simple(tmp_path)[2].step(torch.zeros(()))
    with simple(tmp_path, lr=0.5, quiet=False)[2]:
        assert "lr of group 0 is 0.5, but this run began with 0.1" in capsys.readouterr().err
    with pytest.raises(InputError, match="were nothing, and are dict"), simple(tmp_path, state=[{}])[2]:
        pass
    with pytest.raises(InputError, match="only its script can train"):
        runs.train({}, tmp_path, resume=True, observe=print)


def twice(loop, model, batch):
    return [loop.step(model(batch).mean()) for _ in range(2)]


def with_backward(loop, model, batch):
    model(batch).mean().backward()
    loop.step(model(batch).mean())


def decaying(loop, model, batch):
    loop.step(model(batch).mean())
    model.weight.data.mul_(0.9)


def by_epoch(loop, model, batch):
    if loop.step(model(batch).mean()) and loop.ends_epoch:
        loop._objects.schedulers[0].step()


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        (twice, {"micro_batch": 5}, "only once"),
        (with_backward, {}, "calls backward itself"),
        (decaying, {"micro_batch": 5}, "if loop.step"),
        (by_epoch, {"schedule": partial(torch.optim.lr_scheduler.StepLR, step_size=1)}, r"state=\[scheduler\]"),
        (lambda *_: None, {}, "were all skipped"),
        (lambda loop, model, batch: loop.step(model(batch)), {}, r"shape \[10, 1\]"),
        (lambda loop, model, batch: loop.step(model(batch).mean().detach()), {}, "has no gradient"),
        (lambda loop, model, batch: loop.step(model.bias[0], torch.optim.SGD([model.bias])), {}, "does not have"),
        (twice, {"workers": 2}, "paceline run SCRIPT.py --workers 2"),
        (twice, {"servers": 1}, "does not apply to loop"),
        (twice, {"holdout": 0.2}, "needs valid_loss"),
        (twice, {"state": [3]}, "cannot be restored in place"),
        (twice, {"state": [{"f": print}]}, "cannot be saved"),
        (twice, {"model": paceline.nn.Embedding(3)}, "needs servers"),
    ],
)
def test_what_would_give_another_model_is_refused(tmp_path, body, options, reason):
    with pytest.raises(PacelineError, match=reason):  # noqa: PT012
        model, _, loop = simple(tmp_path, **options)
        with loop:
            for batch in loop:
                body(loop, model, batch)


def test_a_second_pass_over_a_finished_loop_is_refused(tmp_path):
    model, _, loop = simple(tmp_path)
    with pytest.raises(InputError, match="epochs=N"), loop:  # noqa: PT012
        for _ in range(2):
            for batch in loop:
                loop.step(model(batch).mean())


def launch(*arguments, status=0):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=DEADLINE_S)
    assert done.returncode == status, done.stderr
    return done.stderr


def run_script(kind, folder, *faults, workers=2, options=(), status=0):
    return launch(*COMMAND, "run", SCRIPT, "--workers", workers, *options, kind, folder, *faults, status=status)


def assert_all_hold(folder, kind, count, steps=STEPS):
    saved = sorted(folder.glob("rank-*.pt"))
    assert (len(saved), sum(each.name.startswith("rank-0") for each in saved)) == (count, 1)
    for each in saved:
        assert_close(as_arrays(torch.load(each)), plainly(kind, steps), 5e-5)
    assert_close(arrays(folder / "run"), {name: plainly(kind, steps)[name] for name in arrays(folder / "run")}, 5e-5)


def replayed(folder):
    return [each["replayed_steps"] for each in json_lines(folder / "run/events.jsonl") if each["event"] == "takeover"]


@pytest.mark.parametrize(
    ("kind", "workers", "faults"),
    [
        ("gan", 2, ["0:8:between:KILL"]),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("gan", 3, ["1:1:forward:KILL", "2:8:step:KILL"]),
                ("gather", 3, ["0:3:forward:KILL", "1:12:step:KILL"]),
                ("gather", 2, ["1:18:after:KILL"]),
                ("parts", 3, ["2:4:after:KILL", "0:9:forward:KILL"]),
            ]
        ),
    ],
    ids=str,
)
def test_a_lost_worker_costs_no_step_and_leaves_no_trace(tmp_path, kind, workers, faults):
    run_script(kind, tmp_path, *faults, workers=workers)
    assert_all_hold(tmp_path, kind, workers)
    assert replayed(tmp_path) == [0] * len(faults)


@pytest.mark.slow
def test_the_only_worker_is_started_again_and_a_frozen_one_is_ended(tmp_path):
    (alone := tmp_path / "alone").mkdir()
    run_script("gan", alone, "0:9:step:KILL", workers=1)
    assert_all_hold(alone, "gan", 1)
    run_script("gather", tmp_path, "1:4:step:STOP", options=["--set", "heartbeat_timeout=3"])
    assert_all_hold(tmp_path, "gather", 2)


@pytest.mark.slow
def test_one_workers_break_ends_the_loop_for_all(tmp_path):
    run_script("gan", tmp_path, "1:8:end:break")
    assert_all_hold(tmp_path, "gan", 2, steps=8)


@pytest.mark.slow
def test_an_error_shows_once_and_a_stop_saves(tmp_path):
    errors = run_script("gather", tmp_path, "1:8:step:raise", status=1)
    assert (errors.count("Traceback"), errors.splitlines()[-1]) == (
        1,
        "Error: worker 1: KeyError: 'a fault of the script'",
    )
    pids = [each["pid"] for each in members(tmp_path / "run").values()]
    wait_until(lambda: not any(map(is_running, pids)), "no process is left")
    with subprocess.Popen(
        [*COMMAND, "run", SCRIPT, "--workers", "2", "--set", "steps=1000000000", "gather", tmp_path]
    ) as command:
        wait_until(lambda: len(os.listdir(tmp_path / "run/checkpoints")) > 3, "it has gone on")
        command.terminate()
        assert command.wait(DEADLINE_S) == 130
    assert json_lines(tmp_path / "run/events.jsonl")[-1]["event"] == "stop"
    assert not list(tmp_path.glob("rank-*.pt")), "The code after the loop must not take it for finished."


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_torchrun_starts_everyone_again_and_the_run_resumes(tmp_path, lost):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 1]
    launch(*torchrun, "--master-port", *free_ports(1), SCRIPT, "gan", tmp_path, f"{lost}:9:step:KILL")
    assert [each.name[:6] for each in sorted(tmp_path.glob("rank-*.pt"))][-2:] == ["rank-0", "rank-1"]
    for each in tmp_path.glob("rank-*.pt"):
        assert_close(as_arrays(torch.load(each)), plainly("gan"), 5e-5)


@pytest.mark.slow
def test_under_slurms_variables_the_others_go_on_without_rank_0(tmp_path):
    shared = {"SLURM_NTASKS": "3", "SLURM_NODELIST": "localhost", "MASTER_PORT": str(*free_ports(1))}
    arguments = [sys.executable, SCRIPT, "gather", tmp_path, "0:7:step:KILL"]
    ranks = [subprocess.Popen(arguments, env=os.environ | shared | {"SLURM_PROCID": str(rank)}) for rank in range(3)]
    assert [each.wait(DEADLINE_S) for each in ranks] == [-signal.SIGKILL, 0, 0]
    assert_all_hold(tmp_path, "gather", 2)


TWO_LOOPS = """
import os, sys, torch, paceline
torch.manual_seed(0)
model, data, mark = torch.nn.Linear(3, 1), torch.randn(40, 3), sys.argv[1] + "/mark"
for number in range(2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / (1 + number))
    with paceline.Loop(model, optimizer, data, batch=8, out=f"{sys.argv[1]}/{number}") as loop:
        for batch in loop:
            if (number, loop.steps, os.environ.get("RANK")) == (1, 2, "0") and not os.path.exists(mark):
                open(mark, "w"), os.kill(os.getpid(), 9)
            loop.step((model(batch) - 1).square().mean())
"""


@pytest.mark.slow
def test_a_script_that_is_started_again_passes_the_loops_that_are_over(tmp_path):
    (script := tmp_path / "script.py").write_text(TWO_LOOPS)
    launch(sys.executable, script, tmp_path / "alone")
    launch(*COMMAND, "run", script, "--workers", 2, tmp_path / "many")
    assert (tmp_path / "many/mark").exists()
    assert_close(arrays(tmp_path / "many/1"), arrays(tmp_path / "alone/1"), 1e-6)
