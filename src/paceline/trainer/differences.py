"""How far two runs' gradients and saved states are apart, whatever the layout of each."""

import math
from collections.abc import Iterable

import numpy as np

from paceline.arrays import Array
from paceline.ps.compression import RESIDUAL
from paceline.ps.layout import CONSTANT, NUMBER, OPTIMISER, VALUE, Part

Tensors = dict[str, Array]


def gathered(parts: Iterable[Part]) -> Tensors:
    """Return each parameter's values as a flat array. A table's follow its sorted ids, which are "<name> ids"."""
    dense: dict[tuple[str, int], Array] = {}
    tables: dict[str, list[tuple[Array, Array]]] = {}
    found: Tensors = {}
    for part in parts:
        dense |= {key: block[0] for key, block in part.dense.items()}
        found |= {name: array.reshape(-1) for (name, slot), array in part.whole.items() if slot in (VALUE, CONSTANT)}
        for name, (ids, rows) in part.tables.items():
            tables.setdefault(name, []).append((ids, rows[:, 0]))
    for name in dict.fromkeys(name for name, _ in dense):
        found[name] = np.concatenate([dense[key] for key in sorted(dense) if key[0] == name], dtype=np.float64)
    for name, pages in tables.items():
        ids, rows = map(np.concatenate, zip(*pages, strict=True))
        found |= {f"{name} ids": np.sort(ids), name: rows[ids.argsort()].astype(np.float64)}
    return found


def _aligned(tensors: Tensors, name: str, like: Tensors) -> Array:
    """Return a parameter in the shape that it has in `like`, with zeros for what is missing."""
    values = np.zeros_like(like[name])
    if f"{name} ids" not in like:
        return tensors.get(name, values)
    if name in tensors:
        _, there, here = np.intersect1d(like[f"{name} ids"], tensors[f"{name} ids"], True, return_indices=True)
        values[there] = tensors[name][here]
    return values


def gradient_differences(ours: Tensors, theirs: Tensors) -> tuple[dict[str, float], float]:
    both = {name: each for name, each in (theirs | ours).items() if not name.endswith(" ids")}
    # A gradient that is zero but for rounding is measured against the others.
    floor = 1e-3 * math.hypot(*(np.linalg.norm(each) for each in both.values())) + 1e-30
    relative, largest = {}, 0.0
    for name in both:
        like = ours if name in ours else theirs
        difference = np.nan_to_num(_aligned(ours, name, like) - _aligned(theirs, name, like), nan=np.inf)
        relative[name] = float(np.linalg.norm(difference) / max(float(np.linalg.norm(like[name])), floor))
        largest = max(largest, float(np.abs(difference).max(initial=0)))
    return relative, largest


def agreement(gradients: tuple[Tensors, Tensors], like: Tensors) -> Tensors:
    """Return where the gradients agree, for each parameter that has one."""
    found = {}
    for name in (name for name in like if not name.endswith(" ids") and any(name in each for each in gradients)):
        one, other = (_aligned(each, name, like) for each in gradients)
        found[name] = np.abs(one - other) <= 1e-3 * np.abs(one)
    return found


def update_differences(
    before: Tensors, ours: Tensors, theirs: Tensors, agreed: Tensors
) -> tuple[dict[str, float], float]:
    """Compare only where the gradients are `agreed`: Adam makes a whole step of a gradient that is all rounding.

    A tensor with no gradient, such as an average of the weights, may follow such a step, and so is allowed as much.
    """
    gaps = {
        name: _gap(ours[name], other)
        for name in ours
        if not name.endswith(" ids") and (other := _aligned(theirs, name, ours)).tobytes() != ours[name].tobytes()
    }
    noise = max((gaps[name][~agreed[name]].max(initial=0) for name in gaps.keys() & agreed.keys()), default=0.0)
    relative, largest = {}, 0.0
    for name, gap in gaps.items():
        start = _aligned(before, name, ours)
        moved = _gap(ours[name], start).max(initial=0, where=np.isfinite(start))
        if name in agreed:
            difference = gap[agreed[name]].max(initial=0)
        else:
            both_moved = all(not np.array_equal(_aligned(each, name, ours), start) for each in (ours, theirs))
            difference = max(0.0, gap.max() - noise * both_moved)
        size = np.abs(ours[name].astype(np.float64)).max(initial=0, where=np.isfinite(ours[name]))
        relative[name] = float(difference / (moved + 1e-5 * size + 1e-30)) if math.isfinite(difference) else math.inf
        largest = max(largest, float(difference))
    return relative, largest


def number_differences(ours: Iterable[Part], theirs: Iterable[Part]) -> dict[str, float]:
    """Compare the optimisers' own numbers. A rate that grows from almost nothing takes many steps to show elsewhere."""
    own = {name: each for part in ours for (name, slot), each in part.whole.items() if slot == NUMBER}
    relative: dict[str, float] = {}
    for (name, slot), other in (each for part in theirs for each in part.whole.items()):
        if slot == NUMBER and name in own and (gap := _gap(own[name].reshape(1), other.reshape(1)).item()):
            size = max(abs(own[name].item()), abs(other.item()))
            relative[name] = max(relative.get(name, 0.0), gap / size if math.isfinite(gap) else math.inf)
    return relative


def unsaved(ours: Iterable[Part], theirs: Iterable[Part]) -> list[str]:
    """Return the tensors for which one side saves a value, or some optimiser state, that the other does not."""
    one, other = (
        {(name, slot.replace(CONSTANT, VALUE)) for part in parts for name, slot in part.whole if slot != RESIDUAL}
        for parts in (ours, theirs)
    )
    return sorted({name for name, _ in one ^ other} - {OPTIMISER})


def _gap(one: Array, other: Array) -> Array:
    """Equal infinities, and two NaNs, are no distance apart."""
    same = (one == other) | ((one != one) & (other != other))
    gap = np.abs(np.subtract(one, other, np.zeros(one.shape), where=~same, dtype=np.float64))
    return np.where(np.isnan(gap), np.inf, gap)
