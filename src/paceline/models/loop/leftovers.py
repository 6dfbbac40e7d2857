"""Lines of a plain loop that would go wrong in silence around `loop.step`. Each is refused, with what replaces it."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.errors import InputError
from paceline.models.loop.objects import LoopObjects


@contextmanager
def refusing_leftovers(objects: LoopObjects) -> Iterator[None]:
    own, utils = {id(each) for each in objects.parameters.values()}, torch.nn.utils

    def clip(real: Callable[..., Any], parameters: Any, *rest: Any, **options: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if all(each.grad is None for each in listed) and not own.isdisjoint(map(id, listed)):
            raise InputError(
                f"{real.__name__} has no gradient to clip, since loop.step computes it and steps at once. Leave it "
                "out, and give the loop clip_norm=."
            )
        return real(listed, *rest, **options)

    def scale(real: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            raise InputError(
                "loop.step would never unscale a GradScaler's gradients. Leave the scaler out, and autocast to "
                "bfloat16, which needs none."
            )
        return real(scaler, outputs)

    def add_group(real: Callable[..., Any], optimiser: Optimizer, group: dict[str, Any]) -> None:
        real(optimiser, group)
        if optimiser not in objects.optimisers and not own.isdisjoint(map(id, group["params"])):
            raise InputError(
                "The body makes a new optimiser for the model, which loop.step would not use. Give the loop a list "
                "of all at the start, and pick one with loop.step(loss, optimizer=...)."
            )

    with ExitStack() as patches:
        for owner, name, check in (
            (utils, "clip_grad_norm_", clip),
            (utils, "clip_grad_value_", clip),
            (torch.amp.GradScaler, "scale", scale),
            (Optimizer, "add_param_group", add_group),
        ):
            patches.callback(setattr, owner, name, real := getattr(owner, name))
            setattr(owner, name, _function(partial(check, real), real))
        yield


def _function(call: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(like)(lambda *arguments, **options: call(*arguments, **options))  # A partial would not bind.


class StraySchedulers:
    """The schedulers of the loop's optimisers that it was not given. They are harmless until the body steps one."""

    def __init__(self, objects: LoopObjects) -> None:
        handed = set(map(id, _with_parts([*objects.schedulers, *objects.state])))
        every = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler) and id(each) not in handed)
        self._epochs = {
            each: each.last_epoch for each in every if getattr(each, "optimizer", None) in objects.optimisers
        }

    def check(self) -> None:
        for scheduler in (each for each, was in self._epochs.items() if each.last_epoch != was):
            raise InputError(
                f"The body steps a {type(scheduler).__name__} that the loop can neither save nor roll back. Hand it "
                "over as schedule=scheduler or, if it is not stepped in every step, as state=[scheduler]."
            )


def _with_parts(held: Iterable[Any], depth: int = 4) -> Iterator[Any]:
    """One scheduler may be made of others."""
    for each in held if depth else ():
        yield each
        parts = each if isinstance(each, list | tuple) else getattr(each, "__dict__", {}).values()
        yield from _with_parts(each.values() if isinstance(each, dict) else parts, depth - 1)
