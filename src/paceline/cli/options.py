"""Options that several commands share, and the flags that come from the settings."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import click

from paceline.settings.schema import SETTINGS, Settings, attribute, spelling

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

json_option = click.option("--json", "as_json", is_flag=True, help="Write only one JSON object to standard output.")


json_printed = False  # Then a later failure must not add a second object.


def print_json(value: dict[str, Any]) -> None:
    global json_printed
    json_printed = True
    click.echo(json.dumps(value, allow_nan=False))


def setting_flags(names: Iterable[str]) -> Decorator:
    """Add these settings' flags. Values arrive as typed, and as None or () where not given."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed([name for name in names if SETTINGS[name].flag is not None]):
            about, flag = SETTINGS[name], spelling(name)
            default = getattr(Settings, attribute(name))
            if about.flag == "":
                help = f"{about.help}  [default: {'on' if default else 'off'}]"
                option = click.option(f"{flag}/--no-{flag[2:]}", attribute(name), default=None, help=help)
            else:
                help = about.help + (f"  [default: {shown}]" if (shown := default_text(name)) else "")
                option = click.option(
                    flag, attribute(name), metavar=about.flag, help=help, multiple=about.flag == "DATA"
                )
            command = option(command)
        return command

    return decorate


def default_text(name: str) -> str:
    default = getattr(Settings, attribute(name))
    if SETTINGS[name].automatic:
        return "automatic"
    return ",".join(map(str, default)) if isinstance(default, tuple) else "" if default is None else str(default)


def given_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name.rstrip("_"): value for name, value in flags.items() if value not in (None, ())}
