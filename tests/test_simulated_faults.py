"""Seeded schedules of lost, late, repeated and reordered messages, splits and crashes."""

from dataclasses import replace

import pytest
from simulator import MEMBER_FAULTS, MESSAGE_FAULTS, TRANSFER_FAULTS, simulate, simulate_all

from paceline.ps.ledger import Ledger
from paceline.ps.server import Server
from paceline.ps.shard import Shard
from paceline.ps.transfers import Arrivals


@pytest.mark.parametrize("first", range(0, 500, 100))
def test_every_row_is_applied_once_and_the_model_is_the_undisturbed_one(first):
    fired = simulate_all(range(first, first + 100)).keys()
    assert fired >= {*MESSAGE_FAULTS, *MEMBER_FAULTS, "rollback"}
    assert len(fired & set(TRANSFER_FAULTS)) >= len(TRANSFER_FAULTS) // 2


def forgetting_the_last_step(shard, piece, contribution, push=Shard.push):
    shard.keeps_past = False
    push(shard, piece, contribution)


def going_back_a_step(ledger, steps, take_back=Ledger.take_back):
    take_back(ledger, [*steps, max(0, ledger.step - 1)])


def trusting_half_loaded_state(server, generation, halt=Server.halt):
    server._whole = True
    return halt(server, generation)


def awaiting_no_transfer(arrivals, peer, question, expect=Arrivals.expect):
    expect(arrivals, peer, replace(question, fields={**question.fields, "parts": 0}))


@pytest.mark.parametrize(
    ("owner", "name", "bug", "said"),
    [
        (Shard, "push", forgetting_the_last_step, "the model differs"),
        (Ledger, "take_back", going_back_a_step, "count of rows|exactly once"),
        (Server, "halt", trusting_half_loaded_state, "count of rows|exactly once|the model differs"),
        (Arrivals, "expect", awaiting_no_transfer, "exactly once|the model differs"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, said):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=said):
        list(map(simulate, range(500)))
