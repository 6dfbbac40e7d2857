"""Memory that one launcher's processes share, so that large arrays need not pass through the kernel.

The message itself still goes over its socket, and says where its arrays lie. Each process writes only
to slabs in its own region. A slab's first byte says that it is in use; the reader clears it once it
has dropped the arrays. When no slab is to be had, the arrays go over the socket too.
"""

import ctypes
import mmap
import os
import threading
import weakref

import numpy as np

from paceline.arrays import Bytes

ALIGNMENT = 64
# Each process's region is its slabs, then its mailbox. This is address space: only the pages in use cost memory.
_SLAB_BYTES, _MAILBOX_BYTES = 256 << 20, 256 << 20
_REGION_BYTES = _SLAB_BYTES + _MAILBOX_BYTES
_CLOSE_ON_EXEC = 1


def create(members: int) -> int | None:
    """Return the descriptor of an arena, or None where the system has no anonymous files."""
    return anonymous_file("paceline", members * _REGION_BYTES)


def anonymous_file(name: str, size: int) -> int | None:
    # Through libc, since conda's builds of Python lack `os.memfd_create`.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if memfd_create is None or (descriptor := int(memfd_create(name.encode(), _CLOSE_ON_EXEC))) < 0:
        return None
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


class SharedArena:
    """Those who share it have their sockets in `folder`. A `member` past the last region only reads."""

    def __init__(self, descriptor: int, member: int, folder: str = "") -> None:
        self._pages, self._folder = mmap.mmap(descriptor, 0), folder
        self.member, self._unused = member, member * _REGION_BYTES
        self._limit = min(len(self._pages), self._unused + _SLAB_BYTES)
        self._slabs: list[tuple[int, int]] = []
        self._claiming = threading.Lock()

    def is_shared_at(self, address: str) -> bool:
        return address.startswith(f"ipc://{self._folder}/")

    def mailboxes(self) -> Bytes:
        """Return a row of bytes for each member that has a region."""
        return np.frombuffer(self._pages, np.uint8).reshape(-1, _REGION_BYTES)[:, _SLAB_BYTES:]

    def claim(self, size: int) -> tuple[int, Bytes] | None:
        """Return a free slab's offset and `size` of its bytes, or None if the region is full."""
        with self._claiming:
            return self._claim(size)

    def _claim(self, size: int) -> tuple[int, Bytes] | None:
        offset = next((at for room, at in self._slabs if room >= size and not self._pages[at]), None)
        if offset is None:
            room = (size + size // 4) // ALIGNMENT * ALIGNMENT + ALIGNMENT  # The next message may be larger.
            if self._unused + ALIGNMENT + room > self._limit:
                return None
            offset, self._unused = self._unused, self._unused + ALIGNMENT + room
            self._slabs = sorted([*self._slabs, (room, offset)])
        self._pages[offset] = 1
        return offset, np.frombuffer(self._pages, np.uint8, size, offset + ALIGNMENT)

    def borrow(self, offset: int, size: int) -> Bytes:
        """Return a slab's bytes. Its writer may use it again once every view of them is gone."""
        if type(offset) is not int or offset < 0 or offset % ALIGNMENT:
            raise ValueError("there is no slab at that offset")
        content = np.frombuffer(self._pages, np.uint8, size, offset + ALIGNMENT)
        weakref.finalize(content, self._pages.__setitem__, offset, 0)
        return content
