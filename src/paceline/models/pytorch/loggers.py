"""Passing a run's figures to a job's loggers. That happens once, in the process that started the run."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class Loggers:
    def __init__(self, loggers: Sequence[Callable[[int, dict[str, float]], object]]) -> None:
        self._loggers, self._line_step, self._failed = loggers, -1, set[int]()

    def observe(self, kind: str, details: dict[str, Any]) -> None:
        if kind == "metrics" and details["step"] != self._line_step:  # A line is repeated while the run waits.
            self._line_step = details["step"]
            self._log(details["step"], {name: each for name, each in details.items() if name != "step"})
        elif kind in ("epoch", "validation"):
            self._log(details["step"], _named("valid", details["valid"]))
        elif kind == "summary":
            self._log(details["final_step"], _named("test", details["test"]))

    def _log(self, step: int, figures: Mapping[str, Any]) -> None:
        values = {name: float(each) for name, each in figures.items() if each is not None}
        for number, logger in enumerate(self._loggers if values else ()):
            try:
                logger(step, dict(values))
            except Exception as error:  # A tracking server that is down must not end the run.
                if number not in self._failed:
                    warnings.warn(f"A logger failed at step {step}, and training goes on: {error!r}", stacklevel=1)
                self._failed.add(number)


def _named(split: str, figures: Mapping[str, Any] | None) -> dict[str, Any]:
    return {f"{split}_{name}": each for name, each in (figures or {}).items() if name != "rows"}
