"""What both sides of a secure sum know: its phases, what is signed, and who shares secrets with whom.

| The coordinator sends      | Each site replies with                                                            |
| the task                   | keys: two new public keys and the hash of a seed, signed together with the task   |
| roster: all those keys     | shares: of its seed and its mask key, each encrypted for one neighbour            |
| inbox: the shares for it   | masked: its vector, plus the seed's mask, plus or minus one mask for each neighbour |
| survivors: who sent those  | confirm: its signature under that list                                            |
| unmask: those signatures   | reveal: its share of each survivor's seed, and of each other neighbour's mask key |

Neighbours' masks cancel in the sum. The coordinator removes the rest with what is revealed. A site reveals nothing
until more than half of the roster has signed its own list of survivors, so no site's two secrets are both revealed.
"""

import hashlib
import json
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from paceline.arrays import Bytes
from paceline.federated.secure.shamir import SHARE_BYTES
from paceline.transport.message import BadMessage, Message

PHASES = {"roster": "shares", "inbox": "masked", "survivors": "confirm", "unmask": "reveal"}  # with their replies
KEYS_BYTES, SIGNATURE_BYTES = 192, 64
BOX_BYTES = 2 * SHARE_BYTES + 16  # Two shares, and the tag of AES-GCM.


class RoundKeys(NamedTuple):
    """A site's public keys for one sum. `identity` is its lasting key, which has signed the first three."""

    cipher: bytes
    mask: bytes
    seed_hash: bytes
    identity: bytes
    signature: bytes

    @classmethod
    def parse(cls, row: Bytes) -> "RoundKeys":
        raw = row.tobytes()
        return cls(raw[:32], raw[32:64], raw[64:96], raw[96:128], raw[128:])

    def statement(self, context: bytes, client: int) -> bytes:
        return digest("keys", context, client, self.cipher, self.mask, self.seed_hash)

    def has_signed(self, statement: bytes, signature: bytes) -> bool:
        return is_signed(self.identity, statement, signature)


class Roster:
    """The sites that have sent keys for one sum.

    In a small roster every site is a neighbour of all. In a large one, each has a logarithmic number of neighbours on
    a shuffled ring (Bell et al., 2020), so that a site's work hardly grows with the roster.
    """

    def __init__(self, context: bytes, keys: dict[int, RoundKeys], threshold: int) -> None:
        self.keys, self.threshold = keys, max(threshold, len(keys) // 2 + 1)
        self.digest = digest("roster", context, [*keys], *(b"".join(each) for each in keys.values()))
        self._ring = sorted(keys, key=lambda client: digest(self.digest, client))
        self._places = {client: place for place, client in enumerate(self._ring)}
        self._reach = math.ceil(3 * math.log2(max(2, len(keys))))
        self.shares_needed = self.threshold if 2 * self._reach + 1 >= len(keys) else self._reach + 1

    def circle(self, client: int) -> list[int]:
        """Return a site and its neighbours, in order. They hold the shares of its secrets."""
        steps = range(self._places[client] - self._reach, self._places[client] + self._reach + 1)
        return sorted({self._ring[step % len(self._ring)] for step in steps})

    def are_connected(self, survivors: Collection[int]) -> bool:
        """Whether masks still tie all these sites together. Otherwise the sum of each part would be revealed."""
        places = sorted(self._places[each] for each in survivors)
        return bool((np.diff([*places, places[0] + len(self._ring)]) > self._reach).sum() < 2)

    def masked_statement(self, sharers: Sequence[int]) -> bytes:
        return digest("masked", self.digest, sharers)

    def survivors_statement(self, sharers: Sequence[int], survivors: Sequence[int]) -> bytes:
        return digest("survivors", self.digest, sharers, survivors)


def digest(*parts: object) -> bytes:
    hashed = hashlib.sha256(b"paceline secure sum")
    for part in parts:
        content = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode()
        hashed.update(len(content).to_bytes(8) + content)
    return hashed.digest()


def context_of(study: str, task: Message) -> bytes:
    """Sites sign this with their keys, so a sum is only ever over sites that got the same settings and model."""
    arrays = [
        (name, each.dtype.str, each.shape, hashlib.sha256(np.ascontiguousarray(each).data).hexdigest())
        for name, each in sorted(task.arrays.items())
    ]
    return digest(study, task.kind, dict(task.fields), arrays)


def is_signed(identity: bytes, statement: bytes, signature: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(identity).verify(signature, statement)
    except (InvalidSignature, ValueError):
        return False
    return True


def as_rows(rows: Sequence[bytes], width: int) -> Bytes:
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), width)


def clients_in(message: Message, among: Collection[int]) -> list[int]:
    clients = message.get("clients", list)
    if not all(type(each) is int and each in among for each in clients) or clients != sorted(set(clients)):
        raise BadMessage(f"the {message.kind} message lists sites that are not in this round")
    return clients
