"""Lossy codes for a flat array of floats. A code's size follows from the count alone, so it can be checked."""

from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from paceline.arrays import Array, Bytes, Floats
from paceline.config.kinds import compression
from paceline.transport.message import BadMessage, Message

_SCALED_BLOCK, _TOP_BLOCK = 256, 4096


class Codec(Protocol):
    def size(self, count: int) -> int: ...

    def encode(self, values: Array) -> Bytes: ...

    def decode(self, code: Bytes, count: int) -> Floats: ...


class Quantised:
    """Narrow numbers, with a scale for each block, so that large values do not overflow nor small ones vanish."""

    def __init__(self, dtype: type, largest: int) -> None:
        self._dtype, self._largest = np.dtype(dtype), np.float32(largest)

    def size(self, count: int) -> int:
        return 4 * -(-count // _SCALED_BLOCK) + count * self._dtype.itemsize

    def encode(self, values: Array) -> Bytes:
        blocks = _in_blocks(values, _SCALED_BLOCK)
        scales = np.maximum(np.abs(blocks).max(axis=1) / self._largest, np.finfo(np.float32).tiny)
        with np.errstate(invalid="ignore"):  # A scale that is not finite carries the divergence on.
            blocks /= scales[:, None]
            narrow = (np.rint(blocks, out=blocks) if self._dtype.kind == "i" else blocks).astype(self._dtype)
        return np.concatenate([scales.view(np.uint8), narrow.reshape(-1)[: len(values)].view(np.uint8)])

    def decode(self, code: Bytes, count: int) -> Floats:
        cut = 4 * -(-count // _SCALED_BLOCK)
        blocks = _in_blocks(code[cut:].view(self._dtype), _SCALED_BLOCK)
        with np.errstate(invalid="ignore", over="ignore"):
            blocks *= code[:cut].view(np.float32)[:, None]
        return blocks.reshape(-1)[:count]


class TopK:
    """The largest values of each block, and their places. Blocks keep one layer from starving the others."""

    def __init__(self, share: float) -> None:
        self._share = share

    def size(self, count: int) -> int:
        return 6 * sum(blocks * kept for _, blocks, _, kept in self._stretches(count))

    def encode(self, values: Array) -> Bytes:
        chosen, places = [np.empty(0, np.float32)], [np.empty(0, np.uint16)]
        for start, count, width, kept in self._stretches(len(values)):
            blocks = values[start : start + count * width].reshape(count, width)
            top = np.abs(blocks).argpartition(width - kept, axis=1)[:, width - kept :]
            chosen.append(np.take_along_axis(blocks, top, 1).astype(np.float32).reshape(-1))
            places.append(top.astype(np.uint16).reshape(-1))
        return np.concatenate([each.view(np.uint8) for each in chosen + places])

    def decode(self, code: Bytes, count: int) -> Floats:
        cut, values = len(code) // 6 * 4, np.zeros(count, np.float32)
        chosen, places = code[:cut].view(np.float32), code[cut:].view(np.uint16)
        for start, blocks, width, kept in self._stretches(count):
            top, own = places[: blocks * kept].reshape(blocks, kept), chosen[: blocks * kept].reshape(blocks, kept)
            if top.max() >= width:
                raise BadMessage("A compressed gradient names a place outside its tensor.")
            np.put_along_axis(values[start : start + blocks * width].reshape(blocks, width), top, own, 1)
            chosen, places = chosen[top.size :], places[top.size :]
        return values

    def _stretches(self, count: int) -> list[tuple[int, int, int, int]]:
        """Return the whole blocks and the rest, each as: start, blocks, their width, values kept of each."""
        whole, rest = divmod(count, _TOP_BLOCK)
        return [
            (start, blocks, width, max(1, round(self._share * width)))
            for start, blocks, width in ((0, whole, _TOP_BLOCK), (count - rest, 1, rest))
            if blocks and width
        ]


HALF = Quantised(np.float16, 1 << 15)


@lru_cache(8)
def codec_named(name: str) -> Codec | None:
    try:
        kind, _, share = compression(name).partition(":")
    except ValueError:
        raise BadMessage(f"There is no compression {name!r:.40}.") from None
    return TopK(float(share)) if share else {"fp16": HALF, "int8": Quantised(np.int8, 127)}.get(kind)


class ErrorFeedback(NamedTuple):
    """A code with error feedback. `residual` is what it has left out so far, in multiples of `unit`."""

    codec: Codec
    residual: Floats
    unit: float = 1

    def encode(self, values: Array, stretch: slice) -> Bytes:
        owed = self.residual[stretch] * np.float32(self.unit)
        owed += values[stretch]
        code = self.codec.encode(owed)
        with np.errstate(invalid="ignore"):
            owed -= self.codec.decode(code, len(owed))
        np.divide(owed, np.float32(self.unit), out=self.residual[stretch])
        return code


def decoded(message: Message, name: str, codec: Codec, count: int) -> Floats:
    return codec.decode(message.array(name, np.uint8, codec.size(count)), count)


def _in_blocks(values: Array, width: int) -> Floats:
    padded = np.empty(len(values) + -len(values) % width, np.float32)
    padded[: len(values)], padded[len(values) :] = values, 0
    return padded.reshape(-1, width)
