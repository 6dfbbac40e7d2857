"""Starting servers for library clients, as local processes."""

import os
import time
import weakref
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NoReturn

from paceline.cluster.child import Place
from paceline.cluster.children import Birth, Children, failure
from paceline.cluster.private import PrivateFolder
from paceline.cluster.sites import COORDINATOR, Site
from paceline.errors import PacelineError
from paceline.library.definition import whole
from paceline.library.inputs import checked_timeout
from paceline.ps.layout import LOGICAL_SHARDS
from paceline.settings.sources import read_values
from paceline.wire.sockets import Silent

_IDLE_SECONDS = 60.0


def start(
    servers: int = 1,
    *,
    timeout: float = 300.0,
    listen: str | None = None,
    advertise: str | None = None,
    keys: str | os.PathLike[str] | None = None,
) -> "Cluster":
    """Start a coordinator and servers on this machine, and return once they are ready, within `timeout`.

    With `listen`, as HOST or HOST:PORT, clients on other machines can reach them, given the key file.
    """
    network = {"listen": listen, "advertise": advertise, "keys": keys}
    site = Site.of(read_values({name: value for name, value in network.items() if value is not None}, "start: "))
    return Cluster(whole("servers", servers, 1, LOGICAL_SHARDS), checked_timeout(timeout) or 0.0, site)


class Cluster:
    """Made by `paceline.start`. Its processes end with `stop`, or with this process however that ends.

    `address` admits a client, so keep it as you would a password.
    """

    def __init__(self, servers: int, timeout_s: float, site: Site) -> None:
        with ExitStack() as held:
            self._private = held.enter_context(PrivateFolder.create())
            self._children, self._timeout_s = held.enter_context(closing(Children())), timeout_s
            self._site = replace(site, typed=site.typed | {"servers": servers, "timeout": timeout_s})
            self.address = f"{site.briefing(COORDINATOR, 0, self._private, '').coordinator}#{self._private.token}"
            self._start([COORDINATOR, *(("server", index) for index in range(servers))])
            self._await(set(range(servers)))
            # Not tied to this object, so that `connect(start().address)` keeps its servers.
            self._stop = weakref.finalize(Cluster, _close_if_owner, held.pop_all(), os.getpid())

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def processes(self) -> list[dict[str, Any]]:
        """Each process's `role`, `index` and `pid`."""
        return [{"role": each.role, "index": each.index, "pid": each.pid} for each in self._children.started]

    def add_server(self) -> None:
        """Start one more server, and move its part of every table to it. Clients pause, then follow."""
        self._check_running()
        index = whole("The count of servers", len(self._children.started), 1, LOGICAL_SHARDS) - 1
        self._start([("server", index)])
        self._await({index})

    def stop(self) -> None:
        """End the processes. Tables that were not saved are gone."""
        self._stop()

    def wait(self) -> NoReturn:
        """Block until one of the processes fails, and raise that."""
        while True:
            self._check_running()
            self._hear(_IDLE_SECONDS)

    def _check_running(self) -> None:
        if not self._stop.alive:
            raise PacelineError("The cluster has stopped. Start another.")

    def _start(self, members: list[tuple[str, int]]) -> None:
        folder, births = self._private.path, []
        for role, index in members:
            briefing = self._site.briefing((role, index), 1 + index, self._private, "").to_message()
            place = Place(role, index, "paceline.library.roles", str(folder))
            births.append(Birth(place, folder / f"{role}{index}.log", briefing))
        self._children.start(births)

    def _await(self, servers: set[int]) -> None:
        deadline = time.monotonic() + self._timeout_s
        while servers:
            if (left := deadline - time.monotonic()) <= 0:
                names = ", ".join(f"server {index}" for index in sorted(servers))
                raise Silent(f"No answer from {names} for {self._timeout_s:g} seconds. Allow a longer timeout.")
            servers -= self._hear(left)

    def _hear(self, timeout_s: float) -> set[int]:
        """Return the servers that have joined."""
        joined = set()
        for child, kind, details in self._children.news(timeout_s) or ():
            if kind != "joined":
                raise failure(child.name, kind, details, "Start a new cluster, and load the last save.")
            joined.add(details["index"])
        return joined


def _close_if_owner(held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked client must not end its parent's cluster.
        held.close()
