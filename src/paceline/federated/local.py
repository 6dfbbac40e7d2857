"""A client's local epochs on any PyTorch model: SGD, with percentile clipping or under differential privacy."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from paceline.arrays import Indices
from paceline.errors import InputError
from paceline.federated.clipping import Bound, factor_for
from paceline.federated.privacy import noise
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.snapshot import ModuleSnapshot
from paceline.federated.stopping import Check, go_on
from paceline.models.pytorch.survey import batch_norms

Loss = Callable[[torch.nn.Module, Any], Tensor]
Read = Callable[[Indices], Any]  # returns those rows as a batch, on the model's device

_CHUNK_VALUES = 1 << 24  # of the rows' own gradients

log = logging.getLogger(__name__)


class LoneRow(InputError):
    """Batch normalisation was given one value for each channel, which has no variance."""


@dataclass(frozen=True)
class LocalTrainer:
    """The module's parts must be in the modes that they train in."""

    module: torch.nn.Module
    loss: Loss
    read: Read
    batch: int
    lr: float
    momentum: float = 0.0
    proximal: float = 0.0
    mixes_rows: bool = False  # Whether `read` may let one row change another, as a collate that pads or mixes does.
    check: Check = go_on

    def epochs(self, orders: list[Indices], percentile: float | None, history: list[float]) -> list[dict[str, Any]]:
        """Return each epoch's mean loss, mean norm and last threshold. Each step's norm joins the `history`."""
        parameters = list[Tensor](self.module.parameters())  # Frozen ones too, since the loss may thaw them.
        step, records = self._optimiser(parameters), []
        for order in orders:
            losses, sizes, norms, threshold, skipped, barren = [], [], [], None, 0, 0
            for rows in (batches := self._batches(order)):
                self.check()
                self.module.zero_grad()
                with _refusing_a_lone_row(self.module) if len(rows) == 1 else ExitStack():
                    loss = self.loss(self.module, self.read(rows))
                if not loss.requires_grad:  # These rows may have used nothing that learns.
                    if (barren := barren + 1) == len(batches):
                        raise InputError("The loss has no gradient. Look for detach, item or no_grad on its way.")
                else:
                    loss.backward()  # type: ignore[no-untyped-call]
                gradients = [each.grad for each in parameters if each.grad is not None]
                if not math.isfinite(norm := math.hypot(*map(_norm, gradients))):
                    skipped += 1  # It must reach neither the weights nor the history.
                    continue
                norms.append(norm)
                history.append(norm)
                if percentile is not None:
                    threshold = float(np.percentile(history, percentile))
                    for each in gradients:
                        each.mul_(factor_for(norm, threshold))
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

    def private_steps(self, plan: PrivacyPlan, bound: Bound, units: list[Indices]) -> float | None:
        """DP-SGD (Abadi et al., 2016), where a unit's gradient is the mean over its rows.

        Whatever the module writes as it runs is undone, so it changes by the noised steps alone, and no unit
        reaches another's gradient. Return an adaptive bound's clipped share, with its noise.
        """
        parameters = self._learned()
        step = self._optimiser(parameters)
        expected, shares, broken = plan.sampling_rate * len(units), [], 0
        for _ in range(plan.steps_per_round):
            drawn = [units[each] for each in noise.poisson_sample(len(units), plan.sampling_rate)]
            sizes = [each.numel() for each in parameters]
            total, unclipped = torch.zeros(sum(sizes), dtype=torch.float64, device=parameters[0].device), 0
            for gradients in self._units_gradients(parameters, drawn):
                finite = gradients.isfinite().all(1, keepdim=True)
                gradients, broken = torch.where(finite, gradients, 0).double(), broken + int((~finite).sum())
                norms = gradients.norm(dim=1)
                total += (bound.value / norms).clamp(max=1) @ gradients
                unclipped += int((norms <= bound.value).sum())
            total += torch.from_numpy(noise.gaussian((len(total),), plan.update_multiplier * bound.value)).to(total)
            for parameter, own in zip(parameters, torch.split(total / expected, sizes), strict=True):
                parameter.grad = own.view_as(parameter).to(parameter)
            step()
            if (share := bound.adapt(unclipped, len(drawn), expected)) is not None:
                shares.append(1 - share)
        if broken:  # Only this machine's log may know, since no noise covers it.
            log.warning("%d %ss' gradients are not finite, and count as zero", broken, plan.unit)
        return math.fsum(shares) / len(shares) if shares else None

    def gradient(self, batch: Any) -> Tensor:
        """Return it flat, over all that learns."""
        parameters = self._learned()  # Before the loss runs, since it may replace or freeze some.
        loss = self.loss(self.module, batch)
        found = (
            torch.autograd.grad(loss, parameters, materialize_grads=True)
            if loss.requires_grad
            else [*map(torch.zeros_like, parameters)]
        )
        return torch.cat([each.to_dense().reshape(-1) for each in found])

    def _learned(self) -> list[Tensor]:
        return [each for each in self.module.parameters() if each.requires_grad]

    def _optimiser(self, parameters: list[Tensor]) -> Callable[[], None]:
        """Written out, since making a torch optimiser takes seconds of imports. Momentum starts anew in each round."""
        anchors = [each.detach().clone() if self.proximal else each for each in parameters]
        velocities: dict[int, Tensor] = {}

        def step() -> None:
            for number, (parameter, anchor) in enumerate(zip(parameters, anchors, strict=True)):
                if (change := parameter.grad) is not None:
                    change = change.to_dense() + self.proximal * (parameter.data - anchor) if self.proximal else change
                    if self.momentum:
                        change = (
                            velocities[number].mul_(self.momentum).add_(change)
                            if number in velocities
                            else change.clone()
                        )
                        velocities[number] = change
                    parameter.data.add_(change, alpha=-self.lr)

        return step

    def _batches(self, order: Indices) -> list[Indices]:
        """One row alone has no batch statistics, so where those are needed it joins the batch before it."""
        spare = bool(batch_norms(self.module))
        return np.split(order, range(self.batch, len(order) - spare, self.batch)) if len(order) else []

    def _units_gradients(self, parameters: list[Tensor], units: list[Indices]) -> Iterator[Tensor]:
        """Yield matrices with a row for each unit."""
        kept, size = ModuleSnapshot(self.module), max(1, _CHUNK_VALUES // sum(each.numel() for each in parameters))
        for chunk in (units[start : start + size] for start in range(0, len(units), size)):
            self.check()
            rows = None
            if not self.mixes_rows:
                # Not every model or batch can be vectorised. A real fault recurs below.
                with suppress(Exception), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    rows = self._rows_gradients(np.concatenate(chunk))
                kept.restore()
            if rows is None:
                for unit in chunk:
                    self.check()
                    found = self.gradient(self.read(unit))
                    kept.restore()
                    yield found[None]
            elif len(rows) == len(chunk):
                yield rows
            else:
                yield torch.stack([each.mean(0) for each in torch.split(rows, [*map(len, chunk)])])

    def _rows_gradients(self, rows: Indices) -> Tensor:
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
def _refusing_a_lone_row(module: torch.nn.Module) -> Iterator[None]:
    """One image has many values for each channel, so only the layer's input can tell."""

    def look(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].ndim > 1 and inputs[0].numel() == inputs[0].shape[1]:
            raise LoneRow("Batch normalisation needs two rows or more in a batch. Raise the batch size.")

    with ExitStack() as hooks:
        for name in batch_norms(module):
            hooks.enter_context(module.get_submodule(name).register_forward_pre_hook(look))
        yield


def _norm(gradient: Tensor) -> float:
    return float((gradient.coalesce().values() if gradient.is_sparse else gradient).norm(dtype=torch.float64))


def usual_loss(module: torch.nn.Module, batch: Any) -> Tensor:
    """Of (inputs..., targets): cross-entropy for whole targets, on one logit or many; else squared error."""
    outputs, targets, functional = module(*batch[:-1]), batch[-1], torch.nn.functional
    if targets.is_floating_point():
        return functional.mse_loss(outputs.reshape(targets.shape), targets.to(outputs))
    if outputs.numel() == targets.numel():
        return functional.binary_cross_entropy_with_logits(outputs.reshape(targets.shape), targets.to(outputs))
    return functional.cross_entropy(outputs, targets.long())
