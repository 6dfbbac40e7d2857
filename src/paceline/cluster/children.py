"""Local processes that are watched together, and of which none is left behind."""

import json
import os
import re
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from paceline.cluster.child import Place
from paceline.errors import InputError, PacelineError
from paceline.machine import ONE_LIBRARY_THREAD
from paceline.wire.message import Message, encode

EXIT_SECONDS = 10.0


@dataclass
class Child:
    role: str
    index: int
    process: "subprocess.Popen[bytes]"
    status: int
    unread: bytes = b""

    @property
    def name(self) -> str:
        return f"{self.role} {self.index}"


class Children:
    def __init__(self) -> None:
        self.started: list[Child] = []
        self._selector = selectors.DefaultSelector()

    def start(self, place: Place, log: Path | None, briefing: Message, inherited: Sequence[int] = ()) -> None:
        """With no `log`, the child's output goes to this process's standard error."""
        reading, writing = os.pipe()
        # -P and PYTHONPATH make the child import exactly what this process did.
        command = [sys.executable, "-P", "-m", "paceline.cluster.child", str(writing), json.dumps(place)]
        with _signals_held():
            try:
                with open(2, "wb", closefd=False) if log is None else log.open("ab") as output:
                    process = subprocess.Popen(
                        command,
                        stdin=subprocess.PIPE,
                        stdout=output,
                        stderr=output,
                        pass_fds=[writing, *inherited],
                        env=os.environ | ONE_LIBRARY_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    )
            finally:
                os.close(writing)
            self.started.append(Child(place.role, place.number, process, reading))
            self._selector.register(reading, selectors.EVENT_READ, self.started[-1])
        # On a thread, since a large briefing waits for the child to read it.
        assert process.stdin is not None
        pipe = open(os.dup(process.stdin.fileno()), "wb")  # noqa: SIM115
        threading.Thread(target=_brief, args=(pipe, encode(briefing, b"")), daemon=True).start()

    def news(self, timeout_s: float) -> list[tuple[Child, str, dict[str, Any]]] | None:
        """Wait on all at once, so that the first failure is the one heard. A death is news of the kind "loss"."""
        heard = []
        ready = self._selector.select(timeout_s)
        for child in (key.data for key, _ in ready):
            if not (written := os.read(child.status, 1 << 16)):
                heard.append((child, "loss", {"message": _death(child)}))
            *lines, child.unread = (child.unread + written).split(b"\n")
            heard += [(child, kind, details) for kind, details in map(json.loads, lines)]
        return heard if ready else None

    def close(self) -> None:
        # Members hold nothing that is not saved or lost already, and checkpoints are atomic. So ending a
        # job needs no handshake, and cannot hang on one.
        with _signals_held():
            children, self.started = self.started, []
            for child in children:
                child.process.kill()
            for child in children:
                with suppress(subprocess.TimeoutExpired):
                    child.process.communicate(timeout=EXIT_SECONDS)
                os.close(child.status)
            self._selector.close()


def _brief(pipe: IO[bytes], frames: list[Any]) -> None:
    with suppress(OSError), pipe:  # A child that has died is heard of through its other pipe.
        for frame in map(bytes, frames):
            pipe.writelines([(len(frame) + 1).to_bytes(8, "little"), frame])
        pipe.write(bytes(8))


def failure(name: str, kind: str, details: dict[str, Any], after_a_loss: str) -> PacelineError:
    """Return the error for news of the kind "error" or "loss"."""
    if kind == "loss":
        return PacelineError(f"{details['message']} {after_a_loss}")
    error = InputError if details["exit_status"] == InputError.exit_status else PacelineError
    # The coordinator's words about another member start with that member's name.
    named = details.get("relayed") or re.match(r"(worker|server) [0-9]+: ", details["message"])
    return error(details["message"] if named else f"{name}: {details['message']}")


def _death(child: Child) -> str:
    how = "stopped reporting"
    with suppress(subprocess.TimeoutExpired):
        status = child.process.wait(EXIT_SECONDS)
        how = f"exited with status {status}"
        with suppress(ValueError):
            how = f"was killed by {signal.Signals(-status).name}"
        if status == -signal.SIGKILL:
            how += " (by someone, or for lack of memory)"
    return f"{child.name} (process {child.process.pid}) {how}."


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
