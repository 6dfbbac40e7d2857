"""Reading settings from flags, `--set` and config files, and writing a run's own config."""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from paceline import jobs
from paceline.config.catalogue import TABLES, as_typed, built_in_settings, declarations
from paceline.config.options import SettingInfo, attribute, declared_name
from paceline.config.schema import JobSettings, Settings
from paceline.decoding import as_utf8, wide_encoding
from paceline.errors import InputError, describe_os_error
from paceline.storage import check_format, replacing

CONFIG_FORMAT = 1

Given = dict[str, Any]


def read_values(values: Mapping[str, Any], place: str = "") -> Given:
    """Check names and values, and return the parsed values. `build` later checks that they suit one job."""
    given = {}
    for typed, value in flattened(values, place).items():
        name = typed.strip().replace("-", "_")
        if name == "job" or "job" not in values:
            infos = declarations(name)
        else:
            own = jobs.settings_class(read_values({"job": values["job"]}, place)["job"]).declared()
            infos = [own[name]] if name in own else declarations(name)
        if not infos:
            raise InputError(f"{place}There is no setting {typed!r}. {_advice(name)}")
        given[name] = _parsed(infos, value, f"{place}{name if place else as_typed(name)}")
    return given


def flattened(values: Mapping[str, Any], place: str = "") -> dict[str, Any]:
    """Give each entry of a table a name of its own. The table may be a dict, or texts of the form NAME=VALUE."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if name not in TABLES:
            flat[name] = value
            continue
        if not isinstance(value, Mapping):
            texts = value if isinstance(value, list | tuple) else [value]
            for text in (each for each in texts if not re.match(r"\s*[^\s=]+\s*=", str(each))):
                raise InputError(f"{place}{as_typed(name)} {text!r} has no name or no value. Write it as NAME=VALUE.")
            value = dict(each.split("=", 1) for each in texts)
        flat |= {f"{name}.{str(entry).strip()}": each for entry, each in value.items()}
    return flat


def _parsed(infos: list[SettingInfo], value: Any, shown: str) -> Any:
    expected = []
    for info in infos:
        try:
            return info.kind(value)
        except InputError:
            raise
        except ValueError as error:
            expected.append(str(error))
    raise InputError(f"{shown} is {value!r}, but must be {'; or '.join(dict.fromkeys(expected))}.")


def _advice(unknown: str) -> str:
    if near := difflib.get_close_matches(unknown.lower(), built_in_settings(), 1):
        return f"Did you mean {near[0]!r}?"
    flagless = ", ".join(name for name in built_in_settings() if as_typed(name) == name)
    return f"Beside the flags of train JOB --help, there are {flagless}."


def gather(flags: Mapping[str, Any], assignments: Sequence[str] = (), config: Path | None = None) -> Given:
    """Merge what the user gave. The command line wins over the config file."""
    given = read_values(flags)
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment!r} has no value. Write it as --set name=value.")
        job = (
            {"job": given["job"]} if "job" in given else {}
        )  # A plug-in may read a built-in job's name in its own way.
        name, value = [*read_values(job | {name: text.strip().strip("\"'")}, "--set: ").items()][-1]
        if name in flags and given[name] != value:
            raise InputError(f"{as_typed(name)} and --set {assignment} disagree. Give only one.")
        given[name] = value
    if config is None:
        return given
    filed, resolved = _read_toml(config)
    # A run's config holds resolved values. Those that follow from what the command changes are worked out again.
    changed = {name for name in given if given[name] != filed.get(name)}
    outdated = {
        name for name in filed if resolved and any(changed & {*each.derived_from} for each in declarations(name))
    }
    outdated |= {"steps"} if "epochs" in given else set()  # Or the file would overrule the command.
    if resolved and not filed.get("servers"):  # It had none, which is not to forbid the one that a job may need.
        outdated |= {"servers"} if changed & {"workers", "sync", "on"} else set()
    if resolved and "collective" in changed and not filed.get("allreduce"):  # Naming one asks for all-reduce.
        outdated |= {"allreduce", "servers"}
    return {name: value for name, value in filed.items() if name not in outdated} | given


def build(given: Mapping[str, Any]) -> Settings:
    """Return the job's own settings, refusing any that it does not take."""
    job = given.get("job", jobs.DEFAULT)
    for name in (name for name in given if declared_name(name) not in jobs.settings_class(job).declared()):
        if job == jobs.USERS_OWN:
            remedy = f"Leave it out, or let a function `job` take it, and give --arg {name}=VALUE."
            raise InputError(f"{as_typed(name)} is not a setting of your own model, whose code chooses that. {remedy}")
        raise InputError(f"{as_typed(name)} does not apply to {job}. Leave it out.")
    settings = unchecked(given)
    settings.check()
    for name in given:
        if why := settings.why_inapplicable(name):
            raise InputError(f"{as_typed(name)} {why}. Leave it out.")
    return settings


def build_stored(values: Mapping[str, Any], place: str) -> Settings:
    """Return the settings of a checkpoint or an export, of any release."""
    given = read_values(values, place)
    declared = jobs.settings_class(given.get("job", jobs.DEFAULT)).declared()
    return build({name: info.earlier for name, info in declared.items() if info.earlier is not None} | given)


def build_as(kind: type[JobSettings], given: Mapping[str, Any]) -> JobSettings:
    return build(given).as_type(kind)


def unchecked(given: Mapping[str, Any]) -> Settings:
    """Return the job's settings, even if some contradict others. Those of other jobs are left out."""
    kind = jobs.settings_class(given.get("job", jobs.DEFAULT))
    values: dict[str, Any] = {}
    for name in given.keys() & kind.declared().keys():
        info, value = kind.declared()[name], given[name]
        # A value that was read before the job was known may suit only another job.
        is_shared = any(each.kind is not info.kind for each in declarations(name))
        values[attribute(name)] = _parsed([info], value, as_typed(name)) if is_shared else value
    for name in given.keys() - kind.declared().keys():
        if (table := declared_name(name)) in kind.declared():
            values[table] = dict(sorted([*values.get(table, {}).items(), (name.partition(".")[2], given[name])]))
    return kind(**values)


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
        text = raw.decode(wide) if (wide := wide_encoding(raw)) else as_utf8(raw).decode()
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
