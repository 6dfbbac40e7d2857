"""Ablations: the gain from each feature alone, and the interactions between features."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from paceline.config import kinds
from paceline.config.sources import Given
from paceline.errors import InputError
from paceline.experiments import figures, stats
from paceline.experiments.toml_tables import TomlTable, listed

NONE, ALL = "none", "all"


@dataclass(frozen=True)
class Ablation:
    parts: dict[str, Given]
    together: dict[str, list[str]]  # The parts of each variant that has several.

    @classmethod
    def read(cls, sheet: TomlTable) -> "Ablation | None":
        if not sheet.values:
            return None
        table = sheet.table("parts")
        parts = {name: table.table(name).settings() for name in table.values}
        if len(parts) < 2 or parts.keys() & {NONE, ALL} or any("+" in name for name in parts):
            raise InputError(f"{table.place}Give two parts or more. None may be named {NONE} or {ALL}, or have a +.")
        for first, second in combinations(parts, 2):
            for name in parts[first].keys() & parts[second].keys():
                raise InputError(f"{table.place}Both {first} and {second} set {name}. Give it to only one.")
        groups = sheet.take("together", listed(listed(kinds.text)), list(combinations(parts, 2)))
        sheet.close()
        for group in groups:
            if len(parts.keys() & group) != len(group) or len(group) < 2:
                raise InputError(f"{sheet.place}together has {group}. List two or more of {', '.join(parts)}.")
        together = {" + ".join(group): list(group) for group in groups if len(group) < len(parts)}
        return cls(parts, together | {ALL: list(parts)})

    def variants(self) -> dict[str, Given]:
        merged = {
            name: {key: value for part in group for key, value in self.parts[part].items()}
            for name, group in self.together.items()
        }
        return {NONE: {}} | self.parts | merged

    def gains(self, metric: str, samples: Mapping[str, stats.Sample]) -> list[dict[str, Any]]:
        """Return the gains over the variant `none`, in the metric's own unit. A positive gain is an improvement."""
        sign, found = 1.0 if figures.about(metric).higher_is_better else -1.0, []
        for name in (*self.parts, *self.together):
            beyond = None
            if group := self.together.get(name):
                alone = [(-sign, samples[part]) for part in group]
                beyond = stats.contrast([(sign, samples[name]), *alone, (sign * (len(group) - 1), samples[NONE])])
            gain = stats.contrast([(sign, samples[name]), (-sign, samples[NONE])])
            found.append({"variant": name, "gain": gain, "beyond_sum": beyond})
        return found
