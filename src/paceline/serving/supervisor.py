"""Keeping several worker processes answering on one socket. This process loads each model, and hands it to them."""

import json
import logging
import math
import mmap
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, NoReturn

from paceline.errors import PacelineError
from paceline.machine import child_environment
from paceline.serving import prometheus, shared_model
from paceline.serving.access import Access
from paceline.serving.served import ServedModel
from paceline.serving.server import LAST_REQUESTS_SECONDS
from paceline.serving.stored import StoredModel
from paceline.signals import signals_held
from paceline.temporary import scratch_folder

_COUNTS = "connections"
_LOOK_SECONDS, _RESTART_SECONDS, _LOAD_SECONDS, _EXIT_SECONDS = 0.1, 1.0, 600.0, 4.0
_ABSENT = 2**31 - 1  # The count of a worker that is not answering, so that no other leaves connections to it.
_IN_MEMORY = "/dev/shm"  # Metrics are written for each request, which must never wait for a disk.

log = logging.getLogger(__name__)


def shared_counts(folder: Path) -> memoryview:
    """Return each worker's count of connections."""
    with (folder / _COUNTS).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("i")


class _WorkerProcess:
    """It is sent its orders, and then the file of each model. It replies when it has loaded one."""

    def __init__(self, listener: socket.socket, orders: dict[str, object]) -> None:
        self.channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.channel.setblocking(False)
        with theirs:
            self.channel.send(json.dumps(orders | {"listener": listener.fileno()}).encode())
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "paceline.serving.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=child_environment(),
                pass_fds=(theirs.fileno(), listener.fileno()),
                process_group=0,  # Ctrl-C reaches only the supervisor, which stops the workers in order.
            )
        self._sent: IO[bytes] | None = None
        self._due, self.is_ready = math.inf, False

    def keep_up(self, file: IO[bytes]) -> None:
        with suppress(OSError):  # It has not replied yet, or has ended.
            if self.channel.recv(16):
                self._due, self.is_ready = math.inf, True
        if time.monotonic() > self._due:
            log.warning("Warning: process %s did not load the model in %g seconds.", self.process.pid, _LOAD_SECONDS)
            self._due = math.inf
            self.process.kill()
        elif self._sent is not file and self._due == math.inf:
            with suppress(OSError):
                socket.send_fds(self.channel, [b"model"], [file.fileno()])
                self._sent, self._due = file, time.monotonic() + _LOAD_SECONDS


class ServerSupervisor:
    def __init__(self, listener: socket.socket, access: Access, workers: int, folder: Path) -> None:
        self._listener, self._orders = listener, {"access": access, "folder": str(folder)}
        (folder / _COUNTS).write_bytes(_ABSENT.to_bytes(4, sys.byteorder) * workers)
        self._counts, self.gauges = shared_counts(folder), prometheus.shared_metrics(folder)
        self._workers, self._start_at = dict[int, _WorkerProcess](), dict.fromkeys(range(workers), 0.0)

    def load(self, stored: StoredModel, model: str | None) -> ServedModel:
        """The model is tried here first, so that no worker is sent one that cannot be served."""
        file = shared_model.write(stored, model)
        served = shared_model.mapped(file.fileno())
        self._file = file  # The one before is closed when the last worker has moved on from it.
        return served

    def start(self) -> None:
        while self._start_at or not all(each.is_ready for each in self._workers.values()):
            for ending in self._look():
                raise PacelineError(f"{ending} before it could answer. Check the log above, or lower --workers.")

    def keep_running(self) -> NoReturn:
        while True:
            for ending in self._look():
                log.warning("%s, and is being replaced.", ending)

    def stop(self) -> None:
        self._listener.close()
        processes = [each.process for each in self._workers.values()]
        deadline = time.monotonic() + LAST_REQUESTS_SECONDS + _EXIT_SECONDS
        try:
            for process in processes:
                process.terminate()
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        finally:
            for process in processes:
                process.kill()

    def _look(self) -> list[str]:
        """Start the workers that are due, and send each the newest model. Describe those that have ended."""
        for index in [index for index, at in self._start_at.items() if at <= time.monotonic()]:
            self._start(index)
        endings = []
        for index, worker in list(self._workers.items()):
            if (status := worker.process.poll()) is None:
                worker.keep_up(self._file)
                continue
            self._workers.pop(index).channel.close()
            self._counts[index], self._start_at[index] = _ABSENT, time.monotonic() + _RESTART_SECONDS
            prometheus.forget_process(worker.process.pid)
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            endings.append(f"Worker {index} (process {worker.process.pid}) {how}")
        wait([each.channel for each in self._workers.values()], _LOOK_SECONDS)
        return endings

    def _start(self, index: int) -> None:
        try:
            with signals_held():
                self._workers[index] = _WorkerProcess(self._listener, self._orders | {"index": index})
            del self._start_at[index]
        except OSError as error:
            if not any(each.is_ready for each in self._workers.values()):
                raise
            log.warning("Warning: worker %s cannot be started: %s. It will be tried again.", index, error.strerror)
            self._start_at[index] = time.monotonic() + _RESTART_SECONDS


@contextmanager
def supervising(listener: socket.socket, access: Access, workers: int) -> Iterator[ServerSupervisor]:
    with scratch_folder(_IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None) as folder:
        supervisor = ServerSupervisor(listener, access, workers, folder)
        try:
            yield supervisor
        finally:
            signal.alarm(0)  # The alarm would repeat the interruption, and so cut the last requests off.
            supervisor.stop()
