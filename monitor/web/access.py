"""Who may read and change what."""

import base64
import ipaddress
import logging
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from monitor.cluster.worker import Worker
from monitor.config.settings import Settings
from monitor.daemon.service import Service
from monitor.web.refusals import Refusal, Refusals

log = logging.getLogger(__name__)

PROBES = ("/-/healthy", "/-/ready")
_READING = ("GET", "HEAD")
_SEND_IT = "Send the daemon's token: Authorization: Bearer ..."


class Guard:
    """Stands before all routes, so that a new one is guarded without asking to be."""

    def __init__(self, app: ASGIApp, service: Service | Worker, refusals: Refusals) -> None:
        self._app, self._service, self._refusals = app, service, refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (self._refusals.answer(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        settings, headers = self._service.settings, Headers(scope=scope)
        if scope.get("method") not in _READING:
            # Never by password: a browser that has it would send it with a form on any other site.
            allowed = _has_token(settings, headers, or_password=False)
            return None if allowed else Refusal("no_token", _SEND_IT, {"WWW-Authenticate": "Bearer"})
        if scope["path"] in PROBES or may_read(settings, headers):
            return None
        challenge = {"WWW-Authenticate": 'Basic realm="model-monitor", charset="UTF-8"'}
        return Refusal("no_token", f"{_SEND_IT} In a browser it is the password, with any user name.", challenge)


def may_read(settings: Settings, headers: Headers) -> bool:
    return settings.token_guards == "changes" or _has_token(settings, headers, or_password=True)


def _has_token(settings: Settings, headers: Headers, or_password: bool) -> bool:
    if not settings.token:
        return True
    scheme, _, text = headers.get("authorization", "").encode("latin-1").partition(b" ")
    given = text.strip() if scheme.lower() == b"bearer" else b""
    if or_password and scheme.lower() == b"basic":
        with suppress(ValueError):
            given = base64.b64decode(text).partition(b":")[2]
    return secrets.compare_digest(given, settings.token.get_secret_value().encode())


def warn_if_open(settings: Settings) -> None:
    if not settings.token and not _is_loopback(settings.listen.host):
        log.warning(
            "`listen` is %s and there is no `token`: whoever can reach it can send events, silence alerts and read "
            "rejected events. Set `token`",
            settings.listen,
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
