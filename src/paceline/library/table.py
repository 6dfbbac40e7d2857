"""A client's handle on one table, the tickets of its calls, and a local copy."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np

from paceline.arrays import Floats, Ids
from paceline.embedding.rules import Add, Assign
from paceline.errors import InputError
from paceline.library.connection import Call, Connection, ServersChanged
from paceline.library.definition import Definition
from paceline.library.inputs import checked_ids, checked_range, checked_rows, checked_timeout
from paceline.library.server import MAX_CALL_BYTES
from paceline.transport.message import Message
from paceline.transport.sockets import PeerTimeout

Result = TypeVar("Result")

_LARGEST_GRADIENT = 1e15  # Rules add up squares, and float32 must hold the result.


class Ticket(Generic[Result]):
    """A call that is under way. It goes on whether or not anyone waits for it."""

    def __init__(self, connection: Connection, call: Call, conclude: Callable[[], Result]) -> None:
        self._connection, self._call, self._conclude = connection, call, conclude
        self._results: list[Result] = []

    def wait(self, timeout: float | None = None) -> Result:
        """Return the call's result. After a TimeoutError the ticket can be waited on again."""
        self._connection.finish(self._call, checked_timeout(timeout))
        if not self._results:
            self._results.append(self._conclude())
        return self._results[0]

    def done(self) -> bool:
        """Return whether the call has finished, so that `wait` would not block."""
        with suppress(PeerTimeout):
            self._connection.finish(self._call, 0.0)
        return not self._call.unanswered


class Table:
    """A table on the servers, from `Client.table`. A client's calls take effect in order, so it reads its pushes.

    `created` tells whether this client created the table, or attached to one that existed.
    """

    def __init__(self, connection: Connection, definition: Definition, created: bool, own: range | None) -> None:
        self._connection, self._fields = connection, {"table": definition.describe()}
        self.name, self.dim, self.size = definition.name, definition.spec.dim, definition.size
        self.optimizer, self.created, self.own = definition.rule, created, own
        self._steps_by_gradient = not isinstance(self.optimizer, Add | Assign)

    def pull(self, ids: Any, *, timeout: float | None = None) -> Floats:
        """Return float32 [n, dim] rows in the order asked. An id never pushed reads as its first values."""
        return self.pull_async(ids, timeout=timeout).wait(timeout)

    def push(self, ids: Any, gradients: Any, *, timeout: float | None = None) -> None:
        """Sum the gradients of repeated ids, then step each row once. Returns when that is applied."""
        self.push_async(ids, gradients, timeout=timeout).wait(timeout)

    def pull_async(self, ids: Any, *, timeout: float | None = None) -> Ticket[Floats]:
        """Start a pull. It waits, up to `timeout`, only while the queue to a server is full."""
        return self._pull_then(self._within(ids), lambda rows: rows, timeout)

    def push_async(self, ids: Any, gradients: Any, *, timeout: float | None = None) -> Ticket[None]:
        """Start a push. The arrays are copied, so the caller may reuse them."""
        wanted = self._within(ids)
        if self.own and len(wanted) and not (int(wanted.min()) in self.own and int(wanted.max()) in self.own):
            stray = wanted.min() if int(wanted.min()) not in self.own else wanted.max()
            raise InputError(f"The id {stray} is outside {self.own}, this client's keys of {self.name!r}.")
        rows = checked_rows(
            gradients, len(wanted), self.dim, "The gradients", *[_LARGEST_GRADIENT] * self._steps_by_gradient
        )
        call = Call("push", self._fields, everywhere=self.optimizer.counts_steps and len(wanted) > 0)
        self._connection.submit(call, wanted, rows, checked_timeout(timeout))
        return Ticket(self._connection, call, lambda: None)

    def pull_range(self, keys: range, *, timeout: float | None = None) -> Floats:
        """Return the rows of a fixed table's consecutive keys."""
        return self.pull(_ids_of(checked_range(keys, self.name, self.size, "keys")), timeout=timeout)

    def pull_all(self) -> tuple[Ids, Floats]:
        """Return sorted ids and their rows: every key of a fixed table, or the ids pushed so far to a sparse one."""
        if self.size is not None:
            call_rows = max(1, MAX_CALL_BYTES // (32 * self.dim))
            spans = (range(first, min(first + call_rows, self.size)) for first in range(0, self.size, call_rows))
            return _ids_of(range(self.size)), np.concatenate([self.pull_range(span) for span in spans])
        while True:
            with suppress(ServersChanged):
                pages = [(ids, rows[:, 0]) for ids, rows, _ in stored_pages(self._connection, self._fields, False)]
                ids, rows = map(np.concatenate, zip(*pages, strict=True))
                order = ids.argsort()
                return ids[order], rows[order]

    def local_copy(self) -> "LocalCopy":
        """Pull all of a fixed table into this process."""
        checked_range(None, self.name, self.size, "A local copy")
        return LocalCopy(self)

    def _pull_then(self, ids: Ids, conclude: Callable[[Floats], Result], timeout: float | None) -> Ticket[Result]:
        rows = np.empty((len(ids), self.dim), np.float32)
        call = Call("pull", self._fields, rows)
        self._connection.submit(call, ids, None, checked_timeout(timeout))
        return Ticket(self._connection, call, lambda: conclude(rows))

    def _within(self, ids: Any) -> Ids:
        checked = checked_ids(ids)
        if len(checked) * (8 + 4 * self.dim) > MAX_CALL_BYTES:
            raise InputError(f"A call may move at most {MAX_CALL_BYTES >> 30} GiB. Split the {len(checked):,} ids.")
        if self.size is not None and len(checked) and int(checked.max()) >= self.size:
            raise InputError(f"The id {checked.max()} is outside {self.name!r}, whose keys are 0 to {self.size - 1}.")
        return checked


class LocalCopy:
    """A table's copy in this process. `values` is float32 [size, dim]. `keys` is a range, and None means all."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.values = table.pull_all()[1]

    def update(self, values: Any, keys: range | None = None) -> None:
        """Set rows of the copy. The servers hear nothing until `push`."""
        span = self._span(keys)
        self.values[span.start : span.stop] = checked_rows(values, len(span), self._table.dim, "The values")

    def pull(self, keys: range | None = None, *, keep_own: bool = False, timeout: float | None = None) -> None:
        """Refresh the copy from the servers. With `keep_own`, the client's own range is left as it is."""
        self.pull_async(keys, keep_own=keep_own, timeout=timeout).wait(timeout)

    def pull_async(
        self, keys: range | None = None, *, keep_own: bool = False, timeout: float | None = None
    ) -> Ticket[None]:
        """Start a refresh. The copy changes only inside the ticket's `wait`."""
        ids, own = _ids_of(self._span(keys)), self._table.own
        if keep_own and own:
            ids = ids[(ids < own.start) | (ids >= own.stop)]
        return self._table._pull_then(ids, lambda rows: self.values.__setitem__(ids, rows), timeout)

    def push(self, *, timeout: float | None = None) -> None:
        """Write the client's own range, or with none the whole copy, to the servers."""
        self.push_async(timeout=timeout).wait(timeout)

    def push_async(self, *, timeout: float | None = None) -> Ticket[None]:
        table, own = self._table, self._span(self._table.own)
        if not isinstance(table.optimizer, Assign):
            raise InputError(
                f"{table.name!r} would take the copy's values for gradients of {table.optimizer}. "
                "Create it with paceline.optim.Assign(), or push gradients with table.push."
            )
        return table.push_async(_ids_of(own), self.values[own.start : own.stop], timeout=timeout)

    def _span(self, keys: range | None) -> range:
        return checked_range(keys, self._table.name, self._table.size, "keys")


def stored_pages(connection: Connection, fields: dict[str, Any], state: bool) -> Iterator[tuple[Ids, Floats, int]]:
    """Yield a table's stored ids and rows, a page at a time, with its count of steps. Raises ServersChanged."""
    for shard in connection.shards:
        for page in count():
            reply = connection.ask_shard(shard, Message("page", fields | {"page": page, "state": state}))
            ids = reply.array("ids", np.uint64, None)
            yield ids, reply.array("rows", np.float32, len(ids), None, None), reply.get("steps", int)
            if page + 1 >= reply.get("pages", int):
                break


def _ids_of(keys: range) -> Ids:
    return np.arange(keys.start, keys.stop, dtype=np.uint64)
