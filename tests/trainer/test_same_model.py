"""Real clusters against one process, parameter by parameter."""

import numpy as np
import pytest
from support import arrays, assert_close, assert_same_bits, row, state, synthetic_lines, train, write

import paceline
from paceline.embedding.table import HashTable, TableSpec
from paceline.trainer import checkpoints

SHAPES = [(1, 1), (2, 2), (3, 2)]
SGD = {"optimizer": "sgd", "lr": 0.01, "batch": 128, "base": {}}
EXACT = {"exact": True, "epochs": 2, "base": {"batch": 100}}


@pytest.fixture(scope="module")
def alone(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    train(rows, folder / "sgd", steps=0, **SGD)
    train(rows, folder / "sgd", steps=30, resume=True, **SGD)
    train(rows, folder / "exact", **EXACT)
    return folder


@pytest.mark.parametrize("shape", [*SHAPES, (2, 3)], ids=str)
def test_sgd_agrees_with_one_process_far_closer_than_it_moves(rows, alone, tmp_path, shape):
    summary = train(rows, tmp_path, steps=30, shape=shape, **SGD)
    found, expected, initial = arrays(tmp_path), arrays(alone / "sgd"), arrays(alone / "sgd", "step:0")
    assert_close(found, expected, 1e-5)
    start = checkpoints.pick(tmp_path)
    spec = TableSpec(10, start.settings.embedding_init, start.features["table_key"])
    initial["embedding.rows"] = HashTable(spec, 0).read(expected["embedding.ids"])
    for name in expected.keys() - {"embedding.ids"}:
        moved = np.abs(expected[name] - initial[name]).max()
        assert np.abs(found[name] - expected[name]).max() < moved / 100, name
    assert sum(worker["rows"] for worker in summary["workers"]) == summary["rows"] == 3 * 1050 + 3 * 128
    assert sum(server["ids"] for server in summary["servers"]) == len(expected["embedding.ids"])


@pytest.mark.parametrize(
    "cluster",
    [*({"shape": shape} for shape in SHAPES), {"shape": (2, 2), "shared_memory": False, "threads": 2}],
    ids=str,
)
def test_exact_adam_gives_the_same_bits_on_any_cluster(rows, alone, tmp_path, cluster):
    train(rows, tmp_path, **cluster, **EXACT)
    assert_same_bits(state(tmp_path), state(alone / "exact"))


def test_a_run_resumed_on_other_shapes_gives_the_same_bits(rows, alone, tmp_path):
    """Stops in mid-epoch and exactly at an epoch's end; saves on 3 servers, and loads on 1, 2 and 5."""
    train(rows, tmp_path, steps=4, shape=(2, 3), **EXACT)
    train(rows, tmp_path, steps=11, resume=True, **EXACT)
    train(rows, tmp_path, steps=15, shape=(3, 2), resume=True, **EXACT)
    summary = train(rows, tmp_path, shape=(1, 5), resume=True, **EXACT)
    assert (summary["steps"], summary["rows"]) == (22, 2100)
    assert [epoch["rows"] for epoch in summary["epochs"]] == [1050, 1050]
    assert_same_bits(state(tmp_path, "epoch:1"), state(alone / "exact", "epoch:1"))
    assert_same_bits(state(tmp_path), state(alone / "exact"))


def test_unequal_slices_are_weighted_by_rows_and_may_change(rows, tmp_path):
    train(rows, tmp_path / "alone", optimizer="sgd", checkpoint_every=1, keep_checkpoints=11)
    common = {"optimizer": "sgd", "checkpoint_every": 1, "keep_checkpoints": 11, "shape": (3, 1)}
    summary = train(rows, tmp_path / "split", steps=5, shares=(90, 9, 1), **common)
    assert [worker["rows"] for worker in summary["workers"]] == [450, 45, 5]
    train(rows, tmp_path / "split", resume=True, shares=(1, 30, 69), **common)
    for step in range(1, 12):
        assert_close(arrays(tmp_path / "split", f"step:{step}"), arrays(tmp_path / "alone", f"step:{step}"), 1e-6)


def test_idle_workers_and_nearly_empty_servers_hold_nobody_back(tmp_path):
    data = write(tmp_path / "rows", [row(label, [label]) for label in "01001"])
    common = {"hidden": 2, "batch": 2, "epochs": 2, "exact": True}
    train(data, tmp_path / "alone", **common)
    summary = train(data, tmp_path / "many", shape=(3, 4), **common)
    assert summary["rows"] == 10
    assert_same_bits(state(tmp_path / "many"), state(tmp_path / "alone"))


def test_four_workers_use_and_score_every_row_once(tmp_path):
    lines = synthetic_lines(1007)
    for name, part in (("a", [*lines[:1000], "bad"]), ("b", lines[1000:]), ("c", [])):
        write(tmp_path / "rows" / name, part)
    valid, test = (
        write(tmp_path / "valid", synthetic_lines(101, 1)),
        write(tmp_path / "test", synthetic_lines(20_001, 2)),
    )
    common = {"valid": valid, "test": test, "bad_rows": "skip", "exact": True}
    summary = train(tmp_path / "rows", tmp_path / "run", shape=(4, 2), **common)
    assert (summary["rows"], summary["skipped_rows"], summary["valid"]["rows"]) == (1007, 1, 101)
    model = paceline.load(tmp_path / "run")
    assert (summary["valid"], summary["test"]) == (model.evaluate(valid), model.evaluate(test))
    assert len(model.predict(valid)) == 101
    train(tmp_path / "rows", tmp_path / "alone", **common)
    assert_same_bits(state(tmp_path / "run"), state(tmp_path / "alone"))
