"""A client of a cluster: its tables, its clocks, and saving."""

import os
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from paceline.arrays import Ids
from paceline.cluster.launch_config import secret_for
from paceline.embedding.rules import RULES, Rule
from paceline.embedding.table import PAGE_BYTES
from paceline.errors import InputError
from paceline.library import saving
from paceline.library.connection import Connection
from paceline.library.creation import Pages, open_table
from paceline.library.definition import (
    MAX_DIM,
    Definition,
    Normal,
    Uniform,
    checked_name,
    checked_size,
    first_values,
    whole,
)
from paceline.library.inputs import checked_path, checked_range, checked_rows, checked_timeout
from paceline.library.registry import MAX_CLOCK_WORKERS
from paceline.library.sockets import ClientSockets
from paceline.library.table import Table
from paceline.transport.addresses import Address
from paceline.transport.message import Message
from paceline.transport.sockets import Network


def connect(address: str, *, timeout: float = 60.0, keys: str | os.PathLike[str] | None = None) -> "Client":
    """Register with a cluster. `timeout` is the seconds that any call waits, unless it is given its own.

    `keys` names the key file of a cluster that listens on the network, if it is not in the usual place.
    """
    endpoint, _, token = str(address).strip().rpartition("#")
    if not endpoint.startswith(("ipc:///", "tcp://")) or not token:
        raise InputError(
            "That is not a cluster's address. Pass cluster.address, or what `paceline cluster start` prints."
        )
    if not (timeout_s := checked_timeout(timeout)):
        raise InputError(f"timeout is {timeout}, but must be a number of seconds above 0.")
    networked = endpoint.startswith("tcp:")
    secret = secret_for([Address.parse(endpoint).host], os.fspath(keys or "")) if networked else None
    sockets = ClientSockets(Network(token, timeout_s, secret=secret))
    try:
        return Client(Connection(sockets, endpoint, timeout_s))
    except BaseException:
        sockets.close()
        raise


class Client:
    """A connection to the servers, from `paceline.connect`. Threads may share one, but each process needs its own."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._clocks: list[Clock] = []

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.close()
        elif not self._connection.sockets.closed:  # Waiting for the servers would only hide the error.
            self._connection.sockets.close()

    def close(self) -> None:
        """Wait for every call, finish this client's clocks, and disconnect."""
        if not self._connection.sockets.closed:
            try:
                self.flush()
                for clock in self._clocks:
                    clock.finish()
            finally:
                self._connection.sockets.close()

    def flush(self, timeout: float | None = None) -> None:
        """Wait until every call that this client has made is answered."""
        self._connection.flush(checked_timeout(timeout))

    def table(
        self,
        name: str,
        dim: int | None = None,
        *,
        optimizer: Rule | None = None,
        init: float | Normal | Uniform | Callable[[Ids], Any] = 0.0,
        size: int | None = None,
        own: range | None = None,
    ) -> Table:
        """Create a table, or attach to an existing one, which keeps its values. To attach, the name is enough.

        With `size` its keys are 0 to size - 1, and `own` limits this client's pushes to a range of them.
        Without, any 64-bit id is a key. A function as `init` needs `size`: it gets ranges of the
        ids, and returns their [n, dim] rows.
        """
        name, size = checked_name(name), checked_size(size)
        dim = None if dim is None else whole("dim", dim, 1, MAX_DIM)
        if optimizer is not None and type(optimizer) not in RULES.values():
            raise InputError(f"optimizer is {optimizer!r:.60}, but must be a rule such as paceline.optim.SGD(lr=0.1).")
        if own is not None and dim is not None:
            checked_range(own, name, size, "own")  # Before anything is created.
        wanted = pages = None
        if dim is not None and optimizer is not None:
            if callable(init):
                pages = partial(_initial_pages, init, checked_range(None, name, size, "A function as init"), dim)
            wanted = Definition(name, first_values(name, dim, 0.0 if callable(init) else init), size, optimizer)
        definition, created = open_table(self._connection, name, wanted, pages)
        definition.check_against(dim, size, optimizer)
        own = None if own is None else checked_range(own, name, definition.size, "own")
        return Table(self._connection, definition, created, own)

    def clock(self, name: str, *, worker: int, workers: int, staleness: int = 0) -> "Clock":
        """Join a clock as one of its workers, counted from 0. With staleness 0, each tick is a barrier."""
        workers = whole("workers", workers, 1, MAX_CLOCK_WORKERS)
        slot = {
            "name": checked_name(name),
            "worker": whole("worker", worker, 0, workers - 1),
            "request": secrets.token_hex(8),
        }
        joined = self._connection.ask(
            "join", None, "", **slot, workers=workers, staleness=whole("staleness", staleness, 0)
        )
        self._clocks = [
            *(clock for clock in self._clocks if not clock.finished),
            Clock(self._connection, slot, joined.get("step", int)),
        ]
        return self._clocks[-1]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every table, with its optimiser state, to a folder. An earlier save there is replaced."""
        self.flush()
        saving.save(self._connection, checked_path(path))

    def load(self, path: str | os.PathLike[str]) -> list[str]:
        """Create the saved tables, or put back their saved rows where they exist. Return their names."""
        self.flush()
        return saving.load(self._connection, checked_path(path))

    def usage(self) -> list[dict[str, int]]:
        """Return each server's count of stored `ids`, and the `bytes` of its tables. Replicas are left out."""
        replies = self._connection.ask_every_shard(Message("usage"))
        return [{name: reply.get(name, int) for name in ("ids", "bytes")} for reply in replies]


class Clock:
    """Keeps workers in step. `Client.clock` makes one. `step` counts the steps that this worker has completed."""

    def __init__(self, connection: Connection, slot: dict[str, Any], step: int) -> None:
        self._connection, self._slot = connection, slot
        self.step, self.finished = step, False

    def tick(self, timeout: float | None = None) -> int:
        """Complete a step, wait until the next may begin, and return its number.

        In step t, pulls include every worker's pushes of the steps before t - staleness. After a
        TimeoutError, call it again: the step counts once.
        """
        if self.finished:
            raise InputError(f"This worker has finished with the clock {self._slot['name']!r}. Join it again.")
        self._connection.flush(checked_timeout(timeout))
        self._connection.ask("tick", timeout, "", **self._slot, step=self.step + 1)
        self.step += 1
        return self.step

    def finish(self) -> None:
        """Stop holding the others back. Closing the client does this too."""
        if not self.finished:
            self._connection.flush()
            self._connection.ask("finish", None, "", **self._slot)
            self.finished = True


def _initial_pages(init: Callable[[Ids], Any], keys: range, dim: int) -> Pages:
    page_rows = max(1, PAGE_BYTES // (4 * dim))
    for first in keys[::page_rows]:
        ids = np.arange(first, min(first + page_rows, keys.stop), dtype=np.uint64)
        yield ids, checked_rows(init(ids.copy()), len(ids), dim, "The rows from init")[:, None]
