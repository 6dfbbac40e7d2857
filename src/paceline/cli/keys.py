"""`paceline keys`."""

import os
from pathlib import Path

import click

from paceline.cli.options import json_option, print_json


@click.group()
def keys() -> None:
    """Make the keys that a job needs between machines."""


@keys.command()
@click.argument("file", type=Path, required=False)
@click.option("--out", type=Path, hidden=True)
@json_option
def new(file: Path | None, out: Path | None, as_json: bool) -> None:
    """Write a key file: FILE, or where PACELINE_KEYS points, or ~/.config/paceline/keys."""
    from paceline.wire.keys import create, default_path

    path = file or out or Path(os.environ.get("PACELINE_KEYS") or default_path())
    create(path)
    if as_json:
        print_json({"keys": str(path)})
    else:
        click.echo(f"Wrote {path}. Copy it to every machine of the job, and to nobody else.")
