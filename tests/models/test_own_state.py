"""What a user's code changes beside the gradient step: thawed layers, written weights, and an optimiser's state."""

import itertools
from functools import partial

import numpy as np
import own_jobs
import pytest
import torch
from own_jobs import BATCH, IDS, Cnn, Coupled, TwoTowers, comparable, eventful, job, plain_loop, warm_towers
from support import arrays, assert_close, assert_same_bits, members
from torch import nn

import paceline
from paceline import InputError
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import spec_of
from paceline.models.pytorch.inspection import inspect_model
from paceline.models.pytorch.optimiser import ModuleOptimiser
from paceline.models.pytorch.settings import ModuleSettings
from paceline.ps.drift import check_alike
from paceline.ps.layout import Layout

train = partial(paceline.train, batch=BATCH, steps=20, shuffle=False, device="cpu", threads=1, quiet=True)
UNTOUCHED = ("mask", "large", "idle.min_val", "idle.max_val", "steps")


def assert_like_a_plain_loop(run, own):
    found, expected = arrays(run), plain_loop(own)
    assert_close(found, expected, 2e-6)
    assert_same_bits({name: found[name] for name in UNTOUCHED}, {name: expected[name] for name in UNTOUCHED})


@pytest.mark.parametrize("exact", [False, True])
def test_one_process_resumes_before_and_after_a_thaw_as_a_plain_loop_goes_on(tmp_path, exact):
    own = eventful(clip_norm=0.3)
    for steps in (3, 8, 20):
        train(own, out=tmp_path, steps=steps, exact=exact, resume=steps > 3)
    assert_like_a_plain_loop(tmp_path, own)


@pytest.mark.slow
def test_workers_alone_need_no_server_and_thaw_clamp_and_observe_as_a_plain_loop(tmp_path):
    train(eventful(), out=tmp_path, steps=3)
    summary = train(
        eventful(), out=tmp_path, steps=13, workers=3, collective="torch", resume=True
    )  # Step 11 has two rows.
    assert (summary["servers"], {role for role, _ in members(tmp_path)}) == ([], {"coordinator", "worker"})
    assert "through gloo" in (tmp_path / "logs" / "worker2.log").read_text()
    train(eventful(), out=tmp_path, resume=True)
    assert_like_a_plain_loop(tmp_path, eventful())


@pytest.mark.slow
def test_servers_keep_an_average_a_clamp_and_an_optimiser_that_couples_tensors(tmp_path, capsys):
    own = eventful(thaw_at=None)
    train(own, out=tmp_path, steps=3)
    train(own, out=tmp_path, steps=13, workers=2, servers=2, resume=True, quiet=False)
    assert "One server will hold all dense tensors, since Coupled" in capsys.readouterr().err
    train(own, out=tmp_path, resume=True)
    assert_like_a_plain_loop(tmp_path, own)


def test_scoring_leaves_the_model_as_it_was(tmp_path):
    train(eventful(valid=own_jobs.data(45, 1)), out=tmp_path / "scored")
    train(eventful(), out=tmp_path / "plain")
    assert_same_bits(arrays(tmp_path / "scored", "last"), arrays(tmp_path / "plain"))


def test_a_later_run_takes_the_optimisers_state_from_the_run_and_its_rate_from_the_job(tmp_path):
    def halved(optimiser):
        return torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 if step < 11 else 0.5)

    train(job(Cnn, optimizer=Coupled), out=tmp_path / "first", steps=11)
    slower = job(Cnn, optimizer=partial(Coupled, lr=0.025))
    train(slower, out=tmp_path / "later", from_=tmp_path / "first", steps=9)
    train(slower, out=tmp_path / "first", resume=True)
    for run in ("first", "later"):
        assert_same_bits(arrays(tmp_path / run), plain_loop(job(Cnn, optimizer=Coupled, schedule=halved)))


def after_step(number, act):
    """An optimiser whose hook does something to the model and to itself, in one step."""

    def make(parameters):
        optimiser, steps = own_jobs.sgd(parameters), itertools.count(1)
        optimiser.register_step_post_hook(lambda *_: next(steps) == number and act(parameters.module, optimiser))
        return optimiser

    return make


def in_pass(number, act):
    def loss(model, batch):
        model.passes = getattr(model, "passes", 0) + 1
        if model.passes == number:
            act(model)
        return own_jobs.loss(model, batch)

    return loss


def with_frozen_table():
    model = TwoTowers()
    model.user.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("own", "reason"),
    [
        (job(Cnn, loss=in_pass(30, lambda model: model.layers[0].bias.data.mul_(0.5))), "layers.0.bias in step 3"),
        (job(Cnn, loss=in_pass(180, lambda model: nn.init.zeros_(model.layers[0].bias))), "layers.0.bias in step 19"),
        (job(Cnn, optimizer=after_step(2, lambda _, own: own.add_param_group({"params": []}))), "gained or lost"),
        (job(Cnn, optimizer=after_step(1, lambda _, own: own.state.update(x=object()))), "holds a object"),
        (job(with_frozen_table, loss=in_pass(9, lambda model: model.requires_grad_())), "user was frozen"),
    ],
)
def test_what_no_trial_could_see_stops_the_run_at_once(tmp_path, own, reason):
    with pytest.raises(InputError, match=reason):
        train(own, out=tmp_path, exact=True)


def optimiser_of(own, **cluster):
    """The optimiser that a server, or under all-reduce a worker, would have. No trial has been run."""
    built, settings = BuiltModel(own, 0), ModuleSettings(job="module", batch=BATCH, workers=2, **cluster)
    features = inspect_model(built, lambda: own.data[:8], BATCH)
    spec = spec_of(settings, features)
    layout = Layout(spec.divided(settings.allreduce)[not settings.allreduce], 1)
    return built, ModuleOptimiser(built, features, spec, layout, 0, 0, in_worker=settings.allreduce)


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda model, _: model.layers[0].requires_grad_(), "freezes or unfreezes layers.0.weight"),
        (lambda model, _: model.layers[5].requires_grad_(False), "freezes or unfreezes layers.5.weight"),
        (lambda model, _: model.average.add_(1), "writes to average"),
        (lambda model, _: model.average.data.add_(1), "writes to average"),
    ],
)
def test_a_server_saves_nothing_once_its_optimiser_has_changed_what_it_does_not_hold(act, reason):
    def step_and_save():
        optimiser.step_dense({}, 1.0, 1.0, 1)
        list(optimiser.parts())

    _, optimiser = optimiser_of(eventful(optimizer=after_step(2, act)), servers=1)
    step_and_save()
    with pytest.raises(InputError, match=f"{reason}.*Use all-reduce"):
        step_and_save()


def test_workers_whose_copies_have_drifted_apart_are_told_from_those_that_round_differently():
    (_, first), (built, second) = (optimiser_of(eventful(), allreduce=True) for _ in range(2))
    built.tensor("average").data.mul_(1 + 1e-6)
    check_alike([first.sketch(), second.sketch()], 7)
    built.tensor("average").data[0, 0] += 0.01
    with pytest.raises(InputError, match="After step 7 the workers hold different values of average"):
        check_alike([first.sketch(), second.sketch()], 7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "cluster", "reason"),
    [
        (eventful(), {"servers": 1}, "was frozen at the start and is unfrozen now.*Use all-reduce"),
        (
            job(Cnn, loss=in_pass(3, lambda model: model.layers[0].bias.data.add_(torch.rand(4)))),
            {"workers": 2},
            "different values of layers.0.bias",
        ),
    ],
)
def test_a_cluster_stops_rather_than_save_another_model(tmp_path, own, cluster, reason):
    with pytest.raises(InputError, match=reason):
        train(own, out=tmp_path, **cluster)
    assert not list((tmp_path / "checkpoints").iterdir())


def test_training_starts_from_the_rows_loaded_into_a_table(tmp_path):
    assert torch.equal(warm_towers().eval().user(torch.tensor(7)), (7 + torch.arange(6)).sin())
    train(job(warm_towers), out=tmp_path)
    assert_close(comparable(arrays(tmp_path)), plain_loop(job(warm_towers)), 1e-6)


def test_rows_without_their_ids_are_refused(tmp_path):
    def model():
        made = TwoTowers()
        made.user.rows.data = torch.ones(IDS, 6)
        return made

    with pytest.raises(InputError, match=r"rows of shape \[40, 6\] for 0 distinct ids"):
        train(job(model), out=tmp_path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_table_is_not_traced():
    with pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(warm_towers().eval().user, torch.tensor([1, 2]))


def test_an_optimiser_that_draws_is_seeded_by_the_step(tmp_path):
    def noisy(parameters):
        optimiser = own_jobs.sgd(parameters)
        optimiser.register_step_post_hook(lambda *_: parameters[1].data.add_(torch.randn(4)))
        return optimiser

    for grain in (2, 20):  # The last grain's seed would otherwise decide the noise.
        train(job(Cnn, optimizer=noisy), out=tmp_path / str(grain), exact=True, grain=grain, steps=2)
    np.testing.assert_allclose(*(arrays(tmp_path / name)["layers.0.bias"] for name in ("2", "20")), atol=1e-6)
