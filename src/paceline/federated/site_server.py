"""The server that sites connect to. It only replies, so either side can restart, and sites need no open port.

A site sends "hello" and gets the settings. It sends "describe" and gets the setup, in a "study" message. It then gets
tasks and sends updates. At the end it gets the final model, and sends "farewell" to get the summary. That last request
shows that the model has arrived. The reply "again" tells a site to start over.
"""

import time
from collections.abc import Callable
from typing import Any

from paceline.errors import InputError
from paceline.federated.keyring import Keyring
from paceline.federated.rounds import Round
from paceline.federated.rows import class_mismatch, merged_columns
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.stopping import StopCheck, never_stop, stop_at_once
from paceline.trainer.folder import RunFolder
from paceline.transport.message import BadMessage, Message
from paceline.transport.sockets import Listener, PeerTimeout, refusal

PROTOCOL = 2  # Sites of the first release send no version.
HOLD_SECONDS = 2.0  # The longest that a request is held. Then the site is told to ask again.

_POLL_SECONDS, _NOTICE_SECONDS, _FAREWELL_SECONDS = 0.1, 10.0, 5.0
_HANDOVER_SECONDS = 60.0


class SiteServer:
    """A `ClientPool` of real sites. `shapes` are the tensor shapes of the user's model, which each site must match."""

    def __init__(
        self,
        listener: Listener,
        keyring: Keyring,
        settings: FederatedSettings,
        shapes: dict[str, Any] | None,
        folder: RunFolder,
        notify: Callable[[str], None],
    ) -> None:
        self._listener, self._keyring, self._settings, self._shapes = listener, keyring, settings, shapes
        self._folder, self._notify = folder, notify
        self.setup: FederatedSetup | None = None
        self._described: dict[str, dict[str, Any]] = {}
        self._reference: list[tuple[str, dict[str, Any]]] = []
        self._waiting: dict[str, tuple[bytes, Message, float]] = {}
        self._absent: set[str] = set()  # Sites that missed a round, and have been silent since.
        self._round: Round | None = None
        self._ending: Message | None = None

    def wait_for_sites(self, count: int, held_out: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
        """Wait for `count` sites, and return their descriptions in order of name.

        `held_out` describes the coordinator's own rows. Without it, the first site sets the columns.
        """
        self._reference = [("the coordinator", held_out)] if held_out else []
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
                    self._notify(f"Waiting at {self._listener.address} for {missing}.")
        return dict(sorted(self._described.items()))

    def collect(self, round: Round, check: StopCheck) -> None:
        assert self.setup is not None
        self._round, names, deadline = round, self.setup.features["names"], time.monotonic() + self._settings.deadline
        while time.monotonic() < deadline:
            pending = {names[each] for each in round.clients if each not in round.answered} & {*self._keyring.names()}
            if not pending or (pending <= self._absent and len(round.updates) >= self._settings.quorum):
                break
            check()
            self._serve()
        self._absent |= {names[each] for each in round.clients if each not in round.answered}
        self._round = None

    def finish(self, ending: Message, check: StopCheck = never_stop) -> None:
        """Send every site the last message. Its arrays, if it has any, are the final model."""
        handover_s = min(self._settings.deadline, _HANDOVER_SECONDS) if ending.arrays else 0
        self._ending, deadline = ending, time.monotonic() + _FAREWELL_SECONDS + handover_s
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
            return Message("settings", {"settings": _for_sites(self._settings.stored())})
        if request.kind == "describe":
            self._admit(name, request.get("told", dict))
        elif name not in self._described:
            return Message("again")  # This coordinator has restarted.
        elif request.kind in ("update", "withheld") and self._round is not None and self.setup is not None:
            self._round.add_update(self.setup.features["names"].index(name), request)
        return None

    def _reply(self, name: str, request: Message) -> Message | None:
        if self._ending is not None:
            if self._ending.arrays and request.kind not in ("describe", "farewell"):
                return Message("model", {}, self._ending.arrays)
            self._absent.add(name)
            return Message(self._ending.kind, self._ending.fields)
        if self.setup is None:
            return None
        index, described = self.setup.features["names"].index(name), self.setup.described()
        if request.kind == "describe":
            return Message("study", described | {"settings": _for_sites(described["settings"]), "index": index})
        if self._round is not None and index in self._round.clients and index not in self._round.answered:
            return self._round.task
        return None

    def _admit(self, name: str, info: dict[str, Any]) -> None:
        if self._settings.epsilon is not None and info.get("protocol") != PROTOCOL:
            raise InputError("its paceline is of another release, and privacy needs the same. Upgrade the older.")
        _check_description(info)
        for tensor in sorted((self._shapes or {}).keys() | (theirs := info.get("shapes") or {}).keys()):
            if (ours := (self._shapes or {}).get(tensor, "absent")) != theirs.get(tensor, "absent"):
                raise InputError(
                    f"its model's {tensor} is {theirs.get(tensor, 'absent')}, and the coordinator's {ours}. Give "
                    "all the same."
                )
        others = self._reference + [(other, each) for other, each in self._described.items() if other != name]
        if self.setup is not None:
            features = self.setup.features
            if name not in features["names"]:
                raise InputError("the run has begun without it. It can join the next.")
            if info["rows"] != (had := features["rows"][features["names"].index(name)]):
                raise InputError(
                    f"it has {info['rows']:,} rows, and had {had:,} when the run began. Give it the same ones."
                )
            others = [("the run", features)]
        if any(("columns" in each) != ("columns" in info) for _, each in others):
            raise InputError("some sites give DATA and others their job's own data. Give all the same.")
        if "columns" in info:
            merged_columns([(other, each["columns"], each["shape"]) for other, each in [*others, (name, info)]])
            class_mismatch(dict([*others, (name, info)]))
        if name not in self._described:
            self._folder.record_event("join", role="site", name=name, rows=info["rows"])
        if name not in self._described or self.setup is not None:
            self._notify(f"{name} has joined, with {info['rows']:,} rows.")
        self._described[name] = info


def _for_sites(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings without local paths, and without those that are resolved only after sites join."""
    kept = {
        name: value
        for name, value in settings.items()
        if name not in ("data", "valid", "test", "keys", "scaling", "listen")
        and (value or name not in ("batch", "clients", "per_round"))
    }
    return kept | ({"model": "JOB.py"} if kept["model"].endswith(".py") else {})


def _check_description(info: dict[str, Any]) -> None:
    try:
        valid = all(type(info[name]) is int and 0 <= info[name] < 2**53 for name in ("rows", "units"))
        valid &= isinstance(info.get("shapes") or {}, dict)
        if "columns" in info:
            valid &= set(info["columns"].values()) <= {"number", "category", "empty"} and type(info["label"]) is str
            valid &= all(type(each) is str for each in info["classes"]) and all(
                type(each) is int for each in info["shape"]
            )
            valid &= all(
                len(each) == 3 and all(abs(figure) < 1e100 for figure in each)
                for each in info.get("moments", {}).values()
            )
    except (KeyError, TypeError, AttributeError):
        valid = False
    if not valid:
        raise BadMessage("its description of its rows is malformed. Give it the same version of paceline.")
