"""The coordinator's loop. Each round spends privacy budget, collects and applies updates, scores, and saves."""

import logging
import time
from collections.abc import Callable
from typing import Any

from paceline import mirrors
from paceline.errors import InputError, PacelineError, Stopped
from paceline.federated import training_stats
from paceline.federated.encoding import is_regression
from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel
from paceline.federated.privacy.ledger import PrivacyLedger
from paceline.federated.requests import ClientPool
from paceline.federated.rounds import GlobalModel, Round
from paceline.federated.secure.rounds import collect_securely
from paceline.federated.setup import FederatedSetup
from paceline.federated.stopping import StopCheck
from paceline.federated.strategies import Tensors
from paceline.federated.survey import Survey
from paceline.serving.stored import StoredModel
from paceline.trainer import checkpoints, folder, health
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.progress import Progress
from paceline.trainer.setup import Setup
from paceline.trainer.trainer import Observer

_MOST_SKIPPED_ROUNDS = 10
_NOT_COVERED = "events.jsonl, logs/ and clients/ tell who took part, and are outside the guarantee. Do not share them."

log = logging.getLogger(__name__)


class RoundLoop:
    def __init__(
        self,
        setup: FederatedSetup,
        run: folder.RunFolder,
        held_out: dict[str, Examples],
        ledger: PrivacyLedger | None,
        survey: Survey,
        observe: Observer,
        with_sites: bool,
    ) -> None:
        self._setup, self._settings, self._folder, self._held_out = setup, setup.settings, run, held_out
        self._ledger, self._observe, self._model = ledger, observe, FederatedModel(setup.settings, setup.features)
        self._checkpoint_setup = Setup(setup.settings, setup.features, {}, str(run.path))
        model, self._classes = self._model, self._model.scored_classes
        self._global = GlobalModel(
            setup.settings, model.initial_values(), model.buffers, setup.features["rows"], setup.plan, with_sites,
            self._classes,
        )  # fmt: skip
        self._figure = "rmse" if is_regression(setup.features) else "accuracy"  # of the progress lines
        self._progress = Progress(best_by="min:rmse" if self._figure == "rmse" else "accuracy")
        self._bytes, self._rejected, self._skipped_rounds = 0, 0, 0
        self._survey, self._sharing = survey, list(setup.features.get("sharing", ()))
        self._shared: dict[tuple[str, int], dict[str, Any] | None] = {}  # The latest figures, by split and round.
        self._ongoing: set[tuple[int, str]] = set()  # The last round's ongoing faults, which are reported only once.
        self._were_finite, self._have_skipped = set[int](), set[int]()

    @property
    def values(self) -> Tensors:
        """The global weights. After `run`, they are those of the final model."""
        return self._global.model

    @property
    def rounds_done(self) -> int:
        return self._progress.step

    @property
    def _sample_is_secret(self) -> bool:
        """Under client-level privacy, nothing may reveal which clients were sampled."""
        return self._setup.plan is not None and self._setup.plan.unit == "client"

    def start_from(self, origin: Checkpoint) -> None:
        """Take another run's weights. Its strategy's state and its clipping bound belong to its own clients."""
        values = StoredModel.of(origin).tensors
        for name, each in self.values.items():
            if name not in values or values[name].shape != each.shape:
                raise InputError(f"The model differs from that of the --from run in {name}. Give both the same layers.")
        self._global.values = {name: values[name] for name in self.values}

    def run(
        self, pool: ClientPool, last: Checkpoint | None, stopping: Callable[[], bool], check: StopCheck
    ) -> dict[str, Any]:
        if last is not None:
            self._progress = last.progress
            for part in last.parts():
                self._global.load(part)
        progress, began = self._progress, time.perf_counter() - self._progress.seconds
        if self._ledger is not None and (earlier := self._folder.read_summary()):  # Those figures are paid for once.
            self._shared = {(split, earlier["final_step"]): each for split, each in earlier.get("shared", {}).items()}
        self._folder.summary.unlink(missing_ok=True)
        self._folder.forget_metrics_after(progress.step)
        self._folder.record_event("resume" if last else "start", step=progress.step)
        self._observe("start", {"step": progress.step, "last_step": self._settings.rounds})
        while progress.step < self._settings.rounds and not health.is_not_a_number(progress.valid):
            if progress.is_out_of_patience(self._settings.patience):
                break
            if stopping():
                raise Stopped(f"Interrupted after round {progress.step:,}, which is saved. Go on with --resume.")
            if self._ledger is not None and not self._ledger.has_room(
                1 + self._ledger.plan.question_rounds.get("figures", 0)
            ):
                self._notify(f"The privacy budget is spent, so training stops after round {progress.step:,}.")
                break
            self._run_round(pool, began, check)
        return self._summary()

    def _run_round(self, pool: ClientPool, began: float, check: StopCheck) -> None:
        progress, attempt, started = self._progress, time.time_ns(), time.perf_counter()
        if self._ledger is not None:
            self._ledger.spend(attempt)
        round = self._global.begin(progress.step + 1, attempt)
        if self._settings.secure_aggregation:
            collect_securely(self._setup, pool, round, self._model.buffers, check)
        else:
            pool.collect(round, check)
        outcome = self._global.finish(round)
        progress.step += 1
        self._report_faults(round, outcome)
        rows, hidden = self._setup.features["rows"], self._sample_is_secret
        if outcome["applied"] and not hidden:
            progress.rows += self._settings.local_epochs * sum(rows[each] for each in round.contributors)
        loss = round.mean_of("loss", rows)
        scored = self._score_round()
        progress.valid, progress.seconds = scored.get("valid"), time.perf_counter() - began
        self._update_stats(round)
        line: dict[str, Any] = {
            "step": progress.step,
            "round": progress.step,
            "epoch": progress.step,
            "rows": None if hidden else progress.rows,
        }
        figure = {self._figure: (next(iter(scored.values()), None) or {}).get(self._figure)}
        line |= {"seconds": progress.seconds, "loss": loss, **figure}
        line |= outcome | {"participants": None if hidden else len(round.contributors)}
        line |= {"epsilon": self._ledger.epsilon} if self._ledger else {}
        record = {
            "epoch": progress.step,
            "step": progress.step,
            "complete": True,
            "seconds": time.perf_counter() - started,
        }
        progress.epochs.append(record | {"loss": loss, **figure, "valid": progress.valid})
        checkpoints.save(self._checkpoint_setup, progress, [self._global.part()])
        checkpoints.prune(self._checkpoint_setup, progress, per_epoch=None)
        mirrors.push(self._folder.path, with_logs=False)
        self._folder.record_metrics(line)
        self._observe("metrics", line)

    def _score_round(self) -> dict[str, dict[str, Any] | None]:
        """Score the valid rows or else the test rows: the coordinator's own, or else those that sites share."""
        for split in ("valid", "test"):
            if split in self._held_out:
                return {split: self._model.evaluate(self._global.model, self._held_out[split])}
            if split in self._sharing and self._ledger is None:
                return {split: self._shared_figures(split, self._progress.step)}
        return {}

    def _shared_figures(self, split: str, step: int) -> dict[str, Any] | None:
        """Ask once for each model. Two sums over different sites would differ by one site's figures."""
        if (split, step) not in self._shared:
            self._shared = {key: each for key, each in self._shared.items() if key[1] == step}
            self._shared[split, step] = self._survey.figures(self._model, self._global.model, split)
        return self._shared[split, step]

    def _update_stats(self, round: Round) -> None:
        progress, rows = self._progress, self._setup.features["rows"]
        if self._setup.plan is None:
            # A client that has never sent a finite update has bad rows. That does not mean that the model diverged.
            failed = {client for client, why in round.rejected if why == "not finite"} & self._were_finite
            has_diverged = round.mean_of("loss", rows) is None and bool(failed or round.contributors)
            training_stats.note_round(progress.fit, round, rows, has_diverged)
            self._were_finite |= {*round.contributors}
        elif progress.valid and self._classes:
            progress.fit = training_stats.of_held_out(self._held_out["valid"], progress.valid, self._classes)

    def _report_faults(self, round: Round, outcome: dict[str, Any]) -> None:
        names, number = self._setup.features["names"], self._progress.step
        self._bytes, self._rejected = self._bytes + round.update_bytes, self._rejected + len(round.rejected)
        missing = [each for each in round.clients if each not in round.answered]
        faults = [*round.rejected, *((each, "missing") for each in missing)]
        for client, why in faults:
            self._folder.record_event("set aside", round=number, client=names[client], reason=why)
            if (client, why) not in self._ongoing:
                self._notify(f"Warning: in round {number}, the update of {names[client]} is {why}, and is left out.")
        self._ongoing = {(client, why) for client, why in faults if why.startswith(("missing", "withheld"))}
        for client in sorted(round.updates.keys() - self._have_skipped):
            if skipped := round.figures.get(("skipped_steps", client)):
                self._have_skipped.add(client)
                self._notify(
                    f"Warning: in round {number}, {names[client]} has skipped {skipped:,.0f} steps whose gradients "
                    "were not finite. Look for NaN in its rows, or lower --lr."
                )
        if round.mean and round.mean.figures.get("skipped_steps") and not self._have_skipped:
            self._have_skipped.update(round.contributors)
            self._notify(
                f"Warning: in round {number}, some sites have skipped steps whose gradients were not finite. Look for "
                "NaN in their rows, or lower --lr."
            )
        if not outcome["applied"]:
            self._folder.record_event("skip", round=number, updates=len(round.contributors))
            lack = f"it has {len(round.contributors)} good updates for a quorum of {self._settings.quorum}"
            self._notify(f"Warning: round {number} changes nothing: {round.failure or lack}.")
        self._skipped_rounds = 0 if outcome["applied"] else self._skipped_rounds + bool(round.clients)
        if self._skipped_rounds >= min(_MOST_SKIPPED_ROUNDS, self._settings.rounds):
            last = "".join(f" In the last, the update of {names[client]} is {why}." for client, why in faults[:1])
            raise PacelineError(
                f"{self._skipped_rounds} rounds in a row have missed their quorum.{last} If updates are not finite, "
                "lower --lr; if sites are missing, start them, or raise --deadline. Then add --resume."
            )

    def _summary(self) -> dict[str, Any]:
        progress, plan, hidden = self._progress, self._setup.plan, self._sample_is_secret
        final_progress = progress
        if health.is_not_a_number(progress.valid):
            self._check_health(progress, None)
        if (final := progress.best_step() or progress.step) != progress.step:
            final_progress = (best := checkpoints.pick(self._folder.path)).progress
            for part in best.parts():
                self._global.load(part)
        clients = zip(self._setup.features["names"], self._setup.features["rows"], strict=True)
        summary: dict[str, Any] = {
            "format": folder.FORMAT,
            "steps": progress.step,
            "rounds": progress.step,
            "final_step": final,
            "rows": None if hidden else progress.rows,
            "skipped_rows": 0,
            "stopped_early": progress.step < self._settings.rounds
            and progress.is_out_of_patience(self._settings.patience),
            "seconds": progress.seconds,
            "rows_per_second": progress.rows / progress.seconds if progress.seconds and not hidden else None,
            "epochs": progress.epochs,
            "recoveries": sum(each["event"] == "loss" for each in self._folder.events()),
            "clients": [{"name": name, "rows": rows} for name, rows in clients],
            "set_aside": None if hidden else self._rejected,
            "gradient_bytes": None if hidden else self._bytes,
            "workers": [],
            "servers": [],
            "imbalance": None,
        }
        found = {split: self._model.evaluation(self._global.model, rows) for split, rows in self._held_out.items()}
        summary |= {split: found[split].figures if split in found else None for split in ("valid", "test")}
        is_scored = {split: not health.is_not_a_number(summary[split]) for split in found}
        self._folder.record_curves({split: each.curves() for split, each in found.items() if is_scored[split]})
        self._check_health(final_progress, summary["test"])
        if self._sharing:
            # The budget has room for one split.
            splits = self._sharing if self._ledger is None else self._sharing[-1:]
            if final_progress.valid and "valid" not in self._held_out:
                self._shared["valid", final] = final_progress.valid
            summary["shared"] = {split: self._shared_figures(split, final) for split in splits}
            summary |= {split: each for split, each in summary["shared"].items() if summary[split] is None}
        if self._ledger is not None and plan is not None:
            summary |= {
                "epsilon": self._ledger.epsilon,
                "delta": plan.delta,
                "privacy_unit": plan.unit,
                "outside_guarantee": _NOT_COVERED,
            }
        return summary

    def _check_health(self, progress: Progress, test: dict[str, Any] | None) -> None:
        found = training_stats.model_health(progress, self._held_out.get("test"), test, self._classes)
        if found.failure:
            raise PacelineError(
                f"Training has failed, as the model after round {progress.step:,} shows. {found.failure}"
            )
        for text in found.warnings + (health.of_labels(progress.fit, 1.0) if self._setup.plan is None else []):
            self._notify(f"Warning: {text}")
        if self._setup.plan is not None and not self._held_out and not self._sharing:
            self._notify("Under privacy no training loss is known. Only valid or test rows can show what was learned.")

    def _notify(self, text: str) -> None:
        log.info("%s", text)
        self._observe("notice", {"text": text})
