"""The main functions of a library cluster's coordinator and servers. They run until their launcher ends them."""

import gc
import logging
import math
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from typing import NoReturn

import zmq
from zmq.utils.monitor import recv_monitor_message

from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.membership import Membership, Peer
from paceline.cluster.process import ProcessInfo
from paceline.config.schema import Settings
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
from paceline.transport.sockets import IDLE_SECONDS, Link, Listener, Network

log = logging.getLogger(__name__)


def play(place: ProcessInfo, told: Message, tell: Observer, resources: ExitStack) -> NoReturn:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    config = LaunchConfig.from_message(told)
    network = resources.enter_context(Network(config.token, config.typed["timeout"], secret=config.secret))
    listener = Listener(network, config.listen)
    if place.role == "coordinator":
        _coordinate(listener, config.typed["servers"], config.typed["replicas"], tell)
    outbox = ServerLinks(network)
    TableServer(outbox, 0, 1).warm_up()
    gc.freeze()
    host = ShardHost(partial(TableServer, outbox), layout_for, CheckpointFiles([]), outbox)
    address = advertised(listener.address, Address.parse(config.advertise))
    coordinator = Link(network, config.coordinator, "coordinator 0")
    coordinator.send(Message("hello", this_process(place.role, place.number, address)))
    log.info("server %d listens on %s", place.number, listener.address)
    while True:
        if arrival := listener.receive(IDLE_SECONDS):
            for peer, reply in host.handle(*arrival):
                listener.offer(peer, reply)  # A client that has stopped reading must not stop the others.


def _coordinate(listener: Listener, servers: int, replicas: int, tell: Observer) -> NoReturn:
    # The launcher restarts lost servers, and counts the restarts.
    membership = Membership(Settings(replicas=replicas, max_restarts=sys.maxsize), partial(log.info, "%s %s"))
    channel = CoordinatorSockets(listener, membership, registry := Registry())
    dispatcher = Dispatcher(channel, max(listener.network.timeout_s, Settings.timeout))
    copies = TableCopies(membership, dispatcher, replicas, registry)
    while len(membership.present("server")) < servers:
        channel.hear()
    while True:
        with suppress(MembershipChanged):
            if not copies.regroup():
                break
            pids = [[each.pid for each in holders] for holders in copies.placement.holders]
            tell("serving", {"holders": pids})
            while not (membership.broken or membership.changed):
                channel.hear()
    tell("tables lost", {})
    while True:
        channel.hear()


class CoordinatorSockets:
    """An `OrderChannel` that also answers the clients. A server counts as lost when its connection closes."""

    beat_s = 0.1

    def __init__(self, listener: Listener, membership: Membership, registry: Registry) -> None:
        self._listener, self.membership, self._registry = listener, membership, registry
        self._links: dict[Peer, Link] = {}
        self._peers: dict[object, Peer] = {}  # by its link's socket, and by the socket of that link's events
        self._poller = zmq.Poller()
        self._poller.register(listener.socket, zmq.POLLIN)

    def send(self, peer: Peer, message: Message) -> None:
        if not peer.gone:
            self._links[peer].send(message)

    def hear(self) -> tuple[Peer, Message] | None:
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
                elif message := self._links[peer].arrived():
                    return peer, message
        return None

    def _receive(self) -> None:
        if (arrival := self._listener.receive(0)) is None:
            return
        sender, message = arrival
        if message.kind == "hello":
            with suppress(BadMessage):
                self._admit(Peer(sender, "server", message.get("index", int), message.get("pid", int)), message)
        else:
            for asker, reply in self._registry.handle(sender, message, time.monotonic()):
                self._listener.offer(asker, reply)

    def _admit(self, peer: Peer, hello: Message) -> None:
        link = Link(self._listener.network, hello.get("address", str), peer.name, watched=True)
        for replaced in [each for each in self._links if each.index == peer.index]:  # It died before it was reached.
            self._lose(replaced)
        self._links[peer] = link
        for socket in (link.socket, link.events):
            self._peers[socket] = peer
            self._poller.register(socket, zmq.POLLIN)
        self.membership.join(peer, dict(hello.fields))

    def _lose(self, peer: Peer) -> None:
        link = self._links.pop(peer)
        link.socket.disable_monitor()
        for socket in (link.socket, link.events):
            del self._peers[socket]
            self._poller.unregister(socket)
            socket.close()
        self.membership.lose(peer, "is gone.", time.time())
