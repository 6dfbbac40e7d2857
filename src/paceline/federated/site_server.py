"""The server that sites connect to. It only replies, so either side can restart, and sites need no open port.

A site sends "hello" and gets the settings. It sends "describe" and gets the setup, in a "study" message, which comes
again once the columns' statistics are known. It then gets requests and sends replies. At the end it gets the final
model, and sends "farewell" to get the summary. That last request shows that the model has arrived. The reply "again"
tells a site to start over.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from paceline.errors import InputError
from paceline.federated.code_digest import code_digest
from paceline.federated.column_types import TYPE, check_same_study
from paceline.federated.features import as_reference
from paceline.federated.keyring import Keyring
from paceline.federated.models import shapes_of
from paceline.federated.privacy import ledger
from paceline.federated.requests import Request
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.stopping import StopCheck, never_stop, stop_at_once
from paceline.storage import json_checksum
from paceline.trainer.folder import RunFolder
from paceline.transport.message import BadMessage, Message
from paceline.transport.sockets import Listener, PeerTimeout, refusal

PORT = 7745
PROTOCOL = 3
HOLD_SECONDS = 2.0  # The longest that a request is held. Then the site is told to ask again.

_POLL_SECONDS, _NOTICE_SECONDS, _FAREWELL_SECONDS = 0.1, 10.0, 5.0
_HANDOVER_SECONDS = 60.0
_OF_ONE_MACHINE = ("data", "valid", "test", "keys", "scaling", "listen", "from", "fine_tune", "holdout")
_OF_ONE_SITE = ("rename", "bad_rows")  # Skipping would let a coordinator count a site's rows by rules of its own.


class SiteServer:
    """A `ClientPool` of real sites.

    The `reference` names and describes the table that sites must match: a trained model's, or the coordinator's own
    rows. Without one, they are compared with each other.
    """

    def __init__(
        self,
        listener: Listener,
        keyring: Keyring,
        settings: FederatedSettings,
        reference: tuple[str, dict[str, Any]] | None,
        folder: RunFolder,
        notify: Callable[[str], None],
    ) -> None:
        self._listener, self._keyring, self._settings, self._reference = listener, keyring, settings, reference
        self._folder, self._notify, self._shapes = folder, notify, shapes_of(settings) or {}
        self._code = code_digest(settings.model) if settings.has_own_model and settings.compare_code else None
        self._setup: FederatedSetup | None = None
        self._study: dict[str, Any] = {}
        self._described: dict[str, dict[str, Any]] = {}
        self._waiting: dict[str, tuple[bytes, Message, float]] = {}
        self._absent: set[str] = set()  # Sites that missed a request, and have been silent since.
        self._request: Request | None = None
        self._ending: Message | None = None
        self._final: Message | None = None

    def publish(self, setup: FederatedSetup) -> FederatedSetup:
        """Make this the study that sites get. Return it with the digest that they will work out."""
        self._study = setup.described() | {"settings": for_sites(setup.settings.stored())}
        self._setup = replace(setup, digest=study_digest(self._study))
        if "columns" in setup.features:
            self._reference = "the run", as_reference(setup.features)
        return self._setup

    def wait_for_sites(self, count: int) -> dict[str, dict[str, Any]]:
        """Wait for `count` sites, and return their descriptions in order of name."""
        joined_at = noticed_at = time.monotonic()
        with stop_at_once("No round has begun. The same command starts again.") as check:
            while (known := len(self._described)) < count:
                check()
                self._serve()
                now = time.monotonic()
                missing = ", ".join(name for name in self._keyring.names() if name not in self._described)
                joined_at = now if len(self._described) > known else joined_at
                if now - joined_at > self._settings.start_timeout:
                    raise PeerTimeout(
                        f"{known} of {count} sites have joined, and no other for {self._settings.start_timeout:g} "
                        f"seconds. Start {missing}; or lower --clients, or allow more with --set start_timeout=SECONDS."
                    )
                if now - noticed_at > _NOTICE_SECONDS:
                    noticed_at = now
                    self._notify(
                        f"Waiting at {self._listener.address} for {missing}. {known} of {count} sites have joined. To "
                        "start with fewer, give --clients."
                    )
        return dict(sorted(self._described.items()))

    def collect(self, request: Request, check: StopCheck) -> None:
        assert self._setup is not None
        names, deadline = self._setup.features["names"], time.monotonic() + self._settings.deadline
        self._request = request
        while time.monotonic() < deadline:
            pending = {names[each] for each in request.clients if each not in request.answered}
            pending &= {*self._keyring.names()}
            if not pending or (pending <= self._absent and (request.has_enough() or request.is_optional)):
                break
            check()
            self._serve()
        self._absent |= {names[each] for each in request.clients if each not in request.answered}
        self._request = None

    def finish(self, ending: Message, final: Message | None = None, check: StopCheck = never_stop) -> None:
        """Send every site the `final` model, if there is one, and then the last message."""
        handover_s = min(self._settings.deadline, _HANDOVER_SECONDS) if final else 0
        self._ending, self._final, deadline = ending, final, time.monotonic() + _FAREWELL_SECONDS + handover_s
        while self._described.keys() - self._absent and time.monotonic() < deadline:
            check()
            self._serve()

    def _serve(self) -> None:
        for name, (peer, request, since) in list(self._waiting.items()):
            if (reply := self._reply(name, request)) or time.monotonic() - since > HOLD_SECONDS:
                self._listener.offer(peer, reply or Message("wait"))
                del self._waiting[name]
        if (arrival := self._listener.receive(_POLL_SECONDS)) is not None:
            peer, request = arrival
            name = str(request.fields.get("site"))
            try:
                if not self._keyring.admits(name, str(request.fields.get("proof"))):
                    raise InputError("its key is unknown or revoked. Ask the coordinator for a new one.")
                self._absent.discard(name)
                if reply := self._handle(name, request):
                    self._listener.offer(peer, reply)
                else:
                    self._waiting[name] = peer, request, time.monotonic()
            except (InputError, BadMessage) as error:
                self._notify(f"Refused {name!r:.70}: {error}")
                self._listener.offer(peer, refusal(error))

    def _handle(self, name: str, request: Message) -> Message | None:
        if request.kind == "hello":
            if request.fields.get("protocol") != PROTOCOL:
                raise InputError("its paceline is of another release, and a study needs the same. Upgrade the older.")
            return Message("settings", self._offer())
        if request.kind == "describe":
            self._admit(name, request.get("told", dict))
        elif name not in self._described:
            return Message("again")  # This coordinator has restarted.
        elif "attempt" in request.fields and self._request is not None and self._setup is not None:
            self._request.add_reply(self._setup.features["names"].index(name), request)
        return None

    def _offer(self) -> dict[str, Any]:
        """Return all that is known of the study, so that a site can refuse it before it tells anything."""
        settings, table = for_sites(self._settings.stored()), self._reference[1] if self._reference else {}
        columns = [name for name, each in table.get("columns", {}).items() if each != "ignored"]
        settings |= {"label": table["label"]} if columns else {}
        return {"settings": settings, "columns": columns, "is_new": not (self._folder.path / ledger.NAME).exists()}

    def _reply(self, name: str, request: Message) -> Message | None:
        if self._setup is not None and (self._ending is None or self._final is not None):
            index, asked = self._setup.features["names"].index(name), self._request
            if request.fields.get("study") != self._setup.digest:
                return Message("study", self._study | {"index": index})
            if asked is not None and index in asked.clients and index not in asked.answered:
                return asked.task_for(index)
        if self._final is not None and request.kind != "farewell":
            return self._final
        if self._ending is not None:
            self._absent.add(name)
        return self._ending

    def _admit(self, name: str, info: dict[str, Any]) -> None:
        _check_description(info)
        self._check_model(info)
        others = {other: each for other, each in self._described.items() if other != name}
        has_tables = {"columns" in each for each in others.values()} | ({True} if self._reference else set())
        if self._setup is not None:
            features, others = self._setup.features, {}
            has_tables = {"columns" in features}
            if name not in features["names"]:
                raise InputError("the run has begun without it. It can join the next.")
            if info["rows"] != (had := features["rows"][features["names"].index(name)]):
                raise InputError(
                    f"it has {info['rows']:,} rows, and had {had:,} when the run began. Give it the same ones."
                )
        if has_tables - {"columns" in info}:
            raise InputError("some sites give DATA and others their job's own data. Give all the same.")
        if "columns" in info:
            check_same_study(others | {name: info}, self._reference)
        if name not in self._described:
            self._folder.record_event("join", role="site", name=name, rows=info["rows"])
        if name not in self._described or self._setup is not None:
            self._notify(f"{name} has joined, with {info['rows']:,} rows.")
        self._described[name] = info

    def _check_model(self, info: dict[str, Any]) -> None:
        for tensor in sorted(self._shapes.keys() | (theirs := info.get("shapes") or {}).keys()):
            if (ours := self._shapes.get(tensor, "absent")) != theirs.get(tensor, "absent"):
                raise InputError(
                    f"its model's {tensor} is {theirs.get(tensor, 'absent')}, and the coordinator's {ours}. Give "
                    "all the same."
                )
        if self._code is not None and info.get("code") != self._code:
            raise InputError(
                f"its job's code has the digest {info.get('code')!s:.16}, and the coordinator's {self._code}. Give all "
                "the same files. If they differ only in loading rows, give the coordinator --set compare_code=off."
            )


def for_sites(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings without those of one machine's files, and without those that are not resolved yet."""
    kept = {
        name: value
        for name, value in settings.items()
        if name in FederatedSettings.declared()
        and name not in _OF_ONE_MACHINE + _OF_ONE_SITE
        and (value or name != "batch")
    }
    return kept | {"job": "federated"} | ({"model": "JOB.py"} if str(kept.get("model")).endswith(".py") else {})


def study_digest(study: Mapping[str, Any]) -> str:
    return json_checksum({name: each for name, each in study.items() if name != "index"})[:32]


def _check_description(info: dict[str, Any]) -> None:
    try:
        valid = all(type(info[name]) is int and 0 <= info[name] < 2**53 for name in ("rows", "units"))
        valid &= isinstance(info.get("shapes") or {}, dict) and type(info["shares"]) is list
        if "columns" in info:
            valid &= all(map(TYPE.fullmatch, info["columns"].values())) and type(info["label"]) is str
            valid &= all(type(each) is str for each in [*info["classes"], *info.get("verbatim", ())])
            valid &= all(type(each) is int for each in info["shape"])
    except (KeyError, TypeError, AttributeError):
        valid = False
    if not valid:
        raise BadMessage("its description of its rows is malformed. Give it the same version of paceline.")
