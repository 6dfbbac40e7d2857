"""Trying a user's model on a few rows before a private run. The findings stay on the machine that has those rows.

DP-SGD computes each row's gradient alone, on a model that no other row has changed. The probe finds the losses and
models that would then train differently from what their author meant.
"""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Indices
from paceline.errors import InputError, UserCodeError
from paceline.federated.local_training import LocalTrainer
from paceline.federated.snapshot import ModuleSnapshot
from paceline.gpu import seed_gpu
from paceline.models.pytorch.user_code import seed_all, user_code

_ROWS, _SAMPLES, _MOST_VALUES = 16, 32, 1 << 20
_SAME, _NEAR, _FAR = 1e-3, 0.05, 0.5  # as shares of the norm of a batch's gradient
_REMEDY = "Write a loss for each row and return their mean, or protect whole sites with --privacy-unit client."


def probe(local: LocalTrainer, count: int, unit: str) -> list[str]:
    """Return warnings, or raise. `count` is the number of rows. The model is left unchanged."""
    if count < 2:
        return []
    snapshot, order = ModuleSnapshot(local.module), np.random.default_rng(0).permutation(count)
    samples = np.array_split(order[: _ROWS * _SAMPLES], min(_SAMPLES, -(-count // _ROWS)))
    try:
        with suppress(UserCodeError), user_code():  # Only writes matter here. An error is reported later.
            local.gradient(local.read(samples[0][: local.batch]))
        written = snapshot.changed_flags() + (snapshot.changed_tensors() if unit != "client" else [])
        snapshot.restore()
        warnings = [] if unit == "client" else _check_loss(local, samples, unit)
    finally:
        snapshot.restore()
    when = "each round" if unit == "client" else f"each {unit}'s gradient"
    return warnings + [
        f"the model writes to {', '.join(written[:5])} as it runs. No noise covers that, so it is undone after {when}."
    ] * bool(written)


def _check_loss(local: LocalTrainer, samples: list[Indices], unit: str) -> list[str]:
    trial = _Trial(local, unit)
    trial.refuse_hidden_state(samples[0])
    has_gradient, is_random = False, False
    for rows in samples:  # Try many samples, since few of them may hold a rare class.
        try:
            whole = trial.gradient(trial.read(rows))
        except UserCodeError:  # The loss takes one row at a time, so it cannot couple rows.
            return []
        if not whole.isfinite().all() or not whole.any():
            continue
        if not has_gradient and trial.is_random(rows):
            local.module.eval()  # Try again without dropout.
            trial = _Trial(local, unit)
            whole, is_random = trial.gradient(trial.read(rows)), trial.is_random(rows)
        has_gradient = True
        if warnings := _compare_gradients(
            whole, trial.per_row_gradients([*map(trial.read, rows[:, None])]), is_random, unit
        ):
            return warnings
        if is_random:
            break
    return ["the job's loss has no gradient on the rows tried, so only noise may be learned."] * (not has_gradient)


def _compare_gradients(whole: Tensor, alone: Tensor, is_random: bool, unit: str) -> list[str]:
    """Compare a batch's gradient with its rows' gradients. If they are random, only a gross fault is found."""
    miss = _unexplained(whole, alone.mean(0, keepdim=True))  # Scale is ignored, so a sum passes like a mean.
    rows_are_alike = (alone - alone.mean(0)).norm() <= _SAME * whole.norm()
    if miss > _SAME and (rows_are_alike or (not is_random and _unexplained(whole, alone) > _FAR)):
        raise InputError(
            "The job's loss compares the rows of a batch with each other, as a Cox or a contrastive loss does. Under "
            f"--privacy-unit {unit} each gradient is taken alone, so the model would not learn from that. {_REMEDY}"
        )
    return [
        f"the job's loss is not a mean over rows: its gradient on {len(alone)} rows is {miss:.0%} off the mean of "
        f"theirs. Under --privacy-unit {unit} each row is taken alone, so class weights and terms between rows have "
        f"no effect. {_REMEDY}"
    ] * (miss > _NEAR and not is_random)


class _Trial:
    """Computes gradients, restoring the model after each. It subsamples a large gradient evenly."""

    def __init__(self, local: LocalTrainer, unit: str) -> None:
        self._local, self._unit, self._snapshot = local, unit, ModuleSnapshot(local.module)

    def read(self, rows: Indices) -> Any:
        with user_code():
            return self._local.read(rows)

    def gradient(self, batch: Any, seed: int = 0) -> Tensor:
        seed_all(seed)
        seed_gpu(next(self._local.module.parameters()).device, seed)
        with user_code():
            found = self._local.gradient(batch)
        self._snapshot.restore()
        return found[:: -(-len(found) // _MOST_VALUES)].cpu().double()

    def per_row_gradients(self, batches: list[Any]) -> Tensor:
        try:
            found = torch.stack([*map(self.gradient, batches)])
        except UserCodeError as error:
            raise UserCodeError(
                f"Under --privacy-unit {self._unit} the job's loss must work on one row, and it fails:\n{error}"
            ) from None
        return torch.where(found.isfinite().all(1, keepdim=True), found, 0)

    def is_random(self, rows: Indices) -> bool:
        return not _is_same(self.gradient(self.read(rows), 1), self.gradient(self.read(rows)))

    def refuse_hidden_state(self, rows: Indices) -> None:
        batches = [*map(self.read, rows[:, None])]  # Read once, since the data set may be random.
        if not _is_same(self.per_row_gradients(copy.deepcopy(batches)), self.per_row_gradients(batches)):
            raise InputError(
                "The model or its loss gives the same rows another gradient once it has seen other rows. It keeps "
                f"state in a global or an object, or has a random generator of its own, so one {self._unit} could "
                "change the others' gradients. Keep such state in a buffer, and draw from PyTorch's generator."
            )


def _is_same(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() <= (_SAME / 10) * other.norm())


def _unexplained(whole: Tensor, parts: Tensor) -> float:
    """Return the share of `whole` that no weighted sum of the `parts` gives."""
    weights = torch.linalg.pinv(parts @ parts.T, hermitian=True, rtol=1e-10) @ (parts @ whole)
    return float((whole - weights @ parts).norm() / whole.norm())
