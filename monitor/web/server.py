"""Serving the routes from a thread, which leaves signals to the main one."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from monitor.cluster.worker import Worker
from monitor.config.address import Address
from monitor.daemon.service import Service
from monitor.errors import UserError
from monitor.web.app import create_app
from monitor.web.connections import TimedConnection

SHUTDOWN_SECONDS = 10


@contextmanager
def serving(service: Service | Worker) -> Iterator[Address]:
    """Gives the address that was bound, which tells the port where the settings leave that to the system."""
    address = service.settings.listen
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {address}: {error.strerror}. Choose another `listen` address.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    options = uvicorn.Config(
        create_app(service),
        http=TimedConnection,
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(options)
    bound = Address(address.host, listener.getsockname()[1])
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    thread.start()
    try:
        yield bound
    finally:
        server.should_exit = True
        thread.join()
