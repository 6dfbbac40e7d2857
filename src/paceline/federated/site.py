"""A site: it connects outward, trains on rows that never leave, and keeps its own account of its privacy."""

import json
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import zmq
from zmq.utils.monitor import recv_monitor_message

from paceline.config.sources import Given, build_as, read_values
from paceline.data.files import expand
from paceline.errors import InputError, PacelineError
from paceline.federated.cohort import Holding, describe, examples_of
from paceline.federated.examples import Examples
from paceline.federated.keyring import SiteKey
from paceline.federated.models import FederatedModel, state_of
from paceline.federated.participant import Participant
from paceline.federated.privacy import ledger
from paceline.federated.privacy.ledger import PrivacyLedger
from paceline.federated.privacy.preflight import try_model
from paceline.federated.rows import joined, read_each
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup, Notify, on_machine, plan_text
from paceline.federated.site_server import HOLD_SECONDS, PROTOCOL
from paceline.federated.stopping import Check, at_once
from paceline.federated.strategies import Tensors
from paceline.storage import replacing, write_json
from paceline.transport.message import Message
from paceline.transport.sockets import Link, Network, PeerTimeout

_NOTICE_SECONDS = 10.0
_MOST_DELTA = 1e-5  # for a site that gives only an epsilon


class Site:
    """`own` is what its command gave: data, and perhaps a model, test rows, a device, threads and a budget."""

    def __init__(
        self, address: str, key: SiteKey, network: Network, own: Given, folder: Path, spool: Path, notify: Notify
    ) -> None:
        self._address, self._key, self._network, self._own = address, key, network, own
        self._folder, self._spool, self._notify = folder, spool, notify
        self._link: Link | None = None
        self._figures: dict[str, Any] | None = None  # of the final model, on its own test rows

    def run(self) -> dict[str, Any]:
        """Take part until the study ends, and return its summary."""
        while (reply := self._take_part()).kind == "again":
            self._notify("The coordinator has restarted.")
        if reply.kind != "done":
            raise PacelineError(f"The coordinator has stopped: {reply.fields.get('message')!s:.1000}")
        write_json(self._folder / "summary.json", summary := {**reply.fields, "site_test": self._figures})
        return summary

    def _take_part(self) -> Message:
        settings = self._here(
            build_as(FederatedSettings, read_values(self._ask(Message("hello")).get("settings", dict)))
        )
        holding = self._holding(settings)
        tests = expand(self._own["test"]) if "test" in self._own else []
        told = describe(holding, settings) | {"shapes": shapes_of(settings), "protocol": PROTOCOL}
        if (reply := self._ask(Message("describe", {"told": told}))).kind != "study":
            return reply
        study = FederatedSetup.from_description(dict(reply.fields))
        study = replace(study, settings=self._here(study.settings))
        if (study.settings.privacy_unit, study.settings.group) != (settings.privacy_unit, settings.group):
            return Message("again")  # Its rows were read for another study.
        account, examples = self._account(study), examples_of(holding, study.features)
        model, test = FederatedModel(study.settings, study.features), self._test_examples(tests, study)
        try_model(study, holding, self._notify)
        participant = Participant(model, reply.get("index", int), lambda: examples, study.plan, self._folder)
        groups = "" if examples.groups is None else f" in {len(set(examples.groups)):,} groups by {settings.group!r}"
        self._notify(f"Joined as {self._key.name}, with {len(examples):,} rows{groups}.")
        answer = Message("next")
        while (task := self._ask(answer)).kind == "task":
            if account is not None and (not account.has_room() or task.get("attempt", int) == account.last_attempt):
                reason = "it has answered this round already" if account.has_room() else "its privacy budget is spent"
                answer = Message("withheld", {"attempt": task.get("attempt", int), "reason": reason})
                continue
            if account is not None:
                account.spend(task.get("attempt", int))
            answer = participant.answer(task)
            if answer.kind == "withheld":
                self._notify(f"Warning: this site sends no update, as {answer.fields['reason']}.")
            self._notify(
                f"Round {task.get('round', int)} is done" + (f"; epsilon {account.epsilon:.3f}." if account else ".")
            )
        if task.kind != "model":
            return task
        ending = self._ask(Message("farewell"))
        self._keep(model, participant.with_own_buffers(dict(task.arrays)), test)
        return ending

    def _keep(self, model: FederatedModel, values: Tensors, test: Examples | None) -> None:
        with replacing(path := self._folder / "model.safetensors") as file:
            about = {"format": "1", "features": json.dumps(model.features)}
            file.write(safetensors.numpy.save(state_of(values, model.features), about))
        self._notify(f"The final model is in {path}.")
        self._figures = model.evaluate(values, test) if test else None

    def _test_examples(self, files: list[str], study: FederatedSetup) -> Examples | None:
        if not files:
            return None
        if "columns" not in study.features:
            raise InputError("--test needs DATA, and this study is of the job's own data. Leave it out.")
        rows = joined(read_each(files, study.settings, self._spool, test=True, known=study.features))
        return Examples.of(rows, study.features)

    def _here(self, settings: FederatedSettings) -> FederatedSettings:
        """A site runs only code that its own command names."""
        if settings.model.endswith(".py") != ("model" in self._own):
            has = (
                "a model of its own. Give its file with --model JOB.py"
                if "model" not in self._own
                else "a built-in model. Leave --model out"
            )
            raise InputError(f"The study has {has}.")
        most = self._own.get("epsilon")
        if most is not None and (settings.privacy_unit not in ("row", "group") or (settings.epsilon or np.inf) > most):
            offered = (
                f"epsilon {settings.epsilon:g} for each {settings.privacy_unit}" if settings.epsilon else "no privacy"
            )
            raise InputError(
                f"The study offers {offered}, and this site asks for {most:g} for each row or group. Nothing was sent."
            )
        if most is not None and (settings.delta or 0) > (most_delta := self._own.get("delta", _MOST_DELTA)):
            raise InputError(
                f"The study offers delta {settings.delta:g}, and this site asks for {most_delta:g}. Nothing was sent. "
                "To accept it, give it with --delta."
            )
        if most is None and "delta" in self._own:
            raise InputError("--delta limits nothing without --epsilon. Give both.")
        own = {name: self._own[name] for name in ("data", "model") if name in self._own}
        settings = replace(settings, classes=settings.classes or self._own.get("classes", ()))
        return on_machine(replace(settings, device=self._own.get("device", "auto"), workers=0, **own), self._own)

    def _holding(self, settings: FederatedSettings) -> Holding:
        if settings.data:
            return joined(read_each(settings.data, settings, self._spool))
        if "model" not in self._own:
            raise InputError("No data was given. Name it: paceline federate site ADDRESS DATA.")
        if settings.group:
            raise InputError("The study has a --group, and the job's own data has no columns. Give DATA.")
        from paceline.models.pytorch.source import job_from

        return Examples(None, None, places=np.arange(len(job_from(settings.model).data)))

    def _account(self, study: FederatedSetup) -> PrivacyLedger | None:
        """The site recomputes what the plan costs, and does not take the coordinator's word."""
        plan, most = study.plan, self._own.get("epsilon")
        if plan is None or plan.unit == "client":
            if most is not None:
                raise InputError("The study's plan adds no noise at this site. Nothing more was sent.")
            return None
        if not keeps_budget(study, most or np.inf):
            raise InputError("The study's noise is too little for its budget. Nothing more was sent.")
        account = (
            PrivacyLedger.open(self._folder)
            if (self._folder / ledger.NAME).exists()
            else PrivacyLedger(self._folder, plan)
        )
        if account.plan != plan:
            raise InputError(
                f"{self._folder} holds the ledger of another study. Name a new --out; the two budgets add up."
            )
        self._notify(plan_text(plan))
        for text in chain(*account.leaks()):
            self._notify(f"Warning: {text}")
        return account

    def _ask(self, question: Message) -> Message:
        with at_once("The same command goes on.") as check:
            return self._answer_to(question, check)

    def _answer_to(self, question: Message, check: Check) -> Message:
        """Ask until there is an answer, through any restart or broken connection."""
        patience_s, said_at = self._own.get("start_timeout", FederatedSettings.start_timeout), time.monotonic()
        deadline = time.monotonic() + patience_s
        connected = self._link is not None
        while True:
            check()
            self._link = link = self._link or Link(self._network, self._address, "the coordinator", watched=True)
            link.send(
                Message(
                    question.kind,
                    {**question.fields, "site": self._key.name, "proof": self._key.secret},
                    question.arrays,
                )
            )
            while (
                not (ready := zmq.select([link.socket, link.events], [], [], HOLD_SECONDS)[0])
                or link.socket not in ready
            ):
                check()
                if ready and not (
                    connected := recv_monitor_message(link.events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
                ):
                    break
                # While it is connected the question is on its way, however slow the link.
                deadline = time.monotonic() + patience_s if connected else deadline
                said_at = self._check_patience(deadline, patience_s, said_at) if not connected else said_at
            else:
                try:
                    reply = link.receive(0)
                except PacelineError as refusal:
                    raise InputError(f"{self._key.name}: {refusal}") from None
                if reply.kind != "wait":
                    return reply
                connected, question = True, question if question.kind == "describe" else Message("next")
                continue
            link.events.close()
            link.close()
            self._link, said_at = None, self._check_patience(deadline, patience_s, said_at)
            time.sleep(0.2)

    def _check_patience(self, deadline: float, patience_s: float, said_at: float) -> float:
        if time.monotonic() > deadline:
            raise PeerTimeout(
                f"No answer from the coordinator at {self._address} for {patience_s:g} seconds. Check that it is "
                "running, that the port is open, and that this key is from it; or allow more with --patience SECONDS."
            )
        if time.monotonic() - said_at < _NOTICE_SECONDS:
            return said_at
        self._notify(f"Waiting for the coordinator at {self._address}.")
        return time.monotonic()


def keeps_budget(study: FederatedSetup, most_epsilon: float) -> bool:
    """Whether the plan is for the study's budget, costs no more, and covers all that a site would send."""
    plan, settings = study.plan, study.settings
    assert plan is not None
    return (
        (plan.unit, plan.delta, settings.buffers) == (settings.privacy_unit, settings.delta, "local")
        and (2 * plan.count_noise > plan.noise_multiplier or settings.clip.startswith("fixed"))
        and plan.epsilon_after(plan.rounds) <= 1.001 * min(plan.epsilon_budget, most_epsilon)
    )


def shapes_of(settings: FederatedSettings) -> dict[str, Any] | None:
    if not settings.model.endswith(".py"):
        return None
    return {name: list(each.shape) for name, each in FederatedModel(settings, {}).initial_values().items()}
