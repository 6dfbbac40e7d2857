"""Reading an experiment's file: its variants, seeds and metrics."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from paceline.config import kinds
from paceline.config.schema import Settings
from paceline.config.sources import Given
from paceline.errors import InputError
from paceline.experiments import figures
from paceline.experiments.ablation import Ablation
from paceline.experiments.base import BaseJob, ExperimentRequest, checked, with_holdout
from paceline.experiments.scaling import ScalingStudy
from paceline.experiments.toml_tables import TomlTable, listed, settings_text
from paceline.jobs import settings_class

MOST_SEEDS = 10_000
_MOST_VARIANTS = 10_000
_OTHER_ROWS = "the variants are scored on different rows, so their qualities do not compare."
_ROLES = ("worker", "server", "standby", "coordinator", "launcher")


@dataclass(frozen=True)
class Variant:
    name: str
    changes: Given = field(default_factory=dict)
    kill: dict[str, Any] | None = None  # A `role`, and `at` what share of the steps.


@dataclass(frozen=True)
class Design:
    base: BaseJob
    variants: list[Variant]
    baseline: str
    seeds: list[int]
    metrics: list[str]  # Empty: the usual ones.
    plots: list[tuple[str, str]]  # A setting, and the metric to draw against it.
    warm_up: bool
    keep_models: bool
    ablation: Ablation | None
    scaling: ScalingStudy | None

    def settings(self, variant: Variant, seed: int) -> Given:
        return self.base.settings | variant.changes | {"seed": seed}

    def order(self) -> list[tuple[Variant, int]]:
        """Return the order of the runs: seed by seed, with the variants rotated by one for each seed.

        A machine whose speed drifts then favours no variant.
        """
        count = len(self.variants)
        return [
            (self.variants[(turn + place) % count], seed)
            for turn, seed in enumerate(self.seeds)
            for place in range(count)
        ]


def read_design(request: ExperimentRequest, seeds: int | None) -> Design:
    sheet = TomlTable.read(request.file, request.quick)
    if "search" in sheet.values:
        raise InputError(f"{request.file} has a [search] table, so it is a study. Run it with: paceline tune")
    ablation, scaling = Ablation.read(sheet.table("ablation")), ScalingStudy.read(sheet.table("scaling"))
    variants = _variants(sheet, ablation, scaling)
    base = _base(sheet, request, variants)
    names, first = [each.name for each in variants], base.settings.get("seed", Settings.seed)
    filed_seeds = sheet.take("seeds", kinds.whole(1, MOST_SEEDS), 3)
    design = Design(
        base,
        variants,
        sheet.take("baseline", kinds.text, names[0]),
        list(range(first, first + (seeds or filed_seeds))),
        list(dict.fromkeys(sheet.take("metrics", listed(figures.kind_for(base.settings)), []))),
        [_plot(each, base.settings) for each in sheet.tables("plots")],
        sheet.take("warm_up", kinds.switch, not request.quick),
        sheet.take("keep_models", kinds.switch, True),
        ablation,
        scaling,
    )
    sheet.close()
    if design.baseline not in names:
        raise InputError(f"{sheet.place}The baseline {design.baseline!r} is no variant. Name one of {names!r:.500}.")
    for x in (x for x, _ in design.plots if all(x not in each.changes for each in variants)):
        raise InputError(
            f"{sheet.place}No variant sets {x}, so nothing can be plotted against it. Leave that plot out."
        )
    for variant in variants:
        _check(variant, design.settings(variant, first), f"{request.file}, variant {variant.name!r}: ")
    return design


def _base(sheet: TomlTable, request: ExperimentRequest, variants: list[Variant]) -> BaseJob:
    changed = [set(each.changes) for each in variants]
    always, ever = set.intersection(*changed), set.union(*changed)
    for name in always.intersection(request.settings):
        raise InputError(f"Every variant in {request.file} sets {name}, so the command cannot. Edit the file instead.")
    base = BaseJob.read(sheet, request, needs_data="data" not in always)
    if base.synthetic and "data" in ever:
        raise InputError(f"{sheet.place}Only some variants name their data. Name it in all, or in [base] too.")
    scored_by = ("test",) if "test" in {*base.settings, *ever} else ("valid", "holdout", "data")
    if len({tuple((base.settings | each.changes).get(name) for name in scored_by) for each in variants}) > 1:
        request.notify(f"Warning: {_OTHER_ROWS}")
        base = replace(base, description=f"{base.description} Take care: {_OTHER_ROWS}".strip())
    if "test" in base.settings or ever & {"test", "valid", "job"} or "holdout" in always:
        return base
    return replace(base, settings=with_holdout(base.settings, request.notify))


def _variants(sheet: TomlTable, ablation: Ablation | None, scaling: ScalingStudy | None) -> list[Variant]:
    table = sheet.table("variants")
    named, grid = [_named(name, table.table(name)) for name in table.values], _grid(sheet.table("grid"))
    if sum(map(bool, (named or grid, ablation, scaling))) != 1:
        raise InputError(
            f"{sheet.place}Give [variants.NAME] tables, a [grid] or both; or else [ablation] or [scaling]."
        )
    for name in sorted({name for each in named for name in each.changes}.intersection(*grid[:1]) if grid else ()):
        raise InputError(f"{sheet.place}Both a variant and the grid set {name}. Leave one out.")
    if preset := ablation or scaling:
        return [Variant(name, changes) for name, changes in preset.variants().items()]
    return [
        Variant(f"{each.name} {settings_text(point)}".strip(), each.changes | point, each.kill)
        for each in named or [Variant("")]
        for point in grid or [{}]
    ]


def _named(name: str, sheet: TomlTable) -> Variant:
    if not name or name != name.strip() or not name.isprintable():
        raise InputError(f"{sheet.place}{name!r} is no name. Use printable text, with no space at either end.")
    if any(isinstance(value, dict) for value in sheet.values.values()):
        raise InputError(f'{sheet.place}A name with a full stop needs quotes, as in [variants."lr0.1"].')
    role, at = sheet.take("kill", kinds.one_of(*_ROLES)), sheet.take("kill_at", kinds.below_one, 0.5)
    if role is None and "kill_at" in sheet.values:
        raise InputError(f"{sheet.place}kill_at needs kill, the role to kill. Add it.")
    return Variant(name, sheet.settings(), role and {"role": role, "at": at})


def _grid(sheet: TomlTable) -> list[Given]:
    axes = dict(map(sheet.choices, sheet.values))
    if (size := math.prod(map(len, axes.values()))) > _MOST_VARIANTS:
        raise InputError(f"{sheet.place}The grid has {size:,} points. Search so many with `paceline tune`.")
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())] if axes else []


def _plot(sheet: TomlTable, base: Given) -> tuple[str, str]:
    is_entry = "." in str(sheet.values.get("x"))
    x = sheet.require("x", kinds.text if is_entry else kinds.one_of(*settings_class(base["job"]).declared()))
    y = sheet.require("y", figures.kind_for(base))
    sheet.close()
    return x, y


def _check(variant: Variant, given: Given, place: str) -> None:
    if "seed" in variant.changes:
        raise InputError(f"{place}Every variant runs with the same seeds. Give their count as seeds = N, at the top.")
    if "epochs" in variant.changes and "steps" in given:
        raise InputError(f"{place}epochs has no effect beside steps. Leave one out.")
    settings = checked(given, place)
    if variant.kill is None:
        return
    if settings.job == "federated" or settings.on != "local":
        raise InputError(f"{place}kill needs a local job that takes steps. Leave it out.")
    counts = {"server": "servers", "standby": "standby", "worker": "workers", "coordinator": "workers"}
    if (needed := counts.get(variant.kill["role"])) and not given.get(needed):
        raise InputError(f"{place}There is no {variant.kill['role']} to kill. Give {needed} = 1 or more.")
