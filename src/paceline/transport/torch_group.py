"""Summing among workers through torch.distributed: gloo, or NCCL where each has a GPU of its own.

The group is private, so it leaves a default group of the user's alone. Neither encrypts nor authenticates.
"""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed

from paceline.transport.codecs import ErrorFeedback
from paceline.transport.sockets import LOOK_SECONDS, ConnectionLost, Network


class TorchGroup:
    """A `Collective`. Rank 0 brings the listening socket at which all meet, so that no port is guessed."""

    def __init__(
        self,
        meeting: tuple[str, int],
        listening: socket.socket | None,
        host: str,
        place: tuple[int, int],
        gpu: str | None,
        network: Network,
        generation: int,
    ) -> None:
        self._device, self._network, self._generation = torch.device(gpu or "cpu"), network, generation
        formed: Future[list[Any]] = Future()

        def form() -> None:
            try:
                formed.set_result(self._form(meeting, listening, host, place))
            except RuntimeError as error:
                formed.set_exception(ConnectionLost(f"The workers could not form an all-reduce group: {error}"))

        # PyTorch's own wait for a peer that has just died cannot be interrupted.
        threading.Thread(target=form, daemon=True).start()
        while not wait([formed], LOOK_SECONDS).done:
            network.check(generation)
        self._held = formed.result()
        if gpu:
            torch.cuda.set_device(self._device)

    def _form(
        self, meeting: tuple[str, int], listening: socket.socket | None, host: str, place: tuple[int, int]
    ) -> list[Any]:
        timeout, (rank, size), backends = timedelta(seconds=self._network.timeout_s), place, vars(distributed)
        descriptor = None if listening is None else listening.detach()
        libuv = torch.__version__ >= "2.8"  # Before that, only the other server takes a listening socket.
        store = backends["TCPStore"](*meeting, size, rank == 0, timeout, master_listen_fd=descriptor, use_libuv=libuv)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            options = backends["ProcessGroupNCCL"].Options()
            options._timeout = timeout
            return [backends["ProcessGroupNCCL"](store, rank, size, options), store]
        gloo = backends["ProcessGroupGloo"]
        options = gloo._Options()
        # Left to itself, gloo would listen wherever the machine's name resolves to.
        options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
        return [gloo(store, rank, size, options), store]

    def close(self) -> None:
        if self._device.type == "cuda":
            self._held[0].abort()
        threading.Thread(target=self._held.clear, daemon=True).start()  # It waits for any sum that is stuck.

    def buffer(self, size: int, dtype: type) -> Any:
        zeros: Any = np.zeros(size, dtype)
        return zeros if self._device.type == "cpu" else torch.from_numpy(zeros).to(self._device)

    def put(self, target: Any, values: Any) -> None:
        source = torch.as_tensor(values)
        torch.as_tensor(target).view(source.shape).copy_(source)

    def start_sum(self, buffer: Any, lossy: ErrorFeedback | None = None) -> Callable[[], None]:
        assert lossy is None, "compression goes over the ring"
        work = self._held[0].allreduce([torch.as_tensor(buffer)])

        def finish() -> None:
            while not work.is_completed():
                self._network.check(self._generation)
                if self._device.type == "cpu":  # To NCCL, a wait that times out is a failure, so there it spins.
                    with suppress(RuntimeError):
                        work.wait(timedelta(seconds=LOOK_SECONDS))
            try:
                work.wait()
            except RuntimeError as error:
                raise ConnectionLost(
                    f"The all-reduce failed, so another worker is lost or unreachable: {error}"
                ) from None

        return finish
