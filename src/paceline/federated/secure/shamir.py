"""Shamir's secret sharing of 32-byte secrets. The holder of share `n` has the polynomial's value at `n + 1`."""

import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache

SECRET_BYTES, SHARE_BYTES = 32, 33
PRIME = 2**256 + 297  # The first prime above every secret.


def split(secret: bytes, holders: Sequence[int], threshold: int) -> dict[int, bytes]:
    """Return a share for each holder. Any `threshold` of them give the secret, and fewer tell nothing of it."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = (value * (holder + 1) + coefficient) % PRIME
        shares[holder] = value.to_bytes(SHARE_BYTES)
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Return the secret. Too few shares, or a wrong one, give other bytes, so the caller must check the result."""
    weights = _lagrange_weights(tuple(shares))
    value = sum(weight * int.from_bytes(share) for weight, share in zip(weights, shares.values(), strict=True))
    return (value % PRIME).to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@lru_cache(16)  # In a small round, every secret has the same holders.
def _lagrange_weights(holders: tuple[int, ...]) -> list[int]:
    weights = []
    for holder in holders:
        above = below = 1
        for other in holders:
            if other != holder:
                above, below = above * (other + 1) % PRIME, below * (other - holder) % PRIME
        weights.append(above * pow(below, -1, PRIME) % PRIME)
    return weights
