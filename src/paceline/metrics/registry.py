"""Objectives by their descriptions, which travel with the scores."""

from typing import Any

from paceline.metrics.heads import Head, Heads
from paceline.metrics.objectives import BINARY, MULTICLASS, MULTILABEL, OWN_LOSS, Regression
from paceline.metrics.retrieval import Retrieval

_PLAIN = {each.name: each for each in (BINARY, MULTICLASS, MULTILABEL, OWN_LOSS)}
_WITH_ARGUMENTS = {each.name: each for each in (Regression, Retrieval)}


def objective_from(described: dict[str, Any]) -> Any:
    """Return the objective that gave this as its `described`."""
    name, arguments = described["name"], {key: value for key, value in described.items() if key != "name"}
    if name == Heads.name:
        return Heads(
            tuple(Head(**each | {"objective": objective_from(each["objective"])}) for each in arguments["heads"])
        )
    return _PLAIN[name] if name in _PLAIN else _WITH_ARGUMENTS[name](**arguments)
