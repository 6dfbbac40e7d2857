"""Short names for numpy's array types, and two helpers for any array."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Ids = NDArray[np.uint64]
Indices = NDArray[np.int64]


def on_host(values: Any) -> Array:
    """Return an array as it is, and a tensor on any device as an array."""
    array: Array = values if isinstance(values, np.ndarray) else values.detach().cpu().numpy()
    return array


def digest(arrays: Iterable[Array]) -> str:
    hashed = hashlib.blake2b(digest_size=8)
    for array in arrays:
        hashed.update(f"{array.dtype.str}{array.shape}".encode())
        hashed.update(array.tobytes())
    return hashed.hexdigest()
