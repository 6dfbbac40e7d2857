"""Choosing the table rule that matches the user's PyTorch optimiser."""

from typing import Any, NamedTuple

import torch

from paceline.embedding.rules import SGD, Adagrad, Adam, Momentum, Rule
from paceline.errors import InputError
from paceline.models.pytorch.embedding import _TableModule

_UNSUPPORTED = ("nesterov", "dampening", "amsgrad", "maximize", "lr_decay", "initial_accumulator_value")


class TableRule(NamedTuple):
    rule: Rule
    decay: float = 0.0  # Weight decay that is added to the gradient.
    shrink: float = 1.0  # Decoupled weight decay, as a factor on the row.


def table_rule(name: str, table: _TableModule, optimiser: torch.optim.Optimizer) -> TableRule | None:
    """Return the rule at the scheduler's present rate, or None for a frozen table."""
    if not table.rows.requires_grad:
        return None
    if table.optimizer is not None:
        return TableRule(table.optimizer)
    groups = [group for group in optimiser.param_groups if any(each is table.rows for each in group["params"])]
    if not groups:
        return None
    group: dict[str, Any] = groups[0]
    kind, rate, decay = type(optimiser), float(group["lr"]), float(group.get("weight_decay", 0))
    unsupported = [f" with {option}" for option in _UNSUPPORTED if group.get(option)]
    if kind is torch.optim.SGD and not unsupported:
        return TableRule(Momentum(rate, group["momentum"]) if group["momentum"] else SGD(rate), decay)
    if kind is torch.optim.Adagrad and not unsupported:
        return TableRule(Adagrad(rate, group["eps"]), decay)
    if kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SparseAdam) and not unsupported:
        rule = Adam(rate, (float(group["betas"][0]), float(group["betas"][1])), group["eps"])
        decoupled = kind is torch.optim.AdamW or group.get("decoupled_weight_decay")
        return TableRule(rule, shrink=1 - rate * decay) if decoupled else TableRule(rule, decay)
    raise InputError(
        f"The table {name or 'of the model'} cannot be stepped row by row as {kind.__name__}{''.join(unsupported[:1])} "
        "would. Give it a rule of its own: paceline.nn.Embedding(dim, optimizer=paceline.optim.Adagrad(lr=0.05))."
    )
