import numpy as np
import pytest
import torch

from paceline.embedding.growing import GrowingArray
from paceline.embedding.index import distinct
from paceline.embedding.rules import SGD, Adagrad, Adam
from paceline.embedding.table import HashTable, TableSpec

SPEC = TableSpec(dim=3, spread=0.1, key=7)


@pytest.mark.parametrize("seed", range(10))
def test_a_growing_table_behaves_like_a_dict(seed):
    rng = np.random.default_rng(seed)
    universe = np.concatenate([rng.integers(2**64, size=3000, dtype=np.uint64), np.arange(3000, dtype=np.uint64)])
    table, expected = HashTable(SPEC, states=0), {}
    for _ in range(30):
        ids = np.unique(rng.choice(universe, rng.integers(400)))
        values = rng.standard_normal((len(ids), 3), np.float32)
        slots = table.admit(ids)
        table.rows[slots, 0] = values
        expected |= zip(ids.tolist(), values, strict=True)
    assert sorted(table.ids.tolist()) == sorted(expected)
    first_values = HashTable(SPEC, states=0).read(universe)
    wanted = [expected.get(key, first) for key, first in zip(universe.tolist(), first_values, strict=True)]
    np.testing.assert_array_equal(table.read(universe), wanted)


def test_first_values_depend_on_the_key_and_the_id_alone():
    ids = np.arange(10_000, dtype=np.uint64)
    table = HashTable(SPEC, states=2)
    unseen = table.read(ids)
    assert len(table) == 0
    table.admit(ids[::-1].copy())
    np.testing.assert_array_equal(table.read(ids), unseen)
    assert unseen.std() == pytest.approx(0.1, rel=0.02)
    assert not table.rows[:, 1:].any()
    assert (HashTable(TableSpec(3, 0.1, key=8), states=0).read(ids) != unseen).mean() > 0.99


@pytest.mark.parametrize("dim", [1, 10])
def test_a_table_stays_within_one_and_a_half_times_its_contents(dim):
    table = HashTable(TableSpec(dim), states=0)
    for first in range(0, 200_000, 1000):
        table.admit(np.arange(first, first + 1000, dtype=np.uint64))
        assert table.nbytes <= 1.5 * len(table) * (8 + 4 * dim)


def test_growth_keeps_the_rows_while_someone_holds_a_view():
    grown = GrowingArray((2,), np.float32)
    grown.array[0] = 1, 2
    view = grown.array
    grown.reserve(10_000)
    assert grown.array[0].tolist() == view[0].tolist() == [1, 2]
    assert not grown.array[1:10_000].any()


@pytest.mark.parametrize("count", [0, 1, 500])
def test_distinct_ids_come_in_order_of_first_appearance(count):
    ids = np.random.default_rng(count).integers(40, size=(count, 3), dtype=np.uint64)
    found, places = distinct(ids)
    assert found.tolist() == list(dict.fromkeys(ids.ravel().tolist()))
    np.testing.assert_array_equal(found[places], ids)


def touched_rows(rule, reference, sparse):
    """Step both on the same gradients; with `sparse`, on a different few rows each time."""
    rng = np.random.default_rng(0)
    rows = np.zeros((20, 1 + rule.states, 37), np.float32)
    rows[:, 0] = rng.standard_normal((20, 37))
    weights = torch.nn.Parameter(torch.tensor(rows[:, 0]))
    optimizer = reference([weights])
    for step in range(1, 16):
        slots = np.sort(rng.choice(20, 6, replace=False)) if sparse else np.arange(20)
        sums = rng.standard_normal((len(slots), 37), np.float32)
        rule.apply(rows, slots, sums, 0.25, step)
        gradient = torch.sparse_coo_tensor(slots[None], sums * 0.25, (20, 37), check_invariants=True)
        weights.grad = gradient if isinstance(optimizer, torch.optim.SparseAdam) else gradient.to_dense()
        optimizer.step()
    return rows[:, 0], weights.detach().numpy()


@pytest.mark.parametrize(
    ("rule", "reference", "sparse"),
    [
        (SGD(0.1), lambda weights: torch.optim.SGD(weights, 0.1), True),
        (Adagrad(0.1), lambda weights: torch.optim.Adagrad(weights, 0.1), True),
        (Adam(0.1), lambda weights: torch.optim.Adam(weights, 0.1), False),
        # SparseAdam adds eps before correcting the bias, and Adam after, so this pair leaves it out.
        (Adam(0.1, eps=1e-20), lambda weights: torch.optim.SparseAdam(weights, 0.1, eps=1e-20), True),
    ],
)
def test_rules_match_pytorch(rule, reference, sparse):
    np.testing.assert_allclose(*touched_rows(rule, reference, sparse), atol=2e-5)


def test_adams_state_never_becomes_denormal():
    rows = np.ones((1, 3, 1), np.float32)
    for step in range(1, 1001):
        Adam().apply(rows, np.zeros(1, np.int64), np.zeros((1, 1), np.float32), 1.0, step)
        assert rows[0, 1, 0] == 0 or rows[0, 1, 0] >= np.finfo(np.float32).tiny
    assert rows[0, 1, 0] == 0
