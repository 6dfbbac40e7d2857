"""Reading settings from flags, `--set` and config files, and writing a run's own config."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from paceline.config.schema import CHOICES, SETTINGS, Settings, attribute, spelling, why_inapplicable
from paceline.decoding import decoded, wide_encoding
from paceline.errors import InputError, describe_os_error
from paceline.storage import check_format, replacing

CONFIG_FORMAT = 1

Given = dict[str, Any]

# A run's config holds resolved values. When the command changes what one was worked out from, it is
# worked out again.
_DERIVED_FROM = {
    **dict.fromkeys(("lr", "alpha", "beta", "l1", "l2"), ("optimizer",)),
    "format": ("data",),
    **dict.fromkeys(("cross_layers", "embed_numbers"), ("model",)),
    "embedding_init": ("optimizer",),
    "threads": ("workers", "servers"),
    "servers": ("allreduce",),
    "allreduce": ("workers", "servers", "sync"),
    "collective": ("workers", "servers", "sync", "allreduce", "on", "listen", "trusted_network", "compress"),
    "shares": ("workers", "sync", "balance", "speeds"),
    "speeds": ("workers", "sync", "partition", "shares"),
    **dict.fromkeys(("slowdown", "memory", "standby"), ("workers",)),
    "replicas": ("workers", "servers"),
    "balance": ("workers", "servers", "sync", "shares", "partition"),
    "compress_pulls": ("compress", "workers", "servers", "allreduce"),
    "per_round": ("clients",),
    "clients": ("split", "data"),
    "hidden": ("model",),
    **dict.fromkeys(("proximal", "server_lr"), ("strategy",)),
    **dict.fromkeys(("sampling", "buffers", "clip"), ("epsilon",)),
    "pool_width": ("aggregator",),
    "kernel": ("device", "precision", "aggregator"),
    "device": ("kernel",),
    "grain": ("batch", "exact"),
    "exact_bits": ("exact",),
    "holdout": ("valid",),
    "valid": ("holdout",),
}


def read_values(values: Mapping[str, Any], place: str = "") -> Given:
    """Check names and values, and return them in their proper types."""
    given = {}
    for typed, value in values.items():
        name = typed.strip().replace("-", "_")
        if name not in SETTINGS:
            near = difflib.get_close_matches(name.lower(), SETTINGS, 1)
            others = ", ".join(name for name, about in SETTINGS.items() if about.flag is None)
            advice = f"Did you mean {near[0]!r}?" if near else f"Beside the flags of train --help, there are {others}."
            raise InputError(f"{place}There is no setting {typed!r}. {advice}")
        try:
            given[name] = SETTINGS[name].kind(value)
        except InputError:
            raise
        except ValueError as expected:
            shown = name if place else spelling(name)
            raise InputError(f"{place}{shown} is {value!r}, but must be {expected}.") from None
    return given


def gather(flags: Mapping[str, Any], assignments: Sequence[str] = (), config: Path | None = None) -> Given:
    """Merge what the user gave. The command line wins over the config file."""
    given = read_values(flags)
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment!r} has no value. Write it as --set name=value.")
        ((name, value),) = read_values({name: text.strip().strip("\"'")}, "--set: ").items()
        if name in flags and given[name] != value:
            raise InputError(f"{spelling(name)} and --set {assignment} disagree. Give only one.")
        given[name] = value
    if config is None:
        return given
    filed, resolved = _read_toml(config)
    changed = {name for name in given if given[name] != filed.get(name)}
    outdated = {name for name, sources in _DERIVED_FROM.items() if resolved and changed.intersection(sources)}
    outdated |= {"steps"} if "epochs" in given else set()  # Or the file would overrule the command.
    if resolved and not filed.get("servers"):  # It had none, which is not to forbid the one that a job may need.
        outdated |= {"servers"} if changed & {"workers", "sync", "on"} else set()
    if resolved and "collective" in changed and not filed.get("allreduce"):  # Naming one asks for all-reduce.
        outdated |= {"allreduce", "servers"}
    return {name: value for name, value in filed.items() if name not in outdated} | given


def build(given: Mapping[str, Any]) -> Settings:
    choices = CHOICES[job := given.get("job", Settings.job)]
    for name, allowed in choices.items():
        if given.get(name, allowed[0]) not in allowed:
            raise InputError(f"{spelling(name)} is {given[name]!r}, but {job} takes {' or '.join(allowed)}.")
    values: Given = {name: allowed[0] for name, allowed in choices.items()} | dict(given)
    settings = Settings(**{attribute(name): value for name, value in values.items()})
    if settings.exact and settings.slack != 0:
        raise InputError(f"--exact cannot hold under --sync {settings.sync}, where timing matters. Leave one out.")
    if settings.exact and job != "federated" and (settings.compress != "none" or settings.compress_pulls):
        raise InputError("--exact cannot hold under compression, which rounds each worker's sums. Leave one out.")
    for name in given:
        if reason := why_inapplicable(name, settings):
            raise InputError(f"{spelling(name)} {reason}. Leave it out.")
    return settings


def read_config(path: Path) -> Given:
    return _read_toml(path)[0]


def write_config(path: Path, settings: Settings) -> None:
    # TOML cannot hold a file name that is not valid Unicode.
    text = tomli_w.dumps({"config_format": CONFIG_FORMAT} | settings.stored())
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


def load_toml(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        text = raw.decode(wide) if (wide := wide_encoding(raw)) else decoded(raw)
        return tomllib.loads(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise InputError(f"Cannot read the config file {describe_os_error(error)}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is cut off, or is not text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Write one name = value a line.") from None


def _read_toml(path: Path) -> tuple[Given, bool]:
    """Return a file's settings, and whether a run wrote it."""
    values = load_toml(path)
    resolved = "config_format" in values
    check_format(path, values.pop("config_format", CONFIG_FORMAT), CONFIG_FORMAT)
    return read_values(values, f"{path}: "), resolved
