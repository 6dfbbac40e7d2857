"""How a setting is declared. Flags, `--set`, config files and the rules of `--resume` all follow from that."""

from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cache
from typing import Any, ClassVar

from paceline.config.kinds import Kind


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


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of settings. A job's class inherits from every group that it uses."""

    unused: ClassVar[frozenset[str]] = frozenset()  # Inherited settings that this class does not accept.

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
