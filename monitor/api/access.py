"""Decides which HTTP requests may read aggregates, read the contents of events, or change something.

Besides checking the token, this module keeps web pages out. A page in a user's browser can reach the daemon in two
ways. A cross-origin request names the page in `Origin`. A page that has pointed its own host name at the daemon's
address (DNS rebinding) sends that name in `Host`.
"""

import base64
import ipaddress
import logging
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from monitor.api.requests import QUERY_API, Refusal, RefusalCounter
from monitor.config.settings import Settings
from monitor.report.schema import Report
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.service import Service

log = logging.getLogger(__name__)

PROBES = ("/-/healthy", "/-/ready")
"""The health checks, which anyone may call."""
AGGREGATE_ROUTES = ("/v1/report", "/v1/history", "/v1/silences")
"""Every other route under /v1/ is assumed to return the contents of events, so a new route starts protected."""
_READ_METHODS = ("GET", "HEAD")
_READS_BY_POST = tuple(QUERY_API + name for name in ("query", "query_range", "series", "labels"))
"""Prometheus's clients post their queries as forms."""
_TOKEN_REMEDY = "Send the daemon's token: Authorization: Bearer ..."
_URL_REMEDY = "If people open the daemon at that address, set `url` to it."


def redact_report(report: Report, service: Service, headers: Headers) -> Report:
    """Hides slices, examples and the contents of rejected reference rows from a request that may not read events.

    Returns `report` itself if there is nothing to hide, so that the caller can reuse its encoded form.
    """
    if may_read_events(service.settings, headers):
        return report
    if any(alert["slices"] or alert["examples"] for alert in report["alerts"]):
        report = {**report, "alerts": [{**alert, "slices": [], "examples": []} for alert in report["alerts"]]}
    files = (file for by_version in service.writer.state.references.values() for file in by_version.values())
    notes = report["notes"]
    for reject in {file.rejects[0].detail: file.rejects[0] for file in files if file.rejects}.values():
        notes = [note.replace(reject.detail, f"{reject.reason} (its contents are withheld)") for note in notes]
    return report if notes == report["notes"] else {**report, "notes": notes}


class AccessControl:
    """Middleware that checks each request's origin, host and token before any route runs."""

    def __init__(self, app: ASGIApp, service: Service | Worker, refusals: RefusalCounter) -> None:
        self._app, self._service, self._refusals = app, service, refusals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (self._refusals.answer(refusal, scope["path"]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        settings, headers, path = self._service.settings, Headers(scope=scope), scope["path"]
        if "origin" in headers and not _is_own_origin(settings, headers):
            return Refusal("foreign_origin", f"Pages at {headers['origin']!r} may not call the daemon. {_URL_REMEDY}")
        if scope.get("method") not in _READ_METHODS and path not in _READS_BY_POST:
            # A change never accepts Basic auth, which a browser would also send with a form on any other site.
            if settings.token and not _has_token(settings, headers, allow_basic=False):
                return Refusal("no_token", _TOKEN_REMEDY, {"WWW-Authenticate": "Bearer"})
            return None
        is_aggregate = not path.startswith("/v1/") or path.rstrip("/") in AGGREGATE_ROUTES
        if path in PROBES or (may_read if is_aggregate else may_read_events)(settings, headers):
            return None
        if not settings.token:
            return Refusal("unknown_host", f"{path} is not served to the host {headers.get('host')!r}. {_URL_REMEDY}")
        challenge = {"WWW-Authenticate": 'Basic realm="model-monitor", charset="UTF-8"'}
        return Refusal("no_token", f"{_TOKEN_REMEDY} In a browser it is the password, with any user name.", challenge)


def may_read(settings: Settings, headers: Headers) -> bool:
    """Whether the request may read metrics and other aggregates."""
    return settings.token_guards == "changes" or _has_token(settings, headers, allow_basic=True)


def may_read_events(settings: Settings, headers: Headers) -> bool:
    """Whether the request may read the contents of single events."""
    return _has_token(settings, headers, allow_basic=True) if settings.token else _is_own_host(settings, headers)


def _is_own_origin(settings: Settings, headers: Headers) -> bool:
    origin, public = headers["origin"], urlsplit(settings.url or "")
    # A proxy may have replaced `Host`, so the origin of `url` is accepted whatever `Host` says.
    if settings.url and origin == f"{public.scheme}://{public.netloc}":
        return True
    is_same_origin = origin.partition("://")[2] == headers.get("host")
    return is_same_origin and (_is_own_host(settings, headers) or _has_token(settings, headers, allow_basic=True))


def _is_own_host(settings: Settings, headers: Headers) -> bool:
    """Whether `Host` is a name that nobody else can point at the daemon. The port is ignored: it may be mapped."""
    with suppress(ValueError):
        host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
        names = "localhost", settings.listen.host.lower(), urlsplit(settings.url or "").hostname
        return host in names or bool(ipaddress.ip_address(host))
    return False


def _has_token(settings: Settings, headers: Headers, allow_basic: bool) -> bool:
    """Whether the request has the token: as a bearer token or, with `allow_basic`, as the password of Basic auth."""
    if not settings.token:
        return False
    scheme, _, text = headers.get("authorization", "").encode("latin-1").partition(b" ")
    given = text.strip() if scheme.lower() == b"bearer" else b""
    if allow_basic and scheme.lower() == b"basic":
        with suppress(ValueError):
            given = base64.b64decode(text).partition(b":")[2]
    return secrets.compare_digest(given, settings.token.get_secret_value().encode())


def warn_if_open(settings: Settings) -> None:
    """Logs a warning if the daemon listens beyond loopback without a token."""
    if settings.is_open:
        log.warning(
            "`listen` is %s and there is no `token`: anyone who can reach this address can send events, silence "
            "alerts and read rejected events. Rows are stored only for models that set `rows`. Set `token`",
            settings.listen,
        )
