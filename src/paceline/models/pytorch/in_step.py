"""What a user's code may call during a step. Outside one, it acts as a single process would."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from paceline.errors import InputError
from paceline.metrics.evaluation import OF_EVERY_LINE, OF_LAST_STEP

_MOST_LOGGED = 256


class WholeBatch(Protocol):
    """How the rows that are being computed reach the rest of their batch."""

    def gather(self, tensor: Tensor) -> Tensor: ...

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over all slices, with gradients."""


@dataclass(frozen=True)
class StepContext:
    rank: int | None = None
    whole_batch: WholeBatch | None = None  # None where these rows are the whole batch.
    logged: dict[str, float] | None = None
    is_validating: Callable[[], bool] | None = None  # In a loop's body, which may score rows of its own.


# Not a context variable, since a loop's body and autograd's threads must see it too.
_context = StepContext()


def context() -> StepContext:
    return _context


@contextmanager
def within(**changes: Any) -> Iterator[None]:
    global _context
    before, _context = _context, replace(_context, **changes)
    try:
        yield
    finally:
        _context = before


def gather(tensor: Tensor) -> Tensor:
    """Return a tensor's rows from the whole global batch, in its order, with gradients.

    Call it in a loss, which then returns the loss of the whole batch on every worker.
    """
    if not isinstance(tensor, Tensor) or not tensor.ndim:
        raise InputError(
            "paceline.gather takes one tensor, whose first axis is the rows. Call it once for each tensor."
        )
    if _context.whole_batch is None or (_context.is_validating and _context.is_validating()):
        return tensor
    return _context.whole_batch.gather(tensor)


def log(**values: Any) -> None:
    """Add numbers to the run's metrics. Each is averaged over the workers by their rows."""
    for name, value in values.items():
        if name in (*OF_EVERY_LINE, *OF_LAST_STEP, "round"):
            raise InputError(f"paceline.log got {name}, which is reported already. Give it another name.")
        try:
            number = float(value.detach() if isinstance(value, Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"paceline.log got a {type(value).__name__} for {name}, but takes one number.") from None
        if _context.logged is not None and (name in _context.logged or len(_context.logged) < _MOST_LOGGED):
            _context.logged[name] = number


def rank() -> int:
    """Return this worker's number, from 0. One worker always has rank 0, whichever others are lost."""
    if _context.rank is not None:
        return _context.rank
    return int(next(filter(None, map(os.environ.get, ("RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX"))), 0))


def keep_rank(rank: int) -> None:
    """Set the rank for the code that follows a loop."""
    global _context
    _context = replace(_context, rank=rank)
