"""Declared types are believed, and every container of the same rows gives the same model."""

import datetime
import decimal
import io
import json
import random

import numpy as np
import pandas
import polars
import pyarrow
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet
import pytest
import xxhash
from support import arrays, assert_same_bits, train
from tables import Model, as_parquet, assert_same_rows

import paceline
from paceline.cli import data_inspection
from paceline.config.sources import read_values
from paceline.data import times, typed_rows
from paceline.data.packing import packed
from paceline.data.requests import RequestReader
from paceline.errors import InputError
from paceline.models.linear.job import LinearJob
from paceline.serving import exports
from paceline.serving.predictor import PredictRequest

LINEAR = {"job": "linear", "epochs": 1}
ROWS = 600


def mixed_table(seed=0):
    rng = np.random.default_rng(seed)
    moments = np.datetime64("2023-01-01", "s") + rng.integers(400 * 86400, size=ROWS)
    return pyarrow.table(
        {
            "label": rng.integers(2, size=ROWS),
            "price": pyarrow.array(rng.normal(size=ROWS).round(3), pyarrow.float32(), mask=rng.random(ROWS) < 0.1),
            "user_id": rng.integers(-5, 40, size=ROWS),
            "city": rng.choice(["Zürich", "Oslo", "x" * 300], ROWS),
            "paid": rng.random(ROWS) < 0.5,
            "at": moments,
            "day": moments.astype("datetime64[D]"),
            "vec": rng.normal(size=(ROWS, 3)).round(4).tolist(),
            "tags": [[*rng.choice([*"abcdef"], rng.integers(4), replace=False).tolist()] for _ in range(ROWS)],
        }
    )


def as_text(table):
    frame = table.to_pandas()
    return frame.assign(**{name: table[name].to_pylist() for name in ("vec", "tags")}).to_csv(index=False)


def written(write, table, **options):
    write(table, out := io.BytesIO(), **options)
    return out.getvalue()


def as_stream(table, out):
    with pyarrow.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table, 77)


CONTAINERS = {
    "parquet": as_parquet,
    "small row groups": lambda table: written(pyarrow.parquet.write_table, table, row_group_size=7),
    "arrow file": lambda table: written(pyarrow.feather.write_feather, table, chunksize=100),
    "arrow stream": lambda table: written(as_stream, table),
    "polars": lambda table: written(lambda each, out: polars.from_arrow(each).write_ipc(out), table),
    "pandas": lambda table: table.to_pandas().astype({"city": "category"}).to_parquet(),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_rows_of_the_text(tmp_path, container):
    table = mixed_table()
    of_text, content = Model(tmp_path, as_text(table)), CONTAINERS[container](table)
    expected, own = of_text.read(as_text(table)), Model(tmp_path, content)
    assert (of_text.columns.vectors, [*of_text.columns.times]) == ({"vec": 3}, ["at", "day"])
    assert (own.notices, own.columns.edges, own.columns.times) == ([], of_text.columns.edges, of_text.columns.times)
    for found in (of_text.read(content), own.read(content), own.read(as_text(table))):
        assert_same_rows(found, expected)


def test_tables_in_memory_and_a_mixture_of_files_give_one_model(tmp_path):
    table = mixed_table()
    (tmp_path / "rows.csv").write_text(as_text(table))
    train(tmp_path / "rows.csv", tmp_path / "text", base=LINEAR)
    (folder := tmp_path / "mixed").mkdir()
    (folder / "0.parquet").write_bytes(as_parquet(table[:0]))
    (folder / "a.parquet").write_bytes(as_parquet(table[:130]))
    (folder / "b.csv").write_text(as_text(table[130:131]))
    (folder / "c.arrow").write_bytes(CONTAINERS["arrow file"](table[131:]))
    sources = [folder, pyarrow.dataset.dataset(table), table.to_pydict(), table.to_pylist(), table.to_reader(50)]
    for number, data in enumerate(sources):
        paceline.train("linear", data, out=tmp_path / str(number), epochs=1, quiet=True)
        found, expected = arrays(tmp_path / str(number)), arrays(tmp_path / "text")
        assert_same_bits(found, expected)
    model, records = paceline.load(tmp_path / "text"), table.to_pylist()
    assert model.evaluate(records) == model.evaluate(tmp_path / "rows.csv")
    sparse = {name: value for name, value in records[0].items() if name not in ("label", "city")}
    assert model.predict(sparse).tolist() == model.predict([sparse | {"city": None}]).tolist()
    with pytest.raises(InputError, match="lacks city"):
        model.predict(sparse | {"ctiy": "Oslo"})


@pytest.mark.parametrize("seed", range(5))
def test_packed_rows_hold_what_python_packs(seed):
    rng = random.Random(seed)

    def column(kind, *values):
        return pyarrow.array([rng.choice([None, *values]) for _ in range(70)], kind)[3:]

    columns = [
        column(pyarrow.int8(), -128, 0, 127),
        column(pyarrow.int64(), -(2**63), 255, 256, 2**63 - 1),
        column(pyarrow.uint64(), 2**64 - 1, 2**56),
        column(pyarrow.float64(), 0.1, float("nan"), float("-inf")),
        column(pyarrow.bool_(), True, False),
        column(pyarrow.large_string(), "", "é" * 111, "y" * 222, "z" * 223, "e\u0301\r\nf"),
        column(pyarrow.list_(pyarrow.int32()), [], [1, None, -3]),
        column(pyarrow.null()),
    ]
    text, starts = packed(columns, 67)
    for row, values in enumerate(zip(*(each.to_pylist() for each in columns), strict=True)):
        found, expected = (
            [*map(typed_rows.as_text, typed_rows.cells_in(each[8:]))]
            for each in (text[starts[row] : starts[row + 1]].tobytes(), typed_rows.typed_row(values))
        )
        assert found == expected


def ids_of(model, table):
    return model.read(as_parquet(table), need_labels=False).ids.tolist()


def test_strings_dictionaries_and_bytes_are_categories_as_they_are(tmp_path):
    words, raw = ["1.1", "1.10", "1", "1.0", "NA", "null", "True", "true", None], [b"\xff", b"\xfe", b"a ", b"a", b"\n"]
    table = pyarrow.table({"label": [0, 1] * 45, "code": words * 10, "raw": raw * 18, "size": [*range(90)]})
    table = table.set_column(3, "size", table["size"].dictionary_encode())
    model = Model(tmp_path, as_parquet(table))
    assert (model.columns.categories, model.columns.numbers) == (["code", "raw", "size"], [])
    ids = np.reshape(np.array(ids_of(model, table), np.uint64), (90, 3)).T.tolist()
    assert ids[0][:9] == [xxhash.xxh64_intdigest((word or "").encode(), 0) for word in words]
    assert ids[1][:5] == [xxhash.xxh64_intdigest(each, 1) for each in raw]
    assert model.read("code,raw,size\nNA,a,3\n", need_labels=False).ids.tolist() == [ids[0][4], ids[1][3], ids[2][3]]
    rows = RequestReader(model.settings, model.features).records([{"code": "NA", "raw": "a", "size": 3}, {}])
    found = model.parse(rows.records, rows.lines, need_labels=False, skip_bad=False).ids.tolist()
    assert found[:4] == [ids[0][4], ids[1][3], ids[2][3], ids[0][8]]


def test_missing_names_the_blanks_of_text_and_of_declared_columns(tmp_path):
    table = pyarrow.table({"label": [0, 1] * 3, "region": ["NA", "-", None] * 2, "age": [-999, 5, 7] * 2})
    text = table.to_pandas().to_csv(index=False)
    model = Model(tmp_path, text, missing="-,-999")
    rows = model.read(text)
    regions = rows.ids[rows.fields == 0].tolist()
    assert regions[0] != regions[1] == regions[2]
    np.testing.assert_array_equal(rows.numbers[:3, 0], [np.nan, 5, 7])
    assert_same_rows(model.read(as_parquet(table)), rows)
    only_empty = Model(tmp_path, text, missing="").read(text)
    assert len({*only_empty.ids[only_empty.fields == 0].tolist()}) == 3


def test_floats_are_numbers_even_if_infinite_or_named_like_ids(tmp_path):
    rng = np.random.default_rng(0)
    ratio = np.where(rng.random(ROWS) < 0.2, rng.choice([np.inf, -np.inf], ROWS), rng.random(ROWS).round(3))
    table = pyarrow.table(
        {"label": rng.integers(2, size=ROWS), "ratio": ratio, "zip": rng.integers(99, size=ROWS) * 1.0}
    )
    model = Model(tmp_path, as_parquet(table))
    assert model.columns.numbers == ["ratio", "zip"]
    assert [f"infinite in {np.isinf(ratio).sum()} of 600" in each for each in model.notices] == [False, True]
    assert max(map(abs, model.columns.edges[0])) < 1
    assert_same_rows(model.read(table.to_pandas().to_csv(index=False)), model.read(as_parquet(table)))
    summary = paceline.train("ctr", table, out=tmp_path / "run", hidden=[4], holdout=0.2, quiet=True)
    assert summary["valid"]["logloss"] < 0.8
    found = data_inspection.inspect(read_values({"data": model.saved(as_parquet(table))}), [], print)
    assert found["columns"][1]["infinite"] == np.isinf(ratio).sum()


def test_fractions_decimals_and_dates_in_a_category_have_the_ids_of_their_text(tmp_path):
    text = "label,version,day,big\n0,1.5,2024-02-29,99999999999999999999\n1,2,2024-03-01 10:00:05,7\n"
    model = Model(tmp_path, text, categories="version,day,big")
    days = [datetime.datetime(2024, 2, 29), datetime.datetime(2024, 3, 1, 10, 0, 5)]
    table = {
        "label": [0.0, 1.0],
        "version": [1.5, 2.0],
        "day": days,
        "big": [decimal.Decimal("9" * 20), decimal.Decimal(7)],
    }
    assert_same_rows(model.read(as_parquet(pyarrow.table(table))), model.read(text))


def test_structs_are_their_fields_and_maps_are_weighted_items(tmp_path):
    rng = random.Random(0)
    records = [
        {
            "label": number % 2,
            "user": rng.choice([None, {"age": rng.randrange(9), "home": {"city": rng.choice("ab")}, "bio": "..."}]),
            "seen": [{"ad": rng.choice("xyz")} for _ in range(rng.randrange(3))],
            "likes": {name: round(rng.uniform(-1, 1), 3) for name in sorted(rng.sample("pqrs", rng.randrange(1, 4)))},
        }
        for number in range(300)
    ]
    table = pyarrow.Table.from_pylist(records)
    likes = pyarrow.array(
        [[*each["likes"].items()] for each in records], pyarrow.map_(pyarrow.string(), pyarrow.float64())
    )
    model = Model(tmp_path, content := as_parquet(table.set_column(3, "likes", likes)), ignore="user.bio")
    columns, rows = model.columns, model.read(content)
    assert (columns.numbers, columns.categories) == (["user.age"], ["user.home.city"])
    assert ([*columns.lists], columns.weighted) == (["seen.ad", "likes"], {"likes": 1.0})
    np.testing.assert_allclose(rows.values[rows.fields == 1], [w for each in records for w in each["likes"].values()])
    assert rows.ids[rows.fields == 1].tolist() == [
        xxhash.xxh64_intdigest(name.encode(), 1) for each in records for name in each["likes"]
    ]
    request = RequestReader(model.settings, model.features).records(json.loads(json.dumps(records)))
    assert_same_rows(model.parse(request.records, request.lines, need_labels=False, skip_bad=False), rows, labels=False)
    assert Model(tmp_path, content, ignore="user").columns.features == ["likes", "seen.ad"]
    for spelled in (lambda each: "|".join(f"{name}:{w}" for name, w in each.items()), str, json.dumps):
        text = pandas.DataFrame(
            {"label": table["label"], "c": "a", "likes": [spelled(each["likes"]) for each in records]}
        )
        own = Model(tmp_path, text := text.to_csv(index=False)).read(text)
        for name in ("ids", "values"):
            np.testing.assert_array_equal(getattr(own, name)[own.fields == 1], getattr(rows, name)[rows.fields == 1])


def test_a_vector_of_another_length_is_refused(tmp_path):
    table = pyarrow.table({"label": [0, 1], "vec": [[0.5, 1.0], None]})
    model, ragged = Model(tmp_path, as_parquet(table)), table.set_column(1, "vec", [[[0.5, 1.0], [0.5]]])
    np.testing.assert_array_equal(model.read(as_parquet(table)).numbers, [[0.5, 1], [np.nan] * 2])
    with pytest.raises(InputError, match=r"row 2, column 2 \(vec\): '0.5' is not a list of 2 numbers"):
        model.read(as_parquet(ragged))
    with pytest.raises(InputError, match=r"differ in length.*--lists vec"):
        Model(tmp_path, as_parquet(ragged))


def test_times_are_read_as_python_reads_them(tmp_path):
    rng = random.Random(0)
    zones = [datetime.timezone(datetime.timedelta(minutes=each)) for each in (0, 330, -480)]
    moments = [datetime.datetime.fromtimestamp(rng.uniform(-3e9, 5e9), rng.choice(zones)) for _ in range(500)]
    text = "label,at\n" + "".join(f"{at % 2},{each.isoformat(rng.choice(' T'))}\n" for at, each in enumerate(moments))
    model = Model(tmp_path, text := text.replace("+00:00", "Z"))
    rows = model.read(text)
    assert rows.seconds[:, 0].tolist() == [each.timestamp() // 1 for each in moments]
    utc = [each.astimezone(datetime.UTC) for each in moments]
    for part, expected in enumerate(zip(*((each.hour, each.weekday(), each.month) for each in utc), strict=True), 1):
        ids = rows.ids[rows.fields == part].tolist()
        assert len({*zip(ids, expected, strict=True)}) == len({*ids}) == len({*expected}), times.PARTS[part]
    zoned = pyarrow.array(utc, pyarrow.timestamp("us", "Asia/Tokyo"))
    assert_same_rows(model.read(as_parquet(pyarrow.table({"label": [0, 1] * 250, "at": zoned}))), rows)
    for wrong in ("2024-13-01", "20240301", "45352"):
        with pytest.raises(InputError, match=f"'{wrong}' is not a date or a time"):
            model.read(f"label,at\n0,{wrong}\n")
    with pytest.raises(InputError, match="too small for seconds since 1970"):
        Model(tmp_path, "label,at\n0,20240301\n", times="at")


def test_a_time_gives_no_part_that_tomorrow_would_have_anew(tmp_path):
    def day(start):
        moments = pandas.date_range(start, periods=288, freq="5min").as_unit("ms")
        return pandas.DataFrame({"label": [0, 1] * 144, "ts": moments.astype("int64")}).to_csv(index=False)

    model = Model(tmp_path, day("2024-01-31"), times="ts")
    assert model.columns.times["ts"]["parts"] == ["period", "hour"]
    assert {*model.read(day("2024-02-01")).ids.tolist()} <= {*model.read(day("2024-01-31")).ids.tolist()}


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_partition_folders_are_columns(tmp_path, format):
    rng = np.random.default_rng(0)
    table = {
        "x": rng.integers(9, size=300),
        "y": rng.random(300).round(2),
        "label": rng.integers(2, size=300),
        "country": rng.choice(["de", "a/b"], 300),
    }
    table = pyarrow.table(table).sort_by([("country", "ascending"), ("label", "ascending")])
    options = {"partitioning": ["country", "label"], "partitioning_flavor": "hive", "preserve_order": True}
    pyarrow.dataset.write_dataset(table, root := tmp_path / "day=1", format=format, **options)
    paceline.train("linear", table, out=tmp_path / "flat", epochs=1, quiet=True)
    for number, data in enumerate([root, f"{root}/*/*/*", sorted(root.glob("*/*/*"))]):
        train(data, tmp_path / str(number), base=LINEAR)
        assert_same_bits(arrays(tmp_path / str(number)), arrays(tmp_path / "flat"))
    model = paceline.load(tmp_path / "0")
    np.testing.assert_array_equal(
        model.predict(root / "country=de"), model.predict(table)[np.array(table["country"]) == "de"]
    )


@pytest.mark.parametrize("saved", [lambda frame: frame.to_parquet(), lambda frame: frame.to_csv(index=False)])
def test_a_long_ignored_column_is_not_copied(tmp_path, saved):
    frame = pandas.DataFrame({"label": [0, 1] * 50, "page": "x" * 20_000, "shop": [*"abcd"] * 25})
    model = Model(tmp_path, saved(frame), ignore="page")
    assert model.records.block_offsets[-1] < 100 * 30
    assert_same_rows(model.read(saved(frame.assign(extra="y" * 20_000))), model.read(saved(frame.drop(columns="page"))))
    assert model.records.block_offsets[-1] < 100 * 30


def test_a_first_release_model_keeps_its_reading_rules(tmp_path):
    table = pyarrow.table({"label": [0, 0, 1, 1] * 25, "region": ["NA", None, "3.0", "3"] * 25})
    paceline.train("linear", table, out=tmp_path / "old", reading_version=1, steps=2, quiet=True)
    for manifest in (tmp_path / "old").glob("checkpoints/*/manifest.json"):
        stored = json.loads(manifest.read_text())
        del stored["settings"]["reading_version"], stored["sha256"]
        paceline.ps.saved.write_manifest(manifest, stored)
    paceline.train("linear", table, out=tmp_path / "old", resume=True, quiet=True)
    paceline.train("linear", table, out=tmp_path / "next", from_=tmp_path / "old", quiet=True)
    paceline.train("linear", table, out=tmp_path / "new", learn_blanks=False, quiet=True)
    distinct = {name: len({*paceline.load(tmp_path / name).predict(table).tolist()}) for name in ("old", "next")}
    assert distinct == {"old": 2, "next": 2}
    assert len(arrays(tmp_path / "new")["weights.ids"]) == 3


def test_maps_and_null_structs_score_alike_from_python_and_from_parquet(tmp_path):
    likes = pyarrow.array(
        [[("a", 1)], [("a", 3), ("b", 2)], None] * 20, pyarrow.map_(pyarrow.string(), pyarrow.int32())
    )
    user = [{"age": 3, "seen": [{"ad": "x"}]}, {"age": 9, "seen": []}, None] * 20
    table = pyarrow.table({"label": [0, 1, 0] * 20, "likes": likes, "user": user})
    paceline.train("linear", table, out=tmp_path, quiet=True)
    model = paceline.load(tmp_path)
    expected, records = model.predict(table).tolist(), table.to_pylist()
    assert len({*expected}) == 3
    assert model.predict(table.to_pandas()).tolist() == model.predict(records).tolist() == expected
    assert [model.predict(each).item() for each in records[:3]] == expected[:3]
    predictor = LinearJob().predictor(exports.read(tmp_path))
    assert predictor.answer([PredictRequest(json.dumps(records).encode(), True)])[0].tolist() == expected


def test_a_column_that_cannot_be_read_is_named(tmp_path):
    frame = pandas.DataFrame({"label": [0, 1] * 5, "band": pandas.cut(range(10), 2)})
    paceline.train("linear", frame, out=tmp_path / "run", quiet=True)
    assert len(arrays(tmp_path / "run")["weights.ids"]) == 2
    nulls, nested = ({"label": [0, 1], "user": user} for user in ([None] * 2, [{"home": {"city": "a"}}] * 2))
    with pytest.raises(InputError, match=r"2 in memory>: the column user is struct.*the first file has no such fields"):
        paceline.train("linear", [pyarrow.table(nulls), pyarrow.table(nested)], out=tmp_path / "no", quiet=True)
    with pytest.raises(InputError, match="vec holds vectors"):
        paceline.train("federated", mixed_table(), out=tmp_path / "no", quiet=True, category_inputs=32)


def test_a_padded_partition_is_read_as_arrow_reads_it(tmp_path):
    for hour in range(12):
        (folder := tmp_path / "rows" / f"hour={hour:02}").mkdir(parents=True)
        (folder / "part.parquet").write_bytes(as_parquet(pyarrow.table({"label": [hour % 2] * 9, "x": ["a"] * 9})))
    train(tmp_path / "rows", tmp_path / "run", base=LINEAR, categories="hour")
    model, dataset = paceline.load(tmp_path / "run"), pyarrow.dataset.dataset(tmp_path / "rows", partitioning="hive")
    assert model.predict(dataset).tolist() == model.predict(tmp_path / "rows").tolist()
