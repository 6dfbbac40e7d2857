"""predict's columns and forms, scoring on several processes, eval --by, explain, and ranking over HTTP."""

import csv
import io
import json
import os
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from pyarrow import parquet
from shop import SEVERAL, as_csv, shop, trained
from support import command, needs_namespaces, write
from test_serving import Service

import paceline
from paceline import InputError
from paceline.cli.main import paceline as cli
from paceline.serving.spread import forked


@pytest.fixture(scope="module")
def runs(shop_log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    trained("linear", shop_log, folder / "one", cross="country:price")
    trained("ctr", shop_log, folder / "several", **SEVERAL, lr=0.01)
    trained("retrieval", shop_log, folder / "retrieval")
    return folder


def said(*arguments):
    result = CliRunner().invoke(cli, [*map(str, arguments)], catch_exceptions=False)
    return result.stdout


def test_several_labels_and_kept_columns_are_csv_with_a_header(runs, tmp_path):
    rows = shop(5000, seed=1)
    rows = rows.append_column("note", pa.array(["=1+1", 'a,"b"', "007", None, "NA"] * 1000))
    data = as_csv(rows, tmp_path / "rows.csv")
    found = [*csv.DictReader(io.StringIO(said("predict", runs / "several", data, "--keep", "note,user,clicked")))]
    expected = paceline.load(runs / "several").predict(data)
    assert [*found[0]] == ["note", "user", "true_clicked", "clicked", "stars", "size", "bought"]
    assert [each["note"] for each in found[-5:]] == ["'=1+1", 'a,"b"', "007", "", "NA"]
    assert [each["user"] for each in found] == rows["user"].to_pylist()
    assert [each["size"] for each in found] == expected["size"].tolist()
    np.testing.assert_array_equal(np.float32([each["stars"] for each in found]), expected["stars"])
    assert said("predict", runs / "one", data).splitlines()[0] == f"{paceline.load(runs / 'one').predict(data)[0]:#.9g}"
    assert said("predict", runs / "retrieval", data, "--top", 2).splitlines()[-1].startswith("4999,2,i")
    with pytest.raises(InputError, match="no column 'nope' for --keep"):
        said("predict", runs / "one", data, "--keep", "nope")


def test_parquet_keeps_each_columns_type_and_a_skipped_row_is_null(runs, tmp_path):
    rows = shop(6, seed=1).set_column(3, "price", pa.array(["1", "2", "many", "4", "5", "6"]))
    kept = {"key": [2**63 - 1 - at for at in range(6)], "text": [" a\nb "] * 6, "paid": [Decimal("1.10")] * 6}
    kept = pa.table(kept | {"when": pa.array([datetime(2024, 1, 31)] * 6, pa.timestamp("ns"))})
    for number, part in enumerate((slice(4), slice(4, None))):
        parquet.write_table(
            pa.table([*rows.columns, *kept.columns], [*rows.schema.names, *kept.schema.names])[part],
            tmp_path / f"{number}.parquet",
        )
    keep = ["--keep", "key,text,paid,when,tags", "--bad-rows", "skip", "-o", tmp_path / "out" / "scores.parquet"]
    (tmp_path / "out").mkdir()
    result = said("predict", runs / "several", tmp_path / "*.parquet", *keep, "--json")
    found = parquet.read_table(tmp_path / "out/scores.parquet")
    assert (json.loads(result)["rows"], json.loads(result)["skipped_rows"]) == (5, 1)
    assert found.select(kept.schema.names) == kept
    assert found["tags"].to_pylist() == rows["tags"].to_pylist()
    assert found["size"].is_null().to_pylist() == found["stars"].is_null().to_pylist() == [at == 2 for at in range(6)]


def test_no_rows_give_a_header(runs, tmp_path):
    data = as_csv(shop(5)[:0], tmp_path / "none.csv")
    assert said("predict", runs / "several", data, "--keep", "user") == "user,clicked,stars,size,bought\n"
    assert said("predict", runs / "retrieval", data) == "row,rank,item,score\n"
    assert said("predict", runs / "one", data) == ""


@pytest.mark.parametrize(("run", "options"), [("several", ["--keep", "user"]), ("retrieval", ["--top", 2])])
def test_a_launchers_ranks_write_the_parts_of_what_one_process_does(runs, tmp_path, monkeypatch, run, options):
    files = [as_csv(shop(rows, seed=rows), tmp_path / f"{rows}.csv") for rows in (4200, 30, 7)]
    expected = said("predict", runs / run, *files, *options).splitlines()
    for rank in range(3):
        for name, value in {"RANK": rank, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1000}.items():
            monkeypatch.setenv(name, str(value))
        said("predict", runs / run, *files, *options, "--on", "env", "-o", tmp_path / "parts")
    parts = [each.read_text().splitlines() for each in sorted((tmp_path / "parts").iterdir())]
    assert [each[0] for each in parts] == expected[:1] * 3
    assert [line for each in parts for line in each[1:]] == expected[1:]


@pytest.mark.parametrize("on", ["local", pytest.param("ray", marks=[pytest.mark.slow, needs_namespaces])])
def test_workers_write_what_one_process_does(runs, tmp_path, on):
    data = as_csv(shop(9000, seed=1), tmp_path / "rows.csv")
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"] if on == "ray" else []
    done = command("predict", runs / "several", data, "--keep", "user", "--workers", 2, "--on", on, before=isolated)
    assert "Warning" not in done.stderr
    assert done.stdout == said("predict", runs / "several", data, "--keep", "user")


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_pieces_of_a_lost_worker_are_scored_all_the_same():
    parent, warnings = os.getpid(), []

    def compute(number):
        if number == 4 and os.getpid() != parent:
            os._exit(9)
        return b"%d %d" % (number, os.getpid() == parent)

    assert [*forked(8, compute, 3, warnings.append)] == [b"%d %d" % (at, at in (4, 7)) for at in range(8)]
    assert warnings == ["Warning: worker 1 is lost, so this process scores its rows."]


def test_each_slice_has_the_figures_of_its_own_rows(runs):
    model, rows = paceline.load(runs / "several"), shop(500, seed=1)
    found = model.evaluate(rows, by="size")
    assert found.pop("by") | found == {
        size: model.evaluate(rows.filter(pa.compute.field("size") == size)) for size in ("Large", "Medium", "Small")
    } | model.evaluate(rows)
    with pytest.raises(InputError, match="more than 1,000 values"):
        model.evaluate(shop(1100).append_column("key", pa.array(range(1100))), by="key")


def test_explain_finds_the_planted_signal_and_names_the_weights(runs, shop_log, tmp_path):
    model, rows = paceline.load(runs / "one"), shop(1500, seed=1)
    found = model.explain(rows, top=1000)
    importance = {each["feature"]: each for each in found["importance"]}
    assert [*importance][:2] == ["item", "user"]
    assert abs(importance["history"]["importance"]) < 0.01
    shuffled = rows.set_column(1, "item", rows["item"].take(np.random.default_rng(0).permutation(1500)))
    assert importance["item"]["importance"] == pytest.approx(
        model.evaluate(shuffled)["logloss"] - found["figures"]["logloss"], rel=0.15
    )
    weights = {each["feature"]: each["weight"] for each in found["weights"]["clicked"]}
    names = [
        "(intercept)",
        "user=u3",
        "item=i8",
        "tags=shelf0",
        "history=i1",
        "price < 2",
        "country=NO",
        "price < 2 & country=NO",
    ]
    chance = model.predict(
        {"user": "u3", "item": "i8", "tags": ["shelf0"], "history": ["i1"], "price": 1.5, "country": "NO"}
    )[0]
    assert sum(map(weights.__getitem__, names)) == pytest.approx(np.log(chance / (1 - chance)), abs=1e-4)
    assert "item=i" in said("explain", runs / "one", shop_log)
    assert "stars.rmse +" in said("explain", runs / "several", shop_log)
    data = write(tmp_path / "a.vw", [f"{at % 2} |user age:0.5 kind:k{at % 2} |ad a{at % 3}" for at in range(300)])
    paceline.train("linear", data, out=tmp_path / "run", quiet=True)
    found = paceline.load(tmp_path / "run").explain(data, top=2)
    assert found["importance"][0]["feature"] == "|user"
    assert {each["feature"] for each in found["weights"]["label"]} == {"(intercept)", "user^kind:k0", "user^kind:k1"}


def test_a_request_ranks_candidates_for_one_user(runs):
    context = {"user": "u1", "history": ["i1", "i5"], "country": "NO"}
    candidates = shop(30).select(["item", "tags", "price"]).to_pylist()
    rows, body = [context | each for each in candidates], {"context": context, "candidates": candidates}
    status, found = Service(runs / "one")(body)
    expected = paceline.load(runs / "one").predict(rows)
    np.testing.assert_array_equal(np.float32(found["predictions"]), expected)
    assert (status, found["ranking"]) == (200, np.argsort(-expected, kind="stable").tolist())
    service, expected = Service(runs / "several"), paceline.load(runs / "several").predict(rows)
    found = service(body, "/predict?top=3&by=stars")[1]
    assert found["ranking"] == np.argsort(-expected["stars"], kind="stable")[:3].tolist()
    assert found["predictions"][4] == pytest.approx(dict(zip(expected.dtype.names, expected[4].tolist(), strict=True)))
    assert service(body, "/predict?by=size")[0] == Service(runs / "retrieval")(body)[0] == 400
    candidates[1]["price"] = "many"
    assert service(body)[0] == 400
    found = service(body, "/predict?bad_rows=skip")[1]
    assert set(found["predictions"][1].values()) == {None}
    assert sorted(found["ranking"]) == [0, *range(2, 30)]
    assert service({"context": {"user": "u" * 100_000}, "candidates": [{}] * 1000})[0] == 413


def test_a_retrieval_model_answers_with_the_top_items(runs):
    service, queries = Service(runs / "retrieval"), shop(3).select(["user", "history", "country"])
    expected = paceline.load(runs / "retrieval").predict_table(queries, top=4)
    found = [each for own in service(queries.to_pylist(), "/predict?top=4")[1]["predictions"] for each in own]
    assert [each["item"] for each in found] == expected["item"].to_pylist()
    np.testing.assert_allclose([each["score"] for each in found], expected["score"], atol=1e-5)
    assert len(service({"user": "u1"})[1]["predictions"][0]) == 10
    assert [service({"user": "u1"}, f"/predict?top={top}")[0] for top in (0, "x", 20_000)] == [400, 400, 413]
