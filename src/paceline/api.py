"""`paceline train` and `paceline check` as Python functions."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paceline.cli.display import Display
from paceline.cli.options import job_settings
from paceline.config.sources import Given, gather
from paceline.data.memory_tables import table_names
from paceline.generators import generators_kept
from paceline.jobs import USERS_OWN, job_type
from paceline.runs import train as runs
from paceline.storage import local_path, location
from paceline.temporary import scratch_folder
from paceline.trainer.job_type import RoundJob
from paceline.user_job import Job

PathLike = str | os.PathLike[str]
AnyJob = Job | Callable[..., Job] | PathLike


def train(
    job: AnyJob,
    data: Any = None,
    *,
    out: PathLike,
    resume: bool = False,
    auto_resume: bool = False,
    config: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train, and return the run's summary. `job` is a built-in job's name, with `data`; or a job of your own.

    That is a `Job`, a function that makes one from `arg={...}`, or the path of a file that defines either.
    `data`, `valid` and `test` are paths, or pandas, Polars or Arrow tables.
    Every setting is a keyword, such as workers=2, shuffle=False or from_="run". Progress goes to standard error.
    """
    with _given(job, data, config, settings) as given, generators_kept(), Display(quiet) as display:
        return runs.train(
            given, location(out), resume=resume, auto_resume=auto_resume, observe=display.observe, job=_object(job)
        )


def check(
    job: AnyJob, data: Any = None, *, config: PathLike | None = None, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Compare one process with the cluster, and return what `paceline check --json` prints."""
    with (
        _given(job, data, config, settings) as given,
        generators_kept(),
        Display(quiet) as display,
        scratch_folder() as scratch,
    ):
        return runs.check(given, scratch / "run", observe=display.observe, job=_object(job))


def _object(job: AnyJob) -> object:
    return job if isinstance(job, Job) or callable(job) else None


@contextmanager
def _given(job: AnyJob, data: Any, config: PathLike | None, settings: dict[str, Any]) -> Iterator[Given]:
    named = {name.rstrip("_"): value for name, value in (settings | {"data": data}).items() if value is not None}
    if "no_shuffle" in named:
        named["shuffle"] = not named.pop("no_shuffle")
    kind = {"job": USERS_OWN} if _object(job) else job_settings(str(job))
    with table_names() as tables:
        if data is not None:
            implied = job_type(kind["job"]).from_memory(data, tables.folder)
            named = implied | named | {"data": implied.get("data", data)}
        named |= {name: tables.of(named[name], name) for name in ("data", "valid", "test") if name in named}
        given = gather(named | kind, (), None if config is None else local_path(config))
        if given.get("on", "local") != "local" or isinstance(job_type(given["job"]), RoundJob):
            tables.save()  # Their workers open the data for themselves.
        yield given
