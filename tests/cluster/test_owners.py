"""Servers write, read and move their own rows. Most of these run on the simulator's network, with no faults."""

import errno
import json
import os
import random
import shutil
from collections import Counter, deque
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import product

import faults
import numpy as np
import pytest
from simulator import BATCH, SAVED_AT, STEPS, Process, new_executor, save, simulated, state_in, undisturbed
from support import assert_same_bits, json_lines, state, train

from paceline.embedding.shards import logical_shards
from paceline.errors import InputError, PacelineError
from paceline.ps import files, saved
from paceline.ps.layout import Part
from paceline.ps.placement import Placement, ReplicaStatus, agree, parse_shard_name
from paceline.trainer import checkpoints
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.executor import MembershipChanged, Position, StateLost
from paceline.transport.message import Message

HALFWAY = Position(SAVED_AT, SAVED_AT * BATCH)
FINAL = undisturbed() | {"seen": [1] * STEPS * BATCH}


@contextmanager
def cluster(folder, checkpoint=None, **options):
    """Yield a world and its executor after `SAVED_AT` steps, which are taken or else loaded."""
    defaults = {"sharing": 1, "sync": "sync", "workers": 2, "servers": 2, "replicas": 1, "allreduce": False}
    with simulated(0, folder, **defaults | options) as world:
        (executor := new_executor(world)).regroup()
        executor.reset(HALFWAY if checkpoint else Position(0, 0), 0)
        deque(executor.restore(checkpoint) if checkpoint else executor.train(0, SAVED_AT, world.setup.schedule()), 0)
        yield world, executor


def halfway(folder, **options):
    with cluster(folder, **options) as (world, executor):
        return save(world, executor.freeze(SAVED_AT), HALFWAY)


def finished(world, executor):
    deque(executor.train(SAVED_AT, STEPS, world.setup.schedule((1.0,) * len(executor.workers))), 0)
    return state_in(list(save(world, executor.freeze(STEPS), Position(STEPS, STEPS * BATCH)).parts()))


def servers(world):
    return [world.processes[each] for each in world.membership.present("server")]


@pytest.fixture
def reads(monkeypatch):
    """Count who reads each part."""
    counts = {"servers": Counter(), "coordinator": Counter()}
    for who, module in (("servers", "paceline.ps.files"), ("coordinator", "paceline.cluster.checkpoint_loading")):

        def read(folder, name, checksum, counted=counts[who]):
            counted[name] += 1
            return saved.read_part(folder, name, checksum)

        monkeypatch.setattr(f"{module}.read_part", read)
    return counts


@pytest.mark.parametrize("sharing", [0, 0.5, 1])
@pytest.mark.parametrize(
    ("before", "after"),
    [({}, {"servers": 3, "replicas": 2}), ({"servers": 4}, {"allreduce": True}), ({"allreduce": True}, {"servers": 4})],
    ids=str,
)
def test_a_checkpoint_loads_on_any_shape_and_only_unshared_rows_pass_the_coordinator(tmp_path, sharing, before, after):
    with cluster(tmp_path, halfway(tmp_path, sharing=sharing, **before), sharing=sharing, **after) as (world, executor):
        assert finished(world, executor) == FINAL
        assert (world.relayed_bytes == 0) == all(each.sees_folder for each in servers(world))
    assert not list(tmp_path.glob(".saving*"))


def test_in_a_mixed_cluster_only_the_server_without_storage_streams(tmp_path):
    with cluster(tmp_path) as (world, executor):
        world.sharing = 0
        Process(world, "server", 2)
        executor.regroup()
        checkpoint = save(world, executor.freeze(SAVED_AT), HALFWAY)
    parts = dict(zip(checkpoint.checksums, checkpoint.parts(), strict=True))
    streamed = [parts[name] for name, shard in checkpoint.table_shards.items() if shard == "2/3"]
    assert world.relayed_bytes == sum(each.nbytes for part in streamed for each in part.arrays().values()) > 0


@pytest.mark.parametrize(("count", "readers"), [(4, 1), (2, 1), (8, 2), (3, 3)])
def test_a_part_is_read_only_by_servers_that_may_own_its_rows(tmp_path, reads, count, readers):
    checkpoint = halfway(tmp_path, servers=4)
    for name, part in zip(checkpoint.checksums, checkpoint.parts(), strict=True):
        for ids, _ in part.tables.values():
            number, of = parse_shard_name(checkpoint.table_shards[name])
            assert set(logical_shards(ids) % of) == {number}
    with cluster(tmp_path, checkpoint, servers=count):
        expected = {name: readers if name in checkpoint.table_shards else 1 for name in checkpoint.checksums}
        assert reads == {"servers": expected, "coordinator": {}}


def test_an_origin_whose_manifest_does_not_say_who_wrote_what_is_read_by_the_servers(tmp_path, reads):
    origin = halfway(tmp_path / "earlier").path
    manifest = saved.read_manifest(origin)
    del manifest["table_portions"]
    saved.write_manifest(origin / saved.MANIFEST, manifest)
    with cluster(tmp_path / "run", Checkpoint.open(origin), origin=str(origin), servers=3) as (world, executor):
        assert finished(world, executor) == FINAL
    assert not reads["coordinator"]


@pytest.mark.parametrize("sharing", [0, 1])
@pytest.mark.parametrize("harm", ["remove", "header", "values"])
def test_damage_to_any_part_is_found_and_named(tmp_path, sharing, harm):
    checkpoint = halfway(tmp_path)
    with cluster(tmp_path, checkpoint, sharing=sharing) as (_, executor):
        for name, read in product(checkpoint.checksums, (executor.restore, executor.verify)):
            content = (file := checkpoint.path / name).read_bytes()
            file.unlink()
            if harm != "remove":
                file.write_bytes(content[:9] + b"?" + content[10:] if harm == "header" else content[:-1] + b"\x55")
            executor.reset(HALFWAY, 0)
            with pytest.raises(saved.CheckpointDamaged, match=name):
                deque(read(checkpoint), 0)
            file.write_bytes(content)


def test_a_load_reports_progress_up_to_the_whole(tmp_path):
    checkpoint = halfway(tmp_path)
    with cluster(tmp_path, checkpoint, allreduce=True) as (_, executor):
        executor.reset(HALFWAY, 0)
        shares = list(executor.restore(checkpoint))
    assert shares == sorted(set(shares))
    assert (len(shares) > 2, shares[-1]) == (True, 1)


@pytest.mark.parametrize("replicas", [1, 2])
def test_rows_move_between_servers_and_not_through_the_coordinator(tmp_path, replicas):
    with cluster(tmp_path, replicas=replicas, sharing=0) as (world, executor):
        Process(world, "server", 2)
        assert executor.regroup() == HALFWAY
        world.membership.leave(servers(world)[0].peer)
        assert executor.regroup() == HALFWAY
        assert (world.relayed_bytes, world.transferred_bytes > 0) == (0, True)
        assert finished(world, executor) == FINAL


@pytest.mark.parametrize("regroups", [False, True])
def test_a_transfer_that_is_repeated_after_further_steps_undoes_none(tmp_path, monkeypatch, regroups):
    def send(process, address, message, really=Process.send):
        sent.append((address, Message(message.kind, message.fields, deepcopy(message.arrays))))
        really(process, address, message)

    monkeypatch.setattr(Process, "send", send)
    with cluster(tmp_path) as (world, executor):
        sent = []
        Process(world, "server", 2)
        executor.regroup()
        deque(executor.train(SAVED_AT, STEPS, world.setup.schedule()), 0)
        if regroups:
            executor.regroup()
        assert sent
        for address, message in sent:
            assert not list(world.at[address].host.handle(b"", message))
        assert state_in(list(executor.dump(STEPS))) == FINAL


def test_a_new_coordinator_takes_no_answer_to_the_old_one_for_its_own(tmp_path):
    with cluster(tmp_path) as (world, _):
        world.inbox.append((world.membership.present("worker")[0], Message("done", {"ticket": 1})))
        assert new_executor(world, life=1).regroup() == HALFWAY


def test_servers_that_cannot_reach_each_other_are_told_so(tmp_path, monkeypatch):
    with cluster(tmp_path) as (world, executor):
        monkeypatch.setattr(Process, "send", lambda *_: None)
        monkeypatch.setattr(executor._dispatcher, "_retries", 0)
        Process(world, "server", 2)
        with pytest.raises(PacelineError, match=r"No answer from server.*reach each other"):
            executor.regroup()


def test_a_replaced_server_that_wakes_up_writes_to_no_checkpoint(tmp_path):
    with cluster(tmp_path, replicas=2) as (world, executor):
        frozen, stalled = servers(world)[0], []
        frozen.host._files._start = stalled.append
        world.later(0.5, lambda: world.lose(frozen.peer))
        checkpoint = save(world, executor.freeze(SAVED_AT), HALFWAY)
        assert (world.fired["save from a replica"], len(stalled)) == (1, 1)
        before = sorted(tmp_path.rglob("*"))
        stalled[0]()
        assert sorted(tmp_path.rglob("*")) == before
    with cluster(tmp_path, checkpoint) as (world, executor):
        assert finished(world, executor) == FINAL


def test_a_save_that_loses_a_shards_only_copy_leaves_nothing(tmp_path):
    with cluster(tmp_path) as (world, executor):
        write = executor.freeze(SAVED_AT)
        world.later(0.06, lambda: world.lose(servers(world)[1].peer))
        servers(world)[1].host._files._start = lambda _: None
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(StateLost):
            save(world, write, HALFWAY)
    assert sorted(tmp_path.rglob("*")) == before


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def elsewhere(draft, *given):
    (mirror := draft.with_name("mirror")).mkdir(exist_ok=True)
    return saved.write_part(mirror, *given)


def diverged(draft, number, *_):
    return saved.write_part(draft, number, Part({("a", 0): np.full((1, 1), np.nan, np.float32)}, {}))


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (full_disk, r"Cannot write the checkpoint .*No space left on device \(on server .*--resume"),
        (elsewhere, r"server \d wrote part-\d+.safetensors .* does not find"),
        (diverged, "Training has diverged: after step 3"),
    ],
)
def test_a_servers_failed_write_ends_the_save_with_its_cause(tmp_path, monkeypatch, write, said):
    monkeypatch.setattr(files, "write_part", write)
    with pytest.raises(PacelineError, match=said) as raised:
        halfway(tmp_path)
    assert not isinstance(raised.value, MembershipChanged)
    assert not [*tmp_path.glob(".saving*"), *checkpoints.saved(tmp_path)]


def test_a_server_whose_storage_hangs_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(Process, "in_background", lambda *_: None)
    with pytest.raises(PacelineError, match=r"server 0 has written no part.*timeout=SECONDS"):
        halfway(tmp_path, timeout=1)


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        ("write snapshot", {"draft": "checkpoints"}),
        ("write snapshot", {"draft": ".saving-0/.."}),
        ("load file", {"checkpoint": "../checkpoints/step-000000003"}),
        ("load file", {"file": "../step-000000003/part-00000.safetensors"}),
    ],
)
def test_a_message_cannot_name_a_path(tmp_path, kind, wrong):
    with cluster(tmp_path) as (world, executor):
        executor.freeze(SAVED_AT)
        fields = {"generation": 1, "step": SAVED_AT, "shard": "0/2", "first": 0, "known": 0, "shards": []}
        fields |= {"checkpoint": "step-000000003", "file": "part-00000.safetensors", "sha256": ""}
        ((_, reply),) = servers(world)[0].host.handle(b"", Message(kind, fields | wrong))
    assert "is not the name of" in reply.fields["reason"]


def loads(placement):
    return Counter(server for server, _ in placement.copies())


@pytest.mark.parametrize(
    "sizes", [(1, 1), (4,), (2, 2), (2, 2, 2), (3, 2, 1), (1,) * 5, (8, 8), (5, 2), (3, 1)], ids=str
)
def test_replicas_lie_on_other_machines_as_evenly_as_can_be(sizes):
    for seed in range(20):
        everyone = [(machine, number) for machine, size in enumerate(sizes) for number in range(size)]
        random.Random(seed).shuffle(everyone)
        placement = Placement.over(everyone, 2, lambda server: server[0])
        assert [server for server, _ in placement.primaries()] == everyone
        assert all(one != other and (one[0] != other[0] or len(sizes) == 1) for one, other in placement.holders)
        outside = len(everyone) - max(sizes) or max(sizes)  # These must take the largest machine's replicas.
        assert max(loads(placement).values()) == 1 + -(-max(sizes) // outside)


@pytest.mark.parametrize("machines", [1, 2, 3])
@pytest.mark.parametrize("lost", range(6))
def test_a_replacement_gets_only_the_lost_copies_wherever_it_ranks(machines, lost):
    def machine(server):
        return server % machines

    before, new = Placement.over(range(6), 2, machine), lost + 6
    left = [each for each in range(6) if each != lost]
    held = {
        each: {name: ReplicaStatus(0, [], 0, 0) for holder, name in before.copies() if holder == each} for each in left
    }
    after = Placement.over([*left, new], 2, machine, agree(held, None, False).placement)
    assert set(after.copies()) - set(before.copies()) == {(new, name) for each, name in before.copies() if each == lost}
    assert len({server for server, _ in after.primaries()}) == 6


@pytest.mark.parametrize("shared", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["shared", "mixed"])
def test_real_servers_save_resume_past_damage_and_test_the_best_epoch(rows, unseen_rows, tmp_path, monkeypatch, shared):
    log, run = tmp_path / "relayed", tmp_path / "run"
    planned = {("coordinator", 0): partial(faults.log_table_bytes, log)}
    planned |= {} if shared else {("server", 1): faults.see_no_shared_storage}
    job = {"exact": True, "valid": unseen_rows, "test": unseen_rows, "lr": 0.05, "min_count": 2, "checkpoint_every": 8}
    expected = train(rows, tmp_path / "alone", epochs=5, **job)
    assert expected["final_step"] < expected["steps"]
    with faults.injected(planned):
        train(rows, run, shape=(1, 2), **job)
    last = checkpoints.pick(run, "last")
    (last.path / max(last.table_shards)).write_bytes(b"")
    with faults.injected(planned), monkeypatch.context() as launcher:
        launcher.setattr(Checkpoint, "parts", None)
        summary = train(rows, run, resume=True, shape=(2, 3), replicas=2, epochs=5, **job)
    events = json_lines(run / "events.jsonl")
    assert [each["step"] for each in events if each["event"] == "resume"] == [8]
    assert [max(last.table_shards) in each["message"] for each in events if each["event"] == "damage"] == [True]
    assert [summary[name] for name in ("rows", "final_step", "test")] == [
        expected[name] for name in ("rows", "final_step", "test")
    ]
    assert_same_bits(state(run), state(tmp_path / "alone"))
    assert (sum(json_lines(log)) == 0) == shared


def test_a_cluster_that_finds_no_whole_checkpoint_refuses_and_moves_nothing(trained, rows, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    for path in (before := checkpoints.saved(run)).values():
        (path / "part-00001.safetensors").unlink()
    with pytest.raises(InputError, match=r"step-000000022/part-00001"):
        train(rows, run, resume=True, epochs=3, shape=(1, 1))
    assert checkpoints.saved(run) == before
    assert json.loads((run / "summary.json").read_text())["steps"] == 22
