"""A member's way into a job, and its lifeline to a coordinator that another launcher started."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import zmq

from paceline import __version__
from paceline.cluster.briefing import Briefing
from paceline.cluster.child import Place
from paceline.cluster.members import NOTICE_SECONDS
from paceline.errors import InputError, PacelineError
from paceline.jobs import kind_of
from paceline.jobs.devices import named_for, numbered
from paceline.machine import usable_cores
from paceline.settings.schema import Settings
from paceline.settings.sources import read_values
from paceline.training.driver import Observer
from paceline.training.setup import Setup
from paceline.wire.message import Message
from paceline.wire.sockets import Link, Network, Silent

_GRACE_SECONDS = 2.0
_IDLE_SECONDS = 60.0


def introduce(coordinator: Link, place: Place, briefing: Briefing, tell: Observer) -> Setup:
    """Return the job's setup, once the coordinator is there and has let this process in."""
    hello = {"role": place.role, "index": place.number, "version": __version__, "typed": briefing.typed}
    coordinator.send(Message("hello", hello))
    timeout_s = briefing.typed.get("start_timeout", Settings.start_timeout)
    deadline = time.monotonic() + timeout_s
    while True:  # Its own launcher holds the deadline of a member that it started beside the coordinator.
        try:
            return Setup.from_message(coordinator.receive(min(NOTICE_SECONDS, timeout_s / 2)))
        except Silent:
            if briefing.spread and time.monotonic() >= deadline:
                raise Silent(
                    f"No answer from the coordinator at {briefing.coordinator} for {timeout_s:g} seconds. Check that "
                    "the first server or rank 0 is running, that the port is open, and that all have the same key "
                    "file; or allow more with --set start_timeout=SECONDS."
                ) from None
            if briefing.spread:
                tell(
                    "notice",
                    {"text": f"{place.role} {place.number} waits for the coordinator at {briefing.coordinator}."},
                )
        except PacelineError as refusal:
            raise InputError(str(refusal)) from None


def on_this_machine(setup: Setup, place: Place, briefing: Briefing) -> tuple[Setup, str]:
    """Return the setup with this process's own files, threads and kernel, and its device. Other data is refused."""
    typed, settings = read_values(briefing.typed), setup.settings
    if briefing.spread:
        settings = replace(
            settings, **{name: typed[name] for name in ("data", "valid", "test", "source") if name in typed}
        )
    setup = replace(setup, settings=settings, folder=briefing.folder)
    if place.role != "worker":
        return setup, "cpu"
    kind, device = kind_of(settings), named_for(settings.device, place.number)
    if briefing.spread:
        kernel = settings.kernel if settings.exact else typed.get("kernel", "auto")
        device = named_for(typed.get("device", "auto"), place.number)
        resolved = kind.on_machine(replace(settings, on="local", device=device, kernel=kernel), lambda _: None)
        threads = typed.get("threads", max(1, usable_cores() // briefing.local_workers))
        own = {"kernel": resolved.kernel, "threads": threads, "prefetch": typed.get("prefetch", settings.prefetch)}
        settings, device = replace(settings, **own), resolved.device
    if briefing.spread or settings.job == "module":
        datasets = kind.open_datasets(settings, Path(place.private), lambda _: None)
        for split in sorted(datasets.keys() | setup.datasets.keys()) if not setup.checking else ():
            ours, theirs = datasets.get(split), setup.datasets.get(split)
            if ours is None or theirs is None or ours.fingerprint != theirs.fingerprint:
                raise InputError(
                    f"Its {split} data differs from the coordinator's: {len(ours or ()):,} rows here and "
                    f"{len(theirs or ()):,} there, compared by content. Every worker needs all of the same rows; "
                    "if the job's code makes them, seed it."
                )
        setup = replace(setup, datasets=datasets if not setup.checking or settings.job != "module" else setup.datasets)
    return replace(setup, settings=settings), numbered(device, briefing.local_rank)


class Lifeline:
    """Ends this process with the job, or when the coordinator is lost, whatever its main thread waits for."""

    def __init__(self, network: Network, place: Place, briefing: Briefing, tell: Observer) -> None:
        self._network, self._address, self._tell = network, briefing.coordinator, tell
        self._who = {"role": place.role, "index": place.number}
        self._link = Link(network, self._address, "the coordinator")
        self._closings = self._link.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._link.send(Message("lifeline", self._who))
        self._link.receive()  # So that the coordinator knows of it before this member says that it is ready.
        threading.Thread(target=self._watch, daemon=True).start()

    def report(self, failure: dict[str, Any]) -> None:
        """Tell the coordinator why this process is about to end."""
        link = Link(self._network, self._address, "the coordinator")
        link.offer(Message("failed", self._who | failure))
        link.socket.poll(int(1000 * _GRACE_SECONDS))

    def _watch(self) -> None:
        lost_at = None
        while lost_at is None or time.monotonic() < lost_at + _GRACE_SECONDS:
            ready = zmq.select(
                [self._link.socket, self._closings], [], [], _GRACE_SECONDS if lost_at else _IDLE_SECONDS
            )[0]
            if self._closings in ready:
                self._closings.recv_multipart()
                lost_at = lost_at or time.monotonic()
            while (message := self._link.arrived()) is not None:
                if message.kind in ("done", "error"):
                    self._link.offer(Message("goodbye"))
                    self._link.socket.close(linger=int(1000 * _GRACE_SECONDS))
                    self._end(message.kind, dict(message.fields))
        lost = f"The coordinator at {self._address} has gone. Its own output says why."
        self._end("error", {"message": lost, "exit_status": 1})

    def _end(self, kind: str, details: dict[str, Any]) -> None:
        # The coordinator's own launcher hears of the ending from it, and must not hear it from here first.
        self._tell(kind, details | ({"relayed": True} if kind == "error" else {}))
        time.sleep(5 * _GRACE_SECONDS)
        os._exit(kind == "error")
