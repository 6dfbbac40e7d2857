"""`paceline run`. As a program, it is the host that a loop's rank 0 starts under torchrun or srun."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from paceline.cli.options import PATH, echo, given_flags, set_option, setting_flags
from paceline.config.sources import gather
from paceline.errors import InputError, PacelineError, for_a_script
from paceline.jobs import USERS_LOOP

_USERS_ENVIRONMENT = dict(os.environ)  # Before the command has limited its own libraries' threads.


@click.command(
    short_help="Run a script that has a paceline.Loop, on several workers.",
    context_settings={"ignore_unknown_options": True},
)
@click.argument("script", type=PATH, metavar="SCRIPT.py")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@setting_flags(["workers", "threads", "slowdown"])
@set_option()
def run(script: Path, arguments: tuple[str, ...], assignments: list[str], **flags: Any) -> None:
    """Start SCRIPT.py once for each worker, and start again any that is lost.

    Other ARGUMENTS go to the script. Put them after -- if they have the name of an option here.
    """
    from paceline.cli.display import Display, summary_lines
    from paceline.models.loop.host import CommandHost

    if not script.is_file():
        raise InputError(f"{script} is not a file. Name the script first: paceline run SCRIPT.py --workers 2.")
    settings = gather(given_flags(flags) | {"job": USERS_LOOP}, assignments)
    settings["workers"] = max(1, settings.get("workers", 1))
    # A bar would be torn by what the scripts print.
    with (
        Display(has_bar=False) as display,
        CommandHost([str(script), *arguments], settings, _USERS_ENVIRONMENT, display.observe) as host,
    ):
        try:
            loops = 0
            while (summary := host.run_next()) is not None:
                loops += 1
                echo("\n".join(summary_lines(summary)), err=True)
        except PacelineError as error:
            raise for_a_script(error) from None
    if not loops:
        echo(f"Warning: {script} has no paceline.Loop, so each worker ran it by itself.", err=True)


def _host_for_rank() -> None:
    from paceline.cli.display import Display, summary_lines
    from paceline.models.loop.host import RankHost
    from paceline.models.loop.script_link import ScriptLink

    with Display(has_bar=False) as display, suppress(PacelineError, KeyboardInterrupt):  # The scripts show the error.
        if summary := RankHost(ScriptLink(int(sys.argv[1])), display.observe).run_next():
            display.observe("notice", {"text": "\n".join(summary_lines(summary))})


if __name__ == "__main__":
    _host_for_rank()
