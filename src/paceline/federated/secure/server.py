"""The coordinator's side of one secure sum. It has no sockets or clock."""

import hashlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from paceline.arrays import Array, Bytes, Indices
from paceline.federated.requests import Poll
from paceline.federated.secure import shamir
from paceline.federated.secure.masks import Mask, agreed_key, apply_masks
from paceline.federated.secure.protocol import (
    BOX_BYTES,
    KEYS_BYTES,
    PHASES,
    SIGNATURE_BYTES,
    Roster,
    RoundKeys,
    as_rows,
    context_of,
)
from paceline.transport.message import BadMessage, Message


class SecureSum:
    """Collect each of `polls()` in turn. Then `total` is the sum of the `survivors`' vectors, or None if it failed."""

    def __init__(self, study: str, task: Message, clients: list[int], length: int, threshold: int) -> None:
        self._task, self._clients, self._needed = task, clients, threshold
        self._context, self._sum = context_of(study, task), np.zeros(length, np.uint64)
        self._keys: dict[int, RoundKeys] = {}
        self._boxes: dict[int, dict[int, bytes]] = {}  # by sender and holder
        self._signatures: dict[int, bytes] = {}
        self._shares: dict[int, dict[int, bytes]] = {}  # by owner and holder
        self._sharers: list[int] = []
        self.total: Indices | None = None
        self.survivors: list[int] = []
        self.faults: list[tuple[int, str]] = []  # The clients that are not in the sum, and why.
        self.failure = ""
        self.received_bytes = 0

    def polls(self) -> Iterator[Poll]:
        yield (poll := Poll(self._task, self._clients, "keys", self._accept_keys, self._needed))
        self._roster = Roster(self._context, dict(sorted(self._keys.items())), self._needed)
        self._needed = self._roster.threshold
        if self._falls_short(poll):
            return
        keys = as_rows([b"".join(each) for each in self._roster.keys.values()], KEYS_BYTES)
        yield (poll := self._next("roster", poll, {"keys": keys}, self._accept_boxes))
        if self._falls_short(poll):
            return
        self._sharers = sorted(poll.accepted)
        poll = self._next("inbox", poll, {}, self._accept_masked)
        poll.personal = {holder: self._inbox(holder) for holder in self._sharers}
        yield poll
        if self._falls_short(poll):
            return
        self.survivors = sorted(poll.accepted)
        # A site that drops out from here on is in the sum all the same.
        yield (poll := self._next("survivors", poll, self._signed_by(poll), self._accept_confirmation))
        if self._falls_short(poll, loses_sites=False):
            return
        yield (poll := self._next("unmask", poll, self._signed_by(poll), self._accept_shares))
        if not self._falls_short(poll, loses_sites=False):
            self._unmask()

    def _next(self, kind: str, last: Poll, arrays: Mapping[str, Array], accept: Callable[[int, Message], None]) -> Poll:
        clients = sorted(last.accepted)
        task = Message(kind, {"attempt": self._task.fields["attempt"], "clients": clients}, arrays)
        return Poll(task, clients, PHASES[kind], accept, self._needed)

    def _falls_short(self, poll: Poll, loses_sites: bool = True) -> bool:
        is_short = len(poll.accepted) < self._needed
        self.faults += poll.faults() if loses_sites or is_short else []
        if is_short:
            self.failure = f"{len(poll.accepted)} sites are left, and secure aggregation needs {self._needed}"
        return is_short

    def _accept_keys(self, client: int, reply: Message) -> None:
        keys = RoundKeys.parse(reply.array("keys", np.uint8, 1, KEYS_BYTES))
        if not keys.has_signed(keys.statement(self._context, client), keys.signature):
            raise BadMessage
        self._keys[client] = keys

    def _accept_boxes(self, client: int, reply: Message) -> None:
        holders = [each for each in self._roster.circle(client) if each != client]
        boxes = reply.array("boxes", np.uint8, len(holders), BOX_BYTES)
        self._boxes[client] = {holder: box.tobytes() for holder, box in zip(holders, boxes, strict=True)}

    def _inbox(self, holder: int) -> Bytes:
        senders = [each for each in self._roster.circle(holder) if each != holder and each in self._boxes]
        return as_rows([self._boxes[each][holder] for each in senders], BOX_BYTES)

    def _accept_masked(self, client: int, reply: Message) -> None:
        masked = reply.array("masked", np.uint64, len(self._sum))
        self._accept_signature(client, reply, self._roster.masked_statement(self._sharers))
        self._sum += masked
        self.received_bytes += masked.nbytes

    def _accept_confirmation(self, client: int, reply: Message) -> None:
        self._accept_signature(client, reply, self._roster.survivors_statement(self._sharers, self.survivors))

    def _accept_signature(self, client: int, reply: Message, statement: bytes) -> None:
        signature = reply.array("signature", np.uint8, 1, SIGNATURE_BYTES).tobytes()
        if not self._keys[client].has_signed(statement, signature):
            raise BadMessage
        self._signatures[client] = signature

    def _signed_by(self, poll: Poll) -> dict[str, Array]:
        return {"signatures": as_rows([self._signatures[each] for each in sorted(poll.accepted)], SIGNATURE_BYTES)}

    def _accept_shares(self, client: int, reply: Message) -> None:
        owners = [each for each in self._roster.circle(client) if each in self._boxes]
        for owner, share in zip(owners, reply.array("shares", np.uint8, len(owners), shamir.SHARE_BYTES), strict=True):
            self._shares.setdefault(owner, {})[client] = share.tobytes()

    def _unmask(self) -> None:
        masks, survivors = list[Mask](), set(self.survivors)
        for owner in self._sharers:
            shares = sorted(self._shares.get(owner, {}).items())[: self._roster.shares_needed]
            secret = shamir.combine(dict(shares))
            key, published = X25519PrivateKey.from_private_bytes(secret), self._keys[owner]
            if owner in survivors and hashlib.sha256(secret).digest() == published.seed_hash:
                masks.append((secret, False))
            elif owner not in survivors and key.public_key().public_bytes_raw() == published.mask:
                others = survivors.intersection(self._roster.circle(owner))
                masks += [(agreed_key(key, self._keys[each].mask, b"mask"), owner < each) for each in others]
            else:
                self.failure = "the shares that came back are too few or damaged, so a mask cannot be removed"
                return
        apply_masks(self._sum, masks)
        self.total = self._sum.view(np.int64)
