"""The noise that is promised is the noise that is added, and an independent accountant agrees on its worth."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy.stats import norm
from support import arrays, json_lines, write

import paceline
from paceline.cli.main import paceline as command_line
from paceline.errors import InputError
from paceline.federated.clipping import ClipBound
from paceline.federated.examples import Examples
from paceline.federated.local_training import LocalTrainer, default_loss
from paceline.federated.models import FederatedModel
from paceline.federated.policy import Policy
from paceline.federated.privacy import accounting, ledger, noise, questions, ranges
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.rounds import GlobalModel
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.shared_figures import FigureSums
from paceline.federated.site import keeps_budget
from paceline.federated.synthetic import write_sites
from paceline.transport.message import Message

PRIVATE = {"epsilon": 4, "delta": 1e-5, "privacy_unit": "client", "rounds": 6, "quiet": True, "ignore": "patient"}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    write_sites(folder := tmp_path_factory.mktemp("sites"), 300, 0, 3)
    return folder


def plan_with(multiplier, rate=1.0, count_noise=0.0, unit="client"):
    return PrivacyPlan(unit, 1, 1e-5, 20, 1, rate, multiplier, count_noise, "rdp", 0)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"),
    [(3, 1, 1), pytest.param(3, 0.1, 1, marks=pytest.mark.slow), (0.5, 0.02, 5), (1000, 1, 1)],
)
def test_opacus_finds_the_same_epsilon(epsilon, rate, steps):
    plan = accounting.plan("client", (epsilon, 1e-6), 100, steps, rate, (5, None))
    for rounds in (30, 100):
        other = PRVAccountant() if plan.accountant == "pld" else RDPAccountant()
        other.history = [(plan.noise_multiplier, rate, rounds * steps)]
        options = {"eps_error": epsilon / 300} if plan.accountant == "pld" else {}
        assert plan.epsilon_after(rounds) == pytest.approx(other.get_epsilon(1e-6, **options), rel=0.02)
    assert 0.98 * epsilon < plan.epsilon_after(100) <= epsilon
    assert plan.update_multiplier**-2 + (2 * plan.count_noise) ** -2 == pytest.approx(plan.noise_multiplier**-2)


def test_too_little_noise_on_the_count_is_refused_with_the_workable_range():
    with pytest.raises(paceline.InputError, match=r"count_noise is 0.25.*must be above"):
        accounting.plan("client", (3, 1e-6), 10, 1, 1, (5, 0.25))


def test_zero_updates_and_empty_rounds_get_the_promised_noise_unrelated_everywhere():
    settings = FederatedSettings(job="federated", clients=8, per_round=2, clip="adaptive:0.5", first_bound=3)
    plan, draws, counts = plan_with(1.5, 0.25, count_noise=1), [], []
    for number in range(20):
        state = GlobalModel(settings, {name: np.zeros(20_000, np.float32) for name in "ab"}, [], [1] * 8, plan)
        round = state.begin(1, 1)
        for client in round.clients if number % 2 else ():
            round.add_update(client, Message("update", {"attempt": 1}, state.values))
        assert state.finish(round)["bound"] == 3 != state.bound.value
        draws += state.values.values()
        counts.append(len(round.clients))
    np.testing.assert_allclose(np.std(draws, axis=1), 3 * (1.5**-2 - 0.25) ** -0.5 / 2, rtol=0.04)
    assert np.abs(np.corrcoef(draws) - np.eye(40)).max() < 0.05
    assert len(set(counts)) > 1
    assert abs(len(noise.poisson_sample(10**6, 0.25)) - 250_000) < 3500


@pytest.mark.parametrize("size", [1, 3], ids=["rows", "groups"])
@pytest.mark.parametrize("vectorised", [True, False])
def test_each_unit_is_clipped_by_itself_and_the_sum_is_noised(size, vectorised):
    torch.manual_seed(0)
    inputs, labels = torch.randn(12, 5000) * torch.logspace(-4, 0, 12)[:, None], torch.arange(12) % 2
    units, loss = (
        np.split(np.arange(12), 12 // size),
        default_loss if vectorised else lambda net, rows: default_loss(net, rows) + 0 * rows[1].sum().item(),
    )

    def stepped(multiplier):
        net = torch.nn.Linear(5000, 2, bias=False)
        net.weight.data.zero_()
        LocalTrainer(net, loss, lambda rows: [inputs[rows], labels[rows]], 1, 1.0).private_steps(
            plan_with(multiplier), ClipBound(0.5), units
        )
        return net.weight.detach().numpy() * -len(units)

    rows = ((0.5 - torch.eye(2)[labels])[:, :, None] * inputs[:, None]).numpy()
    means = [rows[unit].mean(0) for unit in units]
    expected = sum(each * min(1, 0.5 / np.linalg.norm(each)) for each in means)
    np.testing.assert_allclose(stepped(1e-9), expected, atol=1e-6)
    assert np.std(stepped(2) - expected) == pytest.approx(2 * 0.5, rel=0.05)


@pytest.mark.parametrize("settings", [{}, pytest.param({"per_round": 2}, marks=pytest.mark.slow)], ids=str)
def test_a_restart_refunds_nothing_and_the_seed_repeats_no_noise(sites, tmp_path, monkeypatch, capsys, settings):
    monkeypatch.setattr(accounting, "plan", cache(accounting.plan))  # With a sample, planning takes seconds.
    whole, again = (paceline.train("federated", sites, out=tmp_path / name, **PRIVATE | settings) for name in "ab")
    assert whole["epsilon"] == again["epsilon"] == pytest.approx(4, rel=0.01)
    assert not np.isin(arrays(tmp_path / "a")["layers.0.weight"], arrays(tmp_path / "b")["layers.0.weight"]).any()
    lines = json_lines(tmp_path / "a/metrics.jsonl")
    assert [line["epsilon"] for line in lines] == sorted({line["epsilon"] for line in lines})
    assert {line[name] for line in lines for name in ("loss", "participants", "rows")} == {None}
    for step in (5, 6):
        shutil.rmtree(tmp_path / f"b/checkpoints/step-00000000{step}")
    resumed = paceline.train("federated", out=tmp_path / "b", resume=True, rounds=50, quiet=True)
    assert (resumed["rounds"], resumed["epsilon"]) == (4, whole["epsilon"])
    command_line.main(["privacy", "verify", str(tmp_path / "b"), "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["verified"]
    account = ledger.PrivacyLedger.open(tmp_path / "a")
    ledger.PrivacyLedger(tmp_path / "a", account.plan, 3).write()
    assert ledger.verify(tmp_path / "a")["problems"] == ["A checkpoint is of round 6, which is not paid for."]
    (tmp_path / "b/privacy.json").unlink()
    with pytest.raises(paceline.InputError, match="nothing shows what has been spent"):
        paceline.train("federated", out=tmp_path / "b", resume=True, quiet=True)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"clip": "percentile:90"}, "a percentile does"),
        ({"sampling": "fixed"}, "covers Poisson sampling"),
        ({"strategy": "median"}, "not for their median"),
        ({"buffers": "average"}, "no buffer is released"),
        ({"privacy_unit": "group"}, "needs --group"),
        ({"delta": None}, "needs --delta"),
        ({"privacy_unit": "row", "model": "job.py"}, "The layer 0 normalises over the batch.*GroupNorm"),
    ],
)
def test_what_the_guarantee_does_not_cover_is_refused(sites, tmp_path, monkeypatch, settings, said):
    monkeypatch.chdir(tmp_path)
    job = "job = paceline.Job(model=lambda: nn.Sequential(nn.BatchNorm1d(5)), data=[0], loss=print, optimizer=print)"
    write(tmp_path / "job.py", ["import paceline", "from torch import nn", job])
    with pytest.raises(paceline.InputError, match=said):
        paceline.train("federated", sites, out=tmp_path / "run", **PRIVATE | settings)


def test_a_budget_too_small_for_rdp_gets_the_gaussian_mechanisms_least_noise():
    plan = accounting.plan("client", (0.01, 1e-10), 4, 1, 1.0, None)
    half = 1 / plan.noise_multiplier  # of the sensitivity of four steps, in deviations
    delta = norm.cdf(half - 0.005 / half) - np.exp(0.01) * norm.cdf(-half - 0.005 / half)  # Balle and Wang, 2018
    assert 0.9e-10 < delta <= 1e-10


def test_many_unsampled_rounds_cost_what_was_planned():
    assert 0.995 < accounting.plan("client", (1, 1e-12), 100_000, 1, 1.0, None).epsilon_after(100_000) <= 1


@pytest.mark.parametrize(
    ("of_settings", "of_plan"),
    [
        ({}, {"noise_multiplier": 1.0}),
        ({}, {"delta": 0.1}),
        ({"clip": "adaptive:0.5"}, {}),
        ({"buffers": "average"}, {}),
    ],
)
def test_a_site_refuses_a_plan_that_does_not_cover_what_it_sends(of_settings, of_plan):
    plan = accounting.PrivacyPlan("row", 1.0, 1e-5, 1, 1, 1.0, 5.0, 0.0, "rdp", 0.0)
    settings = FederatedSettings(epsilon=1.0, delta=1e-5, privacy_unit="row", clip="fixed:1", buffers="local")
    assert keeps_budget(FederatedSetup(settings, {}, plan), 1.0)
    assert not keeps_budget(FederatedSetup(replace(settings, **of_settings), {}, replace(plan, **of_plan)), 1.0)


def test_a_site_refuses_a_larger_delta_than_its_own():
    offered = FederatedSettings(epsilon=1.0, delta=0.01, privacy_unit="row")
    with pytest.raises(InputError, match=r"offers delta 0\.01, and this site asks for 1e-05"):
        Policy().with_flags({"epsilon": 1.0}).applied_to(offered)


def test_a_round_tells_the_mean_of_the_sites_own_bounds():
    settings = FederatedSettings(clients=2, per_round=2, sampling="fixed", clip="adaptive:0.5")
    state = GlobalModel(settings, {"w": np.zeros(1, np.float32)}, [], [10, 30], plan_with(1.0, unit="row"))
    taken = state.begin(1, 1)
    for client, figures in enumerate([{"bound": 1.0, "clipped_share": 0.0}, {"bound": 3.0, "clipped_share": 1.0}]):
        taken.add_update(client, Message("update", {"attempt": 1} | figures, {"w": np.ones(1, np.float32)}))
    assert state.finish(taken) == {"applied": True, "bound": 2.5, "clipped_share": 0.75}


@pytest.mark.parametrize("classes", [[], ["0", "1"], ["a", "b", "c"]], ids=str)
def test_no_row_adds_more_than_a_norm_of_one_to_any_answer(classes):
    rng, features = np.random.default_rng(0), {"classes": classes, "rows": [10], "label": "y", "scaling": {}}
    figures, norms = FigureSums(FederatedModel(FederatedSettings(), features), is_private=True), []
    for _ in range(100):
        row = rng.choice([0, 1e-30, -3, 7, 1e30, np.nan, -1e30], (1, 3))
        limits, one = rng.choice([0, 1, -5, np.nan, np.inf], (3, 2)), np.ones(1)
        logits, labels = (row[:, : len(classes)], rng.integers(len(classes), size=1)) if classes else (row[:, 0], one)
        with np.errstate(all="ignore"):
            terms = ranges.octave_terms(row, one), ranges.moment_terms(row, one, limits)
            norms.append([*map(np.linalg.norm, (*terms, figures.terms(logits, Examples(row, labels), one)))])
    np.testing.assert_allclose(np.max(norms, axis=0), 1, rtol=1e-9)


def test_an_answer_is_that_of_its_rounds_steps_and_a_group_counts_once():
    plan = replace(plan_with(2.0, 0.25, unit="group"), steps_per_round=4, question_rounds={"octaves": 3})
    groups, seen = np.arange(8000) // 4, []
    noised = questions.private_terms(
        plan, "octaves", lambda weights: seen.append(weights) or np.zeros(50_000), 8000, groups
    )
    draws = np.bincount(groups, seen[0]) * 12 * 0.25  # Twelve steps, each of which draws a group with chance 0.25.
    np.testing.assert_allclose(draws, draws.round(), atol=1e-9)
    assert (draws.mean(), draws.var()) == (pytest.approx(3, abs=0.2), pytest.approx(2.25, abs=0.45))
    assert (noised * 12 * 0.25).std() == pytest.approx(2 * 12**0.5, rel=0.02)


def test_noised_ranges_find_each_columns_scale_or_say_that_they_cannot():
    rng, weights = np.random.default_rng(0), np.ones(2000)
    columns = [
        rng.normal(250, 50, 2000),
        rng.normal(-0.003, 0.002, 2000),
        rng.integers(2, size=2000),
        rng.normal(4e6, 1e6, 2000),
    ]
    numbers = np.column_stack([*columns, np.where(np.arange(2000) < 5, 9.0, np.nan)])
    limits = ranges.ranges_of(rng.normal(ranges.octave_terms(numbers, weights), 4), 4)
    *found, hidden = ranges.scales_of(rng.normal(ranges.moment_terms(numbers, weights, limits), 4), 4, limits)
    assert hidden is None
    for (mean, deviation), column in zip(found, columns, strict=True):
        assert (mean, deviation) == (
            pytest.approx(column.mean(), abs=column.std() / 5),
            pytest.approx(column.std(), rel=0.2),
        )
