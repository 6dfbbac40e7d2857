"""The coordinator's sockets. They admit members, receive their messages and detect their loss."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import zmq

from paceline.cluster.admission import Admission, is_colocated, name_of
from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.membership import Membership, Peer, named
from paceline.errors import InputError, PacelineError
from paceline.trainer.executor import MembershipChanged
from paceline.trainer.folder import RunFolder, is_local, this_process
from paceline.trainer.setup import Setup
from paceline.trainer.trainer import Observer
from paceline.transport.message import Message
from paceline.transport.sockets import LOOK_SECONDS, Link, Listener, PeerTimeout, refusal, silence

NOTICE_SECONDS = 10.0
CLOSED = "is gone: it has died, or is frozen, or cannot be reached."

_PROCESS = ("pid", "host", "pid_namespace")
_COMPILING = " A first run also compiles, for about half a minute."
_GOODBYE_SECONDS, _RETURN_SECONDS = 5.0, 3.0
_LEAVE_SECONDS = 0.5  # A signal that is meant for the whole job may reach a member before it reaches the coordinator.
_CHECK_SECONDS = 2.0
_WAKING_SECONDS = 1.0  # After a pause of the whole job, heartbeat links need a moment to connect again.

log = logging.getLogger(__name__)


class MemberConnections:
    """A `MemberChannel`. Each member has one link for orders, and one for its heartbeats and status."""

    beat_s = 0.1

    def __init__(
        self,
        listener: Listener,
        setup: Setup,
        launch_config: LaunchConfig,
        tell: Observer,
        stopping: Callable[[], bool],
    ) -> None:
        self._stopping, self._leaving_since = stopping, dict[Peer, float]()
        self._listener, self._setup, self._tell, self._address = listener, setup, tell, launch_config.coordinator
        self._admission, self._folder = Admission(setup.settings, launch_config.typed), RunFolder(setup.folder)
        self.membership = Membership(setup.settings, self._announce, launch_config.restarts)
        self._heartbeat_links: dict[Peer, bytes] = {}
        self._foreign: set[Peer] = set()  # whose own launchers wait to hear how the job ends
        self._servers: dict[Peer, Link] = {}
        self._former: list[dict[str, Any]] = []  # the members that a lost coordinator had
        self._closings = listener.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._told_at = self._checked_at = self._suspicious_until = self._lenient_until = 0.0
        self._heard_at, self._is_successor = time.monotonic(), launch_config.life > 0
        self._is_spread, self._fixed_ranks = launch_config.spread, launch_config.fixed_ranks
        self._is_colocated = is_colocated(setup.settings, launch_config.typed)
        self._failed_to_join: dict[str, PacelineError] = {}

    def gather(self) -> None:
        """Wait until every expected member is ready, and report now and then who is missing."""
        admission, timeout_s = self._admission, self._setup.settings.start_timeout
        progress, moved_at, said_at = 0, time.monotonic(), time.monotonic()
        while missing := self._missing():
            self._raise_if_hopeless(missing)
            self.hear()
            if (now := sum(1 + bool(each.details) for each in self.membership.peers.values())) > progress:
                progress, moved_at = now, time.monotonic()
            elif time.monotonic() - moved_at >= timeout_s:
                refused = "".join(f"\nTurned away: {reason}" for reason in admission.turned_away)
                keyed = " A peer with another key file is not heard." * bool(self._listener.network.private_key)
                raise PeerTimeout(f"{silence(missing, timeout_s, 'start_timeout')}{keyed}{refused}")
            if time.monotonic() - said_at >= min(NOTICE_SECONDS, timeout_s / 2) and self._missing():
                said_at = time.monotonic()
                self.notice(f"Waiting at {self._listener.address} for {', '.join(self._missing())}.{_COMPILING}")
        self.membership.started = True
        self._record_processes()
        for peer in self.membership.peers.values():
            self._announce("join", named(peer))

    def regather(self) -> None:
        """Take over from a lost coordinator. Its members reconnect by themselves; those that do not count as lost."""
        self._former = [each for each in self._folder.processes() if each["role"] != "coordinator"]
        began = time.time()
        while any(map(self._may_call, self._former)) and time.time() < began + max(
            _RETURN_SECONDS, self._setup.settings.heartbeat_timeout
        ):
            self.hear()
        missing, self._former, self.membership.started = self._former, [], True
        self._record_processes()
        for each in missing:
            peer = Peer(b"", each["role"], each["index"], each["pid"], each, _remote_host(each))
            self.membership.lose(peer, CLOSED, began)

    def send(self, peer: Peer, message: Message) -> None:
        if message.kind == "halt":  # Its main thread may be waiting for a member that will never answer.
            self._listener.offer(self._heartbeat_links.get(peer, b"?"), message)
        if peer.role != "server":
            self._listener.send(peer.identity, message)
        elif not peer.gone:
            if peer not in self._servers:
                self._servers[peer] = Link(self._listener.network, peer.details["address"], peer.name)
            self._servers[peer].send(message)

    def hear(self) -> tuple[Peer, Message] | None:
        """Wait up to `beat_s` for a ready member's message. Record joins and losses, and raise a member's error."""
        self._keep_watch()
        servers = {link.socket: peer for peer, link in self._servers.items()}
        ready = zmq.select([self._listener.socket, self._closings, *servers], [], [], self.beat_s)[0]
        if self._closings in ready:
            self._closings.recv_multipart()
            self._suspicious_until = time.monotonic() + 1
        for peer in (servers[each] for each in ready if each in servers):
            if message := self._servers[peer].arrived():
                return peer, message
        if (arrival := self._listener.receive(0)) is None:
            return None
        sender, message = arrival
        if message.kind == "hello":
            self._listener.send(sender, self._admitted(sender, dict(message.fields)))
        elif message.kind == "here":
            self._note(message.get("heartbeat_link", str).encode(), message)
        elif message.kind == "output":
            self._tell("output", {"text": message.get("text", str), "is_error": message.get("is_error", bool)})
        elif message.kind == "failed":
            self._listener.offer(sender, Message("noted"))
            self._fail(self.membership.peers.get(message.get("identity", str).encode()), message)
        elif sender in self.membership.peers:
            return self.membership.peers[sender], message
        return None

    @contextmanager
    def line(self, peer: Peer) -> Iterator[Callable[[Message], Message]]:
        with closing(Link(self._listener.network, peer.details["address"], peer.name)) as link:

            def ask(question: Message) -> Message:
                link.send(question)
                for _ in range(round(link.network.timeout_s / LOOK_SECONDS) + 1):
                    with suppress(PeerTimeout):
                        return link.receive(LOOK_SECONDS)
                    if peer.gone:
                        raise MembershipChanged(f"{peer.name} is gone.")
                raise silence([peer.name], link.network.timeout_s)

            yield ask

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def release(self, peer: Peer) -> None:
        self._listener.offer(self._heartbeat_links.get(peer, b"?"), Message("released"))
        self._forget(peer)
        self.membership.release(peer)

    def dismiss(self, ending: Message) -> None:
        """Tell the members of other launchers how the job ended, and give them a moment to hear it."""
        heartbeat_links = [self._heartbeat_links[peer] for peer in self._foreign]
        waiting = {
            each for each in heartbeat_links if self._listener.reaches(each) and self._listener.offer(each, ending)
        }
        deadline = time.monotonic() + _GOODBYE_SECONDS
        while waiting and (arrival := self._listener.receive(deadline - time.monotonic())):
            waiting -= {arrival[0]} if arrival[1].kind == "goodbye" else set()

    def notice(self, text: str) -> None:
        log.info("%s", text)
        self._tell("notice", {"text": text})

    def report_partition(self, report: dict[str, Any]) -> None:
        if not self._is_successor:
            self._folder.record_event("partition", **report)
            self._tell("partition", report)

    def _may_call(self, process: dict[str, Any]) -> bool:
        return self._is_spread or not is_local(process) or Path(f"/proc/{process['pid']}").exists()

    def _missing(self) -> list[str]:
        ready = {(each.role, each.index) for each in self.membership.peers.values() if each.details}
        return [name_of(member) for member in self._admission.expected if member not in ready]

    def _raise_if_hopeless(self, missing: list[str]) -> None:
        """Under fixed ranks, end the job once all who can come are here, so that they all hear why it ends."""
        ranks = {name for name in missing if not (self._is_colocated and name.startswith("server"))}
        failures = [self._failed_to_join[name] for name in missing if name in self._failed_to_join]
        if self._fixed_ranks and failures and ranks <= self._failed_to_join.keys():
            raise failures[0]

    def _note_failure_to_join(self, name: str, error: PacelineError) -> None:
        if not self.membership.started and name in self._missing():
            self._failed_to_join[name] = error

    def _keep_watch(self) -> None:
        now, self._heard_at, before = time.monotonic(), time.monotonic(), self._heard_at
        if now - before > self._setup.settings.heartbeat_timeout / 2:
            self._lenient_until = now + _WAKING_SECONDS
        if now - self._told_at > 1:  # Lets the launcher tell a slow coordinator from a stuck one.
            self._told_at = now
            self._tell("alive", {})
        if now >= self._lenient_until and now - self._checked_at > (
            0.02 if now < self._suspicious_until else _CHECK_SECONDS
        ):
            self._check_heartbeat_links()
        for peer, since in list(self._leaving_since.items()):
            if now >= since + _LEAVE_SECONDS and not self._stopping():
                del self._leaving_since[peer]
                self.membership.leave(peer)

    def _check_heartbeat_links(self) -> None:
        self._checked_at = time.monotonic()
        for peer in [
            peer for peer, heartbeat_link in self._heartbeat_links.items() if not self._listener.reaches(heartbeat_link)
        ]:
            self._lose(peer, CLOSED)

    def _lose(self, peer: Peer, why: str) -> None:
        foreign = peer in self._foreign
        self._forget(peer)
        if self.membership.started and (peer.details or not foreign):
            self.membership.lose(peer, why, time.time())
        else:
            self.membership.peers.pop(peer.identity)
            self.notice(f"Refused {self._admission.noted(f'{peer.name}: {why}')}")

    def _forget(self, peer: Peer) -> None:
        self._heartbeat_links.pop(peer, None)
        self._leaving_since.pop(peer, None)
        self._foreign.discard(peer)
        if peer in self._servers:
            self._servers.pop(peer).close()

    def _fail(self, peer: Peer | None, report: Message) -> None:
        why, status = report.get("message", str), report.get("exit_status", int)
        if peer is None:
            return
        error = (InputError if status == InputError.exit_status else PacelineError)(f"{peer.name}: {why}")
        if peer.details and self.membership.started:
            raise error
        self._lose(peer, why)
        self._note_failure_to_join(peer.name, error)

    def _may_replace_the_lost(self, hello: dict[str, Any]) -> bool:
        """A scheduler may start a rank again before the heartbeats have shown that its last process is gone."""
        waited_s, patience_s = hello.get("waited"), self._setup.settings.heartbeat_timeout + 2 * _CHECK_SECONDS
        is_taken = (hello.get("role"), hello.get("index")) in self._admission.assigned.values()
        return is_taken and isinstance(waited_s, float) and waited_s < patience_s

    def _admitted(self, sender: bytes, hello: dict[str, Any]) -> Message:
        self._check_heartbeat_links()
        admission, membership, role = self._admission, self.membership, hello.get("role")
        admission.assigned = {each.identity: (each.role, each.index) for each in membership.peers.values()}
        if sender in membership.peers:
            hello["role"], hello["index"] = admission.assigned[sender]
        elif hello.get("guest") or hello.get("again"):
            if not membership.started and (hello.get("guest") or self._is_successor):
                return Message("wait")
            if hello.get("guest") or (role, hello.get("index")) in admission.assigned.values():
                role = "standby" if role == "worker" and not hello.get("guest") else role
                vacant = [
                    slot[1] for slot in membership.awaited.difference(admission.assigned.values()) if slot[0] == role
                ]
                index = min(vacant) if vacant and hello.get("again") else membership.free_index(str(role))
                hello["role"], hello["index"] = role, index
            if role not in ("worker", "standby", "server") or (role == "server" and not self._setup.settings.servers):
                return refusal("the job has no servers, as its workers hold all of the model. Join as a worker.")
            admission.expected += [(role, hello["index"])] * membership.started
        elif membership.started and self._may_replace_the_lost(hello):
            return Message("wait")
        if reason := admission.admit(sender, hello):
            self.notice(f"Refused {reason}")
            self._note_failure_to_join(reason.partition(": ")[0], InputError(reason))
            return refusal(reason.partition(": ")[2])
        role, index = admission.assigned[sender]
        membership.peers.setdefault(sender, Peer(sender, role, index))
        setup = self._setup.to_message()
        return Message("admitted", {"role": role, "index": index, "setup": setup.fields}, setup.arrays)

    def _note(self, heartbeat_link: bytes, here: Message) -> None:
        identity, details = here.get("identity", str).encode(), here.get("details", dict)
        process = here.get("process", dict)
        if (peer := self.membership.peers.get(identity)) is None:
            if not self._listener.reaches(heartbeat_link):  # It will call again once that is back.
                return
            peer = Peer(identity, here.get("role", str), here.get("index", int))
            former = [each for each in self._former if details and all(each[key] == process[key] for key in _PROCESS)]
            taken = any(each.name == peer.name for each in self.membership.peers.values())
            if taken or not (former or here.get("generation", int) == 0):  # What it holds is out of date.
                self._listener.offer(heartbeat_link, Message("replaced"))
                return
            if details and peer.role != "server" and not self._listener.reaches(identity):
                self._listener.offer(heartbeat_link, Message("call again"))  # Its link for orders is not back yet.
                return
            self._former = [each for each in self._former if each not in former]
            self.membership.peers[identity] = peer
        peer.pid, peer.remote_host, self._heartbeat_links[peer] = process["pid"], _remote_host(process), heartbeat_link
        self._foreign |= {peer} if here.get("foreign", bool) else set()
        if details and not peer.details:
            if reason := self._other_device(details):
                self._listener.offer(heartbeat_link, Message("error", {"message": reason, "exit_status": 2}))
                self._lose(peer, reason)
                return
            self.membership.join(peer, details)
        if here.get("leaving", bool) and peer.details and not peer.leaving:
            self._leaving_since.setdefault(peer, time.monotonic())

    def _other_device(self, details: dict[str, Any]) -> str | None:
        every = [details, *(each.details for each in self.membership.peers.values())]
        kinds = sorted({each["device"].partition(":")[0] for each in every if "device" in each})
        if not self._setup.settings.exact or len(kinds) < 2:
            return None
        reason = f"--exact needs one kind of device, but the workers have {' and '.join(kinds)}."
        if not self.membership.started:
            raise InputError(reason)
        return reason

    def _announce(self, event: str, details: dict[str, Any]) -> None:
        if not self.membership.started:
            return
        log.info("%s %s", event, json.dumps(details))
        self._record_processes()
        self._folder.record_event(event, **details)
        if event in ("loss", "restart", "leave"):
            self._tell(f"member {event}", details)

    def _record_processes(self) -> None:
        peers = sorted((each for each in self.membership.peers.values() if each.details), key=lambda each: each.name)
        listed = [
            {"role": each.role, "index": each.index} | {key: each.details[key] for key in (*_PROCESS, "address")}
            for each in peers
        ]
        self._folder.record_processes([this_process("coordinator", 0, self._address), *listed])


def _remote_host(process: dict[str, Any]) -> str | None:
    return None if is_local(process) else str(process["host"])
