"""GraphSAGE in one process, against PyTorch Geometric and plain loops."""

import csv
import json
from collections import Counter

import numpy as np
import pytest
import torch
from graphs import awkward, said, train
from sklearn.metrics import roc_auc_score
from support import SHARED, arrays, assert_close, assert_same_bits, state, write
from torch_geometric.nn import GraphSAGE

import paceline
from paceline.data.graph.importing import open_graph
from paceline.data.graph.options import GraphOptions
from paceline.data.graph.sampling import Block, neighbours_of
from paceline.kernels.keyed import key_for
from paceline.models.graph import inference, kernels
from paceline.models.layers.dropout import drop

PLAIN = {"optimizer": "sgd", "lr": 1, "dropout": 0, "input_dropout": 0, "weight_decay": 0, "fanouts": (-1, -1)}


def peer(run, checkpoint=None, **options):
    model = GraphSAGE(9, 12, 2, 3, **options)
    model.load_state_dict({name: torch.from_numpy(each) for name, each in arrays(run, checkpoint).items()})
    return model


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"kernel": "torch"}, {}),
        ({"aggregator": "meanpool"}, {"project": True}),
        ({"aggregator": "maxpool"}, {"project": True, "aggr": "max"}),
        ({"aggregator": "lstm"}, {"aggr": "lstm"}),
    ],
    ids=str,
)
def test_outputs_and_gradients_equal_pytorch_geometrics(tmp_path, monkeypatch, settings, options, is_sparse):
    edges, features, labels = awkward(tmp_path / "graph", is_sparse=is_sparse)
    if "lstm" in options.values():  # The peer pads to the largest degree, so there all must have the same.
        edges = np.array(
            [(source, node) for node in range(120) for source in sorted([(node + 1) % 120, (node + 7) % 120])]
        )
        write(tmp_path / "graph/edges.csv", ["source,target", *(f"n{one},n{other}" for one, other in edges)])
    for steps in (0, 1):
        train(tmp_path / "graph", tmp_path / "run", batch=72, steps=steps, resume=steps > 0, **PLAIN, **settings)
    model, trained = peer(tmp_path / "run", "step:0", **options), np.arange(120) % 5 < 3
    inputs = torch.from_numpy(features), torch.from_numpy(edges.T.copy())
    logits = model(*inputs)
    torch.nn.functional.cross_entropy(logits[trained], torch.from_numpy(labels[trained])).backward()
    before, after = arrays(tmp_path / "run", "step:0"), arrays(tmp_path / "run", "step:1")
    gradients = {name: each.grad.numpy() for name, each in model.named_parameters()}
    assert min(np.abs(each).max() for each in gradients.values()) > 2e-5
    assert_close({name: before[name] - after[name] for name in before}, gradients, 3e-7)
    monkeypatch.setattr(inference, "_CHUNK_VALUES", 2000)
    found = paceline.load(tmp_path / "run", "step:0").predict_nodes(tmp_path / "graph", embeddings=True)
    np.testing.assert_allclose(found["probability"], logits.softmax(1).max(1).values.detach(), atol=1e-6)
    np.testing.assert_allclose(found["embedding"], model.convs[0](*inputs).relu().detach(), atol=2e-6)
    assert found["prediction"].tolist() == ["abc"[each] for each in logits.argmax(1)]


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("more", [{"input_dropout": 0.3, "fanouts": (3, 2, 2)}, {"input_dropout": 0}], ids=str)
def test_the_written_out_backward_pass_equals_autograd_under_sampling_and_dropout(tmp_path, is_sparse, more):
    awkward(tmp_path / "graph", is_sparse=is_sparse)
    for kernel in ("native", "torch"):
        train(tmp_path / "graph", tmp_path / kernel, kernel=kernel, optimizer="sgd", class_weights="1,2,5", **more)
    assert_close(arrays(tmp_path / "native", "last"), arrays(tmp_path / "torch", "last"), 1e-6)


def test_an_lstm_reads_each_nodes_own_neighbours_whatever_the_others_degrees(tmp_path):
    edges, features, _ = awkward(tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "run", aggregator="lstm", steps=2)
    layer, inputs = peer(tmp_path / "run", aggr="lstm").convs[0], torch.from_numpy(features)
    found = paceline.load(tmp_path / "run").predict_nodes(tmp_path / "graph", embeddings=True)["embedding"]
    for node in range(120):
        sources = edges[edges[:, 1] == node, 0]
        last = layer.aggr_module.lstm(inputs[None, sources])[0][0, -1] if len(sources) else torch.zeros(9)
        np.testing.assert_allclose(
            found[node], (layer.lin_l(last) + layer.lin_r(inputs[node])).relu().detach(), atol=1e-5
        )


def test_weight_decay_is_added_once_to_the_mean_gradient(tmp_path):
    awkward(tmp_path / "graph")
    for name, more in {"first": {"steps": 0}, "plain": {}, "decayed": {"weight_decay": 0.01, "self_decay": 5}}.items():
        train(tmp_path / "graph", tmp_path / name, **PLAIN | {"steps": 1} | more)
    first, plain = arrays(tmp_path / "first"), arrays(tmp_path / "plain")
    expected = {name: plain[name] - (0.05 if "lin_r" in name else 0.01) * first[name] for name in first}
    assert_close(arrays(tmp_path / "decayed"), expected, 1e-6)


def test_a_draw_is_uniform_without_repeats_and_depends_only_on_the_key_and_the_node(tmp_path):
    edges, _, _ = awkward(tmp_path / "graph")
    graph, nodes = open_graph([tmp_path / "graph"], tmp_path, GraphOptions(), print), np.arange(120)
    hub, seen = edges[edges[:, 1] == 0, 0], Counter()
    for step in range(600):
        seen.update(neighbours_of(graph, nodes[:1], 10, key_for(step))[1].tolist())
    assert sorted(seen) == hub.tolist()
    assert np.abs(np.array(list(seen.values())) - 6000 / len(hub)).max() < 4 * (6000 / len(hub)) ** 0.5
    offsets, drawn = neighbours_of(graph, nodes, 3, key_for(1))
    for node in nodes:
        own, every = drawn[offsets[node] : offsets[node + 1]].tolist(), edges[edges[:, 1] == node, 0]
        assert len(set(own)) == len(own) == min(3, len(every))
        assert set(own) <= set(every)
        assert own == neighbours_of(graph, nodes[node : node + 1], 3, key_for(1))[1].tolist()


def test_dropout_is_keyed_by_node_and_keeps_the_mean():
    values, again = np.ones((400, 100), np.float32), np.ones((2, 100), np.float32)
    drop(values, np.arange(400), key_for(0), 0.3)
    drop(again, np.array([17, 3]), key_for(0), 0.3)
    np.testing.assert_array_equal(again, values[[17, 3]])
    assert abs((values == 0).mean() - 0.3) < 0.01
    assert abs(values.mean() - 1) < 0.02
    assert np.abs(np.corrcoef(values.T) - np.eye(100)).max() < 0.25


def test_every_finite_half_precision_number_is_widened_exactly():
    halves = np.arange(2**16, dtype=np.uint16)
    halves = halves[np.isfinite(halves.view(np.float16))].reshape(1, -1)
    found = kernels.joined((halves, halves), np.zeros(1, np.int64), Block(np.array([0, 1]), np.zeros(1, np.int64)))
    np.testing.assert_array_equal(found, np.tile(halves.view(np.float16).astype(np.float32), 2))


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
def test_normalised_and_halved_features_equal_ones_that_were_stored_so(tmp_path, is_sparse):
    _, features, _ = awkward(tmp_path / "raw", is_sparse=is_sparse)
    awkward(tmp_path / "ready")
    trained = features[np.arange(120) % 5 < 3].astype(np.float64)
    lengths = np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-30)
    scaled = features / lengths if is_sparse else (features - trained.mean(0)) / trained.std(0)
    np.save(tmp_path / "ready/features.npy", scaled.astype(np.float16))
    train(tmp_path / "raw", tmp_path / "a", normalize=True, half_features=True, optimizer="sgd", input_dropout=0.2)
    train(tmp_path / "ready", tmp_path / "b", optimizer="sgd", input_dropout=0.2)
    assert_close(arrays(tmp_path / "a", "last"), arrays(tmp_path / "b", "last"), 1e-5)
    found = [
        paceline.load(tmp_path / run).predict_nodes(tmp_path / data) for run, data in (("a", "raw"), ("b", "ready"))
    ]
    np.testing.assert_allclose(found[0]["probability"], found[1]["probability"], atol=1e-4)


def test_exact_gives_the_same_bits_on_more_threads_without_prefetch_and_after_a_stop(tmp_path):
    awkward(tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "a", exact=True)
    train(tmp_path / "graph", tmp_path / "b", exact=True, steps=1, threads=2)
    train(tmp_path / "graph", tmp_path / "b", resume=True, prefetch=False)
    assert_same_bits(state(tmp_path / "b"), state(tmp_path / "a"))


def test_rare_labels_are_judged_by_auc_and_found_with_class_weights(tmp_path):
    random = np.random.default_rng(0)
    fraud, splits = random.random(1500) < 0.04, ["train", "valid", "test"]
    rows = [
        f"{n},{'fraud' if fraud[n] else 'ok'},{splits[n % 3]},{random.normal() + 1.5 * fraud[n]}" for n in range(1500)
    ]
    write(tmp_path / "graph/nodes.csv", ["node,label,split,amount", *rows])
    write(tmp_path / "graph/edges.csv", ["source,target"])
    tested, recalls = np.arange(1500) % 3 == 2, []
    for weights in ("none", "balanced"):
        summary = train(tmp_path / "graph", tmp_path / weights, class_weights=weights, epochs=6, lr=0.02)
        assert summary["valid"]["auc"] == max(epoch["valid"]["auc"] for epoch in summary["epochs"])
        found = paceline.load(tmp_path / weights).predict_nodes(tmp_path / "graph")
        assert summary["test"]["auc"] == pytest.approx(roc_auc_score(fraud[tested], found["probability"][tested]))
        assert summary["test"]["observed_rate"] == pytest.approx(fraud[tested].mean())
        assert summary["test"]["predicted_rate"] == pytest.approx(found["probability"][tested].mean())
        assert paceline.load(tmp_path / weights).evaluate(tmp_path / "graph") == summary["test"] | {"split": "test"}
        recalls.append((found["prediction"][fraud] == "fraud").mean())
    assert recalls[0] < 0.3 < 0.6 < recalls[1]


def test_the_command_scores_nodes_that_training_never_saw_under_their_own_ids(tmp_path):
    awkward(tmp_path / "graph")
    summary, (_, features, _) = train(tmp_path / "graph", tmp_path / "run", epochs=5), awkward(tmp_path / "graph")
    assert summary["valid"]["accuracy"] == max(epoch["valid"]["accuracy"] for epoch in summary["epochs"])
    figures = json.loads(said("eval", tmp_path / "run", tmp_path / "graph", "--json")[0])
    assert figures == summary["test"] | {"split": "test"}
    ids = ["007", 'a,"b"', "=1+1", "@handle"]
    write(tmp_path / "new/nodes.csv", ["node", "007", '"a,""b"""', "=1+1", "@handle"])
    write(tmp_path / "new/edges.csv", ["source,target"])
    np.save(tmp_path / "new/features.npy", features[-4:])  # those of isolated nodes
    header, *rows = csv.reader(said("predict", tmp_path / "run", tmp_path / "new", "--embeddings"))
    assert header[:4] == ["node", "prediction", "probability", "embedding_0"]
    assert [row[0] for row in rows] == [each.replace("=", "'=") for each in ids]
    known = paceline.load(tmp_path / "run").predict_nodes(tmp_path / "graph", embeddings=True)
    assert [row[1] for row in rows] == known["prediction"][-4:].tolist()
    np.testing.assert_array_equal(np.array([row[3:] for row in rows], np.float32), known["embedding"][-4:])
    np.save(tmp_path / "new/features.npy", features[-4:, :5])
    with pytest.raises(paceline.InputError, match=r"5 features in a file, but the model was trained on 9"):
        paceline.load(tmp_path / "run").predict(tmp_path / "new")


@pytest.mark.skipif(not (SHARED / "cora").is_dir(), reason="../shared/data is absent")
@pytest.mark.slow
def test_the_defaults_learn_cora(tmp_path):
    runs = [
        paceline.train("graph", SHARED / "cora", out=tmp_path / str(n), seed=n, quiet=True, threads=1) for n in range(3)
    ]
    assert np.mean([each["test"]["accuracy"] for each in runs]) >= 0.80


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
@pytest.mark.parametrize("aggregator", ["mean", "meanpool", "maxpool", "lstm"])
def test_a_gpu_learns_what_the_cpu_does(tmp_path, aggregator):
    awkward(tmp_path / "graph")
    for device in ("cpu", "cuda"):
        train(tmp_path / "graph", tmp_path / device, device=device, aggregator=aggregator, optimizer="sgd")
    assert_close(arrays(tmp_path / "cuda", "last"), arrays(tmp_path / "cpu", "last"), 1e-4)
