"""Compiling a network's kernels in a second process, while a first run compiles its readers. They share the cache."""

import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from paceline.embedding.rules import Adam
from paceline.embedding.table import HashTable, TableSpec
from paceline.kernels.jit import was_never_compiled
from paceline.machine import child_environment, usable_cores
from paceline.models.layers import mlp
from paceline.models.layers.native import NativeKernel
from paceline.models.layers.products import multiply


@contextmanager
def rehearsing() -> Iterator[None]:
    if usable_cores() < 2 or not was_never_compiled(multiply):
        yield
        return
    quiet = subprocess.DEVNULL  # If it fails, the run compiles for itself.
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=child_environment()
    ) as helper:
        try:
            yield
        finally:
            helper.kill()


def _rehearse() -> None:
    network = mlp.Mlp(NativeKernel(), mlp.initial_values(0, mlp.shapes(2, [2])), 1)
    logits, seen = network.forward(values := np.ones((2, 2), np.float32))
    deque(network.backward(seen, logits)[1], 0)
    table, ids = HashTable(TableSpec(2), Adam.states), np.arange(2, dtype=np.uint64)
    slots = table.admit(ids)
    Adam().apply(table.rows, slots, values, 1.0, 1)
    table.read(ids)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _rehearse()
