"""The parts of the compiled click models. A model's logits are the sum of its branches'."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from paceline.arrays import Floats
from paceline.models.ctr.settings import CtrSettings
from paceline.models.ctr.wiring import Wiring
from paceline.models.layers import cross, mlp
from paceline.models.layers.dropout import Dropout
from paceline.models.layers.pooling import Features
from paceline.models.rows.axes import NamedAxis, Tensors, layers


class Architecture(NamedTuple):
    """All that fixes a model's tensors."""

    settings: CtrSettings
    wiring: Wiring
    inputs: NamedAxis
    outputs: NamedAxis


@dataclass(frozen=True)
class BranchInputs:
    """What the branches see of some rows."""

    features: Features
    embeddings: Floats
    inputs: Floats  # Each field's sum of value times embedding, side by side, and then the numbers.
    dropout: Dropout | None


class BranchGradients(NamedTuple):
    """What a branch passes back."""

    of_inputs: Floats | None = None
    dense: Iterable[tuple[str, Floats]] = ()  # its own tensors' gradients
    of_features: Floats | None = None  # each one's row of the table


Backward = Callable[[Floats], BranchGradients]  # from the logits' gradients


class Branch(Protocol):
    spare_columns: int  # How many values it needs in an id's row, after the embedding.

    def __init__(self, architecture: Architecture, kernel: mlp.Kernel, dense: Mapping[str, Floats]) -> None: ...

    @staticmethod
    def tensors(architecture: Architecture) -> Tensors: ...

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]: ...


class Deep:
    """ReLU layers, and a linear output layer."""

    spare_columns = 0

    def __init__(self, architecture: Architecture, kernel: mlp.Kernel, dense: Mapping[str, Floats]) -> None:
        self._layers = mlp.Mlp(kernel, dense, len(architecture.settings.hidden))

    @staticmethod
    def tensors(architecture: Architecture) -> Tensors:
        return layers("layers", architecture.inputs, *architecture.settings.hidden, architecture.outputs)

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]:
        logits, seen = self._layers.forward(rows.inputs, rows.dropout)
        return logits, lambda grads: BranchGradients(*self._layers.backward(seen, grads, rows.dropout))


class Cross:
    """DCNv2's cross network (Wang et al., 2021), beside the deep layers."""

    spare_columns = 0

    def __init__(self, architecture: Architecture, kernel: mlp.Kernel, dense: Mapping[str, Floats]) -> None:
        self._layers = cross.CrossNetwork(kernel, dense, architecture.settings.cross_layers)

    @staticmethod
    def tensors(architecture: Architecture) -> Tensors:
        return layers("cross", *[architecture.inputs] * (architecture.settings.cross_layers + 1), architecture.outputs)

    def forward(self, rows: BranchInputs) -> tuple[Floats, Backward]:
        logits, seen = self._layers.forward(rows.inputs)
        return logits, lambda grads: BranchGradients(*self._layers.backward(seen, grads))
