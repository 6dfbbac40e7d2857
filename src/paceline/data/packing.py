"""From Arrow arrays to typed rows. Compiled code reads Arrow's buffers where they lie."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from paceline.arrays import Array, Bytes, Indices
from paceline.data.lines import SPACE, TYPED_HEADER_BYTES, TYPED_ROW
from paceline.data.typed_rows import BYTES, FALSE, FLOAT, LIST, LONG_TEXT, MAP, NEGATIVE, NULL, TIME, TRUE, plain_text
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.memory import copy_bytes, leading_zeros, load_byte, load_half, load_word, store_word

_UNSIGNED, _SIGNED = NULL + 8, NEGATIVE
_CELL_ROOM, _SLACK = 9, 32  # Short cells are written a word at a time, past their ends.
_TRUE, _FALSE = (int.from_bytes(bytes([tag]) + word, "little") for tag, word in ((TRUE, b"true"), (FALSE, b"false")))
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_TILE_ROWS, _SLOT_BYTES = 32, 24
_LONGEST_CODED = 64  # bytes of a string that is read through its dictionary
_NO_OFFSETS = np.zeros(0, np.int32)
_POWERS_OF_TEN = 10.0 ** np.arange(23)  # Those that a float64 holds exactly.


class _Column(NamedTuple):
    tag: int  # That of its longest cells.
    array: Any  # It says which cells are null.
    values: Array  # Eight bytes for each cell or, with `offsets`, the bytes of them all.
    offsets: Array = _NO_OFFSETS
    indices: Array | None = None  # Each cell's place among those, if they are a dictionary.


def packed(arrays: Sequence[Any], rows: int, header_bytes: int = TYPED_HEADER_BYTES) -> tuple[Bytes, Indices]:
    """Return the typed rows of these columns, and where each starts and the last one ends."""
    columns = [*map(_column, arrays)]
    table = np.array([*map(_addresses, columns)], np.int64).reshape(-1, 7)
    content = sum(map(_most_bytes, columns))
    out = np.empty(rows * (header_bytes + _CELL_ROOM * len(columns)) + content + _SLACK, np.uint8)
    slots = np.empty(_TILE_ROWS * _SLOT_BYTES * len(columns), np.uint8)
    _pack(table, header_bytes, slots, out, starts := np.empty(rows + 1, np.int64))
    return out[: starts[-1]], starts


def is_list(kind: Any) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def is_map(kind: Any) -> bool:
    """Polars has no maps, and gives lists of keys and values instead."""
    pairs = is_list(kind) and pa.types.is_struct(kind.value_type) and kind.value_type.names == ["key", "value"]
    return bool(pairs or pa.types.is_map(kind))


def list_items(array: Any) -> tuple[Any, Indices]:
    """Return the items of all lists in a row, and where each list's start."""
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
    lengths = array.value_lengths().fill_null(0).to_numpy()
    return array.flatten(), np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _addresses(column: _Column) -> tuple[int, ...]:
    array, values = column.array, column.values.ctypes.data
    validity = array.buffers()[0].address if array.null_count else 0
    places = column.offsets.ctypes.data, 0 if column.indices is None else column.indices.ctypes.data
    return column.tag, validity, array.offset, values, values + column.values.nbytes, *places


def _most_bytes(column: _Column) -> int:
    if column.indices is not None:
        return int(np.diff(column.offsets).max()) * len(column.indices)
    return int(column.offsets[-1] - column.offsets[0]) if len(column.offsets) else 0


def _column(array: Any) -> _Column:
    kind, types = array.type, pa.types
    if types.is_string(kind):
        return _Column(LONG_TEXT, array := plain_strings(array), *_variable(array))
    if kind == pa.dictionary(pa.int32(), pa.string()) and len(array.dictionary) and not array.dictionary.null_count:
        content, offsets = _variable(plain_strings(array.dictionary))
        if np.diff(offsets).max() <= _LONGEST_CODED:
            return _Column(LONG_TEXT, array, content, offsets, _fixed(array, "i4"))
    if types.is_integer(kind):
        is_unsigned = types.is_uint64(kind)
        whole = _fixed(array, f"{'i' if types.is_signed_integer(kind) else 'u'}{kind.byte_width}")
        return _Column(_UNSIGNED if is_unsigned else _SIGNED, array, whole if is_unsigned else np.asarray(whole, "i8"))
    if types.is_floating(kind):
        numbers = _fixed(array, f"f{kind.byte_width}")
        return _Column(FLOAT, array, numbers if kind.byte_width == 8 else _as_written(numbers.astype(np.float32)))
    if types.is_boolean(kind):
        truths = _fixed(array.cast(pa.uint8()), "u1")
        return _Column(TRUE, array, np.where(truths, np.uint64(_TRUE), np.uint64(_FALSE)))
    if types.is_duration(kind):
        return _Column(FLOAT, array, _fixed(array, "i8") / _PER_SECOND[kind.unit])
    if types.is_timestamp(kind) or types.is_time(kind) or types.is_date(kind):
        ticks = _fixed(array, f"i{kind.byte_width}").astype(np.int64)
        seconds = ticks * 86_400 if types.is_date32(kind) else ticks // _PER_SECOND[getattr(kind, "unit", "ms")]
        return _Column(TIME, array, seconds.astype(np.float64))
    if types.is_binary(kind):
        return _Column(BYTES, array, *_variable(array))
    if is_map(kind) or is_list(kind):
        return _nested(array)
    return _column(_simpler(array))


def _simpler(array: Any) -> Any:
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):  # It is declared a category, so its numbers are names.
        names, is_number = array.dictionary, types.is_integer(kind.value_type) or types.is_floating(kind.value_type)
        return (names.cast(pa.string()) if is_number or types.is_string_view(names.type) else names).take(array.indices)
    if isinstance(kind, pa.BaseExtensionType):
        return array.storage
    if types.is_decimal(kind):
        if kind.scale == 0:  # Databases export long ids in this way.
            return array.cast(pa.int64()) if _fits_int64(array) else array.cast(pa.string())
        return array.cast(pa.string()).cast(pa.float64())  # A direct cast is not rounded as the digits would be.
    if types.is_large_binary(kind) or types.is_fixed_size_binary(kind) or types.is_binary_view(kind):
        return array.cast(pa.binary())
    if types.is_run_end_encoded(kind):
        import pyarrow.compute as pc

        return pc.run_end_decode(array)
    return array.cast(pa.string())


def _fits_int64(decimals: Any) -> bool:
    import pyarrow.compute as pc

    return (pc.max(pc.abs(decimals)).as_py() or 0) < 2**63


def _fixed(array: Any, dtype: str) -> Array:
    return np.frombuffer(array.buffers()[1] or b"", dtype, array.offset + len(array))[array.offset :]


def _variable(array: Any) -> tuple[Bytes, Array]:
    _, offsets, content = array.buffers()
    ends = np.frombuffer(offsets, np.int32, array.offset + len(array) + 1) if len(array) else np.zeros(1, np.int32)
    return np.frombuffer(content or b"", np.uint8), ends[-len(array) - 1 :]


def plain_strings(array: Any) -> Any:
    """Return `plain_text` of each string. Nearly always that is the array as it is."""
    content, offsets = _variable(array)
    used = content[offsets[0] : offsets[-1]]
    if _is_printable_ascii(used.ctypes.data, len(used)) or plain_text(raw := used.tobytes()) == raw:
        return array
    coded = array.cast(pa.binary()).dictionary_encode()
    return pa.array([*map(plain_text, coded.dictionary.to_pylist())], pa.string()).take(coded.indices)


def _nested(array: Any) -> _Column:
    """Lists within lists are joined into one."""
    (items, offsets), tag = list_items(array), LIST
    while is_list(items.type):
        items, inner = list_items(items)
        offsets = inner[offsets]
    columns = [items]
    if is_map(array.type):
        keys, values = columns = items.flatten()
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
            tag = MAP
        elif pa.types.is_boolean(values.type) or pa.types.is_decimal(values.type):
            tag, columns = MAP, [keys, values.cast(pa.float64())]
        else:  # Texts are no weights, so each pair is one item.
            import pyarrow.compute as pc

            columns = [pc.binary_join_element_wise(keys.cast(pa.string()), values.cast(pa.string()), "=")]
    content, starts = packed(columns, len(items), 0)
    return _Column(tag, array, content, starts[offsets].astype(np.int32))


@compiled
def _is_printable_ascii(address: int, length: int) -> bool:
    others = False
    for at in range(length):
        others |= bool(np.int8(load_byte(address + at)) < SPACE)
    return not others


@compiled
def _as_written(numbers: Array) -> Array:
    """Widen each float32 to the short decimal that a CSV file would hold, so that both give the same model."""
    wide = np.empty(len(numbers), np.float64)
    for at in range(len(numbers)):
        wide[at] = exact = np.float64(numbers[at])
        if 1e-14 < abs(exact) < 1e7:
            six_digits = 5 - math.floor(math.log10(abs(exact)))
            for places in range(max(0, six_digits), six_digits + 4):
                decimal = np.rint(exact * _POWERS_OF_TEN[places]) / _POWERS_OF_TEN[places]
                if np.float32(decimal) == numbers[at]:
                    wide[at] = decimal
                    break
    return wide


@inlined
def _is_valid(validity: int, bit: int) -> bool:
    return not validity or bool(load_byte(validity + (bit >> 3)) >> np.uint64(bit & 7) & np.uint64(1))


@inlined
def _fill_slot(slot: int, tag: int, size: int, low: np.uint64, high: np.uint64) -> None:
    """A slot holds a cell of up to 16 bytes, and then that count."""
    store_word(slot, np.uint64(tag) | low << np.uint64(8))
    store_word(slot + 8, low >> np.uint64(56) | high << np.uint64(8))
    store_word(slot + 16, np.uint64(1 + size))


@inlined
def _fill_fixed(column: Indices, first: int, stop: int, slot: int, stride: int) -> None:
    kind, validity, first_bit, values = column[0], column[1], column[2], column[3]
    for row in range(first, stop):
        tag, size, word, is_valid = kind, 8, load_word(values + 8 * row), _is_valid(validity, first_bit + row)
        if kind == TRUE:  # The word is the whole cell.
            tag, word = np.int64(word & np.uint64(0xFF)), word >> np.uint64(8)
            size = 4 + (tag == FALSE)
        elif kind == FLOAT:
            is_valid &= not math.isnan(np.uint64(word).view(np.float64))
        elif kind != TIME:
            size = (71 - leading_zeros(word | np.uint64(1))) >> 3
            tag = NULL + size + ((kind == _SIGNED) & (np.int64(word) < 0))
        _fill_slot(slot, NULL + (tag - NULL) * is_valid, size * is_valid, word, np.uint64(0))
        slot += stride


@inlined
def _fill_variable(column: Indices, first: int, stop: int, slot: int, stride: int) -> None:
    """A cell that is too long for its slot leaves there its address and its length, with a count of 0."""
    kind, validity, first_bit, values = column[0], column[1], column[2], column[3]
    limit, offsets, indices = column[4], column[5], column[6]
    for row in range(first, stop):
        is_valid = _is_valid(validity, first_bit + row)
        offset = offsets + 4 * is_valid * (int(np.int64(load_half(indices + 4 * row))) if indices else row)
        source = values + int(np.int64(load_half(offset)))
        size = (values + int(np.int64(load_half(offset + 4))) - source) * is_valid
        if (kind == LONG_TEXT) & (size < 16) & (source + 16 <= limit):
            _fill_slot(slot, size + NULL * (not is_valid), size, load_word(source), load_word(source + 8))
        elif is_valid:
            store_word(slot, np.uint64(source))
            store_word(slot + 8, np.uint64(size))
            store_word(slot + 16, np.uint64(0))
        else:
            _fill_slot(slot, NULL, 0, np.uint64(0), np.uint64(0))
        slot += stride


@inlined
def _write_long(at: int, tag: int, source: int, size: int) -> int:
    is_short = tag == LONG_TEXT and size < NULL
    store_word(at, np.uint64(size if is_short else tag | size << 8))
    at += 1 if is_short else 5
    copy_bytes(at, source, size)
    return at + size


@borrowing
def _pack(columns: Indices, header_bytes: int, slots: Bytes, out: Bytes, starts: Indices) -> None:
    """Go down each column for a few rows, and then along those rows. Neither loop then has a branch to guess."""
    at = base = int(np.int64(out.ctypes.data))
    rows, first_slot, stride = len(starts) - 1, int(np.int64(slots.ctypes.data)), _SLOT_BYTES * len(columns)
    for first in range(0, rows, _TILE_ROWS):
        stop, slot = min(rows, first + _TILE_ROWS), first_slot
        for column in range(len(columns)):
            if columns[column, 0] < LONG_TEXT:
                _fill_fixed(columns[column], first, stop, first_slot + _SLOT_BYTES * column, stride)
            else:
                _fill_variable(columns[column], first, stop, first_slot + _SLOT_BYTES * column, stride)
        for row in range(first, stop):
            starts[row], start, at = at - base, at, at + header_bytes
            for column in range(len(columns)):
                low, high, size = load_word(slot), load_word(slot + 8), int(np.int64(load_word(slot + 16)))
                store_word(at, low)
                store_word(at + 8, high)
                at = at + size if size else _write_long(at, columns[column, 0], int(np.int64(low)), int(np.int64(high)))
                slot += _SLOT_BYTES
            if header_bytes:
                store_word(start, np.uint64(TYPED_ROW | (at - start) << 8))
    starts[-1] = at - base
