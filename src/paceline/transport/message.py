"""A message is a small versioned JSON header and raw arrays. It holds data only, never code."""

import hmac
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from paceline.arrays import Array
from paceline.errors import PacelineError
from paceline.transport.shared_memory import ALIGNMENT, SharedArena

MAGIC = b"PACE\x01"
# A socket buffers a whole frame before anyone can ask who sent it, so larger arrays travel in several.
MAX_FRAME_BYTES = 1 << 24

_DTYPES = {np.dtype(code).str: np.dtype(code) for code in "?bhiqBHIQefdFD"}

_SHARED_BYTES = 1 << 10  # Less than this is not worth a slab.
_to_json = json.JSONEncoder(separators=(",", ":")).encode

Value = TypeVar("Value")


class BadMessage(PacelineError):
    """A message that is malformed, unauthorised or out of turn."""


@dataclass(frozen=True)
class Message:
    kind: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, Array] = field(default_factory=dict)

    def get(self, name: str, kind: type[Value]) -> Value:
        value = self.fields.get(name)
        if type(value) is not kind:
            raise BadMessage(f"A {self.kind} message needs {name} as {kind.__name__}.")
        return value

    def array(self, name: str, dtype: Any, *shape: int | None) -> Array:
        """Return an array of this type and shape. None stands for any length."""
        found = self.arrays.get(name)
        if found is not None and found.dtype == dtype and found.ndim == len(shape):
            lengths = zip(shape, found.shape, strict=True)
            if found.shape == shape or all(wanted in (None, length) for wanted, length in lengths):
                return found
        raise BadMessage(f"A {self.kind} message needs {name} as {np.dtype(dtype)} of shape {shape}.")


DONE = Message("done")


def answering(question: Message, reply: Message) -> Message:
    """Return the reply with the question's ticket, by which a late or repeated reply is told from the right one."""
    if "ticket" not in question.fields:
        return reply
    return Message(reply.kind, {**reply.fields, "ticket": question.fields["ticket"]}, reply.arrays)


def encode(message: Message, token: bytes, arena: SharedArena | None = None) -> list[Any]:
    """Return the frames. They may share the arrays' memory, so the arrays must not change until sent."""
    arrays = message.arrays.values()
    starts = _starts(array.nbytes for array in arrays)
    slab = arena.claim(starts[-1]) if arena and starts[-1] >= _SHARED_BYTES else None
    layout = [(name, array.dtype.str, array.shape) for name, array in message.arrays.items()]
    head = MAGIC + token + _to_json([message.kind, message.fields, layout, slab and slab[0]]).encode()
    if len(head) > MAX_FRAME_BYTES:
        raise PacelineError(
            f"A {message.kind} message has {len(head):,} bytes of names and settings, and the limit is "
            f"{MAX_FRAME_BYTES:,}. Use fewer files, columns or tensors."
        )
    if slab is None:
        return [head, *(frame for array in arrays for frame in _frames(np.ascontiguousarray(array)))]
    for array, start in zip(arrays, starts, strict=False):
        np.ndarray(array.shape, array.dtype, slab[1], start)[...] = array
    return [head]


def decode(frames: Sequence[Any], token: bytes, arena: SharedArena | None = None) -> Message:
    head = bytes(memoryview(frames[0])[: MAX_FRAME_BYTES + 1]) if frames else b""
    if not head.startswith(MAGIC) or len(head) > MAX_FRAME_BYTES:
        raise BadMessage("The message is not from this version of paceline.")
    if not hmac.compare_digest(head[len(MAGIC) : len(MAGIC) + len(token)], token):
        raise BadMessage("The message does not carry this job's token.")
    try:
        kind, fields, layout, slab = json.loads(head[len(MAGIC) + len(token) :].decode())
        if type(kind) is not str or type(fields) is not dict:
            raise TypeError("the kind must be text, and the fields an object")
        sizes = [_size(*entry) for entry in layout]
        contents = frames[1:]
        if slab is not None:
            if arena is None or contents:
                raise ValueError("its arrays are not in memory that this process shares")
            starts = _starts(sizes)
            shared = arena.borrow(slab, starts[-1])
            contents = [shared[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        elif len(contents) != len(sizes):
            contents = _joined(contents, sizes)
        arrays = {
            name: _array(content, _DTYPES[dtype], shape)
            for (name, dtype, shape), content in zip(layout, contents, strict=True)
        }
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise BadMessage(f"The message is malformed: {error!r:.200}.") from None
    return Message(kind, fields, arrays)


def _frames(array: Array) -> list[Array]:
    if array.nbytes <= MAX_FRAME_BYTES:
        return [array]
    content = array.reshape(-1).view(np.uint8)
    return [content[start : start + MAX_FRAME_BYTES] for start in range(0, len(content), MAX_FRAME_BYTES)]


def _joined(frames: Sequence[Any], sizes: list[int]) -> list[Any]:
    """Return the content of each array, undoing `_frames`."""
    ends = list(accumulate((max(1, -(-size // MAX_FRAME_BYTES)) for size in sizes), initial=0))
    if ends[-1] != len(frames):
        raise ValueError("its frames do not match its arrays")
    return [
        frames[start] if end == start + 1 else np.concatenate([np.frombuffer(f, np.uint8) for f in frames[start:end]])
        for start, end in pairwise(ends)
    ]


def _starts(sizes: Iterable[int]) -> list[int]:
    """Return where each array starts in a slab, and where the last ends."""
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + -size % ALIGNMENT)
    return starts


def _size(name: str, dtype: str, shape: list[int]) -> int:
    if type(name) is not str or type(shape) is not list or len(shape) > 32:
        raise ValueError("an array needs a name and a short list of lengths")
    size = _DTYPES[dtype].itemsize
    for length in shape:
        if type(length) is not int or length < 0:
            raise ValueError("a length is not a whole number")
        size *= length
    return size


def _array(content: Any, dtype: np.dtype[Any], shape: list[int]) -> Array:
    array = np.frombuffer(content, dtype).reshape(shape)  # Refuses a size that does not match.
    flags = array.flags
    # Compiled code assumes alignment, and would be compiled a second time for read-only arrays.
    return array if flags.aligned and flags.writeable else array.copy()
