"""Whole runs under secure aggregation, against the same runs without it."""

import numpy as np
import pytest
from federating import LOOSE, patients, saved, simulate
from support import arrays, assert_close, json_lines

import paceline
from paceline.federated.participant import Participant
from paceline.federated.privacy import ledger, noise
from paceline.federated.responder import Responder
from paceline.federated.secure import fixed_point
from paceline.trainer import checkpoints
from paceline.transport.message import Message


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    for number, rows in enumerate((40, 70, 100, 130)):
        saved(folder / f"site-{number}.csv", patients(rows, number))
    return folder


def both(sites, folder, **settings):
    summaries = [simulate(sites, folder / name, secure_aggregation=name == "secure", **settings) for name in NAMES]
    return summaries, [json_lines(folder / name / "metrics.jsonl") for name in NAMES]


NAMES = ("plain", "secure")


def test_one_round_differs_by_the_fixed_point_step_and_the_statistics_not_at_all(sites, tmp_path):
    (plain, secure), lines = both(sites, tmp_path, rounds=1, lr=1e-4, holdout=0.25)
    # Each of four sites rounds by half a step. At this rate, float32's own rounding is far less.
    assert_close(arrays(tmp_path / "secure"), arrays(tmp_path / "plain"), 2.1 * fixed_point.STEP)
    assert np.abs(arrays(tmp_path / "plain")["layers.0.weight"]).max() > 1e4 * fixed_point.STEP
    assert checkpoints.pick(tmp_path / "secure").features == checkpoints.pick(tmp_path / "plain").features
    assert lines[1][0]["loss"] == pytest.approx(lines[0][0]["loss"], rel=1e-12)
    assert secure["valid"] == pytest.approx(plain["valid"], abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fedadam", "per_round": 3, "model": "mlp", "hidden": 5},
        {"strategy": "scaffold", "per_round": 2},
        {"clip": "adaptive:0.5", "first_bound": 0.06},
        LOOSE | {"privacy_unit": "client", "clip": "adaptive:0.5", "first_bound": 0.015},
        LOOSE,
    ],
    ids=["fedadam", "scaffold", "clipping", "client privacy", "row privacy"],
)
def test_each_method_gives_the_plain_model(sites, tmp_path, monkeypatch, settings):
    monkeypatch.setattr(noise, "gaussian", lambda shape, deviation: np.full(shape, deviation / 10))
    _, lines = both(sites, tmp_path, **settings)
    assert_close(arrays(tmp_path / "secure"), arrays(tmp_path / "plain"), 1e-6)
    for name in ("bound", "clipped_share"):
        assert [line.get(name) for line in lines[1]] == pytest.approx([line.get(name) for line in lines[0]])
    assert "clip" not in settings or 0 < lines[1][0]["clipped_share"] < 1


def test_a_sample_that_the_sum_shows_lowers_no_noise(sites, tmp_path):
    simulate(sites, tmp_path, secure_aggregation=True, per_round=3, **LOOSE | {"privacy_unit": "client", "rounds": 1})
    assert ledger.verify(tmp_path)["sampling_rate"] == 1


def test_a_spoilt_update_is_withheld_and_a_round_below_the_threshold_changes_nothing(
    sites, tmp_path, monkeypatch, capsys
):
    train = Participant.train_round

    def spoiling(participant, task, check):
        update, fault = train(participant, task, check), {0: np.nan, 1: 1e12}.get(participant._index)
        is_spoilt = fault is not None and participant._index < task.fields["round"]
        return (
            Message("update", update.fields, {name: each + fault for name, each in update.arrays.items()})
            if is_spoilt
            else update
        )

    monkeypatch.setattr(Participant, "train_round", spoiling)
    simulate(sites, tmp_path / "plain", rounds=1)
    simulate(sites, tmp_path / "secure", rounds=2, secure_aggregation=True, quiet=False)
    assert_close(arrays(tmp_path / "secure"), arrays(tmp_path / "plain"), 1e-7)
    assert [(each["applied"], each["participants"]) for each in json_lines(tmp_path / "secure/metrics.jsonl")] == [
        (True, 3),
        (False, 0),
    ]
    said = capsys.readouterr().err
    assert "site-1 is withheld (too large for secure aggregation)" in said
    assert "round 2 changes nothing: 2 sites are left, and secure aggregation needs 3" in said


def test_no_reply_holds_a_plain_figure(sites, tmp_path, monkeypatch):
    replies, reply = [], Responder.reply
    monkeypatch.setattr(Responder, "reply", lambda *given: replies.append(reply(*given)) or replies[-1])
    simulate(sites, tmp_path, secure_aggregation=True, rounds=1, holdout=0.2, clip="adaptive:0.5")
    assert len(replies) == 4 * 5 * 5  # Three questions of the columns, the round and its figures, in five steps each.
    assert {name for each in replies for name in each.fields} == {"attempt"}
    assert {name for each in replies for name in each.arrays} == {"keys", "boxes", "masked", "signature", "shares"}
    bits = np.unpackbits(
        np.concatenate([each.arrays["masked"] for each in replies if each.kind == "masked"]).view("u1")
    )
    assert np.abs(bits.reshape(-1, 64).mean(axis=0) - 0.5).max() < 0.02


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"strategy": "median"}, "needs every site's own update"),
        ({"compress": "int8"}, "cannot be compressed"),
        ({"threshold": 2}, "must be from 3 to the 4"),
        ({"threshold": 5}, "must be from 3 to the 4"),
        ({"per_round": 1}, "a round has only one"),
        ({"secure_aggregation": False, "threshold": 3}, "applies only with --secure-aggregation"),
    ],
)
def test_what_a_sum_cannot_do_is_refused(sites, tmp_path, settings, said):
    with pytest.raises(paceline.InputError, match=said):
        simulate(sites, tmp_path, **{"secure_aggregation": True} | settings)


@pytest.mark.slow
def test_workers_give_the_bits_of_one_process(sites, tmp_path):
    for name, workers in (("alone", 0), ("many", 2)):
        simulate(sites, tmp_path / name, secure_aggregation=True, workers=workers)
    assert_close(arrays(tmp_path / "many"), arrays(tmp_path / "alone"), 0)
