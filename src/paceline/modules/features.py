"""What a run stores about a user's model. Reading it needs neither their code nor PyTorch."""

from typing import Any

from paceline.ps.layout import ModelSpec
from paceline.settings.schema import Settings
from paceline.tables.table import TableSpec


def spec_of(settings: Settings, features: dict[str, Any]) -> ModelSpec:
    def having(*roles: str) -> dict[str, tuple[int, ...]]:
        return {name: tuple(each["shape"]) for name, each in features["tensors"].items() if each["role"] in roles}

    return ModelSpec(
        # Last layer first, the order in which a backward pass finishes them.
        dict(reversed(having("learned").items())) | having("moving"),
        {name: TableSpec(**spec) for name, spec in features["tables"].items()},
        None,
        settings.exact_bits if settings.exact else None,
        buffers=tuple(having("moving")),
        constants=tuple(having("constant")),
        clip_norm=features["clip_norm"],
        double=features["double"],
    )
