"""`paceline report`."""

import os
from pathlib import Path

import click

from paceline.cli.options import LOCATION, PATH, echo, json_option, print_json
from paceline.errors import InputError
from paceline.storage import Location


@click.command(short_help="Show runs in pictures, on one HTML page.")
@click.argument("runs", nargs=-1, required=True, type=LOCATION, metavar="RUN...")
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="FILE",
    help="The file to write.  [default: RUN/report.html, or report.html for several runs]",
)
@click.option("--png", is_flag=True, help="Also save each chart as PNG, in a folder beside the page.")
@click.option("--svg", is_flag=True, help="Also save each chart as SVG, in a folder beside the page.")
@json_option
def report(runs: tuple[Location, ...], output: Path | None, png: bool, svg: bool, as_json: bool) -> None:
    """Write one page, which needs no network, on a RUN that has finished, has failed or is still going.

    Several runs are overlaid, with the settings in which they differ.
    """
    from paceline.mirrors import mirrored
    from paceline.reports.run import Run
    from paceline.reports.sections import page_of

    with mirrored() as mirrors:
        local = map(mirrors.of_run, runs)
        paths = {path.resolve(): path for path in local if not (path.suffix == ".log" and runs[1:])}  # as in runs/*
        read = [Run.read(path) for path in paths.values()]
    if len({run.name for run in read}) < len(read):
        shared = os.path.commonpath(list(paths))
        for run, path in zip(read, paths, strict=True):
            run.name = str(path.relative_to(shared))
    output = output or (Path() if read[1:] or isinstance(runs[0], str) else runs[0]) / "report.html"
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir() or not output.absolute().parent.is_dir():
        raise InputError(f"Cannot write -o {output}. Name a file that ends in .html, in a folder that exists.")
    page, folder = page_of(read), output.with_name(f"{output.stem}-charts")
    page.save(output)
    charts = page.save_charts(folder, ["png"] * png + ["svg"] * svg) if png or svg else []
    if as_json:
        print_json({"output": str(output), "charts": list(map(str, charts))})
    else:
        echo(f"Wrote {output}" + (f", and {len(charts)} pictures in {folder}" if charts else ""))
