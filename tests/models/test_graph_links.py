"""Link prediction, and serving a graph's model, in one process."""

import csv
import json
import shutil
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas
import pytest
import torch
from graphs import STORED_PARTITIONS, awkward, said, shop, train
from support import SHARED, arrays, assert_close, assert_same_bits, state, write

import paceline
from paceline.data.graph import saved
from paceline.data.graph.importing import open_graph
from paceline.data.graph.options import GraphOptions
from paceline.data.graph.sampling import neighbours_of
from paceline.kernels.keyed import key_for
from paceline.models.graph.decoder import LinkDecoder, LinkRows
from paceline.models.graph.job import GraphJob
from paceline.models.graph.sample import Sampler
from paceline.models.graph.settings import GraphSettings
from paceline.serving import exporting, exports
from paceline.serving.predictor import PredictRequest
from paceline.serving.served import ServedModel

SHOP = {"task": "link", "typed": True, "link_types": "buys", "negatives": 16, "embedding_dim": 8, "fanouts": 5}
SHOP |= {"input_dropout": 0}  # The default is too much for eight values.


@pytest.fixture(scope="module")
def sales(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sales")
    edges, longer = shop(folder / "graph"), {"epochs": 7, "lr": 0.03, "temperature": 0.5, "link_split": (0.1, 0.2)}
    return folder, edges, train(folder / "graph", folder / "run", **SHOP, **longer)


def opened(folder, predicting=False, **options):
    return open_graph([folder], folder.parent, GraphOptions(task="link", **options), print, predicting=predicting)


def pairs_of(graph):
    return set(zip(graph.neighbours.tolist(), graph.targets_of(np.arange(len(graph.neighbours))).tolist(), strict=True))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("typed", [True, False])
def test_each_link_is_in_one_split_and_no_edge_joins_a_held_out_pair_either_way(tmp_path, typed, symmetric):
    (shop if typed else awkward)(tmp_path / "graph")
    graph = opened(tmp_path / "graph", typed=typed, symmetric=symmetric, link_split=(0.2, 0.2))
    listed = pairs_of(graph.listed)
    links = {split: [*map(tuple, graph.links_in(split).tolist())] for split in ("train", "valid", "test")}
    ends = {split: {frozenset(link[:2]) for link in each} for split, each in links.items()}
    assert all(len(set(each)) == len(each) > 10 for each in links.values())
    assert Counter(pair for each in ends.values() for pair in each) == Counter(
        {frozenset(p) for p in listed if p[0] != p[1]}
    )
    assert typed or sum(map(len, links.values())) == len(
        {frozenset(p) if symmetric else p for p in listed if p[0] != p[1]}
    )
    every = listed | ({pair[::-1] for pair in listed} if symmetric else set())
    assert pairs_of(graph) == {pair for pair in every if frozenset(pair) not in ends["valid"] | ends["test"]}
    assert pairs_of(opened(tmp_path / "graph", True, typed=typed, symmetric=symmetric)) == every


def test_links_that_the_file_holds_out_never_carry_a_message(tmp_path):
    rows = ["a,b,train", "b,c,train", "c,b,test", "c,d,valid", "d,a,"]
    write(tmp_path / "graph/edges.csv", ["source,target,split", *rows])
    for graph in (opened(tmp_path / "graph"), opened(tmp_path / "graph", predicting=True)):
        assert [graph.links_in(split)[:, :2].tolist() for split in ("train", "valid", "test")] == [
            [[0, 1]],
            [[2, 3]],
            [[1, 2]],
        ]
        assert pairs_of(graph) == {(0, 1), (1, 0), (0, 3), (3, 0)}


def test_a_draw_with_edges_hidden_is_the_draw_on_a_graph_without_them(tmp_path):
    shop(tmp_path / "graph")
    graph, nodes = opened(tmp_path / "graph", typed=True), np.arange(60)
    hidden = np.unique(graph.between(*graph.links_in("train")[::3, :2].T)[0])
    kept = np.delete(np.arange(len(graph.neighbours)), hidden)
    without = opened(tmp_path / "graph", typed=True)
    without.offsets, without.neighbours = kept.searchsorted(graph.offsets), graph.neighbours[kept]
    without.relations = graph.relations[kept]
    for array in (without.offsets, without.neighbours, without.relations):
        array.flags.writeable = False
    for fanout in (2, -1):
        found, expected = (
            neighbours_of(graph, nodes, fanout, key_for(1), hidden),
            neighbours_of(without, nodes, fanout, key_for(1)),
        )
        assert [each.tolist() for each in found] == [each.tolist() for each in expected]
    most = np.diff(neighbours_of(graph, nodes, 2, key_for(1))[0])
    assert (most[:30].max(), most[30:].max()) == (6, 4)  # two of each relation


def test_no_link_of_a_step_is_in_any_of_its_samples_or_in_their_degrees(tmp_path, monkeypatch):
    awkward(tmp_path / "graph")
    seen, draw = [], Sampler.draw

    def spy(sampler, graph, features, seeds, fanouts, noise, *rest):
        seen.append((noise.step, sample := draw(sampler, graph, features, seeds, fanouts, noise, *rest)))
        return sample

    monkeypatch.setattr(Sampler, "draw", spy)
    plain = {"fanouts": (-1, -1), "exact": True, "grain": 10, "shuffle": False, "link_split": (0, 0), "prefetch": False}
    train(tmp_path / "graph", tmp_path / "run", task="link", model="gcn", steps=2, **plain)
    grains = [each for each in seen if each[0] == 1][-4:]
    assert len(grains) == 4
    graph = opened(tmp_path / "graph", link_split=(0, 0))
    for _, sample in grains:
        links = {frozenset(link) for link in graph.links_in("train")[40:80, :2].tolist()}
        left = {pair for pair in pairs_of(graph) if frozenset(pair) not in links}
        for block in sample.blocks:
            drawn = zip(sample.nodes[block.places].tolist(), sample.nodes[block.edge_targets()].tolist(), strict=True)
            assert set(drawn) == {pair for pair in left if pair[1] in sample.nodes[: block.targets]}
            degrees = Counter(target for source, target in left if source != target)
            assert block.degrees[:, 0].tolist() == [degrees[node] for node in sample.nodes[: len(block.degrees)]]


@pytest.mark.parametrize(("relations", "symmetric"), [(1, True), (3, True), (3, False)])
def test_the_written_out_loss_and_gradients_equal_autograds(relations, symmetric):
    random = np.random.default_rng(0)
    decoder = LinkDecoder(
        GraphSettings(task="link", symmetric=symmetric, temperature=0.3), {"predicted": [0] * relations}, 7
    )
    values = {name: random.standard_normal(shape, np.float32) for name, shape in decoder.shapes().items()}
    outputs, draws = random.standard_normal((20, 7), np.float32), random.integers
    links = LinkRows(draws(20, size=(2, 15)), draws(relations, size=15), draws(20, size=(2, 6)), draws(2, size=(2, 15)))
    leaves = {name: torch.tensor(each, requires_grad=True) for name, each in (values | {"outputs": outputs}).items()}
    z = torch.nn.functional.normalize(leaves["outputs"]) / 0.3**0.5

    def score(source, target, relation):
        scale, cross = (
            leaves[name][relation] if name in leaves else plain
            for name, plain in (("links.scale", 1), ("links.cross", 0))
        )
        return (scale * z[source] + cross * z[source].flip(0)) @ z[target]

    losses = []
    for (source, target), relation, pools in zip(links.ends.T, links.relations, links.pools.T, strict=True):
        sources, targets = ([each for each in links.negatives[pool] if each not in (source, target)] for pool in pools)
        choices = [(each, target) for each in [source, *sources]], [(source, each) for each in [target, *targets]]
        losses.append(
            -sum(torch.stack([score(*pair, relation) for pair in each]).log_softmax(0)[0] for each in choices) / 2
        )
    sum(losses).backward()
    found, of_outputs, own = decoder.loss(values, outputs, links)
    np.testing.assert_allclose(found, torch.stack(losses).detach(), atol=1e-5)
    assert_close(own | {"outputs": of_outputs}, {name: each.grad.numpy() for name, each in leaves.items()}, 2e-5)


def test_the_compiled_kernels_learn_links_as_autograd_does(tmp_path):
    awkward(tmp_path / "graph")
    for kernel in ("native", "torch"):
        train(tmp_path / "graph", tmp_path / kernel, task="link", kernel=kernel, optimizer="sgd", lr=0.02, steps=3)
    assert_close(arrays(tmp_path / "native", "last"), arrays(tmp_path / "torch", "last"), 1e-5)


def test_the_figures_are_those_of_the_scores_of_pairs_on_the_graph_without_the_held_out_links(sales, tmp_path):
    folder, edges, summary = sales
    model = paceline.load(folder / "run")
    assert model.evaluate(folder / "graph") == summary["test"] | {"split": "test"}
    graph = opened(folder / "graph", typed=True, link_types=("buys",), link_split=(0.1, 0.2))
    splits = {(a, b - 30): split for split in ("train", "valid", "test") for a, b, _ in graph.links_in(split).tolist()}
    rows = [f"{','.join(map(str, e[:5]))},{splits[e[1], e[4]] if e[2] == 'buys' else ''}" for e in edges]
    write(tmp_path / "edges.csv", ["source_type,source,type,target_type,target,split", *rows])
    (tmp_path / "nodes.csv").write_bytes((folder / "graph/nodes.csv").read_bytes())
    every = pandas.DataFrame([(user, item, "user:buys:item") for user in range(30) for item in range(30)])
    scores = model.predict_pairs(tmp_path, every.set_axis(["source", "target", "type"], axis=1)).reshape(30, 30)
    unlinked = np.ones((30, 30), bool)
    unlinked[*np.array([(each[1], each[4]) for each in edges if each[3] == "item"]).T] = False
    tested = [pair for pair, split in splits.items() if split == "test"]
    ranks = np.array([1 + (scores[user, unlinked[user]] > scores[user, item]).sum() for user, item in tested])
    assert (summary["test"]["rows"], summary["test"]["mrr"]) == (len(tested), pytest.approx((1 / ranks).mean()))
    assert summary["test"]["hits_at_1"] == pytest.approx((ranks == 1).mean())
    against_all = np.mean([(scores[pair] > scores[unlinked]).mean() for pair in tested])
    assert summary["test"]["auc"] == pytest.approx(against_all, abs=0.08)  # It draws one pair for each link.
    assert against_all > 0.8


def test_the_command_writes_scores_embeddings_and_each_nodes_best_new_links(sales, tmp_path):
    folder, edges, _ = sales
    header, *rows = csv.reader(said("predict", folder / "run", folder / "graph"))
    assert header[:3] == ["node", "type", "embedding_0"]
    users, items = np.array([row[2:] for row in rows], np.float32).reshape(2, 30, -1)
    scores = users @ items.T
    pairs = write(tmp_path / "pairs.csv", ["source,target,source_type,target_type", "3,4,user,item", "4,3,item,user"])
    lines = said("predict", folder / "run", folder / "graph", "--pairs", pairs)
    np.testing.assert_allclose(np.array(lines, float), [scores[3, 4]] * 2, atol=1e-5)
    plain = write(tmp_path / "plain.csv", ["source,target", "3,4"])  # Only users buy, and only items.
    assert said("predict", folder / "run", folder / "graph", "--pairs", plain) == lines[:1]
    said("predict", folder / "run", folder / "graph", "-o", tmp_path / "nodes.parquet")
    np.testing.assert_array_equal(np.stack(pandas.read_parquet(tmp_path / "nodes.parquet").embedding)[:30], users)
    write(pairs, [*pairs.read_text().splitlines(), "3,99,user,item", "3,4,user,user"])
    with pytest.raises(paceline.InputError, match="line 4: '99' is no node"):
        paceline.load(folder / "run").predict_pairs(folder / "graph", pairs)
    assert said("predict", folder / "run", folder / "graph", "--pairs", pairs, "--bad-rows", "skip") == [
        *lines,
        "nan",
        "nan",
    ]
    scores[*np.array([(each[1], each[4]) for each in edges if each[2] == "buys"]).T] = -np.inf
    header, *rows = csv.reader(said("predict", folder / "run", folder / "graph", "--top", 3))
    assert header == ["node", "type", "rank", "nearest", "nearest_type", "score"]
    best = np.concatenate([(-each).argsort(axis=1)[:, :3] for each in (scores, scores.T)])
    assert [(int(row[2]), int(row[3])) for row in rows] == [
        pair for each in best.tolist() for pair in enumerate(each, 1)
    ]


def test_a_stop_a_saved_partition_and_an_export_change_nothing(sales, tmp_path):
    graph, settings = sales[0] / "graph", SHOP | {"exact": True, "grain": 20, "edge_weight": "w", "steps": 3}
    said(
        "partition",
        graph,
        "--task",
        "link",
        "--typed",
        "--edge-weight",
        "w",
        "--speeds",
        "2,1",
        "--out",
        tmp_path / "parts",
    )
    train(graph, tmp_path / "a", **settings)
    train(tmp_path / "parts", tmp_path / "b", **settings | {"steps": 1, "threads": 2})
    train(tmp_path / "parts", tmp_path / "b", resume=True, **settings)
    assert_same_bits(state(tmp_path / "b"), state(tmp_path / "a"))
    exporting.export(exports.read(tmp_path / "b", "last"), tmp_path / "export")
    found, expected = (
        paceline.load(*each).predict_nodes(graph) for each in ([tmp_path / "export"], [tmp_path / "a", "last"])
    )
    np.testing.assert_array_equal(found["embedding"], expected["embedding"])


@pytest.mark.parametrize("stored", sorted(STORED_PARTITIONS.iterdir()), ids=lambda path: path.name)
def test_a_stored_partition_holds_its_typed_and_weighted_links(stored, tmp_path):
    graph = opened(shutil.copytree(stored, tmp_path / "parts"), typed=True, edge_weight="w", link_types=("buys",))
    assert graph.ids == ["0", "1", "0", "1", "2"]
    assert [graph.about["node_types"][each] for each in graph.types] == ["user"] * 2 + ["item"] * 3
    assert graph.index.find(["1", "2"], ["item"]).tolist() == [3, 4]
    links = [graph.links_in(split)[:, :2].tolist() for split in ("train", "valid", "test")]
    assert links == [[[0, 2], [1, 3]], [[0, 4]], [[1, 4]]]
    listed = graph.listed
    names = [listed.about["relations"][each][1] for each in listed.relations]
    edges = [*zip(listed.neighbours.tolist(), names, listed.weights.tolist(), strict=True)]
    assert edges == [(0, "follows", 4), (0, "buys", 2), (1, "buys", 3), (0, "buys", 1), (1, "buys", 5)]
    prices = np.log1p([1.5, 4.5, 9.5])
    np.testing.assert_allclose(
        graph.features(np.arange(2, 5))[:, 0], (prices - prices.mean()) / prices.std(), atol=1e-5
    )
    assert graph.featureless.tolist() == [True] * 2 + [False] * 3
    assert train(tmp_path / "parts", tmp_path / "run", **SHOP, steps=1)["test"]["rows"] == 1


def test_the_newest_format_of_partitions_is_stored():
    assert (STORED_PARTITIONS / f"format-{saved.FORMAT}").is_dir()


def answers(run, *records, skip_bad=False, **given):
    predictor = GraphJob().predictor(replace(exports.read(run), given=given))
    return predictor.answer([PredictRequest(json.dumps(each).encode(), True, skip_bad) for each in records])


def test_serving_answers_for_known_nodes_and_pairs_and_each_request_fails_alone(sales):
    folder = sales[0]
    embeddings = paceline.load(folder / "run").predict_nodes(folder / "graph")["embedding"]
    pair = {"source": 3, "target": {"node": "4", "type": "item"}}
    found = answers(folder / "run", [pair, {"node": 4, "type": "item"}], {"node": 4}, [pair, {"node": "x"}], {"nod": 1})
    assert found[0][0] == pytest.approx(embeddings[3] @ embeddings[34], abs=1e-5)
    assert found[0][1] == {"embedding": embeddings[34].tolist()}
    for error, text in zip(
        found[1:], ["row 1: nodes of several types", "row 2: 'x' is no node", "key 'nod'"], strict=True
    ):
        assert isinstance(error, paceline.InputError)
        assert text in str(error)
    assert answers(folder / "run", [{"node": "x"}, pair], skip_bad=True)[0].tolist() == [None, found[0][0]]


@pytest.mark.parametrize(
    "settings",
    [
        {"fanouts": (2, 2, 2)},
        {"model": "gcn", "symmetric": True, "normalize": True},
        {"aggregator": "lstm", "symmetric": True},
    ],
    ids=str,
)
def test_a_new_node_gets_what_it_would_have_in_the_graph(tmp_path, settings):
    _, features, _ = awkward(folder := tmp_path / "graph")
    train(folder, tmp_path / "run", steps=1, **settings)
    record = {
        "node": "n55b",
        "features": features[3].tolist(),
        "neighbours": ["n9", "n0", "n119", "n9"],
        "embedding": True,
    }
    ((found,),) = answers(tmp_path / "run", record)
    write(folder / "nodes.csv", [*(folder / "nodes.csv").read_text().splitlines(), "n55b,,"])
    write(folder / "edges.csv", [*(folder / "edges.csv").read_text().splitlines(), "n9,n55b", "n0,n55b", "n119,n55b"])
    np.save(folder / "features.npy", features[[*range(120), 3]])
    expected = paceline.load(tmp_path / "run").predict_nodes(folder, embeddings=True)
    assert (found["prediction"], found["probability"]) == (
        expected["prediction"][-1],
        pytest.approx(expected["probability"][-1], abs=1e-6),
    )
    np.testing.assert_allclose(found["embedding"], expected["embedding"][-1], atol=1e-6)


def test_so_does_one_with_a_type_columns_relations_and_weights(tmp_path):
    shop(folder := tmp_path / "graph")
    train(folder, tmp_path / "run", **SHOP | {"fanouts": (3, 3), "edge_weight": "w", "model": "gcn", "steps": 1})
    heard = [
        {"node": 1, "type": "user", "relation": "buys", "weight": 2},
        {"node": 5, "type": "user", "relation": "views"},
    ]
    new = {"node": "new", "type": "item", "features": {"price": 1.5, "brand": "y"}, "neighbours": heard}
    found, vague = answers(tmp_path / "run", new, new | {"neighbours": [{"node": 1, "type": "user"}]})
    assert "must be of one of the relations user:buys:item, user:views:item" in str(vague)
    write(folder / "nodes.csv", [*(folder / "nodes.csv").read_text().splitlines(), "new,item,,1.5,y"])
    added = ["user,1,buys,item,new,2", "user,5,views,item,new,1"]
    write(folder / "edges.csv", [*(folder / "edges.csv").read_text().splitlines(), *added])
    expected = paceline.load(tmp_path / "run").predict_nodes(folder)["embedding"][-1]
    np.testing.assert_allclose(found[0]["embedding"], expected, atol=1e-5)


def test_serve_refuses_a_graph_or_a_job_that_the_model_does_not_use(sales, tmp_path):
    stored, graph = exports.read(sales[0] / "run"), {"graph": str(sales[0] / "graph")}
    assert ServedModel.of(replace(stored, given=graph), None).job == "graph"
    with pytest.raises(paceline.InputError, match="needs no job of yours"):
        ServedModel.of(replace(stored, given={"job": "layers.py"}), None)
    write(tmp_path / "rows.csv", ["label,x", *(f"{row % 2},{row}.5" for row in range(20))])
    paceline.train("linear", tmp_path / "rows.csv", out=tmp_path / "linear", quiet=True)
    for name in ("graph", "job"):
        with pytest.raises(paceline.InputError, match=f"--{name} does not apply to a linear model"):
            ServedModel.of(replace(exports.read(tmp_path / "linear"), given={name: "x"}), None)


def test_a_neighbours_type_follows_from_the_relations_that_can_reach_the_new_node(sales):
    def new(kind, **neighbour):
        return {"type": kind, "neighbours": [{"node": 1} | neighbour]}

    short = new("item", relation="buys"), new("user", relation="buys"), new("user", relation="user:follows:user")
    full = [new("item", relation="buys", type="user"), new("user", relation="buys", type="item")]
    full += [new("user", relation="follows", type="user")]
    found, expected, vague, untyped = answers(sales[0] / "run", short, full, new("user"), {"neighbours": []})
    assert found.tolist() == expected.tolist()
    assert 'Give its type, as in {"node": "1", "type": ' in str(vague)
    assert "a new node needs a type. Give it one of item, user." in str(untyped)


@pytest.mark.parametrize("first", ["user", "film"])
def test_of_a_relation_and_its_reverse_the_one_listed_first_is_predicted(tmp_path, first):
    ways = ["0,1,user:rates:film", "1,0,film:rates:user"][:: 1 if first == "user" else -1]
    write(tmp_path / "graph/nodes.csv", ["node,type", "1,film", "0,user"])
    write(tmp_path / "graph/edges.csv", ["source,target,type", *ways])
    about = opened(tmp_path / "graph", typed=True).about
    assert [about["relations"][number][0] for number in about["predicted"]] == [first]


def test_eval_warns_of_marked_links_that_training_may_have_seen_and_says_why_it_has_none(tmp_path):
    edges, _, _ = awkward(folder := tmp_path / "graph")
    train(folder, tmp_path / "run", task="link", link_split=(0, 0), steps=1)
    model = paceline.load(tmp_path / "run")
    with pytest.raises(paceline.InputError, match=r"has no held-out link.*--link-split"):
        model.evaluate(folder)
    with pytest.raises(paceline.InputError, match=r"row 1: 'x' is no node"):
        model.predict_pairs(folder, {"source": ["n1", "y"], "target": ["x", "n2"]})
    marked = [f"n{one},n{other},{'train' if one % 5 else 'test'}" for one, other in edges]
    write(folder / "edges.csv", ["source,target,split", *marked])
    with pytest.warns(UserWarning, match="marks its own splits, but the model began on a graph that marked none"):
        model.evaluate(folder)
    train(folder, tmp_path / "marked", task="link", steps=1)
    with warnings.catch_warnings(action="error"):
        model.predict_nodes(folder)
        paceline.load(tmp_path / "marked").evaluate(folder)


def test_a_warning_says_that_rows_labelled_0_are_links_too(tmp_path, capsys):
    write(tmp_path / "graph/edges.csv", ["source,target,label", "a,b,1", "b,c,0"])
    opened(tmp_path / "graph")
    assert "not used: label. Every row is a link" in capsys.readouterr().out


@pytest.mark.skipif(not (SHARED / "cora").is_dir(), reason="../shared/data is absent")
@pytest.mark.slow
def test_the_defaults_learn_coras_links_and_its_classes_with_gcn(tmp_path):
    given = {"quiet": True, "threads": 1}
    summary = paceline.train(
        "graph", SHARED / "cora", out=tmp_path / "links", task="link", link_split=(0.05, 0.1), **given
    )
    assert summary["test"]["auc"] >= 0.905
    runs = [
        paceline.train("graph", SHARED / "cora", out=tmp_path / str(n), model="gcn", seed=n, **given) for n in range(3)
    ]
    assert np.mean([each["test"]["accuracy"] for each in runs]) >= 0.81
