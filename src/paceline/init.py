"""Distributions for a table's first values."""

from paceline.library.definition import Normal, Uniform

__all__ = ["Normal", "Uniform"]
