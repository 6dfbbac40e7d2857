"""A coordinator and real sites over loopback, against the simulation."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import safetensors.numpy
from support import (
    COMMAND,
    DEADLINE_S,
    ROOT,
    arrays,
    assert_same_bits,
    free_ports,
    json_lines,
    needs_namespaces,
    wait_until,
    write,
)

import paceline
from paceline.config.sources import gather
from paceline.federated import site_server
from paceline.federated.keyring import Keyring, make_site_key
from paceline.federated.privacy import ledger
from paceline.federated.rounds import Round
from paceline.federated.run import federate
from paceline.federated.synthetic import write_sites


class Study:
    def __init__(self, folder):
        self.folder, self.address, self.started = folder, f"127.0.0.1:{free_ports(1)[0]}", []
        (folder / "rows").mkdir()
        self.files, self.keyring = write_sites(folder / "rows", 300, 0, 2), Keyring(str(folder / "keys"))
        for file in self.files:
            self.keyring.add(file.stem, folder / f"{file.stem}.key")

    def start(self, *arguments, before=()):
        command = list(map(str, [*before, *COMMAND, *arguments, "--threads", 1, "--json"]))
        self.started.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        return self.started[-1]

    def coordinator(self, *options):
        where = ["--listen", self.address, "--keys", self.folder / "keys", "--out", self.folder / "run"]
        return self.start("federate", "coordinator", *where, *options)

    def site(self, number, *options, data=None):
        key = self.folder / f"{self.files[number].stem}.key"
        return self.start("federate", "site", self.address, data or self.files[number], "--keys", key, *options)

    def rounds(self):
        return json_lines(path) if (path := self.folder / "run/metrics.jsonl").exists() else []

    def goes_on(self):
        count = len(self.rounds())
        wait_until(lambda: len(self.rounds()) > count + 2, "it takes further rounds")


@pytest.fixture
def study(tmp_path):
    yield (study := Study(tmp_path))
    for process in study.started:
        process.kill()
        process.communicate()


def said(process, status=0):
    output = json.loads(process.communicate(timeout=DEADLINE_S)[0])
    assert process.returncode == status, output
    return output


@pytest.mark.slow
def test_sites_give_the_simulations_bits_through_restarts_and_then_one_is_revoked(study, tmp_path):
    options = ["--exact", "--ignore", "patient", "--strategy", "fedadam", "--compress", "int8", "--rounds", 10**6]
    options = ["--test", study.files[0], *options]
    coordinator = study.coordinator(*options)
    stray = study.site(1, data=write(tmp_path / "other.csv", ["age,label", "1,0"]))
    assert "has the column 'cholesterol', and site-001 does not" in said(stray, 2)["error"]
    sites = [study.site(0), study.site(1)]
    study.goes_on()
    sites[0].kill(), sites[0].wait()
    sites[0] = study.site(0)
    study.goes_on()
    coordinator.kill(), coordinator.wait()
    coordinator = study.coordinator(*options, "--resume")
    study.goes_on()
    coordinator.terminate()
    said(coordinator, 130)
    rounds, same = (
        paceline.load(tmp_path / "run").step,
        {"ignore": "patient", "strategy": "fedadam", "compress": "int8"},
    )
    paceline.train(
        "federated", tmp_path / "rows", out=tmp_path / "alone", rounds=rounds, exact=True, quiet=True, **same
    )
    assert_same_bits(arrays(tmp_path / "run"), arrays(tmp_path / "alone"))
    study.keyring.revoke("site-001")
    coordinator = study.coordinator(*options[:-1], rounds + 3, "--resume")
    assert "unknown or revoked" in said(sites[1], 2)["error"]
    assert said(coordinator)["rounds"] == said(sites[0])["rounds"] == rounds + 3
    assert study.rounds()[-1]["participants"] == 1


@pytest.mark.slow
def test_a_private_run_outlives_an_absent_site_and_each_site_keeps_its_own_ledger(study, tmp_path, monkeypatch):
    # The deadline passes when the first update has arrived, however long that takes.
    clock, add_update = SimpleNamespace(monotonic=time.monotonic), Round.add_update

    def add_update_and_pass_the_deadline(*arguments):
        add_update(*arguments)
        clock.monotonic = lambda: time.monotonic() + DEADLINE_S

    def start_sites():
        assert "this site asks for 1" in said(study.site(0, "--epsilon", 1), 2)["error"]
        absent = study.site(1)
        wait_until((tmp_path / "run/events.jsonl").exists, "one site has joined")
        absent.kill(), absent.wait()
        return study.site(0, "--epsilon", 5, "--test", study.files[1])

    monkeypatch.setattr(site_server, "time", clock)
    monkeypatch.setattr(Round, "add_update", add_update_and_pass_the_deadline)
    given = {"job": "federated", "listen": study.address, "keys": tmp_path / "keys", "threads": 1, "rounds": 4}
    given |= {"epsilon": 5, "delta": 1e-5, "privacy_unit": "group", "group": "patient", "clip": "adaptive:0.5"}
    usual = (f"{name},100,50" for name in ("age", "pressure", "cholesterol", "glucose", "pulse"))
    given["scaling"] = write(tmp_path / "usual.csv", ["column,mean,deviation", *usual])
    given |= {"deadline": DEADLINE_S, "start_timeout": DEADLINE_S}
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(start_sites)
        try:
            summary = federate(gather(given), tmp_path / "run", resume=False, observe=print, with_sites=True)
        finally:
            site = starting.result()
    assert (summary["rounds"], summary["epsilon"]) == (4, pytest.approx(5, rel=0.01))
    events = json_lines(tmp_path / "run/events.jsonl")
    assert [each["round"] for each in events if each.get("client") == "site-001"] == [1, 2, 3, 4]
    assert (study.rounds()[-1]["participants"], study.rounds()[-1]["loss"]) == (1, None)
    assert {"bound", "clipped_share"} <= study.rounds()[-1].keys()
    own, final = said(site), paceline.load(tmp_path / "run")
    assert (own["rounds"], own["site_test"]["auc"]) == (4, pytest.approx(final.evaluate(study.files[1])["auc"]))
    assert_same_bits(safetensors.numpy.load_file(tmp_path / "site-000-site/model.safetensors"), final.arrays())
    assert ledger.verify(tmp_path / "site-000-site")["verified"]


@pytest.mark.slow
@needs_namespaces
def test_a_simulation_on_ray_gives_the_same_bits(study, tmp_path):
    isolated = ["env", "RAY_ADDRESS=", "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    cluster = ["--on", "ray", "--workers", 2, "--out", tmp_path / "run"]
    said(study.start("train", "federated", tmp_path / "rows", "--rounds", 3, *cluster, before=isolated))
    paceline.train("federated", tmp_path / "rows", out=tmp_path / "alone", rounds=3, quiet=True)
    assert_same_bits(arrays(tmp_path / "run"), arrays(tmp_path / "alone"))


@pytest.mark.slow
@needs_namespaces
def test_four_sites_on_their_own_networks_outlive_a_slow_link_and_a_partition(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from namespaces import bridged

    files, keyring, started = write_sites(tmp_path, 400, 0, 4), Keyring(str(tmp_path / "keys")), []
    for file in files:
        keyring.add_public(make_site_key(file.stem, file.with_suffix(".key")))
    keyring.write_roster(tmp_path / "roster.json")

    def start(machine, *words):
        command = [*machine.enter, sys.executable, "-m", "paceline", "federate", *words, "--threads", 1, "--json"]
        started.append(subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE))
        return started[-1]

    def rounds_of(sites):
        def counts():
            path = tmp_path / "run/metrics.jsonl"
            return [line["participants"] for line in json_lines(path)] if path.exists() else []

        before = len(counts())
        wait_until(lambda: counts()[before:].count(sites) > 1, f"rounds have {sites} sites")

    with bridged(5) as (hub, *machines):
        try:
            machines[0].run("tc qdisc add dev wire root tbf rate 256kbit burst 4096 latency 400ms")
            options = ["--listen", hub.host, "--keys", tmp_path / "keys", "--out", tmp_path / "run", "--deadline", 10]
            options += ["--secure-aggregation", "--ignore", "patient"]
            coordinator = start(hub, "coordinator", *options, "--rounds", 10**6)
            own = ["--roster", tmp_path / "roster.json", "--share-figures", "--test"]
            sites = [
                start(machine, "site", hub.host, file, "--keys", file.with_suffix(".key"), *own, file)
                for machine, file in zip(machines, files, strict=True)
            ]
            rounds_of(4)
            for machine in machines:  # A site only calls out.
                assert not subprocess.check_output(
                    [*machine.enter, "ss", "--no-header", "--listening", "--tcp", "--udp"]
                )
            hub.run("ip link set port4 nomaster")  # Its packets vanish, and no connection is closed.
            rounds_of(3)
            hub.run("ip link set port4 master wire")
            rounds_of(4)
            coordinator.terminate()
            said(coordinator, 130)
            last = paceline.load(tmp_path / "run").step + 3
            summary = said(start(hub, "coordinator", *options, "--rounds", last, "--resume"))
            assert [said(site)["rounds"] for site in sites] == [last] * 4
        finally:
            for process in started:
                process.kill()
                process.wait()
    assert (summary["test"]["sites"], summary["test"]["auc"] > 0.75) == (4, True)
    for file in files:
        assert_same_bits(arrays(tmp_path / f"{file.stem}-site"), arrays(tmp_path / "run"))
