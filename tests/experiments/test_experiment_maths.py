"""Statistics against SciPy, and ablations and the cost model on figures whose answers are known."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

from paceline.experiments import stats
from paceline.experiments.ablation import Ablation
from paceline.experiments.cost_model import CostModel, NetworkLink
from paceline.experiments.scaling import ScalingStudy
from paceline.ps.store import Costs
from paceline.trainer import slowdown


@pytest.mark.parametrize("seed", range(10))
def test_intervals_and_tests_equal_scipys(seed):
    random = np.random.default_rng(seed)
    one, other = (random.normal(mean, spread, random.integers(2, 9)).tolist() for mean, spread in ((5, 1), (6, 3)))
    expected, found = scipy.stats.ttest_ind(one, other, equal_var=False), stats.welch(one, other)
    assert [found["t"], found["p"]] == pytest.approx([expected.statistic, expected.pvalue], rel=1e-10)
    assert found["interval"] == pytest.approx(list(expected.confidence_interval()), rel=1e-10)
    alone = scipy.stats.ttest_1samp(one, 0).confidence_interval()
    assert stats.described(one)["interval"] == pytest.approx(list(alone), rel=1e-10)


def test_what_a_sample_cannot_support_is_left_out():
    assert stats.welch([1.0], [9.0]) == {"difference": -8.0, "interval": None, "t": None, "p": None}
    assert stats.welch([1.0, 1.0], [2.0, 2.0])["p"] is None
    assert stats.welch([], [2.0, 3.0])["difference"] is None
    assert stats.described([]) == {"n": 0, "deviation": None, "mean": None, "interval": None}


def test_holms_correction():
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert stats.holm([0.7, 0.6]) == [1.0, 1.0]


@pytest.mark.parametrize(("metric", "sign"), [("seconds", 1), ("accuracy", -1)])
def test_gains_alone_and_beyond_the_sum(metric, sign):
    ablation = Ablation({"a": {}, "b": {}, "c": {}}, {"a + b": ["a", "b"], "all": ["a", "b", "c"]})
    centres = {"none": 100, "a": 90, "b": 80, "c": 105, "a + b": 60, "all": 78}
    found = ablation.gains(metric, {name: [centre - 1.0, centre + 1.0] for name, centre in centres.items()})
    assert [sign * each["gain"]["mean"] for each in found] == [10, 20, -5, 40, 22]
    assert [each["beyond_sum"] and sign * each["beyond_sum"]["mean"] for each in found] == [None] * 3 + [10, -3]
    low, high = found[3]["beyond_sum"]["interval"]  # Four means, each with a variance of 1 and one degree of freedom.
    assert (high - low) / 2 == pytest.approx(2 * scipy.stats.t.ppf(0.975, 4))


def step(workers, error=1.0):
    compute = 4 * (0.001 + 0.8 / workers)
    traffic = {"gradient_bytes": 1e6, "pull_bytes": 1.5e6, "feature_bytes": 0.0, "servers": 2}
    serving, uneven = 0.002 + 0.001 * workers, 4 * 0.01 * np.sqrt(np.log(workers) / workers)
    times = {"seconds": error * (compute + serving + uneven), "compute_seconds": compute, "serving_seconds": serving}
    return times | traffic


def test_the_model_is_checked_on_runs_that_it_has_not_seen_and_projects_unpaced():
    scaling = ScalingStudy([2, 3, 4, 6, 8], [3, 6], pace=4, link=NetworkLink(10, 0.5), project_to=256)
    found = scaling.results({f"{count} workers": [step(count, 1.25 if count == 6 else 1)] for count in scaling.workers})
    assert [row["used_to"] for row in found["runs"]] == ["fit", "check", "fit", "check", "fit"]
    assert [row["model_error"] for row in found["runs"]] == pytest.approx([0, 0, 0, -0.2, 0], abs=1e-9)
    assert found["runs"][-1]["efficiency"] == pytest.approx(step(2)["seconds"] / step(8)["seconds"] / 4)
    # Each worker costs a server 1 ms of handling and 1 ms on its link, which passes the computing at 21.
    projected = found["projected"]
    assert (projected["servers_saturate_at"], projected["fastest_at"]) == (21, 20)
    computing = 0.001 + 0.8 / 256 + 0.01 * np.sqrt(np.log(256) / 256)
    assert projected["runs"][-1]["step_seconds"] == pytest.approx(computing + 0.002 + 0.001 + 0.002 * 256)


def test_a_slower_link_saturates_sooner_and_a_ring_has_no_server():
    model = CostModel.fit({count: step(count) for count in (2, 8)})
    assert model.saturation(NetworkLink(0.1, 0), 256) < model.saturation(NetworkLink(100, 0), 256)
    ring = replace(model, servers=0)
    assert ring.saturation(NetworkLink(0.1, 0), 256) is None
    assert ring.step(4, NetworkLink(8, 1)) - ring.step(4) == pytest.approx(2 * 3 / 4 * 0.001 + 6 * 0.001)


def test_with_a_server_beside_each_worker_a_link_carries_a_ring_and_a_shrinking_share_of_the_rows():
    def measured(count):
        rows = {"gradient_bytes": 1e6 + 8e6 / count, "pull_bytes": 4e6 / count}
        return step(count) | rows | {"allreduce_bytes": 1e6, "servers": count}

    model = CostModel.fit({count: measured(count) for count in (2, 8)})
    assert model.sending(64, NetworkLink(8, 0)) == pytest.approx(63 / 64 * (2e6 + 12e6 / 64) / 1e9)


@pytest.mark.parametrize(("crowded", "slept"), [(True, 4 * 1 - 3), (False, 4 * 3 - 3)])
def test_crowded_workers_are_paced_by_their_processor_time(monkeypatch, crowded, slept):
    clock, sleeps = {"wall": 0.0, "processor": 0.0}, []

    class Store:
        everyone_steps, takes_step_blocks, costs = False, False, Costs(float)
        peers, lockstep = None, False
        request = commit = staticmethod(lambda *_: None)

        def receive(self):
            clock["processor"] += 7

    monkeypatch.setattr(slowdown, "computing_clock", lambda _: clock["wall"])
    fake = {"thread_time": lambda: clock["processor"], "sleep": sleeps.append}
    monkeypatch.setattr(slowdown, "time", type("Time", (), fake))
    store = slowdown.SlowedStore(Store(), 4, crowded)
    store.request(None, {})
    store.receive()
    clock.update(wall=3, processor=clock["processor"] + 1)
    store.commit(1)
    assert sleeps == [slept]
