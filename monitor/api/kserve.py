"""Takes the events of KServe's inference logger, which sends no token and never sends an event again.

`kserve_listen` opens a second port that needs no token. That port takes nothing but the logger's events, hands them
only to the models with `format: kserve`, and answers with nothing but a status.
"""

from collections import Counter
from collections.abc import Mapping

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from monitor.api.intake import Intake, is_from_logger
from monitor.api.requests import STATUSES, Refusal, RefusalCounter, error_response
from monitor.config.settings import Settings
from monitor.export.prometheus.series import Family, Series, expose
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service

ROUTE = "/v1/predictions"
REFUSED = Family("kserve_refusals", "Events of KServe's logger that got an error, and so are lost", "counter")
_USUAL_CODES = sorted({*STATUSES.values(), 404, 500, 503})


class LostEvents:
    """Counts the logger's events that were answered with an error, by status code, on either port."""

    def __init__(self) -> None:
        self.counts = Counter[int]()

    def expose(self, settings: Settings) -> bytes:
        counts: Mapping[int, int] = dict(self.counts)
        if not counts and not settings.reads_kserve:
            return b""
        codes = sorted({*_USUAL_CODES, *counts})
        return expose(Series(REFUSED, {"code": str(code)}, counts.get(code, 0)) for code in codes)


class LoggerGate:
    """Middleware that answers every request to the logger's port itself, so that none reaches another route."""

    def __init__(
        self, app: ASGIApp, service: Service | Worker, intake: Intake, refusals: RefusalCounter, lost: LostEvents
    ) -> None:
        self._app, self._service, self._intake, self._refusals, self._lost = app, service, intake, refusals, lost
        self._port = service.settings.kserve_listen and service.settings.kserve_listen.port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # `server` is the socket's own address, which no header can change.
        app = self._answer if self._port and scope["server"][1] == self._port else self._app
        if not is_from_logger(Headers(scope=scope)):
            return await app(scope, receive, send)
        status = 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, note_status)
        finally:
            if status != 200:
                self._lost.counts[status] += 1

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._response(Request(scope, receive)))(scope, receive, send)

    async def _response(self, request: Request) -> Response:
        if (request.method, request.scope["path"], request.scope["query_string"]) != ("POST", ROUTE, b""):
            return error_response(ROUTE, 404, f"This port accepts only KServe's logger, at POST {ROUTE}.")
        try:
            # A browser names its page in every POST, also after DNS rebinding.
            if "origin" in request.headers:
                raise Refusal("foreign_origin", "No web page may call this port.")
            if not is_from_logger(request.headers):
                raise Refusal("wrong_type", "This port accepts only requests with the Ce-Type of KServe's logger.")
            if not self._service.settings.reads_kserve:
                raise Refusal("wrong_type", "No model has `predictions: {format: kserve}`.")
            await self._intake.take(request, "prediction", is_logged=True)
        except Refusal as refusal:
            return self._refusals.answer(refusal, ROUTE)
        except Unavailable:
            return error_response(ROUTE, 503, "The daemon cannot store events. Its /-/ready says why.")
        # The usual answer would tell anyone which models and ids exist.
        return Response()
