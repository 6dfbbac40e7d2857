"""Jobs under a real Slurm of two nodes. On each node, its own name resolves to loopback, as on Debian."""

import json
import os
import re

import pytest
import torch
from hosts import example, site_in
from loop_script import Training
from plain import as_arrays
from slurm_cluster import Slurm
from support import ROOT, assert_close
from watching import ENDLESS, JOB, slowed

pytestmark = pytest.mark.clusters

SRUN = ["srun", "--nodes", 2, "--ntasks", 2]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("slurm")) as site:
        yield Slurm(site)


@pytest.fixture
def slurm(cluster):
    """For a script of your own: `slurm.run(*SRUN, "python", script)`. It returns the command, with its `output`."""
    yield cluster
    cluster.run("scancel", "--user", "root")  # A test that has failed must not hold the nodes.


@pytest.fixture
def train(rows, run):
    return ["paceline", "train", "ctr", rows, *JOB, "--on", "env", "--out", run.path]


def submit(slurm, run, *arguments):
    """Submit the example. Return the job's number and its log."""
    log = run.path.with_name("slurm.out")
    number = slurm.submit("--output", log, example("train.sbatch"), "ctr", *arguments, "--out", run.path)

    def check():
        assert not (log.exists() and re.search("Error: |launch failed", log.read_text())), log.read_text()

    run.check = check
    return number, log


def test_srun_trains_on_two_nodes_and_prints_one_summary(slurm, train, run):
    done = slurm.run("srun", "--nodes", 2, "--ntasks", 3, *train)
    assert [done.said.count(text) for text in ("Trained 11 steps", "Report: ", "Score new rows")] == [1, 1, 1]
    assert run.hosts("worker") == run.hosts("server") == ["node1", "node1", "node2"]
    run.assert_as_one_process()


def test_srun_prints_one_json_object(slurm, train, run):
    assert json.loads(slurm.run(*SRUN, *train, "--servers", 1, "--json").output)["rows"] == 1050
    assert (run.hosts("worker"), run.hosts("server")) == (["node1"], ["node2"])
    run.assert_as_one_process()


def test_srun_runs_a_users_own_loop_on_two_nodes(slurm, tmp_path):
    slurm.run(*SRUN, "python", ROOT / "tests" / "loop_script.py", "gan", tmp_path)
    held = sorted(tmp_path.glob("rank-*.pt"))
    assert [path.name[:6] for path in held] == ["rank-0", "rank-1"]
    for path in held:
        assert_close(as_arrays(torch.load(path)), as_arrays(Training("gan").plainly()), 2e-5)


def test_tasks_that_slurm_has_pinned_use_all_of_their_cores(slurm, train, run):
    mask = hex(sum(1 << core for core in sorted(os.sched_getaffinity(0))[:2]))
    pinned = ["--nodes", 1, "--ntasks", 2, "--cpus-per-task", 2, f"--cpu-bind=mask_cpu:{mask}"]
    assert "threads 2" in slurm.run("srun", *pinned, *train).said
    for index in range(2):
        assert "with 2 threads" in (run.path / f"logs/worker{index}.log").read_text()
    run.assert_as_one_process()


def test_when_rank_0_refuses_to_start_every_rank_ends_with_its_reason(slurm, train, run):
    run.path.mkdir()
    (run.path / "notes.txt").touch()
    done = slurm.run("srun", "--nodes", 2, "--ntasks", 3, "--label", *train, "--json", status=2)
    assert sorted(re.findall(r"(?m)^(\d): Error: .* is not empty", done.said)) == ["0", "1", "2"]
    assert len(done.output.splitlines()) == 1


@pytest.mark.parametrize(("more", "reason"), [("--seed 4", "--seed is 4"), ("--test missing.tsv", "missing.tsv")])
def test_when_another_rank_is_refused_rank_0_does_not_wait_for_it(slurm, train, more, reason):
    differs = f'[ "$SLURM_PROCID" = 0 ] && exec "$@" || exec "$@" {more}'
    done = slurm.run(*SRUN, "--label", "sh", "-c", differs, "sh", *train, status=2)
    assert re.search(f"(?m)^0: Error: worker 1: .*{reason}", done.said), done.said


def test_a_batch_script_that_forgets_srun_is_told(slurm, train, tmp_path):
    number = slurm.submit(*SRUN[1:], "--output", tmp_path / "log", "--wrap", " ".join(map(str, train)))
    assert slurm.ended(number)["ExitCode"] == "2:0"
    assert "Put srun before" in (tmp_path / "log").read_text()


def test_the_example_finishes(slurm, rows, run):
    number, log = submit(slurm, run, rows, *JOB)
    job = slurm.ended(number)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "0"), log.read_text()
    run.assert_as_one_process()


def test_the_example_survives_preemption_and_a_warning_and_obeys_scancel(slurm, rows, run):
    number, _ = submit(slurm, run, rows, *ENDLESS, *slowed(2))
    run.goes_on()
    slurm.run(*SRUN, "--partition", "urgent", "--exclusive", "true")
    assert run.resumes() == run.events("stop")[0]["step"]
    slurm.run("scancel", "--signal", "USR1", number)  # As --signal does before the time limit.
    assert run.resumes(2) == run.events("stop")[1]["step"]
    slurm.run("scancel", number)
    job = slurm.ended(number)
    assert (job["JobState"], job["Restarts"], len(run.events("stop"))) == ("CANCELLED", "2", 3)
    run.assert_as_one_process()


def test_the_example_survives_the_loss_of_the_first_node(site, rows, run):
    slurm = Slurm(site)
    number, _ = submit(slurm, run, rows, *ENDLESS, *slowed(2))
    run.goes_on()
    run.check = lambda: None  # The rank that is left reports the loss as an error.
    slurm.boot("node3")
    assert run.hosts("coordinator") == ["node1"]
    slurm.nodes["node1"].lose()
    run.resumes()
    assert (run.hosts("coordinator"), run.hosts("worker")) == (["node2"], ["node2", "node3"])
    slurm.run("scancel", number)
    slurm.ended(number)
    run.assert_as_one_process()
