"""Synthetic choices: each user has a taste, and mostly picks popular items of that kind."""

from collections.abc import Iterator

import numpy as np

from paceline.kernels.keyed import key_for

QUERY, ITEM = ("user_id", "history"), ("item_id", "kind")

_USERS, _KINDS, _ITEMS_OF_KIND, _HISTORY, _ROWS_AT_ONCE = 5000, 40, 200, 10, 50_000


def choices_text(seed: int, file: int, rows: int) -> Iterator[bytes]:
    """Another seed gives other rows of the same users and tastes."""
    rng = np.random.default_rng(int(key_for("choices", seed, file)))
    yield ",".join([*QUERY, *ITEM]).encode() + b"\n"
    for first in range(0, rows, _ROWS_AT_ONCE):
        users = rng.integers(_USERS, size=min(_ROWS_AT_ONCE, rows - first))
        shape = len(users), _HISTORY + 1
        kinds = np.where(rng.random(shape) < 0.7, users[:, None] % _KINDS, rng.integers(_KINDS, size=shape))
        items = kinds * _ITEMS_OF_KIND + (rng.random(shape) ** 3 * _ITEMS_OF_KIND).astype(np.int64)
        lines = (
            f"u{user},{'|'.join(f'i{each}' for each in own[:-1])},i{own[-1]},k{own[-1] // _ITEMS_OF_KIND}\n"
            for user, own in zip(users.tolist(), items.tolist(), strict=True)
        )
        yield "".join(lines).encode()
