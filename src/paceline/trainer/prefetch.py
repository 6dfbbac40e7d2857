"""Reading and parsing slices on threads of their own, ahead of the step that needs them."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from paceline.errors import PacelineError
from paceline.ps.ledger import Slice


class Prefetcher:
    """A `ReadAhead`. One thread reads the slices in order. It also parses them, unless there are several `parsers`.

    With no parsers, each slice is read only when it is taken.
    """

    def __init__(
        self, read: Callable[[Slice], Any], parse: Callable[[Any], Any], timeout_s: float, parsers: int = 1
    ) -> None:
        self._read, self._parse, self._timeout_s = read, parse, timeout_s
        self._ahead, self.depth = parsers > 0, max(1, 2 * parsers)
        self._reader = ThreadPoolExecutor(1, "reader")
        self._parsers = ThreadPoolExecutor(parsers, "parser") if parsers > 1 else None
        self._coming: dict[Slice, Future[Any]] = {}

    def close(self) -> None:
        for threads in filter(None, (self._reader, self._parsers)):
            threads.shutdown(wait=False, cancel_futures=True)

    def expect(self, pieces: Iterable[Slice]) -> None:
        self._coming = {piece: self._start(piece) for piece in pieces if self._ahead}

    def take(self, piece: Slice) -> Any:
        if not self._ahead:
            return self._parse(self._read(piece))
        reading = self._start(piece)
        if not reading.done() and not wait([reading], self._timeout_s).done:
            raise PacelineError(
                f"Reading step {piece.step + 1} has taken over {self._timeout_s:g} seconds. "
                "Check the disk that holds the data, or allow more with --set timeout=SECONDS."
            )
        return reading.result()

    def ready(self, piece: Slice) -> Any:
        reading = self._coming.get(piece)
        return reading.result() if reading and reading.done() and not reading.exception() else None

    def _start(self, piece: Slice) -> Future[Any]:
        if piece in self._coming:
            return self._coming.pop(piece)
        if self._parsers is None:
            return self._reader.submit(lambda: self._parse(self._read(piece)))
        lines = self._reader.submit(self._read, piece)
        return self._parsers.submit(lambda: self._parse(lines.result(self._timeout_s)))
