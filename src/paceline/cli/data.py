"""`paceline data`."""

from pathlib import Path

import click

from paceline.cli.fetch import fetch
from paceline.cli.inspection import inspect
from paceline.cli.options import PATH, echo, json_option, print_json
from paceline.errors import InputError, describe_os_error
from paceline.jobs import NAMED, job_type

_WRITTEN_FORMATS = ("libsvm", "libffm", "vw", "criteo")


@click.group()
def data() -> None:
    """Make, fetch or inspect data."""


data.add_command(fetch)
data.add_command(inspect)


@data.command()
@click.argument("job", type=click.Choice(NAMED))
@click.option("--rows", type=click.IntRange(1), required=True, help="How many rows, or nodes, to generate.")
@click.option("--out", type=PATH, required=True, metavar="DIR", help="A folder that is new or empty.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Another seed gives other rows with the same signal.")
@click.option(
    "--files",
    type=click.IntRange(1, 99_999),
    help="How many files to write.  [default: one for each million rows, or 6 for federated sites]",
)
@click.option(
    "--format",
    type=click.Choice(_WRITTEN_FORMATS),
    help="The format of the files.  [default: criteo for ctr, libsvm for linear]",
)
@json_option
def generate(job: str, rows: int, out: Path, seed: int, files: int | None, format: str | None, as_json: bool) -> None:
    """Write synthetic rows, with skewed ids and a planted signal. For graph, a power-law graph of so many nodes."""
    written = write_rows(job, out, rows, seed, files, format)
    if as_json:
        print_json({"rows": rows, "files": list(map(str, written))})
    else:
        echo(f"Wrote {rows:,} synthetic {'nodes' if job == 'graph' else 'rows'} to {out}.")


def write_rows(
    job: str, out: Path, rows: int, seed: int, files: int | None = None, format: str | None = None
) -> list[Path]:
    empty_folder(out)
    return job_type(job).write_synthetic(out, rows, seed, files, format)


def empty_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create --out {describe_os_error(error)} Name another folder.") from None
    if any(out.iterdir()):
        raise InputError(f"--out {out} is not empty. Name a new folder, so that no old files mix in.")
