"""`paceline experiment`, and what it shares with `paceline tune`."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.cli.data import write_rows
from paceline.cli.options import PATH, echo, given_flags, json_option, print_json, set_option
from paceline.config.sources import gather
from paceline.errors import InputError, PacelineError, printable

if TYPE_CHECKING:
    from paceline.experiments.base import ExperimentRequest
    from paceline.reports.page import HtmlPage

_PLAIN_LINE_SECONDS, _MOST_WARNINGS = 30.0, 20


def file_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        json_option,
        set_option("Override a setting of the base job"),
        click.option("--epochs", metavar="N", help="Override the base job's epochs, or its rounds if it is federated."),
        click.option("--quick", is_flag=True, help="Run at the file's small size, to check that everything works."),
        click.option("--test", multiple=True, metavar="DATA", help="Test on this data."),
        click.option("--valid", multiple=True, metavar="DATA", help="Validate on this data."),
        click.option(
            "--data",
            multiple=True,
            metavar="DATA",
            help="Train on this data.  [default: the data that the file names, or synthetic data]",
        ),
        click.option(
            "--out",
            required=True,
            type=PATH,
            metavar="DIR",
            help="The folder for the results. Give the same one again to resume.",
        ),
        click.argument("file", type=PATH, metavar="FILE.toml"),
    ):
        command = option(command)
    return command


@click.command(short_help="Compare variants of a job, with statistics.")
@file_options
@click.option(
    "--seeds",
    type=click.IntRange(1, 10_000),
    help="How many seeds to run each variant with.  [default: as in the file]",
)
@click.option(
    "--on",
    type=click.Choice(["local", "ray"]),
    default="local",
    help="Where to run. On Ray, several runs train at once.",
)
@click.option("--parallel", type=click.IntRange(1), help="The most runs at once on Ray.  [default: as many as fit]")
def experiment(seeds: int | None, on: str, parallel: int | None, as_json: bool, **options: Any) -> None:
    """Run each variant in FILE.toml with several seeds, and compare it with the baseline.

    The same command goes on after a stop, and repeats no finished run.
    """
    from paceline.experiments.experiment import run_experiment

    if parallel and on != "ray":
        raise InputError("--parallel applies only with --on ray. Add that, or leave it out.")
    with following(**options) as (request, progress):
        results, page = run_experiment(request, progress, seeds=seeds, on_ray=on == "ray", parallel=parallel)
    show(results, page, request.out, as_json)
    check_any_ran(results["runs"])
    if results["failed"]:
        raise PacelineError(
            f"{results['failed']} of {len(results['runs'])} runs failed. The same command tries those again."
        )


def show(results: dict[str, Any], page: "HtmlPage", out: Path, as_json: bool) -> None:
    from paceline.experiments.outputs import markdown

    if as_json:
        print_json(results)
    else:
        echo(
            f"{markdown(page, escaped=False)}\nThe report is {out / 'report.html'}, beside results.json, .csv and .md."
        )


def check_any_ran(runs: list[dict[str, Any]]) -> None:
    if all(each["error"] for each in runs):
        error = InputError if all(each["bad_input"] for each in runs) else PacelineError
        raise error(f"Every run failed. The first said: {runs[0]['error']}")


@contextmanager
def following(
    file: Path, out: Path, quick: bool, assignments: list[str], **flags: Any
) -> Iterator[tuple["ExperimentRequest", "_Progress"]]:
    from paceline.experiments.base import ExperimentRequest

    progress = _Progress()
    try:
        yield (
            ExperimentRequest(file, out, quick, gather(given_flags(flags), assignments), write_rows, progress.say),
            progress,
        )
    finally:
        progress.close()


class _Progress:
    """On standard error: a bar in a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        from paceline.cli.display import progress_bar

        self._bar = progress_bar() if sys.stderr.isatty() else None
        self._first: tuple[int, float] | None = None
        self._warned: set[str] = set()
        self._name, self._done, self._total, self._last_step, self._said_at = "", 0, 1, 1, 0.0

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._said_at = time.monotonic()
        if self._bar:
            self._bar.console.print(printable(text))
        else:
            echo(text, err=True)

    def begin(self, name: str, done: int, total: int) -> None:
        self._name, self._done, self._total = name, done, total
        self._first = self._first or (done, time.monotonic())
        if self._bar:
            self._bar.start()
        self._show(0)

    def observe(self, kind: str, details: dict[str, Any]) -> None:
        if kind == "start":
            self._last_step = max(1, details["last_step"])
        elif kind == "metrics":
            self._show(details["step"] / self._last_step)
        elif kind == "notice" and details["text"].startswith("Warning") and len(self._warned) < _MOST_WARNINGS:
            if details["text"] not in self._warned:
                self.say(f"{self._name}: {details['text']}")
            self._warned.add(details["text"])

    def _show(self, share: float) -> None:
        assert self._first is not None
        (first, began), reached = self._first, self._done + share
        text = f"[{self._done + 1}/{self._total}] {self._name}: {share:.0%}"
        if self._done > first:
            pace = (time.monotonic() - began) / (reached - first)
            text += f", about {timedelta(seconds=round(pace * (self._total - reached)))} left in all"
        if self._bar:
            self._bar.update(
                self._bar.task_ids[0], completed=reached, total=self._total, description=text, refresh=True
            )
        elif time.monotonic() - self._said_at >= _PLAIN_LINE_SECONDS:
            self.say(text)
