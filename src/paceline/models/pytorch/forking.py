"""Running a trial in a forked process, so that the user's code cannot change this one."""

import json
import os
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch

_SECONDS = 30.0


class TrialFailed(Exception):
    """The message gives the reason, as a clause that can follow "since"."""


def in_fork(trial: Callable[[], Any]) -> Any:
    """Return the trial's result, which must be JSON. The fork shares open files, so it must not read the data set."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Forking with threads can deadlock, hence the deadline.
        try:
            if not (child := os.fork()):
                _run(trial, writing)
        except OSError as error:
            os.close(reading)
            raise TrialFailed(f"its process could not start ({error.strerror})") from None
        finally:
            os.close(writing)
    try:
        output, deadline = b"", time.monotonic() + _SECONDS
        (poll := select.poll()).register(reading, select.POLLIN)
        while not output.endswith(b"\n"):
            if not poll.poll(1000 * max(0, deadline - time.monotonic())):
                raise TrialFailed(f"it took over {_SECONDS:g} seconds on one core")
            if not (more := os.read(reading, 1 << 16)):
                raise TrialFailed("its process died")
            output += more
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if "error" in (answer := json.loads(output)):
        raise TrialFailed(f"it raised {answer['error']}")
    return answer["result"]


def in_fork_or_here(trial: Callable[[], Any]) -> Any:
    """Run a required trial in a fork or, if that fails, in this process, where errors keep their traceback."""
    with suppress(TrialFailed):
        return in_fork(trial)
    return trial()


def _run(trial: Callable[[], Any], writing: int) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(2 * round(_SECONDS))  # It must end even if its parent is killed.
        torch.set_num_threads(1)  # A fork lacks the thread pool's threads, and would wait for them forever.
        with open(os.devnull, "w") as sys.stdout, open(writing, "w") as pipe:
            sys.stderr = sys.stdout
            for stream in (1, 2):
                os.dup2(sys.stdout.fileno(), stream)
            warnings.simplefilter("ignore")
            try:
                answer = {"result": trial()}
            except Exception as error:
                cause = error.__cause__ or error
                answer = {"error": f"{type(cause).__name__}: {cause}".splitlines()[0][:200].rstrip(".")}
            pipe.write(json.dumps(answer) + "\n")
    finally:
        os._exit(0)
