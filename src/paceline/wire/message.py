"""A message is a small versioned JSON header and raw arrays. It holds data only, never code."""

import hmac
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from paceline.arrays import Array
from paceline.errors import PacelineError

MAGIC = b"PACE\x01"
MAX_HEADER_BYTES = 1 << 24
MAX_FRAME_BYTES = 1 << 32

_DTYPES = {name: np.dtype(name) for name in ("<f4", "<f8", "<i8", "<u8", "|u1")}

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
        if (
            found is None
            or found.dtype != dtype
            or found.ndim != len(shape)
            or any(wanted not in (None, length) for wanted, length in zip(shape, found.shape, strict=True))
        ):
            raise BadMessage(f"A {self.kind} message needs {name} as {np.dtype(dtype)} of shape {shape}.")
        return found


def encode(message: Message, token: bytes) -> list[Any]:
    """Return the frames. They share the arrays' memory, so the arrays must not change until sent."""
    layout = [(name, array.dtype.str, array.shape) for name, array in message.arrays.items()]
    header = json.dumps([message.kind, message.fields, layout], separators=(",", ":"))
    return [MAGIC + token + header.encode(), *map(np.ascontiguousarray, message.arrays.values())]


def decode(frames: Sequence[Any], token: bytes) -> Message:
    head = memoryview(frames[0] if frames else b"")
    if head[: len(MAGIC)] != MAGIC or len(head) > MAX_HEADER_BYTES:
        raise BadMessage("The message is not from this version of paceline.")
    if not hmac.compare_digest(bytes(head[len(MAGIC) : len(MAGIC) + len(token)]), token):
        raise BadMessage("The message does not carry this job's token.")
    try:
        kind, fields, layout = json.loads(bytes(head[len(MAGIC) + len(token) :]))
        arrays = {
            name: _array(frame, _DTYPES[dtype], shape)
            for (name, dtype, shape), frame in zip(layout, frames[1:], strict=True)
        }
        if type(kind) is not str or type(fields) is not dict or any(type(name) is not str for name in arrays):
            raise TypeError("kind and names must be text, and fields an object")
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise BadMessage(f"The message is malformed: {error!r:.200}.") from None
    return Message(kind, fields, arrays)


def _array(frame: Any, dtype: np.dtype[Any], shape: list[int]) -> Array:
    if type(shape) is not list or len(shape) > 8 or any(type(size) is not int or size < 0 for size in shape):
        raise ValueError("a shape is not a short list of lengths")
    if math.prod(shape) * dtype.itemsize != memoryview(frame).nbytes:
        raise ValueError("an array's size does not match its shape")
    array = np.frombuffer(frame, dtype).reshape(shape)
    # Compiled code assumes alignment, and would be compiled a second time for read-only arrays.
    return array if array.flags.aligned and array.flags.writeable else array.copy()
