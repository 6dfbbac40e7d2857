"""Processes that read a user's data set while the model computes."""

import ctypes
import io
import multiprocessing
import os
import pickle
import signal
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any

import cloudpickle
import torch

from paceline.errors import PacelineError
from paceline.models.pytorch.tensors import to_array, to_tensor
from paceline.models.pytorch.user_code import user_code
from paceline.signals import STOP_SIGNALS

_PR_SET_PDEATHSIG = 1

_inherited: Any = None  # In a loader: what it reads from.


class Loaders:
    """Forks of this process, each with its own copy of `source`. Only they can write to the pipe that is unpickled."""

    def __init__(self, source: object, count: int, timeout_s: float) -> None:
        self.count, self._timeout_s = count, timeout_s
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (source, os.getpid()))

    def submit(self, read: Callable[..., Any], *arguments: Any) -> Future[bytes]:
        """Start `read(source, *arguments)` in the next free loader."""
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", DeprecationWarning
            )  # Forking with threads can deadlock, hence the deadline.
            try:
                return self._pool.submit(_read, read, arguments)
            except BrokenProcessPool:
                raise _died() from None

    def result(self, reading: Future[bytes]) -> Any:
        try:
            content = reading.result(self._timeout_s)
        except BrokenProcessPool:
            raise _died() from None
        except TimeoutError:
            raise PacelineError(
                f"Reading a batch has taken over {self._timeout_s:g} seconds. Try the job with num_workers=0, or allow "
                "more with --set timeout=SECONDS."
            ) from None
        except PacelineError as error:
            raise error from None  # Its message is the user's own traceback.
        return pickle.loads(content)

    def close(self) -> None:
        processes = list((self._pool._processes or {}).values())
        self._pool.shutdown(wait=False, cancel_futures=True)
        for process in processes:  # One may be stuck in the user's code.
            process.kill()
        for process in processes:  # They hold the lock on the run's folder too.
            process.join(self._timeout_s)


def _died() -> PacelineError:
    return PacelineError("A loader process has died, perhaps for lack of memory. Lower the job's num_workers.")


def _start(source: object, parent: int) -> None:
    global _inherited
    _inherited = source
    # It holds copies of its worker's sockets, which must close when that worker dies.
    with suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    for number in STOP_SIGNALS:  # A job that is told to stop still needs the batch of the step under way.
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)  # A fork lacks the thread pool's threads, and would wait for them forever.


def _read(read: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    with user_code():
        _TensorPickler(content := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(read(_inherited, *arguments))
    return content.getvalue()


class _TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """PyTorch would send all the storage of which a tensor is a view, and that may be the whole data set."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
            return to_tensor, (to_array(value), value.dtype)
        return super().reducer_override(value)
