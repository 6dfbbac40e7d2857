"""Seeded schedules of lost, late, repeated and reordered messages, splits and crashes."""

import pytest
from simulator import MEMBER_FAULTS, MESSAGE_FAULTS, simulate, simulate_all

from paceline.ps.ledger import Ledger
from paceline.ps.server import Server
from paceline.ps.shard import Shard


@pytest.mark.parametrize("first", range(0, 500, 100))
def test_every_row_is_applied_once_and_the_model_is_the_undisturbed_one(first):
    assert simulate_all(range(first, first + 100)).keys() >= {*MESSAGE_FAULTS, *MEMBER_FAULTS, "rollback"}


def forgetting_the_last_step(shard, piece, contribution, push=Shard.push):
    shard.keeps_past = False
    push(shard, piece, contribution)


def going_back_a_step(ledger, steps, take_back=Ledger.take_back):
    take_back(ledger, [*steps, max(0, ledger.step - 1)])


def trusting_half_loaded_state(server, generation, halt=Server.halt):
    server._whole = True
    return halt(server, generation)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "said"),
    [
        (Shard, "push", forgetting_the_last_step, "the model differs"),
        (Ledger, "take_back", going_back_a_step, "count of rows|exactly once"),
        (Server, "halt", trusting_half_loaded_state, "count of rows|exactly once|the model differs"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, said):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError, match=said):
        list(map(simulate, range(500)))
