"""The cost of each lost process: the time until the run is past the step that it had reached."""

import time
from collections.abc import Callable
from typing import Any

from paceline.trainer.folder import RunFolder

_NOTHING_SAVED = " There was no checkpoint yet. With --checkpoint-every or --replicas 2, a loss costs less."


class RecoveryLog:
    """It keeps its record in the run's events, so that a replacement coordinator can complete it."""

    def __init__(self, folder: RunFolder, launched_at: float, notify: Callable[[str], None]) -> None:
        self._folder, self._launched_at, self._notify = folder, launched_at, notify
        self._open: list[dict[str, Any]] = []
        self._reached = 0

    def note(self, reached: int, resumed_at: int, rolled_back: bool) -> None:
        """After a regroup, start timing every loss that has no takeover yet."""
        events = [each for each in self._folder.events() if each["time"] >= self._launched_at]
        known = {each["lost_at"] for each in [*self._open, *(each for each in events if each["event"] == "takeover")]}
        for loss in events:
            if loss["event"] == "loss" and loss.get("by") and loss["lost_at"] not in known:
                named = {name: loss[name] for name in ("role", "index", "by", "lost_at")}
                self._open.append(named | {"step": max(reached, resumed_at), "replayed_steps": 0})
        self._reached = max(reached, resumed_at)
        for each in self._open if rolled_back else ():
            each |= {"by": "the last checkpoint", "replayed_steps": max(0, self._reached - resumed_at)}

    def close_if_past(self, step: int | None) -> None:
        """Record the takeovers that end at this step. Given None, the run has ended, so record them all."""
        while self._open and (step is None or step > self._reached):
            each = self._open.pop(0)
            self._folder.record_event("takeover", **each, seconds=(seconds := time.time() - each["lost_at"]))
            replayed = f"; steps replayed: {each['replayed_steps']:,}" if each["replayed_steps"] else ""
            name = f"{each['role']} {each['index']}"
            started_over = each["step"] == each["replayed_steps"] > 0
            by, remedy = ("starting over", _NOTHING_SAVED) if started_over else (each["by"], "")
            self._notify(f"Recovered from the loss of {name} in {seconds:.1f} s, by {by}{replayed}.{remedy}")

    def seconds(self) -> float:
        """Return how long this command has spent recovering. Losses may overlap."""
        spans = [(each["lost_at"], each["time"]) for each in self._folder.events() if each["event"] == "takeover"]
        total, reached = 0.0, self._launched_at
        for start, stop in sorted(spans):
            total, reached = total + max(0.0, stop - max(start, reached)), max(reached, stop)
        return total

    def summary(self) -> dict[str, Any]:
        names = ("role", "index", "step", "by", "replayed_steps", "seconds")
        every = [{name: each[name] for name in names} for each in self._folder.events() if each["event"] == "takeover"]
        return {"recoveries": len(every), "takeovers": every}
