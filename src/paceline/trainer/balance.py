"""Resizing the workers' slices by their measured speeds. Pure arithmetic, with no sockets and no clock."""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from paceline.trainer.slicing import Schedule

_READING_SECONDS = 0.1  # Shorter steps are pooled: they mostly measure the system's scheduler.
_READINGS, _RECENT = 24, 3
_SHIFT = 1.25  # If all recent readings are this far off, the machine has changed. One alone counts as no further off.
_RESIZE = 1.1  # Part of a step's cost is fixed, so readings at another size must soon give way.
_WORTH, _DOUBT = 0.015, 0.09  # A change must save this share of a step, and more while readings are few.
_OPTIMISM = 1.02  # A worker that has no rows is thought faster and faster, until it gets another try.
# Shares are decided this far ahead, so that workers can prefetch and do not wait for the coordinator.
_LEAD_STEPS, _LEAD_SECONDS = 3, 0.3


def sparseness(workers: int) -> float:
    """Return the factor by which so many workers space out their reports, to keep the total rate low."""
    return min(max(1.0, workers / 2), 4.0)


class SliceTiming(NamedTuple):
    """One worker's rows and times in one step."""

    worker: int
    rows: int
    busy_seconds: float
    seconds: float  # with its waiting


class _WorkerSpeed:
    """An estimate of one worker's seconds for a row."""

    def __init__(self) -> None:
        self.readings: deque[float] = deque(maxlen=_READINGS)
        self._size = 0.0

    def add(self, efforts: list[SliceTiming]) -> None:
        if not efforts:
            self.readings = deque((each / _OPTIMISM for each in self.readings), _READINGS)
            self._size = 0.0
            return
        size = max(each.rows for each in efforts)
        if not self._size / _RESIZE <= size <= self._size * _RESIZE:
            self._keep(_RECENT - 1 if self._size else 0)
            self._size = size
        self.readings.append(max(1e-12, sum(each.busy_seconds for each in efforts) / sum(e.rows for e in efforts)))
        earlier, recent = list(self.readings)[:-_RECENT], list(self.readings)[-_RECENT:]
        if earlier and (min(recent) > _SHIFT * median(earlier) or max(recent) < median(earlier) / _SHIFT):
            self._keep(_RECENT)

    def _keep(self, count: int) -> None:
        while len(self.readings) > count:
            self.readings.popleft()

    def estimate(self) -> float:
        usual = median(self.readings)
        return fmean(min(max(each, usual / _SHIFT), usual * _SHIFT) for each in self.readings)


class Balancer:
    """It starts from the given schedule, and extends that a little at a time as steps complete."""

    def __init__(self, schedule: Schedule, batch: int, step: int, slack: int = 0) -> None:
        self._lead, self._batch = _LEAD_STEPS + slack, batch
        self._grains = max(1, -(-(batch - schedule.spare) // schedule.grain))
        self.schedule, self._shares = replace(schedule, until=step + self._lead), schedule.shares[-1]
        self._paces = [_WorkerSpeed() for _ in self._shares]
        self._pending: list[SliceTiming] = []
        self._pending_steps, self._pending_seconds = 0, 0.0
        self._step_seconds = _LEAD_SECONDS

    def observe(self, efforts: Iterable[SliceTiming]) -> None:
        """Take in the timings of one complete step."""
        every = list(efforts)
        if 2 * sum(each.rows for each in every) <= self._batch:  # A short batch is mostly fixed costs.
            return
        self._pending += every
        self._pending_steps += 1
        self._pending_seconds += max(each.seconds for each in every)
        if self._pending_steps > 1 or self._pending_seconds >= _READING_SECONDS:
            self._step_seconds = max(1e-5, self._pending_seconds / self._pending_steps)
        if self._pending_seconds >= _READING_SECONDS:
            for worker, pace in enumerate(self._paces):
                pace.add([each for each in self._pending if each.worker == worker])
            self._pending, self._pending_steps, self._pending_seconds = [], 0, 0.0
            self._reconsider()

    def renew(self, done: int) -> bool:
        """Extend the schedule, if that is due after so many steps. Return whether it did."""
        assert self.schedule.until is not None
        lead = self._lead + int(_LEAD_SECONDS * sparseness(len(self._shares)) / self._step_seconds)
        if done + lead - self.schedule.until < max(1, lead // 4):
            return False
        self.schedule = self.schedule.extended(self._shares, done + lead, done)
        return True

    def _reconsider(self) -> None:
        known = [pace.estimate() for pace in self._paces if pace.readings]
        paces = [pace.estimate() if pace.readings else median(known) for pace in self._paces]
        best = allot(self._grains, [1 / pace for pace in paces])

        def slowest(shares: Sequence[float]) -> float:
            return max(share * pace for share, pace in zip(shares, paces, strict=True)) * self._batch / sum(shares)

        readings = min(len(pace.readings) for pace in self._paces if pace.readings)
        step_seconds = max(self._step_seconds, slowest(self._shares)) if self._is_settled() else slowest(self._shares)
        if slowest(self._shares) - slowest(best) > (_WORTH + _DOUBT / readings) * step_seconds:
            self._shares = tuple(map(float, best))

    def _is_settled(self) -> bool:
        """Whether the steps being measured have the latest shares."""
        return self.schedule.shares == (self._shares,)


def allot(grains: int, speeds: Sequence[float]) -> list[int]:
    """Return the counts of grains with which the last worker finishes soonest."""
    counts = [int(grains * speed / sum(speeds)) for speed in speeds]
    ends = [((count + 1) / speed, worker) for worker, (count, speed) in enumerate(zip(counts, speeds, strict=True))]
    heapq.heapify(ends)
    for _ in range(grains - sum(counts)):
        worker = ends[0][1]
        counts[worker] += 1
        heapq.heapreplace(ends, ((counts[worker] + 1) / speeds[worker], worker))
    return counts
