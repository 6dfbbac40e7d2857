"""One of the processes of `paceline serve --workers N`. It answers with the models that its supervisor sends."""

import gc
import json
import logging
import os
import signal
import socket
import sys
import threading
import weakref
from pathlib import Path

from paceline.errors import PacelineError
from paceline.machine import keep_freed_memory
from paceline.serving import prometheus, shared_model
from paceline.serving.access import Access
from paceline.serving.connections import ConnectionCounts
from paceline.serving.predictor import Predictor
from paceline.serving.served import ServedModel
from paceline.serving.server import LOG_FORMAT, HttpServer
from paceline.serving.supervisor import shared_counts

_ORDER_BYTES, _LOOK_SECONDS = 1 << 16, 1.0


class _SentModels:
    """A `ModelSource`."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self.served = self._receive()

    def follow(self) -> None:
        """Swap in each model that comes. Stop this process if that fails, or if the supervisor has gone."""
        retired = weakref.WeakSet[Predictor]()
        try:
            self._channel.send(b"loaded")
            while True:
                try:
                    retired.add(self._swap())
                except TimeoutError:
                    if retired:  # A kept traceback can hold a model in a cycle, and with it its disk space.
                        gc.collect()
                        retired.clear()
        except (EOFError, ConnectionError):
            pass
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def _swap(self) -> Predictor:
        old, self.served = self.served, self._receive()
        self._channel.send(b"loaded")
        return old.answerer

    def _receive(self) -> ServedModel:
        _, descriptors, _, _ = socket.recv_fds(self._channel, 16, 1)
        if not descriptors:
            raise EOFError
        try:
            return shared_model.mapped(descriptors[0])
        finally:
            os.close(descriptors[0])


def main(channel: socket.socket) -> None:
    keep_freed_memory()
    gc.set_threshold(100_000)  # As in the command itself.
    logging.basicConfig(format=LOG_FORMAT)
    channel.settimeout(60)  # The orders and the first model are sent as this process starts.
    orders, source = json.loads(channel.recv(_ORDER_BYTES)), _SentModels(channel)
    channel.settimeout(_LOOK_SECONDS)
    listener, folder = socket.socket(fileno=orders["listener"]), Path(orders["folder"])
    counts = ConnectionCounts(shared_counts(folder), orders["index"])
    server = HttpServer(listener, Access(*orders["access"]), source, prometheus.shared_metrics(folder), counts)
    server.answer(threading.Thread(target=source.follow, name="models", daemon=True).start)


if __name__ == "__main__":
    try:
        main(socket.socket(fileno=int(sys.argv[1])))
    except PacelineError as error:
        sys.exit(f"Error: {error}")
