"""`paceline tune`."""

import math
import shlex
from importlib.util import find_spec
from typing import Any

import click

from paceline.cli.experiment import check_any_ran, file_options, following, show
from paceline.cli.options import echo
from paceline.errors import InputError, PacelineError


@click.command(short_help="Search for the settings that learn best, or soonest.")
@file_options
@click.option("--trials", type=click.IntRange(1), help="The total number of trials.  [default: as in the file]")
@click.option(
    "--target", type=float, metavar="X", help="Search for the settings that reach this value of the metric soonest."
)
def tune(trials: int | None, target: float | None, as_json: bool, **options: Any) -> None:
    """Search the settings in FILE.toml, judged on validation rows, and write the best as a config for `train`.

    The same command goes on after a stop, or with more --trials.
    """
    if target is not None and not math.isfinite(target):
        raise InputError(f"--target is {target}, but must be a finite number.")
    if find_spec("optuna") is None:
        raise InputError("tune needs Optuna. In paceline's source folder, run: pip install -e '.[tune]'")
    from paceline.experiments.tuning import run_study

    with following(**options) as (request, progress):
        results, page = run_study(request, progress, trials=trials, target=target)
    show(results, page, request.out, as_json)
    check_any_ran(results["trials"])
    if results["best"] is None:
        raise PacelineError("No trial ran to its end. Give more --trials.")
    if not as_json:
        echo(f"Train with the best: paceline train --config {shlex.quote(results['best']['config'])} --out RUN")
