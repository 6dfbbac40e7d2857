"""`paceline partition`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from paceline.cli.data import empty_folder
from paceline.cli.options import PATH, echo, given_flags, json_option, print_json, setting_flags
from paceline.config.sources import build_as, read_values
from paceline.data.graph.options import OF_CONVERSION, OF_TEXT
from paceline.errors import InputError
from paceline.models.graph.settings import PARTITIONERS, GraphSettings
from paceline.temporary import scratch_folder


@click.command(short_help="Cut a graph into parts, and save them.")
@click.argument("data", type=PATH)
@click.option("--speeds", required=True, metavar="A,B,...", help="The workers' relative speeds: one for each part.")
@click.option("--out", type=PATH, required=True, metavar="DIR", help="A folder that is new or empty.")
@click.option(
    "--method", type=click.Choice(PARTITIONERS), default="capacity", show_default=True, help="How to cut the graph."
)
@setting_flags(["memory", "half_features", "seed", "task", *OF_CONVERSION, *OF_TEXT], "graph")
@json_option
def partition(data: Path, out: Path, method: str, as_json: bool, **flags: Any) -> None:
    """Cut the graph DATA into parts in proportion to the speeds.

    Use them with `train graph DATA --partition DIR`, or with `train graph DIR`, where each machine needs only the
    common files and its own part-K folder.
    """
    from paceline.cli.display import partition_lines
    from paceline.data.graph import saved
    from paceline.data.graph.describing import describe
    from paceline.data.graph.importing import open_graph
    from paceline.data.graph.partition import missing_metis
    from paceline.data.graph.partition import partition as cut

    given, notify = read_values({"job": "graph"} | given_flags(flags)), partial(echo, err=True)
    speeds, limits = given["speeds"] if method == "capacity" else [1.0] * len(given["speeds"]), given.get("memory", ())
    if len(limits) not in (0, 1, len(speeds)) or len(speeds) > 1024:
        raise InputError(f"Give at most 1024 --speeds, and one --memory for all {len(speeds)} parts or one for each.")
    settings = build_as(GraphSettings, given | {"workers": len(speeds)})
    with scratch_folder() as spool:
        graph = open_graph([str(data)], spool, settings, notify)
        notify("\n".join(describe(graph)))
        empty_folder(out)
        if warning := missing_metis(method, len(speeds)):
            notify(warning)
        sizes = graph.row_bytes(settings.half_features)
        owners, report = cut(graph, method, speeds, sizes, limits, settings.seed)
        saved.save(graph, owners, report, out)
    for number, part in enumerate(report["parts"]):  # Not saved, since each job sizes its own caches.
        part["cache_bytes"] = settings.cache_room(number, part["feature_bytes"], report["feature_bytes"])
    if as_json:
        print_json(report)
    else:
        echo("\n".join([*partition_lines(report), f"Saved to {out}."]))
