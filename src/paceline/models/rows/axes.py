"""What the places along a tensor's axes stand for. By those names, --from keeps what a model has learned."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from paceline.arrays import Floats


class NamedAxis(NamedTuple):
    names: Sequence[Hashable]
    is_input: bool = True


Axes = tuple[NamedAxis | None, ...]
Tensors = dict[str, tuple[NamedAxis | int, ...]]  # An axis that no feature or label decides is just its size.


def shape_of(axes: tuple[NamedAxis | int, ...]) -> tuple[int, ...]:
    return tuple(each if isinstance(each, int) else len(each.names) for each in axes)


def named_axes(axes: tuple[NamedAxis | int, ...]) -> Axes:
    return tuple(None if isinstance(each, int) else each for each in axes)


def layers(prefix: str, *widths: NamedAxis | int) -> Tensors:
    """Return the tensors of linear layers between these widths."""
    found: Tensors = {}
    for number, (inputs, outputs) in enumerate(pairwise(widths)):
        found |= {f"{prefix}.{number}.weight": (outputs, inputs), f"{prefix}.{number}.bias": (outputs,)}
    return found


def carried(learned: Floats, first: Floats, before: Axes, after: Axes) -> Floats:
    """Return `first` with all that has a place in both. The axes are the last ones.

    A new input's weights start at zero, so that it has no effect.
    """
    sources, places = ([np.arange(size) for size in each.shape] for each in (learned, first))
    for number, (old, new) in enumerate(zip(before, after, strict=True), first.ndim - len(after)):
        if old is not None and new is not None:
            known = {name: at for at, name in enumerate(old.names)}
            found = np.array([known.get(name, -1) for name in new.names], np.int64)
            sources[number], places[number] = found[found >= 0], np.flatnonzero(found >= 0)
            if new.is_input and len(after) > 1:
                first.swapaxes(0, number)[found < 0] = 0
    first[np.ix_(*places)] = learned[np.ix_(*sources)]
    return first
