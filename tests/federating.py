"""Federated studies for tests: simulated, or with real sites that are threads, over loopback."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas
from support import free_ports, json_lines, write

import paceline
from paceline.config.sources import gather
from paceline.federated.keyring import Keyring, make_site_key
from paceline.federated.run import federate
from paceline.federated.site import run_site
from paceline.transport.sockets import Listener

# RDP plans this at once, where the accountant for smaller budgets takes seconds.
LOOSE = {"epsilon": 100, "delta": 1e-5, "privacy_unit": "row", "batch": 1000}
_JOINING_S = 90  # After a failed test, the threads that are left wait this long for each other.


def simulate(data, out, **settings):
    return paceline.train("federated", data, out=out, **{"quiet": True, "rounds": 3, "threads": 1} | settings)


def patients(rows, seed):
    """Synthetic rows with a number, a category, and a label that follows both."""
    rng = np.random.default_rng(seed)
    weight, smoker = rng.normal(75, 12, rows).round(1), rng.choice(["Never", "Former", "Current"], rows)
    ill = rng.logistic(size=rows) < (weight - 75) / 8 + 2 * (smoker == "Current") - 0.7
    return pandas.DataFrame({"weight": weight, "smoker": smoker, "disease": ill.astype(int)})


def saved(path, rows):
    """Write a frame, or a list of lines."""
    if isinstance(rows, list):
        return write(path, rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_csv(path, index=False)
    return path


class Sites:
    """`wire` has every message that the coordinator gets or sends, and `said` what each site and it have printed."""

    def __init__(self, folder, threads, monkeypatch):
        self.folder, self._threads, self.wire, self.said = folder, threads, [], {"coordinator": []}
        self.address, self.keyring = f"127.0.0.1:{free_ports(1)[0]}", Keyring(str(folder / "keys"))
        receive, offer = Listener.receive, Listener.offer
        monkeypatch.setattr(Listener, "receive", lambda *given: self._noted(receive(*given)))
        monkeypatch.setattr(Listener, "offer", lambda own, *sent: offer(own, *self._noted(sent)))

    def _noted(self, passed):
        self.wire += [passed[1]] if passed else []
        return passed

    def enrol(self, names):
        """Let the sites make their own keys. One that is started without this gets a key from the coordinator."""
        for name in names:
            self.keyring.add_public(make_site_key(name, self.folder / f"{name}.key"))
        self.keyring.write_roster(self.folder / "roster.json")

    def start(self, name, rows, out=None, policy=None, share=False, **own):
        if not (key := self.folder / f"{name}.key").exists():
            self.keyring.add(name, key)
        files = {"data": saved(self.folder / f"rows/{name}.csv", rows)}
        files |= {
            split: saved(self.folder / f"{split}/{name}.csv", own.pop(split)) for split in {"valid", "test"} & {*own}
        }
        given = gather({"job": "federated", "threads": 1, "start_timeout": _JOINING_S} | files | own)
        roster = self.folder / "roster.json" if key.with_suffix(".pub").exists() else None
        rules = policy and write(self.folder / f"{name}.toml", policy)
        return self._threads.submit(
            run_site, self.address, key, given, out and self.folder / out, self.said.setdefault(name, []).append,
            policy_file=rules, roster_file=roster, shares_figures=share,
        )  # fmt: skip

    def coordinate(self, observe=lambda *_: None, out="run", resume=False, **settings):
        def hear(kind, details):
            self.said["coordinator"] += [details["text"]] if kind == "notice" else []
            observe(kind, details)

        where = {"job": "federated", "listen": self.address, "keys": self.folder / "keys", "threads": 1}
        given = gather(where | {"start_timeout": _JOINING_S, "deadline": _JOINING_S} | settings)
        return federate(given, self.folder / out, resume=resume, observe=hear, with_sites=True)

    def in_background(self, **settings):
        return self._threads.submit(self.coordinate, **settings)

    def sent(self, name):
        return json_lines(self.folder / f"{name}-site/sent.jsonl")

    def warnings(self, name):
        return "\n".join(text for text in self.said[name] if text.startswith("Warning"))


@contextmanager
def threaded_sites(folder, monkeypatch):
    with ThreadPoolExecutor(8) as threads:
        yield Sites(folder, threads, monkeypatch)
