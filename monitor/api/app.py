"""Builds the FastAPI application, and lists every route of the daemon.

Any process takes events, and answers for its own metrics and health. The *state routes*, such as the report and the
silences, need the models' state. In a cluster only the evaluator has that state, so the other workers relay those
routes to it.
"""

from dataclasses import asdict
from typing import Any, cast

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from monitor.api.access import AccessControl, may_read, redact_report
from monitor.api.baseline import BaselineRoute
from monitor.api.forget import ForgetRoute
from monitor.api.history import HistoryRoute
from monitor.api.intake import Intake, is_from_logger
from monitor.api.kserve import LoggerGate, LostEvents
from monitor.api.page import PageRoutes
from monitor.api.query_api import QueryRoutes
from monitor.api.relay import Relay
from monitor.api.requests import (
    GZIP_HEADERS,
    Refusal,
    RefusalCounter,
    accepts_gzip,
    error_response,
    refuse_repeated_parameters,
)
from monitor.api.rows import RowRoutes
from monitor.api.silences import SilenceRoutes
from monitor.checks.config_files import consequence
from monitor.config.secrets import KNOWN_SECRETS
from monitor.core.errors import UserError
from monitor.core.times import iso
from monitor.core.version import VERSION
from monitor.export.page.runbook import runbook_page
from monitor.ingest.files.headers import Headers
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service


def create_app(service: Service | Worker) -> FastAPI:
    """Returns the application of a single daemon, or of a cluster's worker."""
    refusals, lost = RefusalCounter(), LostEvents()
    app, intake = _new_app(refusals), Intake(service)
    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.add_middleware(AccessControl, service=service, refusals=refusals)
    app.add_middleware(LoggerGate, service=service, intake=intake, refusals=refusals, lost=lost)

    @app.get("/metrics")
    def metrics(request: Request) -> Response:
        scrape = service.metrics() + refusals.expose() + lost.expose(service.settings)
        if accepts_gzip(request):
            return Response(scrape.gzipped(), media_type=CONTENT_TYPE_PLAIN_0_0_4, headers=GZIP_HEADERS)
        return Response(scrape.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    app.get("/runbook", response_class=HTMLResponse)(runbook_page)

    @app.get("/-/columns", include_in_schema=False)
    def columns() -> Response:
        return Response(
            msgspec.json.encode(Headers.for_models(service.settings.models.values())), media_type="application/json"
        )

    @app.post("/v1/predictions")
    async def predictions(request: Request) -> dict[str, Any]:
        is_logged = is_from_logger(request.headers) and service.settings.reads_kserve
        return await intake.take(request, "prediction", is_logged)

    @app.post("/v1/outcomes")
    async def outcomes(request: Request) -> dict[str, Any]:
        return await intake.take(request, "outcome")

    def probe_response(request: Request, problem: str | None) -> Response:
        if problem and not may_read(service.settings, request.headers):
            problem = "Not OK. Send the daemon's token to see why"
        return PlainTextResponse(f"{KNOWN_SECRETS.hide(problem or 'OK')}\n", 503 if problem else 200)

    @app.get("/-/healthy")
    async def healthy(request: Request) -> Response:
        return probe_response(request, service.why_not_healthy)

    @app.get("/-/ready")
    async def ready(request: Request) -> Response:
        return probe_response(request, service.why_not_ready)

    @app.post("/-/token", include_in_schema=False)
    async def token() -> dict[str, Any]:
        """Changes nothing. It passes the access control of a change, so that the page can try a token."""
        return {}

    @app.post("/-/reload")
    def reload(request: Request) -> Response:
        """Answers 200 if the main file was applied. The body is `OK`, or lists the included files that were not."""
        service.reload()
        if wrong := service.settings.files.wrong:
            errors = "".join(f"\n{consequence(file)}\n{file.error}\n" for file in wrong)
            return PlainTextResponse(KNOWN_SECRETS.hide(f"Reloaded, apart from these files.\n{errors}"))
        return probe_response(request, None)

    if isinstance(service, Service):
        return _add_state_routes(app, service)
    app.router.default = Relay(service, lambda evaluator: _add_state_routes(_new_app(refusals), evaluator))
    return app


def _new_app(refusals: RefusalCounter) -> FastAPI:
    """Returns an application without routes, which turns the daemon's errors into status codes."""

    async def refuse(request: Request, refusal: Exception) -> Response:
        return refusals.answer(cast(Refusal, refusal), request.scope["path"])

    async def fail(request: Request, error: Exception) -> Response:
        status = 400 if isinstance(error, UserError) else 503
        return error_response(request.scope["path"], status, KNOWN_SECRETS.hide(str(error)))

    # The interactive documentation pages are turned off, because they load their scripts from the internet.
    checks = [Depends(refuse_repeated_parameters)]
    app = FastAPI(title="model-monitor", version=VERSION, docs_url=None, redoc_url=None, dependencies=checks)
    app.add_exception_handler(Refusal, refuse)
    app.add_exception_handler(UserError, fail)
    app.add_exception_handler(Unavailable, fail)
    return app


def _add_state_routes(app: FastAPI, service: Service) -> FastAPI:
    """Adds the routes that only a single daemon or a cluster's evaluator can answer."""
    rows = RowRoutes(service)
    page = PageRoutes(service, rows)
    fresh = [Depends(service.writer.freshness.wait)]
    app.get("/", response_class=HTMLResponse, dependencies=fresh)(page.live)
    app.get("/report.html", response_class=HTMLResponse, dependencies=fresh)(page.file)
    app.get("/-/drilldown", include_in_schema=False, dependencies=fresh)(page.drilldown)
    app.get("/assets/{name}", include_in_schema=False)(page.asset)

    @app.get("/v1/report", dependencies=fresh)
    def report(request: Request) -> Response:
        snapshot = service.snapshot
        redacted = redact_report(snapshot.report, service, request.headers)
        body = snapshot.report_json if redacted is snapshot.report else msgspec.json.encode(redacted)
        return Response(body, media_type="application/json")

    @app.get("/v1/rejects", dependencies=fresh)
    def rejects() -> dict[str, Any]:
        newest_first = reversed(service.snapshot.rejects)
        return {"rejects": [{"time": entry.time and iso(entry.time), **asdict(entry.reject)} for entry in newest_first]}

    app.get("/v1/history")(HistoryRoute(service.writer).answer)
    QueryRoutes(service).add_to(app)

    app.get("/v1/rows")(rows.rows)
    app.get("/v1/slice")(rows.slice)

    baseline = BaselineRoute(service.writer)
    app.post("/v1/baseline/reset")(baseline.reset)
    app.post("/v1/baseline/undo")(baseline.undo)

    app.post("/v1/forget")(ForgetRoute(service.writer).answer)

    silences = SilenceRoutes(service.writer)
    app.get("/v1/silences")(silences.list_active)
    app.post("/v1/silences")(silences.add)
    app.delete("/v1/silences/{identity}")(silences.remove)

    return app
