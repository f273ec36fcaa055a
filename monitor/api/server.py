"""Runs the HTTP server on a thread of its own, which leaves signals to the main thread."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from monitor.api.app import create_app
from monitor.config.base import Address
from monitor.core.errors import UserError
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.service import Service

IDLE_SECONDS = 20
SHUTDOWN_SECONDS = 10


class TimedConnection(H11Protocol):
    """Closes a connection that sends no complete request headers, or stops reading a response, for IDLE_SECONDS.

    Uvicorn's own timeout starts only after a response, and a single byte cancels it. The time for a request's body is
    limited by the routes, and not here.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_stalled, self.transport.get_write_buffer_size())

    def _close_if_stalled(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_handling = self.cycle is not None and not self.cycle.response_complete
        if unsent != unsent_before or (is_handling and not unsent):
            self._start_timer()
        else:
            self.transport.abort()


def _listen(address: Address, setting: str) -> socket.socket:
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {address}: {error.strerror}. Choose another `{setting}` address.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serving(service: Service | Worker) -> Iterator[Address]:
    """Serves the routes during the block, and yields the bound address. With port 0, the system chooses the port."""
    address, for_logger = service.settings.listen, service.settings.kserve_listen
    with ExitStack() as opened:
        listeners = [opened.enter_context(_listen(address, "listen"))]
        if for_logger:
            listeners.append(_listen(for_logger, "kserve_listen"))
        opened.pop_all()
    options = uvicorn.Config(
        create_app(service),
        http=TimedConnection,
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(options)
    bound = Address(address.host, listeners[0].getsockname()[1])
    thread = threading.Thread(target=server.run, args=(listeners,), name="http")
    thread.start()
    try:
        yield bound
    finally:
        server.should_exit = True
        thread.join()
