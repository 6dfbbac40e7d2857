"""Starting a job's roles as local processes, and leaving none behind, however the job ends."""

import json
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.cluster.child import Place
from paceline.cluster.private import PrivateFolder
from paceline.errors import InputError, PacelineError
from paceline.machine import ONE_LIBRARY_THREAD
from paceline.settings.schema import Settings
from paceline.training.driver import Observer
from paceline.training.folder import RunFolder
from paceline.training.setup import Setup
from paceline.wire import arena

_EXIT_SECONDS = 10.0


@dataclass
class _Child:
    role: str
    index: int
    process: "subprocess.Popen[bytes]"
    status: int
    log: Path
    unread: bytes = b""

    @property
    def name(self) -> str:
        return f"{self.role} {self.index}"


def launch(setup: Setup, private: PrivateFolder, claim: int, observe: Observer) -> dict[str, Any]:
    """Run a job on local processes, and return its summary. `claim` is the run folder's lock."""
    private.write_setup(setup.to_message())
    folder, settings = RunFolder(setup.folder), setup.settings
    counts = {"worker": settings.workers, "server": settings.servers, "coordinator": 1}
    shared = arena.create(sum(counts.values())) if settings.shared_memory else None
    children: list[_Child] = []
    try:
        for role, count in counts.items():
            for index in range(count):
                place = Place(role, index, str(private.path), len(children), shared)
                with _signals_held():
                    children.append(_start(place, folder.log_file(role, index), claim))
        return _watch(children, folder, observe, settings)
    finally:
        with _signals_held():
            _end(children)
        if shared is not None:
            os.close(shared)


def _start(place: Place, log: Path, claim: int) -> _Child:
    reading, writing = os.pipe()
    # -P and PYTHONPATH make the child import exactly what this process did.
    command = [sys.executable, "-P", "-m", "paceline.cluster.child", str(writing), json.dumps(place)]
    try:
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[descriptor for descriptor in (writing, claim, place.arena) if descriptor is not None],
                env=os.environ | ONE_LIBRARY_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
    finally:
        os.close(writing)
    return _Child(place.role, place.number, process, reading, log)


def _watch(children: list[_Child], folder: RunFolder, observe: Observer, settings: Settings) -> dict[str, Any]:
    """Wait on all children at once, so that the first failure is the one reported."""
    # The coordinator watches the others, and speaks at least once within each of its own deadlines.
    patience = 2 * max(settings.timeout, settings.start_timeout) + _EXIT_SECONDS
    with selectors.DefaultSelector() as selector:
        for child in children:
            selector.register(child.status, selectors.EVENT_READ, child)
        while ready := selector.select(patience):
            for key, _ in ready:
                for kind, details in _news(key.data, folder):
                    if kind == "done":
                        return details
                    if kind == "start":
                        patience = 2 * settings.timeout + _EXIT_SECONDS
                    if kind != "alive":
                        observe(kind, details)
    raise PacelineError(
        f"No word from coordinator 0 for {patience:g} seconds. See {children[-1].log}. "
        "If it is slow and not stuck, allow more with --set timeout=SECONDS."
    )


def _news(child: _Child, folder: RunFolder) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield what a child has written. Its failure or death is raised."""
    if not (written := os.read(child.status, 1 << 16)):
        folder.record_event("loss", role=child.role, index=child.index)
        raise _death(child)
    *lines, child.unread = (child.unread + written).split(b"\n")
    for kind, details in map(json.loads, lines):
        if kind == "error":
            with suppress(OSError):  # A full disk may be the very error.
                folder.record_event("error", role=child.role, index=child.index, message=details["message"])
            failure = InputError if details["exit_status"] == InputError.exit_status else PacelineError
            raise failure(f"{child.name}: {details['message']}")
        yield kind, details


def _death(child: _Child) -> PacelineError:
    how = "stopped reporting"
    with suppress(subprocess.TimeoutExpired):
        status = child.process.wait(_EXIT_SECONDS)
        how = f"exited with status {status}"
        with suppress(ValueError):
            how = f"was killed by {signal.Signals(-status).name}"
        if status == -signal.SIGKILL:
            how += " (by someone, or for lack of memory)"
    return PacelineError(
        f"{child.name} (process {child.process.pid}) {how}. Its log is {child.log}. "
        "Add --resume to go on from the last checkpoint."
    )


def _end(children: list[_Child]) -> None:
    # Members hold nothing that is not saved or lost already, and checkpoints are atomic. So ending a
    # job needs no handshake, and cannot hang on one.
    for child in children:
        child.process.kill()
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.process.communicate(timeout=_EXIT_SECONDS)
        os.close(child.status)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Put off Ctrl-C for a moment, so that no child is ever unknown to the clean-up."""
    caught: list[int] = []
    previous = {}
    with suppress(ValueError):  # Only the main thread gets signals.
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, lambda got, _: caught.append(got))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for got in caught[:1]:
            signal.raise_signal(got)
