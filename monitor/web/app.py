"""The routes."""

from dataclasses import asdict
from typing import Any, cast

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from monitor.cluster.worker import Worker
from monitor.config.secrets import SEEN
from monitor.daemon.service import Service
from monitor.daemon.tasks import Unavailable
from monitor.errors import UserError
from monitor.sources.headers import Headers
from monitor.times import iso
from monitor.version import VERSION
from monitor.web.access import Guard, may_read
from monitor.web.baseline import BaselineRoute
from monitor.web.history import History
from monitor.web.intake import Intake
from monitor.web.page import PageRoutes
from monitor.web.quotes import readable_report
from monitor.web.reading import refuse_repeated_parameters
from monitor.web.refusals import Refusal, Refusals
from monitor.web.relay import Relay
from monitor.web.silences import SilenceRoutes


def create_app(service: Service | Worker) -> FastAPI:
    refusals = Refusals()
    app, intake = _new_app(refusals), Intake(service)
    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.add_middleware(Guard, service=service, refusals=refusals)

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
