"""Computing and applying one tensor's update. An entry that no client changes keeps its exact bits."""

from collections.abc import Sequence

import numpy as np

from paceline.arrays import Array


def has_changed(trained: Array, start: Array) -> bool:
    return trained.tobytes() != start.tobytes()


def difference(trained: Array, start: Array) -> Array:
    precise = np.float32 if start.dtype in (np.float16, np.float32) else np.float64
    with np.errstate(invalid="ignore", over="ignore"):  # The coordinator rejects updates that are not finite.
        return np.asarray(np.subtract(trained, start, dtype=precise))


def buffer_update(trained: Array, start: Array) -> Array:
    """Return the difference. Where the start is infinite, as a running minimum's is, return the new value."""
    change = difference(trained, start)
    return np.where(np.isfinite(start), change, trained).astype(change.dtype)


def stays_finite(update: Array, start: Array) -> bool:
    """Whether every entry that was finite still is."""
    return bool(np.isfinite(update).all() or (np.isfinite(update) | ~np.isfinite(start)).all())


def add_change(value: Array, change: Array) -> Array:
    with np.errstate(over="ignore"):
        total = value + change if value.dtype.kind == "f" else np.rint(value + change)
        return np.where(change == 0, value, total.astype(value.dtype))


def averaged(value: Array, updates: Sequence[Array | None], weights: Sequence[float]) -> Array:
    """Return a buffer after averaging these updates. None stands for no change.

    An entry that was not finite becomes the mean over the clients that have given it a value.
    """
    total, shares = np.zeros(value.shape), np.zeros(value.shape)
    for update, weight in zip(updates, weights, strict=True):
        (change, counts), share = buffer_terms(value, update), np.float64(weight / sum(weights))
        total += change * share
        shares += counts * share
    return moved(value, total, shares)


def buffer_terms(value: Array, update: Array | None) -> tuple[Array, Array]:
    """Return one client's change of a buffer, and which of its entries count."""
    if update is None:
        return np.zeros(value.shape, np.float32), np.isfinite(value)
    return np.where(counts := np.isfinite(update), update, 0), counts


def moved(value: Array, change: Array, shares: Array | None) -> Array:
    """Apply the clients' mean `buffer_terms`. Only a buffer that is not all finite needs their `shares`."""
    if shares is None or (was_finite := np.isfinite(value)).all():
        return add_change(value, change)
    is_new = ~was_finite & (shares > 0)
    return add_change(np.where(is_new, 0, value), np.divide(change, shares, out=change, where=is_new))
