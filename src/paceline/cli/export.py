"""`paceline export`."""

from pathlib import Path

import click

from paceline.cli.options import PATH, echo, json_option, print_json
from paceline.cli.score import model_options, warn_if_unfinished
from paceline.errors import PacelineError


@click.command(short_help="Write a model as one folder that needs no run.")
@click.argument("run", type=PATH)
@click.argument("out", type=PATH, metavar="DIR")
@click.option("--since", type=PATH, metavar="EXPORT", help="Write only the rows changed or evicted since this export.")
@model_options
@json_option
def export(
    run: Path, out: Path, since: Path | None, checkpoint: str | None, base: tuple[Path, ...], as_json: bool
) -> None:
    """Write RUN's model into DIR, as safetensors and JSON, for `eval`, `predict`, `serve` and `paceline.load`.

    DIR is new, or an export to replace. If RUN is a delta, it is merged with its bases into a full export.
    """
    from paceline.serving import exporting, exports

    stored = exports.read(run, checkpoint, base if exports.newest(run) or since is None else ())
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
    summary = exporting.export(stored, out, since, base)
    if as_json:
        print_json({"export": str(out)} | summary)
        return
    what, rows = f"the {summary['job']} model after step {summary['step']:,}", f"{summary['rows']:,} rows"
    if since is not None:
        what = f"the delta from {summary['base']['name']} to {what}"
        rows += f", {summary['evicted_rows']:,} evicted"
    echo(f"Wrote {what} to {out}: {f'{rows}, ' * bool(stored.tables)}{summary['bytes'] / 1e6:,.2f} MB.")
