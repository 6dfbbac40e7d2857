"""Options that several commands share, and the flags that come from the settings."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import click

from paceline.cli.job_help import described, job_named, write_help
from paceline.config.catalogue import built_in_settings, declarations
from paceline.config.options import Scope, SettingInfo, attribute, flag_name
from paceline.config.sources import Given, gather
from paceline.errors import InputError, printable
from paceline.jobs import NAMED, USERS_OWN, installed, settings_class
from paceline.spreadsheets import as_text as as_text
from paceline.storage import local_path, location

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _LocalPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return local_path(value)


class _Location(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return location(value)


PATH, LOCATION = _LocalPath(), _Location()

config_option = click.option(
    "--config", type=PATH, metavar="FILE.toml", help="Read settings from this file. Flags override it."
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON object, and nothing else."
)


json_printed = False  # Then a later failure must not add a second object.


def print_json(value: dict[str, Any]) -> None:
    global json_printed
    json_printed = True
    click.echo(json.dumps(value, allow_nan=False))


def encoded_for(file: IO[bytes], text: str) -> bytes:
    """A file gets a user's text as it is, and a terminal gets it made harmless."""
    return (printable(text) if file.isatty() else text).encode()


def echo(text: str, err: bool = False) -> None:
    """Print text that may hold a name or a cell from a user's file."""
    try:
        click.echo(printable(text), err=err)
    except OSError:
        if not err:
            raise
        drop_messages()


def drop_messages() -> None:
    """The terminal has closed, or Ctrl-C has ended the pipe's reader. The job must still save its checkpoint."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)


class SettingOption(click.Option):
    """A flag that comes from a setting, and not from the command itself."""


def setting_flags(names: Iterable[str], job: str | None = None) -> Decorator:
    """Add these settings' flags, as one job or all built-in jobs declare them."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(list(names)):
            every = built_in_settings()[name]
            if (option := _option(name, every if job is None else {job: every[job]}, job is None)) is not None:
                command = click.option(*option[0], cls=SettingOption, **option[1])(command)
        return command

    return decorate


def _option(name: str, by_job: dict[str, SettingInfo], names_jobs: bool) -> tuple[list[str], dict[str, Any]] | None:
    """Return click's arguments for a setting's flag. Values arrive as typed, and as None or () where not given."""
    first, flag = next(iter(by_job.values())), flag_name(name)
    if first.flag is None:
        return None
    helps: dict[str, list[str]] = {}
    for job, info in by_job.items():
        helps.setdefault(described(info), []).append(job)
    is_general = not names_jobs or (len(helps) == 1 and len(by_job) >= len(NAMED))
    help = " ".join(("" if is_general else f"({', '.join(jobs)}) ") + text for text, jobs in helps.items())
    if first.flag == "":
        return [f"{flag}/--no-{flag[2:]}", attribute(name)], {"default": None, "help": help}
    return [flag, attribute(name)], {
        "metavar": first.flag,
        "help": help,
        "multiple": first.flag in ("DATA", "NAME=VALUE"),
    }


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name.rstrip("_"): value for name, value in flags.items() if value not in (None, ())}


class TrainCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse `--test days/*`: the shell expands it, and all files but the first would be trained on."""
        typed = ctx.meta["typed"] = list(args)
        self._add_flags_of_installed_job(typed)
        rest = super().parse_args(ctx, args)
        data = ctx.params.get("data") or ()
        for flag, stray in zip(typed, typed[2:], strict=False):
            if flag in ("--test", "--valid") and stray in data and len(data) > 1:
                raise InputError(
                    f"{flag} takes one path, so {stray} would be trained on. Put a glob in quotes, or repeat "
                    f"{flag} for each file. Training DATA goes before the options."
                )
        return rest

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        # --help acts before any argument is stored, so the job is read from the words again.
        job = job_named(self.make_parser(ctx).parse_args(list(ctx.meta.get("typed", ())))[0].get("job"))
        own = [each for each in self.get_params(ctx) if not isinstance(each, SettingOption)]
        write_help(ctx, formatter, job, [row for each in own if (row := each.get_help_record(ctx))])

    def _add_flags_of_installed_job(self, args: list[str]) -> None:
        if any(each in NAMED or each.endswith(".py") for each in args):
            return
        for job in (each for each in args if each in installed()):
            for name, info in settings_class(job).declared().items():
                option = _option(name, {job: info}, names_jobs=True)
                if option is not None and all(each.name != attribute(name) for each in self.params):
                    self.params.append(SettingOption(option[0], **option[1]))


def _is_of_launch(name: str) -> bool:
    return declarations(name)[0].scope is Scope.LAUNCH


def set_option(purpose: str = "Give any setting") -> Callable[..., Any]:
    return click.option(
        "--set", "assignments", multiple=True, metavar="NAME=VALUE", help=f"{purpose}. Can be repeated."
    )


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add what `train` and `check` both take."""
    for option in (
        json_option,
        setting_flags(sorted(built_in_settings(), key=_is_of_launch)),
        set_option(),
        config_option,
        click.argument("data", nargs=-1, metavar="[DATA...]"),
        click.argument("job", required=False, metavar="|".join([*NAMED, "JOB.py"])),
    ):
        command = option(command)
    return command


def requested(flags: dict[str, Any], assignments: list[str], config: Path | None, needs_job: bool = True) -> Given:
    job = flags["job"]
    kind = job_settings(job) if job is not None or (needs_job and config is None) else {}
    return gather(given_flags(flags) | kind, assignments, config)


def job_settings(job: str | None) -> dict[str, str]:
    if job is not None and job.endswith(".py"):
        return {"job": USERS_OWN, "source": job}
    if job is None or (job not in NAMED and job not in installed()):
        problem = "No job was named" if job is None else f"{job!r:.80} is not a job"
        raise InputError(
            f"{problem}. Write {'|'.join([*NAMED, *installed()])} and its DATA, or the JOB.py of your own model."
        )
    return {"job": job}
