"""A site's table: its kinds of column, and its forms."""

import numpy as np
import pandas
import pytest
from support import arrays, assert_close, assert_same_bits

import paceline
from paceline.errors import InputError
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
    assert inputs[:, 1:33].sum(axis=1).tolist() == table["drugs"].map(len).tolist()
    assert len({*map(tuple, inputs[:, 34:].tolist())}) == 3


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
    inputs = paceline.load(trained(rows, tmp_path / "run", lists="codes")).inputs(rows)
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
    assert paceline.load(trained(rows, tmp_path / "run")).inputs(rows).sum(axis=1).tolist() == [10, 5, *[2] * 5, 3]
