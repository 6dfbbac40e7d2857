"""A client's local epochs on any PyTorch model: SGD, with percentile clipping or under differential privacy."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Indices
from paceline.federated import noise
from paceline.federated.accounting import Plan
from paceline.federated.clipping import Bound, factor_for

Loss = Callable[[torch.nn.Module, Any], Tensor]
Read = Callable[[Indices], Any]  # returns those rows as a batch, on the model's device

_CHUNK_VALUES = 1 << 24  # of the rows' own gradients

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Local:
    module: torch.nn.Module
    loss: Loss
    read: Read
    batch: int
    lr: float
    momentum: float = 0.0
    proximal: float = 0.0

    def epochs(self, orders: list[Indices], percentile: float | None, history: list[float]) -> list[dict[str, Any]]:
        """Return each epoch's mean loss, mean norm and last threshold. Each step's norm joins the `history`."""
        parameters, step = self._optimiser()
        records = []
        for order in orders:
            total, norms, threshold, skipped = 0.0, [], None, 0
            for rows in self._batches(order):
                self.module.zero_grad()
                (loss := self.loss(self.module, self.read(rows))).backward()  # type: ignore[no-untyped-call]
                gradients = [each.grad for each in parameters if each.grad is not None]
                if not math.isfinite(
                    norm := math.hypot(*(float(each.norm(dtype=torch.float64)) for each in gradients))
                ):
                    skipped += 1  # It must reach neither the weights nor the history.
                    continue
                norms.append(norm)
                history.append(norm)
                if percentile is not None:
                    threshold = float(np.percentile(history, percentile))
                    for each in gradients:
                        each.mul_(factor_for(norm, threshold))
                step()
                total += loss.item() * len(rows)
            mean_norm = math.fsum(norms) / len(norms) if norms else None
            records.append(
                {
                    "loss": total / max(1, len(order)),
                    "mean_norm": mean_norm,
                    "threshold": threshold,
                    "skipped_steps": skipped,
                }
            )
        return records

    def private_steps(self, plan: Plan, bound: Bound, units: list[Indices]) -> float | None:
        """DP-SGD (Abadi et al., 2016), where a unit's gradient is the mean over its rows.

        Return an adaptive bound's clipped share, with its noise.
        """
        parameters, step = self._optimiser()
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

    def _optimiser(self) -> tuple[list[Tensor], Callable[[], None]]:
        """Written out, since making a torch optimiser takes seconds of imports. Momentum starts anew in each round."""
        self.module.train()
        parameters: list[Tensor] = [each for each in self.module.parameters() if each.requires_grad]
        anchors, velocities = [each.detach().clone() for each in parameters], dict[int, Tensor]()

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

        return parameters, step

    def _batches(self, order: Indices) -> list[Indices]:
        """One row alone has no batch statistics, so where those are needed it joins the batch before it."""
        spare = any(isinstance(each, torch.nn.modules.batchnorm._BatchNorm) for each in self.module.modules())
        return np.split(order, range(self.batch, len(order) - spare, self.batch)) if len(order) else []

    def _units_gradients(self, parameters: list[Tensor], units: list[Indices]) -> Iterator[Tensor]:
        """Yield matrices with a row for each unit."""
        size = max(1, _CHUNK_VALUES // sum(each.numel() for each in parameters))
        for chunk in (units[start : start + size] for start in range(0, len(units), size)):
            try:
                rows = self._rows_gradients(np.concatenate(chunk))
            except (RuntimeError, ValueError, TypeError):  # Not every model or batch can be vectorised.
                for unit in chunk:
                    found = torch.autograd.grad(
                        self.loss(self.module, self.read(unit)), parameters, materialize_grads=True
                    )
                    yield torch.cat([each.to_dense().reshape(-1) for each in found])[None]
            else:
                yield (
                    rows
                    if len(rows) == len(chunk)
                    else torch.stack([each.mean(0) for each in torch.split(rows, [*map(len, chunk)])])
                )

    def _rows_gradients(self, rows: Indices) -> Tensor:
        wrapped = _WithLoss(self.module, self.loss)
        learned = {name: each.detach() for name, each in wrapped.named_parameters() if each.requires_grad}

        def loss_of(values: dict[str, Tensor], row: list[Tensor]) -> Tensor:
            return torch.as_tensor(torch.func.functional_call(wrapped, values, ([each[None] for each in row],)))

        found = torch.vmap(torch.func.grad(loss_of), (None, 0), randomness="different")(learned, list(self.read(rows)))
        return torch.cat([each.reshape(len(rows), -1) for each in found.values()], 1)


class _WithLoss(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, loss: Loss) -> None:
        super().__init__()
        self.module, self._loss = module, loss

    def forward(self, batch: Any) -> Tensor:
        return self._loss(self.module, batch)


def usual_loss(module: torch.nn.Module, batch: Any) -> Tensor:
    """Of (inputs..., targets): cross-entropy for whole targets, on one logit or many; else squared error."""
    outputs, targets, functional = module(*batch[:-1]), batch[-1], torch.nn.functional
    if targets.is_floating_point():
        return functional.mse_loss(outputs.reshape(targets.shape), targets.to(outputs))
    if outputs.numel() == targets.numel():
        return functional.binary_cross_entropy_with_logits(outputs.reshape(targets.shape), targets.to(outputs))
    return functional.cross_entropy(outputs, targets.long())
