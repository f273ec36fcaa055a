import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.services.fixtures import require
from tests.system.deploy import tools


class StandIn(BaseHTTPRequestHandler):
    """Serves as both the daemon's `/metrics` and a webhook, so that the deployment is tested without the daemon."""

    def do_GET(self):
        self.send_response(200 if self.server.exposition is not None else 503)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write((self.server.exposition or "").encode())

    def do_POST(self):
        self.server.notifications.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in():
    """Serves `.exposition` at `.url`, or 503 while that is None, and keeps what is posted in `.notifications`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.exposition = ""
        server.notifications = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def kustomize():
    return require(tools.kustomize)


@pytest.fixture(scope="session")
def systemd_analyze():
    return require(tools.systemd_analyze)
