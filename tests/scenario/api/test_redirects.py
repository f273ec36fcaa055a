"""The commands behind a proxy that redirects, as from http to https."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.running import command


@pytest.mark.parametrize(("status", "is_added"), [(301, False), (308, True)])
def test_a_change_that_a_redirect_turns_into_a_read_is_an_error(start_daemon, status, is_added):
    daemon = start_daemon({"models": ["m"]})

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("Location", daemon.url + self.path)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        done = command("silence", "add", "--for", "1h", "--url", f"127.0.0.1:{proxy.server_port}")
        proxy.shutdown()
    assert len(daemon.get("/v1/silences").json()["silences"]) == is_added
    assert (done.returncode, "redirect" in done.stderr) == ((0, False) if is_added else (2, True)), done.stderr
