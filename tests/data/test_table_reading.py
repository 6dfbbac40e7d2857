"""Tables with named columns: what is detected, and that every way of saving one gives the same rows."""

import csv
import gzip
import io
import json
import random
import unicodedata

import numpy as np
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest
import xxhash
from support import arrays, assert_same_bits, command, train, write
from tables import Model, as_parquet, assert_same_rows

import paceline
from paceline.cli import data_inspection
from paceline.config.sources import read_config, read_values
from paceline.data.counting import DistinctCounter
from paceline.data.normalising import CELL_MARK, Normaliser
from paceline.data.requests import RequestReader
from paceline.errors import InputError, PacelineError

NAMES = ["clicked", "price", "user_id", "city", "tags", "paid", "visits"]
CITIES = ["Zürich", "São Paulo", 'The "Hub"', "Paris, Texas", None]
LINEAR = {"job": "linear", "epochs": 1}


def make_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        [
            rng.randrange(2),
            rng.choice([None, round(rng.uniform(0, 3000), 2)]),
            rng.choice([None, *range(10**12, 10**12 + 9)]),
            rng.choice(CITIES),
            rng.sample("abcdef", rng.randrange(4)),
            rng.random() < 0.5,
            rng.choice([None, 0, 3, 70]),
        ]
        for _ in range(count)
    ]


ROWS = make_rows(1200)  # More than the head that a file's form is told from.


def as_csv(rows=ROWS, names=NAMES, cell=lambda value: value, **options):
    out = io.StringIO()
    writer = csv.writer(out, **{"lineterminator": "\n"} | options)
    writer.writerows([names] if names else [])
    writer.writerows([cell("|".join(each) if isinstance(each, list) else each) for each in row] for row in rows)
    return out.getvalue()


def as_arrow(rows=ROWS):
    return pyarrow.table(dict(zip(NAMES, map(list, zip(*rows, strict=True)), strict=True)))


def floats(spelled):
    return lambda value: spelled(value) if isinstance(value, float) else value


def swapped(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path, as_csv())


def test_the_compiled_parser_matches_a_plain_one(model):
    columns, rows = model.columns, model.read(as_csv())
    assert (columns.label, columns.numbers, columns.lists) == ("clicked", ["price", "visits"], {"tags": "|"})
    assert columns.categories == ["city", "paid", "user_id"]
    np.testing.assert_array_equal(rows.numbers, np.array([[row[1], row[6]] for row in ROWS], float))
    assert rows.labels.tolist() == [row[0] for row in ROWS]
    buckets = {}
    for at, (_, price, user, city, tags, paid, visits) in enumerate(ROWS):
        own = slice(rows.offsets[at], rows.offsets[at + 1])
        words = [(city or "", 0), (str(paid).lower(), 1), (str(user or ""), 2), *((tag, 3) for tag in tags)]
        assert rows.ids[own][2:].tolist() == [xxhash.xxh64_intdigest(word.encode(), seed) for word, seed in words]
        assert rows.fields[own].tolist() == [4, 5, *(seed for _, seed in words)]
        np.testing.assert_allclose(rows.values[own], [1] * 5 + [1 / len(tags) for _ in tags])
        for column, value in enumerate((price, visits)):
            bucket = None if value is None else np.searchsorted(columns.edges[column], value, "right")
            assert buckets.setdefault((column, bucket), rows.ids[own][column]) == rows.ids[own][column]
    assert len(set(buckets.values())) == len(buckets) == (4 + 1) + (3 + 1)  # each with its blank


FORMS = {
    "tabs": lambda: as_csv(delimiter="\t"),
    "bars": lambda: as_csv(delimiter="|"),
    "quotes and crlf": lambda: as_csv(quoting=csv.QUOTE_ALL, lineterminator="\r\n"),
    "decimal commas": lambda: as_csv(cell=floats(lambda value: str(value).replace(".", ",")), delimiter=";"),
    "grouped decimal commas": lambda: as_csv(cell=floats(swapped), delimiter=";"),
    "grouped numbers": lambda: as_csv(cell=floats("{:,.2f}".format)),
    "spaces": lambda: as_csv(cell=lambda value: f" {'' if value is None else value}\u00a0"),
    "3.0": lambda: as_csv(cell=lambda value: float(value) if type(value) is int else value),
    "NA": lambda: as_csv(cell=lambda value: random.choice(["NA", "?", "null", "N/A"]) if value is None else value),
    "printed lists": lambda: as_csv([[*row[:4], str(row[4]), *row[5:]] for row in ROWS]),
    "printed arrays": lambda: as_csv([[*row[:4], str(np.array(row[4])), *row[5:]] for row in ROWS]),
    "TRUE": lambda: as_csv(cell=lambda value: str(value).upper() if isinstance(value, bool) else value),
    "line breaks in cells": lambda: as_csv(cell=lambda value: "São\r\nPaulo" if value == "São Paulo" else value),
    "title": lambda: "Clicks, by day,,,,,\nExported 2024-01-02\n,,,,,,\n" + as_csv(),
    "separator line": lambda: "sep=;\n" + as_csv(delimiter=";"),
    "empty rows": lambda: as_csv(ROWS[:1100]) + "\n,,,,,,\n \n" + as_csv(ROWS[1100:], None) + ",,,,,,\n",
    "header case": lambda: as_csv(names=[f" {name.replace('_', ' ').title()} " for name in NAMES]),
    "another order": lambda: as_csv([row[::-1] for row in ROWS], NAMES[::-1]),
    "row numbers": lambda: as_csv([[number, *row] for number, row in enumerate(ROWS)], ["", *NAMES]),
    "a separator after each row": lambda: as_csv([[*row, None] for row in ROWS]),
    "cut-off ends": lambda: "\n".join(line.rstrip(",") for line in as_csv().splitlines()),
    "byte-order mark": lambda: as_csv().encode("utf-8-sig"),
    "utf-16": lambda: as_csv(delimiter="\t").encode("utf-16"),
    "windows-1252": lambda: as_csv().encode("cp1252"),
    "decomposed accents": lambda: unicodedata.normalize("NFD", as_csv()),
    "gzip": lambda: gzip.compress(as_csv().encode()),
    "parquet": lambda: as_parquet(as_arrow()),
    "parquet from pandas": lambda: as_parquet(pyarrow.table(as_arrow().to_pandas().astype({"city": "category"}))),
}


@pytest.mark.filterwarnings("ignore:.*(Windows-1252|many are short)")
@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(model, tmp_path, form):
    expected, content = model.read(as_csv()), FORMS[form]()
    assert_same_rows(model.read(content), expected)
    first = Model(tmp_path, content)
    assert_same_rows(first.read(content), expected)
    assert bool(first.notices) == (form in ("cut-off ends", "windows-1252"))


@pytest.mark.parametrize("late", ['"x"', "Z\xfcrich", ""])
def test_what_needs_tidying_is_noticed_however_late_it_comes(tmp_path, late):
    clean = "label,city\n" + "0,a\n1,b\n" * 600_000
    model = Model(tmp_path, clean[:411])
    with pytest.warns() if "\xfc" in late else np.errstate():
        rows = model.read((clean + (f"1,{late}\n" if late else ",\n")).encode("cp1252"))
    assert len(rows) == 1_200_000 + bool(late)
    assert rows.ids[-1] == xxhash.xxh64_intdigest((late.strip('"') or "b").encode())


@pytest.mark.parametrize("seed", range(10))
def test_quoted_cells_are_split_as_the_csv_module_does(seed):
    rng = random.Random(seed)
    rows = [
        ["".join(rng.choices('ab",\n ', [9, 9, 3, 1, 1, 1], k=rng.randrange(7))) for _ in range(8)] for _ in range(200)
    ]
    tidy = Normaliser(",", 8).whole(as_csv(rows, None).encode()).decode()
    found = [[cell.strip() for cell in line.split(CELL_MARK)] for line in tidy.split("\n") if line]
    assert found == [[cell.replace("\n", " ").strip() for cell in row] for row in rows]
    assert tidy.count("\n") == as_csv(rows, None).count("\n")


def test_a_stray_quote_swallows_no_rows(tmp_path):
    content = 'label\tsize\tname\n0\t1\t"big\n1\t2\tmiddle\n0\t3\t12"\n'
    assert Model(tmp_path, content).read(content).numbers.tolist() == [[1], [2], [3]]


def test_later_files_may_lack_the_header_or_the_label_and_have_more_columns(model):
    expected, unlabelled = model.read(as_csv()), [row[1:] for row in ROWS]
    assert_same_rows(model.read(as_csv(names=None)), expected)
    assert_same_rows(model.read(as_csv([[*row, "x"] for row in ROWS], [*NAMES, "note"])), expected)
    for names in (NAMES[1:], None):
        assert_same_rows(model.read(as_csv(unlabelled, names), need_labels=False), expected, labels=False)
    with pytest.raises(InputError, match="lacks visits, which the model reads"):
        model.read(as_csv([row[:-1] for row in ROWS], NAMES[:-1]))
    with pytest.raises(InputError, match="no header, and 5 columns where 7 are expected"):
        model.read(as_csv([row[:5] for row in ROWS], None))


def test_values_that_are_spelled_anew_get_a_warning(model, tmp_path):
    with pytest.warns(match="none of the values that were common in training is in city\\."):
        model.read(as_csv([[*row[:3], row[3] and row[3].upper(), *row[4:]] for row in ROWS]))
    with pytest.warns(match="is blank, unlike in training, in price, user_id"):
        model.read(as_csv([[row[0], None, None, *row[3:]] for row in ROWS]))
    with pytest.warns(match="between its items in tags"):
        model.read(as_csv().replace("|", ";"))
    with pytest.warns(match="as a spreadsheet or a float rounds"):
        model.read(as_parquet(as_arrow([[*row[:2], 1.25e18, *row[3:]] for row in ROWS[:9]])))
    assert "price looks like numbers" in Model(tmp_path, as_csv(cell=floats("${}".format))).notices[0]


def test_a_first_file_needs_no_header(tmp_path):
    rows = [[row[1], row[3], row[0]] for row in ROWS]
    assert Model(tmp_path, as_csv(rows, None)).columns.label == "column_3"
    assert Model(tmp_path, as_csv([[*row, 1] for row in rows], None), label="3").columns.label == "column_3"
    assert Model(tmp_path, "1\ta|b\t3\n0\tb\t4\n1\ta|c\t5\n").columns.lists == {"column_2": "|"}
    assert len(Model(tmp_path, "label,city\n0,a\n1,b\n").read("city\na\nb\n", need_labels=False)) == 2
    named = Model(tmp_path, as_csv(rows, None), columns="price,city,y")
    assert (named.columns.label, named.columns.numbers, len(named.read(as_csv(rows, None)))) == ("y", ["price"], 1200)


@pytest.mark.parametrize(
    "saved", [lambda table: table.to_parquet(), lambda table: table.to_csv(sep="\t", header=False, index=False)]
)
def test_moments_are_times_and_never_taken_for_sparse_features(tmp_path, saved):
    table = pandas.DataFrame({"at": pandas.date_range("2024", periods=300, freq="7s"), "ad": "x", "y": [0, 1] * 150})
    model = Model(tmp_path, saved(table))
    assert (len(model.columns.times), len(model.columns.categories), model.notices) == (1, 1, [])
    model = Model(tmp_path, saved(table.assign(at=table["at"].dt.strftime("%d/%m/%Y %H:%M:%S"))))
    assert (len(model.columns.ignored), "holds moments" in model.notices[0]) == (1, True)


def test_kinds_can_be_overridden(tmp_path):
    rows = [[*row, 1 + number % 3] for number, row in enumerate(ROWS)]
    given = {"numbers": "User ID", "categories": "tags,visits", "ignore": "paid", "weight": "w", "group": "city"}
    model = Model(tmp_path, content := as_csv(rows, [*NAMES, "w"]), **given)
    assert (model.columns.numbers, model.columns.categories) == (["price", "user_id"], ["tags", "visits"])
    read = model.read(content)
    assert read.weights.tolist() == [row[-1] for row in rows]
    assert len({*zip(read.groups.tolist(), (row[3] for row in rows), strict=True)}) == len({*read.groups.tolist()}) == 5


def test_whole_numbers_are_ids_where_neighbours_have_nothing_in_common(tmp_path):
    rng = np.random.default_rng(0)
    shop, size, noise, stamp = (rng.integers(300, size=8000) for _ in range(4))
    clicks = rng.random(8000) < 1 / (1 + np.exp(1 - rng.standard_normal(300)[shop] - np.sin(size / 40)))
    table = {"label": clicks * 1, "shop": shop, "size": size, "noise": noise, "time_ms": stamp + 17 * 10**11}
    table |= {"adId": noise, "postal": [f"{each:05}" for each in noise], "id": range(8000)}
    columns = Model(tmp_path, pandas.DataFrame(table).to_csv()).columns
    assert (columns.categories, columns.numbers) == (["adId", "postal", "shop"], ["noise", "size", "time_ms"])


def test_large_ids_stay_apart_and_a_rounded_one_is_kept_with_a_warning(tmp_path):
    ids = [2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**64 - 2, 2**64 - 1]
    model = Model(tmp_path, content := as_csv([[0, each] for each in [*ids, "6.23E+11"]], ["label", "user_id"]))
    assert "user_id holds 6.23E+11" in model.notices[0]
    with pytest.warns(match="spreadsheet"):
        assert len({*(found := model.read(content).ids.tolist())}) == 7
    table = pyarrow.table({"label": [0] * 6, "user_id": pyarrow.array(ids, pyarrow.uint64())})
    assert model.read(as_parquet(table)).ids.tolist() == found[:6]


@pytest.mark.parametrize(
    ("negative", "positive", "given"),
    [("No", "YES", {}), ("-1", "1.0", {}), ("0E+00", "1.00e+00", {}),
     ("<=50K.", ">50K", {}), ("not spam", "spam", {}),
     ("2", "1", {"positive": 1}), ("cat", "Dog", {"positive": "dog"}), ("1", "0", {"positive": "0"})],
)  # fmt: skip
def test_text_labels_work_once_the_positive_one_is_clear(tmp_path, negative, positive, given):
    content = as_csv([[negative, "a"], [positive, "b"]] * 9, ["label", "x"])
    assert Model(tmp_path, content, **given).read(content).labels.tolist() == [0, 1] * 9


@pytest.mark.parametrize(
    ("content", "given", "reason"),
    [
        ("label,x\ncat,1\ndog,2\n", {}, "values 'cat', 'dog', and it is not clear.*--positive"),
        ("label,x\ncat,1\ndog,2\n", {"positive": "cow"}, "--positive is 'cow', but"),
        ("a,x,b\n0,1,1\n1,2,0\n0,3,0\n", {}, "Name it with --label: a, b"),
        ("label,x\n0,1\n", {"label": "y"}, "no label column named 'y', but label, x"),
        ("label,x\n0,1\n", {"ignore": "z"}, "no column 'z' for --ignore"),
        ("label,x,z\n0,1,2\n", {"ignore": "z", "numbers": "z"}, "both --ignore and --numbers"),
        ("label,x,x\n0,1,3\n", {}, "two columns named 'x'"),
        ("label;x\n0;1,234\n1;2,500\n", {}, "thousands or decimals.*--decimal comma"),
        ("label\tx\n0\t1.234\n1\t25\n", {}, "thousands or decimals"),
        ("label,x\n" + "0,1\n1,2\n" * 50 + '"\n",3\n1,many\n', {}, "line 102, column 1 .label.: a blank is not"),
        ("label,x\n" + "0,1\n1,2\n" * 50 + "1,many\n", {}, "line 102, column 2 .x.: 'many' is not a number"),
        ("label,x,z\n" + "0,1,2\n" * 50 + "1,2\n", {}, "line 52, column 3: 3 columns are expected"),
        ("label,x,w\n0,1,-2\n", {"weight": "w"}, "line 2, column 3 .w.: '-2' is not a weight"),
        (as_parquet(pyarrow.table({"label": [0, None], "x": [1, 2]})), {}, "row 2, column 1 .label.: a blank"),
        (as_parquet(as_arrow())[:-20], {}, "Parquet file that is cut off"),
        ("1 3:1\n", {"ignore": "x"}, "--ignore applies to a table's columns"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_unclear_or_wrong_is_refused_with_its_cause(tmp_path, content, given, reason):
    with pytest.raises(InputError, match=reason):
        Model(tmp_path, content, **given).read(content)


def test_a_column_of_points_does_not_hide_anothers_decimal_commas(tmp_path):
    content = "label;price;ratio\n0;3,5;1.25\n1;1.000,25;1.125\n"
    assert Model(tmp_path, content).read(content).numbers.tolist() == [[3.5, 1.25], [1000.25, 1.125]]


def test_a_decimal_mark_and_an_encoding_can_be_named(tmp_path):
    content = "label;x;city\n0;1,234;Київ\n1;2,500;Львів\n"
    for decimal, first in (("comma", 1.234), ("point", 1234)):
        rows = Model(tmp_path, raw := content.encode("cp1251"), decimal=decimal, encoding="cp1251").read(raw)
        assert (rows.numbers[0, 0], rows.ids[1]) == (first, xxhash.xxh64_intdigest("Київ".encode()))


def test_requests_read_as_files_do(model):
    reader, some = RequestReader(model.settings, model.features), ROWS[:20]
    parts = [
        reader.text(as_csv(some).encode("cp1252")),
        reader.text(as_csv(some, None).encode()),
        reader.text(as_csv([row[1:] for row in some], None, delimiter="\t").encode()),
        reader.text(as_csv([row[::-1] for row in some], NAMES[::-1], floats(swapped), delimiter=";").encode()),
        reader.records(
            [{name.upper(): each for name, each in zip(NAMES, row, strict=True) if each is not None} for row in some]
        ),
    ]
    joined = reader.join(parts)
    found = model.parse(joined.records, joined.lines, need_labels=False, skip_bad=False)
    assert_same_rows(found, model.read(as_csv(some * 5)), labels=False)
    bad = reader.records([{}, {"price": "dear"}])
    with pytest.raises(InputError, match=r"row 2, column 1 \(price\): 'dear'"):
        model.parse(bad.records, bad.lines, need_labels=False, skip_bad=False)
    with pytest.raises(InputError, match="row 1: city must be one value"):
        reader.records([{"city": ["a"]}])
    with pytest.raises(InputError, match="row 1: the model has no column 'prize'"):
        reader.records([{"prize": 3}])


def test_tables_in_memory_train_and_score_as_their_files_do(tmp_path):
    file = write(tmp_path / "rows.csv", as_csv().splitlines())
    train(file, tmp_path / "file", base=LINEAR)
    expected, arrow = paceline.load(tmp_path / "file").predict(file), as_arrow()
    for number, table in enumerate([arrow, arrow.to_pandas().set_index("city"), polars.from_arrow(arrow)]):
        paceline.train("linear", table, out=tmp_path / str(number), epochs=1, quiet=True)
        assert_same_bits(arrays(tmp_path / str(number)), arrays(tmp_path / "file"))
        np.testing.assert_array_equal(paceline.load(tmp_path / "file").predict(table), expected)


def test_errors_name_a_table_in_memory_and_not_its_file(tmp_path):
    good, bad = as_arrow(), as_arrow([ROWS[0], [7, *ROWS[1][1:]]])
    with pytest.raises(InputError, match=r"^<test 2 in memory>, row 2, column 1 \(clicked\)"):
        paceline.train("linear", good, test=[good, bad], out=tmp_path, quiet=True)
    paceline.train("linear", good, out=tmp_path, steps=1, quiet=True)
    with pytest.raises(InputError, match=r"^<data in memory> lacks price"):
        paceline.load(tmp_path).predict(good.drop_columns("price"))
    with pytest.raises(InputError, match="given <data in memory>, and keeps no copy"):
        paceline.train("linear", out=tmp_path, resume=True, quiet=True)


def test_a_full_temporary_folder_is_named_with_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.NamedTemporaryFile", lambda **_: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(PacelineError, match=f"no room in {tmp_path} .* Set TMPDIR"):
        Model(tmp_path, gzip.compress(as_csv().encode()))


def test_going_on_from_a_run_keeps_its_columns(tmp_path):
    first = write(tmp_path / "first.csv", as_csv().splitlines())
    train(first, tmp_path / "one", base=LINEAR, categories="visits")
    later = write(tmp_path / "later.csv", as_csv([row[::-1] for row in ROWS], NAMES[::-1]).splitlines())
    train(later, tmp_path / "two", base=LINEAR, shuffle=False, **{"from": tmp_path / "one"})
    train(first, tmp_path / "same", base=LINEAR, shuffle=False, categories="visits", **{"from": tmp_path / "one"})
    assert_same_bits(arrays(tmp_path / "two"), arrays(tmp_path / "same"))
    with pytest.raises(InputError, match="--from cannot change --categories"):
        train(later, tmp_path / "no", base=LINEAR, categories="price", **{"from": tmp_path / "one"})
    narrow = write(tmp_path / "narrow.csv", as_csv([row[:-1] for row in ROWS], NAMES[:-1]).splitlines())
    with pytest.raises(InputError, match="lacks visits"):
        train(narrow, tmp_path / "no", base=LINEAR, **{"from": tmp_path / "one"})


def test_distinct_values_are_counted_exactly_and_then_closely():
    counter, values = DistinctCounter(4096), np.arange(200_000, dtype=np.uint64)
    counter.add(np.tile(values[:4000], 2))
    assert (counter.count(), counter.is_exact) == (4000, True)
    for part in np.split(values, 10):
        counter.add(part)
    assert (counter.count(), counter.is_exact) == (pytest.approx(200_000, rel=0.05), False)


def test_inspect_counts_what_a_plain_loop_counts(tmp_path):
    file = write(tmp_path / "rows.csv", [*as_csv().splitlines(), "1,dear,,,,,"])
    found = json.loads(command("data", "inspect", file, "--json").stdout)
    assert (found["rows"], found["bad_rows"]) == (1200, 1)
    assert "line 1202, column 2 (price): 'dear'" in found["bad_lines"][0]
    assert found["label_rate"] == pytest.approx(np.mean([row[0] for row in ROWS]))
    for column in found["columns"][1:]:
        cells = [row[NAMES.index(column["name"])] for row in ROWS]
        values = {item for cell in cells for item in (cell if isinstance(cell, list) else [cell])} - {None}
        assert column["distinct"] == len(values), column
        assert column["missing"] == pytest.approx(np.mean([cell in (None, []) for cell in cells]))
    summary = json.loads(command(*found["command"].split()[1:], "--json", "--hidden", 8, cwd=tmp_path).stdout)
    assert summary["skipped_rows"] == 1
    assert found["ids"] >= summary["servers"][0]["ids"] > 0.9 * found["ids"]


def test_a_late_foreign_byte_keeps_the_clean_rows_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.data.text_files._STRETCH_BYTES", 100)
    lines = ["label,city\n", *(f"{number % 2},Zürich{number}\n" for number in range(1500))]
    mixed = "".join(lines[:1400]).encode() + "".join(lines[1400:]).encode("cp1252")
    model = Model(tmp_path, mixed)
    assert sum("Windows-1252" in notice for notice in model.notices) == 1
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert_same_rows(model.read(mixed), model.read("".join(lines)))


@pytest.mark.parametrize(("labels", "task"), [(("1.5", "7", "30"), "regression"), (("a", "b", "c"), "multiclass")])
def test_inspect_suggests_the_task_of_a_label_with_many_values(tmp_path, labels, task):
    file = write(tmp_path / "rows.csv", ["target,site", *(f"{labels[row % 3]},s{row % 4}" for row in range(30))])
    assert f"--task {task} " in data_inspection.inspect(read_values({"data": file}), [], print)["command"]
    found = data_inspection.inspect(read_values({"data": file, "task": task}), [], print)
    assert (found["rows"], found["label_rate"], found["command"]) == (30, None, "paceline train ctr --out run")


def test_inspect_counts_the_ids_of_sparse_rows(tmp_path):
    file = write(tmp_path / "rows.libsvm", ["1 3:1 9:2", "0 3:1", "0 4:x", "0 5:1 9:1", "0 6:1"])
    found = data_inspection.inspect(read_values({"data": file}), ["rows.libsvm"], print)
    assert [found[name] for name in ("rows", "bad_rows", "label_rate", "ids", "columns")] == [4, 1, 0.25, 4, []]
    assert found["command"] == "paceline train linear rows.libsvm --bad-rows skip --out run"


def test_going_on_from_a_run_keeps_its_penalties_and_how_its_files_are_written(tmp_path):
    (file := tmp_path / "rows.csv").write_bytes("label;x;city\n0;1,234;Київ\n1;2,500;Львів\n".encode("cp1251"))
    kept = {"encoding": "cp1251", "decimal": "comma", "embedding_l2": 0.5, "held_out_negative_rate": 1.0}
    train(file, tmp_path / "one", dropout=0.5, negative_rate=0.1, **kept)
    train(file, tmp_path / "two", dropout=0.25, **{"from": tmp_path / "one"})
    assert read_config(tmp_path / "two" / "config.toml").items() >= (kept | {"dropout": 0.25}).items()
    assert arrays(tmp_path / "two")["embedding.ids"].tolist() == arrays(tmp_path / "one")["embedding.ids"].tolist()
