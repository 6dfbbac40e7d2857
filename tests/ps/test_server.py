"""The real client and servers, joined by queues instead of sockets."""

import random
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same_bits

from paceline.embedding import table
from paceline.embedding.rules import SGD, Adagrad
from paceline.embedding.table import TableSpec
from paceline.ps.client import RemoteStore
from paceline.ps.layout import Layout, ModelSpec, Part
from paceline.ps.ledger import Ledger, Slice
from paceline.ps.server import Server
from paceline.transport.message import BadMessage, Message


class Cluster:
    def __init__(self, rule, servers, dense=2, slack=0):
        self.layout = Layout(ModelSpec({"w": (dense,)}, {"t": TableSpec(1)}, rule), servers, slack)
        self.servers = [Server(self.layout, index) for index in range(servers)]
        self.inboxes, self.cut = {}, set()

    def deliver(self, server, peer, message):
        if (server, peer) not in self.cut:
            for to, reply in self.servers[server].handle(peer, message):
                self.inboxes.setdefault((server, to), deque()).append(reply)

    def store(self, worker):
        links = [
            SimpleNamespace(
                send=lambda message, server=server: self.deliver(server, worker, message),
                receive=self.inboxes.setdefault((server, worker), deque()).popleft,
                arena=None,
            )
            for server in range(len(self.servers))
        ]
        return RemoteStore(self.layout, links)

    def compute(self, worker, piece, ids, sums):
        store = self.store(worker)
        store.request(piece, {"t": np.array(ids, np.uint64)})
        values = store.receive()
        store.push("t", np.array(sums, np.float32).reshape(-1, 1))
        store.push("w", np.full(self.layout.spec.dense["w"], len(piece), np.float32))
        store.commit(len(piece))
        return values

    def ask(self, server, kind, **fields):
        self.deliver(server, "coordinator", Message(kind, {"generation": 0, "step": 0} | fields))
        return self.inboxes[server, "coordinator"].popleft()

    def parts(self):
        for server in range(len(self.servers)):
            number = 0
            while (reply := self.ask(server, "dump", number=number)).kind == "part":
                yield Part.from_arrays(dict(reply.arrays))
                number += 1

    def table(self):
        pairs = [part.tables["t"] for part in self.parts() if part.tables]
        return {int(key): block[:, 0].tolist() for ids, rows in pairs for key, block in zip(ids, rows, strict=True)}


@pytest.mark.parametrize("servers", [1, 2, 4])
@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize(
    ("rule", "expected"),
    [(SGD(1.0), {7: [-1.75], 9: [-2.0]}), (Adagrad(0.5), {7: [-0.5, 1.75**2], 9: [-0.5, 4.0]})],
)
def test_a_repeated_key_is_summed_then_stepped_once(servers, workers, rule, expected):
    batch, cluster = [(7, 1.0), (7, 2.0), (9, 8.0), (7, 4.0)], Cluster(rule, servers)
    for worker in range(workers):
        piece, sums = Slice(0, 4 * worker // workers, 4 * (worker + 1) // workers, 4), {}
        for key, gradient in batch[piece.start : piece.stop]:
            sums[key] = sums.get(key, 0) + gradient
        cluster.compute(worker, piece, list(sums), list(sums.values()))
    assert cluster.table() == expected


def test_a_slice_that_reached_one_server_is_redone_with_the_same_values_and_counts_once():
    cluster, ids = Cluster(SGD(1.0), 2), list(range(20))
    cluster.compute(0, Slice(0, 0, 1, 1), ids, [1] * 20)
    store, piece = cluster.store(0), Slice(1, 0, 1, 1)
    store.request(piece, {"t": np.array(ids, np.uint64)})
    before = store.receive()
    cluster.cut.add((1, 0))
    store.push("t", np.ones((20, 1), np.float32))
    store.push("w", np.ones(2, np.float32))
    store.commit(1)
    assert {value for (value,) in cluster.table().values()} == {-1, -2}
    again = cluster.compute(1, piece, ids[::-1], [1] * 20)
    assert_same_bits(again.dense | {"t": again.rows["t"][::-1]}, before.dense | before.rows)
    assert cluster.table() == {key: [-2] for key in ids}


def test_a_pull_waits_for_its_step_and_changes_no_table():
    cluster = Cluster(SGD(1.0), 1)
    early = cluster.store(1)
    early.request(Slice(1, 0, 1, 1), {"t": np.array([5, 6], np.uint64)})
    assert not cluster.inboxes[0, 1]
    cluster.compute(0, Slice(0, 0, 1, 1), [5], [3])
    assert early.receive().rows["t"].tolist() == [[-3], [0]]
    assert cluster.table() == {5: [-3]}


def test_an_older_generation_cannot_write():
    cluster = Cluster(SGD(1.0), 1)
    cluster.servers[0].halt(1)
    assert cluster.ask(0, "push", start=0, stop=1, size=1, rows=0, number=0).kind == "fenced"
    assert cluster.servers[0].shard.ledger.step == 0


def test_a_slice_without_all_its_gradients_is_refused():
    assert (
        "without ['t', 'w']"
        in Cluster(SGD(1.0), 1).ask(0, "push", start=0, stop=1, size=1, rows=1, number=0).fields["reason"]
    )


def test_large_ids_stay_distinct_through_push_save_and_load(monkeypatch):
    monkeypatch.setattr(table, "PAGE_BYTES", 8)
    ids = [0, 2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**64 - 1]
    first, second = Cluster(SGD(1.0), 2, dense=9000), Cluster(SGD(1.0), 5, dense=9000)
    first.compute(0, Slice(0, 0, 1, 1), ids, range(6))
    for part in first.parts():
        for server, share in enumerate(second.layout.split(part)):
            second.deliver(server, "loader", Message("load", {"generation": 0, "step": 0}, share.arrays()))
    values = second.compute(0, Slice(0, 0, 1, 2), ids, [0] * 6)
    assert values.rows["t"][:, 0].tolist() == [0, -1, -2, -3, -4, -5]
    assert (values.dense["w"] == -1).all()


@pytest.mark.parametrize("step_block", [1, 4, 1024, 2**32])
def test_patterned_ids_spread_evenly(step_block):
    places = Cluster(SGD(1.0), 4).layout.route(np.arange(40_000, dtype=np.uint64) * np.uint64(step_block))
    assert sorted(np.concatenate(places)) == list(range(40_000))
    assert all(9500 < len(own) < 10_500 for own in places)


@pytest.mark.parametrize("seed", range(100))
def test_repeats_and_any_arrival_order_complete_each_step_once(seed):
    rng, ledger, sent = random.Random(seed), Ledger(0), []
    for step in range(5):
        cuts = [0, *sorted(rng.sample(range(1, 20), rng.randrange(6))), 20]
        pieces = [Slice(step, cuts[at], cuts[at + 1], 20) for at in range(len(cuts) - 1)]
        sent += pieces
        arrivals = pieces + rng.choices(sent, k=8)
        rng.shuffle(arrivals)
        assert [done for piece in arrivals for done in ledger.add(piece, piece)] == [(step + 1, pieces)]


@pytest.mark.parametrize("piece", [Slice(0, 4, 8, 10), Slice(0, 5, 9, 9), Slice(0, 5, 11, 10), Slice(1, 5, 10, 10)])
def test_a_slice_that_does_not_fit_its_step_is_refused(piece):
    ledger = Ledger(0)
    ledger.add(Slice(0, 0, 5, 10), None)
    with pytest.raises(BadMessage):
        ledger.add(piece, None)


def test_a_step_that_waits_for_its_norm_holds_up_nobody_who_must_still_reach_it():
    """Under all-reduce, one worker may have all of a step's rows, and the step then needs the others to come."""
    cluster = Cluster(SGD(1.0), 1)
    cluster.layout = Layout(replace(cluster.layout.spec, clip_norm=1.0), 1, 0, partial=True)
    cluster.servers = [Server(cluster.layout, 0)]
    (busy := cluster.store("all rows")).request(Slice(0, 0, 2, 2), {"t": np.array([7], np.uint64)})
    busy.receive()
    busy.push("t", np.ones((1, 1), np.float32))
    busy.push("w", np.ones(2, np.float32))
    busy.hand_over(2)
    assert list(cluster.servers[0].shard.held) == [0]
    assert cluster.ask(0, "reach", step=0).kind == "done"
    (idle := cluster.store("no rows")).request(Slice(0, 2, 2, 2), {})
    assert idle.receive().dense["w"].tolist() == [0, 0]
    applied = idle.await_applied()
    assert not cluster.inboxes[0, "no rows"]
    cluster.deliver(0, "all rows", Message("release", {"generation": 0, "step": 0, "clipped": 1.0}))
    assert [reply.kind for reply in applied()] == ["done"]
