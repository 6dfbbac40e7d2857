"""The decorators that compile a function: cached on disk, and run without the GIL."""

import fcntl
import threading
import time
import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import IO, Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])

_BUILDING_BLOCKS = frozenset(map(str, Path(__file__).parent.glob("*.py")))
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_LOCK_WAIT_SECONDS, _POLL_SECONDS = 30.0, 0.02

watchers: list[Callable[[], None]] = []  # Each is called as this process starts to compile a function.


@cache
def _checksum(file: str) -> int:
    return zlib.crc32(Path(file).read_bytes())


@cache
def _files_behind(function: Any) -> frozenset[str]:
    """Return the files of a function and of every compiled function that it calls."""
    found, waiting = {function}, [function]
    while waiting:
        callees = {*_callees(waiting.pop())} - found
        found |= callees
        waiting += callees
    return frozenset(each.__code__.co_filename for each in found)


@cache
def _callees(function: Any) -> list[Any]:
    """Go by names, which may find too many. A function that calls another module's namesake finds itself."""
    names = function.__code__.co_names
    named = [function.__globals__.get(name) for name in names]
    ours = [each for each in named if isinstance(each, ModuleType) and each.__name__.startswith("paceline.")]
    named += [vars(module).get(name) for module in ours for name in names]
    return [each.py_func for each in named if isinstance(each, Dispatcher)]


class _SharedCache(FunctionCache):  # type: ignore[misc]
    """A numba cache for many processes that start at once: one compiles a function, and the others wait for it.

    numba's public `cache=True` would compile in every process, and load stale code after a callee is edited. This class
    uses private parts of numba and reads files that may be damaged, so it treats any failure as a cache miss.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._locks: dict[int, IO[str]] = {}  # The lock file, by the thread that holds it.

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # numba notices edits only to a function's own file, not to what it calls.
        sources = tuple(sorted(map(_checksum, _BUILDING_BLOCKS | _files_behind(self._py_func))))
        return (super()._index_key(signature, codegen), sources, numba.config.BOUNDSCHECK, int(numba.config.OPT))

    def compile_then_unlock(self, compile: Callable[[Any], Any], signature: Any) -> Any:
        """Call numba's `compile`. Then release the file lock that a cache miss takes, even after an error."""
        if isinstance(signature, tuple):  # numba would compile again for each constant that a caller passes.
            signature = tuple(map(numba.types.unliteral, signature))
        try:
            return compile(signature)
        finally:
            if lock := self._locks.pop(threading.get_ident(), None):
                lock.close()

    def load_overload(self, signature: Any, context: Any) -> Any:
        deadline, has_lock = time.monotonic() + _LOCK_WAIT_SECONDS, False
        while (found := self._loaded(signature, context)) is None and not has_lock and time.monotonic() < deadline:
            try:
                has_lock = self._take_lock()
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
            except Exception:
                break
        for watch in watchers if found is None else ():
            watch()
        return found

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if threading.get_ident() not in self._locks:  # Two writers could give one file name to two signatures.
            return
        with suppress(Exception):
            # numba lists a file before it writes it. Remove stale files, or a reader could load one in between.
            for old in () if self._is_indexed() else Path(self.cache_path).glob(self._file("*nb[ic]").name):
                old.unlink()
            super().save_overload(signature, compiled)

    def _loaded(self, signature: Any, context: Any) -> Any:
        # numba would first import and register all that it can compile, which takes a third of a second.
        # Code that is compiled already needs only the runtime.
        with suppress(Exception):
            rtsys.initialize(context)
            return self._load_overload(signature, context)

    def _is_indexed(self) -> bool:
        with suppress(Exception):
            return bool(self._cache_file._load_index())
        return False

    def _take_lock(self) -> bool:
        self._impl.locator.ensure_cache_path()
        with ExitStack() as opened:
            lock = opened.enter_context(self._file("lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._locks[threading.get_ident()] = lock
            opened.pop_all()
        return True

    def _file(self, ending: str) -> Path:
        return Path(self.cache_path, f"{self._impl.filename_base}.{ending}")


def compiled(function: Function) -> Function:
    """Compile on first call. Arithmetic is strict IEEE, so vector and scalar loops give the same bits."""
    return _cached(function, numba.njit(function, **_OPTIONS))


def borrowing(function: Function) -> Function:
    """Compile a function that allocates nothing, without reference counts: in a tight loop they dominate."""
    return _cached(function, numba.njit(function, **_OPTIONS, _nrt=False))


def was_never_compiled(function: Any) -> bool:
    """Whether it has a cache, and that is empty."""
    return isinstance(cache := getattr(function, "_cache", None), _SharedCache) and not cache._is_indexed()


def _cached(function: Function, dispatcher: Any) -> Function:
    try:
        if not (hasattr(dispatcher, "_cache") and {"_index_key", "_load_overload"} <= set(dir(FunctionCache))):
            raise TypeError  # With another key than ours, stale code could be loaded.
        dispatcher._cache = shared = _SharedCache(function)
        dispatcher.compile = partial(shared.compile_then_unlock, dispatcher.compile)
        _prepare(dispatcher.targetctx)
    except RuntimeError:
        _warn_uncached("no cache folder is writable. Set NUMBA_CACHE_DIR to one that is")
    except Exception:
        _warn_uncached(
            f"it cannot use the cache of numba {numba.__version__}. Upgrade paceline, or take an older numba"
        )
    return cast(Function, dispatcher)


@cache
def _prepare(context: Any) -> None:
    """Initialise numba's runtime at import, so that the processes that are forked later need not each do it."""
    with suppress(Exception):
        rtsys.initialize(context)
        for name in ("numpy.ma", "numba.cpython.charseq"):
            import_module(name)


@cache
def _warn_uncached(reason: str) -> None:
    if not numba.config.DISABLE_JIT:
        warnings.warn(f"paceline compiles anew in every process, since {reason}.", stacklevel=1)


def inlined(function: Function) -> Function:
    """Compile a helper into its compiled callers, which spares the reference counting of a call."""
    return cast(Function, numba.njit(function, **_OPTIONS, inline="always"))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a function by the LLVM instructions that it stands for. Only compiled code can call it."""
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))
