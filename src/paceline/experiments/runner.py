"""Running trials one after another, each in its own process, and cleaning those processes up."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paceline.config.sources import Given
from paceline.errors import InputError, PacelineError
from paceline.experiments.trial import STOP_SECONDS, log_of
from paceline.launch.process_pool import parsed_lines
from paceline.machine import child_environment
from paceline.trainer.folder import RunFolder

# Receives each of a run's events, and returns whether to stop the run.
Watch = Callable[[str, dict[str, Any]], bool | None]

_POLL_SECONDS = 60.0


@dataclass(frozen=True)
class TrialOrder:
    settings: Given
    out: str
    time_limit: float
    kill: dict[str, Any] | None = None
    digest: bool = False  # Whether to add a hash of the last model to the summary.
    validations: bool = False  # Whether to report a federated job's rounds as epochs.
    resume: bool = False

    def brief(self) -> "TrialOrder":
        """Return the same job, only long enough to compile its code and to read its files."""
        length = {"rounds": 1} if self.settings["job"] == "federated" else {"steps": 2}
        return replace(self, settings=self.settings | length, kill=None, digest=False)


@dataclass(frozen=True)
class Outcome:
    """How a trial ended. If it has neither a summary nor an error, it was stopped on request."""

    seconds: float
    summary: dict[str, Any] | None = None
    error: str | None = None
    is_bad_input: bool = False
    was_killed: bool = False


class Runner:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._unread = b""

    def run(self, order: TrialOrder, watch: Watch = lambda *_: None) -> Outcome:
        if order.kill and order.kill["role"] == "launcher":
            return self._run_and_resume(order, watch)
        return self._attempt(order, watch)

    def close(self) -> None:
        if (process := self._process) is None:
            return
        self._process, self._unread = None, b""
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=2 * STOP_SECONDS)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _attempt(self, order: TrialOrder, watch: Watch) -> Outcome:
        began, heard, stopped = time.monotonic(), {}, False
        self._start(order.settings["job"])
        self._send(json.dumps(asdict(order)))
        try:
            for kind, details in self._events(began + order.time_limit):
                if kind == "began":  # The first trial has waited for the imports.
                    began = time.monotonic()
                elif kind in ("done", "error", "exited"):
                    heard[kind] = details
                elif not stopped and (stopped := bool(watch(kind, details))):
                    self._send("")
        except (TimeoutError, EOFError) as error:
            self.close()
            late = f"It took over {order.time_limit:g} seconds. Raise time_limit."
            return Outcome(time.monotonic() - began, error=late if isinstance(error, TimeoutError) else str(error))
        seconds, status = time.monotonic() - began, heard["exited"]["status"]
        if stopped or "done" in heard:
            return Outcome(seconds, None if stopped else heard["done"])
        if error_heard := heard.get("error"):
            is_bad_input = error_heard["exit_status"] == InputError.exit_status
            return Outcome(seconds, error=error_heard["message"], is_bad_input=is_bad_input)
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return Outcome(seconds, error=f"It {how}. See {log_of(Path(order.out))}.", was_killed=status == -signal.SIGKILL)

    def _run_and_resume(self, order: TrialOrder, watch: Watch) -> Outcome:
        """Run until the launcher is killed, then resume as a user would. Record that in the summary as a takeover."""
        moments: list[tuple[int, float]] = []

        def noting(kind: str, details: dict[str, Any]) -> bool | None:
            if kind in ("start", "metrics", "epoch"):
                moments.append((details["step"], time.monotonic()))
            return watch(kind, details)

        if not (first := self._attempt(order, noting)).was_killed or not moments:
            return first
        (reached, lost_at), began = moments[-1], time.monotonic() - first.seconds
        moments.clear()
        _await_release(RunFolder(order.out))
        outcome = self._attempt(replace(order, kill=None, resume=True), noting)
        if outcome.summary is not None:
            recovered_at = next((at for step, at in moments if step > reached), time.monotonic())
            takeover = {"seconds": recovered_at - lost_at, "replayed_steps": max(0, reached - moments[0][0])}
            outcome.summary["takeovers"].append(takeover)
        return replace(outcome, seconds=time.monotonic() - began)

    def _start(self, job: str) -> None:
        # In a session of its own, so that Ctrl-C reaches only this process, which then ends it in good order.
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "paceline.experiments.trial", job],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            env=child_environment(),
        )

    def _send(self, line: str) -> None:
        assert self._process and self._process.stdin  # noqa: PT018
        with suppress(BrokenPipeError):  # `_events` reports that the process has ended.
            self._process.stdin.write(line.encode() + b"\n")

    def _events(self, deadline: float) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield a trial's events until it exits."""
        assert self._process and self._process.stdout  # noqa: PT018
        pipe = self._process.stdout
        while (left := deadline - time.monotonic()) > 0:
            if not select.select([pipe], [], [], min(left, _POLL_SECONDS))[0]:
                continue
            if not (written := pipe.read(1 << 16)):
                raise EOFError("The process that starts the runs was lost.")
            *lines, self._unread = (self._unread + written).split(b"\n")
            for kind, details in parsed_lines(lines):
                yield kind, details
                if kind == "exited":
                    return
        raise TimeoutError


def _await_release(folder: RunFolder) -> None:
    """Wait until a killed launcher's processes have ended and released the lock on the run's folder."""
    deadline = time.monotonic() + STOP_SECONDS
    while time.monotonic() < deadline:
        with suppress(PacelineError), folder.claimed():
            return
        time.sleep(0.02)
