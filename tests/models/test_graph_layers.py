"""GCN, GAT, weights, types and a user's own layers, against PyTorch Geometric on the whole graph."""

import numpy as np
import pytest
import torch
from graphs import awkward, shop, train
from sklearn.metrics import f1_score
from support import arrays, assert_close, write
from torch_geometric import nn as geometric

import paceline
from paceline.data.graph.importing import open_graph
from paceline.data.graph.options import GraphOptions

PLAIN = {"optimizer": "sgd", "lr": 1, "dropout": 0, "input_dropout": 0, "weight_decay": 0, "fanouts": (-1, -1)}
TRAINED = np.arange(120) % 5 < 3


def first_step(folder, run, **settings):
    """Return the first values, and the gradient of one step on all training nodes."""
    for steps in (0, 1):
        train(folder, run, batch=1000, steps=steps, resume=steps > 0, **PLAIN | settings)
    before, after = arrays(run, "step:0"), arrays(run, "step:1")
    return before, {name: before[name] - after[name] for name in before if not name.startswith("embedding")}


def assert_same_step(module, logits, labels, gradients):
    torch.nn.functional.cross_entropy(logits, torch.as_tensor(labels)).backward()
    expected = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in module.named_parameters()}
    assert max(each.abs().max() for each in expected.values()) > 1e-3
    assert_close(gradients, {name: each.numpy() for name, each in expected.items()}, 1e-6)


def weighted(folder, edges):
    weights = np.random.default_rng(1).uniform(0.1, 3, len(edges)).round(2).astype(np.float32)
    write(
        folder / "edges.csv", ["source,target,w", *(f"n{a},n{b},{w}" for (a, b), w in zip(edges, weights, strict=True))]
    )
    return torch.from_numpy(weights)


def layers_file(folder, *layers):
    made = ", ".join(
        each.format(*widths) for each, widths in zip(layers, [("s.inputs", 12), (12, "s.outputs")], strict=False)
    )
    return write(
        folder / "layers.py",
        [
            "from torch_geometric.nn.conv import *\nfrom torch_geometric.nn import GCN",
            OWN,
            f"def model(s):\n    return [{made}]",
        ],
    )


OWN = """
import torch
class Residual(torch.nn.Module):
    def __init__(self, inputs, outputs, norm=torch.nn.LayerNorm):
        super().__init__()
        self.conv, self.skip, self.norm = GCNConv(inputs, outputs), torch.nn.Linear(inputs, outputs), norm(outputs)
    def forward(self, x, edge_index, edge_weight=None):
        return self.norm(self.conv(x, edge_index, edge_weight) + self.skip(x))
"""


class Stacked(torch.nn.Module):
    def __init__(self, convs, values):
        super().__init__()
        self.convs = torch.nn.ModuleList(convs)
        self.load_state_dict({name: torch.from_numpy(each) for name, each in values.items()}, strict=False)

    def forward(self, x, *edges):
        return self.convs[1](self.convs[0](x, *edges).relu(), *edges)


@pytest.mark.parametrize(
    ("model", "is_sparse", "is_weighted"),
    [("gcn", False, False), ("gcn", True, True), ("gat", False, False), ("gat", True, False)],
)
def test_outputs_and_gradients_equal_pytorch_geometrics(tmp_path, model, is_sparse, is_weighted):
    edges, features, labels = awkward(tmp_path / "graph", is_sparse=is_sparse)
    inputs = [torch.from_numpy(features), torch.from_numpy(edges.T.copy())]
    inputs += [weighted(tmp_path / "graph", edges)] if is_weighted else []
    more = {"edge_weight": "w"} if is_weighted else {}
    values, gradients = first_step(tmp_path / "graph", tmp_path / "run", model=model, **more)
    peer = geometric.GCN(9, 12, 2, 3) if model == "gcn" else geometric.GAT(9, 12, 2, 3, heads=4)
    peer.load_state_dict({name: torch.from_numpy(each) for name, each in values.items()})
    logits = peer(*inputs)
    assert_same_step(peer, logits[TRAINED], labels[TRAINED], gradients)
    found = paceline.load(tmp_path / "run", "step:0").predict_nodes(tmp_path / "graph")
    np.testing.assert_allclose(found["probability"], logits.softmax(1).max(1).values.detach(), atol=1e-6)


@pytest.mark.parametrize("model", ["sage", "gat"])
def test_an_edge_of_weight_two_counts_as_two_edges(tmp_path, model):
    edges, features, labels = awkward(tmp_path / "graph")
    counts = np.arange(len(edges)) % 3 + 1
    write(tmp_path / "graph/edges.csv", ["source,target,w", *(f"n{a},n{b},1" for a, b in edges.repeat(counts, axis=0))])
    values, gradients = first_step(tmp_path / "graph", tmp_path / "run", model=model, edge_weight="w")
    peer = geometric.GraphSAGE(9, 12, 2, 3) if model == "sage" else geometric.GAT(9, 12, 2, 3, heads=4)
    peer.load_state_dict({name: torch.from_numpy(each) for name, each in values.items()})
    logits = peer(torch.from_numpy(features), torch.from_numpy(edges.repeat(counts, axis=0).T.copy()))
    assert_same_step(peer, logits[TRAINED], labels[TRAINED], gradients)


def test_each_relation_has_its_own_weights_and_each_featureless_node_its_embedding(tmp_path):
    edges = shop(tmp_path / "graph")
    values, gradients = first_step(
        tmp_path / "graph", tmp_path / "run", typed=True, symmetric=True, embedding_dim=6, model="sage"
    )
    graph = open_graph([tmp_path / "graph"], tmp_path, GraphOptions(typed=True, symmetric=True), print)
    learned = arrays(tmp_path / "run", "step:1")
    assert learned["embedding.ids"].tolist() == sorted(graph.keys[:30].tolist())  # the users'
    rows = paceline.load(tmp_path / "run", "step:0")._scorer.inference().look_up(graph.keys[:30].copy())
    rows, peer = torch.tensor(rows, requires_grad=True), torch.nn.Module()
    peer.inputs = torch.nn.ModuleList(torch.nn.Linear(graph.width, 6) for _ in ("item", "user"))
    relations = [*map(tuple, graph.about["relations"])]
    convs = [[geometric.SAGEConv(*widths) for _ in relations] for widths in ((6, 12), (12, 3))]
    peer.convs = torch.nn.ModuleList(map(torch.nn.ModuleList, convs))
    peer.load_state_dict({name: torch.from_numpy(values[name]) for name in gradients})
    pairs = {each: set() for each in relations}
    for source_type, source, name, target_type, target, _ in edges:
        pairs[source_type, name, target_type].add((source, target))
        pairs[target_type, name, source_type].add((target, source))
    features = torch.from_numpy(graph.features(np.arange(60)))
    x = {"user": peer.inputs[1](features[:30]) + rows, "item": peer.inputs[0](features[30:])}
    for number, layer in enumerate(convs):
        hetero = geometric.HeteroConv(dict(zip(relations, layer, strict=True)), aggr="mean")
        x = hetero(x, {each: torch.tensor(sorted(pairs[each])).T for each in relations})
        x = x if number else {kind: each.relu() for kind, each in x.items()}
    assert_same_step(peer, x["user"], np.arange(30) % 3, gradients)
    np.testing.assert_allclose(
        learned["embedding.rows"], (rows - rows.grad).detach()[graph.keys[:30].argsort()], atol=1e-6
    )


@pytest.mark.parametrize(
    ("layers", "is_weighted"),
    [
        (["SAGEConv(-1, {1})", "GCNConv({}, {}, improved=True)"], False),
        (["GATv2Conv({}, {}, heads=2, concat=False)", "GINConv(torch.nn.Linear({}, {}))"], False),
        (["GCNConv({}, {})", "Residual({}, {})"], True),
        pytest.param(["GraphConv({}, {})", "GATConv({}, {}, edge_dim=1)"], True, marks=pytest.mark.slow),
        pytest.param(["TransformerConv({}, {})", "SGConv({}, {})"], False, marks=pytest.mark.slow),
        pytest.param(["EdgeConv(torch.nn.Linear(2 * {}, {}))", "ARMAConv({}, {})"], False, marks=pytest.mark.slow),
        pytest.param(["ResGatedGraphConv({}, {})", "GENConv({}, {}, norm='layer')"], False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_users_layers_give_what_they_do_on_the_whole_graph(tmp_path, monkeypatch, layers, is_weighted):
    monkeypatch.setattr("paceline.models.graph.own_layers._PART_EDGES", 100)
    edges, features, labels = awkward(tmp_path / "graph", is_sparse=is_weighted)
    inputs = [torch.from_numpy(features), torch.from_numpy(edges.T.copy())]
    inputs += [weighted(tmp_path / "graph", edges)] if is_weighted else []
    file, more, made = layers_file(tmp_path, *layers), {"edge_weight": "w"} if is_weighted else {}, {}
    values, gradients = first_step(tmp_path / "graph", tmp_path / "run", model=str(file), **more)
    exec(file.read_text(), made)
    peer = Stacked(made["model"](type("Shape", (), {"inputs": 9, "outputs": 3})), values)
    logits = peer(*inputs)
    assert_same_step(peer, logits[TRAINED], labels[TRAINED], gradients)
    with pytest.raises(paceline.InputError, match=r"Give --job layers\.py"):
        paceline.load(tmp_path / "run").predict(tmp_path / "graph")
    found = paceline.load(tmp_path / "run", "step:0", job=file).predict_nodes(tmp_path / "graph")
    np.testing.assert_allclose(found["probability"], logits.softmax(1).max(1).values.detach(), atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "gcn", "task": "link"},
        {"model": "gat", "typed": True, "edge_weight": "w"},
        {"model": ["GCNConv({}, {})", "SAGEConv({}, {})"], "task": "link", "typed": True},
        {"model": ["RGCNConv({}, {}, s.relations)"] * 2, "typed": True, "symmetric": True},
    ],
    ids=str,
)
def test_under_sampling_the_gradient_does_not_depend_on_which_rows_are_computed_together(tmp_path, settings):
    (shop if "typed" in settings else awkward)(tmp_path / "graph")
    if isinstance(settings["model"], list):
        settings = settings | {"model": str(layers_file(tmp_path, *settings["model"]))}
    settings = settings | {
        "optimizer": "sgd",
        "lr": 0.1,
        "steps": 2,
        "batch": 12,
        "fanouts": (2, 2),
        "input_dropout": 0.1,
    }
    train(tmp_path / "graph", tmp_path / "whole", **settings)
    train(tmp_path / "graph", tmp_path / "grains", exact=True, grain=5, **settings)
    assert_close(arrays(tmp_path / "grains", "last"), arrays(tmp_path / "whole", "last"), 2e-6)


def test_the_quick_way_for_gcnconv_learns_what_the_way_of_a_gpu_does_under_sampling(tmp_path, monkeypatch):
    shop(tmp_path / "graph")
    file = layers_file(tmp_path, "GCNConv({}, {})", "GCNConv({}, {})")
    settings = {
        "model": str(file),
        "typed": True,
        "edge_weight": "w",
        "symmetric": True,
        "optimizer": "sgd",
        "steps": 2,
    }
    train(tmp_path / "graph", tmp_path / "quick", fanouts=(2, 2), **settings)
    monkeypatch.setattr("paceline.models.graph.own_layers._normalised_for", None)
    train(tmp_path / "graph", tmp_path / "general", fanouts=(2, 2), **settings)
    assert_close(arrays(tmp_path / "quick"), arrays(tmp_path / "general"), 1e-6)


@pytest.mark.parametrize(
    ("layers", "settings", "said"),
    [
        (["GATConv({}, {}, dropout=0.6)", "GCNConv({}, {})"], {}, "Layer 1 of layers.py, GATConv, draws random"),
        (["GCNConv({}, {})", "Residual({}, {}, torch.nn.BatchNorm1d)"], {}, "Layer 2 .* takes a batch's statistics"),
        (["TAGConv({}, {}, K=2)", "GCNConv({}, {})"], {}, "TAGConv, gives other outputs .* must take one hop"),
        (["SGConv({}, {}, cached=True)", "GCNConv({}, {})"], {}, "leave cached=True out"),
        (["SAGEConv({}, {})"] * 2, {"edge_weight": "w"}, "would drop the edges' weights"),
        (["GATConv({}, {})"] * 2, {"edge_weight": "w"}, "ignores the edges' weights"),
        (["GCN(9, 12, 2, 3)"], {}, "must return a list of 2 layers"),
        (["GCNConv({}, {})", "GCNConv({}, 5)"], {}, "gives 5 values for a node, and 3 are needed"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_layers_that_would_go_silently_wrong_on_a_sample_are_refused(tmp_path, layers, settings, said):
    weighted(tmp_path / "graph", awkward(tmp_path / "graph")[0])
    with pytest.raises(paceline.InputError, match=said):
        train(tmp_path / "graph", tmp_path / "run", model=str(layers_file(tmp_path, *layers)), **settings)
    assert not (tmp_path / "run").exists()


def test_numbers_and_sets_of_classes_are_learned_and_measured_as_such(tmp_path):
    _, features, _ = awkward(folder := tmp_path / "graph", 300)
    tested, splits = np.arange(300) % 5 == 4, ["train", "train", "train", "valid", "test"]
    numbers, flags = (5000 + 300 * features[:, 0]).round(2), features[:, :2] > 0.3
    sets = ["|".join(np.array(["a", "b"])[each]) or "|" for each in flags]
    found = {}
    for task, labels in {"regression": numbers, "multilabel": sets}.items():
        write(folder / "nodes.csv", ["node,label,split", *(f"n{n},{labels[n]},{splits[n % 5]}" for n in range(300))])
        summary, model = train(folder, tmp_path / task, epochs=6, lr=0.03, fanouts=2), paceline.load(tmp_path / task)
        assert model.evaluate(folder) == summary["test"] | {"split": "test"}
        found[task] = summary, model.predict_nodes(folder)
    summary, nodes = found["regression"]
    assert summary["valid"]["rmse"] == min(epoch["valid"]["rmse"] for epoch in summary["epochs"])
    assert summary["test"]["rmse"] == pytest.approx(
        np.sqrt(np.mean((nodes["prediction"] - numbers)[tested] ** 2)), 1e-4
    )
    assert summary["test"]["rmse"] < 0.3 * numbers.std()
    summary, nodes = found["multilabel"]
    said = np.stack([nodes["probability_a"], nodes["probability_b"]], axis=1) > 0.5
    assert [set(each.split("|")) - {""} for each in nodes["prediction"]] == [{*np.array(["a", "b"])[e]} for e in said]
    assert summary["test"]["f1"] == pytest.approx(f1_score(flags[tested], said[tested], average="micro"))
    assert summary["test"]["auc"] > 0.9
