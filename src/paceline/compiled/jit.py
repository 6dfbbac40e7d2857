"""The decorators that compile a function: cached on disk, and run without the GIL."""

import fcntl
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

_BUILDING_BLOCKS = frozenset(map(str, Path(__file__).parent.glob("*.py")))


@cache
def _checksum(file: str) -> int:
    return zlib.crc32(Path(file).read_bytes())


@cache
def _files_behind(function: Any) -> frozenset[str]:
    """Return the files of a function and of every compiled function that it calls."""
    names = function.__code__.co_names
    named = [function.__globals__.get(name) for name in names]
    ours = [each for each in named if isinstance(each, ModuleType) and each.__name__.startswith("paceline.")]
    named += [vars(module).get(name) for module in ours for name in names]
    callees = [each.py_func for each in named if isinstance(each, Dispatcher)]
    return frozenset({function.__code__.co_filename}).union(*map(_files_behind, callees))


class _SharedCache(FunctionCache):  # type: ignore[misc]
    """numba's cache, made safe for many processes that start at once."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # numba notices edits only to a function's own file, not to what it calls.
        sources = tuple(sorted(map(_checksum, _BUILDING_BLOCKS | _files_behind(self._py_func))))
        return (super()._index_key(signature, codegen), sources, numba.config.BOUNDSCHECK)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # numba would first import and register all that it can compile, which takes a third of a second.
        # Code that is compiled already needs only the runtime.
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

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
    return _cached(function, numba.njit(function, nogil=True, error_model="numpy"))


def borrowing(function: Function) -> Function:
    """Compile a function that allocates nothing, without reference counts: in a tight loop they dominate."""
    return _cached(function, numba.njit(function, nogil=True, error_model="numpy", _nrt=False))


def _cached(function: Function, dispatcher: Any) -> Function:
    with suppress(RuntimeError):  # No folder is writable: compile in every process.
        dispatcher._cache = _SharedCache(function)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile a helper into its compiled callers, which spares the reference counting of a call."""
    return cast(Function, numba.njit(function, nogil=True, error_model="numpy", inline="always"))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a function by the LLVM instructions that it stands for. Only compiled code can call it."""
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))
