"""The bfloat16 kernel for AMX, against the same roundings in plain arithmetic."""

import numpy as np
import pandas
import pytest
import torch
from plain import gap
from support import arrays, assert_same_bits, state, train

import paceline
from paceline.errors import InputError
from paceline.kernels import amx
from paceline.models.layers import choice
from paceline.trainer import checkpoints

needs_amx = pytest.mark.skipif(not amx.enable(), reason="needs a processor with AMX")


def rounded(values):
    return torch.tensor(np.asarray(values, np.float32)).bfloat16().double().numpy()


def values_of(matrix):
    rows, columns = matrix.shape
    whole = (matrix.bits.astype(np.uint32) << 16).view(np.float32)
    assert not whole[rows:].any()
    assert not whole[:, columns:].any()
    return whole[:rows, :columns]


@needs_amx
@pytest.mark.parametrize("seed", range(40))
def test_each_product_is_that_of_its_rounded_operands(seed):
    """Whole numbers make every sum exact in any order, so the values must be equal."""
    rng, kernel = np.random.default_rng(seed), choice.make_kernel("amx")
    rows = rng.choice([1, 15, 32, 33, 512, 513, 1100])
    width, outputs = rng.choice([1, 2, 16, 17, 31, 32, 33, 273, 700], 2)
    inputs, grads = (rng.integers(-600, 600, (rows, each)).astype(np.float32) for each in (width, outputs))
    weight, bias = (rng.integers(-9, 9, each).astype(np.float32) for each in ((outputs, width), outputs))
    layer, equal = kernel.layer(weight, bias), np.testing.assert_array_equal

    sums = rounded(inputs) @ weight.T + bias
    equal(kernel.forward(layer, inputs, False), sums)
    equal(values_of(hidden := kernel.forward(layer, inputs, True)), rounded(sums.clip(0)))
    equal(kernel.backward(layer, grads, inputs, False), rounded(grads) @ weight)
    gate = inputs.clip(0)
    equal(values_of(kernel.backward(layer, grads, gate, True)), rounded(rounded(grads) @ weight) * (gate > 0))

    of_weight, of_bias = kernel.gradients(small := grads % 9, inputs)
    equal(of_weight, small.T @ rounded(inputs))
    equal(of_bias, small.sum(axis=0))
    hidden *= (factors := rng.choice(np.float32([0, 1.5]), (rows, outputs)))
    equal(values_of(hidden), rounded(rounded(sums.clip(0)) * factors))


@needs_amx
def test_a_nan_is_seen_in_its_own_row_alone():
    kernel, inputs = choice.make_kernel("amx"), np.ones((40, 3), np.float32)
    inputs[7, 1] = np.nan
    hidden = kernel.forward(kernel.layer(np.ones((5, 3), np.float32), np.zeros(5, np.float32)), inputs, True)
    logits = kernel.forward(kernel.layer(np.ones((1, 5), np.float32), np.zeros(1, np.float32)), hidden, False)
    np.testing.assert_array_equal(logits[:, 0], [np.nan if row == 7 else 15 for row in range(40)])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("table") / "rows.csv"
    columns = {"label": rng.integers(2, size=300), "x": rng.standard_normal(300), "ad": rng.choice([*"abcdefg"], 300)}
    columns["seen"] = ["|".join(rng.choice([*"abcdefg"], rng.integers(4))) for _ in range(300)]
    pandas.DataFrame(columns).to_csv(path, index=False)
    return path


@needs_amx
@pytest.mark.parametrize(
    "model",
    [{}, {"model": "deepfm"}, {"model": "dcn"}, {"model": "mmoe"}, {"model": "din", "sequence": "seen:ad"}],
    ids=str,
)
def test_each_model_stays_within_its_rounding_of_fp32(table, tmp_path, model):
    settings = {"optimizer": "sgd", "lr": 0.1, "dropout": 0.25} | model
    for name, more in {"start": {"steps": 0}, "full": {}, "half": {"precision": "bf16"}}.items():
        train(table, tmp_path / name, **settings | more)
    half, full, start = (
        {name: values for name, values in arrays(tmp_path / each).items() if not name.startswith("embedding.")}
        for each in ("half", "full", "start")
    )
    assert 0 < gap(half, full, start) < 0.05


@needs_amx
def test_a_cluster_gives_the_same_bits_and_a_machine_without_amx_scores_them(table, tmp_path, monkeypatch):
    settings = {"precision": "bf16", "kernel": "amx", "exact": True, "dropout": 0.25}
    for name, shape in (("one", None), ("many", (2, 1))):
        train(table, tmp_path / name, shape=shape, steps=2, **settings)
    assert_same_bits(state(tmp_path / "many"), state(tmp_path / "one"))

    scores = paceline.load(tmp_path / "one").predict(table)
    monkeypatch.setattr(amx, "enable", lambda: False)
    np.testing.assert_array_equal(paceline.load(tmp_path / "one").predict(table), scores)
    with pytest.raises(InputError, match="keeps its kernel"):
        train(table, tmp_path / "one", resume=True)


@needs_amx
def test_a_run_goes_on_where_there_is_no_amx(table, tmp_path, monkeypatch):
    train(table, tmp_path, precision="bf16", steps=2)
    assert checkpoints.pick(tmp_path, "last").settings.kernel == "amx"
    monkeypatch.setattr(amx, "enable", lambda: False)
    train(table, tmp_path, resume=True, steps=3)
    assert checkpoints.pick(tmp_path, "last").settings.kernel == "torch"


@pytest.mark.parametrize("has_amx", [False, True])
def test_amx_is_chosen_only_for_bf16_on_a_cpu_that_has_it(monkeypatch, has_amx):
    monkeypatch.setattr(amx, "enable", lambda: has_amx)
    assert choice.choose(False, "auto", "bf16", exact=False) == ("amx" if has_amx else "torch")
    assert [choice.choose(False, "auto", each, exact=True) for each in ("fp32", "bf16")] == ["native", "torch"]
    assert choice.choose(True, "auto", "bf16", exact=False) == choice.choose(False, "torch", "bf16", False) == "torch"
    for on_gpu, precision in ((True, "bf16"), (False, "fp32")):
        with pytest.raises(InputError, match="only bf16 on the CPU"):
            choice.choose(on_gpu, "amx", precision, exact=False)
