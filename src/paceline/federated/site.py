"""A site. It holds a study against its own policy, trains on its local rows, and keeps its own privacy ledger."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from paceline.cluster import running_job
from paceline.config.sources import Given, build_as, read_values
from paceline.data.headers import listed
from paceline.errors import InputError, PacelineError
from paceline.federated.code_digest import code_digest
from paceline.federated.examples import ClientData, Examples, LocalData, describe
from paceline.federated.keyring import SiteKey
from paceline.federated.models import FederatedModel, shapes_of
from paceline.federated.policy import Policy
from paceline.federated.privacy import ledger
from paceline.federated.privacy.budget import SiteBudget
from paceline.federated.privacy.ledger import PrivacyLedger
from paceline.federated.privacy.preflight import check_private_model
from paceline.federated.responder import REQUESTS, Responder
from paceline.federated.rows import ClientRows
from paceline.federated.secure.client import Identity
from paceline.federated.sent_log import SentLog
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup, on_machine, plan_text
from paceline.federated.site_files import SiteFiles
from paceline.federated.site_link import SiteLink
from paceline.federated.site_results import keep_model
from paceline.federated.site_server import PORT, PROTOCOL, for_sites, study_digest
from paceline.federated.table_columns import is_named
from paceline.storage import write_json
from paceline.temporary import scratch_folder
from paceline.trainer.folder import RunFolder
from paceline.trainer.job_type import Notify
from paceline.transport.addresses import LOOPBACK, Address
from paceline.transport.message import Message

# By these a coordinator could give one column another's name, or single out a value. A policy leaves them to the site.
_OF_FILES = ("columns", "header", "separator", "missing")
_OWN_OPTIONS = ("data", "model", "rename", "bad_rows", "fine_tune", "decimal", "encoding", *_OF_FILES)
# What decides how the rows are read and described. If the study has other values than the offer, they are read again.
_OF_READING = ("privacy_unit", "epsilon", "secure_aggregation", "group", "weight", "task", "category_inputs")


def run_site(
    address: str,
    key_file: Path,
    options: Given,
    out: Path | None,
    notify: Notify,
    *,
    policy_file: Path | None = None,
    roster_file: Path | None = None,
    shares_figures: bool = False,
) -> dict[str, Any]:
    """Run a site until training ends. `out` keeps its ledger and its client state across restarts."""
    policy = (Policy.read(policy_file) if policy_file else Policy(share_figures=shares_figures)).with_flags(options)
    if shares_figures and not policy.share_figures:
        raise InputError(f"{policy_file} does not allow --share-figures. Leave it out, or set share_figures = true.")
    for option in ["--share-figures"] * shares_figures + ["--fine-tune"] * bool(options.get("fine_tune")):
        if not options.keys() & {"test", "valid"}:
            raise InputError(f"{option} needs rows to measure the model on. Add --test DATA.")
    key, endpoint = SiteKey.read(key_file, roster_file), Address.parse(address).over(Address(LOOPBACK, PORT)).endpoint
    folder = RunFolder((out or key_file.with_name(f"{key.name}-site")).absolute())
    with (
        running_job.running(None),
        scratch_folder() as spool,
        folder.claimed(),
        folder.logging_as("site", 0),
        key.network(FederatedSettings.timeout) as network,
    ):
        patience_s, log = options.get("start_timeout", FederatedSettings.start_timeout), SentLog(folder.path, address)
        link = SiteLink(endpoint, key, network, patience_s, log, notify)
        return Site(link, key, policy, options, folder.path, spool, notify).run()


@dataclass(frozen=True)
class _JoinedStudy:
    setup: FederatedSetup
    responder: Responder
    held_out: dict[str, Examples]
    ledger: PrivacyLedger | None


class Site:
    """`options` holds the site's command-line options: its data, how to read it, and perhaps a model and test rows."""

    def __init__(
        self, link: SiteLink, key: SiteKey, policy: Policy, options: Given, folder: Path, spool: Path, notify: Notify
    ) -> None:
        self._link, self._key, self._policy, self._options = link, key, policy, options
        self._folder, self._notify = folder, notify
        self._budget = (
            SiteBudget(Path(policy.budget_file), policy.max_epsilon, folder)
            if policy.budget_file and policy.max_epsilon
            else None
        )
        self._results: dict[str, Any] = {"site_test": None}
        self._said: set[str] = set()
        self._files = SiteFiles(options, policy, spool, self._say_once)

    def run(self) -> dict[str, Any]:
        """Take part until the run ends, and return its summary."""
        while (reply := self._take_part()).kind == "again":
            self._notify("The coordinator has restarted.")
        if reply.kind != "done":
            raise PacelineError(f"The coordinator has stopped: {reply.fields.get('message')!s:.1000}")
        write_json(self._folder / "summary.json", summary := {**reply.fields, **self._results})
        return summary

    def _take_part(self) -> Message:
        self._link.study, study = "", None
        offer = self._link.request(Message("hello", {"protocol": PROTOCOL}))
        settings = self._local_settings(offer.get("settings", dict))
        self._check_folder(settings, offer.fields.get("is_new") is True)
        self._check_offer(settings, offer.get("columns", list))
        data = self._files.training_rows(settings)
        told = self._description(data, settings)
        self._say_once("Asking to join. The study begins once the coordinator has all its sites.")
        request = self._link.request(Message("describe", {"told": told}))
        while request.kind == "study" or (study is not None and request.kind in REQUESTS):
            if study is None or request.kind == "study":
                if (study := self._open_study(request, data, settings)) is None:
                    return Message("again")
                request = self._link.request(Message("next"))
            else:
                request = self._link.request(self._reply(study, request))
        if study is None or request.kind != "model":
            return request
        ending = self._link.request(Message("farewell"))
        self._results = keep_model(study.setup, study.responder, request, study.held_out, self._folder, self._notify)
        return ending

    def _reply(self, study: _JoinedStudy, request: Message) -> Message:
        reply = study.responder.reply(request)
        if reply.kind == "withheld":
            self._notify(f"Warning: this site does not answer, as {reply.fields['reason']}.")
        elif request.kind == "task":
            spent = f"; epsilon {study.ledger.epsilon:.3f}" if study.ledger and study.ledger.spent else ""
            self._notify(f"Round {request.get('round', int)} is done{spent}.")
        return reply

    def _local_settings(self, offered: dict[str, Any]) -> FederatedSettings:
        """Check the coordinator's settings and add this site's. A site opens only files that its command names."""
        options, unused = self._options, _OF_FILES if self._policy.path else ()
        kept = {name: each for name, each in for_sites(offered).items() if name not in unused}
        settings = build_as(FederatedSettings, read_values(kept))
        if settings.has_own_model != ("model" in options):
            has = "a model of its own. Give its file with --model JOB.py"
            raise InputError(
                f"The coordinator's run has {'a built-in model. Leave --model out' if 'model' in options else has}."
            )
        own = {name: options[name] for name in _OWN_OPTIONS if name in options}
        own |= {name: (*getattr(settings, name), *options.get(name, ())) for name in ("ignore", "lacks")}
        if settings.task != "regression":
            own["classes"] = settings.classes or options.get("classes", ())
        settings = self._policy.applied_to(replace(settings, **own))
        return on_machine(replace(settings, device=options.get("device", "auto"), workers=0), options)

    def _check_offer(self, settings: FederatedSettings, columns: list[Any]) -> None:
        waived = (*self._options.get("ignore", ()), *self._options.get("lacks", ()))
        self._policy.check_columns([name for name in map(str, columns) if not is_named(name, waived)])
        if self._budget is not None and settings.epsilon is not None:
            self._budget.check(settings.epsilon)

    def _check_folder(self, settings: FederatedSettings, is_new: bool = False) -> None:
        """Another study's ledger would pass for this one's receipt, and vouch for a model that it never covered."""
        if not (self._folder / ledger.NAME).exists():
            return
        plan = (account := PrivacyLedger.open(self._folder)).plan
        is_same = (plan.unit, plan.epsilon_budget) == (settings.privacy_unit, settings.epsilon)
        if not is_same or (is_new and account.spent):
            raise InputError(
                f"{self._folder} holds the ledger of another run. Nothing of this site's rows was sent. Name a new "
                f"--out{'; the two budgets add up' * (settings.epsilon is not None)}."
            )

    def _description(self, data: ClientData, settings: FederatedSettings) -> dict[str, Any]:
        told = describe(data, settings)
        self._policy.check_rows(told["units"], "group" if settings.privacy_unit == "group" else "row")
        if settings.has_own_model:
            told |= {"shapes": shapes_of(settings), "code": code_digest(settings.model)}
        return told | {"shares": self._files.shared_splits(), "protocol": PROTOCOL}

    def _open_study(self, message: Message, data: ClientData, read_with: FederatedSettings) -> _JoinedStudy | None:
        """Check the study again, since the coordinator need not keep to its offer. Return None to start over."""
        settings = self._local_settings(message.get("settings", dict))
        if any(getattr(settings, name) != getattr(read_with, name) for name in _OF_READING):
            return None
        self._check_folder(settings)
        setup = FederatedSetup.from_description({**message.fields, "settings": {"job": "federated"}})
        features, index = setup.features, message.get("index", int)
        self._policy.check_classes(features.get("classes", ()))
        if features["names"][index] != self._key.name or len(features["names"]) != settings.clients:
            raise InputError("The coordinator's list of sites does not fit its settings. Nothing more was sent.")
        if isinstance(data, ClientRows):
            settings = self._files.with_lacking_columns(settings, data, features)
        setup = replace(setup, settings=settings, digest=study_digest(message.fields))
        held_out, identity = self._files.held_out(setup), self._identity(setup, index)
        examples = {split: Examples.of(rows, features, settings) for split, rows in held_out.items()}
        shared = LocalData(data, self._files.shared(held_out, setup, index))
        if not self._link.study:
            check_private_model(setup, data, self._say_once)
        account, model = self._open_ledger(setup), FederatedModel(settings, features)
        responder = Responder(setup, model, shared, identity, self._folder, self._warn, account)
        groups = responder.examples().groups  # This also finds a label that the study does not have.
        grouped = "" if groups is None else f" in {len(set(groups)):,} groups by {settings.group!r}"
        self._say_once(f"Joined as {self._key.name}, with {len(data):,} rows{grouped}.")
        if isinstance(data, ClientRows):
            self._files.warn_of_columns(data, held_out, setup)
        self._link.study, self._link.log.is_noised = setup.digest, settings.privacy_unit in ("row", "group")
        return _JoinedStudy(setup, responder, examples, account)

    def _identity(self, setup: FederatedSetup, index: int) -> Identity:
        names, known = setup.features["names"], self._key.roster
        if setup.settings.secure_aggregation and known is None:
            self._warn(
                "with no --roster, this site takes the coordinator's word for the other sites' keys. A coordinator "
                "that posed as those sites could unmask it."
            )
        elif setup.settings.secure_aggregation and known is not None:
            if strangers := [name for name in names if name not in known]:
                raise InputError(
                    f"The study has the sites {listed(strangers)}, which this site's roster lacks. Nothing more was "
                    "sent. Get the latest roster, and compare its fingerprint with the other sites."
                )
            self._say_once(f"The roster's fingerprint is {self._key.fingerprint}. It must be the same at every site.")
        peers = None if known is None else {number: known[name] for number, name in enumerate(names) if name in known}
        return Identity(index, len(names), self._key.signing_key, peers)

    def _open_ledger(self, setup: FederatedSetup) -> PrivacyLedger | None:
        """Open this site's ledger. The site recomputes the plan's cost instead of trusting the coordinator."""
        if (plan := setup.plan) is None and setup.settings.epsilon is None:
            return None
        if plan is None or not keeps_budget(setup, self._policy.most_epsilon):
            raise InputError("The coordinator's noise is too little for its budget. Nothing more was sent.")
        if plan.unit == "client" and self._budget is None:
            return None
        exists = (self._folder / ledger.NAME).exists()
        account = PrivacyLedger.open(self._folder) if exists else PrivacyLedger(self._folder, plan)
        if account.plan != plan:
            raise InputError(
                f"{self._folder} holds the ledger of another run. Name a new --out; the two budgets add up."
            )
        self._say_once(plan_text(plan))
        if self._budget is not None:
            total = self._budget.charge(plan.epsilon_budget, plan.delta, plan.unit)
            account.write()
            self._say_once(f"With this study, epsilon {total:g} of this site's {self._policy.max_epsilon:g} is taken.")
        for text in chain(*account.leaks()):
            self._warn(text)
        return account

    def _warn(self, text: str) -> None:
        self._say_once(f"Warning: {text}")

    def _say_once(self, text: str) -> None:
        """The study arrives anew once its columns are known, and after a restart of the coordinator."""
        if text not in self._said:
            self._said.add(text)
            self._notify(text)


def keeps_budget(setup: FederatedSetup, most_epsilon: float) -> bool:
    """Return whether the plan matches the settings, stays within budget, and covers all that a site sends."""
    plan, settings = setup.plan, setup.settings
    assert plan is not None
    return (
        (plan.unit, plan.delta, settings.buffers) == (settings.privacy_unit, settings.delta, "local")
        and (2 * plan.count_noise > plan.noise_multiplier or settings.clip.startswith("fixed"))
        and plan.epsilon_budget <= most_epsilon
        and plan.epsilon_after(plan.rounds) <= 1.001 * plan.epsilon_budget
    )
