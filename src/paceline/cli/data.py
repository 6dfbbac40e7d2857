"""`paceline data`."""

from pathlib import Path

import click

from paceline.cli.options import json_option, print_json
from paceline.errors import InputError, describe_os_error
from paceline.settings.schema import JOBS
from paceline.storage import replacing

_ROWS_IN_FILE = 1_000_000


@click.group()
def data() -> None:
    """Make data."""


@data.command()
@click.argument("job", type=click.Choice(JOBS))
@click.option("--rows", type=click.IntRange(1), required=True, help="How many.")
@click.option("--out", type=Path, required=True, metavar="DIR", help="A folder that is new or empty.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Another seed gives other rows with the same signal.")
@click.option("--files", type=click.IntRange(1, 99_999), help="How many files.  [default: one to a million rows]")
@json_option
def generate(job: str, rows: int, out: Path, seed: int, files: int | None, as_json: bool) -> None:
    """Write synthetic rows, with skewed ids and a planted signal."""
    written = write_rows(out, rows, seed, files or -(-rows // _ROWS_IN_FILE))
    if as_json:
        print_json({"rows": rows, "files": list(map(str, written))})
    else:
        click.echo(f"Wrote {rows:,} synthetic rows to {out}.")


def write_rows(out: Path, rows: int, seed: int, files: int) -> list[Path]:
    from paceline.data.synthetic import criteo_text

    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create --out {describe_os_error(error)} Name another folder.") from None
    if any(out.iterdir()):
        raise InputError(f"--out {out} is not empty. Name a new folder, so that no old rows mix in.")
    paths = [out / f"part-{number:05d}.tsv" for number in range(files)]
    for number, path in enumerate(paths):
        with replacing(path) as file:
            file.writelines(criteo_text(seed, rows * number // files, rows * (number + 1) // files))
    return paths
