"""ssp and async: the real servers under seeded schedules, then whole jobs."""

import random

import numpy as np
import pytest
from support import assert_same_bits, state, synthetic_lines, train, write
from test_server import Cluster

from paceline.embedding.rules import SGD
from paceline.errors import InputError
from paceline.ps.ledger import ArrivalLedger, Slice

IDS = np.arange(8, dtype=np.uint64)


class Worker:
    """Adds 1 to every row in each of its slices, and stops where its pull is not answered."""

    def __init__(self, cluster, number, workers):
        self.cluster, self.number, self.workers = cluster, number, workers
        self.store, self.step, self.seen = cluster.store(number), 0, []
        self.ask()

    def ask(self):
        self.store.request(Slice(self.step, self.number, self.number + 1, self.workers), {"t": IDS})

    def advance(self):
        if not all(self.cluster.inboxes[server, self.number] for server in range(len(self.cluster.servers))):
            return False
        self.seen.append(self.store.receive().rows["t"][:, 0])
        self.store.push("t", -np.ones((len(IDS), 1), np.float32))
        self.store.push("w", np.zeros(2, np.float32))
        self.store.commit(1)
        self.step += 1
        self.ask()
        return True


@pytest.mark.parametrize("bound", [0, 2])
def test_a_paused_worker_stops_the_others_at_the_bound(bound):
    cluster = Cluster(SGD(1.0), 2, slack=bound)
    paused, *others = (Worker(cluster, number, 3) for number in range(3))
    for _ in range(50):
        for worker in others + [paused] * (paused.step < 5):
            worker.advance()
    assert [worker.step for worker in others] == [5 + bound + 1] * 2
    assert cluster.table() == {key: [5] for key in range(8)}
    assert all(paused.advance() for _ in range(bound + 1))
    assert cluster.ask(0, "usage").fields["staleness"].most == bound


@pytest.mark.parametrize("seed", range(40))
def test_every_read_holds_the_steps_that_the_bound_promises(seed):
    rng = random.Random(seed)
    bound, count = rng.randrange(5), rng.randint(1, 4)
    cluster = Cluster(SGD(1.0), rng.randint(1, 3), slack=bound)
    workers = [Worker(cluster, number, count) for number in range(count)]
    speeds = [rng.uniform(0.05, 1) for _ in workers]
    while min(worker.step for worker in workers) < 12:
        rng.choices(workers, speeds)[0].advance()
    for worker in workers:
        assert all(step - bound <= rows.min() <= rows.max() <= step for step, rows in enumerate(worker.seen))
    assert cluster.table() == {key: [12] for key in range(8)}


@pytest.mark.parametrize("seed", range(40))
def test_async_applies_each_batch_once_on_arrival(seed):
    rng, ledger = random.Random(seed), ArrivalLedger(10)
    arrivals = [*range(10, 30), *rng.choices(range(30), k=20)]
    rng.shuffle(arrivals)
    due = [done for step in arrivals for done in ledger.add(Slice(step, 0, 4, 4), step)]
    firsts = dict.fromkeys(step for step in arrivals if step >= 10)
    assert due == [(number, [step]) for number, step in enumerate(firsts, 11)]


def test_async_hands_out_each_batch_once_and_measures_its_staleness():
    cluster = Cluster(SGD(1.0), 1, slack=None)
    assert [cluster.store(number % 2).claim(3) for number in range(5)] == [0, 1, 2, None, None]
    assert cluster.store(0).claim(4) == 3
    slow = cluster.store(0)
    slow.request(Slice(0, 0, 1, 1), {"t": IDS})
    slow.receive()
    for step in (1, 2, 3):
        cluster.compute(1, Slice(step, 0, 1, 1), [5], [1])
    slow.commit(0)
    assert cluster.ask(0, "usage", step=4).fields["staleness"] == (4, 3, 3)


@pytest.mark.slow
def test_a_bound_of_zero_equals_sync(rows, tmp_path):
    fixed = {"shape": (2, 2), "balance": False}  # Other slices would round otherwise.
    summaries = [train(rows, tmp_path / mode[:3], sync=mode, **fixed) for mode in ("sync", "ssp:0")]
    assert_same_bits(state(tmp_path / "ssp"), state(tmp_path / "syn"))
    assert [summary["staleness"] for summary in summaries] == [{"max": 0, "mean": 0}] * 2


@pytest.mark.parametrize("mode", [pytest.param("ssp:3", marks=pytest.mark.slow), "async"])
def test_alone_a_worker_gets_a_server_and_is_never_stale(rows, tmp_path, mode):
    train(rows, tmp_path / "sync", shape=(1, 1))
    assert train(rows, tmp_path / "stale", sync=mode)["gradient_bytes"] > 0
    assert_same_bits(state(tmp_path / "stale"), state(tmp_path / "sync"))


@pytest.mark.parametrize("mode", ["ssp:2", pytest.param("async", marks=pytest.mark.slow)])
@pytest.mark.parametrize("job", [{"job": "linear"}, pytest.param({"hidden": 8}, marks=pytest.mark.slow)], ids=str)
def test_uneven_files_and_idle_workers_use_every_row_once_an_epoch(tmp_path, mode, job):
    lines = synthetic_lines(1007)
    for name, part in (("a", lines[:1000]), ("b", lines[1000:]), ("c", [])):
        write(tmp_path / "rows" / name, part)
    common = {"base": job, "batch": 67, "epochs": 2, "checkpoint_every": 7, "holdout": 0}  # The last batch has 2 rows.
    train(tmp_path / "rows", tmp_path / "run", sync=mode, shape=(3, 2), steps=20, **common)
    summary = train(tmp_path / "rows", tmp_path / "run", shape=(3, 1), resume=True, **common)
    assert [(epoch["rows"], epoch["complete"]) for epoch in summary["epochs"]] == [(1007, True)] * 2
    assert summary["staleness"]["max"] <= (2 if mode == "ssp:2" else 31)
    train(tmp_path / "rows", tmp_path / "alone", **common)
    ids = next(name for name in state(tmp_path / "alone") if name.endswith(".ids"))
    np.testing.assert_array_equal(state(tmp_path / "run")[ids], state(tmp_path / "alone")[ids])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"sync": "ssp:2", "exact": True}, "--exact cannot hold"),
        ({"sync": "async", "shares": "1,2", "workers": 2}, "does not apply to --sync async"),
        ({"sync": "ssp"}, "ssp:N"),
        ({"sync": "ssp:-1"}, "ssp:N"),
    ],
)
def test_what_staleness_rules_out_is_refused(rows, tmp_path, settings, reason):
    with pytest.raises(InputError, match=reason):
        train(rows, tmp_path, **settings)
