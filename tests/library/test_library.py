"""The client library, on real servers."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import DEADLINE_S

import paceline
from paceline import InputError, PacelineError, optim
from paceline.embedding import table as tables

RULES = [optim.SGD(0.1), optim.Momentum(0.1), optim.Adagrad(0.1), optim.Adam(0.1), optim.FTRL(l1=0.5), optim.Add()]
NAMES = map("table {}".format, itertools.count())


@pytest.fixture(scope="module")
def cluster():
    with paceline.start(servers=3) as cluster:
        yield cluster


@pytest.fixture
def connect(cluster):
    clients = []

    def connect(timeout=DEADLINE_S):
        clients.append(paceline.connect(cluster.address, timeout=timeout))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def name():
    return next(NAMES)


def test_repeats_are_summed_and_rows_come_in_the_order_asked(client, name):
    table = client.table(name, dim=2, optimizer=optim.Adagrad(0.5), init=1.0)
    table.push([7, 9, 7], [[1, 2], [8, 0], [3, -2]])
    assert table.pull([9, 5, 7, 9]).tolist() == [[0.5, 1], [1, 1], [0.5, 1], [0.5, 1]]
    assert [array.tolist() for array in table.pull_all()] == [[7, 9], [[0.5, 1], [0.5, 1]]]


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        (optim.SGD(0.1), lambda weights: torch.optim.SGD(weights, 0.1)),
        (optim.Momentum(0.1, 0.8), lambda weights: torch.optim.SGD(weights, 0.1, 0.8)),
        (optim.Adagrad(0.1), lambda weights: torch.optim.Adagrad(weights, 0.1)),
        (optim.Adam(0.1), lambda weights: torch.optim.Adam(weights, 0.1)),
    ],
)
def test_rules_match_pytorch(client, name, rule, reference):
    table, ids = client.table(name, 5, optimizer=rule, init=paceline.init.Normal()), np.arange(30)
    weights = torch.nn.Parameter(torch.tensor(table.pull(ids)))
    optimizer = reference([weights])
    for gradients in np.random.default_rng(0).standard_normal((10, 30, 5), np.float32):
        table.push_async(ids, gradients)
        weights.grad = torch.tensor(gradients)
        optimizer.step()
    np.testing.assert_allclose(table.pull(ids), weights.detach(), atol=1e-5)


def test_ftrl_keeps_the_weights_that_it_is_started_from(client, name):
    table = client.table(name, 2, optimizer=optim.FTRL(alpha=0.1, l1=1.0, l2=1.0), init=3.0)
    table.push([1], [[0, 0.01]])
    np.testing.assert_allclose(table.pull([1]), [[3, 3 - 0.01 / 11.1]], atol=1e-6)


def test_a_client_reads_its_own_pushes_and_may_reuse_its_arrays(client, name):
    table, ids, step = client.table(name, 1, optimizer=optim.Add()), np.arange(20), np.zeros(20, np.float32)
    tickets = []
    for number in range(100):
        step[:] = number
        table.push_async(ids, step)
        tickets.append(table.pull_async(ids))
    assert [set(ticket.wait().flat) for ticket in tickets[::-1]] == [{n * (n + 1) // 2} for n in range(100)][::-1]
    assert tickets[0].done()


def test_no_keys_change_nothing(client, name):
    table = client.table(name, 3, optimizer=optim.Adam())
    table.push([], [])
    assert table.pull([]).shape == table.pull_all()[1].shape == (0, 3)


def test_large_ids_stay_distinct_and_floats_are_refused(client, name):
    table, ids = client.table(name, 1, optimizer=optim.Assign()), [0, 2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**64 - 1]
    table.push(ids, range(6))
    assert [array.ravel().tolist() for array in table.pull_all()] == [ids, list(range(6))]
    for wrong in (np.array([1.0]), [1.5], [-1], np.array([-1]), [2**64], np.ones((1, 1), int), 7, "12", {1, 2}, [True]):
        with pytest.raises(InputError, match="id"):
            table.pull(wrong)


@pytest.mark.parametrize(
    "gradients", [[[1, 2, 3]], [1, 2], [[np.nan, 0]], [[1e39, 0]], [[1e20, 0]], [["a", "b"]], None], ids=str
)
def test_bad_gradients_are_refused(client, name, gradients):
    table = client.table(name, 2, optimizer=optim.FTRL())
    with pytest.raises(InputError, match="The gradients"):
        table.push([1], gradients)
    assert not len(table.pull_all()[0])


@pytest.mark.parametrize("make", [lambda: optim.SGD(-1), lambda: optim.Adam(betas=(1, 0)), lambda: optim.FTRL(alpha=0)])
def test_a_rule_checks_its_settings(make):
    with pytest.raises(InputError, match="must be a number"):
        make()


def test_distributions_are_keyed_and_have_their_moments(connect, name):
    first, ids = connect(), np.arange(20_000)
    normal = first.table(name, 2, optimizer=optim.Add(), init=paceline.init.Normal(3, 0.5)).pull(ids)
    assert (normal.mean(), normal.std(), (abs(normal - 3) > 1).mean()) == pytest.approx((3, 0.5, 0.0455), abs=0.01)
    np.testing.assert_array_equal(connect().table(name).pull(ids[::-1]), normal[::-1])
    uniform = first.table(name + "u", 2, optimizer=optim.Add(), init=paceline.init.Uniform(-1, 4)).pull(ids)
    assert (uniform.min(), uniform.max()) == pytest.approx((-1, 4), abs=0.01)


def test_an_existing_table_is_attached_to_unless_it_differs(connect, name):
    mine = connect().table(name, 2, optimizer=optim.Add(), size=9)
    mine.push([3], [[1, 2]])
    other = connect()
    theirs = other.table(name, 2, optimizer=optim.Add(), size=9, init=5.0)
    assert (mine.created, theirs.created, theirs.pull([3, 4]).tolist()) == (True, False, [[1, 2], [0, 0]])
    for field, value in (("dim", 3), ("size", 10), ("size", None), ("optimizer", optim.Assign())):
        with pytest.raises(InputError, match=f"exists with {field}"):
            other.table(name, **{"dim": 2, "size": 9, "optimizer": optim.Add(), field: value})
    with pytest.raises(InputError, match="There is no table"):
        other.table(name + "?")


def test_racing_clients_fill_a_table_once(connect, name):
    calls, gate = [], threading.Barrier(4)

    def race(client):
        def init(ids):
            calls.append(len(ids))
            return np.random.default_rng().random((len(ids), 3))

        gate.wait(DEADLINE_S)
        table = client.table(name, 3, optimizer=optim.Add(), size=5000, init=init)
        return table.created, table.pull_all()[1].tobytes()

    with ThreadPoolExecutor(4) as pool:
        created, values = zip(*pool.map(race, [connect() for _ in range(4)]), strict=True)
    assert (sum(created), len(set(values)), calls) == (1, 1, [5000])


def test_a_filling_that_fails_leaves_nothing_behind(client, name, monkeypatch):
    monkeypatch.setattr("paceline.library.client.PAGE_BYTES", 16)
    with pytest.raises(ZeroDivisionError):
        client.table(name, 1, optimizer=optim.Add(), size=12, init=lambda ids: [1 / (9 - int(key)) for key in ids])
    table = client.table(name, 1, optimizer=optim.Add(), size=12, init=2.0)
    assert table.created
    assert set(table.pull_all()[1].flat) == {2}
    with pytest.raises(InputError, match="needs a table of fixed size"):
        client.table(name + "s", 1, optimizer=optim.Add(), init=np.ones_like)


def test_owners_push_their_ranges_and_keep_local_copies(connect, name):
    def own(keys):
        return connect().table(name, dim=1, size=6, own=keys, optimizer=optim.Assign(), init=lambda ids: ids)

    low, high = own(range(3)), own(range(3, 6))
    mine, theirs = low.local_copy(), high.local_copy()
    mine.update([10, 11, 12, 13, 14, 15])
    mine.push()
    theirs.update([24], range(4, 5))
    ticket = theirs.pull_async(keep_own=True)
    assert theirs.values.ravel().tolist() == [0, 1, 2, 3, 24, 5]
    ticket.wait()
    assert theirs.values.ravel().tolist() == [10, 11, 12, 3, 24, 5]
    theirs.push()
    mine.pull(range(3, 5))
    assert mine.values.ravel().tolist() == [10, 11, 12, 3, 24, 15]
    assert low.pull_range(range(2, 5)).ravel().tolist() == [12, 3, 24]
    for ids, reason in (([2, 3], "id 3 is outside range"), ([6], "keys are 0 to 5")):
        with pytest.raises(InputError, match=reason):
            low.push(ids, [0] * len(ids))
    assert low.pull_all()[1].ravel().tolist() == [10, 11, 12, 3, 24, 5]


@pytest.mark.parametrize("keys", [range(4, 2), range(3, 3), range(-1, 3), range(7), range(0, 6, 2), (0, 3)], ids=str)
def test_an_invalid_range_is_refused_and_creates_nothing(client, name, keys):
    with pytest.raises(InputError, match="own is"):
        client.table(name, dim=1, size=6, own=keys, optimizer=optim.Assign())
    assert client.table(name, dim=1, size=7, optimizer=optim.Assign()).created


def test_a_clock_binds_across_clients_and_a_finished_worker_holds_nobody(connect, name):
    fast, slow = connect(), connect()
    leader, laggard = (each.clock(name, worker=n, workers=2, staleness=2) for n, each in enumerate((fast, slow)))
    theirs = slow.table(name, 1, optimizer=optim.Add())
    for step in range(5):
        theirs.push_async([0], [1])
        assert leader.tick() == laggard.tick() == step + 1
    assert [leader.tick(), leader.tick()] == [6, 7]
    assert fast.table(name).pull([0]).item() == 5
    with pytest.raises(TimeoutError):
        leader.tick(timeout=0.2)
    assert (leader.step, laggard.tick(), leader.tick()) == (7, 6, 8)
    slow.close()
    assert [leader.tick() for _ in range(5)][-1] == 13


def test_a_clock_refuses_another_shape_and_a_second_holder(connect, name):
    first = connect().clock(name, worker=0, workers=2, staleness=5)
    first.tick()
    with pytest.raises(PacelineError, match="staleness=5, not 1"):
        connect().clock(name, worker=1, workers=2, staleness=1)
    assert connect().clock(name, worker=0, workers=2, staleness=5).step == 1
    with pytest.raises(PacelineError, match="Another client has joined"):
        first.tick()


def test_threads_share_a_client(client, name):
    table = client.table(name, 1, optimizer=optim.Add())

    def work(worker):
        clock = client.clock(name, worker=worker, workers=3)
        for step in range(1, 11):
            table.push_async([0], [1])
            clock.tick()
            assert table.pull([0]).item() >= 3 * step

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert table.pull([0]).item() == 30


def pushes(seed):
    rng = np.random.default_rng(seed)
    return [(rng.integers(40, size=n), rng.standard_normal((n, 2))) for n in rng.integers(1, 9, size=30)]


@pytest.mark.slow
def test_saved_tables_go_on_alike_on_another_count_of_servers(tmp_path):
    def go_on(client, seed):
        for number in range(len(RULES)):
            for ids, gradients in pushes(seed):
                client.table(f"t/{number}").push_async(ids, gradients)
        return [client.table(f"t/{number}").pull(range(50)).tobytes() for number in range(len(RULES))]

    with paceline.start(3) as before, paceline.connect(before.address) as client:
        for number, rule in enumerate(RULES):
            client.table(f"t/{number}", 2, optimizer=rule, init=paceline.init.Normal(std=number % 2))
        client.save(tmp_path / "saved")
        go_on(client, 0)
        client.save(tmp_path / "saved")
        expected = go_on(client, 1)
        client.load(tmp_path / "saved")
        assert go_on(client, 1) == expected
    with paceline.start(1) as after, paceline.connect(after.address) as client:
        assert client.load(tmp_path / "saved") == [f"t/{number}" for number in range(len(RULES))]
        assert go_on(client, 1) == expected
        (tmp_path / "saved" / "part-00017.safetensors").write_bytes(b"cut")
        with pytest.raises(InputError, match="part-00017"):
            client.load(tmp_path / "saved")
        assert client.table("t/0").pull(range(50)).tobytes() == expected[0]
        with pytest.raises(InputError, match="something other"):
            client.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_a_table_of_many_pages_is_pulled_whole(client, name):
    dim = tables.PAGE_BYTES // 4 // 10
    table = client.table(name, dim, optimizer=optim.Assign())
    table.push(range(50), np.arange(50, dtype=np.float32)[:, None].repeat(dim, 1))
    ids, rows = table.pull_all()
    assert ids.tolist() == rows[:, -1].tolist() == list(range(50))


def test_a_client_refuses_to_work_in_a_forked_process(client, name, monkeypatch):
    table = client.table(name, 1, optimizer=optim.Add())
    with monkeypatch.context() as forked:
        forked.setattr("os.getpid", lambda: 1)
        with pytest.raises(PacelineError, match="connect again"):
            table.pull([1])


def test_a_closed_client_says_so(client, name):
    table = client.table(name, 1, optimizer=optim.Add())
    client.close()
    with pytest.raises(PacelineError, match="closed"):
        table.pull([1])


def test_a_table_that_has_overflowed_is_not_saved_over_a_good_one(tmp_path):
    with paceline.start(servers=1) as cluster, paceline.connect(cluster.address, timeout=DEADLINE_S) as client:
        table = client.table("large", 1, optimizer=optim.SGD(1e30))
        client.save(tmp_path / "saved")
        before = (tmp_path / "saved/manifest.json").read_bytes()
        table.push([7], [[1e15]])
        with pytest.raises(PacelineError, match="'large' has overflowed at the id 7"):
            client.save(tmp_path / "saved")
    assert (tmp_path / "saved/manifest.json").read_bytes() == before
    assert [each.name for each in tmp_path.iterdir()] == ["saved"]
