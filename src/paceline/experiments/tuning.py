"""Running a tuning study. Optuna proposes and prunes trials. The journal stores them, so no database is needed."""

import json
import math
import shutil
from contextlib import closing
from typing import Any

import optuna
import tomli_w
from optuna.trial import TrialState

from paceline.config.schema import Settings
from paceline.experiments import hardware, outputs, tuning_page
from paceline.experiments.base import ExperimentProgress, ExperimentRequest
from paceline.experiments.journal import FORMAT, Journal, Record
from paceline.experiments.pruning import TrialPruner
from paceline.experiments.runner import Runner, TrialOrder
from paceline.experiments.search import Search, read_search
from paceline.experiments.toml_tables import settings_text
from paceline.reports.page import HtmlPage
from paceline.storage import replacing

BEST = "best.toml"

_TRIALS_BEFORE_PRUNING = 3
_DRAWS_FOR_AN_UNTRIED_POINT = 1000


def run_study(
    request: ExperimentRequest, progress: ExperimentProgress, *, trials: int | None, target: float | None
) -> tuple[dict[str, Any], HtmlPage]:
    search = read_search(request, trials, target)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with Journal.opened(request.out, is_study=True) as journal, closing(Runner()) as runner:
        study = _Study(search, journal)
        machine = hardware.survey(journal.out, [search.base.settings])
        request.notify(hardware.machine_text(machine))
        search.base.write_synthetic(request)
        if study.records:
            request.notify(f"{len(study.records)} trials have ended already.")
        if search.goal.target is not None and len(study.records) < search.trials and not request.quick:
            study.warm_up(runner)
        labels = ["synthetic"] * bool(search.base.synthetic) + ["emulated"] * ("slowdown" in search.base.settings)
        while (number := len(study.records)) < search.trials:
            if (trial := study.propose()) is None:
                request.notify(f"No untried settings were found, so the study ends after {number} trials.")
                break
            progress.begin(f"trial {number}", number, search.trials)
            said = _trial_text(study.run(trial, runner, progress), search) + f" ({', '.join(labels)})" * bool(labels)
            request.notify(f"[{number + 1}/{search.trials}] trial {number}, {said}")
        results = _results(search, study, journal, machine, request.quick)
        page = tuning_page.of_study(results)
        outputs.write(journal.out, results, page, {"results": tuning_page.trial_rows(results)})
    return results, page


class _Study:
    """An Optuna study. It minimises the goal's shortfall, or the seconds to the target if there is one."""

    def __init__(self, search: Search, journal: Journal) -> None:
        self._search, self._journal, self.records = search, journal, list[Record]()
        self._optuna = optuna.create_study(pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, n_warmup_steps=1))
        self._identity = search.base.identity(self._job({})) | vars(search.goal)
        self._identity |= {name: repr(axis) for name, axis in search.space.items()}
        while record := journal.read(_key(len(self.records))):
            if record["status"] != "failed":
                journal.check_unchanged("trials", record["identity"], self._identity)
            self.records.append(record)
        if all(each["status"] == "failed" for each in self.records):  # The cause may have been mended.
            self.records = []
        for record in self.records:
            if record["identity"] == self._identity:
                self._remember(record)

    def best(self) -> Record | None:
        finished = [each for each in self.records if each["status"] == "finished"]
        return min(finished, key=lambda each: each["value"], default=None)

    def nearest(self) -> Record | None:
        missed = [each for each in self.records if each["status"] == "missed"]
        return min(missed, key=lambda each: self._search.goal.shortfall(each["quality"]), default=None)

    def warm_up(self, runner: Runner) -> None:
        """Run briefly once, so that the first trial's time does not include compiling."""
        self._journal.clear("warm-up")
        runner.run(self._order("warm-up", self._search.settings(self._search.starting_point())).brief())
        self._journal.clear("warm-up")

    def propose(self) -> optuna.Trial | None:
        """Return the next trial. If Optuna would repeat one, take a random point that has not been tried."""
        search, number = self._search, len(self.records)
        # Seeded by the trial, so that a study that was resumed proposes what an unbroken one does.
        seed = (search.base.settings.get("seed", Settings.seed) + number) % 2**32
        self._optuna.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=search.random_trials)
        if number == 0:
            self._optuna.enqueue_trial(search.starting_point())
        tried = {_spelled(each["settings"]) for each in self.records if each["identity"] == self._identity}
        if _spelled(search.settings((trial := self._optuna.ask(search.space)).params)) not in tried:
            return trial
        self._optuna.tell(trial, state=TrialState.FAIL)  # It then has no say, as in a study that was resumed.
        draws = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        for _ in range(_DRAWS_FOR_AN_UNTRIED_POINT):
            if _spelled(search.settings(point := draws.ask(search.space).params)) not in tried:
                self._optuna.enqueue_trial(point)
                return self._optuna.ask(search.space)
        return None

    def run(self, trial: optuna.Trial, runner: Runner, progress: ExperimentProgress) -> Record:
        search, number = self._search, len(self.records)
        chosen, best = search.settings(trial.params), self.best()
        judge = TrialPruner(search, trial, best["value"] if best else math.inf, progress)
        self._journal.clear(key := _key(number))
        outcome = runner.run(self._order(key, chosen), judge.watch)
        if outcome.error is None:  # A graph's own test split has been scored there, and must tempt nobody.
            shutil.rmtree(self._journal.run_folder(key), ignore_errors=True)
        record: Record = {"trial": number, "point": trial.params, "settings": chosen} | judge.verdict(outcome)
        self._optuna.tell(trial, record["value"], _state(record))
        self._journal.write(key, record := record | {"identity": self._identity})
        self.records.append(record)
        return record

    def _job(self, chosen: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in self._search.job(chosen).items() if name != "test"}

    def _order(self, key: str, chosen: dict[str, Any]) -> TrialOrder:
        return TrialOrder(
            self._job(chosen), str(self._journal.run_folder(key)), self._search.base.time_limit, validations=True
        )

    def _remember(self, record: Record) -> None:
        reported = dict(enumerate(record["reported"]))
        self._optuna.add_trial(
            optuna.trial.create_trial(
                state=_state(record),
                value=record["value"],
                params=record["point"],
                distributions=self._search.space,
                intermediate_values=reported,
            )
        )


def _key(number: int) -> str:
    return f"trial{number:05d}"


def _spelled(settings: dict[str, Any]) -> str:
    return json.dumps(settings, sort_keys=True)


def _state(record: Record) -> TrialState:
    """Report a failed trial as pruned. Optuna avoids points near pruned trials, but ignores failed ones."""
    return TrialState.COMPLETE if record["status"] == "finished" else TrialState.PRUNED


def _trial_text(record: Record, search: Search) -> str:
    quality = record["quality"]
    found = record["error"] or f"validation {search.goal.metric} {quality:.4f} after {record['seconds']:.2f} s"
    return f"{settings_text(record['settings'])}: {record['status']}, {found}"


def _results(search: Search, study: _Study, journal: Journal, machine: dict[str, Any], quick: bool) -> dict[str, Any]:
    public = ("trial", "status", "error", "bad_input", "settings", "quality", "seconds", "curve")
    best, path = study.best() or study.nearest(), journal.out / BEST
    if best is not None:
        config = search.job(best["settings"])
        if search.goal.target is not None and best["status"] == "finished":
            config["rounds" if config["job"] == "federated" else "steps"] = best["curve"][-1]["step"]
        with replacing(path) as file:
            file.write(tomli_w.dumps(config).encode(errors="replace"))
    return {
        "format": FORMAT,
        "title": search.base.title,
        "description": search.base.description,
        "quick": quick,
        "synthetic": bool(search.base.synthetic),
        "emulated": any("slowdown" in search.job(each["settings"]) for each in study.records),
        "machine": machine,
        "base": search.base.settings,
        "goal": vars(search.goal),
        "searched": list(search.space),
        "failed": sum(each["status"] == "failed" for each in study.records),
        "best": best and {name: best[name] for name in public} | {"config": str(path)},
        "trials": [{name: each[name] for name in public} for each in study.records],
    }
