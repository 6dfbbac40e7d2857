"""The rules by which servers step a table's rows."""

from paceline.embedding.rules import FTRL, SGD, Adagrad, Adam, Add, Assign, Momentum

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "Add", "Assign", "Momentum"]
