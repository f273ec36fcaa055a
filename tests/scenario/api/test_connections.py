"""Clients that open a connection and then stall."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.services.waiting import wait_for

HEALTH = b"GET /-/healthy HTTP/1.1\r\nHost: localhost\r\n\r\n"
ESTABLISHED = 1


@pytest.fixture
def daemon(start_inside, monkeypatch):
    monkeypatch.setattr("monitor.api.server.IDLE_SECONDS", 0.5)
    return start_inside({"models": ["m"]})


@pytest.fixture
def connect(daemon):
    with ExitStack() as opened:

        def connect(first=b""):
            client = opened.enter_context(socket.create_connection(daemon.service.settings.listen, timeout=30))
            client.sendall(first)
            return client

        yield connect


def is_open(client):
    return client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == ESTABLISHED


def test_connections_without_a_whole_request_are_closed(daemon, connect):
    answered = connect(HEALTH)
    assert answered.recv(1000).startswith(b"HTTP/1.1 200")
    answered.sendall(b"G")
    clients = [answered, connect(HEALTH[:-2]), *(connect() for _ in range(300))]
    wait_for(lambda: not any(map(is_open, clients)), "the daemon to close them all")
    assert daemon.get("/-/healthy").ok


@pytest.mark.parametrize(
    "start",
    [b"GET / HTTP/1.1\r\nHost: ", b"POST /v1/predictions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n"],
    ids=["headers", "the body of a refused request"],
)
def test_a_byte_now_and_then_keeps_no_connection_open(connect, start):
    client = connect(start)

    def is_closed():
        with suppress(ConnectionError):
            client.sendall(b"a")
        return not is_open(client)

    wait_for(is_closed, "the daemon to close it")


def test_a_client_that_never_reads_its_answers_is_dropped(connect):
    # The answers come to about 20 MB, which is more than the sockets' buffers take.
    client = connect(b"GET /assets/page.css HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000)

    def is_reset():
        with suppress(ConnectionError):
            client.sendall(b"\r\n")
        return not is_open(client)

    wait_for(is_reset, "the daemon to drop it")


def test_a_request_that_the_daemon_is_slow_to_answer_is_not_cut_off(daemon, connect):
    release = threading.Event()
    daemon.service.writer.submit(lambda state: release.wait(150))
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(daemon.post, "/v1/predictions", {"id": 1})
        try:
            for _ in range(2):
                idle = connect()
                wait_for(lambda idle=idle: not is_open(idle), "a whole timeout to pass")
        finally:
            release.set()
        assert reply.result().json()["accepted"] == 1
