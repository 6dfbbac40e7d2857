"""What was stored in each format version still opens whole, and what programs rely on is still there."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import stored
import surface

import paceline
from paceline.config.sources import read_config
from paceline.errors import InputError
from paceline.federated.privacy import ledger
from paceline.reports.run import Run
from paceline.serving import exporting, exports


@pytest.fixture(params=sorted(path.name for path in stored.FOLDER.iterdir()))
def old(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored.FOLDER / request.param, tmp_path / "old"))
    return dict(np.load("expected.npz"))


def test_the_public_surface_is_as_recorded():
    recorded, now = set(surface.SNAPSHOT.read_text().splitlines()), set(surface.lines())
    assert not recorded - now, "Programs may rely on these. Bring them back."
    assert not now - recorded, "If these are meant to be public for good, run: python tests/surface.py"


@pytest.mark.parametrize("name", stored.RUNS)
def test_a_run_gives_its_scores_and_its_settings(old, tmp_path, name):
    job, data, _ = stored.RUNS[name]
    np.testing.assert_allclose(stored.scores(paceline.load(f"runs/{name}"), data), old[name], atol=1e-6)
    assert read_config(tmp_path / "old/runs" / name / "config.toml")["job"] == job


def test_training_goes_on_from_a_run_with_all_its_state(old):
    paceline.train("ctr", "rows.csv", out="later", from_="runs/ctr", epochs=1, quiet=True)
    np.testing.assert_allclose(paceline.load("later").predict("rows.csv"), old["delta"], atol=1e-5)
    assert paceline.train("linear", "rows.csv", out="runs/linear", resume=True, epochs=2, quiet=True)["steps"] == 6


def test_exports_give_their_scores(old):
    for folder, name in (("full", "ctr"), ("delta", "delta")):
        np.testing.assert_allclose(paceline.load(f"exports/{folder}").predict("rows.csv"), old[name], atol=1e-6)


def test_a_partition_holds_its_graph(old):
    np.testing.assert_allclose(stored.scores(paceline.load("runs/graph"), "partition"), old["graph"], atol=1e-6)


@pytest.mark.parametrize("data", ["graph", "partition"])
def test_a_graph_run_resumes_and_leads_to_a_new_one_with_its_features_unscaled(old, data):
    paceline.train("graph", data, out="later", from_="runs/graph", steps=0, quiet=True, threads=1)
    np.testing.assert_allclose(stored.scores(paceline.load("later"), "graph"), old["graph"], atol=1e-6)
    assert paceline.train("graph", data, out="runs/graph", resume=True, epochs=2, quiet=True, threads=1)["steps"] == 4


def test_a_privacy_ledger_verifies(old, tmp_path):
    found = ledger.verify(tmp_path / "old/runs/private")
    assert (found["verified"], found["rounds_spent"]) == (True, 2)


def test_a_librarys_tables_load_with_their_state(old):
    with paceline.start(servers=1) as cluster, paceline.connect(cluster.address) as client:
        client.load("library")
        client.table("w").push([7], np.ones((1, 2)))
        np.testing.assert_allclose(client.table("w").pull([7, 2**63])[:, 0], [-1 - 0.5**0.5, -1], rtol=1e-6)


def resume(file):
    paceline.train("linear", "rows.csv", out=file.parent, resume=True, epochs=2, quiet=True)


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("runs/ctr/checkpoints/*/manifest.json", lambda _: paceline.load("runs/ctr")),
        ("runs/ctr/config.toml", read_config),
        ("runs/linear/config.toml", resume),
        ("runs/linear/summary.json", resume),
        ("runs/ctr/summary.json", lambda path: Run.read(path.parent)),
        ("exports/full/export.json", lambda _: paceline.load("exports/full")),
        (
            "exports/delta/export.json",
            lambda path: exporting.export(exports.read(Path("runs/ctr"), None, ()), path.parent),
        ),
        ("partition/partition.json", lambda _: paceline.load("runs/graph").predict("partition")),
        ("runs/private/privacy.json", ledger.read),
    ],
)
def test_a_file_from_a_newer_version_is_refused(old, tmp_path, file, use):
    (path,) = (tmp_path / "old").glob(file)
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    else:
        path.write_text(re.sub("config_format = .*", "config_format = 99", path.read_text()))
    newer = path.read_bytes()
    with pytest.raises(InputError, match=r"has format 99.*Upgrade paceline"):
        use(path)
    assert path.read_bytes() == newer
