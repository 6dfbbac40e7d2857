"""Data, runs and exports in S3, against a real server on loopback."""

import gzip
import io
import json
import re
import secrets

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.fs
import pyarrow.parquet
import pytest
import s3_server
from support import arrays, assert_same_bits, command, state, train

import paceline
from paceline import mirrors, object_storage
from paceline.data import files
from paceline.errors import InputError, PacelineError
from paceline.serving import exporting, exports
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.watching import Watcher

LINEAR = {"job": "linear", "epochs": 1, "batch": 100, "exact": True}
RNG = np.random.default_rng(0)
TABLE = pyarrow.table(
    {"label": RNG.integers(2, size=900), "note": [secrets.token_hex(200) for _ in range(900)]}
    | {"shop": RNG.choice([*"abcdefg"], 900), "price": RNG.random(900)}
)


@pytest.fixture(scope="module")
def server():
    with s3_server.started() as running:
        yield running


@pytest.fixture
def bucket(server, monkeypatch):
    for name, value in (s3_server.VARIABLES | {"AWS_ENDPOINT_URL": server.endpoint}).items():
        monkeypatch.setenv(name, value)
    server.inject()
    store = pyarrow.fs.S3FileSystem(endpoint_override=server.endpoint, region="us-east-1", allow_bucket_creation=True)
    store.create_dir(name := f"b{secrets.token_hex(4)}")
    return f"s3://{name}"


def saved(write, table=TABLE, **options):
    write(table, out := io.BytesIO(), **options)
    return out.getvalue()


def names_in(url):
    return [each.url.removeprefix(f"{url}/") for each in object_storage.listing(url)]


def mirror_of(url, folder):
    for name in names_in(url):
        object_storage.download(f"{url}/{name}", folder / name)
    return folder


def export(run, out, since=None):
    with mirrors.mirrored() as known:
        stored = exports.read(known.of_model(run))
        summary = exporting.export(stored, folder := known.of_export(out), since and known.of_model(since))
        mirrors.push(folder)
    return summary


def test_a_bucket_gives_the_model_of_the_same_files_on_a_disk_despite_errors(server, bucket, tmp_path):
    content = {
        "data/day=2/a.parquet": saved(pyarrow.parquet.write_table, TABLE[:300], row_group_size=100),
        "data/day=2.5/b.arrow": saved(pyarrow.feather.write_feather, TABLE[300:600]),
        "data/day=3/c.csv.gz": gzip.compress(TABLE[600:].to_pandas().to_csv(index=False).encode()),
        "data/_SUCCESS": b"",
    }
    for name, each in content.items():
        object_storage.upload(each, f"{bucket}/{name}")
    train(mirror_of(bucket, tmp_path / "copy") / "data", tmp_path / "local", base=LINEAR, ignore="note")
    server.inject(every=3)
    train(f"{bucket}/data/", f"{bucket}/run", base=LINEAR, ignore="note")
    assert_same_bits(arrays(f"{bucket}/run"), arrays(tmp_path / "local"))
    assert files.expand([f"{bucket}/**/*.arrow", f"{bucket}/d*/day=2"]) == [
        f"{bucket}/{[*content][at]}" for at in (1, 0)
    ]
    assert not [name for name in files.expand([bucket]) if "/run/" in name]


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_only_the_columns_in_use_are_fetched(server, bucket, tmp_path, write):
    object_storage.upload(content := saved(write), f"{bucket}/rows")
    server.inject()
    train(f"{bucket}/rows", tmp_path, base=LINEAR, ignore="note", epochs=2)
    fetched = np.zeros(len(content), int)
    for _, _, span in server.inject():
        fetched[slice(*span or (0, 0))] += 1
    assert 0 < fetched.sum() < len(content) / 10
    if write is pyarrow.parquet.write_table:
        assert fetched[8:].max() == 1  # The first bytes tell its kind.


def test_a_run_is_resumed_from_its_bucket_and_a_half_checkpoint_is_never_seen(
    server, bucket, rows, tmp_path, monkeypatch
):
    job, run = {"base": LINEAR, "checkpoint_every": 2, "keep_checkpoints": 2}, f"{bucket}/runs/one"
    train(rows, tmp_path / "whole", **job)
    monkeypatch.setenv("PACELINE_RETRY_SECONDS", "0.2")
    server.inject(refused=r"(PUT|POST) .*step-0+8/manifest")
    with pytest.raises(PacelineError, match=f"^{run}/checkpoints/step-0+8/manifest.json at .* has failed for 0.2 s"):
        train(rows, run, **job)
    puts = [
        path.rpartition("/")[2] for method, path, _ in server.inject() if method == "PUT" and "step-000000006/" in path
    ]
    assert puts[-1] == "manifest.json" != puts[0]
    assert any("step-000000008/part" in name for name in names_in(run))
    assert paceline.load(run).step == 6
    with pytest.raises(InputError, match=f"^--out {run} is not empty. Add --resume"):
        train(rows, run, **job)
    train(rows, run, resume=True, **job)
    copy = mirror_of(run, tmp_path / "copy")
    assert_same_bits(state(copy), state(tmp_path / "whole"))
    for each in ("checkpoints/*/*", "*.*l"):
        assert {path.relative_to(copy) for path in copy.glob(each)} == {
            path.relative_to(tmp_path / "whole") for path in (tmp_path / "whole").glob(each)
        }
    assert json.loads((copy / "summary.json").read_text())["steps"] == 11
    for origin, out in ((run, "a"), (tmp_path / "whole", "b")):
        train(rows, tmp_path / out, base=LINEAR, **{"from": origin})
    assert_same_bits(state(tmp_path / "a"), state(tmp_path / "b"))


def test_a_damaged_checkpoint_in_a_bucket_is_set_aside(bucket, rows, tmp_path):
    job, notices = {"base": LINEAR, "checkpoint_every": 4}, []
    train(rows, tmp_path / "whole", **job)
    train(rows, bucket, steps=8, **job)
    object_storage.upload(b"damage", f"{bucket}/checkpoints/step-000000008/part-00000.safetensors")
    train(rows, bucket, resume=True, observe=lambda _, details: notices.append(details.get("text", "")), **job)
    assert any("step-000000004 is used" in text for text in notices)
    assert any(name.startswith("damaged/") for name in names_in(bucket))
    for checkpoint in ("step:8", "last"):
        assert_same_bits(arrays(bucket, checkpoint), arrays(tmp_path / "whole", checkpoint))


def test_resuming_keeps_a_users_own_files_in_the_run(bucket, rows):
    train(rows, bucket, base=LINEAR, steps=2)
    for name in (own := {".notes", ".old/notes", "notes.txt", "mine/model.safetensors"}):
        object_storage.upload(b"mine", f"{bucket}/{name}")
    train(rows, bucket, base=LINEAR, resume=True)
    assert own <= {*names_in(bucket)}


def test_a_job_whose_run_is_taken_over_writes_no_more(bucket, rows):
    def take_over(kind, _):
        if kind == "start":
            object_storage.upload(b"another", f"{bucket}/.owner")

    with pytest.raises(PacelineError, match=f"Another job has taken {bucket} over"):
        train(rows, bucket, base=LINEAR, observe=take_over)
    assert not [name for name in names_in(bucket) if name.startswith("checkpoints")]


def test_exports_and_deltas_in_a_bucket_are_loaded_and_swapped_in(server, bucket, rows, unseen_rows, tmp_path):
    train(rows, tmp_path / "one", base=LINEAR)
    train(unseen_rows, tmp_path / "two", base=LINEAR, **{"from": tmp_path / "one"})
    export(tmp_path / "one", f"{bucket}/models/1")
    with mirrors.mirrored() as known:
        watcher = Watcher(
            known.of_model(f"{bucket}/models"), None, [], ServerMetrics(), lambda: known.of_model(f"{bucket}/models")
        )
        delta = export(tmp_path / "two", f"{bucket}/models/2", since=f"{bucket}/models/1")
        watcher.look(0)
        assert (watcher.served.model, delta["base"]["name"]) == (delta["model"], "1")
    assert_same_bits(arrays(f"{bucket}/models/2"), arrays(tmp_path / "two"))
    with pytest.raises(InputError, match=f"The delta {bucket}/models/2 needs {bucket}/models/1 as it is"):
        export(tmp_path / "two", f"{bucket}/models/1")
    export(tmp_path / "two", f"{bucket}/models/2")
    assert sorted(names_in(f"{bucket}/models/2")) == sorted(
        ["export.json", *json.loads(object_storage.read(f"{bucket}/models/2/export.json"))["parts"]]
    )
    assert_same_bits(arrays(f"{bucket}/models"), arrays(tmp_path / "two"))


def test_a_wrong_key_bucket_or_name_is_named(bucket, rows, tmp_path, monkeypatch):
    object_storage.upload(b"label,x\n0,1\n", f"{bucket}/data/rows.csv")
    for data, out, reason in (
        ("s3://absent/rows", tmp_path, "there is no bucket 'absent'|the bucket 'absent' does not exist"),
        (rows, "s3://absent/run", "there is no bucket 'absent'|the bucket 'absent' does not exist"),
        (f"{bucket}/slip", tmp_path, f"{bucket}/slip does not exist"),
        (rows, f"{bucket}/data", f"{bucket}/data is not empty"),
        ("s3://", tmp_path, "names no bucket"),
        ("https://host/rows", tmp_path, "cannot use https://"),
    ):
        with pytest.raises(InputError, match=reason):
            train(data, out, base=LINEAR)
    with pytest.raises(InputError, match=f"^{bucket}/slip does not exist"):
        paceline.load(f"{bucket}/slip")
    with pytest.raises(InputError, match="ledger must be on disk"):
        paceline.train("federated", rows, out=f"{bucket}/run", epsilon=1)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    with pytest.raises(InputError, match=r"access is denied .*AWS_ACCESS_KEY_ID"):
        train(f"{bucket}/data/rows.csv", tmp_path, base=LINEAR)


@pytest.mark.slow
def test_the_commands_train_on_a_cluster_export_and_score_in_a_bucket(bucket, tmp_path):
    object_storage.upload(saved(pyarrow.parquet.write_table), data := f"{bucket}/rows.parquet")
    train(data, tmp_path / "one", base=LINEAR, ignore="note")
    job = ["--ignore", "note", "--epochs", 1, "--batch", 100, "--exact", "--workers", 2, "--servers", 2]
    said = command("train", "linear", data, *job, "--out", f"{bucket}/run").stdout
    assert f"Report: {bucket}/run/report.html" in said
    assert not re.search(r"\.bucket", command("export", f"{bucket}/run", f"{bucket}/model").stdout)
    scores = np.loadtxt(io.StringIO(command("predict", f"{bucket}/model", data).stdout), np.float32)
    np.testing.assert_array_equal(scores, paceline.load(tmp_path / "one").predict(TABLE))
