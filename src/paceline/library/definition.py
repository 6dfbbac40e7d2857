"""What a table is: its shape, its rule and its first values."""

import math
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

from paceline.config import kinds
from paceline.embedding.rules import Rule, describe_rule, rule_from
from paceline.embedding.table import TableSpec
from paceline.errors import InputError
from paceline.kernels.keyed import key_for
from paceline.transport.message import BadMessage

MAX_DIM = 1 << 24
_MAX_NAME = 200


@dataclass(frozen=True)
class Normal:
    """A row's values depend only on the seed, the table's name and the id."""

    mean: float = 0.0
    std: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Uniform:
    """A row's values depend only on the seed, the table's name and the id."""

    low: float = 0.0
    high: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Definition:
    name: str
    spec: TableSpec
    size: int | None  # None: any 64-bit id
    rule: Rule
    attempt: int = 0  # Rises each time that a client starts to fill a table. Rows of an earlier attempt are dropped.

    def describe(self) -> dict[str, Any]:
        return vars(self) | {"spec": asdict(self.spec), "rule": describe_rule(self.rule)}

    @classmethod
    def from_description(cls, given: dict[str, Any]) -> "Definition":
        try:
            values = given["spec"]
            spread, centre = _finite("spread", values["spread"]), _finite("centre", values["centre"])
            dim, key = whole("dim", values["dim"], 1, MAX_DIM), whole("key", values["key"], 0, 2**64 - 1)
            spec = TableSpec(dim, spread, key, centre, values["normal"] is True)
            attempt = whole("attempt", given["attempt"], 0)
            return cls(
                checked_name(given["name"]), spec, checked_size(given["size"]), rule_from(given["rule"]), attempt
            )
        except (KeyError, TypeError, AttributeError, OverflowError, InputError) as error:
            raise BadMessage(f"The table's definition is malformed: {error!r:.200}.") from None

    def check_against(self, dim: int | None, size: int | None, rule: Rule | None) -> None:
        """Refuse to attach with another shape or rule. With no `dim`, any shape will do."""
        wanted: dict[str, tuple[Any, Any]] = {"optimizer": (self.rule, rule or self.rule)}
        if dim is not None or size is not None:
            wanted = {"dim": (self.spec.dim, dim or self.spec.dim), "size": (self.size, size)} | wanted
        for field, (has, asked) in wanted.items():
            if has != asked:
                raise InputError(
                    f"The table {self.name!r} exists with {field}={has}, not {asked}. "
                    "Ask for that, or for another name."
                )


def first_values(name: str, dim: int, init: object) -> TableSpec:
    if isinstance(init, Normal):
        centre, spread = _finite("mean", init.mean), _finite("std", init.std)
    elif isinstance(init, Uniform):
        low, high = _finite("low", init.low), _finite("high", init.high)
        centre, spread = (low + high) / 2, (high - low) / math.sqrt(12)
    elif isinstance(init, Real):
        return TableSpec(dim, centre=_finite("init", init))
    else:
        raise InputError(f"init is {init!r:.60}, but must be a number, a paceline.init distribution, or a function.")
    if spread < 0:
        raise InputError(f"init is {init}, whose spread is below 0.")
    return TableSpec(
        dim, spread, int(key_for(whole("seed", init.seed, 0), "table", name)), centre, isinstance(init, Normal)
    )


def whole(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    try:
        return int(kinds.whole(least, most)(None if isinstance(value, str) else value))  # Text is for flags.
    except ValueError as expected:
        raise InputError(f"{name} is {value!r:.60}, but must be {expected}.") from None


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME or not name.isprintable():
        raise InputError(f"The name is {name!r:.60}, but must be printable text of 1 to {_MAX_NAME} characters.")
    return name


def checked_size(size: object) -> int | None:
    return None if size is None else whole("size", size, 1)


def _finite(name: str, value: object) -> float:
    if not isinstance(value, Real) or not abs(float(value)) < 1e37:
        raise InputError(f"{name} is {value!r:.60}, but must be a finite number.")
    return float(value)
