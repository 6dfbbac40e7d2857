"""Two towers: the loss, its slices, the figures, and the lists that come out."""

import csv

import numpy as np
import pyarrow as pa
import pytest
from shop import settings_for, shop, stepped, trained
from support import assert_close, assert_same_bits, state

import paceline
from paceline import InputError
from paceline.cli.display import figures_text
from paceline.serving import exporting, exports


@pytest.fixture(scope="module")
def run(shop_log, tmp_path_factory):
    trained("retrieval", shop_log, out := tmp_path_factory.mktemp("retrieval") / "run", at="3,10", holdout=0.1)
    return out


def test_the_compiled_path_learns_what_the_module_does(shop_log, tmp_path):
    given = {"optimizer": "sgd", "lr": 0.05, "hidden": 12, "dropout": 0.2, "embedding_l2": 0.01, "weight": "chance"}
    first = trained("retrieval", shop_log, tmp_path / "first", **given, steps=0).arrays()
    for kernel in ("auto", "autograd"):
        learned = trained("retrieval", shop_log, tmp_path / kernel, **given, steps=4, kernel=kernel).arrays()
    assert all(np.abs(learned[name] - first[name]).max() > 1e-4 for name in first if first[name].size)
    assert_close(state(tmp_path / "auto"), state(tmp_path / "autograd"), 1e-5)


def test_the_loss_is_a_softmax_over_the_batchs_distinct_items_less_their_chances_of_being_there(tmp_path):
    table = shop(200)
    model = trained("retrieval", table, tmp_path / "first", steps=0)
    given = settings_for("retrieval", steps=1, shuffle=False)
    loss = paceline.train("retrieval", table, out=tmp_path / "run", quiet=True, **given)["epochs"][0]["loss"]
    items, every = model.item_vectors(), table["item"].to_pylist()
    queries = np.stack(model.predict_table(table[:64], embeddings=True)["embedding"].to_numpy())
    names = sorted(set(every[:64]))
    vectors = items["vector"][[list(items["item"]).index(each) for each in names]]
    scores = queries @ vectors.T - np.log([1 - (1 - every.count(each) / 200) ** 64 for each in names])
    own = scores[np.arange(64), [*map(names.index, every[:64])]]
    assert loss == pytest.approx(np.mean(np.log(np.exp(scores).sum(axis=1)) - own), rel=1e-5)


def test_a_slice_has_the_whole_batchs_negatives(shop_log, tmp_path):
    given = {"exact": True, "grain": 8, "min_count": 2}
    whole, sliced = (
        stepped("retrieval", shop_log, tmp_path / str(len(cuts)), cuts, **given)
        for cuts in ([0, 1], [0, 1 / 8, 5 / 8, 1])
    )
    assert_same_bits(sliced, whole)


@pytest.mark.parametrize(
    "cluster", [{"workers": 2}, pytest.param({"workers": 3, "allreduce": True}, marks=pytest.mark.slow)], ids=str
)
def test_a_cluster_trains_the_bits_of_one_process_and_resumes(shop_log, tmp_path, cluster):
    given = settings_for("retrieval", exact=True, holdout=0.2, epochs=2, quiet=True)
    alone = paceline.train("retrieval", shop_log, out=tmp_path / "alone", **given)
    paceline.train("retrieval", shop_log, out=tmp_path / "run", **given, steps=7)
    summary = paceline.train("retrieval", shop_log, out=tmp_path / "run", **given, **cluster, resume=True)
    assert_same_bits(state(tmp_path / "run"), state(tmp_path / "alone"))
    assert summary["valid"] == alone["valid"]
    assert_same_bits(
        *({"vector": paceline.load(tmp_path / each).item_vectors()["vector"]} for each in ("run", "alone"))
    )


def test_recall_and_ndcg_follow_from_the_lists_and_an_unknown_item_is_a_miss(run):
    model, test = paceline.load(run), shop(400, seed=1, items=44)
    lists = model.predict_table(test.select(["user", "history", "country"]), top=10, keep=["user"]).to_pydict()
    assert [*lists] == ["user", "row", "rank", "item", "score"]
    assert lists["user"][::10] == test["user"].to_pylist()
    assert lists["rank"] == [*range(1, 11)] * 400
    hits = np.reshape(lists["item"], (400, 10)) == test["item"].to_numpy()[:, None]
    figures = model.evaluate(test)
    assert figures["recall_at_3"] == pytest.approx(hits[:, :3].sum() / 400)
    assert figures["ndcg_at_10"] == pytest.approx((hits / np.log2(np.arange(10) + 2)).sum() / 400)
    assert figures["unknown_items"] == sum(int(each[1:]) >= 40 for each in test["item"].to_pylist()) > 0
    assert f"{figures['unknown_items']} with an item that is no candidate" in figures_text(figures)
    assert figures["recall_at_10"] > 0.6
    unknown = test.filter(np.array([int(each[1:]) >= 40 for each in test["item"].to_pylist()]))
    assert [model.evaluate(unknown)[name] for name in ("loss", "recall_at_10")] == [None, 0]
    assert model.explain(test)["importance"][-1]["feature"] == "country"


def test_an_export_has_the_items_vectors_and_other_candidates_can_be_given(run, tmp_path):
    exporting.export(exports.read(run), tmp_path / "export")
    model, queries = paceline.load(tmp_path / "export"), shop(20, seed=2)
    vectors, names = (
        np.load(tmp_path / "export/item_vectors.npy"),
        [*csv.DictReader((tmp_path / "export/items.csv").open())],
    )
    best = (np.stack(model.predict_table(queries, embeddings=True)["embedding"].to_numpy()) @ vectors.T).argmax(axis=1)
    assert [names[at]["item"] for at in best] == model.predict_table(queries, top=1)["item"].to_pylist()
    assert len(model.predict_table(queries, top=500)) == 20 * 40
    fresh = [{"item": name, "tags": ["shelf1"], "price": 2.5} for name in ("new", "i1", "new")]
    assert sorted(model.predict_table(queries[:1], top=5, items=fresh)["item"].to_pylist()) == ["i1", "new"]


def test_a_query_that_is_only_an_empty_history_is_learned_like_any_other(shop_log, tmp_path):
    gradients = {}
    for query in ("history", "user,history"):
        trained("retrieval", shop_log, tmp_path / query, query=query, exact=True, steps=3)
        gradients[query] = state(tmp_path / query)["query.0.bias"][2].max() ** 0.5  # From Adam's mean square.
    assert gradients["history"] < 10 * gradients["user,history"]


def test_items_stay_as_they_were_typed_and_a_blank_one_is_a_bad_row(tmp_path):
    table = pa.table({"user": ["a", "b", "c"] * 40, "item": [7, 2**40, None] * 40})
    given = {"query": "user", "item": "item", "quiet": True, "out": tmp_path / "run"}
    with pytest.raises(InputError, match="row 3, column item: the item is blank"):
        paceline.train("retrieval", table, **given)
    assert paceline.train("retrieval", table, **given, bad_rows="skip", epochs=20)["skipped_rows"] == 40
    assert paceline.load(tmp_path / "run").predict_table({"user": ["b", "a"]}, top=1)["item"].to_pylist() == [2**40, 7]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"item": None}, "needs the columns of both towers"),
        ({"query": "usr"}, "no column 'usr' for --query"),
        ({"query": "user,item", "sequence": None}, "the very item to be found"),
        ({"batch": 1}, "at least 2"),
        ({"label": "clicked"}, "--label does not apply to retrieval"),
    ],
)
def test_what_cannot_work_is_refused(shop_log, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        trained("retrieval", shop_log, tmp_path / "run", **settings)
