"""The global generators of random numbers, which a run seeds."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np


@contextmanager
def generators_kept() -> Iterator[None]:
    """A run seeds the global generators, and the caller's own draws must not repeat because of that."""
    torch, states = sys.modules.get("torch"), (random.getstate(), np.random.get_state())
    try:
        with torch.random.fork_rng(None if torch.cuda.is_initialized() else []) if torch else nullcontext():
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
