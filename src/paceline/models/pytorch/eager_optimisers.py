"""Calling PyTorch's optimisers without their `torch.compile` guards.

A step is never compiled here, so the guards do nothing. But they import the compiler, which doubles the time to import
PyTorch. An optimiser that is not recognised keeps its guards, and only starts more slowly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def _unwrap(function: Any, wrapper: str) -> Any:
    """Return what PyTorch's wrapper of this name wraps, or else the function itself."""
    name = getattr(getattr(function, "__code__", None), "co_qualname", "")
    return getattr(function, "__wrapped__", function) if name.startswith(f"{wrapper}.") else function


@contextmanager
def without_compile_guard() -> Iterator[None]:
    guarded = Optimizer.add_param_group
    Optimizer.add_param_group = _unwrap(guarded, "_disable_dynamo")  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.add_param_group = guarded  # type: ignore[method-assign]


def is_standard(optimiser: Optimizer) -> bool:
    """Return whether this is an unmodified PyTorch optimiser, which steps each tensor alone and is not random."""
    hooks = [getattr(optimiser, f"_optimizer_step_{when}_hooks", ()) for when in ("pre", "post")]
    hooks += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    step = _unwrap(getattr(optimiser.step, "__func__", optimiser.step), "LRScheduler.__init__")
    return type(optimiser).__module__.startswith("torch.optim.") and step is type(optimiser).step and not any(hooks)


def eager_step(optimiser: Optimizer) -> Callable[[], Any]:
    """Return `optimiser.step`, or a function that does the same, hooks included."""
    step: Any = optimiser.step
    # A scheduler wraps the step only to see that it is called first.
    hooked = _unwrap(getattr(step, "__func__", step), "LRScheduler.__init__")
    guarded = _unwrap(hooked, "Optimizer.profile_hook_step")
    plain = _unwrap(guarded, "_use_grad_for_differentiable")
    if plain is guarded or guarded is hooked or optimiser.defaults.get("differentiable"):
        return optimiser.step
    return partial(Optimizer.profile_hook_step(torch.no_grad()(plain)), optimiser)
