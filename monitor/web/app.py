"""The routes."""

import secrets
from dataclasses import asdict
from typing import Annotated, Any

import msgspec
from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from monitor.daemon.health import VERSION
from monitor.daemon.service import Service
from monitor.daemon.writer import Unavailable
from monitor.errors import UserError
from monitor.sources.headers import Headers
from monitor.times import iso
from monitor.web.baseline import BaselineRoute
from monitor.web.history import History
from monitor.web.intake import Intake
from monitor.web.page import PageRoutes
from monitor.web.silences import SilenceRoutes


def create_app(service: Service) -> FastAPI:
    # The interactive documentation pages load their scripts from the internet.
    app = FastAPI(title="model-monitor", version=VERSION, docs_url=None, redoc_url=None)
    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.add_exception_handler(UserError, lambda _, error: JSONResponse({"detail": str(error)}, 400))
    app.add_exception_handler(Unavailable, lambda _, error: JSONResponse({"detail": str(error)}, 503))
    intake = Intake(service.writer)

    async def authorised(authorization: Annotated[str, Header()] = "") -> None:
        token = service.settings.token
        scheme, _, given = authorization.partition(" ")
        right = not token or secrets.compare_digest(given.strip().encode("latin-1"), token.get_secret_value().encode())
        if token and not (right and scheme.lower() == "bearer"):
            raise HTTPException(
                401, "Send the daemon's token: Authorization: Bearer ...", {"WWW-Authenticate": "Bearer"}
            )

    guarded = [Depends(authorised)]

    page = PageRoutes(service)
    app.get("/", response_class=HTMLResponse)(page.live)
    app.get("/report.html", response_class=HTMLResponse)(page.file)
    app.get("/assets/{name}", include_in_schema=False)(page.asset)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(service.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/report")
    def report() -> Response:
        return Response(service.snapshot.report_json, media_type="application/json")

    @app.get("/v1/rejects")
    def rejects() -> dict[str, Any]:
        kept = reversed(service.snapshot.rejects)
        return {"rejects": [{"time": each.time and iso(each.time), **asdict(each.reject)} for each in kept]}

    @app.get("/v1/columns")
    def columns() -> Response:
        return Response(
            msgspec.json.encode(Headers.of(service.settings.models.values())), media_type="application/json"
        )

    app.get("/v1/history")(History(service.writer).answer)

    @app.post("/v1/predictions", dependencies=guarded)
    async def predictions(request: Request) -> dict[str, Any]:
        return await intake.take(request, "prediction")

    @app.post("/v1/outcomes", dependencies=guarded)
    async def outcomes(request: Request) -> dict[str, Any]:
        return await intake.take(request, "outcome")

    app.post("/v1/baseline/reset", dependencies=guarded)(BaselineRoute(service.writer).reset)

    silences = SilenceRoutes(service.writer)
    app.get("/v1/silences")(silences.show)
    app.post("/v1/silences", dependencies=guarded)(silences.add)
    app.delete("/v1/silences/{identity}", dependencies=guarded)(silences.remove)

    @app.get("/-/healthy")
    async def healthy() -> Response:
        return _verdict(service.why_not_healthy)

    @app.get("/-/ready")
    async def ready() -> Response:
        return _verdict(service.why_not_ready)

    @app.post("/-/reload", dependencies=guarded)
    def reload() -> Response:
        service.reload()
        return _verdict(None)

    return app


def _verdict(problem: str | None) -> Response:
    return PlainTextResponse(f"{problem or 'OK'}\n", 503 if problem else 200)
