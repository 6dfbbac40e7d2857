"""Reading and parsing slices on a thread of their own, ahead of the step that needs them."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from paceline.errors import PacelineError
from paceline.ps.ledger import Slice
from paceline.training.job import Batch

DEPTH = 2


class ReadAhead:
    def __init__(self, read: Callable[[Slice], Batch], timeout_s: float) -> None:
        self._read, self._timeout_s = read, timeout_s
        self._thread = ThreadPoolExecutor(1, "reader")
        self._coming: dict[Slice, Future[Batch]] = {}

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def expect(self, pieces: Iterable[Slice]) -> None:
        """Start on these slices, and forget any others."""
        self._coming = {piece: self._start(piece) for piece in pieces}

    def take(self, piece: Slice) -> Batch:
        """Return any slice, expected or not. An error in reading it is raised only now."""
        reading = self._start(piece)
        if not reading.done() and not wait([reading], self._timeout_s).done:
            raise PacelineError(
                f"Reading step {piece.step + 1} has taken over {self._timeout_s:g} seconds. "
                "Check the disk that holds the data, or allow more with --set timeout=SECONDS."
            )
        return reading.result()

    def _start(self, piece: Slice) -> Future[Batch]:
        return self._coming.pop(piece, None) or self._thread.submit(self._read, piece)
