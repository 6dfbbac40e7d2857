"""The two forms of a user's loss: a mean over the rows, or a sum with the count of its terms."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.errors import InputError


class Loss(NamedTuple):
    value: Tensor
    terms: float | None  # The count of what `value` sums. None if it is the rows' mean.

    @classmethod
    def of(cls, given: Any, source: str) -> "Loss":
        """`source` begins a sentence, as in "The job's loss returned"."""
        value, count = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = (
                f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            )
            raise InputError(f"{source} {found}, but a loss is one tensor value: the rows' mean, or else (sum, count).")
        return cls(value.reshape(()), None if value is given else _count(count, source))

    def mean(self) -> Tensor:
        return self.value if self.terms is None else self.value / (self.terms or 1)

    def totals(self, rows: int) -> tuple[float, float]:
        """Return the sum and the count. Where nothing counts, a NaN is a mean of nothing and not a divergence."""
        if self.terms is None:
            return self.value.item() * rows, rows
        return 0.0 if math.isnan(total := self.value.item()) and not self.terms else total, self.terms


def _count(given: Any, source: str) -> float:
    if isinstance(given, Tensor) and given.requires_grad:
        raise InputError(f"{source} (sum, count) with a count that has a gradient. Detach it, or add up two losses.")
    count = given.item() if isinstance(given, Tensor) and given.numel() == 1 else given
    if not isinstance(count, Real) or not 0 <= float(count) < math.inf:
        raise InputError(f"{source} (sum, count) with the count {given!r:.80}, which must be a number of at least 0.")
    return float(count)


def token_loss(mean: Tensor, targets: Tensor, ignore_index: int = -100) -> tuple[Tensor, Tensor]:
    """Return (sum, count) for a loss that is the mean over the `targets` that are not `ignore_index`.

    A Hugging Face model's own loss is such a mean. A causal language model never predicts its first label, so write:
    token_loss(model(**batch).loss, batch["labels"][:, 1:])
    """
    if not isinstance(mean, Tensor):
        raise InputError(
            f"token_loss got a {type(mean).__name__} as the loss. Give the model its labels, and pass .loss."
        )
    count = (targets != ignore_index).sum()
    return torch.where(count > 0, mean.to(torch.promote_types(mean.dtype, torch.float32)) * count, 0.0), count
