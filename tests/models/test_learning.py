"""What the model learns: against a plain PyTorch loop, and on real rows."""

import numpy as np
import pytest
import torch
from support import (
    SHARED,
    arrays,
    assert_close,
    assert_same_bits,
    needs_real_rows,
    parsed,
    row,
    state,
    synthetic_lines,
    train,
    write,
)

from paceline.data.scaling import Scaling
from paceline.embedding.table import HashTable, TableSpec
from paceline.errors import PacelineError
from paceline.trainer import checkpoints
from paceline.trainer.batch import RowGradients
from paceline.trainer.gradient_sums import GradientSum


def plain_loop(rows, run, optimizers, steps):
    """Train the run's initial model on unshuffled batches of 100, with autograd."""
    data, start = parsed(rows), checkpoints.pick(run, "step:0")
    ids, places = np.unique(data.ids, return_inverse=True)
    first_rows = HashTable(TableSpec(4, start.settings.embedding_init, start.features["table_key"]), 0).read(ids)
    table = torch.nn.Embedding.from_pretrained(torch.tensor(first_rows), freeze=False, sparse=True)
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    layers = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([linear(117, 24), linear(24, 16), linear(16, 1)])})
    layers.load_state_dict({name: torch.tensor(each) for name, each in arrays(run, "step:0").items() if "lay" in name})
    one, two, three = layers["layers"]
    network = torch.nn.Sequential(one, relu(), two, relu(), three)
    numbers = torch.tensor(Scaling(**start.features["scaling"]).apply(data.numbers))
    stepping = optimizers(table.parameters(), layers.parameters())
    for step in range(steps):
        batch = slice(100 * step, 100 * step + 100)
        inputs = torch.cat([table(torch.tensor(places[batch])).flatten(1), numbers[batch]], 1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            network(inputs)[:, 0], torch.tensor(data.labels[batch])
        )
        loss.backward()
        for optimizer in stepping:
            optimizer.step()
            optimizer.zero_grad()
    dense = {name: tensor.numpy() for name, tensor in layers.state_dict().items()}
    return dense | {"embedding.ids": ids, "embedding.rows": table.weight.detach().numpy()}


@pytest.mark.parametrize(
    "mode", [{}, {"exact": True}, {"threads": 2}, {"kernel": "blas"}, {"kernel": "torch"}], ids=str
)
def test_an_epoch_of_sgd_matches_a_plain_pytorch_loop(rows, tmp_path, mode):
    settings = {"optimizer": "sgd", "lr": 0.1, "shuffle": False} | mode
    train(rows, tmp_path, steps=0, **settings)
    train(rows, tmp_path, resume=True, **settings)
    expected = plain_loop(rows, tmp_path, lambda *groups: [torch.optim.SGD(each, 0.1) for each in groups], 11)
    assert_close(arrays(tmp_path), expected, 1e-6)


def test_bad_rows_keep_their_place_and_weigh_nothing(tmp_path):
    lines = synthetic_lines(120)
    marred = ["bad"] * 30 + lines[:60] + ["bad"] * 90 + ["bad", *lines[60:]]
    common = {"optimizer": "sgd", "shuffle": False, "bad_rows": "skip", "epochs": 2}
    train(write(tmp_path / "clean.tsv", lines), tmp_path / "clean", batch=60, **common)
    summary = train(write(tmp_path / "marred.tsv", marred), tmp_path / "marred", batch=90, **common)
    assert (summary["steps"], summary["rows"], summary["skipped_rows"]) == (6, 240, 121)
    assert_close(arrays(tmp_path / "marred"), arrays(tmp_path / "clean"), 1e-7)


def test_exact_bits_do_not_depend_on_threads(rows, tmp_path):
    for threads in (1, 3):
        train(rows, tmp_path / str(threads), exact=True, threads=threads)
    assert_same_bits(state(tmp_path / "3"), state(tmp_path / "1"))


@pytest.mark.parametrize("value", [2.0**20, -(2.0**40), np.inf, np.nan])
def test_fixed_point_sums_refuse_to_overflow(value):
    values = np.array([[1, value]], np.float32)
    with pytest.raises(PacelineError, match="exact_bits"):
        GradientSum("w", 30, None).add(values)
    with pytest.raises(PacelineError, match="exact_bits"):
        GradientSum("t", 30, (1, 2)).add(RowGradients(np.zeros(1, np.int64), values))


@pytest.mark.parametrize("exact", [False, True])
def test_divergence_is_an_error_and_is_never_saved(rows, tmp_path, exact):
    with pytest.raises(PacelineError, match=r"diverged.*--lr"):
        train(rows, tmp_path, optimizer="sgd", lr=1e30, checkpoint_every=1, exact=exact)
    assert all(np.isfinite(array).all() for array in state(tmp_path).values())


def test_the_best_epoch_is_the_final_model(tmp_path, unseen_rows):
    data = write(tmp_path / "rows", synthetic_lines(600))
    summary = train(data, tmp_path / "run", valid=unseen_rows, test=unseen_rows, epochs=12, lr=0.02)
    best = min(summary["epochs"], key=lambda epoch: epoch["valid"]["logloss"])
    assert best["epoch"] < 12
    assert summary["valid"] == summary["test"] == best["valid"]
    for choice in ("best", f"epoch:{best['epoch']}", f"step:{best['step']}"):
        assert_same_bits(arrays(tmp_path / "run", choice), arrays(tmp_path / "run"))


def test_holdout_takes_the_last_rows_and_never_trains_on_them(tmp_path):
    lines = synthetic_lines(500)
    held = train(write(tmp_path / "all", lines), tmp_path / "held", holdout=0.1)
    apart = train(write(tmp_path / "first", lines[:450]), tmp_path / "apart", valid=write(tmp_path / "v", lines[450:]))
    assert held["valid"] == apart["valid"]
    assert_same_bits(state(tmp_path / "held"), state(tmp_path / "apart"))


def test_a_single_row_trains(tmp_path):
    data = write(tmp_path / "rows", [row()])
    summary = train(data, tmp_path / "run", test=data, base={})
    assert summary["test"]["auc"] is None
    assert summary["test"]["logloss"] < np.log(2)


@pytest.mark.parametrize("optimizer", ["adam", "adagrad", "sgd"])
def test_each_optimiser_finds_the_planted_signal_at_its_default_rate(tmp_path, optimizer):
    data, test = write(tmp_path / "rows", synthetic_lines(10_000)), write(tmp_path / "t", synthetic_lines(4000, 1))
    assert train(data, tmp_path / "run", test=test, optimizer=optimizer, base={"hidden": 64})["test"]["auc"] > 0.66


@pytest.mark.heavy
@needs_real_rows
@pytest.mark.parametrize(("name", "data", "least"), [("criteo", "train", 0.715), ("criteo-narrow", "train.tsv", 0.728)])
def test_defaults_learn_real_rows(tmp_path, name, data, least):
    assert train(SHARED / name / data, tmp_path, test=SHARED / name / "test.tsv", base={})["test"]["auc"] >= least


@pytest.mark.slow
@needs_real_rows
def test_bfloat16_costs_little_auc(tmp_path):
    data, test = SHARED / "criteo" / "train", SHARED / "criteo" / "test.tsv"
    full, half = (train(data, tmp_path / each, test=test, precision=each, base={})["test"] for each in ("fp32", "bf16"))
    assert 0 < abs(full["auc"] - half["auc"]) <= 0.002


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_learns_what_the_cpu_does(rows, tmp_path):
    for device, shape in (("cpu", None), ("cuda", (2, 1))):
        train(rows, tmp_path / device, optimizer="sgd", lr=0.01, device=device, shape=shape)
    assert_close(arrays(tmp_path / "cuda"), arrays(tmp_path / "cpu"), 1e-5)


def test_fixed_point_rounds_to_the_nearest_and_ties_to_even():
    rng = np.random.default_rng(0)
    spread = rng.standard_normal(4000) * 2.0 ** rng.integers(-40, 14, 4000)
    values = np.concatenate([spread, np.arange(-8, 8) / 2.0**33]).astype(np.float32)
    total = GradientSum("weight", 32, None)
    total.add(values)
    np.testing.assert_array_equal(total.total, np.rint(values.astype(float) * 2.0**32).astype(np.int64))
