"""Starting a server: in this process, or in several that this one supervises."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from paceline.mirrors import mirrored
from paceline.serving.access import Access
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.served import ServedModel
from paceline.serving.server import HttpServer
from paceline.serving.stored import StoredModel
from paceline.serving.supervisor import supervising
from paceline.serving.watching import Watcher
from paceline.storage import Location


def serve(
    listener: socket.socket,
    access: Access,
    source: tuple[Location, str | None, Sequence[Location]],
    workers: int,
    announce: Callable[[str, ServedModel], None],
    given: dict[str, str],
) -> None:
    """Answer until a signal comes. Each model that is loaded gets `given`."""

    def load_by(load: Callable[..., ServedModel]) -> Callable[[StoredModel, str | None], ServedModel]:
        return lambda stored, model: load(replace(stored, given=given), model)

    path, checkpoint, bases = source
    access.tls()  # A wrong certificate should not have to wait for the model to load.
    with mirrored() as mirrors:
        refresh = partial(mirrors.of_model, path)
        watch = partial(Watcher, refresh(), checkpoint, [*map(mirrors.of_model, bases)], refresh=refresh)
        if workers == 1:
            watcher = watch(gauges := ServerMetrics(), load=load_by(ServedModel.of))
            server = HttpServer(listener, access, watcher, gauges)
            with watcher.watching():
                server.answer(lambda: announce(access.address(listener), watcher.served))
        else:
            with supervising(listener, access, workers) as supervisor:
                watcher = watch(supervisor.gauges, load=load_by(supervisor.load))
                supervisor.start()
                announce(access.address(listener), watcher.served)
                with watcher.watching():
                    supervisor.keep_running()
