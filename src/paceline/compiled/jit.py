"""The one decorator that compiles a function: cached on disk, and run without the GIL."""

import fcntl
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])

_SHARED_SOURCE = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


class _SharedCache(FunctionCache):  # type: ignore[misc]
    """numba's cache, made safe for many processes that start at once."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # numba notices edits only to a function's own file, not to the building blocks that it calls.
        return (super()._index_key(signature, codegen), _SHARED_SOURCE, numba.config.BOUNDSCHECK)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # Two unlocked writers can give one file name to two signatures. Whoever finds the lock taken,
        # or the disk full, goes on without saving.
        with suppress(OSError):
            self._impl.locator.ensure_cache_path()
            with open(os.path.join(self.cache_path, f"{self._impl.filename_base}.lock"), "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                super().save_overload(signature, compiled)


def compiled(function: Function) -> Function:
    """Compile on first call. Arithmetic is strict IEEE, so vector and scalar loops give the same bits."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # No folder is writable: compile in every process.
        dispatcher._cache = _SharedCache(function)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile a helper into its compiled callers, which spares the reference counting of a call."""
    return cast(Function, numba.njit(function, nogil=True, error_model="numpy", inline="always"))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a function by the LLVM instructions that it stands for. Only compiled code can call it."""
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))
