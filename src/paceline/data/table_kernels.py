"""The compiled loops of `TableParser`. Lists, vectors and times have a second one, which most tables never compile."""

import math
from typing import NamedTuple

import numpy as np

from paceline.arrays import Array, Bytes, Floats, Ids, Indices
from paceline.data import cells, times, typed_cells
from paceline.data.buckets import SMALL, bucket
from paceline.data.lines import fetch_ahead, find_marks
from paceline.data.sparse import LARGEST_WEIGHT
from paceline.data.typed_cells import BLANK, NO_CATEGORY, Terms, is_text, marked_field
from paceline.data.typed_rows import LONG_TEXT, NULL, TEXT, find_cells
from paceline.kernels.jit import borrowing, inlined
from paceline.kernels.keyed import draw

# A file's map holds these, and then the column of each feature and target. A column that it lacks is -1.
SEPARATOR, WIDTH, LABEL, WEIGHT, GROUP, FEATURES = range(6)
TYPED = -1  # In place of a separator.
GOOD, WRONG_WIDTH = 0, WIDTH  # Any other verdict is the place in the map of the column at fault.


class NumberBuckets(NamedTuple):
    keys: Ids  # One for each number, or none if numbers get no buckets.
    edges: Array
    small: Array
    first_field: int
    blanks: bool  # Whether a blank is a feature.


class TimeParts(NamedTuple):
    parts: Array  # [columns, parts]: whether each is used
    keys: Ids  # likewise
    counted: Array  # Whether each column's numbers count from 1970.
    edges: Array
    first_field: int
    blanks: bool


class KnownLabels(NamedTuple):
    codes: Ids
    numbers: Array  # For typed cells.
    positives: int  # These come first.
    others_negative: bool
    rule: int


class TargetForm(NamedTuple):
    """The targets' known values lie one target after another."""

    starts: Indices  # of each target's values, and the last one's end
    codes: Ids
    numbers: Array
    labels: Array  # that each value stands for
    others: Array  # The label of any other value, or NaN if that is a bad row's.
    bounds: Array  # [targets, 2]: those of a label that is a number
    rules: Indices


class RowForm(NamedTuple):
    numbers: int
    rules: Indices  # of each category
    seeds: Ids  # likewise
    buckets: NumberBuckets
    labels: KnownLabels
    targets: TargetForm
    missing_hashes: Ids
    missing_numbers: Array
    reads_inf: bool
    drops_weightless: bool


class NestedForm(NamedTuple):
    numbers: int
    categories: int
    list_rules: Indices
    list_seeds: Indices
    list_marks: Indices
    list_scales: Array
    vectors: Indices
    buckets: NumberBuckets
    times: TimeParts
    drops_weightless: bool


@inlined
def _cell(text: Bytes, marks: Indices, column: int, is_typed: bool) -> tuple[int, int, int]:
    """Return a cell's tag and bounds. A typed cell's tag stands where a text's separator would."""
    start = marks[np.uint64(column)] + 1
    tag = int(np.int64(text[np.uint64(start - 1)])) if is_typed else TEXT
    return tag, start + 4 * (tag >= LONG_TEXT), marks[np.uint64(column + 1)]


@borrowing
def _cell_or_blank(
    text: Bytes, marks: Indices, column: int, is_typed: bool, hashes: Ids, numbers: Array
) -> tuple[int, int, int]:
    """Return `_cell`, or a null for one that --missing names."""
    tag, start, stop = _cell(text, marks, column, is_typed)
    is_missing = len(hashes) and typed_cells.is_missing(text, tag, start, stop, hashes, numbers)
    return (NULL, start, start) if is_missing else (tag, start, stop)


@inlined
def _label(text: Bytes, tag: int, start: int, stop: int, known: KnownLabels) -> float:
    """Return 1 or 0, or NaN for a cell that is neither."""
    label, code, number = math.nan, np.uint64(0), math.nan
    if is_text(tag):
        code = cells.label_code(text, start, stop)
    else:
        number = typed_cells.any_number(text, tag, start, stop)[0]
    for place in range(len(known.codes)):
        if (known.codes[place] == code) | (known.numbers[place] == number):
            label = 1.0 if place < known.positives else 0.0
    if math.isnan(label) and known.others_negative:
        is_blank = cells.is_blank(text, start, stop, known.rule) if is_text(tag) else math.isnan(number)
        label = math.nan if is_blank else 0.0
    return label


@borrowing
def _target(text: Bytes, tag: int, start: int, stop: int, form: TargetForm, target: int) -> tuple[float, bool]:
    """Return a cell's label, NaN for a blank, and whether it was either."""
    first, end, number, is_number = form.starts[target], form.starts[target + 1], math.nan, False
    if first == end or not is_text(tag):
        number, is_number = typed_cells.any_number(text, tag, start, stop)
    label, valid = number, is_number and not (number < form.bounds[target, 0] or number > form.bounds[target, 1])
    if first < end:
        label, code = math.nan, cells.label_code(text, start, stop) if is_text(tag) else np.uint64(0)
        for place in range(np.uint64(first), np.uint64(end)):  # With no branch, which the labels would mispredict.
            label = form.labels[place] if (form.codes[place] == code) | (form.numbers[place] == number) else label
        valid = not math.isnan(label)
        if not valid:
            rule = form.rules[target]
            valid = cells.is_blank(text, start, stop, rule) if is_text(tag) else is_number and math.isnan(number)
            label = math.nan if valid else form.others[target]
            valid = valid or not math.isnan(label)
    return label, valid


@inlined
def _add_bucket(value: float, column: int, buckets: NumberBuckets, terms: Terms, count: int) -> int:
    known, whole = not math.isnan(value), np.int64(value if 0 <= value < SMALL else 0.0)
    place = int(np.int64(buckets.small[column, np.uint64(whole)]))
    if known & (whole != value):
        place = bucket(buckets.edges, column, value)
    at = np.uint64(count)
    terms[0][at], terms[1][at] = draw(buckets.keys[column], place if known else -1), 1
    terms[2][at] = buckets.first_field + column
    return count + (known | buckets.blanks)


@borrowing
def parse_rows(
    source: tuple[Bytes, Indices, Indices, Indices, Indices, Bytes],
    form: RowForm,
    need_labels: bool,
    verdicts: Indices,
    rows: tuple[Floats, Floats, Floats, Ids, Array, Indices, Indices],
    terms: Terms,
) -> bool:
    """Read the plain cells, and note the tags and bounds of the nested ones. Return whether any field is marked."""
    (text, spans, files, maps, marks, digits), (ids, values, fields) = source, terms
    (labels, targets, weights, groups, numbers, nested, offsets), buckets = rows, form.buckets
    first_category, hashes, missing = FEATURES + form.numbers, form.missing_hashes, form.missing_numbers
    count, any_marked = int(offsets[0]), False
    for row in range(len(spans)):
        fetch_ahead(text, spans, row)
        places, verdict = maps[files[row]], GOOD
        is_typed, labels[row], offsets[row + 1] = places[SEPARATOR] == TYPED, math.nan, count
        if is_typed:
            is_whole = find_cells(text, spans[row, 0], spans[row, 1], marks) == places[WIDTH]
        else:
            marks[0] = spans[row, 0] - 1
            found = find_marks(text, spans[row, 0], spans[row, 1], (places[SEPARATOR],), marks[1:]) + 1
            # Further cells do no harm if they are empty.
            is_whole = found >= places[WIDTH] and marks[found] - marks[places[WIDTH]] <= found - places[WIDTH]
        if not is_whole:
            verdicts[row] = WRONG_WIDTH
            continue
        for column in range(form.numbers):
            place = places[np.uint64(FEATURES + column)]
            tag, start, stop = _cell(text, marks, place, is_typed)
            if len(hashes):
                tag, start, stop = _cell_or_blank(text, marks, place, is_typed, hashes, missing)
            value, valid = typed_cells.number(text, tag, start, stop, form.reads_inf)
            numbers[row, column] = value
            if not valid and verdict == GOOD:
                verdict = FEATURES + column
            if len(buckets.keys):
                count = _add_bucket(value, column, buckets, terms, count)
        for field in range(len(form.rules)):
            place = places[np.uint64(first_category + field)]
            tag, start, stop = _cell(text, marks, place, is_typed)
            if len(hashes):
                tag, start, stop = _cell_or_blank(text, marks, place, is_typed, hashes, missing)
            at, seed, rule = np.uint64(count), form.seeds[np.uint64(field)], form.rules[np.uint64(field)]
            values[at], fields[at] = 1, field
            if tag <= NULL:
                ids[at], filled = cells.category(text, start, stop, seed, rule)
            else:
                ids[at], outcome = typed_cells.category(text, tag, start, stop, seed, rule, digits)
                fields[at], filled = marked_field(field, outcome), outcome != BLANK
                any_marked |= fields[at] < 0
                verdict = first_category + field if outcome == NO_CATEGORY else verdict
            count += filled | buckets.blanks
        for column in range(nested.shape[1]):
            cell = _cell_or_blank(
                text, marks, places[first_category + len(form.rules) + column], is_typed, hashes, missing
            )
            nested[row, column, 0], nested[row, column, 1], nested[row, column, 2] = cell
        if places[GROUP] >= 0:
            tag, start, stop = _cell_or_blank(text, marks, places[GROUP], is_typed, hashes, missing)
            start, stop = (start, stop) if is_typed else cells.unwrapped(text, start, stop)
            rule = cells.VERBATIM if is_typed else cells.USUAL
            groups[row] = typed_cells.category(text, tag, start, stop, np.uint64(0), rule, digits)[0]
        if need_labels and places[WEIGHT] >= 0:
            tag, start, stop = _cell_or_blank(text, marks, places[WEIGHT], is_typed, hashes, missing)
            weights[row] = weight = typed_cells.any_number(text, tag, start, stop)[0]
            verdict = verdict if 0 <= weight <= LARGEST_WEIGHT else WEIGHT
        if need_labels and places[LABEL] >= 0:
            tag, start, stop = _cell_or_blank(text, marks, places[LABEL], is_typed, hashes, missing)
            labels[row] = _label(text, tag, start, stop, form.labels)
            verdict = LABEL if math.isnan(labels[row]) else verdict
        for target in range(targets.shape[1]):
            entry = len(places) - targets.shape[1] + target
            targets[row, target] = math.nan
            if need_labels and places[entry] >= 0:
                tag, start, stop = _cell(text, marks, places[entry], is_typed)
                if len(hashes):
                    tag, start, stop = _cell_or_blank(text, marks, places[entry], is_typed, hashes, missing)
                value, valid = _target(text, tag, start, stop, form.targets, target)
                # A row may lack one of several labels, but not the only one.
                targets[row, target], valid = value, valid and (targets.shape[1] > 1 or not math.isnan(value))
                verdict = verdict if valid else entry
        verdicts[row] = verdict
        if verdict != GOOD or (form.drops_weightless and weights[row] == 0):
            count = int(offsets[row])
        offsets[row + 1] = count
    return any_marked


@inlined
def _add_times(seconds: Array, row: int, form: TimeParts, terms: Terms, count: int) -> int:
    field = form.first_field
    for column in range(seconds.shape[1]):
        value, known = seconds[row, column], not math.isnan(seconds[row, column])
        for part in range(form.parts.shape[1]):
            if form.parts[column, part]:
                place = -1
                if known:
                    place = (
                        bucket(form.edges, column, value) if part == times.PERIOD else times.cyclic_part(value, part)
                    )
                terms[0][count], terms[1][count], terms[2][count] = draw(form.keys[column, part], place), 1, field
                count, field = count + (known | form.blanks), field + 1
    return count


@borrowing
def add_nested(
    text: Bytes,
    digits: Bytes,
    form: NestedForm,
    verdicts: Indices,
    rows: tuple[Indices, Floats, Array, Array, Indices],
    plain: Terms,
    terms: Terms,
) -> bool:
    """Write each row's `plain` terms and then those of its nested cells, and move its offset."""
    (nested, weights, numbers, seconds, offsets), (ids, values, fields) = rows, terms
    lists, first_place = len(form.list_rules), FEATURES + form.numbers + form.categories
    count, copied, any_marked = int(offsets[0]), int(offsets[0]), False
    for row in range(len(nested)):
        for term in range(np.uint64(copied), np.uint64(offsets[row + 1])):
            at = np.uint64(count)
            ids[at], values[at], fields[at], count = plain[0][term], plain[1][term], plain[2][term], count + 1
        copied, first = int(offsets[row + 1]), form.numbers
        for column in range(nested.shape[1] if verdicts[row] == GOOD else 0):
            cell = nested[row, column, 0], nested[row, column, 1], nested[row, column, 2]
            if column < lists:
                list_form = form.list_seeds[column], form.list_rules[column], form.list_scales[column]
                added = typed_cells.add_items(text, cell, form.list_marks[column], list_form, terms, count, digits)
                for item in range(count, added):
                    any_marked |= fields[item] < 0
                    moved = form.categories + column - list_form[0]  # The items have the seed as their field.
                    fields[item] += moved if fields[item] >= 0 else -2 * moved
                count, valid = max(count, added), added >= 0
            elif column < lists + len(form.vectors):
                valid = typed_cells.read_vector(text, cell, numbers, row, first, form.vectors[column - lists])
                first += form.vectors[column - lists]
            else:
                own = column - lists - len(form.vectors)
                seconds[row, own], valid = typed_cells.time(text, cell, form.times.counted[own])
            verdicts[row] = verdicts[row] if valid else first_place + column
        if verdicts[row] != GOOD or (form.drops_weightless and weights[row] == 0):
            count = int(offsets[row])
        else:
            for column in range(form.numbers, len(form.buckets.keys)):
                count = _add_bucket(numbers[row, column], column, form.buckets, terms, count)
            count = _add_times(seconds, row, form.times, terms, count)
        offsets[row + 1] = count
    return any_marked
