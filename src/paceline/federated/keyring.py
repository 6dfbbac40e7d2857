"""The keys that authenticate sites.

A site may make its own signing key, and give the coordinator the public half. It then learns the coordinator's public
key, and the other sites', from a roster file. Or the coordinator makes the site a password, in a file that also has the
coordinator's public key.
"""

import hashlib
import hmac
import json
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmq
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from zmq.utils import z85

from paceline.errors import InputError
from paceline.federated.secure.protocol import digest, is_signed
from paceline.storage import write_json
from paceline.transport import keys
from paceline.transport.sockets import Network

_PUBLIC = "ed25519:"  # Starts a site's public key. Any other entry is the hash of a password.


@dataclass(frozen=True)
class SiteKey:
    """`proof` admits the site to this coordinator alone. `roster` has the sites' public keys, by name."""

    name: str
    proof: str
    coordinator: str
    signing_key: Ed25519PrivateKey
    roster: dict[str, bytes] | None = None

    @classmethod
    def read(cls, path: Path, roster_file: Path | None = None) -> "SiteKey":
        with keys.opened(path, "the site's key", "a site's key. Make one with: paceline keys site NAME") as stored:
            name = str(stored["site"])
            if "proof" in stored:
                if roster_file is not None:
                    raise InputError(
                        f"The coordinator made {path}, so no roster has it. Run: paceline keys site {name}"
                    )
                if len(bytes.fromhex(stored["proof"])) != 32 or len(stored["coordinator"]) != 40:
                    raise ValueError
                # The coordinator has seen the password, so no signing key may follow from it.
                return cls(name, stored["proof"], stored["coordinator"], Ed25519PrivateKey.generate())
            if "public_key" in stored:
                raise InputError(f"{path} is the public half of a key. Give --keys the site's own {name}.key.")
            own = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(stored["signing_key"]))
        if roster_file is None:
            raise InputError(f"{path} does not name a coordinator. Add --roster FILE, which the coordinator sends.")
        with keys.opened(
            roster_file, "the roster", "a roster. The coordinator writes one with: paceline keys add"
        ) as listed:
            coordinator, roster = (
                listed["coordinator"],
                {site: _public_key(each) for site, each in dict(listed["sites"]).items()},
            )
            if len(coordinator) != 40:
                raise ValueError
        if roster.get(name) != own.public_key().public_bytes_raw():
            raise InputError(f"{roster_file} does not have this key of {name}. Send {name}.pub, and get a new roster.")
        return cls(name, own.sign(_admission(coordinator, name)).hex(), coordinator, own, roster)

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self.coordinator, self.roster or {})

    def network(self, timeout_s: float) -> Network:
        return Network(_hashed(self.coordinator), timeout_s, secret=secrets.token_hex(32), server_key=self.coordinator)


def make_site_key(name: str, out: Path) -> Path:
    """Write a site's private key to `out`, and return the file with its public half."""
    _check_name(name)
    if (public := out.with_suffix(".pub")) == out:
        raise InputError(f"{out} is the name of the public half. Name the key itself, such as {name}.key.")
    key = Ed25519PrivateKey.generate()
    keys.create(out, {"site": name, "signing_key": key.private_bytes_raw().hex()})
    half = _PUBLIC + key.public_key().public_bytes_raw().hex()
    write_json(public, {"format": keys.FORMAT, "site": name, "public_key": half})
    return public


class Keyring:
    """The coordinator's key file. It is read again for every request, so a revoked key stops working at once."""

    def __init__(self, named: str | None) -> None:
        self.path = keys.chosen_path(named)

    def names(self) -> list[str]:
        return sorted(self._stored().get("sites", {}))

    def admits(self, name: str, proof: str) -> bool:
        stored = self._stored()
        if not (entry := stored.get("sites", {}).get(name, "")).startswith(_PUBLIC):
            return hmac.compare_digest(entry, _hashed(proof))
        signature = bytes.fromhex(proof) if re.fullmatch(r"[0-9a-f]{128}", proof) else b""
        return is_signed(_public_key(entry), _admission(_coordinator_key(stored["secret"]), name), signature)

    def network(self, timeout_s: float) -> Network:
        secret = self._stored()["secret"]
        return Network(_hashed(_coordinator_key(secret)), timeout_s, secret=_network_secret(secret))

    def add(self, name: str, out: Path) -> None:
        """Make a site's password, and write it to `out`."""
        stored, proof = self._with_room_for(name), secrets.token_hex(32)
        keys.create(out, {"site": name, "proof": proof, "coordinator": _coordinator_key(stored["secret"])})
        self._write(stored | {"sites": stored["sites"] | {name: _hashed(proof)}})

    def add_public(self, file: Path) -> str:
        """Admit the site whose public key is in this file, and return its name."""
        with keys.opened(
            file, "the public key", "the public half of a site's key. Ask the site for its NAME.pub"
        ) as half:
            name, entry = str(half["site"]), _PUBLIC + _public_key(half["public_key"]).hex()
        stored = self._with_room_for(name, entry)
        self._write(stored | {"sites": stored["sites"] | {name: entry}})
        return name

    def write_roster(self, out: Path) -> str:
        """Write all public keys, and return their fingerprint."""
        if out.resolve() == self.path.resolve() or out.suffix in (".key", ".pub"):
            raise InputError(f"The roster would replace the key {out}. Name another file.")
        coordinator = _coordinator_key((stored := self._stored())["secret"])
        sites = {name: entry for name, entry in sorted(stored.get("sites", {}).items()) if entry.startswith(_PUBLIC)}
        write_json(out, {"format": keys.FORMAT, "coordinator": coordinator, "sites": sites})
        return _fingerprint(coordinator, {name: _public_key(entry) for name, entry in sites.items()})

    def revoke(self, name: str) -> None:
        if (stored := self._stored()).get("sites", {}).pop(name, None) is None:
            raise InputError(f"{self.path} has no site {name!r}. Its sites are: {', '.join(self.names()) or 'none'}.")
        self._write(stored)

    def _with_room_for(self, name: str, entry: str | None = None) -> dict[str, Any]:
        _check_name(name)
        if not self.path.exists():
            keys.create(self.path)
        sites = (stored := self._stored()).setdefault("sites", {})
        if sites.get(name, entry) != entry:
            raise InputError(f"{name} has a key already. To replace it, first run: paceline keys revoke {name}")
        for twin in [other for other in sites if other != name and sites[other] == entry]:
            raise InputError(f"{name} has the same key as {twin}. Let each site make its own.")
        return stored

    def _stored(self) -> dict[str, Any]:
        if not self.path.exists():
            raise InputError(f"There is no key file {self.path}. Add the sites' keys with: paceline keys add NAME.pub")
        return keys.read(self.path)

    def _write(self, stored: dict[str, Any]) -> None:
        keys.create(draft := self.path.with_name(f".{self.path.name}.{secrets.token_hex(4)}"), stored)
        draft.replace(self.path)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InputError(f"The site's name is {name!r}, but must be up to 64 letters, digits, dots and dashes.")


def _public_key(entry: str) -> bytes:
    if not re.fullmatch(rf"{_PUBLIC}[0-9a-f]{{64}}", entry):
        raise ValueError
    return bytes.fromhex(entry.removeprefix(_PUBLIC))


def _admission(coordinator: str, name: str) -> bytes:
    return digest("admission", coordinator, name)


def _fingerprint(coordinator: str, roster: dict[str, bytes]) -> str:
    text = _hashed(json.dumps([coordinator, {name: each.hex() for name, each in roster.items()}], sort_keys=True))
    return "-".join(text[start : start + 4] for start in range(0, 32, 4))


def _network_secret(secret: str) -> str:
    return keys.derived(secret, "federation").hex()


def _coordinator_key(secret: str) -> str:
    """Return the public half of the key that a `Network` with the network's secret has."""
    return zmq.curve_public(z85.encode(keys.derived(_network_secret(secret), "curve"))).decode()


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
