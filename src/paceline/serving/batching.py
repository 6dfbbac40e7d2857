"""Deciding what is scored next. Small requests and large ones have a thread each, so that the small never wait long.

Work is done in short turns. A request whose future is done, because its client has gone or its time is up, gets no
further turn.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np

from paceline.arrays import Array
from paceline.serving.predictor import PredictRequest, attempt, checked_work
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.served import ModelSource, ServedModel

# In estimated seconds of work.
SMALL_WORK, BATCH_WORK, MAX_WAITING_WORK = 0.003, 0.01, 60.0
# In seconds on the clock.
TURN_SECONDS, STALLED_SECONDS = 0.02, 30.0

Answered = asyncio.Future[tuple[Array, ServedModel]]
Waiting = TypeVar("Waiting")


class Overloaded(Exception):
    """The requests before this one are more work than it could wait for."""


class Batcher:
    """Its caller bounds the number and the bytes of the requests that wait."""

    def __init__(self, source: ModelSource, gauges: ServerMetrics) -> None:
        self._source, self._small, self._large = source, _SmallLane(source, gauges), _LargeLane(source, gauges)

    def submit(self, request: PredictRequest) -> Answered:
        """One model reads and scores the whole request, whatever is swapped in meanwhile."""
        cost = self._source.served.answerer.cost
        work = cost.of_reading(request.body, request.is_json)
        if work <= SMALL_WORK:  # Only so short a body may be decoded here, on the event loop.
            work = checked_work(request, cost)
            if work <= SMALL_WORK or request.rows <= 1:
                return self._small.add((request, cost.request + work))
        return self._large.add(_LargeRequest(request, work))

    def is_stalled(self) -> bool:
        """Whether a turn has not ended, as when the disk under the table hangs."""
        return time.monotonic() - min(self._small.busy_since, self._large.busy_since) > STALLED_SECONDS


class _Lane(Generic[Waiting]):
    _blocking_seconds = 0.0

    def __init__(self, source: ModelSource, gauges: ServerMetrics) -> None:
        self._source, self._gauges, self._thread = source, gauges, ThreadPoolExecutor(1, "score")
        self._waiting: dict[Answered, Waiting] = {}
        self._draining: asyncio.Task[None] | None = None
        self.busy_since = math.inf

    def add(self, waiting: Waiting) -> Answered:
        answered: Answered = asyncio.get_running_loop().create_future()
        self._waiting[answered] = waiting
        answered.add_done_callback(lambda done: self._waiting.pop(done, None))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return answered

    async def _drain(self) -> None:
        while self._waiting:
            await self._turn()
            await asyncio.sleep(0)  # The answers are sent, and new requests read, before the next turn.

    async def _turn(self) -> None:
        raise NotImplementedError

    async def _on_thread(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Return the result, or the exception."""
        self.busy_since = time.monotonic()
        try:
            running = self._thread.submit(attempt, work, *arguments)
            with suppress(TimeoutError):
                return running.result(self._blocking_seconds)
            return await asyncio.wrap_future(running)
        finally:
            self.busy_since = math.inf

    def _settle(self, answered: Answered, answer: Array | Exception, served: ServedModel) -> None:
        self._waiting.pop(answered, None)
        if not answered.done():
            answered.set_exception(answer) if isinstance(answer, Exception) else answered.set_result((answer, served))


class _SmallLane(_Lane[tuple[PredictRequest, float]]):
    """Scores requests together. None waits for company: a batch is whatever came during the last one."""

    # The event loop stands still for a short batch. If it went on, the two threads would pass the GIL to and fro at
    # every compiled call, which takes longer than the batch.
    _blocking_seconds = TURN_SECONDS

    async def _turn(self) -> None:
        batch, total = {}, 0.0
        while self._waiting and total < BATCH_WORK:
            first = next(iter(self._waiting))
            batch[first], work = self._waiting.pop(first)
            total += work
        served = self._source.served
        self._gauges.batch_requests.observe(len(batch))
        answers = await self._on_thread(served.answerer.answer, list(batch.values()))
        for number, answered in enumerate(batch):
            self._settle(answered, answers if isinstance(answers, Exception) else answers[number], served)


class _LargeRequest:
    def __init__(self, request: PredictRequest, work: float) -> None:
        self._request, self._work, self._rows_done, self._done = request, work, 0, list[Array]()
        self._pieces: Iterator[Array] | None = None
        self.work_left = work  # Until its first turn, this may count only its bytes.
        self.served: ServedModel | None = None

    def advance(self, served: ServedModel) -> Array | None:
        """Work for one turn. Return the predictions once they are complete."""
        until = time.monotonic() + TURN_SECONDS
        if self._pieces is None:
            self._work = checked_work(self._request, served.answerer.cost)
            self._pieces = served.answerer.pieces(self._request)
        for piece in self._pieces:
            self._done.append(piece)
            self._rows_done += len(piece)
            if time.monotonic() >= until:
                self.work_left = self._work * max(0, 1 - self._rows_done / max(1, self._request.rows))
                return None
        return np.concatenate(self._done or [np.zeros(0, np.float32)])


class _LargeLane(_Lane[_LargeRequest]):
    """Turns go alternately to the oldest request, so that none starves, and to the one that is nearest its end."""

    _is_oldests_turn = False

    async def _turn(self) -> None:
        self._is_oldests_turn = not self._is_oldests_turn
        entries = iter(self._waiting.items())
        answered, large = next(entries) if self._is_oldests_turn else min(entries, key=lambda each: each[1].work_left)
        if is_new := large.served is None:
            self._gauges.batch_requests.observe(1)
        large.served = served = large.served or self._source.served
        answer = await self._on_thread(large.advance, served)
        # A decoded request takes far more memory than its body, so this bounds the memory too.
        if answer is None and is_new and self._work_begun() > MAX_WAITING_WORK:
            answer = Overloaded()
        if answer is not None:
            self._settle(answered, answer, served)

    def _work_begun(self) -> float:
        return sum(each.work_left for each in self._waiting.values() if each.served)
