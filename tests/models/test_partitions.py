"""Partitions by themselves, and clusters on them against one process."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from graphs import SMALL, awkward, said, shop, train
from support import (
    COMMAND,
    DEADLINE_S,
    arrays,
    assert_close,
    assert_same_bits,
    free_ports,
    json_lines,
    state,
    write,
)

import paceline
from paceline.cli.partition import partition as partition_command
from paceline.config.sources import build, read_values
from paceline.data.graph.importing import open_graph
from paceline.data.graph.options import GraphOptions
from paceline.data.graph.partition import partition
from paceline.data.graph.synthetic import write_graph
from paceline.models.graph.job import GraphJob

SGD = {"optimizer": "sgd", "lr": 0.1, "input_dropout": 0.0}
RING = {"collective": "ring"}


@pytest.fixture(scope="module")
def clustered(tmp_path_factory):
    write_graph(folder := tmp_path_factory.mktemp("clustered"), 3000, 0)
    return open_graph([folder], tmp_path_factory.mktemp("spool"), GraphOptions(), print)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    awkward(folder / "graph")
    train(folder / "graph", folder / "sgd", **SGD)
    train(folder / "graph", folder / "exact", exact=True)
    write(
        folder / "parts.json",
        said("partition", folder / "graph", "--speeds", "3,1", "--out", folder / "parts", "--json"),
    )
    return folder


def test_without_metis_the_parts_are_drawn_in_the_same_sizes_and_a_warning_says_so(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    (graph := tmp_path / "graph").mkdir()
    write_graph(graph, 600, 0)
    arguments = [str(graph), "--speeds", "3,1", "--out", str(tmp_path / "parts"), "--json"]
    done = CliRunner().invoke(partition_command, arguments, catch_exceptions=False)
    assert "pip install pymetis" in done.stderr
    report = json.loads(done.stdout)
    assert report["method"] == "random"
    np.testing.assert_allclose([part["achieved_share"] for part in report["parts"]], [0.75, 0.25], rtol=0.05)

    def warns(data, **given):
        settings, lines = build(read_values({"job": "graph", "data": data, "hidden": 8} | given)), []
        datasets = GraphJob().open_datasets(settings, tmp_path, lines.append)
        GraphJob().validate(settings, datasets, None, lines.append)
        return any("pip install pymetis" in line for line in lines)

    assert warns(graph, workers=2)
    assert not warns(graph)
    assert not warns(graph, workers=2, partition="random")
    assert not warns(tmp_path / "parts", workers=2)


def test_parts_follow_the_speeds_and_cut_far_less_than_random_ones(clustered):
    owners, report = partition(clustered, "capacity", (4, 2, 1), clustered.row_bytes(False))
    trained = np.bincount(owners[clustered.splits == 0])
    np.testing.assert_allclose(
        [trained / trained.sum(), np.bincount(owners) / 3000], [np.array([4, 2, 1]) / 7] * 2, rtol=0.04
    )
    assert [part["train_nodes"] for part in report["parts"]] == trained.tolist()
    edges = [
        (source, node)
        for node in range(3000)
        for source in clustered.neighbours[slice(*clustered.offsets[node : node + 2])]
    ]
    assert report["cut_edges"] == sum(owners[source] != owners[node] for source, node in edges)
    assert report["cut"] < 0.6 * partition(clustered, "random", (4, 2, 1), clustered.row_bytes(False))[1]["cut"]


@pytest.mark.parametrize("seed", range(5))
def test_memory_is_a_hard_limit(clustered, seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(8, 800, 3000)
    limits = (sizes.sum() * np.array([0.2, 0.45, 0.36])).astype(int).tolist()
    owners, _ = partition(clustered, "capacity", random.uniform(1, 9, 3).tolist(), sizes, limits, seed)
    assert (np.bincount(owners, sizes) <= limits).all()
    with pytest.raises(paceline.InputError, match="--memory allows"):
        partition(clustered, "equal", (1, 1, 1), sizes, [sizes.sum() // 4])


@pytest.mark.parametrize("parts", [1, 2, 7, 300])
@pytest.mark.parametrize("edges", ["none", "loops", "star", "chain"])
def test_awkward_graphs_are_partitioned_without_a_crash_or_a_word_from_metis(tmp_path, capfd, edges, parts):
    pairs = {"none": "", "loops": "{0},{0}", "star": "{0},0\n{0},0", "chain": "{0},{1}"}[edges]
    write(tmp_path / "graph/nodes.csv", ["node,label,x", *(f"{n},{n % 2 if n < 70 else ''},1" for n in range(210))])
    write(tmp_path / "graph/edges.csv", ["source,target", *(pairs.format(n, n + 1) for n in range(209))])
    graph = open_graph([tmp_path / "graph"], tmp_path, GraphOptions(), print)
    owners, report = partition(graph, "equal", [1] * parts, graph.row_bytes(False))
    assert [part["nodes"] for part in report["parts"]] == np.bincount(owners, minlength=parts).tolist()
    assert len(owners) == 210
    assert max(part["train_nodes"] for part in report["parts"]) <= 1.03 * 70 / parts + 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "cluster",
    [
        pytest.param({"shape": (1, 1)}, marks=pytest.mark.slow),
        {"shape": (3, 2), "partition": "random", "cache": 0, "balance": True, "slowdown": (1, 30, 90)},
        pytest.param(
            {"workers": 3, "speeds": (90, 9, 1), "balance": False, "shared_memory": False, "threads": 2, **RING},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_any_partition_learns_the_parameters_of_one_process(alone, tmp_path, cluster):
    summary = train(alone / "graph", tmp_path, **SGD, **cluster)
    assert_close(arrays(tmp_path, "last"), arrays(alone / "sgd", "last"), 1e-6)
    expected = json.loads((alone / "sgd/summary.json").read_text())
    assert summary["test"] == pytest.approx(expected["test"], abs=1e-5)
    assert (summary["feature_bytes"] > 0) == (len(summary["workers"]) > 1)
    assert ("emulated" in summary["limit"]) == ("slowdown" in cluster)


@pytest.mark.parametrize(
    "cluster", [{"workers": 3}, pytest.param({"shape": (3, 1), "partition": "equal"}, marks=pytest.mark.slow)], ids=str
)
def test_exact_gives_the_same_bits_and_embeddings_on_any_partition(alone, tmp_path, cluster):
    train(alone / "graph", tmp_path, exact=True, **cluster)
    assert_same_bits(state(tmp_path), state(alone / "exact"))
    found, expected = (
        paceline.load(run).predict_nodes(alone / "graph", embeddings=True) for run in (tmp_path, alone / "exact")
    )
    assert found["node"].tolist() == [f"n{node}" for node in range(120)]
    np.testing.assert_array_equal(found["embedding"], expected["embedding"])


@pytest.mark.parametrize(
    "cluster",
    [
        {"workers": 2, "speeds": (3, 1), "cache": 0},
        pytest.param({"shape": (3, 2), "exact": True, "grain": 10}, marks=pytest.mark.slow),
        pytest.param(
            {"shape": (2, 1), "threads": 2, "shared_memory": False, "validation": "sampled"}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_links_types_weights_and_sharded_embeddings_give_the_model_of_one_process(tmp_path, cluster):
    shop(tmp_path / "graph")
    common = SGD | {"task": "link", "typed": True, "edge_weight": "w", "embedding_dim": 4, "negatives": 8, "steps": 4}
    common |= {name: cluster[name] for name in ("exact", "grain", "validation") if name in cluster}
    expected = train(tmp_path / "graph", tmp_path / "alone", **common)
    summary = train(tmp_path / "graph", tmp_path / "run", **common | cluster)
    assert_close(
        arrays(tmp_path / "run", "last"), arrays(tmp_path / "alone", "last"), 0 if "exact" in cluster else 1e-5
    )
    assert [summary[split] for split in ("valid", "test")] == [
        pytest.approx(expected[each], abs=1e-4) for each in ("valid", "test")
    ]
    assert all(server["ids"] for server in summary["servers"])
    assert sum(server["ids"] for server in summary["servers"]) == 60


@pytest.mark.slow
def test_no_neighbour_is_lost_across_four_parts_that_each_hold_under_half(tmp_path):
    """One seed a step, with all its neighbours: isolated nodes, a hub and one-way edges, in sparse half precision."""
    awkward(tmp_path / "graph", is_sparse=True)
    common = SGD | {"batch": 1, "epochs": 1, "fanouts": (-1, -1), "half_features": True}
    train(tmp_path / "graph", tmp_path / "alone", **common)
    report = train(tmp_path / "graph", tmp_path / "four", shape=(4, 1), partition="equal", **common)["partition"]
    assert_close(arrays(tmp_path / "four"), arrays(tmp_path / "alone"), 1e-6)
    assert sum(part["feature_bytes"] for part in report["parts"]) == report["feature_bytes"]
    assert all(
        0 < part["cache_bytes"] < report["feature_bytes"] / 2 - part["feature_bytes"] for part in report["parts"]
    )


def test_a_saved_partition_is_the_same_graph_and_refuses_damage_and_other_nodes(alone, tmp_path):
    train(alone / "parts", tmp_path / "run", exact=True)
    assert_same_bits(state(tmp_path / "run"), state(alone / "exact"))
    awkward(tmp_path / "other", 125)
    with pytest.raises(paceline.InputError, match="was made for other nodes"):
        train(tmp_path / "other", tmp_path / "no", workers=2, partition=alone / "parts")
    with pytest.raises(paceline.InputError, match="has 2 parts for 3 workers"):
        train(alone / "graph", tmp_path / "no", workers=3, partition=alone / "parts")
    parts = shutil.copytree(alone / "parts", tmp_path / "parts")
    np.save(parts / "part-1/values.npy", np.load(parts / "part-1/values.npy") + 1)
    with pytest.raises(paceline.InputError, match=r"part-1/values\.npy does not match its checksum"):
        train(parts, tmp_path / "no")
    shutil.rmtree(parts / "part-1")
    with pytest.raises(paceline.InputError, match="lacks part-1"):
        train(parts, tmp_path / "no")


def launched(tmp_path, verb, slots, *options):
    small = [each for name, value in SMALL.items() if name != "job" for each in (f"--{name}", str(value).strip("()"))]
    options = [*small, *options, "--threads", "1", "--on", "env", "--json", "--out", tmp_path / "run"]
    everyone = [
        subprocess.Popen(
            [*COMMAND, verb, "graph", data, *options],
            env=os.environ | dict(each.split("=") for each in variables.split()),
            stdout=subprocess.PIPE,
        )
        for data, variables in slots
    ]
    try:
        results = [json.loads(each.communicate(timeout=DEADLINE_S)[0]) for each in everyone]
    finally:
        for each in everyone:
            each.kill()
    assert [each.returncode for each in everyone] == [0] * len(slots), results
    return results[0]


@pytest.mark.slow
def test_each_host_needs_only_its_own_part(alone, tmp_path):
    (port,), slots = free_ports(1), []
    for rank in range(2):
        own = shutil.copytree(alone / "parts", tmp_path / str(rank), ignore=shutil.ignore_patterns(f"part-{1 - rank}"))
        slots.append((own, f"RANK={rank} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"))
    summary = launched(tmp_path, "train", slots, "--exact", "--set", "collective=ring")
    assert [part["achieved_share"] for part in summary["partition"]["parts"]] == pytest.approx([0.75, 0.25], abs=0.04)
    foretold = json.loads((alone / "parts.json").read_text())["parts"]
    for part, told in zip(summary["partition"]["parts"], foretold, strict=True):
        assert 0 <= told["cache_bytes"] - part["cache_bytes"] < 9 * 4  # less than a node
    assert_same_bits(state(tmp_path / "run"), state(alone / "exact"))


@pytest.mark.parametrize("verb", ["train", pytest.param("check", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_one_pserver_and_one_trainer_from_paddles_variables(alone, tmp_path, verb):
    shared = f"PADDLE_TRAINERS=1 PADDLE_TRAINER_ID=0 PADDLE_PSERVER_PORTS={free_ports(1)[0]}"
    shared += " PADDLE_PSERVER_IP=127.0.0.1" * (verb == "check")
    slots = [(alone / "graph", f"{shared} PADDLE_TRAINING_ROLE={role}") for role in ("PSERVER", "TRAINER")]
    found = launched(tmp_path, verb, slots, "--optimizer", "sgd", "--lr", "0.1")
    if verb == "check":
        assert (found["same"], found["max_difference"]) == (True, 0)
        return
    assert_same_bits(state(tmp_path / "run"), state(alone / "sgd"))
    losses = [
        {line["step"]: line["loss"] for line in json_lines(run / "metrics.jsonl")}
        for run in (tmp_path / "run", alone / "sgd")
    ]
    assert losses[0][1] == losses[1][1]
    expected = json.loads((alone / "sgd/summary.json").read_text())["epochs"]
    assert [epoch["loss"] for epoch in found["epochs"]] == [epoch["loss"] for epoch in expected]
    assert expected[1]["loss"] < expected[0]["loss"]


@pytest.mark.slow
def test_check_passes_where_batches_are_lined_up_by_owner(alone):
    found = paceline.check("graph", alone / "graph", workers=2, servers=1, steps=3, speeds=(2, 1), quiet=True)
    assert (found["same"], found["causes"]) == (True, [])


@pytest.mark.slow
def test_workers_on_one_machine_map_the_features_and_fetch_none(alone, tmp_path):
    summary = train(alone / "graph", tmp_path, workers=2, threads=2, validation="sampled", speeds=(1, 1), **SGD)
    assert_close(arrays(tmp_path, "last"), arrays(alone / "sgd", "last"), 1e-6)
    assert summary["feature_bytes"] == 0
    assert [part["cache_bytes"] for part in summary["partition"]["parts"]] == [0, 0]
