"""Ending promptly on a request to stop. Every long wait and loop calls a `Check`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paceline.errors import Stopped
from paceline.signals import asked_to_stop

Check = Callable[[], None]  # raises Stopped

GRACE_SECONDS = 5.0  # For a round to end in, since under privacy one that is given up has been paid for.


def go_on() -> None:
    """The `Check` of work that nothing stops."""


def after_grace(asked: Callable[[], bool]) -> Check:
    deadline = math.inf

    def check() -> None:
        nonlocal deadline
        if asked():
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() >= deadline:
                raise Stopped("Interrupted. Every round that has ended is saved. Go on with --resume.")

    return check


@contextmanager
def at_once(remedy: str) -> Iterator[Check]:
    """For a wait that has nothing to finish."""
    with asked_to_stop() as asked:

        def check() -> None:
            if asked():
                raise Stopped(f"Interrupted. {remedy}")

        yield check
    check()  # The request may have come just as the wait ended.
