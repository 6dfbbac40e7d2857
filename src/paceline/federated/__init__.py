"""Federated learning. `Client` is for writing your own rounds; the rest is behind the command."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.federated.client import Client, Result

__all__ = ["Client", "Result"]


def __getattr__(name: str) -> Any:
    """They need PyTorch, which the built-in models can do without."""
    if name in __all__:
        from paceline.federated import client

        return getattr(client, name)
    raise AttributeError(f"module 'paceline.federated' has no attribute {name!r}")
