"""What a run stores about a user's model. Reading it needs neither their code nor PyTorch."""

import math
from typing import Any

from paceline.config.schema import Settings
from paceline.embedding.limited import Limits
from paceline.embedding.table import TableSpec
from paceline.errors import InputError
from paceline.ps.layout import ModelSpec


def having(features: dict[str, Any], trait: str) -> list[str]:
    """Return the names of the tensors that have this role or trait. The first release stored only `left_out`.

    Roles: `learned`, `constant`, or `moving` for a buffer that the forward pass changes. Traits:
    left_out: it requires a gradient, but the optimiser does not hold it.
    frozen: the optimiser holds it, but it starts without requires_grad. If `thawable`, it may be unfrozen later.
    rewritten: a parameter that the forward pass writes to.
    stepped: a constant that the optimiser's step writes to, such as an average of the weights.
    watched: a moving buffer of a loop, which may well never change.
    infinite: it holds values that are not finite on purpose, as a mask does.
    lowest, highest: a moving buffer that starts at inf or -inf, and so is a running minimum or maximum.
    """
    return [name for name, each in features["tensors"].items() if each["role"] == trait or each.get(trait)]


def learning_at_start(features: dict[str, Any]) -> dict[str, bool]:
    """Return whether each parameter that the optimiser holds requires a gradient at the start."""
    return dict.fromkeys(having(features, "learned"), True) | dict.fromkeys(having(features, "frozen"), False)


def steps_on_servers(settings: Settings) -> bool:
    return settings.workers > 0 and not settings.allreduce


def carrier_of(name: str) -> str:
    """Return the name under which the forward pass's writes to a tensor are pushed."""
    return f"{name}/written"


def spec_of(settings: Settings, features: dict[str, Any]) -> ModelSpec:
    shapes = {name: tuple(each["shape"]) for name, each in features["tensors"].items()}
    learned, moving, rewritten = (having(features, trait) for trait in ("learned", "moving", "rewritten"))
    extremes = having(features, "lowest") + having(features, "highest")
    # Servers send all their tensors at every step, so they hold no frozen ones.
    stepped = having(features, "stepped") if steps_on_servers(settings) else []
    thawable = [] if steps_on_servers(settings) else having(features, "thawable")
    # A sum cannot give a minimum, so each slice writes its own row: its values, then a 1 to mark it as used.
    carriers = {carrier_of(name): (settings.batch, math.prod(shapes[name]) + 1) for name in extremes}
    carriers |= {carrier_of(name): shapes[name] for name in rewritten}
    # Last layer first, the order in which a backward pass finishes them.
    dense = {name: shapes[name] for name in (*reversed(learned), *moving, *thawable, *stepped, *rewritten)}
    usual = {*learned, *moving}.difference(extremes, having(features, "watched"))
    if features.get("several_optimizers"):  # Each update is then of some of the tensors, and only those should travel.
        usual = set()
    limits = Limits(*(getattr(settings, name, default) for name, default in vars(Limits()).items()))
    return ModelSpec(
        dense | carriers,
        {name: TableSpec(**spec) for name, spec in features["tables"].items()},
        None,
        settings.exact_bits if settings.exact else None,
        buffers=(*moving, *stepped, *carriers),
        constants=tuple(name for name in having(features, "constant") if name not in dense),
        seldom=tuple(name for name in (*dense, *carriers) if name not in usual),
        carriers={carrier_of(name): name for name in (*extremes, *rewritten)},
        undivided=features.get("custom_optimizer", False) or features.get("callbacks", False),
        lockstep=features.get("lockstep", False) and settings.slack is not None,
        follows_validation=features.get("plateau", False),
        limits=None if limits == Limits() else limits,
        clip_norm=features["clip_norm"],
        double=features["double"],
    )


def check_same_model(now: dict[str, Any], stored: dict[str, Any]) -> None:
    def parts(features: dict[str, Any]) -> dict[str, Any]:
        tensors = {name: f"{each['dtype']} {each['shape']}" for name, each in features["tensors"].items()}
        tables = {name: f"a table of {spec['dim']}" for name, spec in features["tables"].items()}
        return tensors | tables | {"the optimiser": features["optimizer"]}

    has, had = parts(now), parts(stored)
    for name in sorted(has.keys() | had.keys()):
        if has.get(name) != had.get(name):
            raise InputError(
                f"The job has changed: {name} was {had.get(name, 'absent')} and is {has.get(name, 'absent')}. "
                "Put it back, or train from scratch."
            )
