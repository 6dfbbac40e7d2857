"""Distributed training that gives the same model as one machine, sooner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.errors import InputError, PacelineError

if TYPE_CHECKING:
    from paceline import federated, init, nn, optim, plugins
    from paceline.api import check, train
    from paceline.data.sparse import SparseRows
    from paceline.library.client import Client, Clock, connect
    from paceline.library.reader import read_rows
    from paceline.library.service import Cluster, start
    from paceline.library.table import LocalCopy, Table, Ticket
    from paceline.models.pytorch.in_step import gather, log, rank
    from paceline.models.pytorch.losses import token_loss
    from paceline.serving.model import Model, load
    from paceline.user_job import Job
    from paceline.user_loop import Loop

__version__ = "0.1.0"
__all__ = [
    "Client", "Clock", "Cluster", "InputError", "Job", "LocalCopy", "Loop", "Model", "PacelineError", "SparseRows",
    "Table", "Ticket", "check", "connect", "federated", "gather", "init", "load", "log", "nn", "optim", "plugins",
    "rank", "read_rows", "start", "token_loss", "train",
]  # fmt: skip

# Imported on first use, so that `paceline --help` does not wait for the compiler.
_MODULES = ("federated", "init", "nn", "optim", "plugins")
_HOMES = {
    "api": ("check", "train"),
    "user_job": ("Job",),
    "user_loop": ("Loop",),
    "models.pytorch.in_step": ("gather", "log", "rank"),
    "models.pytorch.losses": ("token_loss",),
    "data.sparse": ("SparseRows",),
    "library.client": ("Client", "Clock", "connect"),
    "library.reader": ("read_rows",),
    "library.service": ("Cluster", "start"),
    "library.table": ("LocalCopy", "Table", "Ticket"),
    "serving.model": ("Model", "load"),
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"paceline.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"paceline.{home}"), name)
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
