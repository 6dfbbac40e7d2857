"""Pruning and scoring one trial of a study, from its validation results."""

from typing import Any

import optuna

from paceline.errors import InputError
from paceline.experiments.base import ExperimentProgress
from paceline.experiments.figures import is_known
from paceline.experiments.journal import Record
from paceline.experiments.runner import Outcome
from paceline.experiments.search import Search
from paceline.metrics.evaluation import flat_figures

_PATIENCE = 1.5  # For time to a target, a trial is pruned after this many times the best time so far.


class TrialPruner:
    """Follows one trial's validations, and stops it when it reaches the target or falls too far behind."""

    def __init__(self, search: Search, trial: optuna.Trial, best: float, progress: ExperimentProgress) -> None:
        self._search, self._goal, self._trial, self._best, self._progress = search, search.goal, trial, best, progress
        self._curve: list[dict[str, Any]] = []
        self._reported: list[float] = []
        self._step, self._seconds = 0, 0.0
        self._fault: str | None = None

    def watch(self, kind: str, details: dict[str, Any]) -> bool:
        self._progress.observe(kind, details)
        if kind == "metrics" and details["step"] != self._step:  # A step's later lines come while it is validated.
            self._step, self._seconds = details["step"], details["seconds"]
        if kind not in ("epoch", "validation") or self._goal.metric not in (
            valid := flat_figures(details["valid"] or {})
        ):
            return False
        if (quality := valid[self._goal.metric]) is None:
            self._fault = f"The validation {self._goal.metric} is NaN or undefined after step {details['step']:,}."
            return True
        self._curve.append({"step": details["step"], "seconds": self._seconds, "quality": quality})
        if self._goal.target is not None:
            return self._has_reached() or (self._search.prune and self._seconds > _PATIENCE * self._best)
        self._report(self._goal.shortfall(quality))
        return self._search.prune and self._trial.should_prune()

    def verdict(self, outcome: Outcome) -> Record:
        goal, error = self._goal, outcome.error or self._fault
        summary = None if error else outcome.summary
        if not self._curve and summary and summary["valid"]:
            given = ", ".join(name for name in flat_figures(summary["valid"]) if is_known(name))
            raise InputError(
                f"The job gives no validation {goal.metric}, by which trials are judged. Under [goal], set metric to "
                f"one that it gives{f': {given}' * bool(given)}."
            )
        if not self._curve and error is None:
            raise InputError(
                f"The job gives no validation {goal.metric}, by which trials are judged. Give it validation rows, or "
                "a holdout, and check the goal's metric."
            )
        quality = min((each["quality"] for each in self._curve), key=goal.shortfall, default=None)
        status, value = "failed" if error else "pruned" if summary is None else "missed", None
        if goal.target is None and summary is not None:
            quality = flat_figures(summary["valid"])[goal.metric]  # of the model that the same job will end with
            status, value = "finished", goal.shortfall(quality)
        elif goal.target is not None and self._has_reached():
            status, value, error = "finished", self._seconds, None
        elif goal.target is not None and quality is not None:
            self._report(goal.shortfall(quality))  # Those that miss are ranked by how near they came.
        found = {
            "status": status,
            "error": error,
            "bad_input": outcome.is_bad_input,
            "value": value,
        }
        return found | {"quality": quality, "seconds": self._seconds, "curve": self._curve, "reported": self._reported}

    def _has_reached(self) -> bool:
        return any(self._goal.shortfall(each["quality"]) <= 0 for each in self._curve)

    def _report(self, shortfall: float) -> None:
        self._trial.report(shortfall, len(self._reported))
        self._reported.append(shortfall)
