"""How a setting is declared. Flags, `--set`, config files and the rules of `--resume` all follow from that."""

from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform

from paceline.config.kinds import Kind

Class = TypeVar("Class")


class Scope(Enum):
    MODEL = "kept by --resume and --from"
    RUN = "kept by --resume"
    FREE = "carried over by --resume unless given again"
    LAUNCH = "given anew by each command"


MODEL, RUN, FREE, LAUNCH = Scope


@dataclass(frozen=True)
class SettingInfo:
    default: Any
    kind: Kind  # which parses and checks a value
    scope: Scope
    help: str
    flag: str | None  # The flag's placeholder in --help, or "" for a switch. With None, the setting has no flag.
    automatic: bool  # Whether the default depends on the data or the machine.
    derived_from: tuple[str, ...]  # If a command changes one of these, a run's stored value is worked out again.
    inherited: bool  # Whether --from keeps it, unless it is given again.
    earlier: Any  # What it is for a model that was stored before the setting existed, if that is not the default.


def setting(
    default: Any,
    kind: Kind,
    scope: Scope,
    help: str,
    *,
    flag: str | None = None,
    automatic: bool = False,
    derived_from: tuple[str, ...] = (),
    inherited: bool = False,
    earlier: Any = None,
) -> Any:
    """Declare a field of an `Options` class."""
    info = SettingInfo(default, kind, scope, help, flag, automatic, derived_from, inherited, earlier)
    return field(default=default, metadata={"info": info})


def attribute(name: str) -> str:
    return "from_" if name == "from" else name


def declared_name(name: str) -> str:
    """Return the setting that a name belongs to. Each entry of a table, such as `arg.lr`, is given by itself."""
    return name.partition(".")[0]


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass_transform(kw_only_default=True, frozen_default=True)
def options_class(cls: type[Class]) -> type[Class]:
    """Make a frozen dataclass that takes its methods from `Options`. Writing each one's own slowed every command."""
    return dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)(cls)


@options_class
class Options:
    """A group of settings. A job's class inherits from every group that it uses."""

    unused: ClassVar[frozenset[str]] = frozenset()  # Inherited settings that this class does not accept.

    if not TYPE_CHECKING:  # The type checker sees a dataclass's own.

        def __init__(self, **given):
            defaults = {each.name: each.default for each in fields(self)}
            if unknown := given.keys() - defaults.keys():
                raise TypeError(f"{type(self).__name__} has no setting {min(unknown)!r}.")
            vars(self).update(defaults | given)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{each.name}={getattr(self, each.name)!r}' for each in fields(self))})"
        )

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def _values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, each.name) for each in fields(self))

    @classmethod
    @cache
    def declared(cls) -> dict[str, SettingInfo]:
        """Return the settings that it accepts, by their public names."""
        every = {each.name.rstrip("_"): each.metadata["info"] for each in fields(cls)}
        return {name: info for name, info in every.items() if name not in cls.unused}

    def why_inapplicable(self, name: str) -> str | None:
        """Return why another setting's value leaves this one without effect, if it does."""
        return None

    def stored(self) -> dict[str, Any]:
        """Return every setting that applies, as TOML and JSON can hold it."""
        values = {name: getattr(self, attribute(name)) for name in self.declared()}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value not in (None, ()) and not self.why_inapplicable(name)
        }
