"""A site. It connects to the coordinator, trains on its local rows, and keeps its own privacy ledger."""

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
from paceline.federated.examples import Examples
from paceline.federated.keyring import SiteKey
from paceline.federated.models import FederatedModel, state_of
from paceline.federated.participant import Participant
from paceline.federated.privacy import ledger
from paceline.federated.privacy.ledger import PrivacyLedger
from paceline.federated.privacy.preflight import check_private_model
from paceline.federated.rows import concat_rows, read_files
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup, on_machine, plan_text
from paceline.federated.simulation import ClientData, describe, examples_of, indexed_data
from paceline.federated.site_server import HOLD_SECONDS, PROTOCOL
from paceline.federated.stopping import StopCheck, stop_at_once
from paceline.federated.strategies import Tensors
from paceline.storage import replacing, write_json
from paceline.trainer.job_type import Notify
from paceline.transport.message import Message
from paceline.transport.sockets import Link, Network, PeerTimeout

_NOTICE_SECONDS = 10.0
_MOST_DELTA = 1e-5  # The limit for a site that gives only --epsilon.


class Site:
    """`options` holds the site's command-line options: data, and perhaps a model, test rows, a device and a budget."""

    def __init__(
        self, address: str, key: SiteKey, network: Network, options: Given, folder: Path, spool: Path, notify: Notify
    ) -> None:
        self._address, self._key, self._network, self._options = address, key, network, options
        self._folder, self._spool, self._notify = folder, spool, notify
        self._link: Link | None = None
        self._figures: dict[str, Any] | None = None  # The final model's figures on this site's test rows.

    def run(self) -> dict[str, Any]:
        """Take part until the run ends, and return its summary."""
        while (reply := self._join_and_train()).kind == "again":
            self._notify("The coordinator has restarted.")
        if reply.kind != "done":
            raise PacelineError(f"The coordinator has stopped: {reply.fields.get('message')!s:.1000}")
        write_json(self._folder / "summary.json", summary := {**reply.fields, "site_test": self._figures})
        return summary

    def _join_and_train(self) -> Message:
        stored = self._request(Message("hello")).get("settings", dict)
        settings = self._local_settings(build_as(FederatedSettings, read_values(stored)))
        data = self._read_data(settings)
        tests = expand(self._options["test"]) if "test" in self._options else []
        description = describe(data, settings) | {"shapes": shapes_of(settings), "protocol": PROTOCOL}
        if (reply := self._request(Message("describe", {"told": description}))).kind != "study":
            return reply
        setup = FederatedSetup.from_description(dict(reply.fields))
        setup = replace(setup, settings=self._local_settings(setup.settings))
        if (setup.settings.privacy_unit, setup.settings.group) != (settings.privacy_unit, settings.group):
            return Message("again")  # The coordinator restarted with other settings, so read the rows again.
        account, examples = self._open_ledger(setup), examples_of(data, setup.features)
        model, test = FederatedModel(setup.settings, setup.features), self._test_examples(tests, setup)
        check_private_model(setup, data, self._notify)
        participant = Participant(model, reply.get("index", int), lambda: examples, setup.plan, self._folder)
        groups = "" if examples.groups is None else f" in {len(set(examples.groups)):,} groups by {settings.group!r}"
        self._notify(f"Joined as {self._key.name}, with {len(examples):,} rows{groups}.")
        update = Message("next")
        while (task := self._request(update)).kind == "task":
            if account is not None and (not account.has_room() or task.get("attempt", int) == account.last_attempt):
                reason = "it has answered this round already" if account.has_room() else "its privacy budget is spent"
                update = Message("withheld", {"attempt": task.get("attempt", int), "reason": reason})
                continue
            if account is not None:
                account.spend(task.get("attempt", int))
            update = participant.train_round(task)
            if update.kind == "withheld":
                self._notify(f"Warning: this site sends no update, as {update.fields['reason']}.")
            self._notify(
                f"Round {task.get('round', int)} is done" + (f"; epsilon {account.epsilon:.3f}." if account else ".")
            )
        if task.kind != "model":
            return task
        ending = self._request(Message("farewell"))
        self._save_model(model, participant.with_local_buffers(dict(task.arrays)), test)
        return ending

    def _save_model(self, model: FederatedModel, values: Tensors, test: Examples | None) -> None:
        with replacing(path := self._folder / "model.safetensors") as file:
            about = {"format": "1", "features": json.dumps(model.features)}
            file.write(safetensors.numpy.save(state_of(values, model.features), about))
        self._notify(f"The final model is in {path}.")
        self._figures = model.evaluate(values, test) if test else None

    def _test_examples(self, files: list[str], setup: FederatedSetup) -> Examples | None:
        if not files:
            return None
        if "columns" not in setup.features:
            raise InputError("--test needs DATA, and this run uses the job's own data. Leave it out.")
        rows = concat_rows(read_files(files, setup.settings, self._spool, test=True, known=setup.features))
        return Examples.of(rows, setup.features)

    def _local_settings(self, settings: FederatedSettings) -> FederatedSettings:
        """Check the coordinator's settings and add this site's. A site runs only code that its command names."""
        if settings.model.endswith(".py") != ("model" in self._options):
            has = (
                "a model of its own. Give its file with --model JOB.py"
                if "model" not in self._options
                else "a built-in model. Leave --model out"
            )
            raise InputError(f"The coordinator's run has {has}.")
        most = self._options.get("epsilon")
        if most is not None and (settings.privacy_unit not in ("row", "group") or (settings.epsilon or np.inf) > most):
            offered = (
                f"epsilon {settings.epsilon:g} for each {settings.privacy_unit}" if settings.epsilon else "no privacy"
            )
            raise InputError(
                f"The coordinator offers {offered}, and this site asks for {most:g} for each row or group. "
                "Nothing was sent."
            )
        if most is not None and (settings.delta or 0) > (most_delta := self._options.get("delta", _MOST_DELTA)):
            raise InputError(
                f"The coordinator offers delta {settings.delta:g}, and this site asks for {most_delta:g}. "
                "Nothing was sent. To accept it, give it with --delta."
            )
        if most is None and "delta" in self._options:
            raise InputError("--delta limits nothing without --epsilon. Give both.")
        options = {name: self._options[name] for name in ("data", "model") if name in self._options}
        settings = replace(settings, classes=settings.classes or self._options.get("classes", ()))
        return on_machine(
            replace(settings, device=self._options.get("device", "auto"), workers=0, **options), self._options
        )

    def _read_data(self, settings: FederatedSettings) -> ClientData:
        if settings.data:
            return concat_rows(read_files(settings.data, settings, self._spool))
        if "model" not in self._options:
            raise InputError("No data was given. Name it: paceline federate site ADDRESS DATA.")
        if settings.group:
            raise InputError("The coordinator has a --group, and the job's own data has no columns. Give DATA.")
        from paceline.models.pytorch.user_code import load_job

        return Examples(None, None, indices=np.arange(len(indexed_data(load_job(settings.model)))))

    def _open_ledger(self, setup: FederatedSetup) -> PrivacyLedger | None:
        """Open this site's ledger. The site recomputes the plan's cost instead of trusting the coordinator."""
        plan, most = setup.plan, self._options.get("epsilon")
        if plan is None or plan.unit == "client":
            if most is not None:
                raise InputError("The coordinator's privacy plan adds no noise at this site. Nothing more was sent.")
            return None
        if not keeps_budget(setup, most or np.inf):
            raise InputError("The coordinator's noise is too little for its budget. Nothing more was sent.")
        exists = (self._folder / ledger.NAME).exists()
        account = PrivacyLedger.open(self._folder) if exists else PrivacyLedger(self._folder, plan)
        if account.plan != plan:
            raise InputError(
                f"{self._folder} holds the ledger of another run. Name a new --out; the two budgets add up."
            )
        self._notify(plan_text(plan))
        for text in chain(*account.leaks()):
            self._notify(f"Warning: {text}")
        return account

    def _request(self, request: Message) -> Message:
        with stop_at_once("The same command goes on.") as check:
            return self._request_with_retries(request, check)

    def _request_with_retries(self, request: Message, check: StopCheck) -> Message:
        """Send the request until it gets a reply, through any restart or broken connection."""
        patience_s, noticed_at = self._options.get("start_timeout", FederatedSettings.start_timeout), time.monotonic()
        deadline = time.monotonic() + patience_s
        connected = self._link is not None
        while True:
            check()
            self._link = link = self._link or Link(self._network, self._address, "the coordinator", watched=True)
            fields = {**request.fields, "site": self._key.name, "proof": self._key.secret}
            link.send(Message(request.kind, fields, request.arrays))
            while (
                not (ready := zmq.select([link.socket, link.events], [], [], HOLD_SECONDS)[0])
                or link.socket not in ready
            ):
                check()
                if ready and not (
                    connected := recv_monitor_message(link.events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
                ):
                    break
                # Time counts only while disconnected, so a slow link never causes a timeout.
                deadline = time.monotonic() + patience_s if connected else deadline
                noticed_at = self._check_patience(deadline, patience_s, noticed_at) if not connected else noticed_at
            else:
                try:
                    reply = link.receive(0)
                except PacelineError as refusal:
                    raise InputError(f"{self._key.name}: {refusal}") from None
                if reply.kind != "wait":
                    return reply
                connected, request = True, request if request.kind == "describe" else Message("next")
                continue
            link.events.close()
            link.close()
            self._link, noticed_at = None, self._check_patience(deadline, patience_s, noticed_at)
            time.sleep(0.2)

    def _check_patience(self, deadline: float, patience_s: float, noticed_at: float) -> float:
        if time.monotonic() > deadline:
            raise PeerTimeout(
                f"No answer from the coordinator at {self._address} for {patience_s:g} seconds. Check that it is "
                "running, that the port is open, and that this key is from it; or allow more with --patience SECONDS."
            )
        if time.monotonic() - noticed_at < _NOTICE_SECONDS:
            return noticed_at
        self._notify(f"Waiting for the coordinator at {self._address}.")
        return time.monotonic()


def keeps_budget(setup: FederatedSetup, most_epsilon: float) -> bool:
    """Return whether the plan matches the settings, stays within budget, and covers all that a site sends."""
    plan, settings = setup.plan, setup.settings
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
