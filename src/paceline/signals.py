"""The signals that stop a job, and how a job gets the time to save a checkpoint first."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from paceline.errors import Stopped

# Schedulers send SIGTERM, or SIGUSR1 as an early warning. SIGHUP comes when the terminal closes.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
STOP_TIMEOUT = 30.0

_ECHO_SECONDS = 0.5  # A wrapper such as `timeout` passes on a Ctrl-C that its child has already had.


class Interrupt(BaseException):
    """Ends a command at once. Unlike KeyboardInterrupt, it passes through click untouched."""

    was_raised = False


class StopRequest:
    """Calling it returns whether the job has been asked to stop."""

    def __init__(self, timeout_s: float) -> None:
        self.signal: int | None = None  # the first that came
        self._timeout_s, self.asked_at, self.deadline = timeout_s, math.inf, math.inf

    def __call__(self) -> bool:
        return self.signal is not None

    def extend(self) -> None:
        """Start the timeout again. For work that must precede the stop and is making progress, such as the save."""
        if self():
            self.deadline = time.monotonic() + self._timeout_s


def interrupt_on_signals() -> None:
    """Make every stop signal raise `Interrupt`, except a SIGHUP that `nohup` has turned off."""
    for number in STOP_SIGNALS:
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):
            signal.signal(number, _interrupt)


def ignore_signals() -> None:
    for number in (*STOP_SIGNALS, signal.SIGALRM):
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def asked_to_stop(timeout_s: float = STOP_TIMEOUT) -> Iterator[StopRequest]:
    """Within this block a stop signal only sets the request, which the job polls so that it can save first.

    The block ends regardless at a second Ctrl-C, or once the request has waited `timeout_s`.
    """
    request, ended, previous = StopRequest(timeout_s), threading.Event(), dict[int, Any]()

    def note(number: int, frame: FrameType | None) -> None:
        if not request():
            request.signal, request.asked_at = number, time.monotonic()
            request.extend()
        elif number == signal.SIGINT and time.monotonic() > request.asked_at + _ECHO_SECONDS:
            (previous[number] if callable(previous[number]) else signal.default_int_handler)(number, frame)
        elif time.monotonic() >= request.deadline and not ended.is_set():
            request.extend()  # In case a user's code catches it.
            raise Stopped(
                f"Interrupted. The job made no progress towards a checkpoint for {timeout_s:g} seconds, so --resume "
                "goes on from the last one. If it is slow and not stuck, allow more with --set stop_timeout=SECONDS."
            )

    def watch() -> None:
        while not ended.wait(min(timeout_s, 1.0)):
            if time.monotonic() >= request.deadline:  # A signal also ends a sleep, or a wait for a lock.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    with suppress(ValueError):  # Only the main thread gets signals.
        for number in filter(_is_ours, STOP_SIGNALS):
            previous[number] = signal.signal(number, note)
    (watchdog := threading.Thread(target=watch, name="stop timeout", daemon=True)).start()
    try:
        yield request
    finally:
        ended.set()
        watchdog.join()
        for each, handler in previous.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)
        if request.signal == signal.SIGINT and previous[signal.SIGINT] is signal.default_int_handler:
            raise KeyboardInterrupt  # as a program that calls `paceline.train` expects


@contextmanager
def signals_held() -> Iterator[None]:
    """Put off the stop signals until the block has ended."""
    caught: list[int] = []
    previous = {}
    with suppress(ValueError):  # Only the main thread gets signals.
        for number in STOP_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, lambda got, _: caught.append(got))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for got in dict.fromkeys(caught):
            signal.raise_signal(got)


def _is_ours(number: int) -> bool:
    """A program that ignores a signal or handles it itself keeps it, unless it is SIGTERM."""
    usual = (signal.SIG_DFL, signal.default_int_handler, _interrupt)
    return number == signal.SIGTERM or signal.getsignal(number) in usual


def _interrupt(_number: int, _frame: object) -> None:
    Interrupt.was_raised = True
    # Python drops an exception that lands in a finaliser or a callback from C. Then the alarm raises it again.
    signal.signal(signal.SIGALRM, _interrupt)
    signal.alarm(3)
    raise Interrupt
