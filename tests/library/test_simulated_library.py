"""The real clients, servers and regroup on a simulated network, through seeded losses, crashes and joins."""

import random
from collections import Counter, defaultdict, deque
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count

import numpy as np
import pytest

from paceline import optim
from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.membership import Membership, Peer
from paceline.config.schema import Settings
from paceline.library.channel import Channel
from paceline.library.client import Client
from paceline.library.connection import Connection
from paceline.library.recovery import TableCopies
from paceline.library.registry import Registry
from paceline.library.server import TableServer, layout_for
from paceline.ps.files import CheckpointFiles
from paceline.ps.host import ShardHost
from paceline.trainer.executor import MembershipChanged
from paceline.transport.message import decode, encode

IDS = np.arange(24)


class World:
    """The coordinator's `OrderChannel`, and the network. Each link keeps its order, but links overtake each other."""

    beat_s = 1

    def __init__(self, seed, servers):
        self.random, self.happened, self.names = random.Random(seed), Counter(), count()
        self.links, self.hosts, self.inbox = defaultdict(deque), {}, deque()
        self.membership, self.registry = Membership(Settings(replicas=2, max_restarts=99), lambda *_: 0), Registry()
        self.copies = TableCopies(self.membership, Dispatcher(self, 10**6), 2, self.registry)
        self.crash_after = 0  # a count of the coordinator's orders
        for _ in range(servers):
            self.add_server()
        self.regroup()

    def add_server(self, host=None):
        name, index = (
            f"address {next(self.names)}",
            min(set(range(99)) - {each.index for each in self.membership.peers.values()}),
        )
        outbox = Outbox(self, name)
        self.hosts[name] = ShardHost(partial(TableServer, outbox), layout_for, CheckpointFiles([]), outbox)
        self.membership.join(
            Peer(name.encode(), "server", index), {"address": name, "host": index % 2 if host is None else host}
        )

    def crash(self):
        victim = self.random.choice(self.membership.present("server"))
        del self.hosts[victim.details["address"]]
        self.membership.lose(victim, "is gone.", 0)

    def regroup(self):
        while self.membership.broken or self.membership.changed:
            with suppress(MembershipChanged):
                assert self.copies.regroup()

    def post(self, sender, target, message):
        self.links[sender, target].append([bytes(frame) for frame in encode(message, b"")])

    def send(self, peer, message):
        self.happened[message.kind] += 1
        self.post(peer, peer.details["address"], message)
        self.crash_after -= 1
        if self.crash_after == 0:
            self.happened["crash in a regroup"] += 1
            self.crash()

    def hear(self):
        while not self.inbox and self.deliver_one():
            pass
        return self.inbox.popleft() if self.inbox else None

    def deliver_one(self):
        if not (busy := [ends for ends, queue in self.links.items() if queue]):
            return False
        sender, target = ends = self.random.choice(busy)
        message = decode(self.links[ends].popleft(), b"")
        may_be_lost = (
            isinstance(sender, Channel) or isinstance(target, Channel) or message.kind in ("replicate", "confirm")
        )
        if may_be_lost and "order" not in message.fields and self.random.random() < 0.05:
            self.happened[f"lost {message.kind}"] += 1
        elif isinstance(target, Channel):
            target.receive(message, 0)
        elif isinstance(target, Peer):
            self.inbox.append((target, message))
        elif target == "coordinator":
            for asker, reply in self.registry.handle(sender, message, 0.0):
                self.post(target, asker, reply)
        elif target in self.hosts:
            for asker, reply in self.hosts[target].handle(sender, message):
                if not isinstance(asker, str):  # Servers read no answers from each other.
                    self.post(target, asker, reply)
        return True


class Outbox:
    def __init__(self, world, name):
        self.send = partial(world.post, name)

    def close(self):
        pass


class Sockets:
    """A client's `ClientSockets`."""

    turn, closed = nullcontext, False

    def __init__(self, world):
        self._world, self._client, self._channels = world, f"client {next(world.names)}", []

    def open(self, address, name, **fields):
        channel = Channel(
            name, {"client": self._client, **fields}, lambda each: self._world.post(channel, address, each)
        )
        self._channels.append(channel)
        return channel

    def drop(self, channels):
        for channel in channels:
            self._channels.remove(channel)
            channel.receive = lambda *_: None

    def wait(self, attempt, _timeout_s):
        for _ in range(100_000):
            if attempt():
                return True
            for channel in () if self._world.deliver_one() else self._channels:
                channel.probe_if_due(float("inf"))
        return False


def rows_of_each_copy(world, table):
    for holders, name in zip(world.copies.placement.holders, world.copies.placement.names(), strict=True):
        yield [world.hosts[each.details["address"]].copies[name].shard.tables[table] for each in holders]


def simulate(seed):
    world = World(seed, servers=2 + seed % 2)
    clients = [Client(Connection(Sockets(world), "coordinator", 1.0)) for _ in range(2)]
    counters = [each.table("count", 1, optimizer=optim.Add()) for each in clients]
    shared = [each.table("shared", 1, optimizer=optim.Adam(0.1)) for each in clients]
    draws, pushes = world.random, np.zeros(len(IDS))

    def push_a_little():
        for counter, table in zip(counters, shared, strict=True):
            for _ in range(draws.randrange(4)):
                ids = draws.sample(range(len(IDS)), draws.randint(1, 8))
                counter.push_async(ids, np.ones(len(ids)))
                table.push_async(ids, [draws.random() for _ in ids])
                pushes[ids] += 1
                world.happened["pushes"] += 1
        for _ in range(draws.randrange(40)):
            world.deliver_one()
        if draws.random() < 0.3:
            draws.choice(clients).flush()

    for _ in range(3):
        push_a_little()
        if draws.random() < 0.5:
            world.crash()
        else:
            world.add_server()
            world.crash_after = draws.choice([0, draws.randrange(60)])
        servers = len(world.hosts) + (not world.membership.changed)
        world.regroup()
        world.crash_after = 0
        while len(world.hosts) < servers:
            push_a_little()
            world.add_server()
            world.regroup()
    while len(world.hosts) > 2 and draws.random() < 0.7:  # As guests do, they go and are not replaced.
        push_a_little()
        if draws.random() < 0.5:
            world.crash()
            world.membership.awaited.clear()
            world.regroup()
        else:
            world.membership.leave(guest := draws.choice(world.membership.present("server")))
            world.regroup()
            world.membership.release(guest)
            del world.hosts[guest.details["address"]]
        world.happened["fewer shards"] += 1
        assert [len(each) for each in world.copies.placement.holders] == [2] * len(world.hosts)
        machines = {each.details["host"] for each in world.membership.present("server")}
        if len(machines) == 1:
            world.add_server(host=1 - machines.pop())
            world.regroup()
    for client in clients:
        client.flush()
    assert counters[0].pull(IDS)[:, 0].tolist() == pushes.tolist()
    for server, name in world.copies.placement.primaries():
        assert world.hosts[server.details["address"]].copies[name]._tables["shared"].steps == world.happened["pushes"]
    for primary, replica in rows_of_each_copy(world, "shared"):
        assert primary.rows[primary.ids.argsort()].tobytes() == replica.rows[replica.ids.argsort()].tobytes()
    for holders in world.copies.placement.holders:
        assert {each.details["host"] for each in holders} == {0, 1}
    return world.happened


@pytest.mark.parametrize("first", [0, pytest.param(50, marks=pytest.mark.slow)])
def test_each_push_applies_once_and_replicas_on_other_machines_keep_the_same_bits(first, monkeypatch):
    monkeypatch.setattr("paceline.library.connection._POLL_SECONDS", 0)
    happened = sum(map(simulate, range(first, first + 50)), Counter())
    assert all(happened[each] for each in ("read write", "lost replicate", "lost confirm", "crash in a regroup"))
    assert happened["fewer shards"]
