"""A user's data: loaders, sampling, iterable data sets, tables, and batches of any form."""

import dataclasses
import os
import random
from collections import Counter, UserDict, namedtuple
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from plain import batches_in_order, batches_of_run, plain_arrays
from support import ROOT, arrays, assert_close, assert_same_bits, write
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import IterableDataset

import paceline
from paceline import InputError, PacelineError
from paceline.models.pytorch.tensors import to_device
from paceline.trainer import checkpoints

ROWS, BATCH = 53, 10
INPUTS = torch.randn(ROWS, 3, generator=torch.Generator().manual_seed(0))
train = partial(paceline.train, batch=BATCH, device="cpu", threads=1, quiet=True)


def job(data, **fields):
    return paceline.Job(
        model=lambda: nn.Linear(3, 1),
        data=data,
        loss=lambda model, batch: (model(batch)[:, 0] - batch.prod(1)).square().mean(),
        optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.9),
        **fields,
    )


class Augmented(torch.utils.data.Dataset):
    def __init__(self, fails_at=None, dies_at=None):
        self.fails_at, self.dies_at, self.readers = fails_at, dies_at, set()

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.readers.add(os.getpid())
        if index == self.dies_at:
            os._exit(1)
        if index == self.fails_at:
            raise KeyError("a missing file")
        return INPUTS[index] + torch.rand(()) + np.random.rand() + random.random()


def jittered(items):
    return torch.stack(items) + torch.rand(())


def test_loaders_read_elsewhere_and_change_no_bit(tmp_path):
    summaries, sets = [], [Augmented(), Augmented()]
    for count, data in enumerate(sets):
        own = job(data, valid=data, collate=jittered, num_workers=3 * count)
        summaries.append(train(own, out=tmp_path / str(count), epochs=2))
    assert_same_bits(arrays(tmp_path / "1", "last"), arrays(tmp_path / "0", "last"))
    assert summaries[0]["valid"] == summaries[1]["valid"]
    assert [each.readers for each in sets] == [{os.getpid()}, set()]


@pytest.mark.slow
def test_loaders_change_no_bit_on_a_balanced_cluster(tmp_path):
    exact = partial(train, epochs=3, exact=True, grain=2)
    exact(job(Augmented(), collate=jittered), out=tmp_path / "alone")
    exact(job(Augmented(), collate=jittered, num_workers=2), out=tmp_path / "many", workers=2, slowdown=(1, 4))
    assert_same_bits(arrays(tmp_path / "many"), arrays(tmp_path / "alone"))


@pytest.mark.parametrize(
    ("fault", "said"), [("fails_at", "(?s)in __getitem__.*a missing file"), ("dies_at", "loader process has died")]
)
def test_a_loaders_failure_ends_the_run(tmp_path, fault, said):
    with pytest.raises(PacelineError, match=said):
        train(job(Augmented(**{fault: 44}), num_workers=2), out=tmp_path, shuffle=False, check_data=False)


def test_drop_last_leaves_out_the_short_batch(tmp_path):
    summary = train(job(INPUTS, drop_last=True), out=tmp_path, epochs=2, shuffle=False)
    assert (summary["steps"], summary["rows"]) == (10, 100)
    assert_same_bits(arrays(tmp_path), plain_arrays(job(INPUTS), batches_in_order(ROWS, BATCH, 10, drop_last=True)))
    shuffled = batches_of_run(job(INPUTS, drop_last=True), BATCH, 50, shuffle=True)
    assert {index for batch in shuffled for index in batch} == set(range(ROWS)), "Each epoch drops other rows."
    with pytest.raises(InputError, match="data has changed"):
        train(job(INPUTS), out=tmp_path, epochs=3, resume=True)


def test_weighted_draws_follow_the_weights_and_repeat(tmp_path):
    own = job(INPUTS, sample_weights=[0.0] * 13 + [1.0] * 20 + [4.0] * 19 + [0.0])
    batches = batches_of_run(own, BATCH, 600)
    drawn = Counter(index for batch in batches for index in batch)
    assert set(drawn) == set(range(13, 52))
    assert sum(drawn[index] for index in range(33, 52)) / drawn.total() == pytest.approx(76 / 96, abs=0.02)
    assert batches[:6] != batches[6:12]
    train(own, out=tmp_path, steps=4)
    train(own, out=tmp_path, steps=15, resume=True)
    assert_same_bits(arrays(tmp_path), plain_arrays(own, batches[:15]))


@pytest.mark.parametrize("seed", range(3))
def test_bucketed_batches_hold_each_item_once_and_little_padding(seed):
    lengths = np.random.default_rng(seed).integers(1, 200, rows := 1234 + seed)
    steps = -(-rows // 8)
    batches = batches_of_run(job(range(rows), lengths=lengths), 8, 2 * steps, shuffle=True)
    for epoch in (batches[:steps], batches[steps:]):
        assert sorted(index for batch in epoch for index in batch) == list(range(rows))
        assert sum(lengths[batch].max() * len(batch) for batch in epoch) < 1.08 * lengths.sum()
        assert abs(np.corrcoef([lengths[batch].max() for batch in epoch], range(steps))[0, 1]) < 0.3
    assert batches[:steps] != batches[steps:]


class Stream(IterableDataset):
    def __init__(self, rows=ROWS):
        self.rows, self.read = rows, []

    def __iter__(self):
        for index in range(self.rows):
            yield INPUTS[index % ROWS]


class Seekable(Stream):
    """With `forgets`, it loses items when it is restored, as one with a shuffling buffer does."""

    def __init__(self, forgets=0):
        super().__init__(1000)
        self.position, self.forgets = 0, forgets

    def __iter__(self):
        while self.position < self.rows:
            self.position += 1
            self.read.append(self.position)
            yield INPUTS[(self.position - 1) % ROWS]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"] and state["position"] + self.forgets


@pytest.mark.parametrize(
    ("rows", "fields"), [(53, {}), (50, {}), (7, {}), (53, {"drop_last": True}), (53, {"num_workers": 2})], ids=str
)
def test_an_iterable_data_set_finds_its_end_and_resumes(tmp_path, rows, fields):
    own, per_epoch = (
        job(Stream(rows), valid=Stream(23), **fields),
        len(range(0, rows - 9 * ("drop_last" in fields), BATCH)),
    )
    train(own, out=tmp_path, steps=min(2, per_epoch))
    train(own, out=tmp_path, steps=per_epoch + 1, resume=True)
    summary = train(own, out=tmp_path, epochs=3, resume=True)
    assert [(each["step"], each["complete"], each["valid"]["rows"]) for each in summary["epochs"]] == [
        (epoch * per_epoch, True, 23) for epoch in (1, 2, 3)
    ]
    batches = batches_in_order(rows, BATCH, 3 * per_epoch, "drop_last" in fields)
    assert_same_bits(arrays(tmp_path, "last"), plain_arrays(job(INPUTS), batches))
    assert train(own, out=tmp_path, epochs=3, auto_resume=True) == summary


@pytest.mark.parametrize("forgets", [0, 3])
def test_a_saved_position_spares_the_items_before_it_if_it_holds(tmp_path, forgets):
    train(job(Seekable(forgets)), out=tmp_path, steps=60)
    train(job(data := Seekable(forgets)), out=tmp_path, steps=63, resume=True)
    assert (0 < len(data.read) < 200) == (not forgets)
    batches = [[index % ROWS for index in range(first, first + BATCH)] for first in range(0, 630, BATCH)]
    assert_same_bits(arrays(tmp_path), plain_arrays(job(INPUTS), batches))


@pytest.mark.parametrize("cluster", [{"workers": 3}, {"workers": 2, "servers": 1}], ids=str)
@pytest.mark.slow
def test_an_iterable_data_set_gives_one_model_on_a_cluster(tmp_path, cluster):
    summary = train(job(Stream(52), num_workers=1), out=tmp_path / "short", epochs=3, **cluster)
    assert [each["rows"] for each in summary["epochs"]] == [52] * 3
    assert_close(arrays(tmp_path / "short"), plain_arrays(job(INPUTS), batches_in_order(52, BATCH, 18)), 1e-6)
    train(job(Seekable()), out=tmp_path / "long", steps=30, **cluster)
    assert checkpoints.pick(tmp_path / "long").progress.bookmark["batch"]["state"] == {"position": 290}
    assert paceline.check(job(Stream(25)), batch=BATCH, steps=5, quiet=True, **cluster)["same"]


def test_epochs_of_other_lengths_are_evened_out_with_a_warning(tmp_path):
    class Uneven(Stream):
        def set_epoch(self, epoch):
            self.rows = [25, 17, 40][epoch]

    with pytest.warns(UserWarning, match="does not have 25 items in every epoch"):
        train(job(Uneven()), out=tmp_path, epochs=3)
    whole = batches_in_order(25, BATCH, 3)
    batches = [*whole, range(10), [*range(10, 17), 0, 1, 2], range(3, 8), *whole]
    assert_same_bits(arrays(tmp_path), plain_arrays(job(INPUTS), batches))


@pytest.mark.heavy
def test_hugging_face_data_sets_are_read_by_index_or_as_a_stream(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"x": INPUTS.tolist()}).with_format("torch")
    expected = plain_arrays(job(INPUTS), batches_in_order(ROWS, BATCH, 12))

    def of(data):
        return job(data, collate=lambda items: torch.stack([item["x"] for item in items]))

    train(of(table), out=tmp_path / "indexed", epochs=2, shuffle=False)
    next(iter(glimpsed := table.to_iterable_dataset(4).with_format("torch")))
    train(of(glimpsed), out=tmp_path / "streamed", steps=4)
    assert checkpoints.pick(tmp_path / "streamed").progress.bookmark["batch"]["number"] == 3
    train(of(table.to_iterable_dataset(4).with_format("torch")), out=tmp_path / "streamed", epochs=2, resume=True)
    for name in ("indexed", "streamed"):
        assert_same_bits(arrays(tmp_path / name), expected)
    for name, stops in {"once": [12], "twice": [4, 9, 12]}.items():
        for steps in stops:
            shuffled = table.to_iterable_dataset(4).shuffle(seed=1, buffer_size=8).with_format("torch")
            train(of(shuffled), out=tmp_path / name, steps=steps, auto_resume=True)
    assert_same_bits(arrays(tmp_path / "twice"), arrays(tmp_path / "once"))
    with pytest.raises(InputError, match="one of its splits"):
        of(datasets.DatasetDict(train=table))


class Unseeded(Stream):
    def __iter__(self):
        return iter(torch.tensor(np.random.default_rng().random((ROWS, 3)), dtype=torch.float32))


@pytest.mark.parametrize(
    ("data", "fields", "options", "reason"),
    [
        (iter(INPUTS), {}, {}, "read only once"),
        (Unseeded(), {}, {}, "other items each time"),
        (Stream(0), {}, {}, "no items"),
        (Stream(), {}, {"shuffle": True}, "its own order"),
        (Stream(), {}, {"holdout": 0.1}, "--holdout needs items by index"),
        (Stream(5), {"drop_last": True}, {}, "leave no batch"),
        (INPUTS[:5], {"drop_last": True}, {}, "leave no batch"),
        (INPUTS, {"sample_weights": [1, 2]}, {}, "one for each of 53"),
        (INPUTS, {"sample_weights": [-1] * ROWS}, {}, "at least 0"),
        (INPUTS, {"num_workers": -1}, {}, "whole number"),
        (INPUTS, {}, {"min_count": 2}, "the model has none"),
        (INPUTS, {}, {"label": "y"}, "only to a job that is given DATA"),
        (None, {}, {}, "has no data"),
    ],
)
def test_data_that_cannot_work_is_refused(tmp_path, data, fields, options, reason):
    with pytest.raises(InputError, match=reason):
        train(job(data, **fields), out=tmp_path, **options)


def test_a_batch_of_any_form_reaches_the_device():
    @dataclasses.dataclass(frozen=True)
    class Sample:
        tokens: object
        name: str = "a"

    class Encoding(UserDict):
        pass

    encoding, pair = Encoding(ids=torch.ones(2)), namedtuple("Pair", "left right")
    encoding.words = ["kept"]
    packed = pack_sequence([torch.ones(3), torch.ones(2)])
    moved = to_device({"a": Sample(encoding), "b": [pair(packed, torch.ones(1))]}, torch.device("meta"))
    sample, ((sequence, tensor),) = moved["a"], moved["b"]
    assert (type(sample.tokens), sample.tokens.words, sample.name, type(moved["b"][0])) == (
        Encoding,
        ["kept"],
        "a",
        pair,
    )
    assert [each.is_meta for each in (sample.tokens["ids"], sequence.data, tensor)] == [True] * 3
    assert not sequence.batch_sizes.is_meta
    assert not encoding["ids"].is_meta, "The original is left alone."


TABLE_JOB = ROOT / "examples/pytorch/table_model.py"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Row 70 is bad. The user `rare` occurs once."""
    drawn, lines = random.Random(0), ["user,tags,price,day,click"]
    for row in range(400):
        user, tags = drawn.randrange(12), drawn.sample("abcde", drawn.randrange(4))
        cells = [
            "rare" if row == 5 else f"u{user}",
            "|".join(tags),
            f"{drawn.random():.3f}",
            f"2024-01-{1 + row % 28:02d}",
        ]
        lines.append(",".join([*cells, "maybe" if row == 70 else str(int(user % 2 or "a" in tags))]))
    return write(tmp_path_factory.mktemp("table") / "rows.csv", lines)


def test_a_batch_of_a_table_holds_each_column(tmp_path, table):
    seen = []

    def loss(model, batch):
        seen.append(batch)
        return model(batch["price"][:, None]).mean()

    own = replace(job(None), model=lambda columns: seen.append(columns) or nn.Linear(1, 1), loss=loss)
    train(own, table, out=tmp_path, steps=1, batch=30, shuffle=False, lists="tags", bad_rows="skip")
    columns, batch = seen[0], seen[-1]
    users, tags, prices, _, clicks = zip(
        *(line.split(",") for line in table.read_text().splitlines()[1:31]), strict=True
    )
    assert (columns.label, columns.numbers, columns.categories, columns.lists) == (
        "click",
        ["price"],
        ["user"],
        ["tags"],
    )
    assert batch["click"].tolist() == list(map(float, clicks))
    assert len(set(zip(users, batch["user"].tolist(), strict=True))) == len(set(users)) == len(batch["user"].unique())
    assert batch["price"].argsort(stable=True).tolist() == np.argsort(prices, kind="stable").tolist()
    assert batch["day"].shape == (30, columns.times["day"])
    sizes = batch["tags"].offsets.diff(append=torch.tensor([len(batch["tags"].ids)]))
    assert sizes.tolist() == [len(each.replace("|", "")) for each in tags]


@pytest.mark.parametrize("cluster", [{"micro_batch": 7}, pytest.param({"workers": 2}, marks=pytest.mark.slow)], ids=str)
def test_a_table_job_admits_evicts_and_scores(tmp_path, table, cluster):
    options = {"epochs": 3, "batch": 20, "lists": "tags", "bad_rows": "skip", "test": table, "arg": {"lr": 0.02}}
    options |= {"min_count": 4, "max_age": 10}
    summary = train(TABLE_JOB, table, out=tmp_path / "alone", **options)
    train(TABLE_JOB, table, out=tmp_path / "parts", **options, **cluster)
    found = arrays(tmp_path / "alone")
    assert_close(arrays(tmp_path / "parts"), found, 1e-4)
    assert (len(found["categories.ids"]), summary["skipped_rows"], summary["test"]["rows"]) == (12, 1, 399)
    assert summary["test"]["auc"] > 0.95
    model = paceline.load(tmp_path / "alone", job=TABLE_JOB)
    assert model.evaluate(table, bad_rows="skip") == pytest.approx(summary["test"])
    scores = model.predict(table, bad_rows="skip")
    assert scores.shape == (400,)
    records = [
        {"user": "u1", "tags": "a", "price": 0.5, "day": "2024-01-02"},
        {"user": "u2", "tags": "b", "price": 0.5, "day": "2024-01-02"},
    ]
    assert (model.predict(records) > 0.5).tolist() == [True, False]


def test_a_table_jobs_ids_leave_once_they_are_old(tmp_path):
    rows = write(tmp_path / "rows.csv", ["user,click", *(f"u{row // 10},{row % 2}" for row in range(200))])
    train(TABLE_JOB, rows, out=tmp_path / "run", shuffle=False, max_age=3)
    assert len(arrays(tmp_path / "run")["categories.ids"]) in (3, 4)
