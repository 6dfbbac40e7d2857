"""What each worker did and when, for the run's report."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from paceline.trainer.costs import TIMES
from paceline.trainer.folder import RunFolder
from paceline.trainer.worker import SliceReport

_LEAST_SECONDS = 0.2


def pause_after(elapsed_s: float, least_s: float) -> float:
    """Lines grow sparser as a run goes on, so that a week has about a thousand."""
    return max(least_s, elapsed_s / 100)


class Timeline:
    """Each line covers the steps that were completed since the line before."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._step = folder, 0
        self._began = self._written_at = time.monotonic()
        self._workers = defaultdict[int, list[float]](lambda: [0.0] * (1 + len(TIMES)))

    def add(self, completed: list[list[SliceReport]], indices: Sequence[int], step: int) -> None:
        self._step = step
        for report in (report for reports in completed for report in reports):
            totals = self._workers[indices[report.worker]]
            totals[0] += report.scores.count()
            for place, name in enumerate(TIMES, 1):
                totals[place] += report.costs.get(name, 0.0)
        if time.monotonic() - self._written_at >= pause_after(self._written_at - self._began, _LEAST_SECONDS):
            self.write()

    def note_staleness(self, usage: list[dict[str, Any]]) -> None:
        """Record how many slices so far have missed no step, one step, and so on."""
        counts = zip_longest(*(server["staleness_counts"] for server in usage), fillvalue=0)
        self._folder.record_timeline(staleness=list(map(sum, counts)))

    def write(self) -> None:
        if self._workers:
            workers = [
                {"index": index, "rows": int(rows)} | {name: round(x, 5) for name, x in zip(TIMES, times, strict=True)}
                for index, (rows, *times) in sorted(self._workers.items())
            ]
            self._folder.record_timeline(step=self._step, workers=workers)
            self._workers.clear()
            self._written_at = time.monotonic()
