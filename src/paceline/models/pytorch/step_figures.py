"""The rate and the gradient's norm of a step, which each shard knows in part."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from paceline.models.pytorch.tensors import widened


def squared_norm(gradients: Iterable[Tensor]) -> float:
    flats = (widened(each.reshape(-1)) for each in gradients)
    squares = [flat.dot(flat) for flat in flats]
    return float(torch.stack(squares).sum()) if squares else 0.0


def rate_of(optimiser: torch.optim.Optimizer) -> float:
    """Return the rate of the first group."""
    rate = optimiser.param_groups[0].get("lr")
    return math.nan if rate is None else float(rate)


def merged_figures(shards: list[dict[str, Any]]) -> dict[str, float]:
    """A shard that steps anything gives the `step`, the `lr`, its gradient's `squares` and what was `logged`."""
    shards = [each for each in shards if each]
    if not shards or any(each["step"] != shards[0]["step"] for each in shards):
        return {}
    figures = {"lr": shards[0]["lr"]}
    if "squares" in shards[0]:
        figures["grad_norm"] = math.sqrt(sum(each["squares"] for each in shards)) / (shards[0]["clipped"] or 1)
    return figures | {name: value for each in shards for name, value in each.get("logged", {}).items()}
