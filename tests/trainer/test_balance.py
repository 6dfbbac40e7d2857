"""Live balancing: on modelled machines with no clock, and its plumbing on real ones."""

import itertools
import json
import random

import numpy as np
import pytest
from support import arrays, assert_close, json_lines, train

from paceline import InputError
from paceline.config.schema import Settings
from paceline.metrics.scores import Scores
from paceline.ps.ledger import Slice
from paceline.trainer.balance import Balancer, SliceTiming, allot
from paceline.trainer.costs import CostSummary
from paceline.trainer.folder import RunFolder
from paceline.trainer.recoveries import RecoveryLog
from paceline.trainer.slicing import Schedule
from paceline.trainer.worker import SliceReport


def modelled(paces_at, steps, *, seed=0, noise=0.08, grain=1, seconds=0.2):
    """Return each step's rows and busy seconds for each worker. A tenth of a slice's cost is fixed."""
    draws, workers = random.Random(seed), range(len(paces_at(0)))
    balancer, rows, busy = Balancer(Schedule.constant((1.0,) * len(workers), grain), 1024, 0), [], []
    promised = {}
    for step in range(steps):
        for ahead in range(step, balancer.schedule.until)[:20]:
            pieces = [balancer.schedule.slice_of(worker, Slice(ahead, 0, 1024, 1024)) for worker in workers]
            assert promised.setdefault(ahead, pieces) == pieces
        rows.append(list(map(len, promised[step])))
        costs = zip(rows[-1], paces_at(step), strict=True)
        busy.append(
            [count and pace * seconds * (count + 50) / 1024 * draws.lognormvariate(0, noise) for count, pace in costs]
        )
        balancer.observe(
            SliceTiming(each, rows[-1][each], busy[-1][each], max(busy[-1])) for each in workers if rows[-1][each]
        )
        balancer.renew(step + 1)
    assert all(sum(each) == 1024 for each in rows)
    return np.array(rows), np.array(busy)


def imbalance(busy):
    return busy.sum(0).max() / busy.sum(0).mean() - 1


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("paces", [(1, 3), (1, 2, 4)])
def test_slices_settle_quickly_and_stay(paces, seed):
    rows, busy = modelled(lambda _: paces, 200, seed=seed)
    assert imbalance(busy[10:30]) < 0.1
    assert imbalance(busy[10:]) < 0.03
    assert np.ptp(rows[60:], axis=0).max() < 0.05 * 1024


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("seconds", [0.004, 0.2])
def test_equal_machines_lose_next_to_nothing(seed, seconds):
    rows, _ = modelled(lambda _: (1, 1), 300, seed=seed, seconds=seconds)
    assert rows.max(1).mean() < 1.02 * 512


@pytest.mark.parametrize("seed", range(8))
def test_a_machine_that_slows_and_recovers_is_followed(seed):
    _, busy = modelled(lambda step: (1, 4 if 50 <= step < 100 else 1), 150, seed=seed)
    assert max(imbalance(busy[62:100]), imbalance(busy[112:])) < 0.05


def test_one_stall_moves_nothing():
    rows, _ = modelled(lambda step: (1, 20 if step == 40 else 1), 80, noise=0)
    assert (rows == 512).all()


def test_a_worker_too_slow_for_one_grain_gets_none_until_it_is_tried_again():
    rows, _ = modelled(lambda step: (1, 20 if step < 30 else 1), 300, grain=128)
    assert (rows[20].tolist(), rows[-1].tolist()) == ([1024, 0], [512, 512])


@pytest.mark.parametrize("seed", range(10))
def test_no_other_allotment_ends_sooner(seed):
    speeds = np.random.default_rng(seed).uniform(0.05, 1, 3)
    best = min(max(each / speeds) for each in itertools.product(range(9), repeat=3) if sum(each) == 8)
    assert max(allot(8, speeds) / speeds) == pytest.approx(best)


@pytest.mark.parametrize(
    "cluster", [{"shape": (2, 1)}, pytest.param({"workers": 2, "collective": "ring"}, marks=pytest.mark.slow)], ids=str
)
def test_a_slowed_worker_sheds_rows_and_the_model_is_that_of_one_process(rows, tmp_path, cluster):
    common = {"optimizer": "sgd", "lr": 0.02, "steps": 33}
    train(rows, tmp_path / "alone", **common)
    summary = train(rows, tmp_path / "two", slowdown=(1, 200), **cluster, **common)
    assert_close(arrays(tmp_path / "two"), arrays(tmp_path / "alone"), 1e-5)
    changes = [each for each in json_lines(tmp_path / "two/events.jsonl") if each["event"] == "rebalance"]
    assert changes[0]["emulated"]
    assert changes[-1]["shares"][1] < 0.5
    assert summary["workers"][0]["rows"] > summary["workers"][1]["rows"]
    assert summary["emulated"] == {"slowdown": [1, 200]}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"workers": 2, "slowdown": "1,2,3"}, "--slowdown has 3 values for 2 workers"),
        ({"slowdown": 2}, "only to a cluster"),
        ({"compress": "int8"}, "only to a cluster"),
        ({"workers": 2, "shares": "1,2", "balance": "on"}, "shares fixes the slices"),
        ({"workers": 2, "sync": "async", "balance": "on"}, "does not apply to --sync async"),
        ({"workers": 2, "compress": "int8", "exact": True}, "cannot hold under compression"),
        ({"workers": 2, "compress": "topk:0"}, "topk:FRACTION"),
        ({"workers": 2, "compress": "fp16", "collective": "torch"}, "cannot add compressed"),
    ],
)
def test_settings_that_cannot_work_are_refused(rows, tmp_path, settings, said):
    with pytest.raises(InputError, match=said):
        train(rows, tmp_path, **settings)


def test_time_lost_to_failures_is_not_blamed_on_communication(tmp_path):
    folder, accounts = RunFolder(tmp_path), CostSummary(Settings(workers=1), 0)
    for lost_at, ended in [(1, 9), (100, 103), (102, 104), (101, 102), (107, 108)]:
        with (tmp_path / "events.jsonl").open("a") as events:
            print(json.dumps({"event": "takeover", "lost_at": lost_at, "time": ended}), file=events)
    accounts.charge(SliceReport(0, Slice(0, 0, 1, 1), Scores.of_totals({"rows": 1}), 0.0, {"compute_seconds": 4.0}), 0)
    accounts.training_seconds = 10
    assert "by communication" in accounts.summary(10)["limit"]
    assert "failures, which took 50%" in accounts.summary(10, RecoveryLog(folder, 99, print).seconds())["limit"]


@pytest.mark.parametrize(
    ("resumed_at", "said"),
    [(0, "by starting over; steps replayed: 9. There was no"), (4, "by the last checkpoint; steps replayed: 5.")],
)
def test_a_recovery_claims_no_checkpoint_that_there_was_not(tmp_path, resumed_at, said):
    folder, notices = RunFolder(tmp_path), []
    folder.record_event("loss", role="server", index=0, by="the last checkpoint", lost_at=1.0)
    takeovers = RecoveryLog(folder, 0, notices.append)
    takeovers.note(9, resumed_at, rolled_back=True)
    takeovers.close_if_past(10)
    assert said in notices[0]
