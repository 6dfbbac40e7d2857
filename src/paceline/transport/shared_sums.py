"""All-reduce among workers on one machine, in memory that they all map. Nothing passes through a socket."""

import ctypes
import math
import mmap
import os
import secrets
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from paceline.arrays import Array, on_host
from paceline.errors import PacelineError
from paceline.transport import shared_memory
from paceline.transport.codecs import ErrorFeedback
from paceline.transport.sockets import LOOK_SECONDS, Network, silence

# Each worker's region starts with a header: two semaphores, and then the offset and size of the buffer being summed.
_READY, _DONE, _BUFFER, _HEADER_BYTES = 0, 64, 128, mmap.PAGESIZE
_SPARE_BYTES = 1 << 33  # This is address space: only the pages in use cost memory.
_BLOCK_BYTES = 256 << 10  # A block's sum is still in the cache when it is copied to the others.

_libc = ctypes.CDLL(None)


class OutOfStep(PacelineError):
    def __init__(self) -> None:
        super().__init__(
            "The workers are out of step: one exchanges values that another does not. Every worker must call "
            "paceline.gather, loop.step and each SyncBatchNorm in the same order, whatever rows it has."
        )


def create(workers: int, model_bytes: int) -> tuple[int, list[str]] | None:
    """Return the descriptor of a group's memory and its address, or None if the system cannot provide it."""
    name, region = f"paceline-{secrets.token_hex(8)}", _SPARE_BYTES + 8 * _rounded(model_bytes)
    if (descriptor := shared_memory.anonymous_file(name, workers * region)) is None:
        return None
    for rank in range(workers):
        with mmap.mmap(descriptor, _HEADER_BYTES, offset=rank * region) as header:
            for semaphore in (_READY, _DONE):
                _libc.sem_init(ctypes.byref(ctypes.c_char.from_buffer(header, semaphore)), 1, 0)
    return descriptor, [f"/proc/{os.getpid()}/fd/{descriptor}", name]


class SharedSums:
    """A `Collective`. Each worker adds up one part of every buffer, and writes the result into all of them.

    Each generation has memory of its own, so a worker that was replaced while frozen can harm nobody.
    """

    def __init__(self, address: list[str], place: tuple[int, int], network: Network, generation: int) -> None:
        """Raise OSError if the memory cannot be reached, as from another container."""
        (path, name), (self._rank, size) = address, place
        if not os.readlink(path).startswith(f"/memfd:{name}"):  # The process id may belong to another by now.
            raise FileNotFoundError(path)
        with open(path, "r+b") as file:
            self._regions = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8).reshape(size, -1)
        self._network, self._generation = network, generation
        self._buffers = self._regions[:, _BUFFER : _BUFFER + 16].view(np.int64)
        self._starts = [each.ctypes.data for each in self._regions]
        self._unused, self._free = _HEADER_BYTES, dict[int, list[int]]()

    def close(self) -> None:
        """The memory is unmapped once its last buffer has gone."""

    def buffer(self, size: int, dtype: type) -> Array:
        free = self._free.setdefault(room := _rounded(size * np.dtype(dtype).itemsize), [])
        if is_new := not free:
            if self._unused + room > self._regions.shape[1]:
                raise PacelineError(f"The workers cannot exchange {room:,} bytes at once. Lower --batch.")
            free.append(self._unused)
            self._unused += room
        offset = free.pop()
        values: Array = np.frombuffer(self._regions[self._rank].data, dtype, size, offset)
        weakref.finalize(values, free.append, offset)
        if not is_new:
            values[:] = 0
        return values

    def put(self, target: Array, values: Any) -> None:
        source = on_host(values)
        target.reshape(source.shape)[...] = source

    def start_sum(self, buffer: Array, lossy: ErrorFeedback | None = None) -> Callable[[], None]:
        assert lossy is None, "compression goes over the ring"
        return partial(self._sum, buffer)  # A thread in the background would only take a core from a worker.

    def _sum(self, buffer: Array) -> None:
        self._buffers[self._rank] = buffer.ctypes.data - self._starts[self._rank], buffer.nbytes
        self._meet(_READY)
        places = self._buffers.tolist()
        if any(size != buffer.nbytes for _, size in places):
            raise OutOfStep
        total, *others = (
            region[offset : offset + size].view(buffer.dtype)
            for region, (offset, size) in zip(self._regions, places, strict=True)
        )
        start, stop = (len(buffer) * rank // len(places) for rank in (self._rank, self._rank + 1))
        with np.errstate(all="ignore"):  # The step loop reports divergence, in better words.
            for first in range(start, stop, length := _BLOCK_BYTES // buffer.itemsize):
                block = total[span := slice(first, min(first + length, stop))]
                for other in others:
                    block += other[span]
                for other in others:
                    other[span] = block
        self._meet(_DONE)

    def _meet(self, semaphore: int) -> None:
        """Wait until every worker has come this far."""
        others = [ctypes.c_void_p(start + semaphore) for start in self._starts]
        own = others.pop(self._rank)
        for other in others:
            _libc.sem_post(other)
        for _ in others:
            self._take(own)

    def _take(self, semaphore: ctypes.c_void_p) -> None:
        for _ in range(math.ceil(self._network.timeout_s / LOOK_SECONDS)):
            deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(LOOK_SECONDS * 1e9), 10**9))
            if _libc.sem_timedwait(semaphore, deadline) == 0:
                return
            self._network.check(self._generation)
        raise silence(["the other workers"], self._network.timeout_s)


def _rounded(size: int) -> int:
    """Buffers come in powers of two, so that a freed one soon fits another."""
    return max(_HEADER_BYTES, 1 << (size - 1).bit_length())
