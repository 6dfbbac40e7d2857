"""Reading a study's file: the search space and the goal."""

import json
from dataclasses import dataclass, replace
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from paceline.config import kinds
from paceline.config.options import declared_name
from paceline.config.sources import Given, build, read_values, unchecked
from paceline.errors import InputError
from paceline.experiments import figures
from paceline.experiments.base import BaseJob, ExperimentRequest, checked, with_holdout
from paceline.experiments.toml_tables import TomlTable
from paceline.jobs import USERS_OWN, job_type, settings_class

_FIXED = ("job", "source", "data", "valid", "test", "holdout", "seed")  # Trials are comparable only with these alike.


@dataclass(frozen=True)
class Goal:
    metric: str  # on the validation rows
    higher_is_better: bool
    target: float | None  # With one, the goal is the least time in which it is reached.

    def shortfall(self, quality: float) -> float:
        """Return the value to minimise. With a target, 0 or less means that it is reached."""
        return ((self.target or 0.0) - quality) * (1 if self.higher_is_better else -1)


@dataclass(frozen=True)
class Search:
    base: BaseJob
    goal: Goal
    space: dict[str, BaseDistribution]  # Choices are JSON, since Optuna's cannot be lists.
    trials: int
    random_trials: int
    prune: bool

    def settings(self, point: dict[str, Any]) -> Given:
        """Return the settings at a point of the space, without those that others have made inapplicable."""
        plain = {name: json.loads(each) if isinstance(each, str) else each for name, each in point.items()}
        return {name: value for name, value in self.job(read_values(plain)).items() if name in point}

    def job(self, chosen: Given) -> Given:
        given = {name: value for name, value in self.base.settings.items() if name not in self.space} | chosen
        merged = unchecked(given)
        return {name: value for name, value in given.items() if not merged.why_inapplicable(name)}

    def starting_point(self) -> dict[str, Any]:
        """Return the base job's values of the searched settings, where they lie within the search space."""
        point: dict[str, Any] = {}
        for name in self.space.keys() & self.base.settings.keys():
            axis, value = self.space[name], self.base.settings[name]
            if isinstance(axis, CategoricalDistribution):
                point |= {name: json.dumps(value)} if json.dumps(value) in axis.choices else {}
            elif isinstance(axis, IntDistribution | FloatDistribution):
                (value,) = value if isinstance(value, tuple) and len(value) == 1 else (value,)
                point |= {name: value} if isinstance(value, int | float) and axis.low <= value <= axis.high else {}
        return point


def read_search(request: ExperimentRequest, trials: int | None, target: float | None) -> Search:
    sheet = TomlTable.read(request.file, request.quick)
    if not (table := sheet.table("search")).values:
        raise InputError(
            f"{sheet.place}There is nothing to search. Add [search], such as lr = {{low = 0.001, high = 0.1}}."
        )
    base = BaseJob.read(sheet, request, tunes=True)
    base = replace(base, settings=with_holdout(base.settings, request.notify))
    job = checked(base.settings, f"{request.file}, [base]: ").job
    if job == "federated" and "valid" not in base.settings and not figures.is_own_model(base.settings):
        raise InputError("Trials are judged on validation rows, and never on test rows. Add --valid DATA.")
    space = dict(_axis(table, key) for key in table.values)
    for name in space:
        if name in _FIXED or declared_name(name) not in settings_class(job).declared():
            why = "must be the same in every trial" if name in _FIXED else f"does not apply to {job}"
            why += f", whose own arguments are written arg.{name}" * (job == USERS_OWN and name not in _FIXED)
            raise InputError(f"{table.place}{name} {why}. Leave it out.")
        if name in request.settings:
            raise InputError(f"{request.file} searches {name}, so the command cannot set it. Edit the file instead.")
    filed_trials = sheet.take("trials", kinds.whole(1, 100_000), 30)
    search = Search(
        base,
        _goal(sheet.table("goal"), base.settings, target),
        space,
        trials or filed_trials,
        sheet.take("random_trials", kinds.whole(1), 8),
        sheet.take("prune", kinds.switch, True),
    )
    sheet.close()
    _check_applicable(search, table.place)
    return search


def _check_applicable(search: Search, place: str) -> None:
    """Refuse a searched setting that would apply to no trial, whichever choices are made for the others."""
    lowest = {
        name: each.low for name, each in search.space.items() if isinstance(each, IntDistribution | FloatDistribution)
    }
    choices = {name: each.choices for name, each in search.space.items() if isinstance(each, CategoricalDistribution)}
    first = lowest | {name: each[0] for name, each in choices.items()}
    points = [first, *(first | {name: choice} for name, each in choices.items() for choice in each)]
    for name in sorted(search.space.keys() - {name for point in points for name in search.settings(point)}):
        why = build(search.job(search.settings(first))).why_inapplicable(name)
        raise InputError(f"{place}{name} {why}. Leave it out.")
    if "epochs" in search.space and "steps" in search.base.settings:
        raise InputError(f"{place}epochs has no effect beside steps. Leave one out.")


def _goal(sheet: TomlTable, base: Given, target: float | None) -> Goal:
    job = job_type(base["job"])
    metric = sheet.take("metric", figures.kind_for(base, job.metrics), job.goal_for(base.get("task")))
    usual = "higher" if figures.about(metric).higher_is_better else "lower"
    if not figures.is_known(metric) and "better" not in sheet.values:
        raise InputError(f'{sheet.place}Say which way {metric} improves: better = "higher" or "lower".')
    better = sheet.take("better", kinds.one_of("higher", "lower"), usual)
    filed_target = sheet.take("target", kinds.number("a number", lambda _: True))
    sheet.close()
    target = filed_target if target is None else target
    if target is not None and metric in ("auc", "accuracy") and not 0 <= target <= 1:
        raise InputError(f"The target is {target:g}, but {metric} lies between 0 and 1. Write it as a fraction.")
    return Goal(metric, better == "higher", target)


def _axis(sheet: TomlTable, key: str) -> tuple[str, BaseDistribution]:
    if not isinstance(sheet.values[key], dict):
        name, choices = sheet.choices(key)
        return name, CategoricalDistribution(list(map(json.dumps, choices)))
    span, ends = sheet.table(key), []
    for end in ("low", "high"):
        name, value = read_values({key: span.require(end, lambda any: any)}, span.place).popitem()
        ends.append(value[0] if isinstance(value, tuple) and len(value) == 1 else value)
    (low, high), log = ends, span.take("log", kinds.switch, False)
    span.close()
    if not all(type(end) in (int, float) for end in ends):
        raise InputError(f"{span.place}{name} is no number, so it has no range. List its choices instead.")
    if low >= high or (log and low <= 0):
        raise InputError(f"{span.place}low must be under high and, with log, above 0.")
    return name, IntDistribution(low, high, log) if isinstance(low, int) else FloatDistribution(low, high, log)
