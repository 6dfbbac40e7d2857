"""Telling the other ranks that the coordinator will not start. They would otherwise wait, and hold their machines."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.process import described
from paceline.config.schema import Settings
from paceline.errors import PacelineError
from paceline.signals import asked_to_stop
from paceline.transport.message import Message
from paceline.transport.sockets import LOOK_SECONDS, Listener, Network

_TELLING_SECONDS = 30.0  # A launcher starts its ranks together, so one that is later than this is probably gone.
_DELIVERY_MILLISECONDS = 2000


@contextmanager
def failure_shared(coordinator: LaunchConfig, ranks: int, notify: Callable[[str], None]) -> Iterator[None]:
    """If the block raises, answer `ranks` others with that error, at the address where they expect the coordinator."""
    try:
        yield
    except Exception as error:
        with suppress(PacelineError):  # The address may be taken, perhaps by the very job that this one clashes with.
            _tell(coordinator, ranks, Message("not started", described(error)), notify)
        raise


def _tell(coordinator: LaunchConfig, ranks: int, ending: Message, notify: Callable[[str], None]) -> None:
    timeout_s = min(_TELLING_SECONDS, coordinator.typed.get("start_timeout", Settings.start_timeout))
    deadline, told = time.monotonic() + timeout_s, set[bytes]()
    # torchrun stops this rank as soon as another has ended, and that must not hide the error.
    with (
        asked_to_stop(math.inf) as stopping,
        Network(coordinator.token, timeout_s, None, coordinator.secret) as network,
    ):
        listener = Listener(network, coordinator.listen)
        notify(f"The job cannot start. The other ranks are being told why, for at most {timeout_s:g} seconds.")
        while len(told) < ranks and time.monotonic() < deadline and not stopping():
            if (arrival := listener.receive(LOOK_SECONDS)) and arrival[1].kind == "hello":
                listener.offer(arrival[0], ending)
                told.add(arrival[0])
        listener.socket.close(_DELIVERY_MILLISECONDS)
