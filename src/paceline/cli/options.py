"""Options that several commands share, and the flags that come from the settings."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import click

from paceline.config.schema import JOBS, SETTINGS, STEP_JOBS, Settings, attribute, spelling
from paceline.config.sources import Given, gather
from paceline.errors import InputError, printable
from paceline.storage import local_path

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _LocalPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return local_path(value)


PATH = _LocalPath()

json_option = click.option("--json", "as_json", is_flag=True, help="Write only one JSON object to standard output.")


json_printed = False  # Then a later failure must not add a second object.


def print_json(value: dict[str, Any]) -> None:
    global json_printed
    json_printed = True
    click.echo(json.dumps(value, allow_nan=False))


def as_text(cell: str) -> str:
    """Guard what a spreadsheet would run.

    Handles such as @ann and numbers such as +44 stay, so that ids still match.
    """
    is_plain = re.fullmatch(r"@\w[\w.]*|[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+@]", cell)
    return f"'{cell}" if re.match(r"\s*[-+@=]", cell) and not is_plain else cell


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


def setting_flags(names: Iterable[str]) -> Decorator:
    """Add these settings' flags. Values arrive as typed, and as None or () where not given."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed([name for name in names if SETTINGS[name].flag is not None]):
            about, flag = SETTINGS[name], spelling(name)
            default = getattr(Settings, attribute(name))
            if about.flag == "":
                help = f"{_only_for(name)}{about.help}  [default: {'on' if default else 'off'}]"
                option = click.option(f"{flag}/--no-{flag[2:]}", attribute(name), default=None, help=help)
            else:
                help = _only_for(name) + about.help + (f"  [default: {shown}]" if (shown := default_text(name)) else "")
                option = click.option(
                    flag, attribute(name), metavar=about.flag, help=help, multiple=about.flag == "DATA"
                )
            command = option(command)
        return command

    return decorate


def _only_for(name: str) -> str:
    jobs = SETTINGS[name].jobs
    return "" if set(jobs) >= set(STEP_JOBS) else f"({', '.join(jobs)}) "


def default_text(name: str) -> str:
    default = getattr(Settings, attribute(name))
    if SETTINGS[name].automatic:
        return "automatic"
    return ",".join(map(str, default)) if isinstance(default, tuple) else "" if default is None else str(default)


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name.rstrip("_"): value for name, value in flags.items() if value not in (None, ())}


class TrainCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse `--test days/*`: the shell expands it, and all files but the first would be trained on."""
        typed = list(args)
        rest = super().parse_args(ctx, args)
        data = ctx.params.get("data") or ()
        for flag, stray in zip(typed, typed[2:], strict=False):
            if flag in ("--test", "--valid") and stray in data and len(data) > 1:
                raise InputError(
                    f"{flag} takes one path, so {stray} would be trained on. Put a glob in quotes, or repeat "
                    f"{flag} for each file. Training DATA goes before the options."
                )
        return rest


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add what `train` and `check` both take."""
    for option in (
        json_option,
        setting_flags(SETTINGS),
        click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any setting. Can be repeated."),
        click.option("--config", type=PATH, metavar="FILE.toml", help="Settings, such as a run's own config.toml."),
        click.argument("data", nargs=-1, metavar="[DATA...]"),
        click.argument("job", required=False, metavar="|".join([*JOBS, "JOB.py"])),
    ):
        command = option(command)
    return command


def requested(flags: dict[str, Any], assignments: list[str], config: Path | None, needs_job: bool = True) -> Given:
    job = flags["job"]
    kind = job_settings(job) if job is not None or (needs_job and config is None) else {}
    return gather(given_flags(flags) | kind, assignments, config)


def job_settings(job: str | None) -> dict[str, str]:
    if job is not None and job.endswith(".py"):
        return {"job": "module", "source": job}
    if job is None or job not in JOBS:
        problem = "No job was named" if job is None else f"{job!r:.80} is not a job"
        raise InputError(f"{problem}. Write {'|'.join(JOBS)} and its DATA, or the JOB.py of your own model.")
    return {"job": job}
