"""A pool of local child processes. It reports their events and deaths, and leaves none behind when it closes."""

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

from paceline.cluster.process import END, ProcessInfo
from paceline.errors import InputError, PacelineError, Stopped
from paceline.machine import child_environment
from paceline.signals import signals_held
from paceline.transport.message import Message, encode

EXIT_SECONDS = 10.0


class ChildSpec(NamedTuple):
    place: ProcessInfo
    log: Path | None  # None: this process's standard error
    launch_config: Message


@dataclass(eq=False)
class Child:
    role: str
    index: int
    status: int
    stdin: int
    pid: int | None = None  # Known once it has been forked.
    unread: bytes = b""

    @property
    def name(self) -> str:
        return f"{self.role} {self.index}"


class ProcessPool:
    def __init__(self) -> None:
        self.started: list[Child] = []
        self._fork_servers: list[subprocess.Popen[bytes]] = []
        self._selector = selectors.DefaultSelector()

    def start(
        self, child_specs: Sequence[ChildSpec], imports: Sequence[str] = (), inherited: Sequence[int] = ()
    ) -> None:
        """Start the children from one fork server, which first imports their program and `imports`."""
        with signals_held(), ExitStack() as theirs:  # So that no child is ever unknown to the clean-up.
            plans = []
            for place, log, launch_config in child_specs:
                (status, telling), (config_pipe, stdin) = os.pipe(), os.pipe()
                self.started.append(Child(place.role, place.number, status, stdin))
                self._selector.register(status, selectors.EVENT_READ, self.started[-1])
                output = os.dup(2) if log is None else os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
                plans.append((place, config_pipe, output, telling))
                for descriptor in (config_pipe, output, telling):
                    theirs.callback(os.close, descriptor)
                # On a thread, since a large launch config waits for the child to read it.
                pipe = open(os.dup(stdin), "wb")  # noqa: SIM115
                threading.Thread(target=_send_config, args=(pipe, encode(launch_config, b"")), daemon=True).start()
            first = child_specs[0].place
            plan = {"children": plans, "imports": [first.program, *imports], "private": first.private}
            fork_server = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "paceline.launch.fork_server", json.dumps(plan)],
                stdin=subprocess.PIPE,
                stdout=plans[0][2],
                stderr=plans[0][2],
                pass_fds=[*inherited, *(descriptor for _, *own in plans for descriptor in own)],
                env=child_environment(),
            )
            self._fork_servers.append(fork_server)

    def news(self, timeout_s: float) -> list[tuple[Child, str, dict[str, Any]]] | None:
        """Wait for events from any child, and return None on a timeout. A death is an event of the kind "loss"."""
        events = []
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
                    events.append((child, kind, details))
            if not written or status is not None:
                events.append((child, "loss", {"message": _describe_death(child, status)}))
                self._forget(child)
        return events if ready else None

    def signal(self, child: Child, number: int) -> None:
        if child.pid is not None and child in self.started:
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)

    def _forget(self, child: Child) -> None:
        self.started.remove(child)
        self._selector.unregister(child.status)
        os.close(child.status)
        os.close(child.stdin)
        for fork_server in [each for each in self._fork_servers if each.poll() is not None]:
            fork_server.communicate()
            self._fork_servers.remove(fork_server)

    def close(self) -> None:
        # Checkpoints are atomic, and members hold nothing else worth saving. So they are killed without a
        # handshake, which could hang.
        with signals_held():
            children, self.started = self.started, []
            for child in children:
                os.close(child.status)
            for fork_server in self._fork_servers:
                fork_server.send_signal(END)
                fork_server.send_signal(signal.SIGCONT)
            for fork_server in self._fork_servers:
                with suppress(subprocess.TimeoutExpired):
                    fork_server.wait(EXIT_SECONDS)
                fork_server.kill()
                fork_server.communicate()
            for child in children:
                os.close(child.stdin)
            self._fork_servers = []
            self._selector.close()


def parsed_lines(lines: list[bytes]) -> Iterator[tuple[str, dict[str, Any]]]:
    for line in lines:
        with suppress(ValueError):  # Empty, or cut short by a kill.
            yield json.loads(line)


def _send_config(pipe: IO[bytes], frames: list[Any]) -> None:
    with suppress(OSError), pipe:  # A child that has died is heard of through its other pipe.
        for frame in map(bytes, frames):
            pipe.writelines([(len(frame) + 1).to_bytes(8, "little"), frame])
        pipe.write(bytes(8))


def failure(name: str, kind: str, details: dict[str, Any], remedy: str) -> PacelineError:
    """Return the exception for an "error" or "loss" event. `remedy` is added to the message of a loss."""
    if kind == "loss":
        return PacelineError(f"{details['message']} {remedy}")
    if details["exit_status"] == Stopped.exit_status:
        return Stopped(details["message"])
    error = InputError if details["exit_status"] == InputError.exit_status else PacelineError
    # Do not add a name to a message that already starts with a member's name.
    named = (
        details.get("relayed")
        or (name, error) == ("coordinator 0", InputError)
        or re.match(r"(worker|server|standby) [0-9]+(: | \(process )", details["message"])
    )
    return error(details["message"] if named else f"{name}: {details['message']}")


def after_a_loss(log: Path) -> str:
    return f"Its log is {log}. Add --resume to go on from the last checkpoint."


def _describe_death(child: Child, status: int | None) -> str:
    how = "stopped reporting" if status is None else f"exited with status {status}"
    with suppress(ValueError):
        how = f"was killed by {signal.Signals(-(status or 0)).name}"
    if status == -signal.SIGKILL:
        how += " (by someone, or for lack of memory)"
    return f"{child.name} (process {child.pid or 'not yet started'}) {how}."
