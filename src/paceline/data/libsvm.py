"""libsvm rows, `label index:value ...`, and libffm rows, `label field:index:value ...`.

An id is the file's own index, whatever the smallest one is.
"""

import math

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids, Indices
from paceline.data.lines import Lines, fetch_ahead
from paceline.data.numbers import leading_digits, parse_number
from paceline.data.records import Records
from paceline.data.sparse import (
    BAD_LABEL,
    BAD_VALUE,
    COLON,
    GOOD,
    LARGEST_VALUE,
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
from paceline.kernels.jit import borrowing, inlined
from paceline.kernels.memory import load_word

_BAD_FEATURE, _HUGE_INDEX = 10, 11
_COMMENT, _ZERO, _ONE = b"#01"
_QID = tuple(b"qid:")
_TEN, _LAST_TEN, _LAST_DIGIT = (np.uint64(number) for number in (10, *divmod(2**64 - 1, 10)))


def sniff(format: str, head: list[bytes]) -> FileLayout:
    rows = [words for record in head if (words := record.split()) and not words[0].startswith(b"#")]
    if not (rows and all(b":" in words[0] for words in rows)):
        return FileLayout(format)
    if not _starts_with_weights(rows):
        return FileLayout(format, ".")
    form = f"{rows[0][0].decode(errors='replace')!r:.40} looks like label:weight, which {format} rows cannot have"
    remedy = "Remove the weights, or write the rows for Vowpal Wabbit, as `1 3 | features`."
    return FileLayout(format, f": {form}. {remedy}", warnings=(f"{form}, so it is read as a feature. {remedy}",))


def _starts_with_weights(rows: list[list[bytes]]) -> bool:
    """Features 0 and 1 may start every row too, but then they are not alternatives with values other than 1."""
    firsts = [words[0].split(b":") for words in rows]
    labels = {first[0] for first in firsts}
    if any(len(first) != 2 for first in firsts) or not labels <= {b"0", b"1", b"-1", b"+1"}:
        return False
    repeats = any(
        word.startswith((first[0] + b":", b"0:"))
        for first, words in zip(firsts, rows, strict=True)
        for word in words[1:2]
    )
    weighs = len(labels) > 1 and any(first[1] not in (b"1", b"1.0") for first in firsts)
    has_both = any(words[0].startswith(b"0:") and word.startswith(b"1:") for words in rows for word in words[1:2])
    return bool(labels & {b"-1", b"+1"}) or repeats or (weighs and not has_both)


def parse(
    records: Records,
    lines: Lines,
    *,
    need_labels: bool,
    skip_bad: bool,
    fields: bool = False,
    target: Target | None = None,
) -> SparseRows:
    out = Parsed(lines, len(b" 1:1"), fields, target)
    outputs = out.verdicts, out.labels, out.offsets, out.ids, out.values, out.fields
    _parse(lines.text, lines.spans, need_labels, out.label_form, *outputs)
    faults = {
        _BAD_FEATURE: f"{{}} is not {'field:' * fields}index:value, with a whole index of at least 0",
        _HUGE_INDEX: "the index in {} does not fit 64 bits",
    }
    return out.good_rows(records, skip_bad, faults)


@inlined
def _word_end(text: Bytes, at: int, stop: int) -> int:
    while at < stop and not (is_gap(text[np.uint64(at)]) or text[np.uint64(at)] == COLON):
        at += 1
    return at


@inlined
def _index(text: Bytes, start: int, stop: int) -> tuple[np.uint64, int, int]:
    """Read digits and a colon. Return the number, where the next part starts, and a verdict."""
    number, at, verdict = np.uint64(0), start, GOOD
    if start + 8 <= stop:
        number, digits = leading_digits(load_word(np.int64(text.ctypes.data) + start))
        at += digits
    while at < stop:
        digit = np.uint64(text[np.uint64(at)]) - np.uint64(_ZERO)
        if digit >= _TEN:
            break
        if number >= _LAST_TEN and (number > _LAST_TEN or digit > _LAST_DIGIT):
            verdict = _HUGE_INDEX
        number = number * _TEN + digit
        at += 1
    if not start < at < stop or text[np.uint64(at)] != COLON:
        verdict = _BAD_FEATURE
    return number, at + 1, verdict


@inlined
def _is_query(text: Bytes, at: int, stop: int) -> bool:
    return at + 4 < stop and (text[at], text[at + 1], text[at + 2], text[at + 3]) == _QID


@borrowing
def _parse(
    text: Bytes,
    spans: Indices,
    need_labels: bool,
    form: LabelForm,
    verdicts: Indices,
    labels: Floats,
    offsets: Indices,
    ids: Ids,
    values: Floats,
    fields: Array,
) -> None:
    count = 0
    for row in range(len(spans)):
        fetch_ahead(text, spans, row)
        stop = spans[row, 1]
        at = skip_gaps(text, spans[row, 0], stop)
        word, end, verdict = at, _word_end(text, at, stop), GOOD
        labels[row] = math.nan
        if at == stop or (end < stop and text[end] == COLON):
            verdict = NO_LABEL if need_labels else GOOD
        else:
            label, valid = parse_number(text, at, end)
            labels[row] = sparse_label(label, form)
            verdict = GOOD if not need_labels or (valid and not math.isnan(labels[row])) else BAD_LABEL
            at = skip_gaps(text, end, stop)
        if _is_query(text, at, stop):
            at = skip_gaps(text, _word_end(text, at + len(_QID), stop), stop)
        while verdict == GOOD and at < stop and text[np.uint64(at)] != _COMMENT:
            word = at
            index, at, verdict = _index(text, at, stop)
            if len(fields) and verdict == GOOD:
                fields[np.uint64(count)] = index & np.uint64(0x7FFFFFFF)
                index, at, verdict = _index(text, at, stop)
            if verdict != GOOD:
                break
            if at + 1 < stop and text[np.uint64(at)] == _ONE and is_gap(text[np.uint64(at + 1)]):
                value, end = 1.0, at + 1
            else:
                end = _word_end(text, at, stop)
                value, valid = parse_number(text, at, end)
                if end < stop and not is_gap(text[end]):
                    verdict = _BAD_FEATURE
                elif not (valid and abs(value) <= LARGEST_VALUE):
                    verdict = BAD_VALUE
            ids[np.uint64(count)], values[np.uint64(count)] = index, value
            count += 1
            at = skip_gaps(text, end + 1, stop)
        verdicts[row, 0], verdicts[row, 1] = verdict, word
        count = count if verdict == GOOD else int(offsets[row])
        offsets[row + 1] = count
