"""Losses that are not a mean over rows, micro-batches, half precision and skipped steps, against a plain loop."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from plain import batches_in_order, gap, plain_arrays
from support import arrays, assert_close, assert_same_bits
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import paceline
from paceline import InputError, PacelineError
from paceline.models.pytorch.exchanges import Exchange
from paceline.ps.peers import Peers
from paceline.transport import shared_sums
from paceline.transport.shared_sums import OutOfStep, SharedSums
from paceline.transport.sockets import Network

ROWS, BATCH, STEPS = 62, 12, 14  # An epoch ends with 2 rows: fewer than there are workers.
BATCHES = batches_in_order(ROWS, BATCH, STEPS)
train = partial(paceline.train, batch=BATCH, steps=STEPS, shuffle=False, device="cpu", threads=1, quiet=True)
IN_PARTS = [{"micro_batch": 1}, {"micro_batch": 5}, {"exact": True, "grain": 3}]


def data():
    """Rows have from 0 to 4 targets that count. Those of rows 0 to 5 are all ignored, and so are a whole batch's."""
    drawn = {"generator": torch.Generator().manual_seed(0)}
    inputs, targets = torch.randn(ROWS, 4, 5, **drawn), torch.randint(3, (ROWS, 4), **drawn)
    targets[torch.arange(4) >= torch.randint(5, (ROWS, 1), **drawn)] = -100
    targets[:6] = targets[24:36] = -100
    targets[-1, 0] = 1
    return TensorDataset(inputs, targets)


class Net(nn.Module):
    def __init__(self, between=nn.Identity):
        super().__init__()
        self.first, self.between, self.second = nn.Linear(5, 6), between(), nn.Linear(6, 3)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, inputs):
        return self.second(self.between(self.first(inputs).mT).mT.tanh())


def token_mean(model, batch, **options):
    return functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), **options)


def tokens(model, batch):
    return paceline.token_loss(token_mean(model, batch), batch[1])


def weighted(model, batch):
    weights = torch.tensor([0.3, 1.7, 0.01])
    return token_mean(model, batch, weight=weights, reduction="sum"), weights[batch[1][batch[1] >= 0]].sum()


def contrastive(model, batch):
    """`scale` comes after the gather, where a gradient is easily counted once for each worker."""
    outputs = model(batch[0])
    left, right = paceline.gather(outputs[:, 0]), paceline.gather(outputs[:, 1])
    return functional.cross_entropy(left @ right.T * model.scale, torch.arange(len(left)))


def cox(model, batch):
    risks = paceline.gather(model(batch[0])[:, 0, 0] * model.scale)
    times, events = paceline.gather(batch[0][:, 0, 0]), paceline.gather(batch[0][:, 0, 1] > -1)
    order = times.argsort(descending=True)
    return (risks[order].logcumsumexp(0) - risks[order])[events[order]].sum(), events.sum()


def job(loss, model=Net, **fields):
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)
    return paceline.Job(
        **{"model": model, "data": data(), "loss": loss, "optimizer": optimizer, "schedule": schedule} | fields
    )


pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")


@pytest.mark.parametrize("loss", [tokens, weighted, contrastive, cox])
def test_one_process_has_the_bits_of_a_plain_loop(tmp_path, loss):
    summary = train(job(loss), out=tmp_path)
    assert_same_bits(arrays(tmp_path), plain_arrays(job(loss), BATCHES))
    assert summary.get("skipped_steps") == (2 if loss in (tokens, weighted) else None)


@pytest.mark.parametrize("parts", IN_PARTS, ids=str)
@pytest.mark.parametrize("loss", [tokens, weighted, contrastive, cox])
def test_micro_batches_and_grains_leave_the_model_as_it_is(tmp_path, capsys, loss, parts):
    sizes, own = [], job(loss, clip_norm=0.5)
    train(
        replace(own, loss=lambda model, batch: sizes.append(len(batch[0])) or loss(model, batch)),
        out=tmp_path,
        quiet=False,
        **parts,
    )
    assert_close(arrays(tmp_path), plain_arrays(own, BATCHES), 2e-6)
    assert max(sizes) <= parts.get("micro_batch", 3)
    assert "Warning" not in capsys.readouterr().err


def test_micro_batches_use_all_threads(tmp_path):
    seen = set()
    train(
        job(lambda *given: seen.add(torch.get_num_threads()) or tokens(*given)), out=tmp_path, micro_batch=4, threads=2
    )
    assert seen == {2}


def everything(model, batch):
    total, count = tokens(model, batch)
    return total + paceline.gather(model(batch[0]).sum((1, 2))).std() * count, count


CLUSTERS = [
    pytest.param({"workers": 3, "shares": (1, 3, 2)}, id="3 unequal workers"),
    pytest.param({"workers": 2, "servers": 2}, marks=pytest.mark.slow, id="2x2"),
    pytest.param({"workers": 3, "collective": "torch"}, marks=pytest.mark.slow, id="gloo"),
    pytest.param({"workers": 3, "servers": 1, "shares": (1, 1e-6, 1)}, marks=pytest.mark.slow, id="an idle worker"),
]


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_counts_gathers_and_synchronised_statistics_match_a_plain_loop_on_a_cluster(tmp_path, capsys, cluster):
    own = job(everything, partial(Net, partial(nn.SyncBatchNorm, 6)), clip_norm=2.0)
    plain = replace(own, model=partial(Net, partial(nn.BatchNorm1d, 6)))
    batches = [each for each in BATCHES if each.start != 24]  # A skipped step leaves the statistics alone too.
    own, plain = replace(own, schedule=None), replace(plain, schedule=None)
    train(own, out=tmp_path, quiet=False, **cluster)
    assert_close(arrays(tmp_path), plain_arrays(plain, batches), 1e-5)
    assert "Warning: the" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("loss", [weighted, contrastive, cox])
def test_exact_has_the_same_bits_on_every_cluster_and_micro_batches_the_same_model(tmp_path, loss):
    exact = partial(train, job(loss), exact=True, grain=2)
    exact(out=tmp_path / "alone")
    exact(out=tmp_path / "many", steps=7, workers=3)
    exact(out=tmp_path / "many", workers=2, servers=2, resume=True)
    assert_same_bits(arrays(tmp_path / "many"), arrays(tmp_path / "alone"))
    train(job(loss), out=tmp_path / "micro", workers=3, shares=(1, 4, 2), micro_batch=2)
    assert_close(arrays(tmp_path / "micro"), plain_arrays(job(loss), BATCHES), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "options"), [(tokens, {}), (contrastive, {"exact": True}), (cox, {"micro_batch": 2})])
def test_check_passes_these_losses(loss, options):
    assert paceline.check(job(loss), batch=BATCH, steps=4, shuffle=False, quiet=True, **options)["same"]


def on_threads(workers, work):
    """Return what `work(peers)` gives on each of so many workers that share memory."""
    descriptor, address = shared_sums.create(workers, 0)
    with Network("token", 60) as network, ThreadPoolExecutor(workers) as threads:
        groups = [SharedSums(address, (rank, workers), network, 0) for rank in range(workers)]
        os.close(descriptor)
        return list(threads.map(work, [Peers(rank, workers, group) for rank, group in enumerate(groups)]))


@pytest.mark.parametrize("seed", range(5))
def test_shared_sums_are_the_same_bits_everywhere(seed):
    drawn = np.random.default_rng(seed)
    workers, sizes = int(drawn.integers(2, 6)), drawn.integers(1, [3, 500, 400_000, 500])
    values = [drawn.normal(size=(workers, size)).astype(np.float32) for size in sizes]
    for sums in on_threads(workers, lambda peers: [peers.sum(each[peers.rank]) for each in values]):
        assert [each.tobytes() for each in sums] == [sum(each[1:], each[0]).tobytes() for each in values]


def test_workers_that_sum_different_things_are_stopped():
    with pytest.raises(OutOfStep):
        on_threads(2, lambda peers: peers.sum(np.ones(1 + peers.rank)))


@pytest.mark.parametrize("edges", [(0, 1, 9), (0, 4, 4, 9), (0, 0, 9)], ids=str)
def test_gradients_pass_through_a_gather_that_depends_on_another(edges):
    """Each worker's loss is of its own rows, against all rows that were centred by all rows."""
    inputs = torch.randn(9, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def gradient(rows, gather, share):
        weights = torch.ones(3, dtype=torch.float64, requires_grad=True)
        own = rows * weights
        own = (own - gather(own).mean(0)).tanh()
        ((own @ gather(own).T).logsumexp(1).mean() * share).backward()
        return weights.grad

    def work(peers):
        rows = inputs[edges[peers.rank] : edges[peers.rank + 1]]
        return gradient(rows if len(rows) else inputs[:1], Exchange(peers, not len(rows), True).gather, len(rows) / 9)

    torch.testing.assert_close(sum(on_threads(len(edges) - 1, work)), gradient(inputs, lambda each: each, 1))


def own_rows_against_all(model, batch):
    outputs = model(batch[0])
    return (outputs[:, 0] @ paceline.gather(outputs[:, 1]).T).logsumexp(1).mean()


def centred(model, batch):
    outputs = model(batch[0])[:, 0]
    return paceline.gather((outputs - paceline.gather(outputs).mean(0)).tanh()).std()


@pytest.mark.parametrize(
    ("own", "options", "reason"),
    [
        (job(own_rows_against_all), {"micro_batch": 4}, "must be the same for all of them"),
        (job(centred), {"micro_batch": 4}, "other values the second time"),
        (job(tokens, partial(Net, partial(nn.SyncBatchNorm, 6))), {"micro_batch": 4}, "between is a SyncBatchNorm"),
        (job(tokens, partial(Net, partial(nn.SyncBatchNorm, 6))), {"exact": True}, "Leave --exact out"),
        (job(tokens), {"exact": True, "micro_batch": 2}, "the grains are the micro-batches"),
        (job(lambda model, batch: (model.scale, model.scale)), {}, "count that has a gradient"),
        (job(lambda model, batch: (model.scale, -1)), {}, "at least 0"),
        (job(lambda model, batch: paceline.gather(model.scale)), {}, "first axis is the rows"),
        (job(tokens, lambda: Net().half()), {}, "float32 and bfloat16"),
    ],
)
def test_what_would_give_another_model_is_refused(tmp_path, own, options, reason):
    with pytest.raises(InputError, match=reason):
        train(own, out=tmp_path, **options)


def test_a_wrong_count_is_warned_of(tmp_path, capsys):
    own = job(lambda model, batch: paceline.token_loss(token_mean(model, batch), functional.pad(batch[1], (0, 1))))
    train(own, out=tmp_path, steps=0, micro_batch=8, quiet=False)
    assert "sums and counts do not add up" in capsys.readouterr().err


def test_validation_divides_by_the_count(tmp_path):
    summary = train(job(tokens, test=data()), out=tmp_path, micro_batch=5)
    (model := Net()).load_state_dict(paceline.load(tmp_path).state_dict())
    assert summary["test"] == pytest.approx({"loss": token_mean(model, data().tensors).item(), "rows": ROWS})


def in_bfloat16(model, batch):
    return tokens(model, [batch[0].bfloat16(), batch[1]])


BFLOAT16 = job(in_bfloat16, lambda: Net().bfloat16(), optimizer=partial(torch.optim.Adam, lr=0.05))


def test_bfloat16_parameters_resume_with_the_bits_of_a_plain_loop(tmp_path):
    train(BFLOAT16, out=tmp_path, steps=5)
    train(BFLOAT16, out=tmp_path, resume=True)
    assert_same_bits(arrays(tmp_path), plain_arrays(BFLOAT16, BATCHES))


@pytest.mark.parametrize(
    "options",
    [{"micro_batch": 2}, {"exact": True}]
    + [pytest.param(each, marks=pytest.mark.slow) for each in ({"workers": 2}, {"workers": 2, "servers": 2})],
    ids=str,
)
def test_bfloat16_parameters_stay_within_their_rounding(tmp_path, options):
    train(BFLOAT16, out=tmp_path, **options)
    assert gap(arrays(tmp_path), plain_arrays(BFLOAT16, BATCHES), plain_arrays(BFLOAT16, [])) < 0.03


def spoilt(model, batch):
    """Row 13 has a loss that is NaN. Row 41 has a finite loss, and a gradient that is not."""
    inputs, outputs = data().tensors[0], model(batch[0])[:, 0, 0]
    is_nan, is_steep = ((batch[0] == inputs[row]).all(2).all(1) for row in (13, 41))
    steep = (outputs[is_steep] * 0).sqrt().sum()
    return ((outputs - torch.where(is_nan, torch.nan, 1)).square().sum() + steep) / len(outputs)


@pytest.mark.parametrize(
    "options",
    [{}, {"micro_batch": 5}, {"exact": True}]
    + [
        pytest.param(each, marks=pytest.mark.slow)
        for each in ({"workers": 3}, {"workers": 2, "servers": 2}, {"workers": 2, "exact": True})
    ],
    ids=str,
)
def test_a_step_that_is_not_finite_is_skipped_by_everyone(tmp_path, options):
    summary = train(job(spoilt, schedule=None), out=tmp_path, skip_non_finite=True, **options)
    sound = [each for each in BATCHES if 13 not in each and 41 not in each]
    assert summary["skipped_steps"] == STEPS - len(sound) == 5
    assert_close(arrays(tmp_path), plain_arrays(job(spoilt, schedule=None), sound), 2e-6)


@pytest.mark.parametrize("steps", [3, 10**6])
def test_a_run_that_skips_every_step_fails(tmp_path, steps):
    with pytest.raises(PacelineError, match="were all skipped"):
        train(
            job(lambda model, batch: model.scale * torch.nan), out=tmp_path, steps=steps, batch=1, skip_non_finite=True
        )
