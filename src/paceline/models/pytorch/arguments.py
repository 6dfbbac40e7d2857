"""Matching --arg with the parameters of the function that makes a job."""

import inspect
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any

from paceline.config import kinds
from paceline.errors import InputError

_KINDS: dict[Any, kinds.Kind] = {
    bool: kinds.switch,
    int: kinds.whole(-(2**63), 2**63),
    float: kinds.number("a number", lambda _: True),
    str: str,
    Path: Path,
}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number"}


def typed_arguments(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in the types that the function's annotations, or else its defaults, call for."""
    parameters = inspect.signature(function).parameters
    with suppress(NameError):  # Annotations may be text that names what is imported only for type checkers.
        parameters = inspect.signature(function, eval_str=True).parameters
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in (name for name in given if name not in named and not takes_any):
        raise InputError(f"The function job has no argument {name}. It takes {', '.join(named) or 'none'}.")
    for name in (name for name, each in named.items() if each.default is each.empty and name not in given):
        raise InputError(f"The function job needs {name}, which has no default. Add --arg {name}=VALUE.")
    typed = {}
    for name, value in given.items():
        try:
            typed[name] = _converted(value, _type_of(named.get(name)))
        except ValueError as expected:
            raise InputError(f"--arg {name} is {value!r}, but must be {expected}.") from None
    return typed


def _type_of(parameter: inspect.Parameter | None) -> Any:
    if parameter is None:
        return Any
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    kind = type(parameter.default)
    return int | float if kind is int else kind  # A default of 0 often stands for a rate.


def _converted(value: Any, kind: Any) -> Any:
    origin, options = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        if NoneType in options and str(value).lower() == "none":
            return None
        for option in (each for each in options if each is not NoneType):
            with suppress(ValueError):
                return _converted(value, option)
        raise ValueError(" or ".join(_EXPECTED.get(each, getattr(each, "__name__", "")) for each in options))
    if origin is typing.Literal:
        for option in (each for each in options if str(each) == str(value)):
            return option
        raise ValueError(f"one of {', '.join(map(str, options))}")
    if origin in (list, tuple):
        return origin(kinds.list_of(lambda each: _converted(each, options[0] if options else Any))(value))
    if kind in _KINDS:
        try:
            return _KINDS[kind](value)
        except (TypeError, ValueError):
            raise ValueError(_EXPECTED.get(kind, "a path")) from None
    if not isinstance(value, str):
        return value
    return _converted(value, int | float | bool | str | None if value not in ("on", "off") else str)
