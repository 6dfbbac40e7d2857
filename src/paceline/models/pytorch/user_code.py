"""Loading the user's job, and running their code so that a traceback shows only their frames."""

import importlib.util
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from paceline.cluster.running_job import GIVEN, copied
from paceline.errors import InputError, PacelineError, UserCodeError
from paceline.kernels.keyed import key_for
from paceline.models.pytorch.arguments import typed_arguments
from paceline.user_job import Job

_PACKAGE_FOLDER = str(Path(__file__).parents[2])
_MODULE_NAME = "paceline_job"


@contextmanager
def user_code() -> Iterator[None]:
    try:
        yield
    except PacelineError:
        raise
    except Exception as error:
        trace = traceback.TracebackException.from_exception(error)
        skipped = (_PACKAGE_FOLDER, "<frozen importlib", str(Path(contextmanager.__code__.co_filename)))
        trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(skipped)]
        raise UserCodeError("".join(trace.format()).rstrip()) from error


def list_parts(names: Sequence[str]) -> str:
    """Name a few of a model's parts, for a message."""
    return ", ".join(map(part_name, names[:4])) + ", ..." * (len(names) > 4)


def part_name(name: str) -> str:
    """PyTorch names the layers of a Sequential by number, and a bare "0" would puzzle the reader of a message."""
    return re.sub(r"\.(\d+)\b", r"[\1]", f"model.{name}") if name[:1].isdigit() else name or "the model"


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seed_for(*purpose: int | str) -> int:
    return int(key_for(*purpose)) >> 1


def load_job(path: str | None, arguments: Mapping[str, Any] | None = None) -> Job:
    """Return the job in a file, or else the one that was passed in. It is made once for each run."""
    given = GIVEN.get()
    if given.made is None:
        if given.job is None and path is None:
            raise InputError("This run's job was an object, not a file. Pass it to paceline.train again.")
        given.made = _made(given.job or _import_job(Path(str(path)), bool(arguments)), arguments or {})
    return given.made


def fresh_job(path: str | None, arguments: Mapping[str, Any] | None) -> Job:
    """Return a second copy of the job, as another process would have it, but with the same data."""
    job = load_job(path, arguments)
    try:
        if path is None:
            return copied(job)
        return replace(
            _made(_import_job(Path(path), bool(arguments)), arguments or {}), data=job.data, valid=None, test=None
        )
    except UserCodeError:  # Such as a file that registers an operator, which can be done only once.
        return job


def _made(job: Job | Callable[..., Any], arguments: Mapping[str, Any]) -> Job:
    if isinstance(job, Job):
        for name in arguments:
            raise InputError(
                f"--arg {name} needs a function that makes the job: def job({name}=...): return paceline.Job(...)"
            )
        return job
    typed = typed_arguments(job, arguments)
    seed_all(0)
    with user_code():
        made = job(**typed)
    if not isinstance(made, Job):
        raise InputError(f"The function job returned a {type(made).__name__}, but must return a paceline.Job.")
    return made


def import_file(path: Path, name: str = _MODULE_NAME) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file. Check the path.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # As for a script, files beside it can be imported.
    seed_all(0)  # Random draws at import are then the same in every process, under any --seed.
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with user_code():
            spec.loader.exec_module(module)
    except SystemExit as stop:
        raise InputError(f"{path} exited with {stop.code!r} as it was imported. It must only define the job.") from None
    finally:
        sys.argv = arguments
    return module


def _import_job(path: Path, wants_function: bool) -> Job | Callable[..., Any]:
    given = GIVEN.get()
    try:
        given.importing = True
        module = import_file(path)
    finally:
        given.importing = False
    jobs = list({id(value): value for value in vars(module).values() if isinstance(value, Job)}.values())
    if isinstance(named := getattr(module, "job", None), Job):
        return named
    # The first release took a file's one Job, even beside a function of that name.
    if callable(named) and (len(jobs) != 1 or wants_function):
        return named  # type: ignore[no-any-return]
    if len(jobs) != 1:
        raise InputError(f"{path} defines {len(jobs) or 'no'} jobs. At its top level, write: job = paceline.Job(...).")
    return jobs[0]
