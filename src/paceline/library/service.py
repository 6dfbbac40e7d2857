"""Starting servers for library clients, as local processes."""

import os
import weakref
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NoReturn

from paceline.config.sources import read_values
from paceline.embedding.shards import LOGICAL_SHARDS
from paceline.errors import PacelineError
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.rendezvous import COORDINATOR, Rendezvous
from paceline.library.definition import whole
from paceline.library.inputs import checked_timeout
from paceline.library.keeper import Keeper
from paceline.transport.sockets import PeerTimeout

_LOOK_SECONDS = 1.0


def start(
    servers: int = 1,
    *,
    replicas: int = 1,
    timeout: float = 300.0,
    listen: str | None = None,
    advertise: str | None = None,
    keys: str | os.PathLike[str] | None = None,
) -> "Cluster":
    """Start a coordinator and servers on this machine, and return once they are ready, within `timeout`.

    With `listen`, as HOST or HOST:PORT, clients on other machines can reach them, given the key file.
    With `replicas=2`, each server has a live copy that takes over if it is lost.
    """
    network = {"listen": listen, "advertise": advertise, "keys": keys}
    site = Rendezvous.of(read_values({name: value for name, value in network.items() if value is not None}, "start: "))
    return Cluster(
        whole("servers", servers, 1, LOGICAL_SHARDS),
        whole("replicas", replicas, 1, 2),
        checked_timeout(timeout) or 0.0,
        site,
    )


class Cluster:
    """Made by `paceline.start`. Its processes end with `stop`, or with this process however that ends.

    `address` admits a client, so keep it as you would a password.
    """

    def __init__(self, servers: int, replicas: int, timeout_s: float, site: Rendezvous) -> None:
        with ExitStack() as held:
            private, self._timeout_s, self._servers = held.enter_context(PrivateFolder.create()), timeout_s, servers
            site = replace(site, typed=site.typed | {"servers": servers, "timeout": timeout_s})
            self._keeper = held.enter_context(closing(Keeper(site, private, replicas)))
            self.address = f"{site.launch_config(COORDINATOR, 0, private, '').coordinator}#{private.token}"
            self._keeper.start([COORDINATOR, *(("server", index) for index in range(servers))])
            self._await(range(servers))
            # Not tied to this object, so that `connect(start().address)` keeps its servers.
            self._stop = weakref.finalize(Cluster, _close_if_owner, held.pop_all(), os.getpid())

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def processes(self) -> list[dict[str, Any]]:
        """Each process's `role`, `index` and `pid`."""
        return self._keeper.processes()

    def add_server(self) -> None:
        """Start one more server, and move its part of every table to it. Clients pause, then follow."""
        self._check_running()
        self._servers = whole("The count of servers", self._servers + 1, 1, LOGICAL_SHARDS)
        self._keeper.start([("server", self._servers - 1)])
        self._await(range(self._servers - 1, self._servers))

    def stop(self) -> None:
        """End the processes. Tables that were not saved are gone."""
        self._stop()

    def wait(self) -> NoReturn:
        """Block until one of the processes fails that no replica stands in for, and raise that."""
        while True:
            self._check_running()
            self._keeper.wait(lambda: False, _LOOK_SECONDS)

    def _check_running(self) -> None:
        if not self._stop.alive:
            raise PacelineError("The cluster has stopped. Start another.")

    def _await(self, servers: range) -> None:
        if not self._keeper.wait(lambda: not self._keeper.missing(servers), self._timeout_s):
            names = ", ".join(f"server {index}" for index in self._keeper.missing(servers))
            raise PeerTimeout(f"No answer from {names} for {self._timeout_s:g} seconds. Allow a longer timeout.")


def _close_if_owner(held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked client must not end its parent's cluster.
        held.close()
