"""Summing among workers through torch.distributed: gloo, or NCCL where each has a GPU of its own.

The group is private, so it leaves a default group of the user's alone. Neither encrypts nor authenticates.
"""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed

from paceline.errors import PacelineError
from paceline.wire.codecs import Lossy

_GRACE_SECONDS = 3.0


class TorchGroup:
    """A `Collective`. Worker 0 brings the listening socket at which all meet, so that no port is guessed."""

    def __init__(
        self,
        meeting: tuple[str, int],
        listening: socket.socket | None,
        host: str,
        place: tuple[int, int],
        gpu: str | None,
        timeout_s: float,
    ) -> None:
        timeout, (rank, size) = timedelta(seconds=timeout_s), place
        self._device, backends = torch.device(gpu or "cpu"), vars(distributed)
        descriptor = None if listening is None else listening.detach()
        with _explained():
            self._store = backends["TCPStore"](*meeting, size, rank == 0, timeout, master_listen_fd=descriptor)
            if gpu:
                torch.cuda.set_device(self._device)
                options = backends["ProcessGroupNCCL"].Options()
                options._timeout = timeout
                self._group = backends["ProcessGroupNCCL"](self._store, rank, size, options)
            else:
                gloo = backends["ProcessGroupGloo"]
                options = gloo._Options()
                # Left to itself, gloo would listen wherever the machine's name resolves to.
                options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
                self._group = gloo(self._store, rank, size, options)

    def buffer(self, size: int, dtype: type) -> Any:
        zeros: Any = np.zeros(size, dtype)
        return zeros if self._device.type == "cpu" else torch.from_numpy(zeros).to(self._device)

    def put(self, target: Any, values: Any) -> None:
        source = torch.as_tensor(values)
        torch.as_tensor(target).view(source.shape).copy_(source)

    def start_sum(self, buffer: Any, lossy: Lossy | None = None) -> Callable[[], None]:
        assert lossy is None, "compression goes over the ring"
        with _explained():
            work = self._group.allreduce([torch.as_tensor(buffer)])

        def wait() -> None:
            with _explained():
                work.wait()

        return wait


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        time.sleep(_GRACE_SECONDS)  # A peer has probably failed, and its own error should be heard first.
        raise PacelineError(f"The all-reduce failed, so another worker is lost or unreachable: {error}") from None
