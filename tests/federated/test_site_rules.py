"""What a real site agrees to, what it sends, and what it is left with. Sites here are threads, over loopback."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas
import pytest
from federating import LOOSE, patients, saved, simulate, threaded_sites
from support import DEADLINE_S, arrays, assert_same_bits, json_lines, wait_until, write

import paceline
from paceline.cli.display import summary_lines
from paceline.cli.main import paceline as command_line
from paceline.errors import InputError
from paceline.federated.code_digest import code_digest
from paceline.federated.keyring import Keyring, SiteKey
from paceline.federated.policy import Policy
from paceline.federated.privacy import ledger
from paceline.federated.privacy.budget import SiteBudget
from paceline.federated.responder import Responder
from paceline.federated.settings import FederatedSettings
from paceline.federated.site import Site
from paceline.jobs import job_type
from paceline.serving import exports
from paceline.serving.predictor import PredictRequest

POLICY = ['columns = ["Weight", "smoker"]', 'label = "disease"', "classes = [0, 1]"]
STRICT = [*POLICY, 'privacy_unit = "group"', 'group = "patient"', "max_epsilon = 8", "min_other_sites = 2"]
STRICT += ["secure_aggregation = true"]
STUDY = FederatedSettings(
    epsilon=8, delta=1e-5, privacy_unit="group", group="Patient", secure_aggregation=True, threshold=3, per_round=4
)


@pytest.fixture
def sites(tmp_path, monkeypatch):
    with threaded_sites(tmp_path, monkeypatch) as sites:
        yield sites


def cli(*words):
    return command_line.main([*map(str, words)], standalone_mode=False)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Three sites with their own keys, under secure aggregation. Each reads its file in a way of its own."""
    tests = {name: patients(80, 10 + number) for number, name in enumerate("abc")}
    with pytest.MonkeyPatch.context() as patch, threaded_sites(tmp_path_factory.mktemp("study"), patch) as sites:
        sites.enrol("abc")
        policy, renamed = [*POLICY, "secure_aggregation = true", "share_figures = true"], {"disease": "ill"}
        messy = [*patients(90, 2).to_csv(index=False).splitlines(), "1,2,3,4,5", "heavy,Never,1", "70,Never,"]
        started = {
            "a": sites.start("a", patients(60, 0).assign(name="Person"), test=tests["a"], policy=policy),
            "b": sites.start(
                "b", patients(70, 1).rename(columns=renamed).assign(ward="W"), test=tests["b"].rename(columns=renamed),
                rename="ill=disease", ignore="ward", share=True, fine_tune=3,
            ),
            "c": sites.start("c", messy, test=tests["c"], bad_rows="skip"),
        }  # fmt: skip
        coordinator = sites.in_background(secure_aggregation=True, rounds=3)
        sites.own, sites.tests = {name: each.result(DEADLINE_S) for name, each in reversed(started.items())}, tests
        sites.summary = coordinator.result(DEADLINE_S)
    return sites


def test_secure_sites_give_the_simulations_bits(study, tmp_path):
    for number, (name, rows) in enumerate(zip("abc", (60, 70, 90), strict=True)):
        saved(tmp_path / f"rows/{name}.csv", patients(rows, number))
    simulate(tmp_path / "rows", tmp_path / "run", secure_aggregation=True)
    assert_same_bits(arrays(study.folder / "run"), arrays(tmp_path / "run"))
    assert "Bad rows skipped: 3." in study.said["c"]
    assert not any(map(study.warnings, study.said))


def test_only_sites_that_opt_in_add_their_figures(study):
    model = paceline.load(study.folder / "run")
    exact, found = model.evaluate(pandas.concat([study.tests["a"], study.tests["b"]])), study.summary["test"]
    assert (found["sites"], found["rows"], found["accuracy"]) == (2, 160, pytest.approx(exact["accuracy"]))
    assert (found["logloss"], found["auc"]) == (pytest.approx(exact["logloss"]), pytest.approx(exact["auc"], abs=3e-3))
    assert all(line["accuracy"] for line in json_lines(study.folder / "run/metrics.jsonl"))
    assert [any("held-out" in line.get("about", "") for line in study.sent(name)) for name in "abc"] == [1, 1, 0]
    assert study.own["c"]["site_test"] == model.evaluate(study.tests["c"])


def test_the_log_has_every_message_that_left_and_no_secret(study):
    proof = SiteKey.read(study.folder / "a.key", study.folder / "roster.json").proof
    arrived, lines = [each for each in study.wire if each.fields.get("site") == "a"], study.sent("a")
    assert [(each.kind, {**each.fields, "proof": "(not shown)"}, [*each.arrays]) for each in arrived] == [
        (line["message"], line["fields"], [*line["arrays"]]) for line in lines
    ]
    assert {"update", "answer"}.isdisjoint(line["message"] for line in lines)
    assert not any("values" in each for line in lines for each in line["arrays"].values())
    everything = json.dumps([lines, [each.fields for each in study.wire if each.fields.get("site") != "a"]])
    assert not any(word in everything for word in (proof, '"name": "category"', "Person", "ward", "Never"))


def test_a_sites_folder_is_a_model_that_reads_the_sites_own_files(study, tmp_path, capsys):
    own, rows = study.folder / "b-site", study.folder / "test/b.csv"
    expected = paceline.load(study.folder / "run").predict(study.tests["b"])
    np.testing.assert_array_equal(paceline.load(own).predict(rows), expected)
    cli("export", own, tmp_path / "export")
    cli("predict", tmp_path / "export", rows, "-o", tmp_path / "scores")
    np.testing.assert_allclose(np.loadtxt(tmp_path / "scores"), expected, rtol=1e-7)
    capsys.readouterr()
    cli("eval", own, rows, "--json")
    assert json.loads(capsys.readouterr().out) == study.own["b"]["site_test"]
    served = job_type("federated").predictor(exports.read(own)).answer([PredictRequest(rows.read_bytes(), False)])
    np.testing.assert_array_equal(served[0], expected)


def test_fine_tuning_reports_the_gain_of_the_model_that_it_keeps(study):
    (tuned,) = study.own["b"]["fine_tuned"]
    after = paceline.load(study.folder / "b-site/fine-tuned").evaluate(study.folder / "test/b.csv")
    assert (tuned["before"], tuned["after"]) == (study.own["b"]["site_test"], after)
    assert tuned["gain"]["logloss"] == tuned["before"]["logloss"] - after["logloss"] > 0
    assert "fine_tuned" not in study.summary


def test_a_site_keeps_its_private_key_and_the_roster_pins_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("north", "south"):
        cli("keys", "site", name)
    cli("keys", "add", "north.pub", "south.pub", "--keys", "own")
    key, keyring = SiteKey.read(tmp_path / "north.key", tmp_path / "roster.json"), Keyring("own")
    secret = json.loads((tmp_path / "north.key").read_text())["signing_key"]
    assert not any(secret in (tmp_path / name).read_text() for name in ("north.pub", "own", "roster.json"))
    assert key.fingerprint in capsys.readouterr().out
    assert [keyring.admits(*each) for each in (("north", key.proof), ("south", key.proof), ("north", "00"))] == [
        1,
        0,
        0,
    ]
    cli("keys", "add", "north.pub", "--keys", "other", "--roster", "other.json")
    assert not Keyring("other").admits("north", key.proof)  # One coordinator cannot pose as the site to another.
    with pytest.raises(InputError, match="does not have this key of south"):
        SiteKey.read(tmp_path / "south.key", tmp_path / "other.json")
    with pytest.raises(InputError, match="not the public half"):
        cli("keys", "add", "north.key", "--keys", "own")
    keyring.revoke("north")
    assert not keyring.admits("north", key.proof)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"epsilon": None}, "offers no privacy, and this site asks for 8 for each group"),
        ({"epsilon": 8.5}, "offers epsilon 8.5"),
        ({"privacy_unit": "row"}, "offers epsilon 8 for each row"),
        ({"delta": 0.01}, r"offers delta 0\.01, and this site asks for 1e-05"),
        ({"group": "visit"}, "groups by 'visit'"),
        ({"secure_aggregation": False}, "no secure aggregation"),
        ({"threshold": 2}, "--threshold is 2, and this site asks for 2 others"),
        ({"label": "hiv"}, "label is 'hiv'"),
        ({"classes": ("0", "2")}, "has the classes 2"),
        ({"task": "regression"}, "predicts a number"),
        ({"weight": "income"}, "asks for income"),
    ],
)
def test_a_study_that_asks_for_more_than_the_policy_is_refused(tmp_path, changes, said):
    policy = Policy.read(write(tmp_path / "policy.toml", STRICT))
    assert (policy.applied_to(STUDY).label, policy.applied_to(STUDY).classes) == ("disease", ("0", "1"))
    with pytest.raises(InputError, match=f"{said}.*Nothing of its rows was sent"):
        policy.applied_to(replace(STUDY, **changes))


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["max_epsilom = 3"], "Did you mean max_epsilon"),
        (["[privacy]", "max_epsilon = 3"], "no rule 'privacy'"),
        (['max_epsilon = "three"'], "must be a number above 0"),
        (['columns = ["age"]'], "needs label too"),
        (['privacy_unit = "group"'], "needs group too"),
        (["# to be written"], "would allow every study"),
    ],
)
def test_a_policy_that_could_be_misread_is_refused(tmp_path, lines, said):
    with pytest.raises(InputError, match=said):
        Policy.read(write(tmp_path / "policy.toml", lines))


def test_flags_cannot_loosen_a_policy_and_a_coordinator_cannot_rename_its_columns(tmp_path):
    policy = Policy.read(write(tmp_path / "policy.toml", STRICT)).with_flags({"epsilon": 20, "delta": 0.1})
    assert (policy.most_epsilon, policy.max_delta) == (8, 1e-5)
    site = Site(None, None, Policy.read(write(tmp_path / "policy.toml", POLICY)), {}, tmp_path, tmp_path, print)
    offer = {"per_round": 2, "rename": ["hiv=smoker"], "columns": ["smoker"], "header": False, "data": ["/etc/passwd"]}
    found = site._local_settings(offer | {"bad_rows": "skip", "missing": ["1"], "classes": ["0"]})
    assert (found.bad_rows, found.missing, found.classes) == ("error", (), ("0", "1"))
    assert (found.rename, found.columns, found.header, found.data) == ((), (), None, ())


def test_studies_share_one_budget_and_a_restart_pays_nothing_more(tmp_path):
    def charge(out, epsilon):
        (tmp_path / out).mkdir(exist_ok=True)
        total = SiteBudget(tmp_path / "spent.json", 8, tmp_path / out).charge(epsilon, 1e-6, "row")
        (tmp_path / out / ledger.NAME).touch()
        return total

    assert [charge("one", 5), charge("one", 5), charge("two", 3)] == [5, 5, 8]
    (tmp_path / "one" / ledger.NAME).unlink()  # Without its ledger, the site would answer every round again.
    with pytest.raises(InputError, match="earlier studies have spent 8 of this site's 8"):
        charge("one", 5)
    (tmp_path / "spent.json").write_text((tmp_path / "spent.json").read_text().replace('"epsilon": 5', '"epsilon": 1'))
    with pytest.raises(InputError, match="has been edited"):
        charge("three", 1)


def test_sites_that_refuse_or_differ_send_nothing_of_their_rows_and_the_study_goes_on(sites):
    rows, test = patients(60, 0).assign(age=50.5), saved(sites.folder / "test.csv", patients(9, 9).assign(age=1))
    sites.enrol("ab")
    coordinator = sites.in_background(rounds=1, test=test, label="disease")
    for rules, data, options, said in [
        (POLICY, rows, {}, "asks for age, which this site does not allow"),
        (["min_rows = 61"], rows, {}, "has 60 rows for training"),
        (["min_other_sites = 2"], rows, {}, "sites in a round is 2"),
        (None, rows.rename(columns={"disease": "died"}), {}, "no column 'disease'.*--rename"),
        (None, rows, {"ignore": "nmae"}, "no column 'nmae' for --ignore"),
    ]:
        with pytest.raises(InputError, match=said):
            sites.start("a", data, policy=rules, **options).result(DEADLINE_S)
    assert {line["message"] for line in sites.sent("a")} == {"hello"}
    with pytest.raises(InputError, match=r"a has the column 'kg', and the coordinator does not.*--rename"):
        sites.start("a", rows.rename(columns={"weight": "kg"})).result(DEADLINE_S)
    pounds = patients(60, 1).assign(age=40.5, weight=lambda own: own["weight"] * 2.2).replace("Never", "NEVER")
    started = sites.start("a", rows, policy=POLICY, ignore="age", test=rows), sites.start("b", pounds)
    assert coordinator.result(DEADLINE_S)["rounds"] == started[1].result(DEADLINE_S)["rounds"] == 1
    with pytest.warns(UserWarning, match="every sampled cell is blank"):
        without_age = paceline.load(sites.folder / "run").evaluate(rows.assign(age=None))
    assert started[0].result(DEADLINE_S)["site_test"] == without_age
    assert "a lacks the column age" in sites.warnings("coordinator")
    assert "the unit of 'weight' seems to differ at a, b" in sites.warnings("coordinator")
    assert "the spelling of 'smoker' seems to differ at a, b" in sites.warnings("coordinator")
    assert "'smoker' has 'NEVER' here, and 'Never' at other sites" in sites.warnings("b")


def test_private_sites_pay_for_ranges_and_figures_once_and_then_refuse_a_second_study(sites):
    policy, test = ["max_epsilon = 150", "share_figures = true"], patients(200, 9)
    started = [sites.start(name, patients(200, seed), policy=policy, test=test) for seed, name in enumerate("ab")]
    summary = sites.coordinate(rounds=2, secure_aggregation=True, **LOOSE)
    exact, _ = (each.result(DEADLINE_S)["site_test"] for each in started)
    found = summary["test"]
    assert 0 < abs(found["accuracy"] - exact["accuracy"]) < 6 * found["accuracy_noise"] < 0.1
    assert abs(found["auc"] - exact["auc"]) < 0.3  # An early model's scores fill only a few of the coarse bins.
    for folder in ("run", "a-site"):
        record = ledger.verify(sites.folder / folder)
        assert (record["verified"], record["rounds_spent"], record["epsilon"]) == (
            True,
            5,
            pytest.approx(100, rel=0.01),
        )
    assert "could not be written" not in sites.warnings("coordinator")
    assert f"2 sites' own test rows. They have noise: accuracy ±{found['accuracy_noise']:.2g}" in "".join(
        summary_lines(summary)
    )
    assert "takes the coordinator's word for the other sites' keys" in sites.warnings("a")
    assert sites.coordinate(resume=True)["test"] == found  # The figures are not bought again.
    coordinator, before = sites.in_background(out="second", clients=1, rounds=1, **LOOSE), len(sites.sent("a"))
    with pytest.raises(InputError, match="holds the ledger of another run"):
        sites.start("a", patients(200, 0), policy=policy).result(DEADLINE_S)
    assert [line["message"] for line in sites.sent("a")[before:]] == ["hello"]
    shutil.rmtree(sites.folder / "a-site")
    with pytest.raises(InputError, match="earlier studies have spent 100 of this site's 150"):
        sites.start("a", patients(200, 0), policy=policy).result(DEADLINE_S)
    assert [line["message"] for line in sites.sent("a")] == ["hello"]
    sites.start("b", patients(20, 0), out="unlimited").result(DEADLINE_S), coordinator.result(DEADLINE_S)
    coordinator = sites.in_background(out="open", clients=1, rounds=1)
    with pytest.raises(InputError, match="holds the ledger of another run"):  # It would vouch for a plain model.
        sites.start("b", patients(20, 0)).result(DEADLINE_S)
    sites.start("b", patients(20, 0), out="plain").result(DEADLINE_S), coordinator.result(DEADLINE_S)


JOB = """
import paceline, torch
from layers import make
job = paceline.Job(model=make, data=[], optimizer=print, loss=lambda model, batch: {loss})
"""


def job_in(folder, loss="torch.nn.functional.cross_entropy(model(batch[0]), batch[1])", width=33, head=""):
    write(folder / "layers.py", ["import torch", f"make = lambda: torch.nn.Linear({width}, 2)"])
    return str(write(folder / "job.py", [head, JOB.format(loss=loss)]))


def test_the_digest_is_of_the_code_and_its_local_imports_and_not_of_their_layout(tmp_path):
    first, commented = job_in(tmp_path / "a"), job_in(tmp_path / "b", head='"""Ours."""\r\n# A comment.\r\n')
    others = job_in(tmp_path / "c", loss="-model(batch[0]).sum()"), job_in(tmp_path / "d", width=34)
    assert code_digest(first) == code_digest(commented)
    assert len({*map(code_digest, (first, *others))}) == 3


def test_a_site_with_other_code_or_another_label_is_refused(sites, monkeypatch):
    monkeypatch.syspath_prepend(sites.folder / "ours")
    sites.enrol("ab")
    ours, theirs = job_in(sites.folder / "ours"), job_in(sites.folder / "theirs", loss="-model(batch[0]).sum()")
    joined = []
    coordinator = sites.in_background(rounds=1, model=ours, observe=lambda _, details: joined.append(details))
    with pytest.raises(InputError, match="its job's code has the digest"):
        sites.start("a", patients(20, 0), model=theirs).result(DEADLINE_S)
    first = sites.start("a", patients(20, 0), model=ours)
    wait_until(lambda: any("has joined" in each["text"] for each in joined), "one site has joined")
    with pytest.raises(InputError, match="The label is 'died' in b, and 'disease' in a"):
        sites.start("b", patients(20, 1).rename(columns={"disease": "died"}), model=ours).result(DEADLINE_S)
    sites.start("b", patients(20, 1), model=ours).result(DEADLINE_S), first.result(DEADLINE_S)
    assert coordinator.result(DEADLINE_S)["rounds"] == 1
    scores = paceline.load(sites.folder / "a-site", job=ours).predict(patients(5, 5))
    np.testing.assert_array_equal(scores, paceline.load(sites.folder / "run", job=ours).predict(patients(5, 5)))
    stored, request = exports.read(sites.folder / "a-site/model"), patients(5, 5).to_csv(index=False).encode()
    with pytest.raises(InputError, match="Add --job"):
        job_type("federated").predictor(stored)
    served = job_type("federated").predictor(replace(stored, given={"job": ours}))
    np.testing.assert_array_equal(served.answer([PredictRequest(request, False)])[0], scores)


def test_shared_valid_rows_stop_a_run_early_and_sites_get_its_best_round(sites):
    rows = [patients(60, seed) for seed in range(2)]
    started = [
        sites.start(name, own, valid=own.assign(disease=1 - own["disease"]), share=True)
        for name, own in zip("ab", rows, strict=True)
    ]
    summary = sites.coordinate(rounds=30, patience=2, strategy="scaffold")
    assert [each.result(DEADLINE_S)["rounds"] for each in started] == [summary["final_step"] + 2] * 2
    assert (summary["valid"]["sites"], summary["valid"]["rows"]) == (2, 120)
    assert_same_bits(arrays(sites.folder / "a-site"), arrays(sites.folder / "run"))


def test_a_site_that_restarts_within_a_secure_round_is_left_out_of_that_round_only(sites, monkeypatch):
    reply = Responder.reply

    def forgetting(responder, request):
        if request.kind == "task":
            responder.round = request.fields["round"]
        if (responder.index, request.kind, getattr(responder, "round", 0)) == (2, "inbox", 2):
            responder._masking = None  # The secrets were only in the process's memory.
        return reply(responder, request)

    monkeypatch.setattr(Responder, "reply", forgetting)
    started = [sites.start(name, patients(30, seed)) for seed, name in enumerate("abc")]
    assert sites.coordinate(rounds=3, secure_aggregation=True)["rounds"] == started[2].result(DEADLINE_S)["rounds"]
    assert [line["participants"] for line in json_lines(sites.folder / "run/metrics.jsonl")] == [3, 2, 3]
    assert "the update of c is withheld (it has restarted since this round began)" in sites.warnings("coordinator")
