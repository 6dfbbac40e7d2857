"""Seeded schedules of lost, late, repeated and reordered messages, splits and crashes."""

from dataclasses import replace

import pytest
from simulator import (
    BATCH,
    MEMBER_FAULTS,
    MESSAGE_FAULTS,
    STEPS,
    TRANSFER_FAULTS,
    new_executor,
    simulate,
    simulate_all,
    simulated,
)

from paceline.ps.client import RemoteStore
from paceline.ps.ledger import Ledger
from paceline.ps.placement import ReplicaStatus, agree
from paceline.ps.server import Server
from paceline.ps.shard import Shard
from paceline.ps.transfers import Arrivals
from paceline.trainer.executor import Position
from paceline.trainer.worker import SliceReport, Worker
from paceline.transport.mailbox import Mailboxes
from paceline.transport.message import BadMessage
from paceline.transport.sockets import PeerTimeout


@pytest.mark.parametrize(
    "first",
    [
        0,
        *(pytest.param(first, marks=pytest.mark.slow) for first in (100, 200, 300, 400)),
    ],
)
def test_every_row_is_applied_once_and_the_model_is_the_undisturbed_one(first):
    fired = simulate_all(range(first, first + 100)).keys()
    assert fired >= {*MESSAGE_FAULTS, *MEMBER_FAULTS, "rollback", "prefetch", "posted", "step_block"}
    assert len(fired & set(TRANSFER_FAULTS)) >= len(TRANSFER_FAULTS) // 2


def test_a_step_is_not_repeated_on_a_copy_that_was_loaded_after_it():
    """A leaver hands over, the step is repeated, a replica is loaded, and the leaver's successor is lost."""
    assert simulate(29134)["rollback"] == 1


@pytest.mark.parametrize("allreduce", [False, True])
def test_a_step_is_repeated_only_if_every_copy_remembers_its_values(allreduce):
    behind = ReplicaStatus(4, [], 0, 0, earliest=3)
    for earliest, is_sync, first in ((4, True, 4), (5, True, None), (5, False, 4)):
        servers = {"a": {"0/2": ReplicaStatus(5, [], 0, 0, earliest)}, "b": {"1/2": behind}}
        plan = agree(servers, {"worker": behind} if allreduce else None, allreduce, is_sync)
        assert (plan and plan.first) == first


def forgetting_the_last_step(shard, piece, contribution, push=Shard.push):
    push(shard, piece, contribution)
    shard._past.rows.clear()


def going_back_a_step(ledger, steps, take_back=Ledger.take_back):
    take_back(ledger, [*steps, max(0, ledger.step - 1)])


def trusting_half_loaded_state(server, generation, halt=Server.halt):
    server.is_whole = True
    return halt(server, generation)


def awaiting_no_transfer(arrivals, peer, question, expect=Arrivals.expect):
    expect(arrivals, peer, replace(question, fields={**question.fields, "parts": 0}))


def keeping_prefetched_rows(worker, store, rank, size, regroup=Worker.regroup):
    """Rows that had come for the next step are taken for the first step after a rollback."""
    old, new = (getattr(each, "_tables", each) for each in (worker._store, store))
    if type(old) is type(new) is RemoteStore and old._prefetched:
        new._ticket = old._ticket - 1
        for before, after in zip(old._links, new._links, strict=False):
            after.inbox.extend(before.inbox)
    regroup(worker, store, rank, size)


@pytest.mark.parametrize("seed", range(12))
def test_a_stop_loses_no_report_of_a_step_that_was_applied(seed, tmp_path):
    with simulated(seed, tmp_path, sync="sync", allreduce=False, replicas=1, servers=2) as world:
        executor = new_executor(world)
        executor.regroup()
        executor.reset(Position(0, 0), 0)
        heard = executor.train(0, STEPS, world.setup.schedule((1.0,) * len(executor.workers)))
        reports = [next(each for each in heard if isinstance(each, SliceReport))]
        world.sleep(0.1)  # The workers go on, and keep their reports for the next bunch.
        position = executor.regroup()
        reports += executor.late_reports()
    assert position.step > 1
    assert sum(len(each.piece) for each in reports if each.piece.step < position.step) == position.step * BATCH


def keeping_old_posts(mailboxes):
    pass


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("owner", "name", "bug", "said"),
    [
        (Shard, "push", forgetting_the_last_step, "the model differs"),
        (Ledger, "take_back", going_back_a_step, "count of rows|exactly once"),
        (Server, "halt", trusting_half_loaded_state, "count of rows|exactly once|the model differs"),
        (Worker, "regroup", keeping_prefetched_rows, "the model differs|values message needs"),
        (Mailboxes, "clear", keeping_old_posts, "exactly once|the model differs|size expected|No answer from"),
        (Arrivals, "expect", awaiting_no_transfer, "exactly once|the model differs"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
@pytest.mark.slow
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, said):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises((AssertionError, ValueError, BadMessage, PeerTimeout), match=said):
        list(map(simulate, range(500)))
