"""Lossy gradients: nothing overflows, and nothing is lost for good."""

import numpy as np
import pytest
import torch
from support import arrays, assert_close, assert_same_bits, state, train

import paceline
from paceline.embedding.rules import SGD
from paceline.ps.compression import RESIDUAL, Compression
from paceline.ps.layout import ModelSpec
from paceline.ps.ledger import Slice
from paceline.trainer import checkpoints
from paceline.transport.codecs import ErrorFeedback, codec_named
from paceline.transport.message import BadMessage
from paceline.transport.ring import Ring
from paceline.transport.sockets import Listener, Network

CODECS = ["fp16", "int8", "topk:0.01"]


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("count", [0, 1, 3, 256, 9000])
@pytest.mark.parametrize("scale", [1e5, 1e-9, 0, 1e30, 1e-40])
def test_what_was_sent_and_the_residual_add_up_to_the_true_total(name, count, scale):
    gradients = (scale * np.random.default_rng(0).standard_normal((20, count))).astype(np.float32)
    lossy, sent = ErrorFeedback(codec_named(name), np.zeros(count, np.float32)), np.zeros(count)
    for gradient in gradients:
        code = lossy.encode(gradient, slice(None))
        assert len(code) == lossy.codec.size(count)
        sent += lossy.codec.decode(code, count)
    np.testing.assert_allclose(sent + lossy.residual, gradients.sum(0, np.float64), rtol=0, atol=1e-5 * scale + 1e-43)
    if "topk" not in name and scale > 1e-30:
        assert np.abs(lossy.residual).max(initial=0) < scale * (0.03 if name == "int8" else 0.003)


@pytest.mark.parametrize("name", CODECS)
def test_divergence_is_not_hidden(name):
    for bad in (np.nan, np.inf):
        codec = codec_named(name)
        assert not np.isfinite(codec.decode(codec.encode(np.array([1, bad, 2], np.float32)), 3)).all()


def test_top_k_sends_the_largest_and_refuses_a_place_outside():
    codec = codec_named("topk:0.4")
    code = codec.encode(np.array([1, -5, 2, 4, 0], np.float32))
    assert codec.decode(code, 5).tolist() == [0, -5, 0, 4, 0]
    code[-2:] = 255
    with pytest.raises(BadMessage):
        codec.decode(code, 5)


def test_a_short_batch_does_not_multiply_what_long_ones_left_and_any_cluster_takes_residuals_over():
    spec = ModelSpec({"w": (2,)}, {}, SGD(1))
    workers = [Compression(spec, "topk:0.5") for _ in range(3)]
    for each in workers:
        each.lossy(["w"], Slice(0, 0, 1, 1000)).encode(np.array([2000, 1000], np.float32), slice(None))
    heirs = [Compression(spec, "topk:0.5") for _ in range(2)]
    for rank, heir in enumerate(heirs):
        for part in (part for number, each in enumerate(workers) for part in each.parts(number)):
            heir.load(part, rank, 2)
    codes = [heir.lossy(["w"], Slice(1, 0, 1, 10)).encode(np.zeros(2, np.float32), slice(None)) for heir in heirs]
    assert [codec_named("topk:0.5").decode(code, 2).tolist() for code in codes] == [[0, 20], [0, 10]]


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("size", [2, 3])
def test_a_compressed_ring_gives_all_the_same_bits_and_owes_the_rest(name, size):
    gradients = np.random.default_rng(0).standard_normal((5, size, 1003)).astype(np.float32) * 1e5
    with Network("token", 60) as network:
        listeners = [Listener(network, "tcp://127.0.0.1:*") for _ in range(size)]
        rings = [Ring(each, [each.address for each in listeners], rank) for rank, each in enumerate(listeners)]
        lossy, buffers = [ErrorFeedback(codec_named(name), np.zeros(1000, np.float32)) for _ in rings], gradients.copy()
        for step in buffers:
            for wait in [ring.start_sum(*own) for ring, *own in zip(rings, step, lossy, strict=True)]:
                wait()
    assert (buffers == buffers[:, :1]).all()
    owed = np.pad(sum(each.residual for each in lossy), (0, 3))
    assert np.abs(owed).max() > 10
    np.testing.assert_allclose(buffers[:, 0].sum(0) + owed, gradients.sum((0, 1)), rtol=0, atol=2)


@pytest.mark.parametrize(
    ("cluster", "name", "saving"),
    [({"shape": (2, 2)}, "int8", 3.5), ({"workers": 2, "allreduce": True}, "topk:0.01", 20)],
    ids=["pushes", "all-reduce"],
)
@pytest.mark.slow
def test_residuals_survive_a_restart_and_far_fewer_bytes_are_sent(rows, tmp_path, cluster, name, saving):
    common = {"compress": name, "balance": False, **cluster}
    summary = train(rows, tmp_path / "whole", **common)
    assert (
        11 * 2 * 4 * sum(each.size for key, each in arrays(tmp_path / "whole").items() if "layers" in key)
        > saving * summary["dense_gradient_bytes"]
    )
    train(rows, tmp_path / "stopped", steps=4, **common)
    saved = [
        array
        for part in checkpoints.pick(tmp_path / "stopped").parts()
        for (_, slot), array in part.whole.items()
        if slot == RESIDUAL
    ]
    assert len(saved) == 2 * 6
    assert any(each.any() for each in saved)
    train(rows, tmp_path / "stopped", resume=True, **common)
    assert_same_bits(state(tmp_path / "stopped"), state(tmp_path / "whole"))
    train(rows, tmp_path / "stopped", resume=True, steps=12)


def test_half_precision_both_ways_stays_close_to_one_process_for_tables_too(rows, tmp_path):
    common = {"job": "linear", "base": {"batch": 100, "epochs": 1}}
    train(rows, tmp_path / "alone", **common)
    summary = train(rows, tmp_path / "two", shape=(2, 1), compress="fp16", **common)
    assert_close(arrays(tmp_path / "two"), arrays(tmp_path / "alone"), 2e-4)
    ids = (summary["gradient_bytes"] - summary["dense_gradient_bytes"]) / 10  # Each has 8 bytes, and its value 2.
    assert summary["pull_bytes"] < 2.1 * ids


@pytest.mark.slow
def test_a_users_buffers_are_never_compressed(tmp_path):
    inputs = torch.arange(64.0).reshape(32, 2)
    job = paceline.Job(
        model=lambda: torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1)),
        data=torch.utils.data.TensorDataset(inputs),
        loss=lambda model, batch: (model(batch[0]) - 1).square().mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    )
    paceline.train(job, out=tmp_path, workers=2, servers=1, compress="topk:0.01", batch=32, epochs=2, quiet=True)
    found = arrays(tmp_path)
    assert found["0.num_batches_tracked"] == 2
    np.testing.assert_allclose(found["0.running_mean"], 0.19 * inputs.mean(0), rtol=1e-6)
