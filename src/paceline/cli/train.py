"""`paceline train` and `paceline demo`."""

import os
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from paceline.cli import options
from paceline.cli.data import write_rows
from paceline.cli.options import (
    LOCATION,
    PATH,
    TrainCommand,
    echo,
    given_flags,
    job_options,
    json_option,
    print_json,
    requested,
    setting_flags,
)
from paceline.config.sources import Given, gather
from paceline.errors import PacelineError
from paceline.jobs import NAMED, USERS_OWN
from paceline.machine import lasting_objects
from paceline.storage import Location
from paceline.temporary import scratch_folder

# Enough for a cluster to pay. A federated demo has sites, and no cluster.
_DEMO_ROWS = {"ctr": 1_000_000, "linear": 2_000_000, "retrieval": 500_000, "graph": 50_000, "federated": 10_000}
_DEMO_TEST_ROWS = 10_000


@click.command(cls=TrainCommand, short_help="Train a model.")
@click.option(
    "--out",
    required=True,
    type=LOCATION,
    metavar="RUN",
    help="The folder for the model, its checkpoints and its report. It must be new or empty.",
)
@click.option(
    "--resume",
    is_flag=True,
    help="Continue from the last checkpoint in --out. The number of workers and servers may change.",
)
@click.option("--auto-resume", is_flag=True, help="Resume if --out holds this run, and otherwise start it.")
@job_options
def train(
    out: Location,
    resume: bool,
    auto_resume: bool,
    config: Path | None,
    assignments: list[str],
    as_json: bool,
    **flags: Any,
) -> None:
    """Train a model, and save it in the folder --out. DATA may be files, folders or globs."""
    given = requested(flags, assignments, config, needs_job=auto_resume or not resume)
    prints_result = _prints_result(given, as_json)
    options.json_printed |= not prints_result  # Nor does its error add a second object.
    _run(given, out, as_json, resume, auto_resume, prints_result)
    if not prints_result:
        return
    _name_report(out, as_json)
    built_in = given.get("job", USERS_OWN) != USERS_OWN and not (
        given["job"] == "federated" and given.get("model", "").endswith(".py")
    )
    if built_in and not as_json and (isinstance(out, str) or (out / "summary.json").exists()):
        what = ("nodes", "GRAPH") if given["job"] == "graph" else ("rows", "FILE")
        echo(f"Score new {what[0]} with: paceline predict {shlex.quote(str(out))} {what[1]}")


@click.command(short_help="Train on synthetic rows, on 2 servers and 2 workers.")
@click.argument("job", type=click.Choice(NAMED), default="ctr", metavar=f"[{'|'.join(NAMED)}]")
@click.option(
    "--rows",
    type=click.IntRange(1),
    help="How many training rows, or nodes, to generate.  "
    f"[default: {', '.join(f'{rows} for {job}' for job, rows in _DEMO_ROWS.items())}]",
)
@click.option("--out", type=PATH, metavar="RUN", help="Keep the run in this folder.")
@setting_flags(["epochs", "seed"])
@click.option("--workers", metavar="N", help="Use this many workers. With 0, the demo runs in one process.")
@click.option("--servers", metavar="N", help="Use this many parameter servers.")
@json_option
def demo(rows: int | None, out: Path | None, as_json: bool, **flags: Any) -> None:
    """Generate synthetic rows and train on them, by default on 2 servers and 2 workers."""
    chosen = given_flags(flags)
    servers = 1 if chosen["job"] == "linear" else 2  # One server takes a linear model's steps without round trips.
    cluster = {} if chosen.keys() & {"workers", "servers"} else {"workers": 2, "servers": servers}
    federated = {"compare": True, "group": "patient"} if chosen["job"] == "federated" else None
    towers = {"query": "user_id,history", "item": "item_id,kind", "sequence": "history:item_id"}
    given = gather((federated or cluster) | (towers if chosen["job"] == "retrieval" else {}) | chosen)
    with scratch_folder() as scratch:
        echo("Generating synthetic rows. The first run also compiles, for about half a minute.", err=True)
        job = given["job"]
        rows = rows or _DEMO_ROWS[job]
        given |= gather({"data": write_rows(job, scratch / "train", rows, seed=0, files=None if job == "graph" else 3)})
        if job != "graph":
            given |= gather({"test": write_rows(job, scratch / "test", _DEMO_TEST_ROWS, seed=1, files=1)})
        _run(given, out or scratch / "run", as_json)
    if out is not None:
        _name_report(out, as_json)
    if not as_json:
        echo(f"These metrics are on synthetic rows. For your own: paceline train {given['job']} DATA --out RUN")


def _prints_result(given: Given, as_json: bool) -> bool:
    """Of a launcher's commands, only the coordinator's prints the summary. JSON goes once to each standard output."""
    if given.get("on") != "env":
        return True
    from paceline.launch.environment import parse_slot

    slot = parse_slot(os.environ, given)
    return not slot.shares_output if as_json else slot.hosts_coordinator


def _name_report(out: Location, as_json: bool) -> None:
    if not as_json and (isinstance(out, str) or (out / "report.html").is_file()):
        echo(f"Report: {out}/report.html")


def _run(
    given: Given,
    out: Location,
    as_json: bool,
    resume: bool = False,
    auto_resume: bool = False,
    prints_result: bool = True,
) -> None:
    with lasting_objects():
        from paceline.cli.display import Display, summary_lines
        from paceline.runs.train import train

    try:
        with Display() as display, redirect_stdout(sys.stderr if as_json else sys.stdout):  # A user's code may print.
            summary = train(given, out, resume=resume, auto_resume=auto_resume, observe=display.observe)
    except PacelineError as error:
        if auto_resume:  # The advice should name the flag that this user gives.
            error.args = (str(error).replace("--resume", "--auto-resume"),)
        raise
    if not prints_result:
        return
    if as_json:
        print_json(summary)
    else:
        echo("\n".join(summary_lines(summary)))
