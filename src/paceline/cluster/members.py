"""The coordinator's listener: letting members in, hearing from them, and telling them that the job is over."""

import logging
import time
from typing import Any

from paceline.cluster.admission import Admission, name_of
from paceline.cluster.sites import Member
from paceline.errors import InputError, PacelineError
from paceline.training.driver import Observer
from paceline.training.setup import Setup
from paceline.wire.message import Message
from paceline.wire.sockets import Listener, Silent, refusal, silence

NOTICE_SECONDS = 10.0

_LOOK_SECONDS = 0.5
_GOODBYE_SECONDS = 5.0

log = logging.getLogger(__name__)


class Members:
    def __init__(self, listener: Listener, setup: Setup, typed: dict[str, Any], tell: Observer) -> None:
        self.listener, self._setup, self._tell = listener, setup, tell
        self._admission = Admission(setup.settings, typed)
        self._lifelines: dict[bytes, Member] = {}  # Of members that another launcher started.
        self._started, self._told_at = False, 0.0
        self.workers: list[bytes] = []

    def gather(self) -> dict[Member, dict[str, Any]]:
        """Wait until all are ready, saying now and then who is not, and return what each has told."""
        admission, timeout_s = self._admission, self._setup.settings.start_timeout
        progress, moved_at, said_at = (0, 0), time.monotonic(), time.monotonic()
        while missing := admission.missing():
            if arrival := self.hear(min(_LOOK_SECONDS, timeout_s)):
                peer, message = arrival
                if message.kind == "ready":
                    admission.ready[admission.seated[peer]] = dict(message.fields)
                    log.info("%s joined", name_of(admission.seated[peer]))
            else:
                self.check_lifelines()
            if (now := (len(admission.seated), len(admission.ready))) > progress:
                progress, moved_at = now, time.monotonic()
            elif time.monotonic() - moved_at >= timeout_s:
                refused = "".join(f"\nTurned away: {reason}" for reason in admission.turned_away)
                keyed = " A peer with another key file is not heard." * bool(self.listener.network.private_key)
                raise Silent(f"{silence(missing, timeout_s, 'start_timeout')}{keyed}{refused}")
            if time.monotonic() - said_at >= min(NOTICE_SECONDS, timeout_s / 2) and admission.missing():
                said_at = time.monotonic()
                self._notice(f"Waiting at {self.listener.address} for {', '.join(admission.missing())}.")
        self._started = True
        peers = {member: peer for peer, member in admission.seated.items()}
        self.workers = [peers["worker", index] for index in range(self._setup.settings.workers)]
        return dict(sorted(admission.ready.items()))

    def hear(self, timeout_s: float) -> tuple[bytes, Message] | None:
        """Return a member's message, or None. Newcomers are dealt with here, and a member's failure is raised."""
        if (arrival := self.listener.receive(timeout_s)) is None:
            return None
        peer, message = arrival
        self.alive()
        if message.kind == "hello":
            if reason := self._admission.admit(peer, message.fields):
                self._notice(f"Refused {reason}")
            self.listener.send(peer, refusal(reason.partition(": ")[2]) if reason else self._setup.to_message())
        elif message.kind in ("lifeline", "failed"):
            member = message.get("role", str), message.get("index", int)
            self.listener.offer(peer, Message("noted"))
            if message.kind == "failed":
                self._lose(member, message.get("message", str), message.get("exit_status", int))
            elif member in self._admission.seated.values():
                self._lifelines[peer] = member
        elif peer in self._admission.seated:
            return arrival
        return None

    def alive(self) -> None:
        """Let the launcher know slow from stuck."""
        if time.monotonic() - self._told_at > 1:
            self._told_at = time.monotonic()
            self._tell("alive", {})

    def check_lifelines(self) -> None:
        for peer, member in list(self._lifelines.items()):
            if not self.listener.reaches(peer):
                self._lose(member, "its connection has closed, so it was stopped or its machine is lost.", 1)

    def dismiss(self, ending: Message) -> None:
        """Tell the members of other launchers how the job ended, and give them a moment to hear it."""
        waiting = {
            peer for peer in self._lifelines if self.listener.reaches(peer) and self.listener.offer(peer, ending)
        }
        deadline = time.monotonic() + _GOODBYE_SECONDS
        while waiting and (arrival := self.listener.receive(deadline - time.monotonic())):
            waiting.discard(arrival[0])

    def _lose(self, member: Member, why: str, exit_status: int) -> None:
        self._lifelines = {peer: each for peer, each in self._lifelines.items() if each != member}
        if self._started:
            raise (InputError if exit_status == InputError.exit_status else PacelineError)(f"{name_of(member)}: {why}")
        self._notice(f"Refused {self._admission.unseat(member, why)}")

    def _notice(self, text: str) -> None:
        log.info("%s", text)
        self._tell("notice", {"text": text})
