"""A stand-in for Confluent's Schema Registry, and its wire format."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def framed(schema_id, body):
    return b"\0" + schema_id.to_bytes(4, signed=True) + body


def zigzag(number):
    """Encode a number as an Avro long."""
    rest, encoded = number << 1 ^ number >> 63, b""
    while rest > 0x7F:
        rest, encoded = rest >> 7, encoded + bytes([rest & 0x7F | 0x80])
    return encoded + bytes([rest])


class StandIn(ThreadingHTTPServer):
    """Serves `routes`. Each maps to a registry entry, or to a tuple of a status, a body and header pairs."""

    def __init__(self, routes):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.routes, self.soft_deleted = dict(routes), {}
        self.asked, self.is_down = [], False
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, path):
        route, _, query = path.partition("?")
        known = self.routes | (self.soft_deleted if "deleted=true" in query.split("&") else {})
        if self.is_down:
            return 503, b"<html>"
        if route in known:
            return (200, json.dumps(known[route]).encode()) if isinstance(known[route], dict) else known[route]
        # An id that is no signed 32-bit number matches no route, and gets the web framework's own 404.
        is_id = (found := re.fullmatch(r"/schemas/ids/(-?\d+)", route)) and int(found[1]) < 2**31
        code = 40403 if is_id else 40402 if route.startswith("/subjects/") else 404
        return 404, json.dumps({"error_code": code, "message": "Not found"}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, body, *headers = self.server.answer(self.path)
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass
