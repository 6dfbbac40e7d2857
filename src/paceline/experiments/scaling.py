"""Speed-up over counts of workers: as measured, and as a cost model projects it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from paceline.config import kinds
from paceline.config.sources import Given
from paceline.errors import InputError
from paceline.experiments.cost_model import CostModel, NetworkLink
from paceline.experiments.toml_tables import TomlTable, listed
from paceline.machine import usable_cores

_HEADROOM = 3  # Servers, readers and the coordinator need the cores too, and are not paced.

Step = Mapping[str, float]


@dataclass(frozen=True)
class ScalingStudy:
    workers: list[int]
    check: list[int]  # The counts that the model is not fitted on.
    pace: float  # How many times slower every worker is made, at every count.
    link: NetworkLink
    project_to: int

    @classmethod
    def read(cls, sheet: TomlTable) -> "ScalingStudy | None":
        if not sheet.values:
            return None
        counts = listed(kinds.whole(1, 1024))
        workers = sorted(set(sheet.require("workers", counts)))
        check = sorted(set(sheet.take("check", counts, workers[1:-1:2])))
        if not check or not set(check) <= set(workers) or len(workers) - len(check) < 2:
            raise InputError(
                f"{sheet.place}The cost model needs two counts of workers to fit on, and another to check on. "
                "List three or more under workers, and under check only some of those."
            )
        crowding = workers[-1] / usable_cores()
        pace = sheet.take("pace", kinds.whole(1, 1000), math.ceil(_HEADROOM * crowding) if crowding > 1 else 1)
        link = NetworkLink(
            sheet.take("gigabits", kinds.positive, 10.0), sheet.take("latency_ms", kinds.not_negative, 0.1)
        )
        project_to = sheet.take("project_to", kinds.whole(workers[0], 100_000), max(256, workers[-1]))
        sheet.close()
        return cls(workers, check, pace, link, project_to)

    def variants(self) -> dict[str, Given]:
        """Return a variant for each worker count. Workers get one thread each, so that only their number varies."""
        return {
            _name(count): {"workers": count, "threads": 1}
            | ({"slowdown": (self.pace,) * count} if self.pace > 1 else {})
            for count in self.workers
        }

    def results(self, steps: Mapping[str, Sequence[Step]]) -> dict[str, Any]:
        """Return measured and projected speed-ups. `steps` has each finished run's mean step, by variant."""
        means = {
            count: {name: fmean(each[name] for each in runs) for name in runs[0]}
            for count in self.workers
            if (runs := steps[_name(count)])
        }
        fitted = {count: step for count, step in means.items() if count not in self.check}
        rows = _speed_ups({count: step["seconds"] for count, step in means.items()})
        found = {"pace": self.pace, "emulated": self.pace > 1, "runs": rows, "projected": None}
        if len(fitted) < 2:
            return found
        model = CostModel.fit(fitted)
        for row in rows:
            predicted = model.step(row["workers"])
            row |= {"used_to": "fit" if row["workers"] in fitted else "check", "model_seconds": predicted}
            row["model_error"] = predicted / row["step_seconds"] - 1
        return found | {"projected": self._project(model)}

    def _project(self, paced: CostModel) -> dict[str, Any]:
        """Project speed-ups for workers that each have a machine like this one to themselves."""
        model = paced.sped_up(self.pace)
        first, most = self.workers[0], self.project_to
        counts = sorted({first, most, *(2**power for power in range(most.bit_length()) if 2**power > first)})
        rows = _speed_ups({count: model.step(count, self.link) for count in counts})
        for row in rows:
            row["exchange_share"] = model.serving(row["workers"], self.link) / row["step_seconds"]
        return {
            "link": asdict(self.link),
            "model": asdict(model),
            "runs": rows,
            "servers_saturate_at": model.saturation(self.link, most),
            "fastest_at": min(range(first, most + 1), key=lambda count: model.step(count, self.link)),
        }


def _name(count: int) -> str:
    return f"{count} worker{'s' * (count > 1)}"


def _speed_ups(seconds: Mapping[int, float]) -> list[dict[str, Any]]:
    """Return speed-ups relative to the smallest worker count."""
    fewest, rows = min(seconds, default=1), []
    for count, taken in seconds.items():
        ideal, actual = count / fewest, seconds[fewest] / taken
        rows.append(
            {"workers": count, "step_seconds": taken, "ideal": ideal, "speed_up": actual, "efficiency": actual / ideal}
        )
    return rows
