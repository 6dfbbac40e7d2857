"""Running the application under uvicorn, in this process."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable

import uvicorn

from paceline.serving.access import Access
from paceline.serving.app import App
from paceline.serving.connections import DEADLINES, Acceptor, Awaited, ConnectionCounts
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.served import ModelSource
from paceline.signals import STOP_SIGNALS

LAST_REQUESTS_SECONDS = 10
LOG_FORMAT = "%(asctime)s %(message)s"

# A small request takes the GIL dozens of times, and by default would wait 5 ms each time for a large one's thread.
_SWITCH_SECONDS = 0.0002


class HttpServer(uvicorn.Server):
    """`counts` is given where other processes answer on the same socket."""

    def __init__(
        self,
        listener: socket.socket,
        access: Access,
        source: ModelSource,
        gauges: ServerMetrics,
        counts: ConnectionCounts | None = None,
    ) -> None:
        self._app = App(source, gauges, access.token)
        self.acceptor = Acceptor(listener, access.tls(), gauges, counts or ConnectionCounts([0], 0))
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=int(DEADLINES[Awaited.REQUEST]),
            timeout_graceful_shutdown=LAST_REQUESTS_SECONDS + 2,
        )
        super().__init__(config)
        self._on_ready: Callable[[], None] = lambda: None

    def answer(self, on_ready: Callable[[], None]) -> None:
        """Answer until a signal comes. Requests that are under way are then finished, and it is raised again."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.collect()  # Otherwise a request would wait while all that loading has made is searched.
        # uvicorn handles only these two, and the event loop would swallow what another's handler raises.
        for number in {*STOP_SIGNALS} - {signal.SIGTERM, signal.SIGINT}:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: signal.raise_signal(signal.SIGTERM))
        self._on_ready = on_ready
        self.run()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self.acceptor.start(self.config, self.server_state)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.acceptor.stop()
        asyncio.get_running_loop().call_later(LAST_REQUESTS_SECONDS, self._app.give_up)
        await super().shutdown()
