"""The step in shared memory, prefetched rows and the linear job's step blocks, against the plain step. No processes."""

import itertools
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_same_bits

from paceline.data.reading import HASH_NAME
from paceline.embedding.limited import Limits
from paceline.embedding.rules import Adam
from paceline.embedding.table import TableSpec
from paceline.models.linear.model import CompiledLinearModel
from paceline.models.linear.settings import LinearSettings
from paceline.ps import client
from paceline.ps.allreduce import AllReduceStore
from paceline.ps.layout import Layout, ModelSpec
from paceline.ps.ledger import Slice
from paceline.ps.server import Server
from paceline.ps.shard import Shard
from paceline.ps.shared_step import SharedStore
from paceline.ps.store import LocalStore
from paceline.transport.mailbox import Mailboxes, cut_at, to_all
from paceline.transport.message import BadMessage, Message

STEPS, BATCH = 5, 12
# In fixed point, so that any slicing gives the same bits.
SPEC = ModelSpec({"w": (9000,), "b": (1,)}, {"t": TableSpec(3, 0.1)}, Adam(0.1), 20, limits=Limits(min_count=2))


class Cluster:
    """Messages are delivered at once. `room` is the bytes of each worker's mailbox, and then of each server's."""

    def __init__(self, workers, servers, room=None, spec=SPEC):
        self.layout, self.sent, self.inboxes = Layout(spec, servers), [], {}
        memory = np.zeros((workers + servers, 1 << 18), np.uint8)
        self.mailboxes = [Mailboxes(memory, own) for own in range(len(memory))]
        for mailbox, size in zip(self.mailboxes, room or (), strict=False):
            mailbox.post = lambda step, arrays, post=mailbox.post, size=size: (
                sum(array.nbytes for array, _ in arrays) <= size and post(step, arrays)
            )
        self.servers = [Server(self.layout, n, None, self.mailboxes[workers + n]) for n in range(servers)]
        for server in range(servers):
            self.deliver(server, "coordinator", Message("seal", {"generation": 0, "step": 0}))
        self.remotes = [client.RemoteStore(self.layout, self.links(worker)) for worker in range(workers)]

    def links(self, worker):
        return [
            SimpleNamespace(
                send=lambda message, server=server: self.deliver(server, worker, message),
                inbox=(inbox := self.inboxes.setdefault((server, worker), deque())),
                receive=inbox.popleft,
                arena=None,
            )
            for server in range(len(self.servers))
        ]

    def deliver(self, server, peer, message):
        self.sent.append(message.kind)
        for to, reply in self.servers[server].handle(peer, message):
            self.sent.append(reply.kind)
            self.inboxes.setdefault((server, to), deque()).append(reply)

    def shared_stores(self):
        workers = range(len(self.remotes))
        servers = range(len(workers), len(self.mailboxes))
        return [SharedStore(self.remotes[rank], self.mailboxes[rank], workers, servers) for rank in workers]


@pytest.fixture(autouse=True)
def links_without_sockets(monkeypatch):
    def next_messages(links):
        assert any(link.inbox for link in links), "It would wait for ever."
        return [link.receive() for link in links if link.inbox]

    monkeypatch.setattr(client, "next_messages", next_messages)


def ids_of(piece):
    return (np.arange(piece.start, piece.stop) * (piece.step + 1) % 7).astype(np.uint64)


def wanted(piece):
    return {"t": np.unique(ids_of(piece))} if len(piece) else {}


def offer(piece):
    return lambda: (piece, wanted(piece))


def learn(store, piece):
    """Each gradient depends on the values that were received, so a stale one would show."""
    values = store.receive()
    if len(piece):
        ids, counts = np.unique(ids_of(piece), return_counts=True)
        store.sight("t", counts.astype(np.uint32))
        store.push("t", (values.rows["t"] * 2**20 + ids[:, None]).astype(np.int64) * counts[:, None])
        store.commit_tables(len(piece))
        for name, tensor in values.dense.items():
            store.push(name, (tensor * 2**20 + np.arange(tensor.size) + 1).astype(np.int64) * len(piece))
    store.commit(len(piece))


def train(stores, seed, prefetches=lambda _: True):
    rng = random.Random(seed)
    cuts = [[0, *sorted(rng.choices(range(BATCH + 1), k=len(stores) - 1)), BATCH] for _ in range(STEPS)]
    pieces = [[Slice(step, *span, BATCH) for span in itertools.pairwise(each)] for step, each in enumerate(cuts)]
    for step in range(STEPS):
        for rank in rng.sample(range(len(stores)), len(stores)):
            stores[rank].request(piece := pieces[step][rank], wanted(piece))
            if len(piece) and step + 1 < STEPS and len(coming := pieces[step + 1][rank]) and prefetches(rng):
                stores[rank].prefetch(offer(coming))
            if len(piece) or stores[rank].everyone_steps:
                learn(stores[rank], piece)


def values_in(shards):
    found, ids = {name: np.zeros(shape, np.float32) for name, shape in SPEC.dense.items()}, np.arange(7, dtype="u8")
    found["t"], layout = np.zeros((7, 3), np.float32), Layout(SPEC, len(shards))
    for shard, places in zip(shards, layout.route(ids), strict=True):
        found["t"][places] = shard.tables["t"].read(ids[places])
        for name, values in shard.optimiser.values().items():
            found[name][shard.ranges[name]] = values
    return found


@pytest.fixture(scope="module")
def expected():
    train([store := LocalStore(Shard(Layout(SPEC, 1), 0))], 0)
    assert len(store.shard.tables["t"]) == 7
    return values_in([store.shard])


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", ["sockets", "shared", "full mailboxes"])
def test_any_slices_with_or_without_prefetching_give_the_bits_of_one_process(expected, kind, seed):
    rng = random.Random(seed)
    workers, servers = rng.randint(1, 4), rng.randint(1, 3)
    room = rng.choices([200, 1 << 18], k=workers + servers) if kind == "full mailboxes" else None
    cluster = Cluster(workers, servers, room)
    train(cluster.remotes if kind == "sockets" else cluster.shared_stores(), seed, lambda rng: rng.random() < 0.7)
    assert_same_bits(values_in([each.shard for each in cluster.servers]), expected)
    assert ("push" in cluster.sent) == (kind == "sockets") or kind == "full mailboxes"


def test_a_shared_step_takes_one_message_for_each_process():
    cluster = Cluster(4, 3)
    stores, pieces = cluster.shared_stores(), [[Slice(step, n, n + 1, 4) for n in range(4)] for step in range(3)]
    for now, coming in itertools.pairwise(pieces):
        cluster.sent.clear()
        for store, piece, following in zip(stores, now, coming, strict=True):
            store.request(piece, wanted(piece))
            store.prefetch(offer(following))
            learn(store, piece)
    assert cluster.sent == ["posted"] * 3 + ["answered"] * 4


def test_under_all_reduce_the_next_rows_have_come_before_the_dense_gradients_are_computed():
    own, served = SPEC.divided(allreduce=True)
    cluster, collective = Cluster(1, 2, spec=served), SimpleNamespace(buffer=np.zeros, put=np.copyto)
    store = AllReduceStore(SPEC, LocalStore(Shard(Layout(own, 1), 0)), collective, cluster.remotes[0])
    store.request(piece := Slice(0, 0, 2, 2), wanted(piece))
    store.prefetch(offer(Slice(1, 0, 2, 2)))
    store.receive()
    store.sight("t", np.ones(2, np.uint32))
    store.push("t", np.ones((2, 3), np.int64))
    store.commit_tables(2)
    assert [server.shard.ledger.step for server in cluster.servers] == [1, 1]
    assert [cluster.inboxes[server, 0][0].kind for server in range(2)] == ["values"] * 2


def test_a_notice_that_names_no_mailbox_is_refused():
    cluster = Cluster(1, 1)
    cluster.deliver(0, 0, Message("posted", {"generation": 0, "step": 0, "workers": [2], "servers": [1]}))
    assert "mailbox" in cluster.inboxes[0, 0].popleft().fields["reason"]


def test_each_reader_gets_its_own_rows_and_a_post_that_does_not_fit_changes_nothing():
    memory, rows = np.zeros((2, 1024), np.uint8), np.arange(12, dtype=np.float32).reshape(6, 2)
    writer, reader = Mailboxes(memory, 0), Mailboxes(memory, 1)
    assert not reader.have_posted([0], 0)
    assert writer.post(0, [cut_at(rows, np.array([0, 4, 4, 6])), to_all(np.arange(2), 3)])
    assert not writer.post(1, [to_all(np.zeros(1024, np.uint8), 3)])
    assert reader.have_posted([0], 0)
    assert not reader.have_posted([0, 1], 0)
    found = [reader.locate([0], number, 2) for number in range(3)]
    assert [reader.joined(own, np.float32).tolist() for own, _ in found] == [[*range(8)], [], [8, 9, 10, 11]]
    assert [reader.joined(common, np.int64).tolist() for _, common in found] == [[0, 1]] * 3
    with pytest.raises(BadMessage, match="size"):
        reader.total(found[0][0], np.float32, 7)
    memory[0, 72:80] = 127
    with pytest.raises(BadMessage, match="outside"):
        reader.locate([0], 0, 2)


STEP_BLOCK = {
    "ids": np.array([5, 6, 5], np.uint64),
    "labels": np.ones(3, np.float32),
    "offsets": np.array([0, 2, 2, 3]),
    "places": np.array([0, 1, 0], np.uint32),
    "step_rows": np.array([0, 2, 3]),
    "step_ids": np.array([0, 2, 3]),
}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("places", [0, 1, 1]),
        ("offsets", [0, 2, 1, 3]),
        ("offsets", [0, 2, 2, 4]),
        ("step_rows", [0, 4, 3]),
        ("step_rows", [-1, 2, 3]),
        ("step_ids", [0, 2, 9]),
        ("step_ids", [0, 3]),
        ("labels", [1]),
    ],
)
def test_a_step_block_that_points_outside_its_arrays_is_refused(name, values):
    job = CompiledLinearModel(LinearSettings(job="linear", format="libsvm", optimizer="ftrl"), {"hash": HASH_NAME})
    assert len(job.steps_from_message(Message("step_block", arrays=STEP_BLOCK))) == 3
    with pytest.raises(BadMessage):
        job.steps_from_message(
            Message("step_block", arrays=STEP_BLOCK | {name: np.array(values, STEP_BLOCK[name].dtype)})
        )
