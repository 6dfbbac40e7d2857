"""Helpers that the tests share."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import paceline
from paceline.config.sources import gather
from paceline.data.columns import CRITEO
from paceline.data.delimited import TableParser
from paceline.data.formats import FormatSniffer
from paceline.data.options import ReadOptions
from paceline.data.records import index_records
from paceline.data.synthetic import criteo_text
from paceline.runs.train import train as train_run
from paceline.trainer import checkpoints
from paceline.trainer.plan import RowDataset

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared" / "data"
COMMAND = [sys.executable, "-m", "paceline"]
SMALL = {"hidden": (24, 16), "embedding_dim": 4, "batch": 100, "epochs": 1}
DEADLINE_S = 400
OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]

needs_real_rows = pytest.mark.skipif(not (SHARED / "criteo").is_dir(), reason="../shared/data is absent")


def synthetic_lines(rows, seed=0):
    return b"".join(criteo_text(seed, 0, rows)).decode().splitlines()


def row(label="1", numbers=("1",), categories=("a",)):
    """A Criteo row that starts with these numbers and categories, and is blank elsewhere."""
    fields = [*numbers, *[""] * (13 - len(numbers)), *categories, *[""] * (26 - len(categories))]
    return "\t".join(map(str, fields if label is None else [label, *fields]))


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(line + "\n" for line in lines))
    return path


def dataset(spool, *paths):
    records = index_records(list(map(str, paths)), FormatSniffer(ReadOptions(format="criteo")), spool)
    return RowDataset(records, 0, records.count)


def parsed(path, need_labels=True, skip_bad=False):
    data = dataset(path.parent, path)
    parse = TableParser(CRITEO, buckets=False, blanks=True)
    rows = parse(data.records, data.records.load(data.blocks), need_labels=need_labels, skip_bad=skip_bad)
    return replace(rows, ids=rows.ids.reshape(-1, 26))


def train(data, out, *, resume=False, shape=None, base=SMALL, observe=lambda *_: None, **settings):
    """Train from this process. `shape` is (workers, servers)."""
    if shape:
        settings |= {"workers": shape[0], "servers": shape[1]}
    given = gather({"data": data, "device": "cpu", "threads": 1} | base | settings)
    return train_run(given, out, resume=resume, observe=observe)


def command(*arguments, status=0, before=(), **options):
    done = subprocess.run(
        [*before, *COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=DEADLINE_S, **options
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def arrays(run, checkpoint=None):
    return paceline.load(run, checkpoint).arrays()


def state(run, checkpoint="last"):
    """Parameters and optimiser state, in a form that does not depend on the cluster."""
    dense, tables = {}, {}
    for part in checkpoints.pick(run, checkpoint).parts():
        dense |= part.dense
        for name, pair in part.tables.items():
            tables.setdefault(name, []).append(pair)
    whole = {name: np.concatenate([dense[key] for key in sorted(dense) if key[0] == name], axis=1) for name, _ in dense}
    for name, pairs in tables.items():
        ids, rows = map(np.concatenate, zip(*pairs, strict=True))
        whole |= {f"{name}.ids": np.sort(ids), f"{name}.rows": rows[ids.argsort()]}
    return whole


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert found[name].shape == expected[name].shape, name
        assert found[name].tobytes() == expected[name].tobytes(), name


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        if name.endswith(".ids"):
            np.testing.assert_array_equal(found[name], expected[name])
        else:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]


def wait_until(condition, what):
    deadline = time.monotonic() + DEADLINE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still waiting until {what}"
        time.sleep(0.02)
    return result


def members(run):
    return {(each["role"], each["index"]): each for each in json.loads((run / "cluster.json").read_text())["processes"]}


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def free_ports(count):
    """Below the range that the system hands out, and with the coordinator's port free beside each."""
    found = []
    for port in range(10_000 + os.getpid() % 900 * 20, 31_000):
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1009)),
        ):
            found.append(port)
        if len(found) == count:
            return found


def can_unshare():
    tools = shutil.which("ip") and shutil.which("unshare") and shutil.which("nsenter")
    return bool(tools) and not subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode


needs_namespaces = pytest.mark.skipif(not can_unshare(), reason="network namespaces need iproute2 and root")
