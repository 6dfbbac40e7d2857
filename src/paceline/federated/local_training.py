"""A client's local epochs on any PyTorch model: SGD, with percentile clipping or under differential privacy."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from paceline.arrays import Indices
from paceline.errors import InputError
from paceline.federated.clipping import ClipBound, clip_factor
from paceline.federated.privacy import noise
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.snapshot import ModuleSnapshot
from paceline.federated.stopping import StopCheck, never_stop
from paceline.models.pytorch.eager_optimisers import eager_step
from paceline.models.pytorch.inspection import batch_norms

Loss = Callable[[torch.nn.Module, Any], Tensor]
Read = Callable[[Indices], Any]  # Returns these rows as a batch on the model's device.

_CHUNK_VALUES = 1 << 24  # The most values of per-row gradients to hold at once.

log = logging.getLogger(__name__)


class SingleRowBatch(InputError):
    """Batch normalisation was given one value for each channel, which has no variance."""


@dataclass(frozen=True)
class LocalTrainer:
    """Runs local SGD on a module. The caller sets each submodule's train or eval mode."""

    module: torch.nn.Module
    loss: Loss
    read: Read
    batch: int
    lr: float
    momentum: float = 0.0
    proximal: float = 0.0
    mixes_rows: bool = False  # Whether one row can affect another in `read`, as with padding or mixup.
    check: StopCheck = never_stop
    own_optimiser: Callable[[], torch.optim.Optimizer] | None = None  # It makes one that takes the place of SGD.
    correction: Mapping[str, Tensor] = field(default_factory=dict)  # It is added to every gradient, by name.

    def epochs(self, orders: list[Indices], percentile: float | None, history: list[float]) -> list[dict[str, Any]]:
        """Return each epoch's mean loss, mean norm and last threshold. Append each step's norm to `history`."""
        parameters = list[Tensor](self.module.parameters())  # Frozen ones too, since the loss may unfreeze them.
        step, records = self._optimiser(parameters), []
        for order in orders:
            losses, sizes, norms, threshold, skipped, no_gradient = [], [], [], None, 0, 0
            for rows in (batches := self._batches(order)):
                self.check()
                self.module.zero_grad()
                with _refusing_single_row(self.module) if len(rows) == 1 else ExitStack():
                    loss = self.loss(self.module, self.read(rows))
                if not loss.requires_grad:  # These rows may have used no trainable parameter.
                    if (no_gradient := no_gradient + 1) == len(batches):
                        raise InputError("The loss has no gradient. Look for detach, item or no_grad on its way.")
                else:
                    loss.backward()  # type: ignore[no-untyped-call]
                gradients = [each.grad for each in parameters if each.grad is not None]
                if not math.isfinite(norm := _norm(gradients)):
                    skipped += 1  # Keep this gradient out of the weights and the history.
                    continue
                norms.append(norm)
                history.append(norm)
                if percentile is not None:
                    threshold = float(np.percentile(history, percentile))
                    for each in gradients:
                        each.mul_(clip_factor(norm, threshold))
                step()
                losses.append(loss.item())
                sizes.append(len(rows))
            mean_norm = math.fsum(norms) / len(norms) if norms else None
            records.append(
                {
                    "loss": sum(loss * size for loss, size in zip(losses, sizes, strict=True)) / max(1, sum(sizes)),
                    "first_loss": next(iter(losses), None),
                    "mean_norm": mean_norm,
                    "threshold": threshold,
                    "skipped_steps": skipped,
                }
            )
        return records

    def private_steps(self, plan: PrivacyPlan, bound: ClipBound, units: list[Indices]) -> float | None:
        """Run DP-SGD (Abadi et al., 2016). A privacy unit's gradient is the mean over its rows.

        Writes that the module makes in its forward pass are undone. So only the noisy steps change it, and no unit
        affects another's gradient. With an adaptive bound, return the noisy share of gradients that were clipped.
        """
        parameters = self._trainable()
        step = self._optimiser(parameters)
        expected, shares, not_finite = plan.sampling_rate * len(units), [], 0
        for _ in range(plan.steps_per_round):
            drawn = [units[each] for each in noise.poisson_sample(len(units), plan.sampling_rate)]
            sizes = [each.numel() for each in parameters]
            total, unclipped = torch.zeros(sum(sizes), dtype=torch.float64, device=parameters[0].device), 0
            for gradients in self._per_unit_gradients(parameters, drawn):
                finite = gradients.isfinite().all(1, keepdim=True)
                gradients, not_finite = torch.where(finite, gradients, 0).double(), not_finite + int((~finite).sum())
                norms = gradients.norm(dim=1)
                total += (bound.value / norms).clamp(max=1) @ gradients
                unclipped += int((norms <= bound.value).sum())
            total += torch.from_numpy(noise.gaussian((len(total),), plan.update_multiplier * bound.value)).to(total)
            for parameter, own in zip(parameters, torch.split(total / expected, sizes), strict=True):
                parameter.grad = own.view_as(parameter).to(parameter)
            step()
            if (share := bound.adapt(unclipped, len(drawn), expected)) is not None:
                shares.append(1 - share)
        if not_finite:  # This count has no noise, so it stays in the local log.
            log.warning("%d %ss' gradients are not finite, and count as zero", not_finite, plan.unit)
        return math.fsum(shares) / len(shares) if shares else None

    def gradient(self, batch: Any) -> Tensor:
        """Return the gradient of all trainable parameters as one vector."""
        parameters = self._trainable()  # Before the loss runs, since it may replace or freeze some.
        loss = self.loss(self.module, batch)
        found = (
            torch.autograd.grad(loss, parameters, materialize_grads=True)
            if loss.requires_grad
            else [*map(torch.zeros_like, parameters)]
        )
        return torch.cat([each.to_dense().reshape(-1) for each in found])

    def _trainable(self) -> list[Tensor]:
        return [each for each in self.module.parameters() if each.requires_grad]

    def _optimiser(self, parameters: list[Tensor]) -> Callable[[], None]:
        """Return a step with fresh state. For SGD, torch.optim is avoided, since it takes seconds to import."""
        anchors = [each.detach().clone() if self.proximal else each for each in parameters]
        named = dict(self.module.named_parameters())
        corrections = {id(named[name]): each for name, each in self.correction.items()}
        own_step = self.own_optimiser and eager_step(self.own_optimiser())
        velocities: dict[int, Tensor] = {}

        def step() -> None:
            for number, (parameter, anchor) in enumerate(zip(parameters, anchors, strict=True)):
                if (correction := corrections.get(id(parameter))) is not None:
                    parameter.data.add_(correction, alpha=-self.lr)
                if (change := parameter.grad) is None:
                    continue
                change = change.to_dense() + self.proximal * (parameter.data - anchor) if self.proximal else change
                if own_step:
                    parameter.grad = change
                    continue
                if self.momentum:
                    last = velocities.get(number)
                    change = change.clone() if last is None else last.mul_(self.momentum).add_(change)
                    velocities[number] = change
                parameter.data.add_(change, alpha=-self.lr)
            if own_step:
                own_step()

        return step

    def steps_in(self, order: Indices) -> int:
        return len(self._batches(order))

    def _batches(self, order: Indices) -> list[Indices]:
        """Cut the order into batches. Under batch normalisation, a last batch of one row joins the one before."""
        spare = bool(batch_norms(self.module))
        return np.split(order, range(self.batch, len(order) - spare, self.batch)) if len(order) else []

    def _per_unit_gradients(self, parameters: list[Tensor], units: list[Indices]) -> Iterator[Tensor]:
        """Yield the gradients in chunks, as matrices with one row for each privacy unit."""
        snapshot, size = ModuleSnapshot(self.module), max(1, _CHUNK_VALUES // sum(each.numel() for each in parameters))
        for chunk in (units[start : start + size] for start in range(0, len(units), size)):
            self.check()
            rows = None
            if not self.mixes_rows:
                # Not every model or batch works with vmap. A real error is raised again by the loop below.
                with suppress(Exception), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    rows = self._per_row_gradients(np.concatenate(chunk))
                snapshot.restore()
            if rows is None:
                for unit in chunk:
                    self.check()
                    found = self.gradient(self.read(unit))
                    snapshot.restore()
                    yield found[None]
            elif len(rows) == len(chunk):
                yield rows
            else:
                yield torch.stack([each.mean(0) for each in torch.split(rows, [*map(len, chunk)])])

    def _per_row_gradients(self, rows: Indices) -> Tensor:
        wrapped = _WithLoss(self.module, self.loss)
        learned = {name: each.detach() for name, each in wrapped.named_parameters() if each.requires_grad}

        def loss_of(values: dict[str, Tensor], row: Any) -> Tensor:
            batch = _pytree.tree_map(lambda each: each[None], row)
            return torch.as_tensor(torch.func.functional_call(wrapped, values, (batch,)))

        found = torch.vmap(torch.func.grad(loss_of), (None, 0), randomness="different")(learned, self.read(rows))
        return torch.cat([each.reshape(len(rows), -1) for each in found.values()], 1)


class _WithLoss(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, loss: Loss) -> None:
        super().__init__()
        self.module, self._loss = module, loss

    def forward(self, batch: Any) -> Tensor:
        return self._loss(self.module, batch)


@contextmanager
def _refusing_single_row(module: torch.nn.Module) -> Iterator[None]:
    """Raise if batch normalisation gets one value per channel. One image has many, so a hook checks the input."""

    def check_input(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].ndim > 1 and inputs[0].numel() == inputs[0].shape[1]:
            raise SingleRowBatch("Batch normalisation needs two rows or more in a batch. Raise the batch size.")

    with ExitStack() as hooks:
        for name in batch_norms(module):
            hooks.enter_context(module.get_submodule(name).register_forward_pre_hook(check_input))
        yield


def _norm(gradients: list[Tensor]) -> float:
    norms = [(each.coalesce().values() if each.is_sparse else each).norm(dtype=torch.float64) for each in gradients]
    return math.hypot(*torch.stack(norms).tolist()) if norms else 0.0  # One reading, since each waits for a GPU.


def default_loss(module: torch.nn.Module, batch: Any) -> Tensor:
    """The loss of a batch (inputs..., targets): cross-entropy for integer targets, or else squared error."""
    outputs, targets, functional = module(*batch[:-1]), batch[-1], torch.nn.functional
    if targets.is_floating_point():
        return functional.mse_loss(outputs.reshape(targets.shape), targets.to(outputs))
    if outputs.numel() == targets.numel():
        return functional.binary_cross_entropy_with_logits(outputs.reshape(targets.shape), targets.to(outputs))
    return functional.cross_entropy(outputs, targets.long())
