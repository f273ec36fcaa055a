"""`GET /`, its assets, and `GET /report.html`.

The page's history, read on the writer's thread only while someone looks, and shared among all who do.
"""

import asyncio
import gzip
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from time import monotonic
from typing import TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from monitor.api.access import readable_report
from monitor.config.secrets import SEEN
from monitor.core.errors import UserError
from monitor.core.times import SECOND, about, now
from monitor.engine.pipeline import ModelPipeline
from monitor.export.page.contents import Contents
from monitor.export.page.render import ASSETS, asset, live_page, whole_page
from monitor.export.page.status import standings
from monitor.report.history import HistoryCursor, Timeline
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service
from monitor.runtime.daemon.snapshot import IDLE_SECONDS
from monitor.runtime.daemon.state import LoadedState

log = logging.getLogger(__name__)

T = TypeVar("T")
SHARE_OF_TIME = 0.05
"""Of the writer's, that keeping one timeline fresh may take."""
FRESH_SECONDS = 2
OLDEST_SECONDS = 60
"""A timeline that has been due for longer than this is not shown beside a fresh report."""


LIVE_PATIENCE_SECONDS = 0.7
FILE_PATIENCE_SECONDS = 45
STALE_SECONDS = 3 * IDLE_SECONDS
_GZIP = {"Content-Encoding": "gzip", "Vary": "Accept-Encoding"}


@dataclass
class _Kept:
    timeline: Timeline | None = None
    due: float = 0
    reading: asyncio.Task[None] | None = None


class Timelines:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._kept: dict[tuple[str, bool], _Kept] = {}
        self._turn = asyncio.Lock()
        self._spent = 0.0

    async def get(self, names: Iterable[str], everything: bool, patience: float) -> dict[str, Timeline]:
        """Waits that many seconds at most. What is not read by then is given as it last was, or left out."""
        wanted = {name: self._kept.setdefault((name, everything), _Kept()) for name in names}
        for name, kept in wanted.items():
            if not kept.reading and monotonic() >= kept.due:
                kept.timeline = kept.timeline if monotonic() < kept.due + OLDEST_SECONDS else None
                kept.reading = asyncio.create_task(self._refresh(name, everything, kept))
        if readings := [kept.reading for kept in wanted.values() if kept.reading]:
            await asyncio.wait(readings, timeout=patience)
        return {name: kept.timeline for name, kept in wanted.items() if kept.timeline}

    async def _refresh(self, name: str, everything: bool, kept: _Kept) -> None:
        async with self._turn:
            self._spent = 0
            try:
                alerts = self._service.snapshot.report["alerts"]
                reading = await self._ask(name, lambda model: HistoryCursor(name, model, alerts, everything))
                while not reading.is_done:
                    await self._ask(name, reading.advance)
                kept.timeline = reading.timeline
            except (UserError, Unavailable):
                kept.timeline = None
            finally:
                kept.reading, kept.due = None, monotonic() + max(FRESH_SECONDS, self._spent / SHARE_OF_TIME)

    async def _ask(self, name: str, question: Callable[[ModelPipeline], T]) -> T:
        def task(session: LoadedState) -> T:
            began = monotonic()
            try:
                return question(session.engine.models[name])
            except Exception as error:
                # A reload may have taken the model or a metric away. Any error but UserError would cost the writer
                # its memory, and fail the requests that share its step.
                log.warning("Cannot read the history of %s for the page: %r", name, error)
                raise UserError(str(error)) from error
            finally:
                self._spent += monotonic() - began

        return await self._service.writer.ask(task)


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
