"""Choosing the matrix kernel. The choice is stored with the run."""

import json
import time
import zlib
from contextlib import suppress

import numpy as np

from paceline import __version__
from paceline.errors import InputError
from paceline.kernels import amx
from paceline.kernels.vectors import FEATURES
from paceline.machine import cache_folder
from paceline.models.layers import mlp
from paceline.models.layers.native import NativeKernel
from paceline.storage import write_json

KERNELS = ("native", "blas", "torch")

_NATIVE_EDGE = 0.95  # In a near tie it wins within a whole step, as measured.


def make_kernel(name: str, precision: str = "fp32") -> mlp.Kernel:
    if name == "native":
        return NativeKernel()
    if name == "amx":
        from paceline.models.layers.amx import AmxKernel

        return AmxKernel()
    if name == "blas":
        from paceline.models.layers.blas import BlasKernel

        return BlasKernel()
    from paceline.models.layers.pytorch import TorchKernel

    return TorchKernel(precision)


def choose(on_gpu: bool, kernel: str, precision: str, exact: bool) -> str:
    """Return the kernel, with `auto` resolved. `on_gpu` says that no worker is on a CPU."""
    if kernel == "autograd" and precision == "fp32":
        return kernel
    suits_amx = precision == "bf16" and not on_gpu
    if kernel == "amx":
        if not suits_amx:
            raise InputError("kernel=amx computes only bf16 on the CPU. Set kernel=auto for this job.")
        amx.require()
        return kernel
    # A run with --exact keeps its kernel, and must be able to go on where there is no AMX.
    if kernel == "auto" and suits_amx and not exact and amx.enable():
        return "amx"
    if on_gpu or precision == "bf16":
        if kernel not in ("auto", "torch"):
            raise InputError(f"kernel={kernel} computes only fp32 on the CPU. Set kernel=auto for this job.")
        return "torch"
    if kernel != "auto":
        return kernel
    # With AVX2 the native kernel runs near the processor's peak and skips zeros, so timing the others is not
    # worth a PyTorch import. Under --exact, a timing must never decide the bits.
    return "native" if exact or "+avx2" in FEATURES else fastest_kernel()


def has_bfloat16() -> bool:
    return not FEATURES.isdisjoint({"+avx512bf16", "+amx-bf16", "+bf16"})


def fastest_kernel() -> str:
    """Time the kernels once for each kind of processor, and remember the winner."""
    machine = zlib.crc32(" ".join([__version__, np.__version__, *sorted(FEATURES)]).encode())
    note = cache_folder() / f"kernel-{machine:08x}.json"
    with suppress(OSError, ValueError):
        if (remembered := json.loads(note.read_text())) in KERNELS:
            return str(remembered)
    seconds = time_kernels()
    seconds["native"] *= _NATIVE_EDGE
    winner = min(seconds, key=seconds.__getitem__)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, winner)
    return winner


def time_kernels(rows: int = 500, rounds: int = 7) -> dict[str, float]:
    """Return each kernel's median seconds for the default network's forward and backward pass."""
    values = mlp.initial_values(0, mlp.shapes(273, (400, 400, 400)))
    inputs = np.random.default_rng(0).standard_normal((rows, 273), np.float32)
    kernels = {name: make_kernel(name) for name in KERNELS}
    seconds: dict[str, list[float]] = {name: [] for name in kernels}
    for _ in range(rounds):
        for name, kernel in kernels.items():
            start = time.perf_counter()
            network = mlp.Mlp(kernel, values, 3)
            logits, seen = network.forward(inputs)
            list(network.backward(seen, logits)[1])
            seconds[name].append(time.perf_counter() - start)
    return {name: float(np.median(times)) for name, times in seconds.items()}
