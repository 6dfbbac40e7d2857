"""A tensor's update, and how it is applied. What no client changes keeps its bits."""

from collections.abc import Sequence

import numpy as np

from paceline.arrays import Array


def has_changed(trained: Array, start: Array) -> bool:
    return trained.tobytes() != start.tobytes()


def difference(trained: Array, start: Array) -> Array:
    precise = np.float32 if start.dtype in (np.float16, np.float32) else np.float64
    with np.errstate(invalid="ignore", over="ignore"):  # The coordinator sets aside what is not finite.
        return np.asarray(np.subtract(trained, start, dtype=precise))


def buffers_update(trained: Array, start: Array) -> Array:
    """An entry that starts at infinity, as an observer's least value does, has no difference. Its value is sent."""
    change = difference(trained, start)
    return np.where(np.isfinite(start), change, trained).astype(change.dtype)


def is_sound(update: Array, start: Array) -> bool:
    """Whether every entry that was finite still is."""
    return bool(np.isfinite(update).all() or (np.isfinite(update) | ~np.isfinite(start)).all())


def moved(value: Array, change: Array) -> Array:
    with np.errstate(over="ignore"):
        total = value + change if value.dtype.kind == "f" else np.rint(value + change)
        return np.where(change == 0, value, total.astype(value.dtype))


def averaged(value: Array, updates: Sequence[Array | None], weights: Sequence[float]) -> Array:
    """Return a buffer after these updates, of which None is no change.

    An entry that was not finite becomes the mean over the clients that have given it a value.
    """
    was_finite, total, shares = np.isfinite(value), np.zeros(value.shape), np.zeros(value.shape)
    for update, weight in zip(updates, weights, strict=True):
        counts, share = was_finite if update is None else np.isfinite(update), np.float64(weight / sum(weights))
        total += 0 if update is None else np.where(counts, update, 0) * share
        shares += counts * share
    if was_finite.all():
        return moved(value, total)
    is_new = ~was_finite & (shares > 0)
    return moved(np.where(is_new, 0, value), np.divide(total, shares, out=total, where=is_new))
