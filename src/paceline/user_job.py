"""What a user gives to train a model of their own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from paceline.errors import InputError

_FUNCTIONS = {
    "model": "() -> torch.nn.Module, such as lambda: Net()",
    "loss": "(model, batch) -> the mean loss of those rows",
    "optimizer": "(parameters) -> an optimiser, such as lambda parameters: torch.optim.SGD(parameters, lr=0.1)",
    "schedule": "(optimizer) -> a learning-rate scheduler",
    "metrics": "(model, batch) -> {name: the mean over those rows}",
    "collate": "(items) -> a batch",
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Job:
    """A PyTorch model, its data and its optimiser.

    `optimizer` gets the list of the model's parameters, whose attribute `module` is the model itself.
    `schedule` is stepped after every step. `clip_norm` bounds the norm over all gradients. The data sets
    are map-style; `valid` chooses the best epoch by its loss, and `test` only scores the result.
    """

    model: Callable[[], Any]
    data: Any
    loss: Callable[[Any, Any], Any]
    optimizer: Callable[[Any], Any]
    schedule: Callable[[Any], Any] | None = None
    clip_norm: float | None = None
    valid: Any = None
    test: Any = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None
    collate: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        for name, shape in _FUNCTIONS.items():
            given = getattr(self, name)
            missing = given is None and name in ("model", "loss", "optimizer")
            if missing or (given is not None and (not callable(given) or _is_instance(name, given))):
                raise InputError(f"The job's {name} is a {type(given).__name__}, but must be a function {shape}.")
        for name in ("data", "valid", "test"):
            given = getattr(self, name)
            iterated = any(kind.__name__ == "IterableDataset" for kind in type(given).__mro__)
            indexed = hasattr(given, "__len__") and hasattr(given, "__getitem__") and not isinstance(given, str)
            if isinstance(given, tuple) and 0 < len(given) < 5 and all(getattr(each, "ndim", 0) for each in given):
                raise InputError(f"The job's {name} is a tuple of arrays. Write torch.utils.data.TensorDataset(...).")
            if (given is not None or name == "data") and (iterated or not indexed):
                raise InputError(
                    f"The job's {name} is a {type(given).__name__}, but must be a map-style data set, with a length "
                    "and items by index. For a DataLoader, give its .dataset: paceline batches and shuffles."
                )
        if self.clip_norm is not None and not (isinstance(self.clip_norm, Real) and 0 < self.clip_norm < 1e38):
            raise InputError(f"The job's clip_norm is {self.clip_norm!r}, but must be a number above 0.")


def _is_instance(name: str, given: object) -> bool:
    """A module is callable too, but is neither a maker of models nor a loss of (model, batch)."""
    built_in = type(given).__module__.startswith("torch.nn")
    return hasattr(given, "state_dict") and not isinstance(given, type) and (name == "model" or built_in)
