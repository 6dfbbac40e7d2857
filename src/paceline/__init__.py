"""Distributed training that gives the same model as one machine, sooner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.errors import InputError, PacelineError

if TYPE_CHECKING:
    from paceline.serving.model import Model, load

__version__ = "0.1.0"
__all__ = ["InputError", "Model", "PacelineError", "load"]

# Imported on first use, so that `paceline --help` does not wait for the compiler.
_HOMES = {"Model": "paceline.serving.model", "load": "paceline.serving.model"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
