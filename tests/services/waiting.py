"""Waits for a condition instead of a fixed time, and chooses free ports."""

import os
import random
import socket
import time
from contextlib import suppress

POLL_SECONDS = 0.1
MAX_WORKERS = 16

# These ports lie below the range for outgoing connections. Each pytest-xdist worker has its own share of them.
_own_ports = range(10_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]), 32_000, MAX_WORKERS)
_unused_ports = random.SystemRandom().sample(_own_ports, len(_own_ports))


def wait_for(condition, what: str, timeout: float = 60):
    """Call `condition` until it returns something truthy, and return that. Its exceptions propagate."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}; the last answer was {value!r}")
        time.sleep(POLL_SECONDS)
    return value


def free_port() -> int:
    """Return a free loopback port. No port is returned twice, since the first caller may not have bound it yet."""
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := _unused_ports.pop()))
            return port
