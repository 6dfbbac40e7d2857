"""What a run without a privacy budget learns of its columns: each number's mean and deviation, and the categories.

It asks for sums alone, so the answers may be added securely. A category is only ever named by its hash.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.federated.cells import ID_BITS, Items
from paceline.federated.column_types import text_columns
from paceline.federated.encoding import column_items, number_names, numbers_of
from paceline.federated.rows import ClientRows
from paceline.federated.settings import FederatedSettings

LEAST_ROWS = 3  # A site tells of no value that fewer of its rows hold, such as a name or a patient's number.
MOST_VALUES = 4096  # in one column
MOST_BUCKETS, _LEAST_BUCKETS = 512, 32
_COMMON_VALUES, _LEAST_SHARE, FEWEST_ROWS = 16, 0.3, 50  # as for the click model's warnings

Counts = dict[int, int]  # Rows by key. A key is a text column's number, and below that a value's hash.


class LocalStatistics:
    """One client's terms of the sums. Rows that weigh nothing are left out."""

    def __init__(self, rows: ClientRows, features: dict[str, Any], settings: FederatedSettings) -> None:
        self._rows = rows if rows.weights is None else rows.take(np.flatnonzero(rows.weights))
        self._features, self._settings = features, settings

    @cached_property
    def numbers(self) -> Array:
        return numbers_of(self._rows, self._features, self._settings)

    @cached_property
    def items(self) -> dict[str, Items]:
        names = text_columns(self._features["columns"])
        return {name: column_items(self._rows, name, self._features, self._settings) for name in names}

    def sums(self) -> Array:
        """Return the count and the sum of each number, and each text column's counts of values and filled rows."""
        counted = [
            [min(MOST_VALUES, (counts >= LEAST_ROWS).sum()), (counts < LEAST_ROWS).sum(), len(np.unique(items.rows))]
            for items, (_, counts) in zip(self.items.values(), self._value_counts(), strict=True)
        ]
        return np.concatenate([self._known(), np.nansum(self.numbers, axis=0), np.ravel(counted)])

    def spreads(self, means: Array) -> Array:
        """Return the counts, the sums of squares around the pooled means, and the `magnitudes`."""
        squares = np.nansum((self.numbers - means) ** 2, axis=0)
        return np.concatenate([self._known(), squares, self.magnitudes().ravel()])

    def magnitudes(self) -> Array:
        """Return the count, the sum and the sum of squares of log |x|. Another unit shifts all those logs alike."""
        logs = np.log(np.abs(np.where(self.numbers == 0, np.nan, self.numbers)))
        return np.array([np.nansum(terms, axis=0) for terms in (~np.isnan(logs), logs, logs**2)], np.float64)

    def counts(self) -> Counts:
        found: Counts = {}
        for number, (ids, counts) in enumerate(self._value_counts()):
            kept = [at for at in np.argsort(-counts, kind="stable")[:MOST_VALUES] if counts[at] >= LEAST_ROWS]
            found |= {key_of(number, int(ids[at])): int(counts[at]) for at in kept}
        return found

    def _known(self) -> Array:
        return np.asarray((~np.isnan(self.numbers)).sum(axis=0))

    def _value_counts(self) -> Iterator[tuple[Array, Array]]:
        return (np.unique(each.ids, return_counts=True) for each in self.items.values())


@dataclass(frozen=True)
class PooledSums:
    """The total of `LocalStatistics.sums` over so many `clients`."""

    known: Array
    means: Array
    values: Array  # For each text column: the frequent values, the rare ones, and the filled rows.
    clients: int

    @staticmethod
    def length(features: dict[str, Any]) -> int:
        return 2 * len(number_names(features)) + 3 * len(text_columns(features["columns"]))

    @classmethod
    def of(cls, total: Array, features: dict[str, Any], clients: int) -> "PooledSums":
        known, sums, values = np.split(total, np.array([1, 2]) * len(number_names(features)))
        return cls(known, sums / np.maximum(known, 1), values.reshape(-1, 3), clients)

    @property
    def most_keys(self) -> int:
        return int(np.minimum(self.values[:, 0], 4 * MOST_VALUES).sum())


def key_of(column: int, value: int) -> int:
    return column << ID_BITS | value


def by_column(counts: Counts, columns: int) -> list[Counts]:
    """Return each text column's counts by the values' hashes."""
    found: list[Counts] = [{} for _ in range(columns)]
    for key, count in counts.items():
        if key >> ID_BITS < columns:
            found[key >> ID_BITS][key % 2**ID_BITS] = count
    return found


def hashed_categories(features: dict[str, Any], settings: FederatedSettings) -> dict[str, Any]:
    """Return `features["categories"]` for a run that knows no values."""
    buckets = {"buckets": settings.category_inputs or MOST_BUCKETS, "hashes": 1 if settings.category_inputs else 2}
    return {name: {"values": [], **buckets} for name in text_columns(features["columns"])}


def learned_features(
    features: dict[str, Any], settings: FederatedSettings, sums: PooledSums, spreads: Array, counts: Counts
) -> dict[str, Any]:
    """Return the features with the pooled statistics. A scaling that the user gave stays."""
    names, texts = number_names(features), text_columns(features["columns"])
    known, squares = spreads.reshape(5, -1)[:2]
    pairs = np.column_stack([sums.means, np.sqrt(squares / np.maximum(known, 1))]).tolist()
    categories, least = hashed_categories(features, settings), max(FEWEST_ROWS, _LEAST_SHARE * sum(features["rows"]))
    for name, own, (_, rare, filled) in zip(texts, by_column(counts, len(texts)), sums.values, strict=True):
        ranked = sorted(own, key=lambda value: (-own[value], value))
        if sum(own[value] for value in ranked[:_COMMON_VALUES]) >= _LEAST_SHARE * filled >= _LEAST_SHARE * least:
            categories[name]["common"] = ranked[:_COMMON_VALUES]
        if not settings.category_inputs:
            wanted = 4 * (rare / sums.clients + len(ranked[MOST_VALUES:]))
            buckets = min(MOST_BUCKETS, _LEAST_BUCKETS * max(1, int(np.ceil(wanted / _LEAST_BUCKETS))))
            categories[name] |= {"values": sorted(ranked[:MOST_VALUES]), "buckets": buckets}
    filled = [*zip(names, sums.known, strict=True), *zip(texts, sums.values[:, 2], strict=True)]
    return features | {
        "scaling": dict(zip(names, pairs, strict=True)) | features["scaling"],
        "categories": categories,
        "filled": [name for name, count in filled if count >= least and name in features["columns"]],
    }
