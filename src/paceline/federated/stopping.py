"""Stopping promptly on a signal. Every long wait and loop calls a `StopCheck`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paceline.errors import Stopped
from paceline.signals import asked_to_stop

StopCheck = Callable[[], None]  # Raises Stopped if the work must stop.

GRACE_SECONDS = 5.0  # Time for the current round to end, since an abandoned round still spends privacy budget.


def never_stop() -> None:
    """A `StopCheck` for work that cannot be stopped."""


def stop_after_grace(asked: Callable[[], bool]) -> StopCheck:
    deadline = math.inf

    def check() -> None:
        nonlocal deadline
        if asked():
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() >= deadline:
                raise Stopped("Interrupted. Every round that has ended is saved. Go on with --resume.")

    return check


@contextmanager
def stop_at_once(remedy: str) -> Iterator[StopCheck]:
    """Yield a `StopCheck` with no grace period, for a wait that has no work to finish."""
    with asked_to_stop() as asked:

        def check() -> None:
            if asked():
                raise Stopped(f"Interrupted. {remedy}")

        yield check
    check()  # The request may have come just as the wait ended.
