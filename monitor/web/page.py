"""`GET /`, its assets, and `GET /report.html`."""

import asyncio
import gzip
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from monitor.config.secrets import SEEN
from monitor.daemon.service import Service
from monitor.daemon.snapshot import IDLE_SECONDS
from monitor.outputs.page.contents import Contents
from monitor.outputs.page.files import ASSETS, asset
from monitor.outputs.page.render import live_page, whole_page
from monitor.outputs.page.status import standings
from monitor.times import SECOND, about, now
from monitor.web.quotes import readable_report
from monitor.web.timelines import Timelines

LIVE_PATIENCE_SECONDS = 0.7
FILE_PATIENCE_SECONDS = 45
STALE_SECONDS = 3 * IDLE_SECONDS
_GZIP = {"Content-Encoding": "gzip", "Vary": "Accept-Encoding"}


class PageRoutes:
    """Pages are made and compressed one at a time, away from the loop that takes events and from the writer."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._timelines = Timelines(service)
        self._turn = asyncio.Lock()

    async def live(self, request: Request, model: str = "", version: str | None = None, span: str = "") -> Response:
        contents = self._contents(request)
        name = model if model in contents.settings else standings(contents)[0].name
        timelines = await self._timelines.get([name], span == "all", LIVE_PATIENCE_SECONDS)
        contents = replace(contents, timelines=timelines)
        return await self._send(request, lambda: live_page(contents, name, version, span == "all"))

    async def file(self, request: Request) -> Response:
        timelines = await self._timelines.get(self._service.snapshot.settings, False, FILE_PATIENCE_SECONDS)
        contents = replace(self._contents(request), timelines=timelines)
        return await self._send(request, lambda: whole_page(contents))

    def asset(self, request: Request, name: str) -> Response:
        if name not in ASSETS:
            raise HTTPException(404)
        # The page asks for each with a digest of its content.
        headers = {"Cache-Control": "public, max-age=31536000, immutable"}
        if _takes_gzip(request):
            return Response(_compressed(name), media_type=ASSETS[name], headers=headers | _GZIP)
        return Response(asset(name), media_type=ASSETS[name], headers=headers)

    def _contents(self, request: Request) -> Contents:
        snapshot, problem = self._service.snapshot, self._service.why_not_ready
        if not problem and (age := now() - snapshot.taken) > STALE_SECONDS * SECOND:
            problem = f"The daemon is busy or stuck: its figures are {about(age)} old"
        report = readable_report(snapshot.report, self._service, request.headers)
        return Contents(report, snapshot.settings, {}, snapshot.taken, problem=problem and SEEN.hide(problem))

    async def _send(self, request: Request, make: Callable[[], str]) -> Response:
        async with self._turn:
            body = await run_in_threadpool(lambda: make().encode())
        headers = {"Cache-Control": "no-store"}
        if _takes_gzip(request):
            body, headers = await run_in_threadpool(gzip.compress, body, 1), headers | _GZIP
        return Response(body, media_type="text/html", headers=headers)


def _takes_gzip(request: Request) -> bool:
    return "gzip" in request.headers.get("accept-encoding", "")


@cache
def _compressed(name: str) -> bytes:
    return gzip.compress(asset(name).encode(), 5)
