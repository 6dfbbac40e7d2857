"""Text that could be read in two ways: it is read rightly, or the user is told."""

import io

import numpy as np
import pandas
import pytest
from support import write
from tables import Model, assert_same_rows

import paceline
from paceline.errors import InputError

RNG = np.random.default_rng(0)
SIZES, NOISE = RNG.integers(1000, size=600), RNG.normal(size=600).round(2)
LABELS = (RNG.random(600) < 1 / (1 + np.exp(5 - SIZES / 100))).astype(int)


def as_csv(columns):
    return pandas.DataFrame(columns).to_csv(index=False)


def trained(job, data, out, capsys, **settings):
    summary = paceline.train(job, data, out=out, **settings)
    return summary, [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]


def test_values_count_for_more_than_a_name(tmp_path):
    shuffled = RNG.permutation(SIZES)
    model = Model(tmp_path, as_csv({"label": LABELS, "src_ip": SIZES, "ip_count": shuffled, "user_id": shuffled}))
    assert (model.columns.numbers, model.columns.categories) == (["ip_count", "src_ip"], ["user_id"])
    assert ["src_ip is named like an id" in each for each in model.notices] == [True]


def test_a_guessed_label_names_its_rivals(tmp_path):
    content = as_csv({"gender": SIZES % 2, "tenure": SIZES, "churn": LABELS, "fee": NOISE})
    (notice,) = Model(tmp_path, content).notices
    assert "gender is taken as the label, but churn could" in notice
    assert Model(tmp_path, content, label="churn").notices == []


def test_lists_whose_items_hardly_recur_get_a_warning_with_a_remedy(tmp_path):
    content = as_csv(
        {
            "label": LABELS,
            "tags": ["|".join(f"t{at}:{size}" for at in range(1 + size % 3)) for size in SIZES * 7 + LABELS],
        }
    )
    assert "hardly recur" in Model(tmp_path, content).notices[0]
    rows = Model(tmp_path, content, weighted="tags").read(content)
    assert (len({*rows.ids.tolist()}), rows.values.max()) == (3, pytest.approx(1, abs=0.05))


def test_rows_of_weight_0_change_nothing(tmp_path):
    weights, scores = (SIZES % 3 > 0) * 1, []
    for number, absurd in enumerate((NOISE, np.where(weights, NOISE, 9999 + SIZES))):
        frame = pandas.DataFrame(
            {"label": LABELS, "w": weights, "x": absurd, "shop": np.where(absurd > 99, "a", SIZES % 5)}
        )
        paceline.train("ctr", frame, out=tmp_path / str(number), weight="w", hidden=[4], quiet=True)
        scores.append(paceline.load(tmp_path / str(number)).predict(frame[weights > 0]).tolist())
    assert scores[0] == scores[1]


@pytest.mark.parametrize("rows", [("label,x\n", "{},3\n"), ("", "{} 1:3\n"), ("", "{} | x\n")])
def test_predict_reads_no_label(tmp_path, rows):
    header, row = rows
    model = Model(tmp_path, header + row.format(0) + row.format(1))
    assert_same_rows(model.read(header + row.format(-999), False), model.read(header + row.format(0), False), False)


def test_names_that_differ_only_in_case_or_punctuation_are_two_columns(tmp_path):
    columns = {"label": LABELS, "delay_-1": SIZES, "delay_1": NOISE, "X": SIZES + 1, "x": NOISE + 1}
    model = Model(tmp_path, as_csv(columns), ignore="x")
    assert sorted(model.columns.numbers) == ["X", "delay_-1", "delay_1"]
    assert_same_rows(model.read(as_csv(dict(reversed(columns.items())))), model.read(as_csv(columns)))
    with pytest.raises(InputError, match="lacks delay_-1"):
        model.read(as_csv({name: each for name, each in columns.items() if name != "delay_-1"}))


def test_a_header_may_hold_values_or_a_line_break(tmp_path):
    devices = np.where(SIZES % 2, "mobile", "desktop")
    for columns in (
        {"mobile": SIZES, "desktop": NOISE, "device": devices, "clicked": LABELS},
        {"mobile": devices, "clicked": np.where(LABELS, "yes", "no")},
        {"clicked": LABELS, "unit\nprice\n(net)": NOISE},
    ):
        model = Model(tmp_path, as_csv(columns))
        assert (model.columns.label, model.read(as_csv(columns)).labels.tolist()) == ("clicked", LABELS.tolist())


def with_numpy(**options):
    np.savetxt(out := io.StringIO(), np.stack([LABELS, NOISE, SIZES / 8], axis=1), **options)
    return out.getvalue()


def with_r(separator):
    rows = (
        separator.join([f'"r{at}"', *map(str, row)])
        for at, row in enumerate(zip(LABELS, NOISE, SIZES / 8, strict=True))
    )
    return "\n".join([separator.join(['"label"', '"a"', '"b"']), *rows])


@pytest.mark.parametrize(
    "content",
    [
        with_numpy(),
        with_numpy(fmt="%10.3f", newline=" \r\n"),
        with_numpy(header="label a b"),
        with_numpy(header="label,a,b", delimiter=","),
        with_r(" "),
        with_r("\t"),
    ],
    ids=range(6),
)
def test_what_numpy_and_r_write_by_default_is_read(tmp_path, content):
    rows = Model(tmp_path, content).read(content)
    assert rows.labels.tolist() == LABELS.tolist()
    np.testing.assert_allclose(rows.numbers, np.stack([NOISE, SIZES / 8], axis=1))


def test_one_column_with_spaces_in_its_values_stays_one(tmp_path):
    assert len(Model(tmp_path, "label,zone\n0,Zone 1\n1,Zone 2\n").read("zone\nZone 1\nZone 2\n", False).ids) == 2


def test_held_out_rows_of_one_label_are_explained(tmp_path, capsys):
    frame = pandas.DataFrame({"label": np.sort(LABELS), "x": NOISE})
    assert "may be sorted" in trained("linear", frame, tmp_path, capsys, holdout=0.25, epochs=1)[1][0]


def test_a_text_value_is_one_feature_in_vowpal_wabbit(tmp_path):
    model = Model(tmp_path, content := "1 |u city:oslo age:0.5\n-1 |u city:rome city:oslo\n")
    rows = model.read(content)
    assert (rows.values.tolist(), rows.ids[0] == rows.ids[3] != rows.ids[2]) == ([1, 0.5, 1, 1], True)
    with pytest.raises(InputError, match="not a number"):
        Model(tmp_path, content, reading_version=1).read(content)


def test_weights_that_libsvm_cannot_hold_are_named(tmp_path):
    weighted = "1:3 5:1\n0:3 5:1\n"
    with pytest.raises(InputError, match="'1:3' looks like label:weight"):
        Model(tmp_path, weighted)
    write(tmp_path / "rows.weight", ["9", "1"])
    model = Model(tmp_path, "1 5:1\n0 5:1\n")
    assert "rows.weight lies beside it, and is not read" in model.notices[0]
    (tmp_path / "rows.weight").unlink()
    with pytest.warns(match="looks like label:weight"):
        model.read(weighted, need_labels=False)
    for unlabelled in ("1:70 2:3\n1:50 2:4\n", "0:1 5:1\n1:1 5:1\n", "0:0.5 1:2\n1:0.3 2:1\n"):
        assert model.read(unlabelled, need_labels=False) is not None
        assert model.records.warnings == []


@pytest.mark.parametrize("job", ["linear", "ctr"])
def test_large_sparse_values_are_learned_in_buckets_or_get_a_warning(tmp_path, capsys, job):
    incomes = np.random.default_rng(1).integers(20_000, 90_000, 2000)
    file = write(tmp_path / "rows", [f"{int(income > 50_000)} 1:0.5 2:{income}" for income in incomes])
    assert "--bucket-values on" in trained(job, file, tmp_path / "raw", capsys, steps=0, bucket_values=False)[1][0]
    summary, warnings = trained(job, file, tmp_path / "run", capsys, holdout=0.25)
    assert (summary["valid"]["auc"] > 0.99, summary["valid"]["logloss"] < 0.5) == (True, True)
    assert ["gives the label away" in each for each in warnings] == [True]  # As one value here does.


@pytest.mark.parametrize(("negative", "positive", "hint"), [("", "1", "write 0 there"), ("0", "2", "counts clicks")])
def test_a_label_that_skipping_would_bias_has_a_remedy_of_its_own(tmp_path, negative, positive, hint):
    labels = [*np.where(LABELS, "1", negative)[:-1], positive]
    data = write(tmp_path / "rows.csv", as_csv({"size": SIZES, "clicked": labels}).splitlines())
    with pytest.raises(InputError, match=hint):
        paceline.train("linear", data, out=tmp_path / "run", quiet=True)


@pytest.mark.parametrize("leaks", [False, True])
def test_a_column_that_gives_the_label_away_gets_a_warning(tmp_path, capsys, leaks):
    labels = np.tile(LABELS, 4)
    rows = pandas.DataFrame({"label": labels, "page": np.where(labels * leaks, "thanks", "home")})
    _, warnings = trained("linear", rows, tmp_path, capsys, holdout=0.25)
    assert ["gives the label away" in each for each in warnings] == [True] * leaks


def test_a_holdout_from_a_sorted_table_gets_a_warning(tmp_path, capsys):
    rows = pandas.DataFrame({"label": LABELS, "user": [f"u{row // 60}" for row in range(600)]})
    _, warnings = trained("linear", rows, tmp_path, capsys, holdout=0.1)
    assert ["is in user. --holdout keeps the last rows" in each for each in warnings] == [True]


@pytest.mark.parametrize("is_sorted", [False, True])
def test_held_out_nodes_of_one_class_get_a_warning(tmp_path, capsys, is_sorted):
    nodes = pandas.DataFrame({"node": range(600), "label": np.sort(LABELS) if is_sorted else LABELS, "x": NOISE})
    graph = {"nodes": nodes, "edges": pandas.DataFrame({"source": [0, 1], "target": [1, 0]})}
    _, warnings = trained("graph", graph, tmp_path, capsys, holdout=0.2, steps=0)
    assert ["sorted by its label" in each for each in warnings] == [True] * is_sorted


@pytest.mark.parametrize("weight", [None, "clicked"])
def test_retrieval_warns_of_items_that_were_passed_over_and_scores_a_list_of_users(tmp_path, capsys, weight):
    rows = pandas.DataFrame({"user": [f"u{each % 9}" for each in SIZES], "item": SIZES % 7, "clicked": LABELS})
    rows.assign(price=NOISE).to_parquet(data := tmp_path / "rows.parquet")
    given = {"query": "user", "item": "item", "steps": 1} | ({"weight": weight} if weight else {})
    _, warnings = trained("retrieval", data, tmp_path / "run", capsys, **given)
    assert ["add --weight clicked" in each for each in warnings] == [True] * (not weight)
    model = paceline.load(tmp_path / "run")
    found = model.predict_table(write(tmp_path / "users.csv", ["user", "u3", "u5"]), top=2)
    assert found == model.predict_table(rows[:2].assign(user=["u3", "u5"]), top=2)


def test_a_federated_run_says_that_it_guessed_the_label_and_that_a_column_may_be_an_id(tmp_path, capsys):
    for site in range(2):
        columns = {"mrn": np.arange(600) + 100_000 * 3**site, "disease": LABELS, "booked": SIZES % 2}
        write(tmp_path / f"sites/{site}.csv", as_csv(columns).splitlines())
    paceline.train("federated", tmp_path / "sites", out=tmp_path / "guessed", rounds=1)
    said = capsys.readouterr().err
    assert (said.count("'booked', is taken as the label"), said.count("If it is an id, name it with")) == (1, 2)
    assert not trained(
        "federated", tmp_path / "sites", tmp_path / "named", capsys, rounds=1, label="disease", group="mrn"
    )[1]
