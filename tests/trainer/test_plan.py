import itertools
import random

import numpy as np
import pytest
from support import dataset, write

from paceline.ps.ledger import Slice
from paceline.trainer.plan import BatchPlan, RowDataset
from paceline.trainer.slicing import Schedule

COUNT = 70_001  # More than two windows.


def numbered(folder, cuts):
    for number, (first, stop) in enumerate(itertools.pairwise([0, *cuts, COUNT])):
        write(folder / "rows" / str(number), map(str, range(first, stop)))
    return dataset(folder, folder / "rows")


def numbers(plan, piece):
    lines = plan.read(piece)
    return [int(lines.record(at)) for at in range(len(lines))]


def epoch(plan, number=0):
    steps = range(number * plan.steps_per_epoch, (number + 1) * plan.steps_per_epoch)
    return [record for step in steps for record in numbers(plan, plan.whole(step))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("plan"), [])


def test_each_epoch_uses_every_row_once_in_a_new_order(data):
    plan = BatchPlan(data, 999, shuffle=True)
    first, second = epoch(plan), epoch(plan, 1)
    assert sorted(first) == sorted(second) == list(range(COUNT))
    assert first != second
    assert first != epoch(BatchPlan(data, 999, shuffle=True, seed=1))
    assert np.mean(first[:999]) == pytest.approx(COUNT / 2, rel=0.1)
    assert np.mean(np.abs(np.diff(first)) < 128) < 0.02


def test_the_order_is_pinned_so_that_stored_runs_can_resume(data):
    plan = BatchPlan(data, 5, shuffle=True, fraction=0.5)
    assert numbers(plan, plan.whole(0)) == [12182, 19211, 13464, 40062, 57373]


def test_without_shuffling_rows_come_as_written(data):
    assert epoch(BatchPlan(data, 999), 1) == list(range(COUNT))


def test_the_order_ignores_file_cuts_and_batch_size(data, tmp_path):
    cut = numbered(tmp_path, [1000, 1007, 1007, 1024, 50_000])
    assert epoch(BatchPlan(cut, 40_000, shuffle=True)) == epoch(BatchPlan(data, 999, shuffle=True))
    assert cut.fingerprint == data.fingerprint


def test_any_slice_of_any_step_can_be_read_on_demand(data):
    rng, plan = random.Random(0), BatchPlan(data, 999, shuffle=True)
    epochs = [epoch(plan), epoch(plan, 1)]
    for _ in range(30):
        step = rng.randrange(2 * plan.steps_per_epoch)
        start, stop = sorted(rng.sample(range(plan.size(step) + 1), 2))
        number, first = step // plan.steps_per_epoch, step % plan.steps_per_epoch * 999
        assert numbers(plan, Slice(step, start, stop, plan.size(step))) == epochs[number][first + start : first + stop]


def test_smaller_fractions_lie_inside_larger_ones(data):
    part = RowDataset(data.records, 50, 60_050)
    chosen = [set(epoch(BatchPlan(part, 500, shuffle=True, fraction=share))) for share in (0.0001, 0.01, 0.5, 1)]
    assert list(map(len, chosen)) == [6, 600, 30_000, 60_000]
    assert chosen[0] < chosen[1] < chosen[2] < chosen[3] == set(range(50, 60_050))
    assert set(epoch(BatchPlan(part, 7, fraction=0.01), 3)) == chosen[1]
    assert set(epoch(BatchPlan(part, 500, fraction=0.01, seed=1))) != chosen[1]


@pytest.mark.parametrize("seed", range(50))
def test_slices_cover_the_batch_and_never_cut_a_grain(seed):
    rng = random.Random(seed)
    shares, grain, size = (
        [rng.uniform(0.01, 9) for _ in range(rng.randint(1, 9))],
        rng.randint(1, 20),
        rng.randint(1, 99),
    )
    schedule = Schedule.constant(tuple(shares), grain)
    pieces = [schedule.slice_of(worker, Slice(3, 0, size, size)) for worker in range(len(shares))]
    assert [position for piece in pieces for position in range(piece.start, piece.stop)] == list(range(size))
    assert all(piece.start % grain == 0 for piece in pieces if piece)


@pytest.mark.parametrize("grain", [2, 8])
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_batch_normalisation_is_never_left_with_one_row_of_a_larger_batch(grain, workers):
    schedule = Schedule.constant((1,) * workers, grain, spare=1)
    for size in range(2, 40):
        whole = Slice(0, 0, size, size)
        pieces = filter(None, (schedule.slice_of(worker, whole) for worker in range(workers)))
        grains = [each for piece in pieces for each in schedule.grains_of(piece)]
        assert grains == schedule.grains_of(whole)
        assert min(map(len, grains)) >= 2
        assert sum(map(len, grains)) == size


def test_new_shares_take_effect_at_their_step():
    schedule = Schedule((0, 5), ((90, 9, 1), (1, 1, 2)))
    sizes = [[len(schedule.slice_of(worker, Slice(step, 0, 100, 100))) for worker in range(3)] for step in (4, 5)]
    assert sizes == [[90, 9, 1], [25, 25, 50]]


@pytest.mark.parametrize("seed", range(12))
def test_step_blocks_cover_their_steps_and_read_the_same_rows_from_fewer_blocks(data, seed):
    rng = random.Random(seed)
    rows = RowDataset(data.records, rng.choice([0, 77]), rng.choice([COUNT, 69_000]))
    plan = BatchPlan(rows, rng.choice([7, 128, 40_000]), shuffle=seed % 3 > 0, fraction=rng.choice([1, 0.6]))
    first, stop = (plan.steps_per_epoch + each for each in (rng.randrange(2), plan.steps_per_epoch))
    step_blocks, found = plan.window_step_blocks(first, stop, 16_384), []
    ends = [piece.step + plan.steps_in(piece) for piece in step_blocks]
    assert [piece.step for piece in step_blocks] == [first, *ends[:-1]]
    assert ends[-1] == stop
    for lines in (plan.read(piece, only_its_blocks=True) for piece in step_blocks):
        found += [int(lines.record(at)) for at in range(len(lines))]
    assert found == epoch(plan, 1)[(first - plan.steps_per_epoch) * plan.batch :]
