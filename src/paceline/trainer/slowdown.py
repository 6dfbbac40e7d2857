"""Emulating a slower machine."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from paceline.arrays import Array, Floats, Ids
from paceline.config.schema import Settings
from paceline.machine import usable_cores
from paceline.ps.layout import Values
from paceline.ps.ledger import Slice
from paceline.ps.store import NextSlice, Store, computing_clock


def slowed(store: Store, settings: Settings, worker: int) -> Store:
    if worker >= len(settings.slowdown):
        return store
    on_one_thread = settings.threads == 1 and settings.device == "cpu"
    crowded = on_one_thread and settings.on == "local" and settings.workers > usable_cores()
    return SlowedStore(store, settings.slowdown[worker], crowded)


class SlowedStore(Store):
    """It sleeps before a commit, until the slice has taken `factor` times its computing time.

    Where workers are `crowded` on too few cores, that is the thread's processor time. Waiting for a core then
    comes out of the sleep, and is not multiplied too.
    """

    def __init__(self, store: Store, factor: float, crowded: bool) -> None:
        self._store, self._factor, self._crowded = store, factor, crowded
        self._began = self._processor_began = 0.0
        self._has_updated = False
        self.peers, self.lockstep = store.peers, store.lockstep
        self.everyone_steps, self.takes_step_blocks, self.costs = (
            store.everyone_steps,
            store.takes_step_blocks,
            store.costs,
        )

    def claim(self, stop: int) -> int | None:
        return self._store.claim(stop)

    def claim_step_blocks(self, first: int, count: int) -> Iterator[int]:
        return self._store.claim_step_blocks(first, count)

    def submit(self, rows: Mapping[str, Array]) -> Callable[[], Floats]:
        return self._store.submit(rows)

    def prefetch(self, coming: NextSlice) -> None:
        self._store.prefetch(coming)

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        self._began, self._has_updated = computing_clock(self), False
        self._store.request(piece, ids)
        self._processor_began = time.thread_time()

    def receive(self) -> Values:
        with self._not_computing():
            return self._store.receive()

    def look_up(self, name: str, ids: Ids) -> Floats:
        with self._not_computing():
            return self._store.look_up(name, ids)

    def sight(self, name: str, sightings: Array) -> None:
        self._store.sight(name, sightings)

    def push(self, name: str, sums: Array, ids: Ids | None = None) -> None:
        with self._not_computing():
            self._store.push(name, sums, ids)

    def count(self, count: float) -> None:
        self._store.count(count)

    def figures(self) -> list[dict[str, Any]]:
        return self._store.figures()

    def update(self, rows: int, purpose: int) -> None:
        self._sleep()
        self._store.update(rows, purpose)
        self._has_updated = True

    def commit(self, rows: int) -> None:
        if not self._has_updated:
            self._sleep()
        self._store.commit(rows)

    def _sleep(self) -> None:
        taken = computing_clock(self) - self._began
        computed = time.thread_time() - self._processor_began if self._crowded else taken
        time.sleep(max(0.0, self._factor * computed - taken))
        self._began, self._processor_began = computing_clock(self), time.thread_time()

    @contextmanager
    def _not_computing(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self._processor_began += time.thread_time() - began
