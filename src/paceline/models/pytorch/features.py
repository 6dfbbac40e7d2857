"""What a run stores about a user's model. Reading it needs neither their code nor PyTorch."""

import math
from typing import Any

from paceline.config.schema import Settings
from paceline.embedding.table import TableSpec
from paceline.ps.layout import ModelSpec


def having(features: dict[str, Any], trait: str) -> list[str]:
    """Return the names of the tensors that have a role, or a trait. The first release noted only `left_out`.

    Roles: `learned`, `constant`, or `moving` for a buffer that the loss changes. Traits:
    left_out: it requires a gradient, but the optimiser was not given it.
    frozen: the optimiser has it, but at the start it requires no gradient. If `thawable`, it has the type to learn.
    rewritten: a parameter that the loss writes to.
    stepped: a constant that the optimiser's step writes to, such as an average of the weights.
    infinite: not all of its values are finite, by design.
    lowest, highest: a moving buffer that starts at inf, or at -inf, and so is a running minimum or maximum.
    """
    return [name for name, each in features["tensors"].items() if each["role"] == trait or each.get(trait)]


def learning_at_start(features: dict[str, Any]) -> dict[str, bool]:
    """Return, for each parameter that might learn, whether it requires a gradient."""
    return dict.fromkeys(having(features, "learned"), True) | dict.fromkeys(having(features, "frozen"), False)


def steps_on_servers(settings: Settings) -> bool:
    return settings.workers > 0 and not settings.allreduce


def carrier_of(name: str) -> str:
    return f"{name}/written"


def spec_of(settings: Settings, features: dict[str, Any]) -> ModelSpec:
    shapes = {name: tuple(each["shape"]) for name, each in features["tensors"].items()}
    learned, moving, rewritten = (having(features, trait) for trait in ("learned", "moving", "rewritten"))
    extremes = having(features, "lowest") + having(features, "highest")
    # Servers send every tensor of theirs at every step, so they do not hold a frozen one in case it thaws.
    stepped = having(features, "stepped") if steps_on_servers(settings) else []
    thawable = [] if steps_on_servers(settings) else having(features, "thawable")
    # Sums cannot give a minimum, so each slice has a row of its own: its values, and a 1.
    carriers = {carrier_of(name): (settings.batch, math.prod(shapes[name]) + 1) for name in extremes}
    carriers |= {carrier_of(name): shapes[name] for name in rewritten}
    # Last layer first, the order in which a backward pass finishes them.
    dense = {name: shapes[name] for name in (*reversed(learned), *moving, *thawable, *stepped, *rewritten)}
    usual = {*learned, *moving}.difference(extremes)
    return ModelSpec(
        dense | carriers,
        {name: TableSpec(**spec) for name, spec in features["tables"].items()},
        None,
        settings.exact_bits if settings.exact else None,
        buffers=(*moving, *stepped, *carriers),
        constants=tuple(name for name in having(features, "constant") if name not in dense),
        seldom=tuple(name for name in (*dense, *carriers) if name not in usual),
        carriers={carrier_of(name): name for name in (*extremes, *rewritten)},
        undivided=features.get("custom_optimizer", False),
        clip_norm=features["clip_norm"],
        double=features["double"],
    )
