"""From raw records to the inputs of an exported model.onnx, with numpy and xxhash alone. See docs/onnx.md.

It takes categories, lists, sequences, numbers, vectors and crosses. Give a category as its text, or None if blank.
"""

import bisect
import itertools
import math

import numpy as np
import xxhash


def inputs(described: dict, records: list[dict]) -> dict[str, np.ndarray]:
    """`described` is the content of inputs.json."""
    rows = [features(described, record) for record in records]
    ids, values, fields = zip(*itertools.chain(*rows), strict=True) if any(rows) else ((), (), ())
    numbers = [[scaled(each, record) for each in described["numbers"]] for record in records]
    return {
        "ids": np.array(ids, np.uint64).view(np.int64),
        "values": np.array(values, np.float32),
        "rows": np.repeat(np.arange(len(rows)), [len(row) for row in rows]),
        "fields": np.array(fields, np.int64),
        "numbers": np.array(numbers, np.float32),
    }


def features(described: dict, record: dict) -> list[tuple[int, float, int]]:
    """Return the id, the value and the field of each of a record's features."""
    found = [
        (feature, value, number)
        for number, field in enumerate(described["fields"])
        for feature, value in of_field(field, record, described["blank_is_a_value"])
    ]
    return found + [each for fields in described["crosses"] for each in crossed(found, fields)]


def of_field(field: dict, record: dict, blank_is_a_value: bool) -> list[tuple[int, float]]:
    cell = record.get(field["column"])
    if field["kind"] == "category":
        return [(hashed(cell or "", field["seed"]), 1.0)] if cell or blank_is_a_value else []
    if field["kind"] in ("list", "sequence"):
        items = cell or []
        weights = [1 / (len(items) - at) if field["kind"] == "sequence" else 1 for at in range(len(items))]
        return [
            (hashed(item, field["seed"]), weight / sum(weights)) for item, weight in zip(items, weights, strict=True)
        ]
    if field["kind"] != "bucket":
        raise ValueError(f"For a column of the kind {field['kind']}, use paceline's Model.onnx_inputs.")
    if (number := number_in(field, record)) is None:
        return [(int(field["blank_id"]), 1.0)] if blank_is_a_value else []
    return [(int(field["ids"][bisect.bisect_right(field["edges"], number)]), 1.0)]


def hashed(text: str, seed: int) -> int:
    return xxhash.xxh64_intdigest(text.encode(), seed)


def number_in(described: dict, record: dict) -> float | None:
    cell = record.get(described["column"])
    return cell[described["place"]] if isinstance(cell, list) else cell


def scaled(described: dict, record: dict) -> float:
    number = number_in(described, record) or 0
    log = math.copysign(math.log1p(abs(number)), number)
    return min(10, max(-10, (log - described["centre"]) / described["spread"]))


def crossed(found: list[tuple[int, float, int]], fields: list[int]) -> list[tuple[int, float, int]]:
    return [
        (mix(sum(mix(each[0] + 0x9E3779B97F4A7C15) for each in parts)), math.prod(each[1] for each in parts), 0)
        for parts in itertools.combinations(found, len(fields))
        if fields[0] == -1 or sorted(each[2] for each in parts) == fields
    ]


def mix(word: int) -> int:
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31
