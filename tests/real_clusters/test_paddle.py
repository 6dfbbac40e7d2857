"""Jobs that Paddle's own launcher starts, in each of its modes."""

import re

import pytest
from support import ROOT
from watching import JOB

from paceline.transport.addresses import Address

pytestmark = pytest.mark.clusters

PYTHON = ROOT / ".peers/paddle/bin/python"


@pytest.fixture
def launch(rows, run):
    assert PYTHON.exists(), "Paddle is not installed. Run: make test-clusters"

    def launch(host, *options, more=()):
        launcher = [PYTHON, "-m", "paddle.distributed.launch", "--log_dir", f"log-{host.name}", *options]
        return host.start(*launcher, "paceline", "train", "ctr", rows, *JOB, *more, "--on", "env", "--out", run.path)

    return launch


def local_ranks(run, workers):
    """A worker's local rank chooses its GPU."""
    logs = [(run.path / f"logs/worker{index}.log").read_text() for index in range(workers)]
    return [int(re.search(r"Local rank (\d+)", log)[1]) for log in logs]


@pytest.mark.parametrize(
    "options",
    [
        ["--servers", "127.0.0.1:6170,127.0.0.1:6171", "--trainers", "127.0.0.1:6172,127.0.0.1:6173"],
        ["--server_num", 2, "--trainer_num", 2],
        ["--nproc_per_node", 2],
    ],
    ids=["listed", "counted", "collective"],
)
def test_one_machine_needs_no_keys_and_stays_on_loopback(site, launch, run, options):
    (site.home / ".config/paceline/keys").unlink()
    launch(site.add("node1"), *options).ended()
    assert {Address.parse(each["address"]).host for each in run.members().values() if each["address"]} == {"127.0.0.1"}
    assert local_ranks(run, 2) == [0, 1]
    run.assert_as_one_process()


def test_two_machines_number_their_own_processes(site, launch, run):
    first, second = site.add("node1"), site.add("node2")
    options = ["--master", f"{first.address}:8090", "--nnodes", 2, "--server_num", 1, "--trainer_num", 2]
    for command in [launch(host, *options, more=["--listen", ":7000"]) for host in (first, second)]:
        command.ended()
    assert local_ranks(run, 4) == [0, 1, 0, 1]
    assert [run.members()["server", index]["address"] for index in range(2)] == [
        f"tcp://{host.address}:7002" for host in (first, second)
    ]
    run.assert_as_one_process()
