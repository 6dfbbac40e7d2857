"""What the processes of a cluster for library clients do. They serve until their launcher ends them."""

import gc
import logging
import secrets
import time
from collections import deque
from contextlib import ExitStack
from itertools import chain, count
from typing import Any

import numpy as np

from paceline.arrays import Array, Indices
from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.process import ProcessInfo
from paceline.embedding.shards import LOGICAL_SHARDS
from paceline.library.registry import Registry, ShardMap
from paceline.library.replica import Feed, follow
from paceline.library.server import CHANGES, TableServer
from paceline.ps.layout import even_owners, route
from paceline.trainer.trainer import Observer
from paceline.transport.addresses import Address, advertised
from paceline.transport.message import Message
from paceline.transport.sockets import IDLE_SECONDS, Link, Listener, Network

log = logging.getLogger(__name__)


def play(place: ProcessInfo, told: Message, tell: Observer, resources: ExitStack) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    launch_config = LaunchConfig.from_message(told)
    network = resources.enter_context(
        Network(launch_config.token, launch_config.typed["timeout"], secret=launch_config.secret)
    )
    if place.role == "coordinator":
        _coordinate(Listener(network, launch_config.listen), [""] * launch_config.typed["servers"], tell)
    server = TableServer()
    server.warm_up()
    gc.freeze()
    if place.role == "replica":
        address, pid = launch_config.typed["original"]
        bound = follow(server, network, launch_config.listen, (address, pid), lambda: tell("copied", {}))
        listener = Listener(network, bound)
    else:
        listener = Listener(network, launch_config.listen)
        hello = {"index": place.number, "address": advertised(listener.address, Address.parse(launch_config.advertise))}
        coordinator = Link(network, launch_config.coordinator, "coordinator 0")
        coordinator.send(Message("hello", hello))
    log.info("server %d listens on %s", place.number, listener.address)
    tell("serving", {"address": listener.address})
    _serve(server, listener)


def _serve(server: TableServer, listener: Listener) -> None:
    feed = None
    while True:
        if (arrival := listener.receive(IDLE_SECONDS)) is None:
            continue
        if arrival[1].kind == "follow":
            if feed is not None:
                feed.close()
            feed = Feed(server, listener, arrival[1])
        elif reply := server.handle(arrival[1]):
            if feed is not None and arrival[1].kind in CHANGES and reply.kind not in ("moved", "refused"):
                feed.pass_on(arrival[1])
            # A client that has stopped reading must not stop the others. It will ask again.
            listener.offer(arrival[0], reply)


def _coordinate(listener: Listener, addresses: list[str], tell: Observer) -> None:
    registry, missing = Registry(ShardMap(0, addresses, even_owners(len(addresses)))), set(range(len(addresses)))
    route(np.zeros(0, np.uint64), registry.shard_map.owners, 1)  # Compiled here, clients find it cached.
    while True:
        if (arrival := listener.receive(IDLE_SECONDS)) is None:
            continue
        peer, message = arrival
        if message.kind != "hello":
            if message.kind == "register":
                log.info("The client %.64s registered", message.fields.get("client"))
            for asker, reply in registry.handle(peer, message, time.monotonic()):
                listener.offer(asker, reply)
        elif (index := message.fields.get("index")) == len(registry.shard_map.addresses):
            registry.shard_map = _take_in(listener.network, registry.shard_map, message.get("address", str))
            tell("joined", {"index": index})
        elif type(index) is int and index in missing:
            missing.remove(index)
            addresses[index] = message.get("address", str)  # Nobody has the cluster's address before all are in.
            tell("joined", {"index": index})


def with_one_more(owners: Indices, servers: int) -> Indices:
    """Give a new server its part of the logical shards, from those who have most. No other shard moves."""
    shards = [deque(np.flatnonzero(owners == server)) for server in range(servers)]
    changed = owners.copy()
    for _ in range(LOGICAL_SHARDS // (servers + 1)):
        changed[max(shards, key=len).pop()] = servers
    return changed


def _take_in(network: Network, old: ShardMap, address: str) -> ShardMap:
    """Move shards to a new server. Meanwhile clients are told "moved", and wait here for the new shard map."""
    newcomer = len(old.addresses)
    shard_map = ShardMap(old.generation + 1, [*old.addresses, address], with_one_more(old.owners, newcomer))
    links = [Link(network, each, f"server {n}") for n, each in enumerate(shard_map.addresses)]
    caller, numbers = secrets.token_hex(8), count()

    def ask(server: int, kind: str, arrays: dict[str, Array], **fields: Any) -> Message:
        number = next(numbers)
        fields |= {"client": caller, "number": number, "floor": number, "generation": shard_map.generation}
        links[server].send(Message(kind, fields, arrays))
        return links[server].receive()

    held = [ask(server, "fence", {}).get("tables", list) for server in range(len(links))]
    # Of two attempts to fill a table, only the later counts.
    latest = {table["name"]: table for table in sorted(chain(*held), key=lambda table: table["attempt"])}
    for server in range(newcomer):
        for table in latest.values():
            for page in count():
                reply = ask(server, "page", {}, table=table, page=page, state=True)
                ids, rows = reply.arrays["ids"], reply.arrays["rows"]
                moving = route(ids, shard_map.owners, newcomer + 1)[newcomer]
                steps = reply.get("steps", int) if server == 0 else 0
                ask(newcomer, "fill", {"ids": ids[moving], "rows": rows[moving]}, table=table, steps=steps)
                if page + 1 >= reply.get("pages", int):
                    break
        ask(server, "shed", {"leaving": (shard_map.owners == newcomer).astype(np.int64)})
    for link in links:
        link.close()
    log.info("server %d joined", newcomer)
    return shard_map
