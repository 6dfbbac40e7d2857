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
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from paceline.cluster.child import END, Place
from paceline.errors import InputError, PacelineError, Stopped
from paceline.machine import ONE_LIBRARY_THREAD
from paceline.signals import signals_held
from paceline.wire.message import Message, encode

EXIT_SECONDS = 10.0


class Birth(NamedTuple):
    place: Place
    log: Path | None  # None: this process's standard error
    briefing: Message


@dataclass(eq=False)
class Child:
    role: str
    index: int
    status: int
    lifeline: int
    pid: int | None = None  # Known once it has been forked.
    unread: bytes = b""

    @property
    def name(self) -> str:
        return f"{self.role} {self.index}"


class Children:
    def __init__(self) -> None:
        self.started: list[Child] = []
        self._broods: list[subprocess.Popen[bytes]] = []
        self._selector = selectors.DefaultSelector()

    def start(self, births: Sequence[Birth], imports: Sequence[str] = (), inherited: Sequence[int] = ()) -> None:
        """Start these from one parent, which first imports their program and `imports`."""
        with signals_held(), ExitStack() as theirs:  # So that no child is ever unknown to the clean-up.
            plans = []
            for place, log, briefing in births:
                (status, telling), (briefed, lifeline) = os.pipe(), os.pipe()
                self.started.append(Child(place.role, place.number, status, lifeline))
                self._selector.register(status, selectors.EVENT_READ, self.started[-1])
                output = os.dup(2) if log is None else os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                plans.append((place, briefed, output, telling))
                for descriptor in (briefed, output, telling):
                    theirs.callback(os.close, descriptor)
                # On a thread, since a large briefing waits for the child to read it.
                pipe = open(os.dup(lifeline), "wb")  # noqa: SIM115
                threading.Thread(target=_brief, args=(pipe, encode(briefing, b"")), daemon=True).start()
            first = births[0].place
            plan = {"children": plans, "imports": [first.program, *imports], "private": first.private}
            # -P and PYTHONPATH make the children import exactly what this process did.
            brood = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "paceline.cluster.brood", json.dumps(plan)],
                stdin=subprocess.PIPE,
                stdout=plans[0][2],
                stderr=plans[0][2],
                pass_fds=[*inherited, *(descriptor for _, *own in plans for descriptor in own)],
                env=os.environ | ONE_LIBRARY_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
            self._broods.append(brood)

    def news(self, timeout_s: float) -> list[tuple[Child, str, dict[str, Any]]] | None:
        """Wait on all at once, so that the first failure is the one heard. A death is news of the kind "loss"."""
        heard = []
        ready = self._selector.select(timeout_s)
        for child in (key.data for key, _ in ready):
            written, status = os.read(child.status, 1 << 16), None
            *lines, child.unread = (child.unread + written).split(b"\n")
            for kind, details in parsed_lines(lines):
                if kind == "forked":
                    child.pid = details["pid"]
                elif kind == "exited":
                    status = details["status"]
                else:
                    heard.append((child, kind, details))
            if not written or status is not None:
                heard.append((child, "loss", {"message": _death(child, status)}))
                self._forget(child)
        return heard if ready else None

    def signal(self, child: Child, number: int) -> None:
        if child.pid is not None and child in self.started:
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    def _forget(self, child: Child) -> None:
        self.started.remove(child)
        self._selector.unregister(child.status)
        os.close(child.status)
        os.close(child.lifeline)
        for brood in [each for each in self._broods if each.poll() is not None]:
            brood.communicate()
            self._broods.remove(brood)

    def close(self) -> None:
        # Members hold nothing that is not saved or lost already, and checkpoints are atomic. So ending a
        # job needs no handshake, and cannot hang on one.
        with signals_held():
            children, self.started = self.started, []
            for child in children:
                os.close(child.status)
            for brood in self._broods:
                brood.send_signal(END)
                brood.send_signal(signal.SIGCONT)
            for brood in self._broods:
                with suppress(subprocess.TimeoutExpired):
                    brood.wait(EXIT_SECONDS)
                brood.kill()
                brood.communicate()
            for child in children:
                os.close(child.lifeline)
            self._broods = []
            self._selector.close()


def parsed_lines(lines: list[bytes]) -> Iterator[tuple[str, dict[str, Any]]]:
    for line in lines:
        with suppress(ValueError):  # Empty, or cut short by a kill.
            yield json.loads(line)


def _brief(pipe: IO[bytes], frames: list[Any]) -> None:
    with suppress(OSError), pipe:  # A child that has died is heard of through its other pipe.
        for frame in map(bytes, frames):
            pipe.writelines([(len(frame) + 1).to_bytes(8, "little"), frame])
        pipe.write(bytes(8))


def failure(name: str, kind: str, details: dict[str, Any], remedy: str) -> PacelineError:
    """Return the error for news of the kind "error" or "loss". `remedy` is for a loss."""
    if kind == "loss":
        return PacelineError(f"{details['message']} {remedy}")
    if details["exit_status"] == Stopped.exit_status:
        return Stopped(details["message"])
    error = InputError if details["exit_status"] == InputError.exit_status else PacelineError
    # The coordinator's words about another member start with that member's name.
    named = (
        details.get("relayed")
        or (name, error) == ("coordinator 0", InputError)
        or re.match(r"(worker|server|standby) [0-9]+(: | \(process )", details["message"])
    )
    return error(details["message"] if named else f"{name}: {details['message']}")


def after_a_loss(log: Path) -> str:
    return f"Its log is {log}. Add --resume to go on from the last checkpoint."


def _death(child: Child, status: int | None) -> str:
    how = "stopped reporting" if status is None else f"exited with status {status}"
    with suppress(ValueError):
        how = f"was killed by {signal.Signals(-(status or 0)).name}"
    if status == -signal.SIGKILL:
        how += " (by someone, or for lack of memory)"
    return f"{child.name} (process {child.pid or 'not yet started'}) {how}."
