"""Creating a table or attaching to it. Of clients that race, one fills it while the others wait."""

import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress

from paceline.arrays import Floats, Ids
from paceline.errors import InputError, PacelineError
from paceline.library.connection import Call, Connection
from paceline.library.definition import Definition
from paceline.transport.message import Message
from paceline.transport.sockets import PeerTimeout

Pages = Iterable[tuple[Ids, Floats]]  # rows are [n, 1 + states, dim], or have the values alone


def open_table(
    connection: Connection, name: str, wanted: Definition | None, pages: Callable[[], Pages] | None, steps: int = 0
) -> tuple[Definition, bool]:
    """Return the table's definition, and whether this call created it, from `wanted` and `pages`."""
    # The right to fill is a lease. It expires without progress, so a client that dies cannot block the others.
    claim = {"name": name, "request": secrets.token_hex(8), "lease": connection.timeout_s}
    offer = {} if wanted is None else {"table": wanted.describe(), "fills": pages is not None}
    reply = _while_filling(lambda: connection.ask("open", None, "", **claim, **offer))
    if reply.kind == "absent":
        raise InputError(f"There is no table {name!r}. To create it, give dim and optimizer.")
    definition, created = Definition.from_description(reply.get("table", dict)), reply.get("created", bool)
    if created and pages is not None:
        try:
            fill(
                connection,
                definition,
                pages(),
                steps,
                lambda rows: connection.ask("filling", None, "", rows=rows, **claim),
            )
        except Exception:
            with suppress(PacelineError):
                connection.ask("abandon", None, "", **claim)
            raise
        connection.ask("filled", None, "", **claim)
    return definition, created


def fill(
    connection: Connection, definition: Definition, pages: Pages, steps: int, report: Callable[[int], object] = int
) -> None:
    filled = 0
    for ids, rows in pages:
        call = Call("fill", {"table": definition.describe(), "steps": steps}, everywhere=True)
        connection.submit(call, ids, rows)
        connection.finish(call, None)
        filled += len(ids)
        report(filled)


def _while_filling(ask: Callable[[], Message]) -> Message:
    """Wait again after each deadline, for as long as another client's filling moves on."""
    last = ""
    while True:
        try:
            return ask()
        except PeerTimeout as silence:
            if not silence.reason or silence.reason == last:
                raise
            last = silence.reason
