"""The keys that authenticate sites.

The coordinator's key file lists a hash of each site's key. A site's file holds its key and the coordinator's public
key.
"""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmq

from paceline.errors import InputError
from paceline.transport import keys
from paceline.transport.sockets import Network


@dataclass(frozen=True)
class SiteKey:
    name: str
    secret: str
    coordinator: str

    @classmethod
    def read(cls, path: Path) -> "SiteKey":
        expected = "a site's key. The coordinator makes one with: paceline keys new --site NAME"
        with keys.opened(path, "the site's key", expected) as stored:
            key = cls(stored["site"], stored["proof"], stored["coordinator"])
            if len(bytes.fromhex(key.secret)) != 32 or len(key.coordinator) != 40:
                raise ValueError
        return key

    def network(self, timeout_s: float) -> Network:
        return Network(_hashed(self.coordinator), timeout_s, secret=secrets.token_hex(32), server_key=self.coordinator)


class Keyring:
    """The coordinator's key file. It is read again for every request, so a revoked key stops working at once."""

    def __init__(self, named: str | None) -> None:
        self.path = keys.chosen_path(named)

    def names(self) -> list[str]:
        return sorted(self._stored().get("sites", {}))

    def admits(self, name: str, proof: str) -> bool:
        return hmac.compare_digest(self._stored().get("sites", {}).get(name, ""), _hashed(proof))

    def network(self, timeout_s: float) -> Network:
        return Network(_hashed(self._public_key()), timeout_s, secret=self._secret())

    def add(self, name: str, out: Path) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise InputError(f"The site's name is {name!r}, but must be up to 64 letters, digits, dots and dashes.")
        if not self.path.exists():
            keys.create(self.path)
        if name in (stored := self._stored()).setdefault("sites", {}):
            raise InputError(f"{name} has a key already. To replace it, first run: paceline keys revoke {name}")
        proof = secrets.token_hex(32)
        keys.create(out, {"site": name, "proof": proof, "coordinator": self._public_key()})
        self._write(stored | {"sites": stored["sites"] | {name: _hashed(proof)}})

    def revoke(self, name: str) -> None:
        if (stored := self._stored()).get("sites", {}).pop(name, None) is None:
            raise InputError(f"{self.path} has no site {name!r}. Its sites are: {', '.join(self.names()) or 'none'}.")
        self._write(stored)

    def _stored(self) -> dict[str, Any]:
        if not self.path.exists():
            raise InputError(
                f"There is no key file {self.path}. Give each site a key with: paceline keys new --site NAME"
            )
        return keys.read(self.path)

    def _secret(self) -> str:
        return keys.derived(self._stored()["secret"], "federation").hex()

    def _public_key(self) -> str:
        with Network("", 0, secret=self._secret()) as network:
            assert network.private_key is not None
            return zmq.curve_public(network.private_key).decode()

    def _write(self, stored: dict[str, Any]) -> None:
        keys.create(draft := self.path.with_name(f".{self.path.name}.{secrets.token_hex(4)}"), stored)
        draft.replace(self.path)


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
