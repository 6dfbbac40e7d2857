"""All jobs' settings together, for reading values before the job is known."""

from contextlib import suppress
from functools import cache

from paceline import jobs
from paceline.config.options import SettingInfo, declared_name, flag_name
from paceline.errors import InputError

TABLES = ("arg",)  # The settings whose entries have names of the user's choice.


@cache
def built_in_settings() -> dict[str, dict[str, SettingInfo]]:
    """Return each setting's declarations, by its name and then by job."""
    found: dict[str, dict[str, SettingInfo]] = {}
    for job in jobs.BUILT_IN:
        for name, info in jobs.settings_class(job).declared().items():
            found.setdefault(name, {})[job] = info
    return found


def declarations(name: str) -> list[SettingInfo]:
    """Return how the jobs declare a setting. Other packages' jobs are imported only for a name that is new."""
    if declared_name(name) in TABLES:
        name = declared_name(name)
    if name in built_in_settings():
        return list(built_in_settings()[name].values())
    every = []
    for job in jobs.installed():
        with suppress(InputError):  # A broken job is reported when it is named, and must not stop the others.
            every.append(jobs.settings_class(job).declared())
    return [declared[name] for declared in every if name in declared]


def as_typed(name: str) -> str:
    """Return a setting's flag, or its name if it has none."""
    table, _, entry = name.partition(".")
    return name if declarations(name)[0].flag is None else f"{flag_name(table)} {entry}".rstrip()
