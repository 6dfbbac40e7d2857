"""The coordinator's one port. Sites ask and it answers, so either side can restart, and no site need be reachable.

A site says hello and gets the settings; describes its rows and gets the study; then asks for tasks, and sends updates.
It gets the final model, and says farewell for the summary, so the port stays open until the model has arrived.
"""

import time
from collections.abc import Callable
from typing import Any

from paceline.errors import InputError
from paceline.federated.keyring import Keyring
from paceline.federated.rounds import Round
from paceline.federated.rows import merged_columns, unlike_classes
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.stopping import Check, at_once, go_on
from paceline.trainer.folder import RunFolder
from paceline.transport.message import BadMessage, Message
from paceline.transport.sockets import Listener, PeerTimeout, refusal

PROTOCOL = 2  # A site of the first release tells none.
HOLD_SECONDS = 2.0  # Then a site that is waiting is told to ask again.

_LOOK_SECONDS, _NOTICE_SECONDS, _FAREWELL_SECONDS = 0.1, 10.0, 5.0
_HANDOVER_SECONDS = 60.0


class SiteServer:
    """A `ClientPool`. `shapes` are those of the user's model, which each site must have too."""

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
        self.study: FederatedSetup | None = None
        self._described: dict[str, dict[str, Any]] = {}
        self._reference: list[tuple[str, dict[str, Any]]] = []
        self._waiting: dict[str, tuple[bytes, Message, float]] = {}
        self._absent: set[str] = set()  # It missed a round, and has not been heard from since.
        self._round: Round | None = None
        self._ending: Message | None = None

    def gather(self, count: int, held_out: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
        """Return what each site has told of its rows, in order of name.

        `held_out` describes the coordinator's own rows. Without it, the first site sets the columns.
        """
        self._reference = [("the coordinator", held_out)] if held_out else []
        came_at = said_at = time.monotonic()
        with at_once("No round has begun. The same command starts again.") as check:
            while (known := len(self._described)) < count:
                check()
                self._serve()
                now = time.monotonic()
                missing = ", ".join(name for name in self._keyring.names() if name not in self._described)
                came_at = now if len(self._described) > known else came_at
                if now - came_at > self._settings.start_timeout:
                    raise PeerTimeout(
                        f"{known} of {count} sites have joined, and no other for {self._settings.start_timeout:g} "
                        f"seconds. Start {missing}; or lower --clients, or allow more with --set start_timeout=SECONDS."
                    )
                if now - said_at > _NOTICE_SECONDS:
                    said_at = now
                    self._notify(f"Waiting at {self._listener.address} for {missing}.")
        return dict(sorted(self._described.items()))

    def collect(self, round: Round, check: Check) -> None:
        assert self.study is not None
        self._round, names, deadline = round, self.study.features["names"], time.monotonic() + self._settings.deadline
        while time.monotonic() < deadline:
            owing = {names[each] for each in round.clients if each not in round.answered}.intersection(
                self._keyring.names()
            )
            if not owing or (owing <= self._absent and len(round.updates) >= self._settings.quorum):
                break
            check()
            self._serve()
        self._absent |= {names[each] for each in round.clients if each not in round.answered}
        self._round = None

    def dismiss(self, ending: Message, check: Check = go_on) -> None:
        """The ending's arrays, if it has any, are the final model."""
        handover_s = min(self._settings.deadline, _HANDOVER_SECONDS) if ending.arrays else 0
        self._ending, deadline = ending, time.monotonic() + _FAREWELL_SECONDS + handover_s
        while self._described.keys() - self._absent and time.monotonic() < deadline:
            check()
            self._serve()

    def _serve(self) -> None:
        for name, (peer, question, since) in list(self._waiting.items()):
            if (reply := self._reply(name, question)) or time.monotonic() - since > HOLD_SECONDS:
                self._listener.offer(peer, reply or Message("wait"))
                del self._waiting[name]
        if (arrival := self._listener.receive(_LOOK_SECONDS)) is not None:
            peer, question = arrival
            name = str(question.fields.get("site"))
            try:
                if not self._keyring.admits(name, str(question.fields.get("proof"))):
                    raise InputError("its key is unknown or revoked. Ask the coordinator for a new one.")
                self._absent.discard(name)
                if reply := self._taken(name, question):
                    self._listener.offer(peer, reply)
                else:
                    self._waiting[name] = peer, question, time.monotonic()
            except (InputError, BadMessage) as error:
                self._notify(f"Refused {name!r:.70}: {error}")
                self._listener.offer(peer, refusal(error))

    def _taken(self, name: str, question: Message) -> Message | None:
        if question.kind == "hello":
            return Message("settings", {"settings": _for_sites(self._settings.stored())})
        if question.kind == "describe":
            self._admit(name, question.get("told", dict))
        elif name not in self._described:
            return Message("again")  # This coordinator has restarted.
        elif question.kind in ("update", "withheld") and self._round is not None and self.study is not None:
            self._round.take(self.study.features["names"].index(name), question)
        return None

    def _reply(self, name: str, question: Message) -> Message | None:
        if self._ending is not None:
            if self._ending.arrays and question.kind not in ("describe", "farewell"):
                return Message("model", {}, self._ending.arrays)
            self._absent.add(name)
            return Message(self._ending.kind, self._ending.fields)
        if self.study is None:
            return None
        index, described = self.study.features["names"].index(name), self.study.described()
        if question.kind == "describe":
            return Message("study", described | {"settings": _for_sites(described["settings"]), "index": index})
        if self._round is not None and index in self._round.clients and index not in self._round.answered:
            return self._round.task
        return None

    def _admit(self, name: str, told: dict[str, Any]) -> None:
        if self._settings.epsilon is not None and told.get("protocol") != PROTOCOL:
            raise InputError("its paceline is of another release, and privacy needs the same. Upgrade the older.")
        _check_description(told)
        for tensor in sorted((self._shapes or {}).keys() | (theirs := told.get("shapes") or {}).keys()):
            if (ours := (self._shapes or {}).get(tensor, "absent")) != theirs.get(tensor, "absent"):
                raise InputError(
                    f"its model's {tensor} is {theirs.get(tensor, 'absent')}, and the coordinator's {ours}. Give "
                    "all the same."
                )
        others = self._reference + [(other, each) for other, each in self._described.items() if other != name]
        if self.study is not None:
            features = self.study.features
            if name not in features["names"]:
                raise InputError("the study has begun without it. It can join the next.")
            if told["rows"] != (had := features["rows"][features["names"].index(name)]):
                raise InputError(
                    f"it has {told['rows']:,} rows, and had {had:,} when the study began. Give it the same ones."
                )
            others = [("the study", features)]
        if any(("columns" in each) != ("columns" in told) for _, each in others):
            raise InputError("some sites give DATA and others their job's own data. Give all the same.")
        if "columns" in told:
            merged_columns([(other, each["columns"], each["shape"]) for other, each in [*others, (name, told)]])
            unlike_classes(dict([*others, (name, told)]))
        if name not in self._described:
            self._folder.record_event("join", role="site", name=name, rows=told["rows"])
        if name not in self._described or self.study is not None:
            self._notify(f"{name} has joined, with {told['rows']:,} rows.")
        self._described[name] = told


def _for_sites(settings: dict[str, Any]) -> dict[str, Any]:
    """Without this machine's paths, or what is not settled until the sites have joined."""
    kept = {
        name: value
        for name, value in settings.items()
        if name not in ("data", "valid", "test", "keys", "scaling", "listen")
        and (value or name not in ("batch", "clients", "per_round"))
    }
    return kept | ({"model": "JOB.py"} if kept["model"].endswith(".py") else {})


def _check_description(told: dict[str, Any]) -> None:
    try:
        sound = all(type(told[name]) is int and 0 <= told[name] < 2**53 for name in ("rows", "units"))
        sound &= isinstance(told.get("shapes") or {}, dict)
        if "columns" in told:
            sound &= set(told["columns"].values()) <= {"number", "category", "empty"} and type(told["label"]) is str
            sound &= all(type(each) is str for each in told["classes"]) and all(
                type(each) is int for each in told["shape"]
            )
            sound &= all(
                len(each) == 3 and all(abs(figure) < 1e100 for figure in each)
                for each in told.get("moments", {}).values()
            )
    except (KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise BadMessage("its description of its rows is malformed. Give it the same version of paceline.")
