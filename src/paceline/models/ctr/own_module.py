"""The user's MODEL.py as a module of the click job, and the checks that it passes before training."""

import base64
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.errors import InputError
from paceline.generators import generators_kept
from paceline.models.ctr.own_model import OwnModel
from paceline.models.layers import traced
from paceline.models.pytorch.user_code import import_file, part_name, user_code
from paceline.models.rows.autograd import Inputs
from paceline.models.rows.embedding_job import Shape

_ROWS, _TOLERANCE = 9, 1e-4
_FORM = "def model(shape), which returns a module with forward(embeddings, numbers)"

_passing = threading.local()  # The `Inputs` of the rows that this thread is computing, and the dropouts so far.


class KeyedDropout(nn.Module):
    """It takes the place of an nn.Dropout, whose draws would depend on the cluster."""

    keyed = True

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.p = rate

    def forward(self, values: Tensor) -> Tensor:
        if (inputs := getattr(_passing, "inputs", None)) is None or not self.p:
            return values
        if len(values) != inputs.size:
            raise InputError("MODEL.py applies a Dropout to a tensor whose first axis is not the rows. Make it so.")
        _passing.layer += 1
        dropped: Tensor = inputs._dropout_at(values.reshape(inputs.size, -1), _passing.layer, self.p)
        return dropped.view_as(values)


class OwnModule(nn.Module):
    def __init__(self, path: str, shape: Shape) -> None:
        super().__init__()
        if not Path(path).is_file():
            raise InputError(f"{path} is not a file. Every machine that trains needs MODEL.py, at the path of --model.")
        self._fields, self.tower = shape.fields, _factory(path, Path(path).read_bytes())(shape)
        if not isinstance(self.tower, nn.Module):
            raise InputError(f"model(shape) in {path} returned a {type(self.tower).__name__}. Write {_FORM}.")
        for name, layer in [*self.tower.named_modules()]:
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                raise InputError(
                    f"{path}: {part_name(name)} normalises over the rows that one worker has, so the model would "
                    "depend on the cluster. Use nn.LayerNorm."
                )
            for own, child in [*layer._modules.items()]:
                if type(child) is nn.Dropout:
                    setattr(layer, own, KeyedDropout(child.p))

    def forward(self, inputs: Inputs) -> Any:
        _passing.inputs, _passing.layer = inputs, 0
        try:
            return self.tower(inputs.by_field(self._fields), inputs.numbers)
        finally:
            _passing.inputs = None


@lru_cache(8)
def _factory(path: str, content: bytes) -> Callable[[Shape], Any]:
    """The file is imported again only if its content has changed."""
    with generators_kept():
        found = getattr(import_file(Path(path), "paceline_model"), "model", None)
    if not callable(found) or isinstance(found, nn.Module):
        raise InputError(f"{path} has no function `model`. At its top level, write {_FORM}.")
    return found  # type: ignore[no-any-return]


def with_graph(model: OwnModel, notify: Callable[[str], None]) -> dict[str, Any]:
    """Return the model's features with the graph of its network, which is made once and then held to the file."""
    shape, path, tower = model.shape, model.settings.model, model.definition.module.get_submodule("tower")
    drawn = torch.Generator().manual_seed(0)
    inputs = [torch.randn(_ROWS, *each, generator=drawn) for each in ((shape.fields, shape.dim), (shape.numbers,))]
    # Away from the first values, since zeros among those would hide a part of the network.
    values = {
        name: each.detach() + torch.randn(each.shape, generator=drawn) / 20 for name, each in tower.named_parameters()
    }
    expected = _checked_outputs(tower, values, inputs, shape, path)
    tensors = [[f"tower.{name}", [*each.shape]] for name, each in values.items()]
    graph = model.graph or {
        "shape": [*shape, shape.outputs],
        "tensors": tensors,
        "onnx": _traced(tower, inputs, path, notify),
    }
    if graph["tensors"] == tensors:
        try:
            session = traced.Session(
                traced.with_values(base64.b64decode(graph["onnx"]), [each.numpy() for each in values.values()])
            )
            found = [session([each[:rows].numpy() for each in inputs])[0].reshape(rows, -1) for rows in (1, _ROWS)]
        except Exception as error:
            raise InputError(_untraceable(path, error)) from None
        if all(_are_close(each, expected[: len(each)]) for each in found):
            return model.features | {"graph": graph}
    if model.graph:
        raise InputError(f"{path} is no longer the network that the run has trained. Restore it, or start anew.")
    raise InputError(f"{path} gives other outputs as an ONNX graph, or in eval mode. Make it the same in both.")


def _checked_outputs(tower: nn.Module, values: dict[str, Tensor], inputs: list[Tensor], shape: Shape, path: str) -> Any:
    def outputs(rows: slice) -> Any:
        with torch.no_grad(), user_code():
            return torch.func.functional_call(tower, values, tuple(each[rows] for each in inputs))

    buffers = {name: each.clone() for name, each in tower.named_buffers()}
    whole, wanted = outputs(slice(None)), [(_ROWS, shape.outputs), *[(_ROWS,)] * (shape.outputs == 1)]
    if not isinstance(whole, Tensor) or whole.shape not in wanted:
        found = f"the shape {tuple(whole.shape)}" if isinstance(whole, Tensor) else f"a {type(whole).__name__}"
        raise InputError(
            f"{path} returned {found} for {_ROWS} rows. It must return [rows, shape.outputs]: {wanted[0]}."
        )
    for name in (name for name, each in tower.named_buffers() if not torch.equal(each, buffers[name])):
        raise InputError(f"{path} changes its buffer {name}, but only parameters are kept. Make it a constant.")
    if not _are_close(outputs(slice(None)), whole):
        raise InputError(
            f"{path} draws random numbers, which would differ on each cluster. Use nn.Dropout layers alone."
        )
    if not _are_close(outputs(slice(2, 5)), whole[2:5]):
        raise InputError(
            f"In {path}, a row's output depends on other rows, so the model would depend on the cluster. Look for a "
            "mean or a softmax over the first axis, or attention without batch_first=True."
        )
    return whole.reshape(_ROWS, -1).numpy()


def _are_close(found: Any, expected: Any) -> bool:
    found, expected = np.asarray(found), np.asarray(expected)
    limit = _TOLERANCE * (1 + np.abs(expected).max())
    return found.shape == expected.shape and bool(np.abs(found - expected).max() <= limit)


def _traced(tower: nn.Module, inputs: list[Tensor], path: str, notify: Callable[[str], None]) -> str:
    notify(f"Tracing {Path(path).name}, so that the model can score without it.")
    try:
        return base64.b64encode(traced.traced(tower.eval(), lambda call, *each: call(*each), inputs)).decode()
    except Exception as error:
        raise InputError(_untraceable(path, error)) from None
    finally:
        tower.train()


def _untraceable(path: str, error: BaseException) -> str:
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return (
        f"{path} cannot be stored as an ONNX graph, with which the model is scored: {cause:.300}. Use tensor "
        "operations alone, with no `if` on a tensor's values and no fixed number of rows."
    )
