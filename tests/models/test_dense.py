import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT

from paceline.errors import InputError
from paceline.kernels.tile import GATED, PLAIN, RELU
from paceline.kernels.vectors import FEATURES
from paceline.models.ctr.job import CtrJob
from paceline.models.ctr.settings import CtrSettings
from paceline.models.layers import choice, mlp, products
from paceline.models.layers.panels import pack
from paceline.trainer import devices


def passes(kernel, values, inputs, errors):
    network = mlp.Mlp(kernel, values, len(values) // 2 - 1)
    logits, seen = network.forward(inputs)
    input_errors, gradients = network.backward(seen, errors)
    return {"logits": logits, "inputs": input_errors, **dict(gradients)}


def autograd(values, inputs, errors):
    tensors = {name: torch.tensor(array).double().requires_grad_() for name, array in values.items()}
    tensors["inputs"] = hidden = torch.tensor(inputs).double().requires_grad_()
    for number in range(len(values) // 2):
        logits = hidden @ tensors[f"layers.{number}.weight"].T + tensors[f"layers.{number}.bias"]
        hidden = logits.relu()
    logits[:, 0].backward(torch.tensor(errors).double())
    return {"logits": logits[:, 0].detach().numpy()} | {name: each.grad.numpy() for name, each in tensors.items()}


def problem(seed):
    rng = np.random.default_rng(seed)
    rows, width = rng.choice([1, 4, 5, 16, 33, 257, 600]), rng.integers(1, 200)
    hidden = rng.choice([1, 3, 16, 17, 47, 64, 80, 81, 161], rng.integers(1, 4)).tolist()
    values = mlp.initial_values(seed, mlp.shapes(int(width), hidden))
    values = {name: array + 0.05 * rng.standard_normal(array.shape, np.float32) for name, array in values.items()}
    return values, rng.standard_normal((rows, width), np.float32), rng.standard_normal(rows, np.float32)


def check_against_autograd(kernel, seed):
    found, expected = passes(kernel, *problem(seed)), autograd(*problem(seed))
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", choice.KERNELS)
@pytest.mark.parametrize("seed", range(25))
def test_kernels_match_autograd(name, seed):
    check_against_autograd(choice.make_kernel(name), seed)


@pytest.mark.parametrize("seed", range(60))
def test_skipping_zeros_gives_the_values_of_the_whole_product(seed):
    rng = np.random.default_rng(seed)
    sizes = [1, 7, 128, 129, 300], [64, 65, 127, 128, 400, 900], [1, 24, 71, 72, 73, 400]
    rows, depth, columns = map(rng.choice, sizes)
    left = rng.standard_normal((rows, depth), np.float32) * (rng.random((rows, depth)) < rng.choice([0, 0.1, 0.5, 1]))
    left[rng.integers(rows), rng.integers(depth)] = rng.choice([np.nan, 1e-40, -2])
    right, gate = rng.standard_normal((depth, columns), np.float32), rng.standard_normal((rows, columns), np.float32)
    start = rng.standard_normal((rng.choice([1, rows]), columns), np.float32)
    total, finish = start + left.astype(float) @ right, (PLAIN, RELU, GATED)[seed % 3]
    expected = {PLAIN: total, RELU: np.maximum(total, 0), GATED: np.where(gate > 0, total, 0)}[finish]
    tiled, skipped, grouped = np.empty((3, rows, columns), np.float32)
    products.multiply(left, pack(right), start, tiled, finish, gate)
    products.multiply_skipping(left, pack(right), start, skipped, finish, gate)
    products.multiply_grouped(left, pack(right), start, grouped, finish, gate)
    np.testing.assert_array_equal(skipped, tiled)
    np.testing.assert_array_equal(grouped, tiled)
    np.testing.assert_allclose(skipped, expected, atol=1e-3)


@pytest.mark.skipif(platform.machine() != "x86_64" or "+avx2" not in FEATURES, reason="needs an x86 with AVX2")
@pytest.mark.parametrize(
    ("processor", "features"), [("haswell", "+avx,+avx2,+fma"), pytest.param("x86-64", "+sse2", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_the_native_kernel_is_right_with_narrower_registers(processor, features):
    script = (
        "from test_dense import *; from paceline.kernels.vectors import LANES; assert LANES < 16\n"
        "for seed in range(25): check_against_autograd(choice.make_kernel('native'), seed)"
    )
    environment = os.environ | {
        "NUMBA_CPU_NAME": processor,
        "NUMBA_CPU_FEATURES": features,
        "PYTHONPATH": f"{ROOT}/tests",
    }
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=os.path.dirname(__file__), check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "lanes", "tile"), [("x86_64", 16, (5, 80)), ("aarch64", 4, (4, 16))])
def test_the_tiles_of_avx512_and_of_arm_are_right_on_this_processor(tmp_path, machine, lanes, tile):
    """LLVM makes vectors of any width from this processor's own."""
    script = f"""
import platform
from unittest import mock
from paceline.kernels import vectors
vectors.LANES, vectors.VECTOR = {lanes}, vectors.ir.VectorType(vectors.FLOAT, {lanes})
with mock.patch.object(platform, "machine", lambda: {machine!r}):
    from paceline.kernels import tile
assert (tile.TILE_ROWS, tile.TILE_COLUMNS) == {tile}
from test_dense import *
for seed in range(25): check_against_autograd(choice.make_kernel("native"), seed)
for seed in range(60): test_skipping_zeros_gives_the_values_of_the_whole_product(seed)
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": f"{ROOT}/tests"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=os.path.dirname(__file__), check=True)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs LLVM's x86 target")
def test_the_kernel_compiles_to_avx512s_multiply_adds(tmp_path):
    """The code is only read, since this processor may be unable to run it."""
    script = """
from numba import float32, int64
from paceline.models.layers import products
matrix = float32[:, ::1]
for product in (products.multiply, products.multiply_skipping, products.multiply_grouped):
    product.compile(signature := (matrix, float32[:, :, ::1], matrix, matrix, int64, matrix))
    fused = [line for line in product.inspect_asm(signature).splitlines() if "vfmadd" in line]
    assert fused and all("%zmm" in line and "%rsp" not in line for line in fused), fused
"""
    features = "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512bw,+avx512dq"
    target = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | target, check=True)


def test_bfloat16_is_close_but_really_rounds():
    values = mlp.initial_values(0, mlp.shapes(50, (64, 64)))
    inputs, errors = np.random.default_rng(0).standard_normal((200, 50), np.float32), np.ones(200, np.float32)
    found = passes(choice.make_kernel("torch", precision="bf16"), values, inputs, errors)
    for name, expected in autograd(values, inputs, errors).items():
        assert np.linalg.norm(found[name] - expected) < 0.1 * np.linalg.norm(expected), name
    assert np.abs(found["logits"] - autograd(values, inputs, errors)["logits"]).max() > 1e-4


def test_a_rows_logit_does_not_depend_on_its_neighbours():
    network = mlp.Mlp(choice.make_kernel("native"), mlp.initial_values(0, mlp.shapes(33, (90, 20))), 2)
    inputs = np.random.default_rng(0).standard_normal((23, 33), np.float32)
    alone = np.concatenate([network.forward(inputs[at : at + 1])[0] for at in range(23)])
    assert alone.tobytes() == network.forward(inputs)[0].tobytes()


@pytest.mark.parametrize("name", choice.KERNELS)
def test_a_relu_does_not_hide_nan(name):
    network = mlp.Mlp(choice.make_kernel(name), mlp.initial_values(0, mlp.shapes(3, (8,))), 1)
    assert np.isnan(network.forward(np.full((1, 3), np.nan, np.float32))[0]).all()


def test_kernels_are_timed_once_and_never_under_exact(tmp_path, monkeypatch):
    timings = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(choice, "FEATURES", frozenset({"+sse2"}))
    monkeypatch.setattr(choice, "time_kernels", lambda: timings.append(1) or {"native": 2, "blas": 1, "torch": 3})
    assert choice.choose(False, "auto", "fp32", exact=True) == "native"
    assert not timings
    assert [choice.choose(False, "auto", "fp32", exact=False) for _ in range(2)] == ["blas", "blas"]
    assert len(timings) == 1


def test_every_kernel_takes_part_in_the_timing():
    assert choice.time_kernels(rows=4, rounds=1).keys() == set(choice.KERNELS)


def test_a_gpu_is_used_where_there_is_one_and_refused_where_not(monkeypatch):
    def placed(device):
        settings = CtrJob().on_machine(CtrSettings(device=device), print)
        return settings.device, settings.kernel

    monkeypatch.setattr(devices, "count_gpus", lambda: 2)
    assert placed("auto") == ("cuda", "torch")
    assert [devices.numbered("cuda", worker) for worker in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert [devices.named_for(placed("cuda:1,cpu")[0], worker) for worker in range(2)] == ["cuda:1", "cpu"]
    with pytest.raises(InputError, match="The last is cuda:1"):
        placed("cpu,cuda:2")
    monkeypatch.setattr(devices, "count_gpus", lambda: 0)
    with pytest.raises(InputError, match=r"needs a CUDA GPU.*--device cpu"):
        placed("cuda")
