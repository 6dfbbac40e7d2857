"""Scoring on several processes. Each takes every Nth piece, and the pieces come back in order.

Scoring changes nothing, so a piece whose process is lost, or is late, is simply computed by the one that asked for it.
That also raises any error in the rows where the user can see it.
"""

import os
import select
import signal
import struct
from collections import deque
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from paceline.temporary import scratch_folder

# Opens the model and the rows for so many threads. It gives the count of pieces, and a function that computes one.
Opening = Callable[[int | None], AbstractContextManager[tuple[int, Callable[[int], bytes]]]]

PIECE_SECONDS, _OPENING_SECONDS, _AHEAD = 300.0, 3600.0, 4
_SIZE = struct.Struct("<Q")


def forked(
    total: int, compute: Callable[[int], bytes], workers: int, notify: Callable[[str], None]
) -> Generator[bytes, None, None]:
    """The forks share what has been opened. A pipe holds little, so none runs far ahead."""
    with ExitStack() as held:
        pipes: list[int | None] = [
            _fork(range(rank, total, workers), compute, held) for rank in range(min(workers, total))
        ]
        for number in range(total):
            pipe = pipes[rank := number % workers]
            if pipe is None or (piece := _received(pipe)) is None:
                piece, pipes[rank] = compute(number), None
                if pipe is not None:
                    notify(f"Warning: worker {rank} is lost, so this process scores its rows.")
            yield piece


def _fork(numbers: range, compute: Callable[[int], bytes], held: ExitStack) -> int:
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(reading)
            with open(writing, "wb") as pipe:
                for piece in map(compute, numbers):
                    pipe.write(_SIZE.pack(len(piece)) + piece)
                    pipe.flush()
        finally:
            os._exit(0)  # The parent's files are not this process's to clean up.
    os.close(writing)
    held.callback(os.close, reading)
    held.callback(os.waitpid, pid, 0)
    held.callback(os.kill, pid, signal.SIGKILL)
    return reading


def _received(pipe: int) -> bytes | None:
    def read(size: int) -> bytes | None:
        found = bytearray()
        while len(found) < size:
            if not select.select([pipe], [], [], PIECE_SECONDS)[0] or not (more := os.read(pipe, size - len(found))):
                return None
            found += more
        return bytes(found)

    return (size := read(_SIZE.size)) and read(_SIZE.unpack(size)[0])


class _RayScorer:
    def __init__(self, opening: Opening) -> None:
        self._held = ExitStack()
        self._total, self._compute = self._held.enter_context(opening(1))

    def piece(self, number: int, total: int) -> bytes:
        assert total == self._total, "this node sees other rows"
        return self._compute(number)

    def close(self) -> None:
        self._held.close()


def on_ray(
    total: int, compute: Callable[[int], bytes], opening: Opening, workers: int, notify: Callable[[str], None]
) -> Generator[bytes, None, None]:
    """Each worker opens the model and the rows for itself, so they must lie at the same paths on every node."""
    from paceline.launch.on_ray import ray_launcher

    with scratch_folder() as scratch, ray_launcher(scratch), ExitStack() as held:
        import ray

        workers = max(1, min(workers, total, int(ray.cluster_resources().get("CPU", 1))))
        actor = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_RayScorer)
        actors: list[Any] = [actor.remote(opening) for _ in range(workers)]
        held.callback(_close, ray, actors)

        def asked(number: int) -> Any:
            return actors[number % workers] and actors[number % workers].piece.remote(number, total)

        coming = deque(map(asked, range(min(total, workers * _AHEAD))))
        for number in range(total):
            future, piece, rank = coming.popleft(), None, number % workers
            if actors[rank] is not None:
                with suppress(ray.exceptions.RayError):
                    piece = ray.get(future, timeout=_OPENING_SECONDS if number < workers else PIECE_SECONDS)
            if piece is None:
                piece = compute(number)
                if actors[rank] is not None:
                    notify(f"Warning: worker {rank} is lost or cannot read the files, so this process scores its rows.")
                    ray.kill(actors[rank])
                    actors[rank] = None
            coming += map(asked, range(number + len(coming) + 1, total)[:1])
            yield piece


def _close(ray: Any, actors: list[Any]) -> None:
    if alive := [*filter(None, actors)]:
        ray.wait([each.close.remote() for each in alive], num_returns=len(alive), timeout=10)
    for each in alive:
        ray.kill(each)
