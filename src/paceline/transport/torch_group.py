"""Summing among workers through torch.distributed: gloo, or NCCL where each has a GPU of its own.

The group is private, so it leaves a default group of the user's alone. Neither encrypts nor authenticates.
"""

import atexit
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as distributed

from paceline.gpu import upload
from paceline.transport.codecs import ErrorFeedback
from paceline.transport.sockets import LOOK_SECONDS, ConnectionLost, Network

_CLOSING_SECONDS = 5.0


def _configure_nccl(host: str) -> None:
    # Otherwise PyTorch's watchdog ends the survivors of a lost worker, which must live to form the next group.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    # Otherwise NCCL picks an interface itself, and even a job on loopback listens on the real network.
    address = socket.gethostbyname(host)
    names = [name for name, own in psutil.net_if_addrs().items() if address in {each.address for each in own}]
    for name in ["lo"] if address.startswith("127.") else names[:1]:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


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
            except (RuntimeError, OSError) as error:
                formed.set_exception(ConnectionLost(f"The workers could not form an all-reduce group: {error}"))

        # PyTorch's own wait for a peer that has just died cannot be interrupted.
        threading.Thread(target=form, daemon=True).start()
        while not wait([formed], LOOK_SECONDS).done:
            network.check(generation)
        self._held = formed.result()

    def _form(
        self, meeting: tuple[str, int], listening: socket.socket | None, host: str, place: tuple[int, int]
    ) -> list[Any]:
        timeout, (rank, size), backends = timedelta(seconds=self._network.timeout_s), place, vars(distributed)
        descriptor = None if listening is None else listening.detach()
        libuv = torch.__version__ >= "2.8"  # Before that, only the other server takes a listening socket.
        store = backends["TCPStore"](*meeting, size, rank == 0, timeout, master_listen_fd=descriptor, use_libuv=libuv)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_device(self._device)  # Each thread has its own.
            _configure_nccl(host)
            options = backends["ProcessGroupNCCL"].Options()
            options._timeout = timeout
            group = backends["ProcessGroupNCCL"](store, rank, size, options)
            group.allreduce(
                [torch.zeros(1, device=self._device)]
            )  # It connects in its first sum, and blocks meanwhile.
            return [group, store]
        gloo = backends["ProcessGroupGloo"]
        options = gloo._Options()
        # Left to itself, gloo would listen wherever the machine's name resolves to.
        options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
        return [gloo(store, rank, size, options), store]

    def close(self) -> None:
        if self._device.type != "cpu":
            self._held[0].abort()
        (closing := threading.Thread(target=self._held.clear, daemon=True)).start()  # It waits for any stuck sum.
        # If Python ended this thread inside PyTorch's destructor, a user's script would abort as it exits.
        atexit.register(closing.join, _CLOSING_SECONDS)

    def buffer(self, size: int, dtype: type) -> Any:
        zeros: Any = np.zeros(size, dtype)
        return zeros if self._device.type == "cpu" else torch.from_numpy(zeros).to(self._device)

    def put(self, target: Any, values: Any) -> None:
        source = upload(values, self._device)
        torch.as_tensor(target).view(source.shape).copy_(source)

    def start_sum(self, buffer: Any, lossy: ErrorFeedback | None = None) -> Callable[[], None]:
        assert lossy is None, "compression goes over the ring"
        work = self._held[0].allreduce([torch.as_tensor(buffer)])

        def finish() -> None:
            deadline = time.monotonic() + self._network.timeout_s  # gloo keeps its own.
            while not work.is_completed():
                self._network.check(self._generation)
                if self._device.type != "cpu" and time.monotonic() > deadline:
                    raise ConnectionLost("The all-reduce has not finished in time, so another worker is unreachable.")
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
