"""A site's side of one secure sum. It has no sockets or clock, and trusts nothing that the coordinator relays."""

import hashlib
import secrets
from collections.abc import Generator, Mapping
from dataclasses import dataclass

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from paceline.arrays import Indices
from paceline.federated.secure import shamir
from paceline.federated.secure.masks import agreed_key, apply_masks
from paceline.federated.secure.protocol import (
    BOX_BYTES,
    KEYS_BYTES,
    PHASES,
    SIGNATURE_BYTES,
    Roster,
    RoundKeys,
    as_rows,
    clients_in,
)
from paceline.transport.message import BadMessage, Message


@dataclass(frozen=True)
class Identity:
    """A site's place among `clients`, and its lasting key. `peers` are the others' public keys, if it knows them."""

    index: int
    clients: int
    key: Ed25519PrivateKey
    peers: Mapping[int, bytes] | None = None


class MaskingClient:
    """Takes each phase once and in order. Its secrets are new for each sum and never stored, so no mask is reused."""

    def __init__(self, identity: Identity, threshold: int, context: bytes, attempt: int, vector: Indices) -> None:
        self._identity, self._index, self._threshold = identity, identity.index, threshold
        self._context, self.attempt = context, attempt
        self._cipher_key, self._mask_key = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        self._seed = secrets.token_bytes(shamir.SECRET_BYTES)
        public = (each.public_key().public_bytes_raw() for each in (self._cipher_key, self._mask_key))
        unsigned = RoundKeys(*public, hashlib.sha256(self._seed).digest(), b"", b"")  # type: ignore[call-arg]
        self._keys = unsigned._replace(
            identity=identity.key.public_key().public_bytes_raw(),
            signature=identity.key.sign(unsigned.statement(context, self._index)),
        )
        self._expected, self._phases = list(PHASES), self._run(vector)
        next(self._phases)

    def advertise(self) -> Message:
        return Message("keys", {"attempt": self.attempt}, {"keys": as_rows([b"".join(self._keys)], KEYS_BYTES)})

    def reply(self, request: Message) -> Message:
        """Answer the next phase. Raise `BadMessage` if that would be unsafe, after which every phase is refused."""
        expected, self._expected = self._expected, []
        if [request.kind] != expected[:1]:
            raise BadMessage(f"the {request.kind} message is out of turn")
        arrays = self._phases.send(request)
        self._expected = expected[1:]
        return Message(PHASES[request.kind], {"attempt": self.attempt}, arrays)

    def _run(self, vector: Indices) -> Generator[dict[str, np.ndarray], Message, None]:
        index, sign = self._index, self._identity.key.sign

        roster = self._checked_roster((yield {}))
        seeds, mask_keys = (
            shamir.split(secret, roster.circle(index), roster.shares_needed)
            for secret in (self._seed, self._mask_key.private_bytes_raw())
        )
        ciphers = {other: self._cipher_with(roster.keys[other]) for other in roster.circle(index) if other != index}
        boxes = [
            cipher.encrypt(_nonce(index), seeds[other] + mask_keys[other], roster.digest)
            for other, cipher in ciphers.items()
        ]
        inbox = yield {"boxes": as_rows(boxes, BOX_BYTES)}

        sharers = self._enough(inbox, roster, [*roster.keys])
        held = _opened(inbox, {other: each for other, each in ciphers.items() if other in sharers}, roster)
        masks = [(agreed_key(self._mask_key, roster.keys[other].mask, b"mask"), index < other) for other in held]
        apply_masks(masked := vector.view(np.uint64), [(self._seed, True), *masks])
        held[index], statement = seeds[index] + mask_keys[index], roster.masked_statement(sharers)
        listed = yield {"masked": masked, "signature": as_rows([sign(statement)], SIGNATURE_BYTES)}

        del vector, masked
        survivors = self._enough(listed, roster, sharers)
        # A neighbour that was told of other sharers has masked with fewer sites than it seems.
        _check_signatures(listed, roster, statement, [each for each in survivors if each in held])
        if not roster.are_connected(survivors):
            raise BadMessage("the sites that are left no longer mask each other")
        statement = roster.survivors_statement(sharers, survivors)
        confirmed = yield {"signature": as_rows([sign(statement)], SIGNATURE_BYTES)}

        _check_signatures(confirmed, roster, statement, self._enough(confirmed, roster, survivors)[: roster.threshold])
        cut = shamir.SHARE_BYTES
        revealed = [held[each][:cut] if each in survivors else held[each][cut:] for each in sorted(held)]
        yield {"shares": as_rows(revealed, cut)}

    def _checked_roster(self, request: Message) -> Roster:
        clients, peers = clients_in(request, range(self._identity.clients)), self._identity.peers
        rows = request.array("keys", np.uint8, len(clients), KEYS_BYTES)
        keys = dict(zip(clients, map(RoundKeys.parse, rows), strict=True))
        self._enough(request, roster := Roster(self._context, keys, self._threshold), clients)
        if keys[self._index] != self._keys:
            raise BadMessage("the coordinator has replaced this site's keys")
        if peers is not None and any(each.identity != peers.get(client) for client, each in keys.items()):
            raise BadMessage("another site's key is not the one in this site's roster file")
        for other in roster.circle(self._index):
            if not keys[other].has_signed(keys[other].statement(self._context, other), keys[other].signature):
                raise BadMessage("another site has not signed its keys for this task and this model")
        return roster

    def _enough(self, request: Message, roster: Roster, among: list[int]) -> list[int]:
        clients = clients_in(request, set(among))
        if self._index not in clients or len(clients) < roster.threshold:
            raise BadMessage(f"the sum would not be over this site and at least {roster.threshold - 1} others")
        return clients

    def _cipher_with(self, other: RoundKeys) -> AESGCM:
        try:
            return AESGCM(agreed_key(self._cipher_key, other.cipher, b"shares"))
        except ValueError:
            raise BadMessage("another site's key is not valid") from None


def _nonce(sender: int) -> bytes:
    """Two sites use their common key once in each direction."""
    return sender.to_bytes(12)


def _opened(inbox: Message, ciphers: dict[int, AESGCM], roster: Roster) -> dict[int, bytes]:
    boxes = inbox.array("personal", np.uint8, len(ciphers), BOX_BYTES)
    try:
        return {
            sender: cipher.decrypt(_nonce(sender), box.tobytes(), roster.digest)
            for (sender, cipher), box in zip(ciphers.items(), boxes, strict=True)
        }
    except InvalidTag:
        raise BadMessage("another site's shares were changed on their way, or are for another roster") from None


def _check_signatures(request: Message, roster: Roster, statement: bytes, signers: list[int]) -> None:
    clients = request.get("clients", list)
    signatures = dict(zip(clients, request.array("signatures", np.uint8, len(clients), SIGNATURE_BYTES), strict=True))
    if not all(roster.keys[each].has_signed(statement, signatures[each].tobytes()) for each in signers):
        raise BadMessage("other sites were told otherwise of who is in this sum")
