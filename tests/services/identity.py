"""An OAuth identity provider on loopback, a certificate for loopback, and a check of MSK's tokens."""

import base64
import hashlib
import hmac
import json
import secrets
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote_plus, urlsplit

from tests.services.broker import OAUTH_SCOPE

CLIENT_ID, CLIENT_SECRET = "monitor:1", "hush +/%:é-secret"
"""Both have characters that the Authorization header must escape."""
AWS_KEY_ID, AWS_SECRET = "AKIAMADEUPFORTESTS", "hush-made-up-aws-key"


class TokenServer(ThreadingHTTPServer):
    """Issues unsigned JWTs, whose scope and expiry `SecureBroker` checks. A `with` block stops it."""

    def __init__(self, tls=None):
        """`tls` is the paths of a certificate and its key."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lifetime, self.secret, self.takes_header = 3600, CLIENT_SECRET, True
        self.reply = None
        """If set, every answer is this status, body and header pairs. The body may be an iterator of blocks."""
        self.requests, self.issued = [], []
        # A path of its own keeps a test from getting the cached login of an earlier server at the same port.
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/{secrets.token_hex(4)}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def login(self, **more):
        """Return the settings for `kafka.oauth`."""
        client = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
        return {"token_url": self.url, "scope": OAUTH_SCOPE} | client | more

    def answer(self, form, header):
        self.requests.append(form)
        if self.reply:
            return self.reply
        client = [form.get("client_id"), form.get("client_secret")]
        if header and self.takes_header:
            client = [*map(unquote_plus, base64.b64decode(header.removeprefix("Basic ")).decode().split(":"))]
        if client != [CLIENT_ID, self.secret] or form["grant_type"] != "client_credentials":
            return 401, json.dumps({"error": "invalid_client", "error_description": f"not {client}"}).encode()
        claims = {"sub": "monitor", "scope": form.get("scope"), "exp": time.time() + self.lifetime}
        self.issued.append(token := jwt(claims))
        return 200, json.dumps({"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        status, body, *headers = self.server.answer(form, self.headers["Authorization"])
        with suppress(ConnectionError):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            for block in [body] if isinstance(body, bytes) else body:
                self.wfile.write(block)

    def log_message(self, *_):
        pass


def jwt(claims):
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, claims))
    return "".join(f"{part.decode().rstrip('=')}." for part in parts)


def make_certificate(certificate, key, password=None):
    """Write a self-signed certificate for 127.0.0.1 and its key, and return the two paths."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    lock = ["-passout", f"pass:{password}"] if password else ["-nodes"]
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *lock, *files], check=True, capture_output=True)
    return str(certificate), str(key)


def use_made_up_aws_credentials(monkeypatch, folder):
    """Give AWS's libraries made-up keys, and no other source of credentials."""
    for name in ("PROFILE", "DEFAULT_PROFILE", "SESSION_TOKEN", "SECURITY_TOKEN", "CREDENTIAL_EXPIRATION"):
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    values = {"ACCESS_KEY_ID": AWS_KEY_ID, "SECRET_ACCESS_KEY": AWS_SECRET, "DEFAULT_REGION": "eu-west-1"}
    values |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": folder / "no", "SHARED_CREDENTIALS_FILE": folder / "no"}
    for name, value in values.items():
        monkeypatch.setenv(f"AWS_{name}", str(value))


def verify_msk_token(token, region):
    """Compute the token's Signature Version 4 anew, without AWS's libraries. Return its query's parameters."""
    url = urlsplit(base64.urlsafe_b64decode(token + "==").decode())
    query = dict(parse_qsl(url.query))
    signed = sorted(pair for pair in query.items() if pair[0] not in ("X-Amz-Signature", "User-Agent"))
    parameters = "&".join(f"{name}={quote(value, safe='')}" for name, value in signed)
    request = ["GET", "/", parameters, f"host:kafka.{region}.amazonaws.com", "", "host", hashlib.sha256().hexdigest()]
    scope = [query["X-Amz-Date"][:8], region, "kafka-cluster", "aws4_request"]
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    key = f"AWS4{AWS_SECRET}".encode()
    for part in [*scope, "\n".join(["AWS4-HMAC-SHA256", query["X-Amz-Date"], "/".join(scope), digest])]:
        key = hmac.digest(key, part.encode(), "sha256")
    assert query["X-Amz-Signature"] == key.hex()
    assert (query["Action"], query["X-Amz-Credential"]) == ("kafka-cluster:Connect", "/".join([AWS_KEY_ID, *scope]))
    return query
