"""The default batch, and the line that says when a cluster will not pay."""

from dataclasses import replace

import pytest

from paceline.config.sources import gather
from paceline.models.ctr.job import CtrJob
from paceline.models.ctr.settings import CtrSettings
from paceline.runs.cluster_gain import too_small
from paceline.runs.prepare import prepare


@pytest.fixture
def setup_of(rows, tmp_path):
    return lambda **given: prepare(gather({"data": rows, **given}), tmp_path, tmp_path, None, False, lambda _: None)


@pytest.mark.parametrize(
    ("count", "adam", "others"), [(36_840, 128, 128), (999_999, 512, 512), (10**6, 2048, 1000), (10**9, 4096, 1000)]
)
def test_the_batch_grows_with_the_rows_and_never_with_the_cluster(setup_of, count, adam, others):
    setup = setup_of()
    for workers in (0, 64):
        for optimizer, batch in (("adam", adam), ("adagrad", others)):
            settings = replace(setup.settings, optimizer=optimizer, workers=workers)
            assert CtrJob().defaults(settings, setup.datasets["train"], count, setup.features)["batch"] == batch


@pytest.mark.parametrize(
    ("given", "expected"), [({}, (8192, 0.002)), ({"lr": 0.001}, (4096, 0.001)), ({"batch": 1000}, (4096, 0.001))]
)
def test_the_largest_batch_comes_only_with_its_own_rate(setup_of, given, expected):
    setup = setup_of()
    settings = replace(setup.settings, **{"batch": CtrSettings.batch, "lr": CtrSettings.lr} | given)
    found = CtrJob().defaults(settings, setup.datasets["train"], 2_000_000, setup.features)
    assert (found["batch"], found["lr"]) == expected


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({}, None),
        ({"workers": 2}, "job is too small"),
        ({"workers": 2, "epochs": 1000, "batch": 32}, "steps of 32 rows are too small"),
        ({"workers": 2, "epochs": 1000, "batch": 1050}, None),
        ({"job": "linear", "workers": 2, "epochs": 10_000}, None),
        ({"job": "linear", "workers": 2, "servers": 2, "epochs": 10_000}, "--workers alone"),
    ],
    ids=str,
)
def test_a_cluster_that_will_not_pay_is_named(setup_of, given, said):
    line = too_small(setup_of(**given))
    assert line is None if said is None else said in line
