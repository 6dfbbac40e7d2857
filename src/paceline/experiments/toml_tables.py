"""Reading the tables of an experiment's or a study's file, with errors that name the place."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.config.catalogue import TABLES
from paceline.config.kinds import Kind
from paceline.config.sources import Given, flattened, load_toml, read_values
from paceline.errors import InputError


def listed(item: Kind) -> Kind:
    def read(value: Any) -> list[Any]:
        if not isinstance(value, list) or not value:
            raise ValueError("a list that is not empty")
        try:
            return list(map(item, value))
        except ValueError as expected:
            raise ValueError(f"a list, each {expected}") from None

    return read


class TomlTable:
    """One table. It remembers the keys that were asked for, so that `close` can refuse any other."""

    def __init__(self, values: Mapping[str, Any], file: Path, name: str = "") -> None:
        # TOML reads `arg.lr` as a table, but it is one setting like any other.
        nested = {key: each for key, each in values.items() if key in TABLES and isinstance(each, dict)}
        self.values = {key: each for key, each in values.items() if key not in nested} | flattened(nested)
        self.file, self._name = file, name
        self._known: list[str] = []
        self.place = f"{file}, [{name}]: " if name else f"{file}: "

    @classmethod
    def read(cls, file: Path, quick: bool) -> "TomlTable":
        """Read a file. With `quick`, its [quick] table overrides the rest."""
        values = load_toml(file)
        smaller = cls(values, file).table("quick").values
        if quick and not smaller:
            raise InputError(f"{file} has no [quick] table. Add one, or leave --quick out.")
        values.pop("quick", None)
        return cls(_overlaid(values, smaller) if quick else values, file)

    def take(self, key: str, kind: Kind, default: Any = None) -> Any:
        self._known.append(key)
        try:
            return kind(self.values[key]) if key in self.values else default
        except ValueError as expected:
            raise InputError(f"{self.place}{key} is {self.values[key]!r:.200}, but must be {expected}.") from None

    def require(self, key: str, kind: Kind) -> Any:
        if key not in self.values:
            raise InputError(f"{self.place}{key} is missing. Add it.")
        return self.take(key, kind)

    def table(self, key: str) -> "TomlTable":
        return TomlTable(self.take(key, _table, {}), self.file, f"{self._name}.{key}" if self._name else key)

    def tables(self, key: str) -> list["TomlTable"]:
        return [TomlTable(each, self.file, key) for each in self.take(key, listed(_table), [])]

    def settings(self) -> Given:
        """Return the keys that have not been read yet, as settings of `train`."""
        return read_values({key: value for key, value in self.values.items() if key not in self._known}, self.place)

    def choices(self, key: str) -> tuple[str, list[Any]]:
        """Return a setting's name, and the values that are listed for it."""
        pairs = [read_values({key: value}, self.place).popitem() for value in self.take(key, listed(lambda any: any))]
        if len({value for _, value in pairs}) < len(pairs):
            raise InputError(f"{self.place}{key} lists a value twice. List each once.")
        return pairs[0][0], [value for _, value in pairs]

    def close(self) -> None:
        for key in (key for key in self.values if key not in self._known):
            near = difflib.get_close_matches(key, self._known, 1, 0.7)
            advice = f"Did you mean {near[0]!r}?" if near else f"The keys here are {', '.join(self._known)}."
            raise InputError(f"{self.place}There is no key {key!r}. {advice} Settings of `train` go under [base].")


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a table")
    return value


def _overlaid(values: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(values.get(key), dict)
        merged[key] = _overlaid(values[key], value) if both else value
    return merged


def value_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(value_text, value))
    return str(value).lower() if isinstance(value, bool) else f"{value:.6g}" if isinstance(value, float) else str(value)


def settings_text(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value_text(value)}" for name, value in settings.items())
