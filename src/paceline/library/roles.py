"""The main functions of a library cluster's coordinator and servers. They run until their launcher ends them."""

import gc
import logging
import math
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NoReturn

import zmq
from zmq.utils.monitor import recv_monitor_message

from paceline import __version__
from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.membership import Membership, Peer
from paceline.cluster.process import ProcessInfo
from paceline.config.schema import Settings
from paceline.embedding.shards import LOGICAL_SHARDS
from paceline.errors import PacelineError
from paceline.library.guests import GUEST_PID, Lease
from paceline.library.recovery import TableCopies
from paceline.library.registry import Registry
from paceline.library.server import TableServer, layout_for
from paceline.ps.files import CheckpointFiles
from paceline.ps.host import ShardHost
from paceline.ps.transfers import ServerLinks
from paceline.trainer.executor import MembershipChanged
from paceline.trainer.folder import this_process
from paceline.trainer.trainer import Observer
from paceline.transport.addresses import Address, advertised
from paceline.transport.message import BadMessage, Message
from paceline.transport.sockets import IDLE_SECONDS, Link, Listener, Network, refusal

log = logging.getLogger(__name__)


def play(place: ProcessInfo, told: Message, tell: Observer, resources: ExitStack) -> NoReturn:
    config = LaunchConfig.from_message(told)
    if not config.guest:  # A guest's output is its user's terminal.
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    timeout_s = config.typed.get("timeout", Settings.timeout)
    network = resources.enter_context(Network(config.token, timeout_s, secret=config.secret))
    listener = Listener(network, config.listen)
    if place.role == "coordinator":
        _coordinate(listener, config.typed["servers"], config.typed["replicas"], tell)
    outbox = ServerLinks(network)
    TableServer(outbox, 0, 1).warm_up()
    gc.freeze()
    host = ShardHost(partial(TableServer, outbox), layout_for, CheckpointFiles([]), outbox)
    address = advertised(listener.address, Address.parse(config.advertise))
    lease = Lease(network, config, address, tell) if config.guest else None
    if lease is None:
        coordinator = Link(network, config.coordinator, "coordinator 0")
        coordinator.send(Message("hello", this_process(place.role, place.number, address)))
    log.info("server %d listens on %s", place.number, listener.address)
    while True:
        if arrival := listener.receive(IDLE_SECONDS):
            if lease and not lease.is_valid() and "client" in arrival[1].fields:
                continue  # The client will send it again, to whichever server then has the shard.
            for peer, reply in host.handle(*arrival):
                listener.offer(peer, reply)  # A client that has stopped reading must not stop the others.


def _coordinate(listener: Listener, servers: int, replicas: int, tell: Observer) -> NoReturn:
    # The launcher restarts lost servers, and counts the restarts.
    membership = Membership(Settings(replicas=replicas, max_restarts=sys.maxsize), partial(log.info, "%s %s"))
    timeout_s = max(listener.network.timeout_s, Settings.timeout)
    lease_s = Settings.heartbeat_timeout if replicas > 1 else timeout_s  # With no replica, waiting is all that helps.
    channel = CoordinatorSockets(listener, membership, registry := Registry(), lease_s)
    dispatcher = Dispatcher(channel, timeout_s)
    copies = TableCopies(membership, dispatcher, replicas, registry)
    while sum(each.pid != GUEST_PID for each in membership.present("server")) < servers:
        channel.hear()
    while True:
        with suppress(MembershipChanged):
            if not copies.regroup():
                break
            channel.note_holders({server for server, _ in copies.placement.copies()})
            pids = [[each.pid for each in holders] for holders in copies.placement.holders]
            tell("serving", {"holders": pids})
            while not (membership.broken or membership.changed):
                channel.hear()
    guests = {each.name for each, _ in copies.placement.copies() if each.gone and each.pid == GUEST_PID}
    tell("tables lost", {"guests": sorted(guests)})
    while True:
        channel.hear()


@dataclass
class _Guest:
    peer: Peer
    details: dict[str, Any]
    is_reached: bool = False  # The coordinator's link to it has connected.
    is_serving: bool = False
    silent_s: float = 0.0


class CoordinatorSockets:
    """An `OrderChannel` that also answers the clients.

    A server counts as lost when its connection closes, and a guest also when it has not renewed its lease in `lease_s`.
    """

    beat_s = 0.1

    def __init__(self, listener: Listener, membership: Membership, registry: Registry, lease_s: float) -> None:
        self._listener, self.membership, self._registry = listener, membership, registry
        self._lease_s, self._counted_at = lease_s, time.monotonic()
        self._guests: dict[bytes, _Guest] = {}
        self._links: dict[Peer, Link] = {}
        self._peers: dict[object, Peer] = {}  # by its link's socket, and by the socket of that link's events
        self._poller = zmq.Poller()
        self._poller.register(listener.socket, zmq.POLLIN)

    def send(self, peer: Peer, message: Message) -> None:
        if not peer.gone:
            self._links[peer].send(message)

    def hear(self) -> tuple[Peer, Message] | None:
        if self._drop_silent_guests():
            return None
        deadline = time.monotonic() + self.beat_s
        while (left_s := deadline - time.monotonic()) > 0:
            for socket, _ in self._poller.poll(math.ceil(1000 * left_s)):
                if socket is self._listener.socket:
                    self._receive()
                elif (peer := self._peers.get(socket)) is None:
                    continue
                elif socket is not self._links[peer].socket:
                    if recv_monitor_message(socket)["event"] == zmq.EVENT_DISCONNECTED:
                        self._lose(peer)
                        return None
                    if peer.identity in self._guests:
                        self._guests[peer.identity].is_reached = True
                elif message := self._links[peer].arrived():
                    return peer, message
        return None

    def note_holders(self, holders: set[Peer]) -> None:
        """After a regroup, release the guests that have handed their shards over."""
        for guest in list(self._guests.values()):
            guest.is_serving = guest.peer in holders
            if guest.peer.leaving and not guest.is_serving:
                guest.peer.retired = True
                self._lose(guest.peer)

    def _receive(self) -> None:
        if (arrival := self._listener.receive(0)) is None:
            return
        sender, message = arrival
        if message.kind == "hello":
            with suppress(BadMessage):
                self._admit(Peer(sender, "server", message.get("index", int), message.get("pid", int)), message)
        elif message.kind == "apply":
            try:
                self._listener.offer(sender, self._admit_guest(sender, message))
            except PacelineError as error:
                self._listener.offer(sender, refusal(error))
        elif message.kind == "renew":
            self._listener.offer(sender, self._renew(sender, message.fields.get("leaving") is True))
        else:
            for asker, reply in self._registry.handle(sender, message, time.monotonic()):
                self._listener.offer(asker, reply)

    def _admit(self, peer: Peer, hello: Message) -> None:
        address = hello.get("address", str)
        for replaced in [each for each in self._links if each.index == peer.index]:  # It died before it was reached.
            self._lose(replaced)
        self._connect(peer, address)
        self.membership.join(peer, dict(hello.fields))

    def _admit_guest(self, sender: bytes, application: Message) -> Message:
        """Connect to a guest. It becomes a member only once it is reached, so a wrong address pauses no client."""
        version, address = application.get("version", str), application.get("address", str)
        if version != __version__:
            return refusal(f"its version of paceline is {version:.40}, and the coordinator's {__version__}.")
        if len(self._links) >= LOGICAL_SHARDS:
            return refusal(f"a cluster has at most {LOGICAL_SHARDS} servers.")
        if sender in self._guests or any(each.details.get("address") == address for each in self._links):
            return refusal(f"the cluster already has a server at {address}. Change --listen or --advertise.")
        # The lower numbers are those of the servers that the cluster's own launcher may start.
        taken = {each.index for each in self._links}
        peer = Peer(sender, "server", next(each for each in count(LOGICAL_SHARDS) if each not in taken), GUEST_PID)
        guest = _Guest(peer, {"address": address, "host": application.get("host", str)})
        self._connect(peer, address)
        self._guests[sender] = guest
        return Message("admitted", {"index": peer.index, "lease_s": self._lease_s})

    def _renew(self, sender: bytes, is_leaving: bool) -> Message:
        if (guest := self._guests.get(sender)) is None:
            return Message("dropped")
        if guest.is_reached:
            guest.silent_s = 0.0
            if not guest.peer.details:
                self.membership.join(guest.peer, guest.details)
            if is_leaving and not guest.peer.leaving:
                guest.peer.leaving = self.membership.changed = True
        return Message("renewed", {"serving": guest.is_serving})

    def _drop_silent_guests(self) -> bool:
        # A long gap means that this process was suspended, which is no fault of theirs.
        now = time.monotonic()
        passed_s, self._counted_at = min(now - self._counted_at, 2 * self.beat_s), now
        silent = []
        for guest in self._guests.values():
            guest.silent_s += passed_s
            if guest.silent_s > (self._lease_s if guest.peer.details else Settings.heartbeat_timeout):
                silent.append(guest.peer)
        for peer in silent:
            self._lose(peer)
        return bool(silent)

    def _connect(self, peer: Peer, address: str) -> None:
        self._links[peer] = link = Link(self._listener.network, address, peer.name, watched=True)
        for socket in (link.socket, link.events):
            self._peers[socket] = peer
            self._poller.register(socket, zmq.POLLIN)

    def _lose(self, peer: Peer) -> None:
        link = self._links.pop(peer)
        link.socket.disable_monitor()
        for socket in (link.socket, link.events):
            del self._peers[socket]
            self._poller.unregister(socket)
            socket.close()
        self.membership.lose(peer, "is gone.", time.time())
        if self._guests.pop(peer.identity, None):
            self.membership.awaited.discard((peer.role, peer.index))  # No launcher here can replace it.
