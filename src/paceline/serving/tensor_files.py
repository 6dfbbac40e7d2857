"""The safetensors layout, without copies. The library copies every array that it reads or writes."""

import json
from collections.abc import Sequence

import numpy as np

from paceline.arrays import Array, Bytes

_TYPES = {"BOOL": np.dtype(bool), "C64": np.dtype("<c8")} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def views(content: Bytes) -> dict[str, Array]:
    """Return a file's arrays as views of its content. Raise ValueError if it has another layout."""
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    if start > min(len(content), _MAX_HEADER_BYTES):
        raise ValueError("The header is too long.")
    try:
        return {
            key: content[start:][slice(*entry["data_offsets"])].view(_TYPES[entry["dtype"]]).reshape(entry["shape"])
            for key, entry in json.loads(content[8:start].tobytes()).items()
            if key != "__metadata__"
        }
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("The header is malformed.") from error


def buffers(arrays: dict[str, Sequence[Array]]) -> list[memoryview]:
    """Return a file's content, as views. Each array is given in consecutive pieces, and the widest type comes first."""
    entries, offset = {}, 0
    for key, pieces in arrays.items():
        shape, stop = [sum(map(len, pieces)), *pieces[0].shape[1:]], offset + sum(each.nbytes for each in pieces)
        entries[key], offset = {"dtype": _NAMES[pieces[0].dtype], "shape": shape, "data_offsets": [offset, stop]}, stop
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)
    content = [np.ascontiguousarray(each).data for pieces in arrays.values() for each in pieces]
    return [memoryview(len(header).to_bytes(8, "little") + header), *content]
