"""`paceline export`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from paceline.cli.options import LOCATION, echo, json_option, print_json
from paceline.cli.score import model_options, warn_if_unfinished
from paceline.errors import InputError, PacelineError
from paceline.storage import Location

if TYPE_CHECKING:
    from paceline.serving.stored import StoredModel


@click.command(short_help="Write a model as one folder that needs no run.")
@click.argument("run", type=LOCATION)
@click.argument("out", type=LOCATION, metavar="DIR")
@click.option(
    "--since", type=LOCATION, metavar="EXPORT", help="Write only the rows changed or evicted since this export."
)
@click.option("--onnx", is_flag=True, help="Also write model.onnx, and inputs.json, which describes its inputs.")
@model_options
@json_option
def export(
    run: Location,
    out: Location,
    since: Location | None,
    onnx: bool,
    checkpoint: str | None,
    base: tuple[Location, ...],
    as_json: bool,
) -> None:
    """Write RUN's model into DIR, as safetensors and JSON, for `eval`, `predict`, `serve` and `paceline.load`.

    DIR is new, or an export to replace. If RUN is a delta, it is merged with its bases into a full export.
    """
    from paceline.mirrors import mirrored, push
    from paceline.serving import exporting

    if onnx and since is not None:
        raise InputError("--onnx writes a whole model, so it cannot be a delta. Leave --since out.")
    with mirrored() as mirrors:
        bases, earlier = [*map(mirrors.of_model, base)], since and mirrors.of_model(since)
        stored = _fit_to_export(mirrors.of_model(run), checkpoint, bases, is_delta=since is not None)
        summary = exporting.export(stored, folder := mirrors.of_export(out), earlier or None, bases, onnx)
        push(folder)
    if as_json:
        print_json({"export": str(out)} | summary)
        return
    what, rows = f"the {summary['job']} model after step {summary['step']:,}", f"{summary['rows']:,} ids"
    if since is not None:
        what = f"the delta from {summary['base']['name']} to {what}"
        rows += f", {summary['evicted_rows']:,} evicted"
    echo(f"Wrote {what} to {out}: {f'{rows}, ' * bool(stored.tables)}{summary['bytes'] / 1e6:,.2f} MB.")


def _fit_to_export(run: Path, checkpoint: str | None, bases: list[Path], is_delta: bool) -> "StoredModel":
    from paceline.serving import exports

    stored = exports.read(run, checkpoint, bases if exports.newest(run) or not is_delta else ())
    if stored.failure and checkpoint is None:
        raise PacelineError(
            f"{run} holds a model that has failed, so nothing was exported. {stored.failure} "
            f"To export it all the same, add --checkpoint step:{stored.step}."
        )
    if stored.failure:
        echo(f"Warning: this model has failed. {stored.failure}", err=True)
    for text in stored.warnings:
        echo(f"Warning: {text}", err=True)
    warn_if_unfinished(run, checkpoint, stored.step)
    return stored
