"""Scoring concurrent requests together. None waits for company: a batch is whatever came during the last one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from paceline.arrays import Array
from paceline.serving.predictor import PredictRequest
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.watching import ServedModel, Watcher

_BATCH_BYTES = 1 << 20


class Batcher:
    """Its caller bounds the requests that wait. A batch is read and scored by one model, whatever is swapped in."""

    def __init__(self, watcher: Watcher, gauges: ServerMetrics) -> None:
        self._watcher, self._gauges, self._thread = watcher, gauges, ThreadPoolExecutor(1, "score")
        self._waiting: dict[asyncio.Future[tuple[Array | Exception, ServedModel]], PredictRequest] = {}
        self._draining: asyncio.Task[None] | None = None

    async def answer(self, request: PredictRequest) -> tuple[Array, ServedModel]:
        answered = asyncio.get_running_loop().create_future()
        self._waiting[answered] = request
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            answer, served = await answered
        finally:
            self._waiting.pop(answered, None)  # One that has given up must not stay in the queue.
        if isinstance(answer, Exception):
            raise answer
        return answer, served

    async def _drain(self) -> None:
        while self._waiting:
            batch, size = {}, 0
            while self._waiting and size < _BATCH_BYTES:
                first = next(iter(self._waiting))
                batch[first] = self._waiting.pop(first)
                size += len(batch[first].body)
            served, requests = self._watcher.served, list(batch.values())
            self._gauges.batch_requests.observe(len(batch))
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, served.answerer.answer, requests)
            for answered, answer in zip(batch, answers, strict=True):
                if not answered.cancelled():
                    answered.set_result((answer, served))
