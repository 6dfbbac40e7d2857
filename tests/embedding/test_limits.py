"""Admission and eviction: against plain dicts, and the same on any cluster."""

import json
from collections import Counter, defaultdict

import numpy as np
import pytest
from support import arrays, assert_same_bits, row, state, train, write

import paceline
from paceline.embedding import limited, table
from paceline.embedding.limited import Limits
from paceline.embedding.rules import Momentum
from paceline.embedding.shards import logical_shards
from paceline.embedding.table import HashTable, TableSpec
from paceline.ps.layout import Layout, ModelSpec
from paceline.ps.ledger import Slice
from paceline.ps.shard import Contribution, Shard, Snapshot
from paceline.trainer import checkpoints

SPEC = TableSpec(2, 0.1, key=3)
# Ids of a few logical shards, so that quotas bind.
CROWDED = (everything := np.arange(60_000, dtype=np.uint64))[np.isin(logical_shards(everything), (0, 1, 2, 1023))]
LIMITS = {"min_count": 2, "max_ids": 1500, "max_age": 6}
LINEAR = {"job": "linear", "batch": 50, "epochs": 1, "alpha": 0.1}


class Reference:
    """The rules as the manual gives them, with Momentum(lr=1, momentum=0.5)."""

    def __init__(self, limits):
        self.limits, self.held, self.waiting = limits, {}, {}
        self.shard = dict(zip(CROWDED.tolist(), logical_shards(CROWDED).tolist(), strict=True))
        self.first = dict(zip(CROWDED.tolist(), HashTable(SPEC, 0).read(CROWDED), strict=True))

    def step(self, number, rows):
        for key, count in Counter(key for each in rows for key in each).items():
            total = count + self.waiting.pop(key, (0, 0))[1]
            if key not in self.held and total < self.limits.min_count:
                self.waiting[key] = number, total
                continue
            _, value, velocity = self.held.get(key, (0, self.first[key], np.zeros(2, np.float32)))
            velocity = velocity / 2 + np.float32(count / len(rows))
            self.held[key] = number, value - velocity, velocity
        for kept, quotas in ((self.held, self.limits.quotas()), (self.waiting, self.limits.counter_quotas())):
            room = Counter()
            for key in sorted(kept, key=lambda key: (kept[key][0], key), reverse=True):
                room[self.shard[key]] += 1
                too_old = self.limits.max_age and number - kept[key][0] >= self.limits.max_age
                if too_old or room[self.shard[key]] > quotas[self.shard[key]]:
                    del kept[key]

    def contents(self):
        held = {key: (last, value.tolist(), speed.tolist()) for key, (last, value, speed) in self.held.items()}
        return held, dict(self.waiting)


def contents(parts):
    held, waiting = {}, {}
    for part in parts:
        for name, (ids, rows) in part.tables.items():
            entries = zip(ids.tolist(), part.last_steps[name].tolist(), rows.tolist(), strict=True)
            held |= {key: (last, *values) for key, last, values in entries}
        for counters in part.counters.values():
            waiting |= {key: (last, count) for key, last, count in counters.tolist()}
    return held, waiting


def servers(limits, count, step=0, parts=()):
    layout = Layout(ModelSpec({}, {"t": SPEC}, Momentum(1, 0.5), limits=limits), count)
    shards = [Shard(layout, index, step) for index in range(count)]
    for part in parts:
        for shard, share in zip(shards, layout.split(part), strict=True):
            shard.load(share)
    return layout, shards


def push(layout, shards, step, rows, cut):
    for start, stop in ((cut, len(rows)), (0, cut)):
        ids, counts = np.unique(
            np.array([key for each in rows[start:stop] for key in each], np.uint64), return_counts=True
        )
        for shard, places in zip(shards, layout.route(ids), strict=True):
            own = counts[places[::-1]]
            sums = {"t": np.tile(own[:, None], 2).astype(np.float32)}
            given = Contribution(stop - start, sums, {"t": ids[places[::-1]]}, sightings={"t": own.astype(np.uint32)})
            shard.push(Slice(step, start, stop, len(rows)), given)


@pytest.mark.parametrize("seed", range(12))
def test_limits_match_plain_dicts_under_any_slicing_snapshot_and_move(monkeypatch, seed):
    monkeypatch.setattr(table, "PAGE_BYTES", 200)
    monkeypatch.setattr(limited, "PAGE_BYTES", 200)
    monkeypatch.setattr(limited, "_FEWEST_COUNTERS", 3)
    random = np.random.default_rng(seed)
    limits = Limits([1, 3][seed % 2], [None, 2, 2050, 9000][seed // 3], [4, None, 9][seed % 3])
    reference, (layout, shards) = Reference(limits), servers(limits, 1)
    frozen, then, evicted = [], ({}, {}), 0
    for step in range(60):
        common = CROWDED[: random.integers(10, len(CROWDED))]
        rows = [set(random.choice(common, random.integers(12)).tolist()) for _ in range(8)]
        before = set(reference.held)
        reference.step(step + 1, rows)
        push(layout, shards, step, rows, random.integers(1, 8))
        evicted += len(before - reference.held.keys())
        assert contents(part for shard in shards for part in shard.parts()) == reference.contents()
        for shard, places in zip(shards, layout.route(CROWDED), strict=True):
            ids = CROWDED[places].tolist()
            expected = [reference.held[key][1] if key in reference.held else reference.first[key] for key in ids]
            assert shard.tables["t"].read(CROWDED[places]).tolist() == [each.tolist() for each in expected]
        assert contents(each[number] for each in frozen for number in range(len(each))) == then
        if step % 7 == 3:
            frozen, then = list(map(Snapshot, shards)), reference.contents()
        if step % 11 == 10:
            parts = [part for shard in shards for part in shard.parts()]
            layout, shards = servers(limits, random.integers(1, 4), step + 1, parts[::-1])
    assert evicted or (limits.max_ids, limits.max_age) == (None, None)


def test_a_step_that_is_taken_again_reads_the_rows_that_it_evicted():
    layout, (shard,) = servers(Limits(max_ids=1024), 1)
    shard.keeps_past, same_shard = True, CROWDED[logical_shards(CROWDED) == 0][:2]
    push(layout, [shard], 0, [{same_shard[0]}] * 2, 1)
    before = shard.table_rows({"t": same_shard})["t"]
    push(layout, [shard], 1, [set(same_shard)] * 2, 1)
    assert list(contents(shard.parts())[0]) == [same_shard[1]]
    assert (shard.table_rows({"t": same_shard})["t"] != before).all()
    np.testing.assert_array_equal(shard.table_rows({"t": same_shard}, 1)["t"], before)


def test_memory_levels_off_on_an_endless_stream_of_new_ids():
    stored, sizes = limited.LimitedTable(TableSpec(4), 2, Limits(2, 5000)), []
    for step in range(1, 301):
        ids = np.arange(step * 2000, (step + 1) * 2000, dtype=np.uint64)
        stored.sight(ids, (1 + ids % 2).astype(np.uint32), step)
        sizes.append(stored.nbytes)
    assert len(stored) == 5000
    assert sizes[10] < sizes[149] == sizes[-1]


def whole_state(run):
    """With the ages and the counters."""
    held, waiting = contents(checkpoints.pick(run, "last").parts())
    ages = np.array(sorted((key, entry[0]) for key, entry in held.items()), np.uint64)
    counters = np.array(sorted((key, *entry) for key, entry in waiting.items()), np.uint64)
    return state(run) | {"ages": ages, "counters": counters}


def sparse_rows(path, count):
    """Skewed ids, of which some are twice in a row; with a whole batch of bad rows."""
    random = np.random.default_rng(0)
    lines = [" ".join([str(at % 2), *(f"{key}:1" for key in random.zipf(1.1, 60) % 20_000)]) for at in range(count)]
    lines[200:250] = ["bad"] * 50
    return write(path, lines)


@pytest.mark.parametrize("job", ["ctr", "linear"])
def test_limits_give_the_same_bits_across_clusters_resuming_and_a_second_day(job, rows, tmp_path):
    data = rows if job == "ctr" else sparse_rows(tmp_path / "rows", 1000)
    common = {"exact": True, "shuffle": False, "bad_rows": "skip"} | ({} if job == "ctr" else {"base": LINEAR})
    train(data, tmp_path / "alone", epochs=2, checkpoint_every=3, **common, **LIMITS)
    train(data, tmp_path / "one", steps=7, **common, **LIMITS)
    summary = train(data, tmp_path / "one", resume=True, shape=(2, 3), replicas=2, checkpoint_every=2, **common)
    assert sum(each["ids"] for each in summary["servers"]) <= LIMITS["max_ids"]
    train(data, tmp_path / "two", **{"from": tmp_path / "one"}, **common, **({"workers": 2} if job == "ctr" else {}))
    expected = whole_state(tmp_path / "alone")
    assert_same_bits(whole_state(tmp_path / "two"), expected)
    steps = json.loads((tmp_path / "alone/summary.json").read_text())["steps"]
    assert expected["ages"][:, 1].min() == expected["counters"][:, 1].min() == steps - LIMITS["max_age"] + 1


def test_an_id_is_admitted_by_rows_and_not_by_repeats_within_one(tmp_path):
    data = write(tmp_path / "rows", ["1 1:1 1:1 1:1 2:1 3:1", "0 2:1", "1 2:1 3:1", "1 4:1"])
    train(data, tmp_path / "run", base=LINEAR, batch=2, min_count=3, shuffle=False)
    assert arrays(tmp_path / "run")["weights.ids"].tolist() == [2]
    waiting, unknown, admitted = paceline.load(tmp_path / "run").predict(write(tmp_path / "new", ["3:1", "9:1", "2:1"]))
    assert waiting == unknown < admitted


def test_limits_can_begin_tighten_and_end_on_a_later_day(tmp_path):
    def day(number, keys, **settings):
        data = write(tmp_path / f"{number}.svm", [f"1 {key}:1" for key in keys])
        origin = {"from": tmp_path / str(number - 1)} if number else {}
        train(data, tmp_path / str(number), base=LINEAR, batch=1, shuffle=False, **origin, **settings)
        return arrays(tmp_path / str(number))["weights.ids"].tolist()

    assert day(0, [1, 2, 3]) == [1, 2, 3]
    assert day(1, [3, 4, 5], max_age=4, min_count=2) == [1, 2, 3]
    assert day(2, [4]) == [3, 4]
    assert day(3, [6], max_age=2, min_count=1) == [4, 6]
    assert day(4, [7, 8, 9], max_age=10**12) == [4, 6, 7, 8, 9]


def test_scoring_unseen_ids_changes_neither_rows_nor_ages_nor_counters(rows, tmp_path):
    unseen = write(tmp_path / "new", [row(at % 2, categories=[f"new{at}"] * 26) for at in range(4000)])
    train(rows, tmp_path / "plain", epochs=2, **LIMITS)
    train(rows, tmp_path / "scored", epochs=2, valid=unseen, **LIMITS)
    assert_same_bits(whole_state(tmp_path / "scored"), whole_state(tmp_path / "plain"))


def test_fewer_ids_than_logical_shards_is_a_limit_that_holds_with_a_warning(rows, tmp_path):
    heard = defaultdict(list)
    train(rows, tmp_path, max_ids=100, observe=lambda kind, said: heard[kind].append(said))
    assert 90 < len(arrays(tmp_path)["embedding.ids"]) <= 100
    assert any("924 of them can never be kept" in each["text"] for each in heard["notice"])
