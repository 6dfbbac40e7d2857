"""Working on the pieces of a file on other threads, in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Piece = TypeVar("Piece")
Result = TypeVar("Result")


def in_order(
    pool: ThreadPoolExecutor, work: Callable[[Piece], Result], pieces: Iterable[Piece], ahead: int
) -> Iterator[Result]:
    """Like `pool.map`, but take a piece only while at most `ahead` results are waiting."""
    working: deque[Future[Result]] = deque()
    for piece in pieces:
        working.append(pool.submit(work, piece))
        while working and (len(working) > ahead or working[0].done()):
            yield working.popleft().result()
    yield from (each.result() for each in working)
