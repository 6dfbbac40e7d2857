"""Reading a run's folder, whether the run has finished, has failed, or is still going."""

import json
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from paceline.config.sources import read_config
from paceline.errors import InputError
from paceline.metrics.evaluation import flat_figures
from paceline.storage import refuse_newer
from paceline.trainer import checkpoints
from paceline.trainer.folder import FORMAT, RunFolder, is_local
from paceline.trainer.progress import Progress

Line = dict[str, Any]

_ENDINGS = {"finish": "finished", "stop": "stopped", "error": "failed"}
_BEGINNINGS = ("start", "resume")


@dataclass
class Run:
    name: str
    settings: dict[str, Any]
    metrics: list[Line]  # one for each step that has any
    events: list[Line]
    timeline: list[Line]
    summary: Line = field(default_factory=dict)  # Empty until it has finished.
    progress: Progress = field(default_factory=Progress)
    curves: dict[str, Line] = field(default_factory=dict)
    status: str = "finished"

    @classmethod
    def read(cls, path: Path, has_ended: bool = False) -> "Run":
        folder = RunFolder(path)
        if not folder.config.is_file():
            if (path / "records").is_dir():
                raise InputError(
                    f"{path} is an experiment or a study. Open {path / 'report.html'}, or name its runs/*."
                )
            problem = "has no config.toml" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Name the --out folder of a run.")
        metrics = {line["step"]: line for line in folder.metrics() if "step" in line}
        name = path.resolve().name
        run = cls(name, read_config(folder.config), [*metrics.values()], folder.events(), folder.timeline())
        refuse_newer(folder.summary, FORMAT)
        if summary := _object_in(folder.summary):
            run.summary, run.curves = summary, _object_in(folder.curves)
            run.progress = Progress(epochs=summary.get("epochs", []), validations=summary.get("validations", []))
            return run
        with suppress(InputError, OSError):  # It has no checkpoint yet, or has just pruned this one.
            run.progress = checkpoints.pick(path, "last").progress
            curves = checkpoints.pick(path).progress.curves
            run.curves = {"valid": curves} if curves else {}
        run.status = _status(folder, run.events, has_ended)
        return run

    @property
    def has_rounds(self) -> bool:
        return "rounds" in self.settings

    @property
    def is_private(self) -> bool:
        return "epsilon" in self.settings

    @cached_property
    def validations(self) -> dict[int, Line]:
        last = {each["step"]: each["valid"] for each in self.progress.epochs[-1:] if each["valid"]}
        return {step: flat_figures(each) for step, each in (self.progress.planned_validations() | last).items()}

    @property
    def best_step(self) -> int | None:
        return self.summary.get("final_step", self.progress.best_step()) if self.validations else None

    def figures(self, split: str) -> Line:
        """Return a split's metrics for the final model, or for the best one so far if the run is unfinished."""
        if self.summary or split != "valid":
            return flat_figures(self.summary.get(split) or {})
        return self.validations.get(self.best_step or 0, {})

    def total(self, name: str) -> Any:
        """Return the summary's `steps`, `rows` or `seconds`, or else how many there are so far."""
        latest = self.metrics[-1] if self.metrics else {}
        return self.summary.get(name, latest.get("step" if name == "steps" else name))

    def events_of(self, *kinds: str) -> list[Line]:
        return [each for each in self.events if each["event"] in kinds]

    def elapsed(self, time: float) -> float:
        """Convert a timestamp to seconds since the first step, leaving out the gap before each --resume."""
        number = bisect_right(self._active_periods, time, key=lambda period: period[0])
        earlier = sum(ended - began for began, ended in self._active_periods[: max(0, number - 1)])
        if not number:
            return 0.0
        began, ended = self._active_periods[number - 1]
        return earlier + min(time, ended) - began

    @cached_property
    def _active_periods(self) -> list[tuple[float, float]]:
        """The times of the first step and of the last record of each command that trained this run."""
        starts = sorted(each["time"] for each in self.events_of(*_BEGINNINGS))
        ends = list(starts)
        for line in [*self.timeline, *self.events]:
            if (number := bisect_right(starts, line["time"])) and line.get("event") not in (
                "join",
                "partition",
                "damage",
            ):
                ends[number - 1] = max(ends[number - 1], line["time"])
        return list(zip(starts, ends, strict=True))


def _object_in(path: Path) -> Line:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged. Restore it from a copy, or remove it to see the rest.") from None


def _status(folder: RunFolder, events: list[Line], has_ended: bool) -> str:
    turns = [each["event"] for each in events if each["event"] in (*_ENDINGS, *_BEGINNINGS)]
    if turns and turns[-1] in _ENDINGS:
        return _ENDINGS[turns[-1]]
    if has_ended:
        return "stopped"
    try:
        processes = folder.processes()
    except (OSError, ValueError):
        return "starting"
    pids = [each["pid"] for each in processes if is_local(each)]
    if not pids:
        return "unfinished"  # Only the machine that it runs on can tell.
    return "running" if any(Path(f"/proc/{pid}").exists() for pid in pids) else "interrupted"
