"""The routes."""

from dataclasses import asdict
from typing import Any, cast

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from monitor.api.access import AccessControl, may_read, readable_report
from monitor.api.baseline import BaselineRoute
from monitor.api.history import History
from monitor.api.intake import Intake
from monitor.api.page import PageRoutes
from monitor.api.relay import Relay
from monitor.api.requests import Refusal, Refusals, refuse_repeated_parameters
from monitor.api.silences import SilenceRoutes
from monitor.config.secrets import SEEN
from monitor.core.errors import UserError
from monitor.core.times import iso
from monitor.core.version import VERSION
from monitor.ingest.files.headers import Headers
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service


def create_app(service: Service | Worker) -> FastAPI:
    refusals = Refusals()
    app, intake = _new_app(refusals), Intake(service)
    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.add_middleware(AccessControl, service=service, refusals=refusals)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(service.metrics() + refusals.expose(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/-/columns", include_in_schema=False)
    def columns() -> Response:
        return Response(
            msgspec.json.encode(Headers.of(service.settings.models.values())), media_type="application/json"
        )

    @app.post("/v1/predictions")
    async def predictions(request: Request) -> dict[str, Any]:
        return await intake.take(request, "prediction")

    @app.post("/v1/outcomes")
    async def outcomes(request: Request) -> dict[str, Any]:
        return await intake.take(request, "outcome")

    def verdict(request: Request, problem: str | None) -> Response:
        if problem and not may_read(service.settings, request.headers):
            problem = "Not OK. Send the daemon's token to see why"
        return PlainTextResponse(f"{SEEN.hide(problem or 'OK')}\n", 503 if problem else 200)

    @app.get("/-/healthy")
    async def healthy(request: Request) -> Response:
        return verdict(request, service.why_not_healthy)

    @app.get("/-/ready")
    async def ready(request: Request) -> Response:
        return verdict(request, service.why_not_ready)

    @app.post("/-/reload")
    def reload(request: Request) -> Response:
        service.reload()
        return verdict(request, None)

    if isinstance(service, Service):
        return _add_models_routes(app, service)
    app.router.default = Relay(service, lambda evaluating: _add_models_routes(_new_app(refusals), evaluating))
    return app


def _new_app(refusals: Refusals) -> FastAPI:
    async def refuse(_: Request, refusal: Exception) -> Response:
        return refusals.answer(cast(Refusal, refusal))

    # The interactive documentation pages load their scripts from the internet.
    checks = [Depends(refuse_repeated_parameters)]
    app = FastAPI(title="model-monitor", version=VERSION, docs_url=None, redoc_url=None, dependencies=checks)
    app.add_exception_handler(Refusal, refuse)
    app.add_exception_handler(UserError, lambda _, error: JSONResponse({"detail": SEEN.hide(str(error))}, 400))
    app.add_exception_handler(Unavailable, lambda _, error: JSONResponse({"detail": SEEN.hide(str(error))}, 503))
    return app


def _add_models_routes(app: FastAPI, service: Service) -> FastAPI:
    """Those that in a cluster only the evaluator can answer."""
    page = PageRoutes(service)
    app.get("/", response_class=HTMLResponse)(page.live)
    app.get("/report.html", response_class=HTMLResponse)(page.file)
    app.get("/assets/{name}", include_in_schema=False)(page.asset)

    @app.get("/v1/report")
    def report(request: Request) -> Response:
        snapshot = service.snapshot
        shown = readable_report(snapshot.report, service, request.headers)
        body = snapshot.report_json if shown is snapshot.report else msgspec.json.encode(shown)
        return Response(body, media_type="application/json")

    @app.get("/v1/rejects")
    def rejects() -> dict[str, Any]:
        kept = reversed(service.snapshot.rejects)
        return {"rejects": [{"time": each.time and iso(each.time), **asdict(each.reject)} for each in kept]}

    app.get("/v1/history")(History(service.writer).answer)

    app.post("/v1/baseline/reset")(BaselineRoute(service.writer).reset)

    silences = SilenceRoutes(service.writer)
    app.get("/v1/silences")(silences.show)
    app.post("/v1/silences")(silences.add)
    app.delete("/v1/silences/{identity}")(silences.remove)

    return app
