"""Finding out, for a module that paceline has not written, which of its weights belong to which feature or label."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from paceline.errors import InputError
from paceline.models.pytorch.user_code import user_code
from paceline.models.rows.autograd import Inputs
from paceline.models.rows.axes import NamedAxis, carried
from paceline.models.rows.targets import output_names

_ROWS = 8
_REMEDY = "Train from scratch, or let its first layer be a Linear over the flattened embeddings and then the numbers."


def probed_axes(
    build: Callable[[Any], nn.Module], shape: Any, reader: Any, outputs: list[tuple[int, str]]
) -> dict[str, tuple[NamedAxis | None, ...]]:
    """Build the module with one more field, number and output in turn, and see which axes grow."""
    fields, dim, numbers = shape
    built = []
    for more in np.eye(4, 3, -1, int).tolist():
        with torch.random.fork_rng([]), user_code():
            module = build(type(shape)(fields + more[0], dim, numbers + more[1], len(outputs) + more[2]))
        built.append({name: each.shape for name, each in module.named_parameters()})
    inputs: list[Hashable] = reader.input_names(dim)
    by_growth = {(1, 0, 0): NamedAxis(reader.field_names), (0, 1, 0): NamedAxis(reader.number_names)}
    by_growth |= {
        (dim, 0, 0): NamedAxis(inputs[: fields * dim]),
        (dim, 1, 0): NamedAxis(inputs),
        (0, 0, 1): NamedAxis(outputs, False),
    }

    def axis(name: str, number: int, size: int) -> NamedAxis | None:
        growth = tuple(each[name][number] - size if name in each else 0 for each in built[1:])
        found = by_growth.get((growth[0], growth[1], growth[2]))
        return found if found is not None and len(found.names) == size else None

    return {name: tuple(axis(name, *each) for each in enumerate(sizes)) for name, sizes in built[0].items()}


def check_adaptation(earlier: Any, later: Any) -> None:
    """Carry random weights over, and see that the outputs stay, whatever the new features hold."""
    rng, before, after = np.random.default_rng(0), earlier.axes(), later.axes()
    old = {
        name: each + rng.normal(0, 0.1, each.shape).astype(np.float32)
        for name, each in earlier.initial_values().items()
    }
    new = later.initial_values()
    for name in (name for name in new if name in old):
        try:
            new[name] = carried(old[name], new[name], before[name], after[name])
        except ValueError:
            raise InputError(f"--from cannot tell which values of {name} belong to which feature. {_REMEDY}") from None
    drawn = {name: rng.normal(size=_ROWS) for name in later.reader.input_names(later.shape.dim)}
    outputs = [_outputs(earlier, old, drawn), _outputs(later, new, drawn)]
    for name in outputs[0].keys() & outputs[1].keys():
        if not np.allclose(outputs[0][name], outputs[1][name], rtol=1e-3, atol=1e-4 * np.abs(outputs[0][name]).max()):
            raise InputError(f"--from cannot change this module's features or labels and keep its scores. {_REMEDY}")


def _outputs(model: Any, values: dict[str, Any], drawn: dict[Hashable, Any]) -> dict[Hashable, Any]:
    fields, dim, _ = model.shape
    joined = torch.tensor(
        np.stack([drawn.get(name, np.zeros(_ROWS)) for name in model.reader.input_names(dim)], 1)
    ).float()
    places, embeddings = torch.arange(_ROWS * fields), joined[:, : fields * dim].reshape(-1, dim)
    inputs = Inputs(
        _ROWS, embeddings, torch.ones(len(places)), places // fields, places % fields, joined[:, fields * dim :]
    )
    with torch.no_grad(), user_code():
        weights = {name: torch.from_numpy(each) for name, each in values.items()}
        logits = torch.func.functional_call(model.definition.module, weights, (inputs,)).reshape(_ROWS, -1)
    return dict(zip(output_names(model.targets), logits.numpy().T, strict=True))
