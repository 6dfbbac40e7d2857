"""Federated learning. Use `Client` to write your own rounds."""

# The rest of this package is private. Start reading it at run.py.

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.federated.client import Client, Result

__all__ = ["Client", "Result"]


def __getattr__(name: str) -> Any:
    """Import these on first use. They need PyTorch, and the built-in models do not."""
    if name in __all__:
        from paceline.federated import client

        return getattr(client, name)
    raise AttributeError(f"module 'paceline.federated' has no attribute {name!r}")
