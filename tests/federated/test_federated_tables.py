"""A site's table: its kinds of column, and its forms."""

import json
import shutil

import numpy as np
import pandas
import pyarrow as pa
import pytest
import stored
from federating import LOOSE, patients, saved, simulate
from pyarrow import parquet
from support import arrays, assert_close, assert_same_bits, write

import paceline
from paceline.cli.main import paceline as command_line
from paceline.errors import InputError
from paceline.federated import encoding
from paceline.jobs import job_type
from paceline.serving import exports
from paceline.serving.predictor import PredictRequest
from paceline.trainer import checkpoints


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    columns = {
        "age": rng.normal(50, 9, 60).round(1),
        "ward_id": rng.integers(3, size=60),
        "w": rng.integers(3, size=60),
    }
    columns["drugs"] = [list(rng.choice([*"abc"], rng.integers(3), replace=False)) for _ in range(60)]
    return pandas.DataFrame(columns | {"outcome": rng.choice(["well", "ill", "dead"], 60)})


def trained(data, out, **settings):
    paceline.train("federated", data, out=out, quiet=True, **{"rounds": 1, "clients": 2, "batch": 60} | settings)
    return out


def test_a_frame_and_a_spreadsheets_file_give_the_same_model(table, tmp_path):
    saved = table.assign(drugs=table["drugs"].map("|".join), ward_id=table["ward_id"] * 1.0).iloc[:, ::-1]
    saved.rename(columns=str.upper).to_csv(tmp_path / "rows.csv", sep=";", decimal=",", encoding="utf-16")
    assert_same_bits(
        arrays(trained(tmp_path / "rows.csv", tmp_path / "file")), arrays(trained(table, tmp_path / "frame"))
    )
    inputs = paceline.load(tmp_path / "frame").inputs(table)  # In order of name: age, drugs, w, ward_id.
    assert inputs[:, 1:4].sum(axis=1).tolist() == table["drugs"].map(len).tolist()
    assert len({*map(tuple, inputs[:, 37:].tolist())}) == 3


def test_a_struct_is_its_fields_in_training_and_in_a_request(table, tmp_path):
    records = [
        {"User": {"age": age, "home": {"ward_id": ward}}, "taken": [{"drug": each} for each in drugs], "outcome": ill}
        for age, ward, drugs, ill in zip(table.age, table.ward_id, table.drugs, table.outcome == "ill", strict=True)
    ]
    parquet.write_table(pa.Table.from_pylist(records), file := tmp_path / "rows.parquet")
    names = {"age": "user.age", "ward_id": "user.home.ward_id", "drugs": "taken.drug"}
    flat = table[[*names]].rename(columns=names).assign(outcome=table.outcome == "ill")
    assert_same_bits(arrays(trained(file, tmp_path / "nested")), arrays(trained(flat, tmp_path / "flat")))
    model = paceline.load(tmp_path / "nested")
    command_line.main(["export", str(tmp_path / "nested"), str(tmp_path / "export")], standalone_mode=False)
    served = job_type("federated").predictor(exports.read(tmp_path / "export"))
    np.testing.assert_array_equal(
        served.answer([PredictRequest(json.dumps(records).encode(), True)])[0], model.predict(flat)
    )
    assert paceline.load(trained(file, tmp_path / "less", ignore="user")).inputs(file).shape[1] == 3 + 32


def test_one_round_with_weights_is_a_step_on_the_pooled_weighted_loss(table, tmp_path):
    model = paceline.load(trained(table, tmp_path / "run", weight="w", lr=0.5))
    classes = np.eye(3)[table["outcome"].map(["dead", "ill", "well"].index)]
    errors = (1 / 3 - classes) * table[["w"]].to_numpy() / 60  # The linear model starts at zero.
    expected = {"layers.0.weight": -0.5 * errors.T @ model.inputs(table), "layers.0.bias": -0.5 * errors.sum(axis=0)}
    assert_close(model.arrays(), expected, 1e-6)
    repeated = table.loc[table.index.repeat(table["w"])].drop(columns="w")
    for name in ("accuracy", "logloss", "auc"):
        assert model.evaluate(table)[name] == pytest.approx(model.evaluate(repeated)[name])
    with pytest.raises(InputError, match="row 1: w is '-1', but a weight"):
        trained(table.assign(w=-1), tmp_path / "no", weight="w")


def test_items_are_parted_and_spelled_as_for_the_click_model(tmp_path):
    alike = ["heart failure|7", "heart failure;7.0", "7^heart failure^NA", "['heart failure' '7']", "7, heart failure"]
    others = ["heart failure", "['a, b']", "NA"]
    rows = pandas.DataFrame({"codes": alike + others, "outcome": [0, 1] * 4})
    inputs = paceline.load(trained(rows, tmp_path / "run", lists="codes", category_inputs=32)).inputs(rows)
    assert len({*map(tuple, inputs[:5].tolist())}) == 1
    assert inputs.sum(axis=1).tolist() == [2] * 5 + [1, 1, 0]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [(["Yes", "no", "YES.", "No"], ["no", "yes"]), (["1.0e+00", "0", "1", "0.0"], ["0", "1"]),
     (["fraud", "genuine"] * 2, ["genuine", "fraud"]), (["well", "ill"] * 2, ["ill", "well"])],
)  # fmt: skip
def test_labels_are_spelled_as_for_the_click_model_and_a_clear_positive_comes_second(tmp_path, cells, classes):
    rows = pandas.DataFrame({"age": [1.5, 2, 3, 4], "outcome": cells})
    assert checkpoints.pick(trained(rows, tmp_path / "run")).features["classes"] == classes


def test_the_commonest_small_vocabularies_share_no_bucket(tmp_path):
    cells = ["0|1|2|3|4|5|6|7|8|9", "A|B|C|D|E", "F|M", "female|male", "yes|no", "Y|N", "true|false", "low|medium|high"]
    rows = pandas.DataFrame({"codes": cells, "outcome": [0, 1] * 4})
    assert paceline.load(trained(rows, tmp_path / "run", category_inputs=32)).inputs(rows).sum(axis=1).tolist() == [
        10,
        5,
        *[2] * 5,
        3,
    ]


CODES = pandas.DataFrame({"code": ["Low", "High", "Mild", "Severe", *(f"C{number}" for number in range(116))] * 8})
JOB = """
import paceline, torch
loss = lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
job = paceline.Job(model={model}, data=[], optimizer=print, loss=loss)
"""


@pytest.mark.parametrize("settings", [{}, {"secure_aggregation": True}, LOOSE], ids=["plain", "secure", "private"])
def test_every_category_stays_apart(tmp_path, settings):
    rows = CODES.assign(outcome=np.arange(960) % 2)
    inputs = paceline.load(trained(rows, tmp_path / "run", **settings)).inputs(rows[:120])
    assert np.linalg.matrix_rank(inputs) == 120


def test_a_job_keeps_32_inputs_and_is_warned_unless_it_takes_the_size(tmp_path, capsys):
    rows = CODES.assign(outcome=np.arange(960) % 2)
    models = {
        "fixed": "lambda: torch.nn.Linear(32, 2)",
        "sized": "lambda size: torch.nn.Linear(size.inputs, size.outputs)",
    }
    for name, rank, warns in (("fixed", 32, True), ("sized", 120, False)):
        job = write(tmp_path / f"{name}.py", [JOB.format(model=models[name])])
        simulate(rows, tmp_path / name, model=job, clients=1, rounds=1, batch=960, quiet=False)
        assert ("of the 120 values of 'code' collide among its 32 inputs" in capsys.readouterr().err) == warns
        assert rank - 2 * warns <= np.linalg.matrix_rank(paceline.load(tmp_path / name).inputs(rows)) <= rank


def test_a_value_that_few_rows_hold_is_not_in_the_model(tmp_path):
    rows = pandas.DataFrame({"name": ["Ann", "Ann", "Bo", "Bo", "Bo", "Cy"], "outcome": [0, 1] * 3})
    assert (
        len(checkpoints.pick(trained(rows, tmp_path / "run", clients=1)).features["categories"]["name"]["values"]) == 1
    )


def test_sparse_inputs_train_as_dense_ones(tmp_path, monkeypatch):
    rows = CODES.assign(outcome=np.arange(960) % 2)
    dense = arrays(trained(rows, tmp_path / "dense", batch=7))
    monkeypatch.setattr(encoding, "_DENSE_VALUES", 0)
    monkeypatch.setattr("paceline.federated.fused._PART_VALUES", 5000)
    assert_same_bits(arrays(trained(rows, tmp_path / "sparse", batch=7)), dense)


def test_times_vectors_weighted_lists_and_declared_strings_are_read_as_such(tmp_path):
    rng, hours = np.random.default_rng(0), np.arange(240) * 7
    rows = pandas.DataFrame({"at": np.datetime64("2024-01-01T00:00:00") + hours * np.timedelta64(1, "h")})
    rows["country"], rows["doses"] = ["NA", None] * 120, [f"a:{each:.2f}|b:0.5" for each in rng.random(240)]
    rows["scan"], rows["outcome"] = list(rng.normal(size=(240, 2)).round(3)), np.arange(240) % 2
    features = checkpoints.pick(run := trained(rows, tmp_path / "run")).features
    assert features["columns"] == {"at": "time", "country": "category", "doses": "weighted:|", "scan": "vector:2"}
    at, country, doses, scan = np.split(paceline.load(run).inputs(rows), [44, 44 + 33, 44 + 33 + 34], axis=1)
    parts = [each.argmax(axis=1).tolist() for each in np.split(at[:, 1:], [24, 31], axis=1)]
    assert parts == [each.tolist() for each in (rows["at"].dt.hour, rows["at"].dt.day_of_week, rows["at"].dt.month - 1)]
    assert country.sum(axis=1).tolist() == [1, 0] * 120
    weights = [float(cell[2:6]) + 0.5 for cell in rows["doses"]]
    np.testing.assert_allclose(doses.sum(axis=1) / doses[0].sum(), np.divide(weights, weights[0]), rtol=1e-5)
    vectors = np.stack(rows["scan"])
    np.testing.assert_allclose(scan, (vectors - vectors.mean(axis=0)) / vectors.std(axis=0), atol=1e-5)


def test_sites_and_later_rows_that_differ_are_warned_of(tmp_path, capsys):
    for number in range(3):
        saved(tmp_path / f"sites/{number}.csv", patients(80, number))
    saved(tmp_path / "sites/odd.csv", patients(80, 3).assign(weight=lambda own: own["weight"] * 1000, smoker="N"))
    saved(tmp_path / "sites/short.csv", patients(80, 4).drop(columns="weight"))
    simulate(tmp_path / "sites", tmp_path / "run", rounds=1, secure_aggregation=True, quiet=False)
    said = [line.partition(" here")[0] for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    starts = "short lacks the column weight", "at odd, 'weight' is about 7", "at odd, the values of 'smoker'"
    assert all(line.startswith(f"Warning: {start}") for line, start in zip(said, starts, strict=True))
    with pytest.warns(UserWarning, match="none of the values that were common in training is in smoker"):
        paceline.load(tmp_path / "run").predict(patients(60, 9).assign(smoker=lambda own: own["smoker"].str.upper()))


def test_bad_rows_are_skipped_counted_and_keep_their_places(tmp_path):
    good = ["age,label", "10,0", "20,1", "30,1", "40,0"]
    messy = write(tmp_path / "messy.csv", [*good[:2], "1,2,3,4", "1O,1", *good[2:], "-999,"])
    summary = simulate(messy, tmp_path / "messy", clients=1, bad_rows="skip", missing="-999")
    simulate(write(tmp_path / "good.csv", good), tmp_path / "good", clients=1)
    assert summary["skipped_rows"] == 3
    assert_same_bits(arrays(tmp_path / "messy"), arrays(tmp_path / "good"))
    model = paceline.load(tmp_path / "messy")
    assert np.isnan(model.predict(messy, bad_rows="skip")).tolist() == [0, 1, 1, 0, 0, 0, 0]
    assert model.evaluate(messy, bad_rows="skip")["skipped_rows"] == 3


def test_runs_of_the_first_release_resume_and_go_on_with_their_32_inputs(tmp_path):
    old = shutil.copytree(stored.FOLDER / "format-1", tmp_path / "old")
    run, rows = old / "runs/private", old / "rows.csv"
    before = arrays(run)
    assert simulate(rows, run, resume=True)["rounds"] == 2  # Its budget is spent.
    assert_same_bits(arrays(run), before)
    simulate(rows, tmp_path / "later", from_=run, clients=2, lr=1e-9)
    assert_close(arrays(tmp_path / "later"), before, 1e-7)
    np.testing.assert_array_equal(paceline.load(tmp_path / "later").inputs(rows), paceline.load(run).inputs(rows))
