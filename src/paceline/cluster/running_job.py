"""The job that this process is running. One that is not in a file reaches the workers as a serialised job."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from paceline.errors import InputError
from paceline.user_job import Job


@dataclass
class RunningJob:
    job: Any = None  # What was passed in: a Job, a function that makes one, or a loop.
    made: Job | None = None
    importing: bool = False
    loaders: Any = None  # The processes that read its data ahead, once they are needed.


GIVEN: ContextVar[RunningJob] = ContextVar("given")


@contextmanager
def running(job: object) -> Iterator[None]:
    if GIVEN.get(RunningJob()).importing:
        raise InputError('The job\'s file starts training as it is imported. Put that under if __name__ == "__main__".')
    token = GIVEN.set(RunningJob(job))
    try:
        yield
    finally:
        if GIVEN.get().loaders is not None:
            GIVEN.get().loaders.close()
        GIVEN.reset(token)


def wrap(job: object) -> bytes:
    """A serialised job holds code. It may travel only through a pipe that a child inherits, or through Ray."""
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        raise InputError(
            f"The job cannot be sent to the workers ({error}). Put it in a file, and train that."
        ) from None


def copied(job: Job) -> Job:
    """Return the job with its own copy of whatever its functions remember, and with the same data."""
    copy: Job = unwrap(wrap(replace(job, data=None if job.data is None else [], valid=None, test=None)))
    return replace(copy, data=job.data)


def unwrap(serialised_job: bytes) -> Any:
    return cloudpickle.loads(serialised_job)
