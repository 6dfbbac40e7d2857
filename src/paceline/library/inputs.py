"""Checking what users pass, before anything is sent."""

import math
import operator
import os
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Floats, Ids
from paceline.errors import InputError
from paceline.storage import local_path

_FLOAT32 = float(np.finfo(np.float32).max)


def checked_ids(ids: Any) -> Ids:
    """Floats are refused, since they cannot tell large neighbours apart."""
    try:
        if not hasattr(ids, "__array__"):
            if not isinstance(ids, Sequence) or any(type(each) is bool for each in ids[:1]):
                raise TypeError(f"{ids!r:.60} is not one")
            return np.fromiter(map(operator.index, ids), np.uint64)  # numpy would take some lists as floats.
        array = np.asarray(ids)
    except (TypeError, OverflowError) as error:
        raise InputError(f"ids must be a sequence of whole numbers from 0 to 2**64 - 1: {error}.") from None
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        raise InputError(f"ids must be whole numbers of shape [n], not {array.dtype} of shape {list(array.shape)}.")
    if array.dtype.kind == "i" and len(array) and array.min() < 0:
        raise InputError(f"The id {array.min()} is negative. To use an int64's bits, pass ids.view(np.uint64).")
    return np.require(array, np.uint64, ["C", "A", "W"])


def checked_rows(rows: Any, count: int, dim: int, what: str, largest: float = _FLOAT32) -> Floats:
    """With one value for a key, shape [n] is taken too."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(rows).astype(np.float32, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be numbers of shape [{count}, {dim}]: {error}") from None
    if array.shape != (count, dim) and not (array.shape == (count,) and (dim == 1 or count == 0)):
        raise InputError(f"{what} have shape {list(array.shape)}, but must have [{count}, {dim}].")
    array = array.reshape(count, dim)
    if not (fits := np.abs(array) <= largest).all():
        row = int(fits.all(axis=1).argmin())
        raise InputError(
            f"{what} are not finite or not within ±{largest:.2g}, first in row {row}. Nothing was changed."
        )
    return array


def checked_range(keys: object, name: str, size: int | None, what: str) -> range:
    if size is None:
        raise InputError(f"{what} needs a table of fixed size, and {name!r} is sparse. Create it with size=N.")
    if keys is None:
        return range(size)
    if not isinstance(keys, range) or keys.step != 1 or not 0 <= keys.start < keys.stop <= size:
        raise InputError(f"{what} is {keys!r:.60}, but must be range(start, stop) with 0 <= start < stop <= {size}.")
    return keys


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The path is {path!r:.60}, but must name a folder.")
    return local_path(path).resolve()


def checked_timeout(seconds: object) -> float | None:
    if seconds is not None and not (isinstance(seconds, Real) and 0 <= float(seconds) < math.inf):
        raise InputError(f"timeout is {seconds!r:.60}, but must be a finite number of seconds, at least 0.")
    return None if seconds is None else float(seconds)
