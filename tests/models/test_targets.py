"""Labels of every kind, several labels, histories, crosses and pretrained rows, for ctr and linear."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest
from shop import LABELS, SEVERAL, as_csv, settings_for, shop, stepped, trained
from sklearn.metrics import roc_auc_score
from support import assert_close, assert_same_bits, state, train, write

import paceline
from paceline import InputError
from paceline.data import cells

DIN = {"model": "din", "sequence": "history:item"}
VARIANTS = {
    "din": ("ctr", DIN | {"dropout": 0.2, "embedding_l2": 0.01}),
    "mmoe": ("ctr", SEVERAL | {"model": "mmoe", "dropout": 0.2, "label_weights": "1,2,0.5,1"}),
    "deepfm": ("ctr", SEVERAL | {"model": "deepfm"}),
    "dcn": ("ctr", {"model": "dcn", "label": "size", "task": "multiclass"}),
    "linear heads": ("linear", SEVERAL | {"cross": "user:tags", "label_weights": "1,2,0.5,1"}),
    "linear classes": ("linear", {"label": "size", "task": "multiclass"}),  # So few outputs are unrolled.
    "linear regression": ("linear", {"label": "stars", "task": "regression"}),
}
variants = pytest.mark.parametrize(("job", "settings"), VARIANTS.values(), ids=VARIANTS)


@variants
def test_a_compiled_path_learns_what_its_module_does(shop_log, tmp_path, job, settings):
    sgd = settings | {"optimizer": "sgd", "lr": 0.1}
    first = trained(job, shop_log, tmp_path / "first", **sgd, steps=0).arrays()
    for kernel in ("auto", "autograd"):
        trained(job, shop_log, tmp_path / kernel, **sgd, steps=5, kernel=kernel)
    learned = paceline.load(tmp_path / "auto").arrays()
    assert all(np.abs(learned[name] - first[name]).max() > 1e-5 for name in first if first[name].size)
    assert_close(state(tmp_path / "auto"), state(tmp_path / "autograd"), 3e-6)


@variants
def test_slices_add_up_to_the_bits_of_one_process(shop_log, tmp_path, job, settings):
    exact = settings | {"exact": True, "grain": 8}
    sliced = stepped(job, shop_log, tmp_path / "sliced", [0, 1 / 8, 6 / 8, 1], **exact)
    trained(job, shop_log, tmp_path / "run", **exact, steps=3)
    assert_same_bits(
        {name: each.ravel() for name, each in sliced.items()},
        {name: each.ravel() for name, each in state(tmp_path / "run").items()},
    )


@pytest.mark.slow
@variants
def test_a_cluster_trains_the_bits_of_one_process(shop_log, tmp_path, job, settings):
    for name, cluster in (("alone", {}), ("cluster", {"workers": 2})):
        given = settings_for(job, **settings, **cluster, exact=True, holdout=0.2, epochs=1)
        summary = paceline.train(job, shop_log, out=tmp_path / name, quiet=True, **given)
    assert_same_bits(state(tmp_path / "cluster"), state(tmp_path / "alone"))
    assert summary["valid"] == json.loads((tmp_path / "alone/summary.json").read_text())["valid"]


@pytest.mark.parametrize("job", ["ctr", "linear"])
def test_several_labels_are_learned_and_each_measured_as_it_is_predicted(shop_log, tmp_path, job):
    test, every = shop(600, seed=1), {"label": ",".join(LABELS), "task": ",".join(LABELS.values())}
    faster = {"lr": 0.01} if job == "ctr" else {}
    model = trained(job, shop_log, tmp_path / "run", **every, **faster, holdout=0.1, best_by="stars.rmse")
    found, figures = model.predict(test.drop_columns([*LABELS])), model.evaluate(test)["labels"]
    assert found.dtype.names == tuple(LABELS) == tuple(figures)
    assert figures["clicked"]["auc"] == pytest.approx(roc_auc_score(test["clicked"], found["clicked"]))
    assert figures["stars"]["rmse"] == pytest.approx(np.sqrt(np.mean((found["stars"] - test["stars"].to_numpy()) ** 2)))
    assert figures["size"]["accuracy"] == pytest.approx(np.mean(found["size"] == test["size"].to_numpy()))
    assert figures["bought"]["rows"] == len(test) - test["bought"].null_count < len(test)
    assert min(figures["clicked"]["auc"], figures["bought"]["auc"], figures["size"]["accuracy"]) > 0.8
    assert figures["stars"]["rmse"] < 30
    assert np.abs(found["chance"] - test["chance"].to_numpy()).mean() < 0.1
    assert "stars.rmse" in (tmp_path / "run/report.html").read_text()


def test_a_missing_label_teaches_nothing_and_a_wrong_one_is_a_bad_row(tmp_path):
    table = shop(300)
    blank = table.set_column(table.schema.names.index("bought"), "bought", pa.nulls(300, pa.string()))
    both = trained("linear", blank, tmp_path / "both", label="clicked,bought").arrays()
    alone = trained("linear", table, tmp_path / "alone").arrays()
    assert not both["weights.rows"][:, 1].any()
    np.testing.assert_allclose(both["weights.rows"][:, :1], alone["weights.rows"], atol=1e-5)
    lines = as_csv(table, tmp_path / "log.csv").read_text().splitlines()
    cut = lines[5].split(",")
    write(tmp_path / "log.csv", [*lines[:5], ",".join([*cut[:7], "many", *cut[8:]]), *lines[6:]])
    with pytest.raises(InputError, match=r"line 6, column 8 \(stars\): 'many' is not a number"):
        trained("linear", tmp_path / "log.csv", tmp_path / "bad", **SEVERAL)


def test_a_class_that_the_sample_lacks_is_found_and_classes_keep_their_spelling(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.data.reading.SAMPLE_BLOCKS", 2)
    rows = [f"c{row % 3},{['Red', 'green', 'RED', 'Red'][row % 4]}" for row in range(1000)]
    rows[500] = "c9,Blue"
    paceline.train(
        "linear", write(tmp_path / "a.csv", ["x,label", *rows]), task="multiclass", out=tmp_path / "run", quiet=True
    )
    found = paceline.load(tmp_path / "run").predict_table(tmp_path / "a.csv", probabilities=True)
    assert found.schema.names[0] == "label"
    assert sorted(found.schema.names[1:]) == ["label=Blue", "label=Red", "label=green"]
    np.testing.assert_allclose(sum(each.to_numpy() for each in found.columns[1:]), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("task", "labels", "row"),
    [
        ("regression", [-250, 3.5, 90], "{} {}:1"),
        ("multiclass", [2, 10, -1], "{} |a f{}"),
        ("binary", [0.1, 0.5, 0.8], "{} 0:{}:1"),
    ],
)
def test_sparse_rows_take_other_labels_too(tmp_path, task, labels, row):
    data = write(tmp_path / "rows.txt", [row.format(labels[at % 3], at % 3) for at in range(3000)])
    paceline.train("linear", data, task=task, out=tmp_path / "run", quiet=True)
    np.testing.assert_allclose(paceline.load(tmp_path / "run").predict(data)[:3], labels, atol=0.02 * np.ptp(labels))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"label": "stars"}, "For a number, add --task regression"),
        ({"label": "size", "task": "regression"}, "size holds '.*', but --task regression needs numbers"),
        ({"label": "clicked,stars,size", "task": "binary,regression"}, "--task names 2 tasks"),
        ({"label": "clicked,stras"}, "no label column named 'stras'"),
        (SEVERAL | {"negative_rate": 0.5}, "only to one binary label"),
        (SEVERAL | {"label_weights": "1,2"}, "2 values for 4 labels"),
        ({"best_by": "rmse"}, "this model's metrics are logloss, auc"),
        ({"model": "din"}, "--sequence history:movie_id"),
        ({"sequence": "history:itme"}, "no column 'itme' for --sequence"),
        ({"add": "country"}, "only with --from"),
    ],
)
def test_settings_that_do_not_suit_the_labels_are_refused_before_training(shop_log, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        trained("ctr", shop_log, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("labels", [{"label": "stars", "task": "regression"}, SEVERAL])
def test_a_run_that_is_far_worse_than_a_constant_fails_whatever_its_labels(shop_log, tmp_path, labels):
    with pytest.raises(paceline.PacelineError, match="where a constant prediction gives"):
        trained("linear", shop_log, tmp_path / "run", **labels, alpha=1e6, steps=3)


def test_a_class_that_reads_as_blank_and_a_history_of_other_ids_are_warned_of(tmp_path, capsys):
    rows = [f"{['None', 'Mild', 'Severe'][row % 3]},i{row % 5},{row % 5}|{row % 4},i{row % 4}|i1" for row in range(90)]
    data = write(tmp_path / "rows.csv", ["pain,item,foreign,own", *rows])
    given = {"label": "pain", "task": "multiclass", "steps": 0, "bad_rows": "skip"}
    paceline.train("ctr", data, out=tmp_path / "a", sequence="foreign:item", **given)
    said = capsys.readouterr().err
    assert "is 'None' in 30 sampled rows" in said
    assert "no sampled item of foreign" in said
    paceline.train("ctr", data, out=tmp_path / "b", sequence="own:item", missing=[""], **given)
    assert "Warning" not in capsys.readouterr().err


def test_a_label_whose_name_holds_a_comma_is_one_label(tmp_path):
    data = {"x": ["a", "b"] * 50, "paid, or not": [0, 1] * 50}
    paceline.train("linear", data, label="paid, or not", out=tmp_path / "run", quiet=True)
    assert paceline.load(tmp_path / "run").evaluate(data)["auc"] == 1


def test_attention_finds_the_item_in_a_history_that_shares_its_table_and_heeds_the_order(tmp_path):
    rng = np.random.default_rng(0)
    picks = rng.integers(12, size=(6000, 9))
    data = {"item": picks[:, 0], "history": picks[:, 1:].tolist(), "label": (picks[:, 1:] == picks[:, :1]).any(axis=1)}
    paceline.train(
        "ctr", data, **DIN, hidden=16, lr=0.01, epochs=4, holdout=0.1, threads=1, out=tmp_path / "run", quiet=True
    )
    model = paceline.load(tmp_path / "run")
    assert model.evaluate(data)["auc"] > 0.95
    assert len(model.arrays()["embedding.ids"]) == 12
    one, other = model.predict({"item": [1, 1], "history": [[2, 3, 4], [4, 3, 2]]})
    assert abs(np.log(one / other)) > 1e-3


def test_crosses_learn_what_a_sum_cannot_and_are_the_same_in_any_order(tmp_path):
    pairs = np.random.default_rng(0).integers(2, size=(600, 3))
    table = {
        "a": [f"a{each}" for each in pairs[:, 0]],
        "b": [f"b{each}" for each in pairs[:, 1]],
        "label": pairs[:, 0] ^ pairs[:, 1],
    }
    wabbit = write(
        tmp_path / "a.vw", [f"{a ^ b} " + "".join([f"|u {a} ", f"|ad {b} "][:: 1 - 2 * turn]) for a, b, turn in pairs]
    )
    for number, (data, cross, ids) in enumerate(
        [(table, None, 4), (table, "b:a", 8), (wabbit, "u:ad", 8), (wabbit, "all", 8)]
    ):
        paceline.train("linear", data, cross=cross, out=tmp_path / str(number), quiet=True)
        model = paceline.load(tmp_path / str(number))
        assert len(model.arrays()["weights.ids"]) == ids
        assert (model.evaluate(data)["auc"] == 1) == (cross is not None)


def test_crosses_are_those_of_a_plain_loop_and_too_many_are_refused(tmp_path):
    def crossed(row, cross, out):
        paceline.train("linear", [row | {"label": 0}, row | {"label": 1}], cross=cross, out=tmp_path / out, quiet=True)
        return paceline.load(tmp_path / out).onnx_inputs(row)

    found = crossed({"a": ["x", "y"], "b": ["p", "q", "r", "s"], "c": "k"}, "a:b,b:b,a:b:c", "run")
    assert len(set(found["ids"])) == 7 + 8 + 6 + 8
    assert sorted(found["values"][7:]) == [1 / 16] * 6 + [1 / 8] * 16
    with pytest.raises(InputError, match="more than 10,000 features"):
        crossed({"a": [*map(str, range(200))]}, "all", "long")


def test_a_table_starts_from_pretrained_rows(shop_log, tmp_path):
    vectors = np.random.default_rng(0).standard_normal((50, 3)).astype(np.float32)
    lines = [f"i{at},{z},{a},{m}" for at, (z, a, m) in enumerate(vectors)]
    file = write(tmp_path / "items.csv", ["id,z,a,m", *lines])
    given = settings_for("ctr", pretrained=f"item:{file}", steps=0, model="deepfm") | {"embedding_dim": None}
    paceline.train("ctr", shop_log, out=tmp_path / "run", quiet=True, **given)
    found = paceline.load(tmp_path / "run").arrays()
    places = found["embedding.ids"].searchsorted([cells.hashed(f"i{at}", 1) for at in range(50)])
    np.testing.assert_array_equal(found["embedding.rows"][places, :3], vectors)
    later = {"from_": tmp_path / "run", "pretrained": f"item:{file}", "ignore": "country", "steps": 0}
    write(file, ["id,z,a,m", "i1,9,9,9", "u1,9,9,9"])
    assert trained("ctr", shop_log, tmp_path / "again", **later).arrays()["embedding.rows"].max() < 9
    with pytest.raises(InputError, match="would replace what user has learned"):
        trained("ctr", shop_log, tmp_path / "other", **later | {"pretrained": f"user:{file}"})
    for rows, cause in [
        (lines + lines[:1], "repeats 1 ids"),
        (["x,1,2,3"], "none of the sampled"),
        (["i1,1,,3"], "line 2: the vector is blank"),
    ]:
        write(file, ["id,z,a,m", *rows])
        with pytest.raises(InputError, match=cause):
            paceline.train("ctr", shop_log, out=tmp_path / "other", quiet=True, **given)


@pytest.mark.parametrize("model", ["dnn", "deepfm", "dcn"])
def test_the_default_rates_keep_a_model_of_many_fields_calm(rows, unseen_rows, tmp_path, model):
    assert train(rows, tmp_path, model=model, test=unseen_rows)["test"]["logloss"] < math.log(2)


def test_scores_use_the_average_of_the_dense_weights_and_rare_ids_move_by_their_gradient(shop_log, tmp_path):
    trained("ctr", shop_log, tmp_path / "run", steps=9, checkpoint_every=1, keep_checkpoints=9, average=3)
    average = 0
    for step in range(1, 10):
        values = state(tmp_path / "run", f"step:{step}")["layers.0.bias"][0]
        average += (values - average) * max(1 / 3, 4 / (step + 3))
    np.testing.assert_allclose(paceline.load(tmp_path / "run").arrays()["layers.0.bias"], average, atol=1e-7)
    given = {"embedding_lr": 0.5, "embedding_damping": 1, "embedding_init": 0.1}
    damped = stepped("ctr", shop_log, tmp_path / "damped", [0, 1], 1, **given)
    plain = {"optimizer": "sgd", "embedding_init": 0.1}
    before, after = (
        stepped("ctr", shop_log, tmp_path / str(lr), [0, 1], 1, **plain, lr=lr)["embedding.rows"][:, 0]
        for lr in (1e-30, 64)
    )
    gradient = before - after
    np.testing.assert_allclose(
        damped["embedding.rows"][:, 0], before - 0.5 * gradient / (np.abs(gradient) + 1), atol=1e-6
    )
