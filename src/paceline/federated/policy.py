"""A site's policy: the most that any study may ask of its rows. Each check comes before the rows are described."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from paceline.config import kinds
from paceline.config.sources import Given, load_toml
from paceline.data.dialect import column_key
from paceline.data.headers import listed
from paceline.data.labels import label_key
from paceline.errors import InputError
from paceline.federated.settings import FederatedSettings


def _column(value: Any) -> str:
    return column_key(kinds.text(value))


_KINDS: dict[str, kinds.Kind] = {
    "columns": kinds.list_of(_column),
    "label": _column,
    "classes": kinds.list_of(lambda value: label_key(kinds.label_value(value))),
    "privacy_unit": kinds.one_of("client", "row", "group"),
    "group": _column,
    "max_epsilon": kinds.positive,
    "max_delta": kinds.below_one,
    "budget_file": kinds.text,
    "min_rows": kinds.whole(0),
    "min_other_sites": kinds.whole(0),
    "secure_aggregation": kinds.switch,
    "share_figures": kinds.switch,
}
_NEEDS = {"columns": "label", "classes": "label", "budget_file": "max_epsilon"}


@dataclass(frozen=True)
class Policy:
    """With no file, it allows everything. `study_epsilon` is the limit of --epsilon, which holds for one study."""

    columns: tuple[str, ...] | None = None
    label: str | None = None
    classes: tuple[str, ...] | None = None
    privacy_unit: str | None = None
    group: str | None = None
    max_epsilon: float | None = None
    max_delta: float = 1e-5
    budget_file: str | None = None
    min_rows: int = 0
    min_other_sites: int = 0
    secure_aggregation: bool = False
    share_figures: bool = False
    study_epsilon: float | None = None
    path: Path | None = None

    @classmethod
    def read(cls, path: Path) -> "Policy":
        values = {}
        for typed, value in load_toml(path).items():
            if (name := column_key(typed)) not in _KINDS:
                near = difflib.get_close_matches(name, _KINDS, 1)
                advice = f"Did you mean {near[0]}?" if near else f"The rules are {', '.join(_KINDS)}."
                raise InputError(f"{path}: a policy has no rule {typed!r}. {advice}")
            if name in values:
                raise InputError(f"{path} has the rule {name} twice. Keep one.")
            try:
                values[name] = _KINDS[name](value)
            except ValueError as expected:
                raise InputError(f"{path}: {name} is {value!r}, but must be {expected}.") from None
        if not values:
            raise InputError(f"{path} has no rules, and so would allow every study. Add some, or leave --policy out.")
        needs = _NEEDS | ({"privacy_unit": "group"} if values.get("privacy_unit") == "group" else {})
        for name in [name for name in needs if name in values and needs[name] not in values][:1]:
            raise InputError(f"{path}: with {name} = {values[name]!r}, a policy needs {needs[name]} too. Add it.")
        if "max_delta" in values and not values.keys() & {"max_epsilon", "privacy_unit"}:
            raise InputError(f"{path}: max_delta limits nothing without max_epsilon or privacy_unit. Add one.")
        if "max_epsilon" in values:
            values["budget_file"] = str(path.parent / values.get("budget_file", f"{path.stem}.spent.json"))
        return cls(**values, path=path)

    def with_flags(self, options: Given) -> "Policy":
        """Add the site's --epsilon and --delta. They cannot loosen a file's rules."""
        if "delta" in options and "epsilon" not in options:
            raise InputError("--delta limits nothing without --epsilon. Give both.")
        delta = options.get("delta", self.max_delta)
        is_fixed = self.max_epsilon is not None or self.privacy_unit is not None
        return replace(
            self, study_epsilon=options.get("epsilon"), max_delta=min(delta, self.max_delta) if is_fixed else delta
        )

    @property
    def most_epsilon(self) -> float:
        return min(self.max_epsilon or float("inf"), self.study_epsilon or float("inf"))

    def applied_to(self, settings: FederatedSettings) -> FederatedSettings:
        """Refuse a study that asks for more than the policy allows. Return its settings, with the policy's label."""
        self._check_privacy(settings)
        if self.secure_aggregation and not settings.secure_aggregation:
            self._refuse("The study has no secure aggregation, and this site requires it")
        together = settings.threshold if settings.secure_aggregation else settings.per_round
        if together - 1 < self.min_other_sites:
            option = "--threshold" if settings.secure_aggregation else "count of sites in a round"
            self._refuse(
                f"The study's {option} is {together}, and this site asks for {self.min_other_sites} others",
                f"With this site, the coordinator must make it at least {self.min_other_sites + 1}.",
            )
        if self.label and settings.label and column_key(settings.label) != self.label:
            self._refuse(f"The study's label is {settings.label!r}, and this site allows only {self.label!r}")
        if self.classes is not None and settings.task == "regression":
            self._refuse("The study predicts a number, and this site allows only classes")
        self.check_classes([*map(label_key, settings.classes)])
        group = [settings.group] if settings.group and column_key(settings.group) != self.group else []
        self.check_columns([*group, *filter(None, [settings.weight])])
        return replace(settings, label=self.label or settings.label, classes=self.classes or settings.classes)

    def check_columns(self, asked: Collection[str]) -> None:
        if self.columns is not None and (others := [name for name in asked if column_key(name) not in self.columns]):
            remedy = "To take part without an input, name it in --ignore."
            self._refuse(f"The study asks for {listed(others)}, which this site does not allow", remedy)

    def check_classes(self, asked: Collection[str]) -> None:
        if self.classes is not None and (others := [name for name in asked if name not in self.classes]):
            self._refuse(f"The study has the classes {listed(others)}, and this site allows {listed(self.classes)}")

    def check_rows(self, units: int, unit: str, what: str = "for training") -> None:
        if units < self.min_rows:
            self._refuse(f"This site has {units:,} {unit}s {what}, and takes part only with {self.min_rows:,}")

    def _check_privacy(self, settings: FederatedSettings) -> None:
        most, units = self.most_epsilon, [self.privacy_unit] if self.privacy_unit else ["row", "group"]
        if most == float("inf") and self.privacy_unit is None:
            return
        if settings.epsilon is None or settings.privacy_unit not in units or settings.epsilon > most:
            offered = (
                f"epsilon {settings.epsilon:g} for each {settings.privacy_unit}" if settings.epsilon else "no privacy"
            )
            asked = "a budget" if most == float("inf") else f"{most:g}"
            self._refuse(
                f"The coordinator offers {offered}, and this site asks for {asked} for each {' or '.join(units)}"
            )
        if (settings.delta or 0) > self.max_delta:
            remedy = "To accept it, give it with --delta." if self.path is None else ""
            self._refuse(
                f"The coordinator offers delta {settings.delta:g}, and this site asks for {self.max_delta:g}", remedy
            )
        if settings.privacy_unit == "group" and self.group and column_key(settings.group or "") != self.group:
            self._refuse(f"The study protects groups by {settings.group!r}, and this site asks for {self.group!r}")

    def _refuse(self, fault: str, remedy: str = "") -> NoReturn:
        source = f", by {self.path}" if self.path else ""
        raise InputError(f"{fault}{source}. Nothing of its rows was sent. {remedy}".strip())
