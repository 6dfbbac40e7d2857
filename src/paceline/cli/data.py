"""`paceline data`."""

from pathlib import Path

import click

from paceline.cli.fetch import fetch
from paceline.cli.inspection import inspect
from paceline.cli.options import PATH, echo, json_option, print_json
from paceline.config.schema import JOBS
from paceline.errors import InputError, describe_os_error
from paceline.storage import replacing

_ROWS_IN_FILE, _SITES = 1_000_000, 6
_USUAL_FORMAT = {"ctr": "criteo", "linear": "libsvm"}
_WRITTEN_FORMATS = ("libsvm", "libffm", "vw", "criteo")


@click.group()
def data() -> None:
    """Make, fetch or inspect data."""


data.add_command(fetch)
data.add_command(inspect)


@data.command()
@click.argument("job", type=click.Choice(JOBS))
@click.option("--rows", type=click.IntRange(1), required=True, help="How many.")
@click.option("--out", type=PATH, required=True, metavar="DIR", help="A folder that is new or empty.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Another seed gives other rows with the same signal.")
@click.option(
    "--files", type=click.IntRange(1, 99_999), help="How many files.  [default: one to a million rows, or 6 sites]"
)
@click.option("--format", type=click.Choice(_WRITTEN_FORMATS), help="[default: criteo for ctr, libsvm for linear]")
@json_option
def generate(job: str, rows: int, out: Path, seed: int, files: int | None, format: str | None, as_json: bool) -> None:
    """Write synthetic rows, with skewed ids and a planted signal. For graph, a power-law graph of so many nodes."""
    if job == "graph" and (format or files):
        raise InputError("A graph is always nodes.csv, edges.csv and features.npy. Leave --format and --files out.")
    if job == "federated" and format:
        raise InputError("Federated rows are always CSV, a file for each site. Leave --format out.")
    files = files or (_SITES if job == "federated" else -(-rows // _ROWS_IN_FILE))
    written = write_rows(job, out, rows, seed, files, format)
    if as_json:
        print_json({"rows": rows, "files": list(map(str, written))})
    else:
        echo(f"Wrote {rows:,} synthetic {'nodes' if job == 'graph' else 'rows'} to {out}.")


def write_rows(job: str, out: Path, rows: int, seed: int, files: int, format: str | None = None) -> list[Path]:
    from paceline.data.synthetic import rows_text

    empty_folder(out)
    if job == "graph":
        from paceline.data.graph.synthetic import write_graph

        return write_graph(out, rows, seed)
    if job == "federated":
        from paceline.federated.synthetic import write_sites

        return write_sites(out, rows, seed, files)
    format = format or _USUAL_FORMAT[job]
    paths = [out / f"part-{number:05d}.{'tsv' if format == 'criteo' else format}" for number in range(files)]
    for number, path in enumerate(paths):
        with replacing(path) as file:
            file.writelines(rows_text(format, seed, rows * number // files, rows * (number + 1) // files))
    return paths


def empty_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create --out {describe_os_error(error)} Name another folder.") from None
    if any(out.iterdir()):
        raise InputError(f"--out {out} is not empty. Name a new folder, so that no old files mix in.")
