"""Nothing leaves a private site but noised gradients and what is public. Sites here are threads, over loopback."""

import json
import os
import shutil
import signal
from dataclasses import asdict

import numpy as np
import pytest
import stored
import torch
from federating import threaded_sites
from support import DEADLINE_S, arrays, assert_close, json_lines, write

import paceline
from paceline.cluster.running_job import running
from paceline.config.sources import build, gather
from paceline.errors import InputError, PacelineError, Stopped
from paceline.federated import stopping
from paceline.federated.examples import describe
from paceline.federated.participant import Participant
from paceline.federated.privacy import ledger, noise
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.privacy.preflight import check_private_model
from paceline.federated.rounds import GlobalModel
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.simulation import partition
from paceline.federated.site_server import SiteServer
from paceline.storage import json_checksum, write_json
from paceline.transport.message import Message

PRIVATE = {"epsilon": 100, "delta": 1e-5, "privacy_unit": "row", "rounds": 2, "threads": 1}  # RDP plans this at once.
JOB = """
import torch, paceline
from torch import nn
from torch.nn.functional import cross_entropy

class Net(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.codes, self.head = nn.Embedding(24, 3, **options), nn.Linear(3, 2)
        self.frozen, self.seen = nn.Parameter(torch.zeros(()), requires_grad=False), []
        self.register_buffer("saved", torch.zeros(()))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.plain = 0.0
        self.register_state_dict_pre_hook(lambda *_: self.head.bias.data.add_(self.plain))

    def forward(self, codes):
        return self.head(self.codes(codes) + self.frozen + self.saved + self.unsaved + self.plain + len(self.seen))

def usual(model, batch):
    return cross_entropy(model(batch[0]), batch[1])

def writing(model, batch):
    loss = usual(model, batch)
    model.codes.weight.data[batch[0]] += 1
    model.frozen.data += 1
    model.saved = model.saved + batch[0].sum()
    model.unsaved.data += 1
    model.plain += float(batch[0].sum())
    model.seen.append(batch)
    return loss

def cox(model, batch):
    risks = model(batch[0])[:, 0]
    return ((risks.logcumsumexp(0) - risks) * batch[1]).mean() + 1e-3 * model.head.weight.square().sum()

def contrastive(model, batch):
    views = nn.functional.dropout(model(batch[0]), 0.1)
    return cross_entropy(views @ model(batch[0]).T, torch.arange(len(views)))

def mixing(items):
    codes, labels = torch.utils.data.default_collate(items)
    return codes.flip(0), labels

SEEN = []
job = paceline.Job(
    model=lambda: {model},
    data=torch.utils.data.TensorDataset({data}),
    loss={loss},
    optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1),
    collate={collate},
)
"""


def private_run(
    folder, loss="usual", model="Net()", collate=None, data="torch.arange(12), torch.arange(12) % 2", **settings
):
    file = write(folder / "job.py", [JOB.format(model=model, loss=loss, collate=collate, data=data)])
    paceline.train("federated", model=file, out=folder / "run", **{"clients": 1} | PRIVATE | settings)
    return arrays(folder / "run")


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(noise, "gaussian", lambda shape, deviation: np.zeros(shape))


@pytest.mark.parametrize("changes", [{"loss": "writing"}, {"collate": "mixing"}], ids=str)
def test_no_write_and_no_other_row_reaches_what_is_released(tmp_path, no_noise, changes):
    assert_close(private_run(tmp_path / "a", **changes), private_run(tmp_path / "b"), 1e-6)


def test_max_norm_moves_no_code_further_than_its_clipped_gradients_do(tmp_path, no_noise, capsys):
    torch.manual_seed(0)
    first = torch.nn.Embedding(24, 3).weight.detach().numpy()
    moves = np.linalg.norm(private_run(tmp_path, model="Net(max_norm=0.1)")["codes.weight"] - first, axis=1)
    assert 0 < moves[:12].min() <= moves[:12].max() <= 2 * 0.05 / 12  # rounds, rate and bound, over the rows
    assert not moves[12:].any()
    assert "Warning: the model writes to codes.weight" in capsys.readouterr().err


def test_the_seed_does_not_tell_dropouts_masks(tmp_path, no_noise, capsys):
    one, other = (private_run(tmp_path / each, model="nn.Sequential(Net(), nn.Dropout())") for each in "ab")
    assert (one["0.codes.weight"] != other["0.codes.weight"]).any()
    assert "loss is not a mean" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        ("cox", "compares the rows of a batch.*--privacy-unit client"),
        ("contrastive", "compares the rows of a batch"),
        ("lambda *given: SEEN.append(0) or usual(*given) * len(SEEN)", "keeps state in a global"),
    ],
)
def test_a_loss_that_couples_rows_is_refused_before_anything_is_spent(tmp_path, loss, said):
    with pytest.raises(InputError, match=said):
        private_run(tmp_path, loss)
    assert not list((tmp_path / "run").iterdir())


@pytest.mark.parametrize(
    ("options", "warns"), [("weight=torch.tensor([1.0, 9.0])", True), ("reduction='sum'", False)], ids=str
)
def test_class_weights_which_cancel_in_one_row_are_warned_of(tmp_path, capsys, options, warns):
    rare = "torch.arange(100) % 24, (torch.arange(100) == 70).long()"
    private_run(
        tmp_path, f"lambda model, batch: cross_entropy(model(batch[0]), batch[1], {options})", data=rare, batch=100
    )
    assert ("Warning: the job's loss is not a mean over rows" in capsys.readouterr().err) == warns


def told(folder, lines, **given):
    settings = build(gather({"job": "federated", "data": write(folder / "a.csv", lines), "split": "files"} | given))
    return describe(partition(settings, folder)["a"].train, settings)


PEOPLE = [f"Person {number},{30 + number}.5,{('no', 'yes')[number % 2]}" for number in range(20)]


@pytest.mark.parametrize(
    ("lines", "given", "said"),
    [
        (["name,age,ill", *PEOPLE], {"label": "name"}, "line 2: .* declare them with --classes"),
        (["name,age,ill", *PEOPLE], {"label": "age"}, "declare them with --classes"),
        (["name,age,ill", *PEOPLE], {"classes": "no,maybe"}, "line 3: .* not one of --classes"),
        (PEOPLE, {"header": True}, "line 1 is taken for the header"),
        (PEOPLE, {"label": "yes"}, "line 2 is taken for the header"),
        (PEOPLE, {"columns": "no,30.5,other"}, "line 1 is taken for the header"),
    ],
)
def test_a_private_site_refuses_to_tell_a_cell_and_quotes_none(tmp_path, lines, given, said):
    with pytest.raises(InputError, match=said) as refusal:
        told(tmp_path, lines, **PRIVATE | given)
    assert "person" not in str(refusal.value).lower()


@pytest.mark.parametrize(
    ("labels", "given", "classes"),
    [
        ("No,no", {}, "no,yes"),
        ("0,0", {}, "0,1"),
        ("2,4.0", {}, "2,4"),
        ("ill,ill", {"classes": "Well,ill"}, "ill,well"),
    ],
)
def test_what_a_private_site_tells_does_not_show_which_classes_it_has(tmp_path, labels, given, classes):
    lines = ["ward,age,ill", *(f"a,{30 + at},{label}" for at, label in enumerate(labels.split(",")))]
    expected = {"rows": 2, "units": 2, "columns": {"age": "number"}, "shape": [1], "label": "ill"}
    assert told(tmp_path, lines, group="ward", **PRIVATE | given) == expected | {"classes": classes.split(",")}


@pytest.fixture
def sites(tmp_path, monkeypatch):
    with threaded_sites(tmp_path, monkeypatch) as sites:
        yield sites


def test_every_real_site_gets_every_round_and_no_cell_is_on_the_wire_or_in_the_run(sites):
    lines = ["name,age,state", *(each.replace("yes", "ill").replace(",no", ",well") for each in PEOPLE)]
    started = [sites.start(name, lines, classes="ill,well") for name in "abc"]
    summary = sites.coordinate(**PRIVATE | {"privacy_unit": "client", "per_round": 1, "rounds": 4})
    assert [each.result(DEADLINE_S)["epsilon"] for each in started] == [summary["epsilon"]] * 3
    updates = [each.fields for each in sites.wire if each.kind == "update"]
    assert sorted(each["site"] for each in updates) == sorted("abc" * 4)
    assert {name for each in updates for name in each} == {"attempt", "site", "proof", "study"}
    kept = [each.read_bytes() for each in (sites.folder / "run").rglob("*") if each.is_file()]
    assert b"person" not in b"".join([*kept, *(json.dumps(each.fields).encode() for each in sites.wire)]).lower()
    assert ledger.verify(sites.folder / "run")["warnings"] == ledger.verify(sites.folder / "run")["problems"] == []


def test_only_a_secret_sample_of_the_updates_that_real_sites_send_is_used(no_noise):
    settings, plan = (
        FederatedSettings(clients=400, per_round=100, clip="fixed:1"),
        PrivacyPlan("client", 1, 1, 1, 1, 0.25, 1, 0, "", 0),
    )
    state = GlobalModel(settings, {"w": np.zeros(400, np.float32)}, [], [1] * 400, plan, is_observable=True)
    taken = state.begin(1, 1)
    for client, update in zip(taken.clients, np.eye(400, dtype=np.float32), strict=True):
        taken.add_update(client, Message("update", {"attempt": 1}, {"w": update}))
    state.finish(taken)
    assert set(state.values["w"].tolist()) == {0, np.float32(0.01)}
    assert 45 < np.count_nonzero(state.values["w"]) < 155


def test_a_private_coordinators_error_is_not_passed_on(sites):
    site = sites.start("a", ["name,age,ill", *PEOPLE])
    with pytest.raises(InputError, match="has the label 'person 7'"):
        sites.coordinate(test=write(sites.folder / "test.csv", ["name,age,ill", "a,1,Person 7"]), **PRIVATE)
    with pytest.raises(PacelineError, match="The coordinator has stopped: its own output tells why"):
        site.result(DEADLINE_S)


def test_a_private_run_admits_no_site_of_an_earlier_release():
    site_server = SiteServer(None, None, FederatedSettings(**PRIVATE), None, None, print)
    with pytest.raises(InputError, match="its paceline is of another release"):
        site_server._handle("a", Message("hello"))


def test_a_coordinator_refuses_a_coupled_loss_on_rows_that_it_makes_up(tmp_path):
    file = write(tmp_path / "job.py", [JOB.format(model="nn.Linear(3, 2)", loss="contrastive", collate=None, data="")])
    settings = FederatedSettings(job="federated", model=str(file), batch=4, device="cpu", **PRIVATE)
    features = {"columns": dict.fromkeys("abc", "number"), "classes": ["0", "1"]}
    with running(None), pytest.raises(InputError, match="compares the rows"):
        check_private_model(FederatedSetup(settings, features, None), None, print)


def test_sigterm_ends_a_coordinator_that_waits_for_sites_to_join_or_for_a_dead_one(sites, monkeypatch):
    def dying(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        raise SystemExit

    def stop_once_joined(kind, details):
        if "has joined" in details["text"]:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0)
    monkeypatch.setattr(Participant, "train_round", dying)
    sites.start("a", ["name,age,ill", *PEOPLE])
    with pytest.raises(Stopped, match="No round has begun"):
        sites.coordinate(stop_once_joined)
    with pytest.raises(Stopped, match="Every round that has ended is saved"):
        sites.coordinate(deadline=30)
    assert not json_lines(sites.folder / "run/metrics.jsonl")


def rewrite(file, **changes):
    record = {name: each for name, each in json.loads(file.read_text()).items() if name != "sha256"} | changes
    write_json(file, record | {"sha256": json_checksum(record)})


@pytest.mark.parametrize(
    ("case", "kind", "said"),
    [
        ("own model", "warnings", "own writes to its weights"),
        ("sampled sites", "problems", "only the real sites that were drawn got the model"),
        ("two words", "warnings", "2 values of 'label' were released"),
        ("names", "problems", "60 values of 'label' were released"),
        ("sound", None, None),
    ],
)
def test_verify_tells_which_of_the_first_releases_leaks_a_record_may_have(tmp_path, case, kind, said):
    run = shutil.copytree(stored.FOLDER / "format-1/runs/private", tmp_path / "run")
    (manifest,), config = run.glob("checkpoints/*/manifest.json"), (run / "config.toml").read_text()
    if case == "own model":
        write(run / "config.toml", [config.replace('"linear"', '"job.py"')])
    elif case == "sampled sites":
        write(run / "config.toml", [config[: config.index("data = ")], config[config.index("batch = ") :]])
        plan = PrivacyPlan("client", 8, 1e-5, 2, 1, 0.1, 1, 0, "rdp", 0)
        rewrite(run / "privacy.json", **asdict(plan), epsilon=plan.epsilon_after(2), update_noise_multiplier=1)
    elif case != "sound":
        classes = [f"person {number}" for number in range(60 if case == "names" else 2)]
        rewrite(manifest, features=json.loads(manifest.read_text())["features"] | {"classes": classes})
    ledger.PrivacyLedger.open(run).write()  # As --resume would, which must not clear the record.
    found = ledger.verify(run)
    assert found["verified"] == (kind != "problems")
    assert [(each, said in text) for each in ("problems", "warnings") for text in found[each]] == [(kind, True)] * bool(
        kind
    )
