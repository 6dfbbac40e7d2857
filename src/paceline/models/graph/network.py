"""What the tasks ask of a model's layers, whichever kernel computes them."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from paceline.arrays import Floats
from paceline.data.graph.sampling import Block
from paceline.models.graph.sample import Sample

LossGradient = Callable[[Floats], Floats]  # the loss's derivative at these outputs


class GraphNetwork(Protocol):
    """The network at one step's values. Several threads may use it at once."""

    depth: int

    def layer(self, number: int, inputs: Any, block: Block | None) -> Floats:
        """Return a layer's outputs, after its ReLU if it has one."""

    def gradients(self, sample: Sample, loss_gradient: LossGradient) -> Iterator[tuple[str, Floats]]:
        """Yield the gradient of the sample's embeddings if the model has any, and then the others, last layer first."""
