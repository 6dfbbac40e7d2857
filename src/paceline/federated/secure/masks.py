"""Masks: streams of AES-256 in counter mode, added to a vector modulo 2**64."""

from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from paceline.arrays import Ids

Mask = tuple[bytes, bool]  # A seed, and whether its stream is added or else subtracted.

_BLOCK_WORDS = 1 << 13  # A block takes all its masks while it is in the cache.


def agreed_key(own: X25519PrivateKey, other: bytes, purpose: bytes) -> bytes:
    """Return the key that only the holders of these two key pairs can work out."""
    shared = own.exchange(X25519PublicKey.from_public_bytes(other))
    return HKDF(hashes.SHA256(), 32, None, purpose).derive(shared)


def apply_masks(vector: Ids, masks: Sequence[Mask]) -> None:
    # Each seed makes one stream, so the counter may start at zero.
    streams = [(Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor(), adds) for seed, adds in masks]
    zeros, room = memoryview(bytes(8 * _BLOCK_WORDS)), bytearray(8 * _BLOCK_WORDS + 16)
    words = np.frombuffer(room, "<u8")
    for start in range(0, len(vector), _BLOCK_WORDS):
        block = vector[start : start + _BLOCK_WORDS]
        for stream, adds in streams:
            stream.update_into(zeros[: block.nbytes], room)
            (np.add if adds else np.subtract)(block, words[: len(block)], out=block)
