"""An experiment from start to end: run what has not finished yet, and write the results."""

import shutil
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from paceline.errors import InputError
from paceline.experiments import figures, hardware, outputs, pages
from paceline.experiments.base import ExperimentProgress, ExperimentRequest
from paceline.experiments.design import Design, Variant, read_design
from paceline.experiments.journal import Journal, Record, key_of
from paceline.experiments.results import gathered
from paceline.experiments.runner import Outcome, Runner, TrialOrder
from paceline.experiments.toml_tables import settings_text
from paceline.reports.page import HtmlPage

_WARM_UP = "warm-up"


def run_experiment(
    request: ExperimentRequest, progress: ExperimentProgress, *, seeds: int | None, on_ray: bool, parallel: int | None
) -> tuple[dict[str, Any], HtmlPage]:
    design = read_design(request, seeds)
    if on_ray and any(design.settings(each, 0).get("on", "local") != "local" for each in design.variants):
        raise InputError("Under --on ray each run stays on one node, so its own `on` must be local. Leave one out.")
    with Journal.opened(request.out, is_study=False) as journal:
        course = _ExperimentRun(design, journal, request, progress)
        machine = hardware.survey(journal.out, [design.settings(each, 0) for each in design.variants])
        for line in (hardware.machine_text(machine), *(f"Warning: {each}" for each in machine["warnings"])):
            request.notify(line)
        design.base.write_synthetic(request)
        if orders := course.orders():
            with closing(course.on_ray(orders, parallel) if on_ray else course.here(orders)) as outcomes:
                for order, outcome in outcomes:
                    course.record(order, outcome, machine, side_by_side=on_ray and parallel != 1)
        results = gathered(design, course.records(), request.quick)
        if lacking := [
            name
            for name in results["metrics"]
            if all(name not in (*each["figures"], *each.get("undefined", ())) for each in course.records())
        ]:
            request.notify(f"Warning: no run has the metric {', '.join(lacking)}. Check that it applies to this job.")
        for text in pages.undefined_notes(results):
            request.notify(f"Warning: {text}")
        page = pages.of_experiment(results)
        outputs.write(journal.out, results, page, outputs.experiment_sheets(results))
    return results, page


class _ExperimentRun:
    def __init__(
        self, design: Design, journal: Journal, request: ExperimentRequest, progress: ExperimentProgress
    ) -> None:
        self._design, self._journal, self._notify, self._progress = design, journal, request.notify, progress
        self._planned = {key_of(variant.name, seed): (variant, seed) for variant, seed in design.order()}
        self._identities = {
            each.name: design.base.identity(design.base.settings | each.changes) | {"kill": each.kill, "seed": None}
            for each in design.variants
        }
        self._records: dict[str, Record] = {}
        for key, (variant, _) in self._planned.items():
            if (record := journal.read(key)) and record["status"] == "finished":
                journal.check_unchanged(f"runs of {variant.name!r}", record["identity"], self._identities[variant.name])
                self._records[key] = record

    def records(self) -> list[Record]:
        return [self._records[key] for key in self._planned]

    def orders(self) -> list[TrialOrder]:
        """Return the runs still to do. A failed or interrupted run starts over, so that its time is a whole run's."""
        design, kept = self._design, len(self._records)
        self._notify(
            f"{design.base.title}: variants {len(design.variants)}, seeds {len(design.seeds)}"
            + (f"; {kept} of the {len(self._planned)} runs have finished already." if kept else ".")
        )
        if strays := self._journal.keys() - self._planned.keys():
            self._notify(f"Earlier runs that are no longer asked for: {len(strays)}. They stay, but are left out.")
        return [self._order(key, *each) for key, each in self._planned.items() if key not in self._records]

    def here(self, orders: Sequence[TrialOrder]) -> Generator[tuple[TrialOrder, Outcome], None, None]:
        with closing(Runner()) as runner:
            if self._design.warm_up:
                self._warm_up(runner)
            for order in orders:
                self._progress.begin(self._name(Path(order.out).name), len(self._records), len(self._planned))
                yield order, runner.run(order, self._progress.observe)

    def on_ray(
        self, orders: Sequence[TrialOrder], parallel: int | None
    ) -> Generator[tuple[TrialOrder, Outcome], None, None]:
        from paceline.experiments.on_ray import side_by_side

        yield from side_by_side(orders, parallel)

    def record(self, order: TrialOrder, outcome: Outcome, machine: dict[str, Any], side_by_side: bool) -> None:
        key, summary = Path(order.out).name, outcome.summary
        variant, seed = self._planned[key]
        record: Record = {"variant": variant.name, "seed": seed, "run": f"runs/{key}", "figures": {}}
        record |= {"status": "finished" if summary else "failed", "error": outcome.error}
        record |= {"bad_input": outcome.is_bad_input, "side_by_side": side_by_side, "machine": machine}
        said = f"failed: {outcome.error}"
        if summary:
            record["figures"] = found = figures.of_run(summary) | {"total_seconds": outcome.seconds}
            record |= {"step": figures.of_step(summary), "digest": summary.get("digest")}
            record["undefined"] = figures.undefined(summary)
            record["scored_on"] = next((split for split in ("test", "valid") if summary[split]), None)
            labels = ["synthetic"] * bool(self._design.base.synthetic) + ["emulated"] * bool(summary.get("emulated"))
            said = settings_text(
                {name: round(found[name], 4) for name in ("seconds", *figures.QUALITIES) if name in found}
            )
            said += f" ({', '.join(labels)})" * bool(labels)
        self._records[key] = record | {"identity": self._identities[variant.name]}
        self._journal.write(key, self._records[key])
        if summary and not self._design.keep_models:
            shutil.rmtree(Path(order.out, "checkpoints"), ignore_errors=True)
        self._notify(f"[{len(self._records)}/{len(self._planned)}] {self._name(key)}: {said}")

    def _name(self, key: str) -> str:
        variant, seed = self._planned[key]
        return f"{variant.name}, seed {seed}"

    def _order(self, key: str, variant: Variant, seed: int) -> TrialOrder:
        design = self._design
        self._journal.clear(key)
        out, digest = str(self._journal.run_folder(key)), "same_model" in design.metrics
        return TrialOrder(design.settings(variant, seed), out, design.base.time_limit, variant.kill, digest)

    def _warm_up(self, runner: Runner) -> None:
        """Briefly run the first and last variants, so that no timed run pays for compiling or for cold files."""
        variants = self._design.variants
        self._notify("Warming up. The first run on a machine also compiles, for about half a minute.")
        for variant in [variants[0], *variants[1:][-1:]]:
            runner.run(self._order(_WARM_UP, variant, self._design.seeds[0]).brief())
        self._journal.clear(_WARM_UP)
