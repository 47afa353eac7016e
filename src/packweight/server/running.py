"""Runs the app with uvicorn until a signal ends it."""

import asyncio
import signal
import socket
from collections.abc import Callable

import uvicorn

from packweight.server.access import Access
from packweight.server.app import Service, build_app

_SECONDS_TO_FINISH = 5


class Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access) -> None:
        app, longest = build_app(service, access), 3 * _SECONDS_TO_FINISH
        config = uvicorn.Config(
            app, log_level="warning", lifespan="off", ws="none", proxy_headers=False, timeout_graceful_shutdown=longest
        )
        super().__init__(config)
        self._scheduler = service.scheduler

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Answers that do not finish in time end with an error that their clients can read."""
        if self._scheduler:
            loop = asyncio.get_running_loop()
            loop.call_later(_SECONDS_TO_FINISH, loop.run_in_executor, None, self._scheduler.stop)
        await super().shutdown(sockets)


def run(service: Service, access: Access, listener: socket.socket, announce: Callable[[], None]) -> None:
    server = Server(service, access)
    # uvicorn raises a signal again when it is done. By then nothing is left to do, and the status is 0.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    announce()
    server.run([listener])
