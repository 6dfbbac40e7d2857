"""--from with features, labels and classes that come and go."""

import numpy as np
import pyarrow as pa
import pytest
from shop import SEVERAL, as_csv, shop, trained
from support import assert_same_bits, state

import paceline
from paceline import InputError
from paceline.data.reading import every_target
from paceline.serving import exporting, exports
from paceline.trainer import checkpoints

HISTORY = {"sequence": "history:item"}
MODELS = {
    "dnn": ("ctr", {}),
    "deepfm": ("ctr", {"model": "deepfm"}),
    "dcn": ("ctr", {"model": "dcn"}),
    "din": ("ctr", {"model": "din"} | HISTORY),
    "mmoe": ("ctr", {"model": "mmoe"}),
    "linear": ("linear", {"cross": "user:item"}),
}
models = pytest.mark.parametrize(("job", "settings"), MODELS.values(), ids=MODELS)


def with_more(table):
    """Their names sort before the others', so every earlier column changes its place."""
    rng = np.random.default_rng(0)
    more = {"age": rng.random(len(table)) * 80, "agent": [f"a{each}" for each in table["clicked"].to_pylist()]}
    more |= {"basket": table["history"], "at": pa.array(rng.integers(1.7e9, 1.8e9, len(table)), pa.timestamp("s"))}
    return pa.table(
        dict(zip(table.schema.names, table.columns, strict=True))
        | more
        | {"aspect": rng.random((len(table), 2)).tolist()}
    )


@models
def test_new_features_and_labels_start_with_no_effect_and_are_then_learned(tmp_path, job, settings):
    earlier, rows = trained(job, shop(600), tmp_path / "a", **settings), with_more(shop(600, seed=1))
    more = {"from_": tmp_path / "a", "add": "age,agent,at,aspect", "label": "size,clicked", "task": "multiclass,binary"}
    more |= {"sequence": "basket:item"} if job == "ctr" else {"lists": "basket", "cross": "user:item,agent:country"}
    later = trained(job, rows, tmp_path / "b", **more, steps=0)
    np.testing.assert_allclose(later.predict(rows)["clicked"], earlier.predict(rows), atol=1e-6)
    later = trained(job, rows, tmp_path / "c", **more, **({"lr": 0.01} if job == "ctr" else {}), batch=32, epochs=3)
    assert later.evaluate(rows)["labels"]["clicked"]["auc"] > 0.97 > earlier.evaluate(rows)["auc"]


def test_a_later_day_gets_the_epochs_of_the_optimiser_that_it_inherits(tmp_path):
    rows = {"user": [f"u{each}" for each in range(3300)], "label": [0, 1] * 1650}
    for name, given, epochs in (("default", {}, 1), ("named", {"optimizer": "adam"}, 2)):
        paceline.train("ctr", rows, out=tmp_path / name, hidden=4, steps=0, quiet=True, **given)
        later = paceline.train("ctr", rows, out=tmp_path / name / "later", from_=tmp_path / name, quiet=True)
        assert len(later["epochs"]) == epochs


def test_what_stays_keeps_its_optimiser_state(tmp_path):
    trained("ctr", shop(300), tmp_path / "a", **SEVERAL)
    trained("ctr", shop(300), tmp_path / "b", from_=tmp_path / "a", label="bought,stars", ignore="country", steps=0)
    before, after = state(tmp_path / "a"), state(tmp_path / "b")
    for name in ("embedding.ids", "embedding.rows", "layers.1.weight"):
        np.testing.assert_array_equal(after[name], before[name])
    np.testing.assert_array_equal(after["layers.2.bias"], before["layers.2.bias"][:, [5, 1]])
    np.testing.assert_array_equal(
        after["layers.0.weight"].reshape(4, 16, -1), before["layers.0.weight"].reshape(4, 16, -1)[:, :, 4:]
    )


def test_a_dropped_column_need_not_be_there_and_starts_anew_if_it_comes_back(tmp_path):
    whole = shop(600)
    earlier, rows = (
        trained("linear", whole, tmp_path / "a"),
        as_csv(whole.drop_columns("country"), tmp_path / "day.csv"),
    )
    with pytest.raises(InputError, match=r"lacks country.*--ignore"):
        trained("linear", rows, tmp_path / "b", from_=tmp_path / "a")
    dropped = trained("linear", rows, tmp_path / "b", from_=tmp_path / "a", ignore="country", steps=0).predict(rows)
    blank = whole.set_column(5, "country", pa.array(["unseen"] * 600))
    with pytest.warns(UserWarning, match="country"):
        np.testing.assert_allclose(dropped, earlier.predict(blank), atol=1e-6)
    trained("linear", rows, tmp_path / "c", from_=tmp_path / "b", steps=0)
    back = trained("linear", whole, tmp_path / "d", from_=tmp_path / "c", add="country", steps=0)
    np.testing.assert_allclose(back.predict(whole), dropped, atol=1e-6)


def test_a_new_class_is_added_and_the_others_keep_their_odds(tmp_path):
    rows = shop(400)
    earlier = trained("ctr", rows, tmp_path / "a", label="size", task="multiclass").predict_table(
        rows, probabilities=True
    )
    rows = rows.set_column(8, "size", pa.array(["Huge", *rows["size"].to_pylist()[1:]]))
    later = trained("ctr", rows, tmp_path / "b", from_=tmp_path / "a", steps=0).predict_table(rows, probabilities=True)
    odds = [each["size=Small"].to_numpy() / each["size=Large"].to_numpy() for each in (earlier, later)]
    np.testing.assert_allclose(*odds, rtol=1e-5)
    assert "size=Huge" in later.schema.names


@pytest.mark.parametrize(("job", "settings"), [MODELS["mmoe"], MODELS["linear"]], ids=["mmoe", "linear"])
def test_deltas_lead_through_the_changes_and_a_changed_run_resumes(tmp_path, job, settings):
    rows, days = (
        with_more(shop(300)),
        [{"add": "agent", "label": "stars,clicked", "task": "regression,binary"}, {"label": "stars"}],
    )
    trained(job, shop(300), tmp_path / "0", **settings)
    exporting.export(exports.read(tmp_path / "0"), tmp_path / "exports/0")
    for day, changes in enumerate(days, 1):
        trained(job, rows, tmp_path / str(day), from_=tmp_path / str(day - 1), **changes, epochs=1)
        exporting.export(exports.read(tmp_path / str(day)), tmp_path / f"exports/{day}", tmp_path / "exports")
        assert_same_bits(paceline.load(tmp_path / "exports").arrays(), paceline.load(tmp_path / str(day)).arrays())
    trained(job, rows, tmp_path / "cut", from_=tmp_path / "0", **days[0], epochs=1, steps=2)
    paceline.train(job, rows, out=tmp_path / "cut", resume=True, quiet=True, threads=1)
    assert_same_bits(state(tmp_path / "cut"), state(tmp_path / "1"))


@pytest.mark.slow
def test_a_cluster_goes_on_with_the_bits_of_one_process(tmp_path):
    trained("ctr", shop(600), tmp_path / "a", workers=2, max_ids=100_000)
    changes = {"from_": tmp_path / "a", "add": "age,agent", "label": "clicked,bought", "ignore": "user", "exact": True}
    for name, cluster in (("alone", {}), ("cluster", {"workers": 2, "servers": 3})):
        trained("ctr", with_more(shop(600, seed=1)), tmp_path / name, **changes, **cluster)
    assert_same_bits(state(tmp_path / "cluster"), state(tmp_path / "alone"))


def test_retrieval_gains_columns_and_items_and_keeps_the_earlier_ones(tmp_path):
    earlier, rows = trained("retrieval", shop(600), tmp_path / "a"), with_more(shop(20, seed=1, items=80))
    towers = {"query": "agent,user,history,country", "item": "item,age,tags,price"}
    later = trained("retrieval", rows, tmp_path / "b", from_=tmp_path / "a", **towers, steps=0)
    before, after = (dict(zip(*each.item_vectors().values(), strict=True)) for each in (earlier, later))
    assert after.keys() == before.keys() | set(rows["item"].to_pylist()) != before.keys()
    np.testing.assert_allclose([after[name] for name in before], [*before.values()], atol=1e-6)
    vectors = [np.stack(each.predict_table(rows, embeddings=True)["embedding"].to_numpy()) for each in (earlier, later)]
    np.testing.assert_allclose(*vectors, atol=1e-5)
    exporting.export(exports.read(tmp_path / "a"), tmp_path / "exports/a")
    last = trained("retrieval", rows, tmp_path / "c", from_=tmp_path / "b", query="user", item="item,age")
    exporting.export(exports.read(tmp_path / "c"), tmp_path / "exports/c", tmp_path / "exports/a")
    assert paceline.load(tmp_path / "exports/c").predict_table(rows, top=3) == last.predict_table(rows, top=3)


def test_a_new_label_takes_its_own_positive_and_a_dropped_column_takes_its_crosses(tmp_path):
    trained("linear", shop(100), tmp_path / "a", cross="user:item,country:item", steps=0)
    changes = {"label": "clicked,bought", "positive": "1,no", "ignore": "country", "steps": 0}
    trained("linear", shop(100), tmp_path / "b", from_=tmp_path / "a", **changes)
    stored = checkpoints.pick(tmp_path / "b")
    assert stored.settings.stored()["cross"] == ["user:item"]
    assert [each.labels.positives[0] for each in every_target(stored.features)] == ["1", "0"]


def test_a_number_in_another_unit_is_warned_of(tmp_path, capsys):
    trained("linear", rows := shop(100), tmp_path / "a", label="stars", task="regression", steps=0)
    for name, factor in (("same", 1), ("cents", 100), ("hundreds", 0.01)):
        later = rows.drop_columns("stars").append_column("stars", pa.array(rows["stars"].to_numpy() * factor))
        paceline.train("linear", later, out=tmp_path / name, from_=tmp_path / "a", steps=0)
        assert ("the model was scaled for" in capsys.readouterr().err) == (factor != 1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"add": "colour"}, "no column 'colour' to add"),
        ({"categories": "price"}, "cannot change --categories: in the model, price is a number"),
        ({"ignore": "item"}, "history shares the embeddings of item"),
        ({"ignore": "user,item,tags,price,history,country"}, "no feature"),
        ({"positive": "0"}, "--from cannot change --positive"),
        ({"positive": "0,yes", "label": "clicked,bought"}, "clicked has the positive value 1, and not 0"),
    ],
)
def test_a_change_that_would_lose_what_was_learned_is_refused(tmp_path, changes, cause):
    trained("ctr", shop(100), tmp_path / "a", **HISTORY, steps=0)
    with pytest.raises(InputError, match=cause):
        trained("ctr", shop(100), tmp_path / "b", from_=tmp_path / "a", **changes)
