"""`paceline train` and `paceline demo`."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

import click

from paceline.cli.data import write_rows
from paceline.cli.options import given_flags, json_option, print_json, setting_flags
from paceline.errors import InputError
from paceline.settings.schema import JOBS, SETTINGS
from paceline.settings.sources import Given, gather

_DEMO_TEST_ROWS = 10_000


class _TrainCommand(click.Command):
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


@click.command(cls=_TrainCommand, short_help="Train a model.")
@click.argument("job", required=False, metavar="|".join(JOBS))
@click.argument("data", nargs=-1, metavar="DATA...")
@click.option("--out", required=True, type=Path, metavar="RUN", help="The run's folder: new, or empty.")
@click.option("--resume", is_flag=True, help="Go on from the last checkpoint in --out, on any cluster.")
@click.option("--config", type=Path, metavar="FILE.toml", help="Settings, such as a run's own config.toml.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any setting. Can be repeated.")
@setting_flags(SETTINGS)
@json_option
def train(out: Path, resume: bool, config: Path | None, assignments: list[str], as_json: bool, **flags: Any) -> None:
    """Train a model on DATA: files, folders or globs."""
    job = flags["job"]
    if (job is None and config is None and not resume) or (job is not None and job not in JOBS):
        problem = "No job was named" if job is None else f"{job!r} is not a job"
        raise InputError(f"{problem}. Write: paceline train {'|'.join(JOBS)} DATA... --out RUN.")
    _run(gather(given_flags(flags), assignments, config), out, resume, as_json)
    if not as_json:
        click.echo(f"Score new rows with: paceline predict {shlex.quote(str(out))} FILE")


@click.command(short_help="Train on synthetic rows, on 2 servers and 2 workers.")
@click.argument("job", type=click.Choice(JOBS), default="ctr")
@click.option("--rows", type=click.IntRange(1), default=100_000, show_default=True, help="Training rows.")
@click.option("--out", type=Path, metavar="RUN", help="Keep the run in this folder.")
@setting_flags(["epochs", "seed", "workers", "servers"])
@json_option
def demo(rows: int, out: Path | None, as_json: bool, **flags: Any) -> None:
    """Generate synthetic rows and train on them, by default on 2 servers and 2 workers."""
    chosen = given_flags(flags)
    cluster = {} if chosen.keys() & {"workers", "servers"} else {"workers": 2, "servers": 2}
    given = gather(cluster | chosen)
    with tempfile.TemporaryDirectory(prefix="paceline-demo-") as scratch:
        click.echo("Generating synthetic rows. The first run also compiles, for about a minute.", err=True)
        train_files = write_rows(given["job"], Path(scratch, "train"), rows, seed=0, files=3)
        test_files = write_rows(given["job"], Path(scratch, "test"), _DEMO_TEST_ROWS, seed=1, files=1)
        given |= gather({"data": train_files, "test": test_files})
        _run(given, out or Path(scratch, "run"), False, as_json)
    if not as_json:
        click.echo(f"These figures are on synthetic rows. For your own: paceline train {given['job']} DATA --out RUN")


def _run(given: Given, out: Path, resume: bool, as_json: bool) -> None:
    from paceline.cli.display import Display, summary_lines
    from paceline.runs.train import train

    with Display() as display:
        summary = train(given, out, resume=resume, observe=display.observe)
    if as_json:
        print_json(summary)
    else:
        click.echo("\n".join(summary_lines(summary)))
