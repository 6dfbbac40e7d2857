"""DeepFM, DCNv2, lists, weights, dropout and the embeddings' penalty, against autograd and across clusters."""

import numpy as np
import pandas
import pytest
import torch
from support import SHARED, arrays, assert_close, assert_same_bits, needs_real_rows, state, train, write

import paceline
from paceline.embedding.table import HashTable
from paceline.kernels.keyed import key_for
from paceline.models.ctr.job import CtrJob
from paceline.models.layers.dropout import Dropout
from paceline.models.rows.row_files import open_rows
from paceline.trainer import checkpoints

MODELS = ["dnn", "deepfm", "dcn"]
REGULARISED = {"dropout": 0.25, "embedding_l2": 0.3, "weight": "w"}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("table") / "rows.csv"
    columns = {"label": rng.integers(2, size=300), "w": rng.integers(4, size=300), "x": rng.standard_normal(300)}
    columns |= {name: rng.choice([*"abcdefg", ""], 300) for name in ("site", "ad")}
    columns["tags"] = ["|".join(rng.choice([*"pqrs"], rng.integers(4))) for _ in range(300)]
    pandas.DataFrame(columns).to_csv(path, index=False)
    return path


def plain_loop(file, run, spool):
    """Train the run's initial model by SGD on unshuffled batches of 100, as the papers write it."""
    start = checkpoints.pick(run, "step:0")
    settings, job, records = (
        start.settings,
        CtrJob().model(start.settings, start.features),
        open_rows(start.settings, start.features, [str(file)], spool),
    )
    rows = job.parse(records, records.load(np.arange(3)), need_labels=True, skip_bad=False)
    first = arrays(run, "step:0") | {
        "embedding.rows": HashTable(job.spec.tables["embedding"], 0).read(rows.ids["embedding"])
    }
    weights = {name: torch.tensor(each, requires_grad=True) for name, each in first.items() if name != "embedding.ids"}

    def layer(name, inputs):
        return weights[f"{name}.weight"] @ inputs + weights[f"{name}.bias"]

    def loss(row):
        own = slice(rows.offsets[row], rows.offsets[row + 1])
        held = weights["embedding.rows"][rows.places[own]]
        terms = held * torch.tensor(rows.values[own])[:, None]
        pooled = torch.zeros(4, 4).index_add(0, torch.tensor(rows.fields[own]), terms[:, :4])
        inputs = hidden = crossed = torch.cat([pooled.flatten(), torch.tensor(rows.numbers[row])])
        dropout = Dropout(0.25, key_for(0, "dropout", row // 100), np.array([row % 100]))
        for number, width in enumerate(settings.hidden):
            hidden = layer(f"layers.{number}", hidden).relu() * torch.tensor(dropout.factors(number, width)[0])
        logit = layer("layers.2", hidden)[0]
        if settings.model == "deepfm":
            logit = logit + terms[:, 4].sum() + (terms[:, :4] @ terms[:, :4].T).triu(1).sum()
        if settings.model == "dcn":
            for number in range(2):
                crossed = inputs * layer(f"cross.{number}", crossed) + crossed
            logit = logit + layer("cross.2", crossed)[0]
        log_loss = torch.nn.functional.binary_cross_entropy_with_logits(logit, torch.tensor(rows.labels[row]))
        return float(rows.weights[row]) * (log_loss + 0.3 / 2 * held.square().sum())

    optimizer = torch.optim.SGD(weights.values(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        (sum(map(loss, range(100 * step, 100 * step + 100))) / 100).backward()
        optimizer.step()
    order, found = rows.ids["embedding"].argsort(), {name: each.detach().numpy() for name, each in weights.items()}
    return found | {"embedding.ids": rows.ids["embedding"][order], "embedding.rows": found["embedding.rows"][order]}


@pytest.mark.parametrize(
    ("model", "kernel"), [*((each, "native") for each in MODELS), ("dcn", "torch"), ("dcn", "blas")]
)
def test_each_model_matches_autograd(table, tmp_path, model, kernel):
    settings = {"model": model, "kernel": kernel, "optimizer": "sgd", "lr": 0.1, "shuffle": False} | REGULARISED
    train(table, tmp_path / "run", steps=0, **settings)
    train(table, tmp_path / "run", resume=True, **settings)
    assert_close(arrays(tmp_path / "run"), plain_loop(table, tmp_path / "run", tmp_path), 1e-6)


@pytest.mark.parametrize("model", MODELS[1:])
def test_a_cluster_gives_the_same_bits(table, tmp_path, model):
    for name, shape in (("one", None), ("many", (3, 2))):
        train(table, tmp_path / name, shape=shape, model=model, exact=True, epochs=2, **REGULARISED)
    assert_same_bits(state(tmp_path / "many"), state(tmp_path / "one"))


@pytest.mark.parametrize("form", ["{index}:1", "{field}:{value}:1"], ids=["libsvm", "libffm"])
def test_crosses_of_fields_are_learned_that_the_linear_model_cannot_see(tmp_path, form):
    rng = np.random.default_rng(0)
    values, traits = rng.integers(12, size=(9000, 4)), np.tile([-1, 1], 6)
    clicks = rng.random(9000) < 1 / (1 + np.exp(-2 * traits[values[:, 0]] * traits[values[:, 2]]))
    lines = [
        " ".join(
            [str(int(click)), *(form.format(index=12 * at + each, field=at, value=each) for at, each in enumerate(row))]
        )
        for click, row in zip(clicks, values, strict=True)
    ]
    rows, test = write(tmp_path / "rows", lines[:8000]), write(tmp_path / "test", lines[8000:])
    assert train(rows, tmp_path / "linear", base={"job": "linear"}, test=test)["test"]["auc"] < 0.56
    for model in MODELS[1:]:
        assert train(rows, tmp_path / model, model=model, test=test, lr=0.02, epochs=2)["test"]["auc"] > 0.85
    assert paceline.load(tmp_path / "dcn").arrays()["cross.0.weight"].shape == (16, 16)


@pytest.mark.heavy
@needs_real_rows
@pytest.mark.parametrize(("name", "label", "least"), [("clicks", "Label", 0.728), ("adult", "target", 0.91)])
@pytest.mark.slow
def test_real_tables_need_only_their_label_named(tmp_path, name, label, least):
    job = {"model": "deepfm"} if name == "clicks" else {"job": "linear"}
    summary = train(SHARED / name / "train.csv", tmp_path, base=job, label=label, test=SHARED / name / "test.csv")
    assert summary["test"]["auc"] >= least
