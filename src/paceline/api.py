"""`paceline train` and `paceline check` as Python functions."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from paceline.cli.display import Display
from paceline.cli.options import job_settings
from paceline.config.sources import Given, gather
from paceline.data.memory_tables import table_names
from paceline.jobs import USERS_OWN, job_type
from paceline.runs import train as runs
from paceline.storage import local_path, location
from paceline.temporary import scratch_folder
from paceline.trainer.job_type import RoundJob
from paceline.user_job import Job

PathLike = str | os.PathLike[str]


def train(
    job: Job | PathLike,
    data: Any = None,
    *,
    out: PathLike,
    resume: bool = False,
    auto_resume: bool = False,
    config: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train, and return the run's summary. `job` is a `Job`, the path of one, or a built-in job's name, with `data`.

    `data`, `valid` and `test` are paths, or pandas, Polars or Arrow tables.
    Every setting is a keyword, such as workers=2, shuffle=False or from_="run". Progress goes to standard error.
    """
    with _given(job, data, config, settings) as given, _generators_kept(), Display(quiet) as display:
        return runs.train(
            given, location(out), resume=resume, auto_resume=auto_resume, observe=display.observe, job=_object(job)
        )


def check(
    job: Job | PathLike, data: Any = None, *, config: PathLike | None = None, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Compare one process with the cluster, and return what `paceline check --json` prints."""
    with (
        _given(job, data, config, settings) as given,
        _generators_kept(),
        Display(quiet) as display,
        scratch_folder() as scratch,
    ):
        return runs.check(given, scratch / "run", observe=display.observe, job=_object(job))


@contextmanager
def _generators_kept() -> Iterator[None]:
    """A run seeds the global generators, and the caller's own draws must not repeat because of that."""
    torch, states = sys.modules.get("torch"), (random.getstate(), np.random.get_state())
    try:
        with torch.random.fork_rng(None if torch.cuda.is_initialized() else []) if torch else nullcontext():
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _object(job: object) -> Job | None:
    return job if isinstance(job, Job) else None


@contextmanager
def _given(job: Job | PathLike, data: Any, config: PathLike | None, settings: dict[str, Any]) -> Iterator[Given]:
    named = {name.rstrip("_"): value for name, value in (settings | {"data": data}).items() if value is not None}
    if "no_shuffle" in named:
        named["shuffle"] = not named.pop("no_shuffle")
    kind = {"job": USERS_OWN} if isinstance(job, Job) else job_settings(str(job))
    with table_names() as tables:
        named |= {name: tables.of(named[name], name) for name in ("data", "valid", "test") if name in named}
        given = gather(named | kind, (), None if config is None else local_path(config))
        if given.get("on", "local") != "local" or isinstance(job_type(given["job"]), RoundJob):
            tables.save()  # Their workers open the data for themselves.
        yield given
