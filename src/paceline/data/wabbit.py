"""Vowpal Wabbit text: `label [weight] ['tag]|namespace[:scale] feature[:value] ... |namespace ...`.

An id is XXH64 of the feature's name, seeded with XXH64 of its namespace's name.
"""

import math

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids, Indices
from paceline.data.cells import hashed, infinity
from paceline.data.lines import SPACE, TAB, Lines, fetch_ahead, find_marks
from paceline.data.numbers import parse_number
from paceline.data.records import Records
from paceline.data.sparse import (
    BAD_LABEL,
    BAD_VALUE,
    BAR,
    COLON,
    GOOD,
    LARGEST_VALUE,
    LARGEST_WEIGHT,
    NO_LABEL,
    LabelForm,
    Parsed,
    SparseRows,
    is_gap,
    skip_gaps,
    sparse_label,
)
from paceline.data.targets import Target
from paceline.data.text_files import FileLayout
from paceline.kernels.hashing import hash_text
from paceline.kernels.jit import borrowing
from paceline.kernels.keyed import draw

_NO_BAR, _BAD_WEIGHT, _EXTRA_WORD, _TAG_ALONE = 10, 11, 12, 13
_FAULTS = {
    _NO_BAR: "the row that starts with {} has no | before its features",
    _BAD_WEIGHT: "the weight {} is not a number from 0 to 1e6 (a tag starts with ' or touches the |)",
    _EXTRA_WORD: "{} follows the label and the weight, where only a base of 0 or a tag may stand",
    _TAG_ALONE: "the row has no label: {} touches the | or starts with ', and so is a tag",
}
_QUOTE, _LOWER_A, _LOWER_Z = b"'az"
_FIELD_BITS = np.uint64(0x7FFFFFFF)
_NAN = tuple(b"nan")


def sniff(format: str, head: list[bytes]) -> FileLayout:
    return FileLayout(format, None if any(map(_has_label, head)) else " (a word that touches the first | is a tag).")


def parse(
    records: Records,
    lines: Lines,
    *,
    need_labels: bool,
    skip_bad: bool,
    text_values: bool = True,
    fields: bool = False,
    target: Target | None = None,
) -> SparseRows:
    """With `text_values`, `city:oslo` is one feature of value 1. The first release took it for a bad row.

    With `fields`, each feature has the `field_of` its namespace.
    """
    out = Parsed(lines, len(b" a"), fields, target)
    outputs = out.verdicts, out.labels, out.weights, out.offsets, out.ids, out.values, out.fields
    _parse(lines.text, lines.spans, need_labels, out.label_form, text_values, lines.room_for_marks(), *outputs)
    return out.good_rows(records, skip_bad, _FAULTS)


def field_of(namespace: str) -> int:
    return int(hashed(namespace, 0) & _FIELD_BITS)


def _has_label(record: bytes) -> bool:
    words = (record.partition(b"|")[0] + b"|").split()
    return len(words) > 1 and not words[0].startswith(b"'")


@borrowing
def _is_word(text: Bytes, start: int, stop: int) -> bool:
    """Whether a value is a name, and not a number that has gone wrong, such as nan, inf or 1.2.3."""
    is_letter = start < stop and (_LOWER_A <= text[start] | 32 <= _LOWER_Z or text[start] >= 128)
    is_nan = stop - start == 3 and (text[start] | 32, text[start + 1] | 32, text[start + 2] | 32) == _NAN
    return bool(is_letter and not is_nan and math.isnan(infinity(text, start, stop)))


@borrowing
def _preamble(text: Bytes, start: int, stop: int, need_labels: bool, form: LabelForm) -> tuple[float, float, int, int]:
    """Return the label, the weight, a verdict, and the place of the first bar or of the word at fault."""
    bar = start
    while bar < stop and text[bar] != BAR:
        bar += 1
    label, weight, words, at = math.nan, 1.0, 0, skip_gaps(text, start, stop)
    if bar == stop:
        return label, weight, _NO_BAR, at
    while at < bar:
        end = at
        while end < bar and not is_gap(text[end]):
            end += 1
        following = skip_gaps(text, end, bar)
        if end == bar or (following == bar and text[at] == _QUOTE):
            break
        number, valid = parse_number(text, at, end)
        label, weight = sparse_label(number, form) if words == 0 else label, number if words == 1 else weight
        if words == 0 and need_labels and (not valid or math.isnan(label)):
            return label, weight, BAD_LABEL, at
        if words == 1 and not (valid and 0 <= number <= LARGEST_WEIGHT):
            return label, weight, _BAD_WEIGHT, at
        if words > 2 or (words == 2 and not (valid and number == 0)):
            return label, weight, _EXTRA_WORD, at
        words, at = words + 1, following
    if need_labels and not words:
        return label, weight, _TAG_ALONE if at < bar else NO_LABEL, at
    return label, weight, GOOD, bar


@borrowing
def _parse(
    text: Bytes,
    spans: Indices,
    need_labels: bool,
    form: LabelForm,
    text_values: bool,
    marks: Indices,
    verdicts: Indices,
    labels: Floats,
    weights: Floats,
    offsets: Indices,
    ids: Ids,
    values: Floats,
    fields: Array,
) -> None:
    count = 0
    for row in range(len(spans)):
        fetch_ahead(text, spans, row)
        stop = spans[row, 1]
        labels[row], weights[row], verdict, word = _preamble(text, spans[row, 0], stop, need_labels, form)
        last = find_marks(text, word + 1, stop, (SPACE, TAB, COLON, BAR), marks) if verdict == GOOD else -1
        start, mark, opens, seed, scale, unnamed = word + 1, 0, True, np.uint64(0), 1.0, 0
        while mark <= last:
            end, first = marks[np.uint64(mark)], count
            # Most words are a name alone, with a gap after it.
            while not opens and mark < last and end > start and text[np.uint64(end)] <= SPACE:
                ids[np.uint64(count)], values[np.uint64(count)] = hash_text(text, start, end, seed), scale
                count, mark, start = count + 1, mark + 1, end + 1
                end = marks[np.uint64(mark)]
            name, value, is_feature = hash_text(text, start, end, np.uint64(0) if opens else seed), 1.0, end > start
            if mark < last and text[np.uint64(end)] == COLON:
                if not is_feature and not opens:  # `:value` alone is known by its place in the namespace.
                    name, unnamed, is_feature = draw(seed, unnamed), unnamed + 1, True
                mark += 1
                value, valid = parse_number(text, end + 1, marks[mark])
                if not valid and text_values and not opens and end > start and _is_word(text, end + 1, marks[mark]):
                    name, value, valid = hash_text(text, start, marks[mark], seed), 1.0, True
                end = marks[mark]
                if not (valid and abs(value * (1 if opens else scale)) <= LARGEST_VALUE) or (
                    mark < last and text[end] == COLON
                ):
                    verdict, word = BAD_VALUE, start
                    break
            if opens:
                seed, scale, unnamed = name, value, 0
            elif is_feature:
                ids[np.uint64(count)], values[np.uint64(count)] = name, value * scale
                count += 1
            for feature in range(first, count if len(fields) else first):
                fields[feature] = seed & _FIELD_BITS
            opens, mark, start = mark < last and text[np.uint64(end)] == BAR, mark + 1, end + 1
        verdicts[row, 0], verdicts[row, 1] = verdict, word
        count = count if verdict == GOOD else int(offsets[row])
        offsets[row + 1] = count
