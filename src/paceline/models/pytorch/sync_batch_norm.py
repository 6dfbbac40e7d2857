"""Gives torch.nn.SyncBatchNorm the statistics of the global batch, on any device and with no process group."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType

import torch
from torch import Tensor, nn

from paceline.models.pytorch.in_step import context
from paceline.models.pytorch.tensors import widened


def synchronised_layers(module: nn.Module) -> dict[str, nn.SyncBatchNorm]:
    return {name: each for name, each in module.named_modules() if isinstance(each, nn.SyncBatchNorm)}


@contextmanager
def synchronising(module: nn.Module) -> Iterator[None]:
    layers = [each for each in synchronised_layers(module).values() if "forward" not in vars(each)]
    for layer in layers:
        layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _forward(layer: nn.SyncBatchNorm, inputs: Tensor) -> Tensor:
    whole_batch = context().whole_batch
    if whole_batch is None or not layer.training:
        return type(layer).forward(layer, inputs)
    values, channels = widened(inputs), inputs.shape[1]
    variance, mean = (each.double() for each in torch.var_mean(values, [0, *range(2, values.ndim)], correction=0))
    # In float64, a sum of squares loses nothing that float32 could show.
    totals = whole_batch.sum(torch.cat([mean, variance + mean**2, mean.new_ones(1)]) * (values.numel() // channels))
    count, mean = totals[-1].detach(), totals[:channels] / totals[-1].detach()
    variance = (totals[channels:-1] / count - mean**2).clamp_min(0)
    if layer.running_mean is not None and layer.running_var is not None and layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        rate = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        layer.running_mean.lerp_(mean.detach().to(layer.running_mean), rate)
        layer.running_var.lerp_((variance.detach() * count / (count - 1).clamp_min(1)).to(layer.running_var), rate)
    shape, scale = (channels, *[1] * (values.ndim - 2)), (variance + layer.eps).rsqrt().to(values)
    outputs = (values - mean.to(values).view(shape)) * (scale if layer.weight is None else scale * layer.weight).view(
        shape
    )
    return (outputs if layer.bias is None else outputs + layer.bias.view(shape)).to(inputs.dtype)
