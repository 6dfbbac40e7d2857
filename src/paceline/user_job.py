"""What a user gives to train a model of their own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from paceline.errors import InputError

BUILT_IN_METRICS = ("auc", "f1", "accuracy", "rmse", "mae")

_FUNCTIONS = {
    "model": "() -> torch.nn.Module, such as lambda: Net()",
    "loss": "(model, batch) -> the mean loss of those rows, or (sum, count)",
    "optimizer": "(parameters) -> an optimiser, such as lambda parameters: torch.optim.SGD(parameters, lr=0.1)",
    "schedule": "(optimizer) -> a learning-rate scheduler",
    "collate": "(items) -> a batch",
    "predict": "(model, batch) -> a prediction for each row",
    "target": "(batch) -> what each row's prediction should be",
    "read": "(path) -> a data set",
}
_LISTS = {"callbacks": "(step, model)", "loggers": "(step, values)"}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Job:
    """A PyTorch model, its data and its optimiser. docs/models.md describes each field.

    `optimizer` gets the list of the model's parameters, whose attribute `module` is the model itself.
    `schedule` is stepped after every step. `clip_norm` bounds the norm over all gradients. `valid` chooses the best
    epoch, and `test` only scores the result. A job without `data` takes the columns of a table.
    """

    model: Callable[..., Any]
    data: Any = None
    loss: Callable[[Any, Any], Any]
    optimizer: Callable[[Any], Any]
    schedule: Callable[[Any], Any] | None = None
    clip_norm: float | None = None
    valid: Any = None
    test: Any = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | Sequence[str] | Mapping[str, Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    num_workers: int = 0
    drop_last: bool = False
    sample_weights: Any = None
    lengths: Any = None
    callbacks: Sequence[Callable[[int, Any], object]] = ()
    loggers: Sequence[Callable[[int, dict[str, float]], object]] = ()
    average: float | str | None = None
    average_from: int = 0
    predict: Callable[[Any, Any], Any] | None = None
    target: Callable[[Any], Any] | None = None
    read: Callable[[str], Any] | None = None

    def __post_init__(self) -> None:
        for name, shape in _FUNCTIONS.items():
            given = getattr(self, name)
            missing = given is None and name in ("model", "loss", "optimizer")
            if missing or (given is not None and (not callable(given) or _is_instance(name, given))):
                raise InputError(f"The job's {name} is a {type(given).__name__}, but must be a function {shape}.")
        for name, arguments in _LISTS.items():
            if not isinstance(given := getattr(self, name), list | tuple) or not all(map(callable, given)):
                raise InputError(f"The job's {name} must be a list of functions that take {arguments}.")
        for name in ("data", "valid", "test"):
            check_dataset(getattr(self, name), f"The job's {name}")
        for name in ("num_workers", "average_from"):
            if not isinstance(given := getattr(self, name), Integral) or int(given) < 0:
                raise InputError(f"The job's {name} is {given!r}, but must be a whole number of at least 0.")
        if self.clip_norm is not None and not (isinstance(self.clip_norm, Real) and 0 < self.clip_norm < 1e38):
            raise InputError(f"The job's clip_norm is {self.clip_norm!r}, but must be a number above 0.")
        if self.average not in (None, "equal") and not (isinstance(self.average, Real) and 0 < self.average < 1):
            raise InputError(f'The job\'s average is {self.average!r}, but must be a decay such as 0.999, or "equal".')
        _check_metrics(self)


def is_iterable(dataset: object) -> bool:
    """Return whether a data set is read in its own order, and not by index."""
    is_declared = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    return is_declared or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def check_dataset(given: Any, name: str) -> None:
    kinds, said = {kind.__name__ for kind in type(given).__mro__}, f"{name} is a {type(given).__name__}"
    if isinstance(given, tuple) and 0 < len(given) < 5 and all(getattr(each, "ndim", 0) for each in given):
        raise InputError(f"{name} is a tuple of arrays. Write torch.utils.data.TensorDataset(...).")
    if kinds & {"DatasetDict", "IterableDatasetDict"}:
        raise InputError(f'{said}. Give one of its splits, such as ["train"].')
    if hasattr(given, "__next__") and "IterableDataset" not in kinds:
        raise InputError(f"{said}, which can be read only once. Give an object whose __iter__ starts anew each time.")
    is_dataset = (hasattr(given, "__iter__") or not is_iterable(given)) and not kinds & {"str", "set", "DataLoader"}
    if given is not None and not is_dataset:
        raise InputError(
            f"{said}, but must be a map-style or an iterable data set. "
            "For a DataLoader, give its .dataset: paceline batches and shuffles."
        )


def whole_set_metrics(job: Job) -> dict[str, Any]:
    """Return, by name, the metrics of predictions and targets. A built-in one is given as its name."""
    if isinstance(job.metrics, Mapping) or hasattr(job.metrics, "items"):  # torchmetrics' collections have items too.
        return dict(job.metrics.items())  # type: ignore[union-attr]
    return {} if job.metrics is None or callable(job.metrics) else {name: name for name in job.metrics}


def _check_metrics(job: Job) -> None:
    metrics: Any = job.metrics
    is_listed = isinstance(metrics, list | tuple) and all(isinstance(each, str) for each in metrics)
    if not (metrics is None or is_listed or hasattr(metrics, "items") or callable(metrics)) or (
        _is_instance("model", metrics) and hasattr(metrics, "compute") and not hasattr(metrics, "items")
    ):
        raise InputError(
            f"The job's metrics is a {type(metrics).__name__}, but must be a list of names, a dict of "
            "(predictions, targets) -> a number, or a function (model, batch) -> {name: the mean over those rows}."
        )
    for name, metric in whole_set_metrics(job).items():
        if not callable(metric) and metric not in BUILT_IN_METRICS:
            raise InputError(
                f"The job's metric {name} must be one of {', '.join(BUILT_IN_METRICS)}, a torchmetrics object, or a "
                "function (predictions, targets) -> a number."
            )
        if job.predict is None or (job.target is None and job.data is not None):
            raise InputError(
                f"The job's metric {name} compares predictions with targets. Give the job "
                "predict=lambda model, batch: ... and target=lambda batch: ..."
            )


def _is_instance(name: str, given: object) -> bool:
    """A module is callable too, but is neither a maker of models nor a loss of (model, batch)."""
    built_in = type(given).__module__.startswith("torch.nn")
    return hasattr(given, "state_dict") and not isinstance(given, type) and (name == "model" or built_in)
