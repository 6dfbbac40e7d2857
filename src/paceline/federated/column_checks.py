"""Noticing columns that mean something else at one site than at the others, or in later rows than in training.

Each finding quotes the site's own cells or figures, so it is shown only where those rows are.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.headers import listed
from paceline.federated.cells import items_of
from paceline.federated.column_statistics import FEWEST_ROWS, Counts, LocalStatistics, by_column
from paceline.federated.column_types import kind_of, text_columns
from paceline.federated.encoding import buckets_of, category_of, column_items, number_names
from paceline.federated.rows import ClientRows
from paceline.federated.settings import FederatedSettings

_FEWEST_VALUES, _LEAST_RATIO, _FAR_DEVIATIONS, _LEAST_SHARED = 20, 1.5, 4.0, 0.2
_LEAST_RATIO_OF_CODES = 5.0
_UNITS = "Check that its unit is the same at every site."
_AN_ID = "If it is an id, name it with --group or --ignore. Otherwise check its unit."
_SPELLING = "Check that its values are spelled alike at every site."


def checked_names(features: dict[str, Any]) -> list[str]:
    return number_names(features) + text_columns(features["columns"])


def differences(own: LocalStatistics, features: dict[str, Any], magnitudes: Array, counts: Counts) -> dict[str, str]:
    """Compare a site with the others, given the totals over all. Return a warning for each column that differs."""
    found, ours = {}, own.magnitudes()
    for name, column, here, others in zip(
        number_names(features), own.numbers.T, ours.T, (magnitudes - ours).T, strict=True
    ):
        if min(here[0], others[0]) >= _FEWEST_VALUES and features["columns"].get(name) != "time":
            (mean, deviation), (other_mean, other_deviation) = _moments(here), _moments(others)
            # Of a few codes, such as 1 and 2, each site may well favour another.
            ratio = _LEAST_RATIO_OF_CODES if np.isin(np.nan_to_num(column), range(10)).all() else _LEAST_RATIO
            # If one of the other sites is the odd one, their spread is wide, and this site is not blamed.
            if abs(mean - other_mean) > max(np.log(ratio), 2 * deviation, 1.2 * other_deviation):
                sizes = f"about {np.exp(mean):.3g} here, and about {np.exp(other_mean):.3g} at the other sites"
                is_unique = not (column % 1).any() and len(np.unique(column)) == len(column)
                found[name] = f"{name!r} is {sizes}. {_AN_ID if is_unique else _UNITS}"
    columns = len(own.items)
    for (name, items), here, pooled in zip(
        own.items.items(), by_column(own.counts(), columns), by_column(counts, columns), strict=True
    ):
        elsewhere = {value for value, count in pooled.items() if count > here.get(value, 0)}
        texts = [items.texts[value] for value in sorted(here, key=lambda each: -here[each]) if value in items.texts]
        if twins := next(_other_cases(texts[:200], elsewhere - here.keys()), None):
            found[name] = f"{name!r} has {twins[0]!r:.40} here, and {twins[1]!r:.40} at other sites. {_SPELLING}"
        elif elsewhere and sum(here[each] for each in here.keys() & elsewhere) < _LEAST_SHARED * sum(here.values()):
            example = "".join(f", such as {each!r:.40}," for each in texts[:1])
            found[name] = f"the values of {name!r} here{example} hardly occur at the other sites. {_SPELLING}"
    return found


def far_from_scaling(own: LocalStatistics, features: dict[str, Any]) -> Iterator[str]:
    """Under a privacy budget, the scaling is all that a site knows of the others."""
    for name, column in zip(number_names(features), own.numbers.T, strict=True):
        known, (mean, deviation) = column[~np.isnan(column)], (features["scaling"] or {}).get(name, (0, 0))
        is_comparable = deviation and len(known) >= _FEWEST_VALUES and features["columns"].get(name) != "time"
        if is_comparable and abs((median := np.median(known)) - mean) > _FAR_DEVIATIONS * deviation:
            yield f"{name!r} is about {median:.3g} here, and the study expects about {mean:.3g}. {_UNITS}"


def collisions(rows: ClientRows, features: dict[str, Any], settings: FederatedSettings) -> Iterator[str]:
    """Name values of these rows that a model with a fixed count of inputs cannot tell apart."""
    for name in text_columns(features["columns"]) if settings.category_inputs else ():
        items = column_items(rows, name, features, settings)
        ids, counts = np.unique(items.ids, return_counts=True)
        ids = ids[np.argsort(-counts, kind="stable")]
        buckets = buckets_of(ids, category_of(features, name))[0].tolist()
        if text := _collision_text(name, buckets, settings):
            shared = next(bucket for bucket, count in Counter(buckets).items() if count > 1)
            pair = [items.texts.get(each) for each in ids[np.equal(buckets, shared)][:2].tolist()]
            yield text + f" One such pair is {pair[0]!r:.40} and {pair[1]!r:.40}." * all(pair)


def pooled_collisions(counts: Counts, features: dict[str, Any], settings: FederatedSettings) -> Iterator[str]:
    """The coordinator knows values only by their hashes, but sees those of different sites together."""
    names = text_columns(features["columns"]) if settings.category_inputs else []
    for name, own in zip(names, by_column(counts, len(names)), strict=True):
        buckets = buckets_of(np.array([*own], np.int64), category_of(features, name))[0].tolist()
        yield from filter(None, [_collision_text(name, buckets, settings)])


def changes(rows: ClientRows, features: dict[str, Any], settings: FederatedSettings) -> list[str]:
    """Return warnings of the columns that are not as they were in training, in the click model's words."""
    found: dict[str, list[str]] = {}
    for name in features.get("filled", ()) if len(rows) >= FEWEST_ROWS else ():
        if kind_of(rows.columns.get(name, "empty")) == "empty":
            continue  # The user has said that it is absent.
        if name in text_columns(features["columns"]):
            items, common = column_items(rows, name, features, settings), category_of(features, name).get("common")
            filled, is_strange = len(np.unique(items.rows)), common and not np.isin(items.ids, common).any()
        else:
            filled, is_strange = int(np.isfinite(rows.cells[name]).sum()), False
        if not filled:
            found.setdefault("every sampled cell is blank, unlike in training, in", []).append(name)
        elif filled >= FEWEST_ROWS and is_strange:
            found.setdefault("none of the values that were common in training is in", []).append(name)
    remedy = "Check that the values are written as they were in training."
    return [f"{rows.source}: {change} {listed(names)}. {remedy}" for change, names in found.items()]


def _moments(sums: Array) -> tuple[float, float]:
    mean = sums[1] / sums[0]
    return mean, max(0, sums[2] / sums[0] - mean**2) ** 0.5


def _other_cases(texts: list[str], foreign: set[int]) -> Iterator[tuple[str, str]]:
    """Yield own values, each with the same word in another case that is among the `foreign` hashes."""
    pairs = [(text, case(text)) for text in texts for case in (str.lower, str.upper, str.title, str.capitalize)]
    items = items_of(np.array([other for _, other in pairs], object), "|")
    return (pairs[row] for row, each in zip(items.rows.tolist(), items.ids.tolist(), strict=True) if each in foreign)


def _collision_text(name: str, buckets: list[int], settings: FederatedSettings) -> str | None:
    if not (merged := sum(count for count in Counter(buckets).values() if count > 1)):
        return None
    return (
        f"{merged:,} of the {len(buckets):,} values of {name!r} collide among its {settings.category_inputs:,} inputs, "
        "so the model cannot tell them apart. Let the job's model take the count of its inputs, or raise "
        "category_inputs."
    )
