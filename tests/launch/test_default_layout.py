"""What --workers alone means, and which command starts which server. No process is started."""

from dataclasses import replace

import pytest

from paceline.config.sources import build, gather, write_config
from paceline.launch.colocation import leader_offsets, server_offset
from paceline.launch.environment import read_slot
from paceline.launch.rendezvous import Rendezvous
from paceline.runs.prepare import _place_parameters, with_collective
from paceline.trainer.setup import Setup


def settled(given, has_tables=True, off_loopback=False):
    settings = build({"device": "cpu"} | given)
    settings = _place_parameters(settings, given, has_tables and settings.job != "graph")
    return with_collective(Setup(settings, {}, {}, ""), off_loopback).settings


def layout(given, **more):
    """The servers, the replicas, and how dense gradients are all-reduced, if they are."""
    found = settled({"workers": 3} | given, **more)
    return found.servers, found.replicas, found.collective if found.allreduce else None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (3, 1, None)),
        ({"replicas": 2}, (3, 2, None)),
        ({"workers": 1, "replicas": 2}, (2, 2, None)),
        ({"allreduce": True}, (3, 1, "shared")),
        ({"collective": "auto"}, (3, 1, "shared")),
        ({"allreduce": True, "shared_memory": False}, (3, 1, "ring")),
        ({"collective": "torch"}, (3, 1, "torch")),
        ({"device": "cuda"}, (3, 1, "torch")),
        ({"device": "cpu,cuda:0,cpu"}, (3, 1, "torch")),
        ({"on": "env"}, (3, 2, "shared")),
        ({"on": "ray"}, (3, 2, "shared")),
        ({"on": "env", "replicas": 1}, (3, 1, "shared")),
        ({"on": "env", "allreduce": False}, (3, 2, None)),
        ({"on": "env", "workers": 1}, (1, 1, "shared")),
        ({"on": "env", "servers": 2}, (2, 1, None)),
        ({"sync": "async"}, (1, 1, None)),
        ({"sync": "ssp:0", "on": "env"}, (1, 1, None)),
        ({"job": "linear", "on": "env"}, (1, 1, None)),
        ({"job": "linear", "replicas": 2}, (2, 2, None)),
        ({"job": "graph", "on": "env"}, (0, 1, "shared")),
        ({"job": "graph", "device": "cuda"}, (0, 1, "torch")),
        ({"job": "graph", "allreduce": False}, (1, 1, None)),
        ({"job": "module"}, (3, 1, "shared")),
        ({"job": "module", "on": "ray"}, (3, 2, "shared")),
        ({"job": "module", "allreduce": False}, (1, 1, None)),
    ],
    ids=str,
)
def test_the_layout_follows_the_job_the_launcher_and_the_devices(given, expected):
    assert layout(given) == expected


def test_a_model_without_tables_gets_no_server_and_no_replicas():
    assert layout({"job": "module", "on": "env"}, has_tables=False) == (0, 1, "shared")


def test_between_machines_gloo_needs_a_trusted_network():
    assert layout({"on": "env"}, off_loopback=True)[2] == "ring"
    assert layout({"on": "env", "trusted_network": True}, off_loopback=True)[2] == "torch"


def test_a_collective_can_be_named_over_the_config_of_a_run_without_all_reduce(tmp_path):
    write_config(tmp_path / "config.toml", settled({"workers": 3, "batch": 100}))
    assert layout(gather({}, [], tmp_path / "config.toml")) == (3, 1, None)
    assert layout(gather({}, ["collective=ring"], tmp_path / "config.toml")) == (3, 1, "ring")


def slot(rank, given, **more):
    variables = {"RANK": rank, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 6170} | more
    return read_slot({name: str(value) for name, value in variables.items()}, given)


@pytest.mark.parametrize(
    ("given", "servers"),
    [
        ({}, [0]),
        ({"replicas": 1}, [0]),
        ({"servers": 3, "replicas": 2}, [0]),  # as in a run's own config
        ({"servers": 3}, [0, 1, 2]),
        ({"job": "linear", "replicas": 2}, [0, 1]),
        ({"job": "graph"}, []),
    ],
    ids=str,
)
def test_rank_0_starts_the_servers_that_no_other_rank_does(given, servers):
    given = {"on": "env", "workers": 3} | given
    offsets, _ = leader_offsets(settled(given), Rendezvous(given, slot=slot(0, given)))
    assert list(offsets) == [("worker", 0), *(("server", index) for index in servers)]


@pytest.mark.parametrize("told", [3, 1], ids=["with the local size", "without"])
def test_the_ranks_of_one_machine_take_different_ports(told):
    given = {"on": "env", "workers": 3}
    first, *others = (slot(rank, given, LOCAL_WORLD_SIZE=told) for rank in range(3))
    offsets, spare = leader_offsets(replace(settled(given), standby=2), Rendezvous(given, slot=first))
    taken = [*offsets.values(), *(each.local_rank for each in others), *map(server_offset, others)]
    assert sorted(taken) == list(range(spare))
