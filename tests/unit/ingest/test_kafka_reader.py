"""The Kafka reader names the cause of a failed connection, although the client raises a bare timeout."""

import socket
import time
from socketserver import BaseRequestHandler, TCPServer
from threading import Thread

from monitor.config.kafka import KafkaSettings
from monitor.core.times import WallClock
from monitor.ingest.kafka.connection import SourceCheckpoint
from monitor.ingest.kafka.reader import Reader


def failure_at(port):
    settings = KafkaSettings(bootstrap_servers=f"127.0.0.1:{port}", options={"bootstrap_timeout_ms": 1000})
    reader = Reader(settings, {"predictions": "prediction"}, SourceCheckpoint(), WallClock(), lambda: None)
    deadline = time.monotonic() + 20
    while reader.failure is None and time.monotonic() < deadline:
        time.sleep(0.02)
    reader.stop()
    return reader.failure


def test_a_refused_connection_is_named():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        assert "refused" in failure_at(not_listening.getsockname()[1]).lower()


def test_a_broker_that_hangs_up_points_to_the_options():
    class HangUp(BaseRequestHandler):
        def handle(self):
            self.request.recv(1 << 16)

    with TCPServer(("127.0.0.1", 0), HangUp) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        failure = failure_at(server.server_address[1])
        server.shutdown()
    assert "`kafka.options`" in failure
