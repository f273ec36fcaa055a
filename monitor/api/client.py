"""Calls a running daemon's routes for the commands. A serving process uses `monitor.Client` instead."""

import json
import re
from typing import Any

import requests
from requests import Response

from monitor.core.errors import Unreachable, UserError

TIMEOUT_SECONDS = 60
_TOKEN_REMEDY = "Give the daemon's token with --token, or in MONITOR_TOKEN."


class TooMuchAtOnce(UserError):
    """The daemon refused a whole request as too large. It may accept the same events in several smaller requests."""


_ERRORS: dict[int, type[UserError]] = {408: Unreachable, 413: TooMuchAtOnce, 429: Unreachable}


class DaemonClient:
    """Makes blocking requests, and raises UserError with a remedy for any failure."""

    def __init__(self, url: str, token: str | None = None, timeout_seconds: int = TIMEOUT_SECONDS) -> None:
        self._timeout = timeout_seconds
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.address = re.sub("(?s)://.*@", "://", self._url)
        """The URL without its user and password, which is safe to show."""
        # A token that was read from a file often ends in a newline.
        token = (token or "").strip()
        if re.search(r"[\x00-\x1f\ud800-\udfff]", token):
            raise UserError("--token or MONITOR_TOKEN should be one line of text.")
        self._headers = {"Authorization": f"Bearer {token}".encode()} if token else {}

    def get(self, route: str) -> Any:
        return self._call("GET", route, {})

    def post(self, route: str, body: object) -> Any:
        return self._call("POST", route, {"Content-Type": "application/json"}, data=json.dumps(body).encode())

    def delete(self, route: str) -> Any:
        return self._call("DELETE", route, {})

    def post_lines(self, route: str, lines: bytes) -> Any:
        """Posts events as JSON lines, and returns the decoded answer."""
        return self._call("POST", route, {"Content-Type": "application/x-ndjson"}, data=lines)

    def page(self, route: str) -> str:
        """Returns a route's HTML."""
        reply = self._request("GET", route, {})
        if not reply.ok or "text/html" not in reply.headers.get("Content-Type", ""):
            raise UserError(f"{self.address}{route} answered {reply.status_code} instead of the page. Is --url right?")
        return reply.text

    def download(self, route: str) -> Response:
        """Returns a good reply of any type."""
        if not (reply := self._request("GET", route, {})).ok:
            self._decoded(route, reply)
        return reply

    def _call(self, method: str, route: str, headers: dict[str, str], data: bytes | None = None) -> Any:
        return self._decoded(route, self._request(method, route, headers, data))

    def _decoded(self, route: str, reply: Response) -> Any:
        url = self.address + route.partition("?")[0]
        # The status alone says what kind of error it is, since a proxy may answer in place of the daemon.
        error = Unreachable if reply.status_code >= 500 else _ERRORS.get(reply.status_code, UserError)
        try:
            answer = reply.json()
        except requests.JSONDecodeError:
            raise error(f"{url} did not answer with the daemon's JSON. Is --url right?") from None
        if not reply.ok:
            detail = answer.get("detail", answer) if isinstance(answer, dict) else answer
            detail = _TOKEN_REMEDY if reply.status_code == 401 else detail
            raise error(f"{url} answered {reply.status_code}: {detail}")
        return answer

    def _request(self, method: str, route: str, headers: dict[str, str], data: bytes | None = None) -> Response:
        url = self._url + route
        try:
            reply = requests.request(method, url, headers=self._headers | headers, timeout=self._timeout, data=data)
        except (requests.RequestException, ValueError) as error:
            is_lasting = isinstance(error, ValueError | requests.exceptions.SSLError)
            message = f"Cannot reach {self.address} ({type(error).__name__}). Is the daemon running?"
            raise (UserError if is_lasting else Unreachable)(message) from None
        if reply.request.method != method:
            raise UserError(
                f"{self.address} answered with a redirect that turns the request into a GET, so nothing was "
                "changed. Set --url to the redirect's target, such as the https address."
            )
        return reply
