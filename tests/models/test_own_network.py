"""ctr with --model MODEL.py, and ONNX exports."""

import json
import runpy

import numpy as np
import onnx
import pytest
from shop import SEVERAL, TOWER, shop, stepped, trained
from support import ROOT, assert_same_bits, command, state, write

import paceline
from paceline import InputError
from paceline.models.layers.traced import Session
from paceline.serving import exporting, exports

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def run(shop_log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tower")
    given = SEVERAL | {"model": write(folder / "model.py", [TOWER]), "lr": 0.01, "exact": True, "grain": 8}
    trained("ctr", shop_log, folder / "run", **given, test=shop(300, seed=1))
    return folder / "run"


def onnx_outputs(run, out, rows):
    exporting.export(exports.read(run), out, onnx=True)
    onnx.checker.check_model(graph := onnx.load(out / "model.onnx"))
    outputs = Session(graph)(paceline.load(out).onnx_inputs(rows))
    return dict(zip((each.name for each in graph.graph.output), outputs, strict=True))


def assert_onnx_agrees(run, out):
    """Some of these items and users are new to the model."""
    rows = shop(300, seed=3, items=60)
    expected = paceline.load(run).predict_table(rows, probabilities=True)
    for label, found in onnx_outputs(run, out, rows).items():
        own = [expected[name].to_numpy() for name in expected.schema.names if name.startswith(f"{label}=")]
        np.testing.assert_allclose(found, np.stack(own, 1) if own else expected[label].to_numpy(), rtol=1e-5, atol=1e-5)
    return rows


@pytest.mark.heavy
def test_an_export_scores_without_the_file_as_the_module_did_in_training(run, tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.models.ctr.own_module.import_file", lambda *_: 1 / 0)
    monkeypatch.setattr("paceline.models.ctr.own_module._factory", lambda *_: 1 / 0)
    assert_onnx_agrees(run, tmp_path / "export")
    assert str(run.parent).encode() not in b"".join(each.read_bytes() for each in (tmp_path / "export").iterdir())
    expected = json.loads((run / "summary.json").read_text())["test"]
    found = paceline.load(tmp_path / "export").evaluate(shop(300, seed=1))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert found["labels"]["clicked"]["auc"] > 0.8


@pytest.mark.heavy
def test_a_changed_file_is_refused_and_a_moved_one_goes_on(run, shop_log, tmp_path):
    with pytest.raises(InputError, match="no longer the network"):
        trained(
            "ctr", shop_log, tmp_path / "a", from_=run, model=write(tmp_path / "a.py", [TOWER.replace("Tanh", "ReLU")])
        )
    moved = trained("ctr", shop_log, tmp_path / "b", from_=run, model=write(tmp_path / "b.py", [TOWER]), steps=0)
    assert_same_bits(moved.arrays(), paceline.load(run).arrays())


@slow
def test_dropout_and_slices_give_the_bits_of_one_process_on_a_cluster(run, shop_log, tmp_path):
    given = SEVERAL | {"model": run.parent / "model.py", "lr": 0.01, "exact": True, "grain": 8}
    trained("ctr", shop_log, tmp_path / "cluster", **given, workers=2)
    assert_same_bits(state(tmp_path / "cluster"), state(run))
    plain = given | {"model": write(tmp_path / "plain.py", [TOWER.replace("0.1", "0.0")])}
    one, other = (
        stepped("ctr", shop_log, tmp_path / str(at), [0, 1], **each) for at, each in enumerate((given, plain))
    )
    assert not np.array_equal(one["tower.layers.0.weight"], other["tower.layers.0.weight"])


@slow
def test_a_tower_gains_a_feature_with_no_effect_or_is_refused(shop_log, tmp_path):
    for name, source in (
        ("plain", TOWER),
        ("mean", TOWER.replace("embeddings.flatten(1)", "(embeddings - embeddings.mean(1, True)).flatten(1)")),
    ):
        earlier = trained(
            "ctr", shop_log, tmp_path / name, model=write(tmp_path / f"{name}.py", [source]), ignore=["country"]
        )
        if name == "plain":
            later = trained(
                "ctr",
                shop_log,
                tmp_path / "later",
                from_=tmp_path / name,
                add="country",
                label="clicked,chance",
                steps=0,
            )
            np.testing.assert_allclose(later.predict(shop_log)["clicked"], earlier.predict(shop_log), atol=1e-6)
    with pytest.raises(InputError, match="cannot change this module's features"):
        trained("ctr", shop_log, tmp_path / "refused", from_=tmp_path / "mean", add="country")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("nn.Tanh()", "nn.BatchNorm1d(8)"), "Use nn.LayerNorm"),
        (("* self.gain", "* torch.rand(1)"), "draws random numbers"),
        (("* self.gain", "- numbers.mean()"), "depends on other rows"),
        (("* self.gain", "* self.gain.add_(1)"), "changes its buffer gain"),
        (("8, shape.outputs", "8, 3"), r"returned the shape \(9, 3\)"),
        (("def model", "def make"), "has no function `model`"),
        pytest.param(
            ("* self.gain", "* (1 if numbers.abs().sum() >= 0 else 2)"), "cannot be stored as an ONNX graph", marks=slow
        ),
    ],
)
def test_a_network_that_would_break_the_promise_is_refused_before_training(shop_log, tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        trained("ctr", shop_log, tmp_path / "run", model=write(tmp_path / "model.py", [TOWER.replace(*change)]))
    assert not (tmp_path / "run").exists()


def test_a_graph_that_would_read_another_file_is_refused():
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g () => (float[1] y) <float[1] w = {1}> {y = Identity(w)}'
    )
    assert Session(graph)([])[0] == [1]
    graph.graph.initializer[0].external_data.add(key="location", value="secret")
    with pytest.raises(InputError, match="outside itself"):
        Session(graph)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("ctr", SEVERAL | {"model": "din", "sequence": "history:item"}),
        pytest.param("ctr", {"model": "deepfm", "negative_rate": 0.3}, marks=slow),
        pytest.param("ctr", SEVERAL | {"model": "mmoe"}, marks=slow),
        pytest.param("ctr", {"model": "dcn", "label": "stars", "task": "regression"}, marks=slow),
        pytest.param("linear", SEVERAL | {"cross": "user:tags,price:country:item"}, marks=slow),
        pytest.param("linear", {"cross": "all"}, marks=slow),
    ],
    ids=str,
)
def test_onnx_runtime_gives_the_models_predictions_and_the_example_its_inputs(shop_log, tmp_path, job, settings):
    model = trained(job, shop_log, tmp_path / "run", **settings, epochs=1)
    rows = assert_onnx_agrees(tmp_path / "run", tmp_path / "export")
    described = json.loads((tmp_path / "export/inputs.json").read_text())
    records = [
        *rows.to_pylist(),
        {"user": None, "item": "i1", "tags": None, "price": None, "history": [], "country": "NO"},
    ]
    made = runpy.run_path(str(ROOT / "examples/onnx_inputs.py"))["inputs"](described, records)
    session = Session(onnx.load(tmp_path / "export/model.onnx"))
    for found, expected in zip(session(made), session(model.onnx_inputs(records)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@slow
def test_the_command_exports_a_query_tower_and_replaces_it(shop_log, tmp_path):
    model, rows = trained("retrieval", shop_log, tmp_path / "run"), shop(50, seed=3)
    expected = np.stack(model.predict_table(rows, embeddings=True)["embedding"].to_numpy())
    np.testing.assert_allclose(onnx_outputs(tmp_path / "run", tmp_path / "export", rows)["vector"], expected, atol=1e-5)
    command("export", tmp_path / "run", tmp_path / "export")
    assert not (tmp_path / "export/model.onnx").exists()
    assert not command("export", tmp_path / "run", tmp_path / "export", "--onnx").stderr
    assert (tmp_path / "export/model.onnx").exists()
