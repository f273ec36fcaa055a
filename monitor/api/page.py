"""Serves the daemon's web page: `GET /`, its assets, its drill-down, and the self-contained `GET /report.html`.

The page's graphs need each model's *timeline*, the history of its metrics, which only a job of the writer can read.
`Timelines` reads it only while someone has the page open, and shares the result among all viewers. Times here are
seconds on the monotonic clock.
"""

import asyncio
import gzip
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from time import monotonic
from typing import TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from monitor.api.access import may_read_events, redact_report
from monitor.api.requests import GZIP_HEADERS, Refusal, accepts_gzip
from monitor.api.rows import RowRoutes
from monitor.config.secrets import KNOWN_SECRETS
from monitor.core.errors import UserError
from monitor.core.times import SECOND, about
from monitor.engine.engine import Engine
from monitor.export.page.address import Address
from monitor.export.page.contents import PageContents
from monitor.export.page.drilldown import question_of, read_drilldown
from monitor.export.page.incident import with_address_completed
from monitor.export.page.render import ASSETS, asset, drilldown_part, live_page, standalone_page
from monitor.export.page.status import model_statuses
from monitor.report.chart_history import ChartCursor
from monitor.report.history import Timeline
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service
from monitor.runtime.daemon.snapshot import IDLE_SECONDS

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_SHARE_OF_TIME = 0.05
"""The share of the time that refreshing one timeline may take. A read of 0.5 s is repeated after 10 s."""
FRESH_SECONDS = 2
"""The shortest time between two reads of a timeline."""
MAX_OVERDUE_SECONDS = 60
"""A timeline whose refresh is overdue by more than this is not shown beside a fresh report."""


LIVE_TIMEOUT_SECONDS = 0.7
FILE_TIMEOUT_SECONDS = 45
STALE_SECONDS = 3 * IDLE_SECONDS
"""If the snapshot is older than this, the page says that the daemon is busy or stuck."""
_NO_FRAMING = {"Content-Security-Policy": "frame-ancestors 'none'", "X-Frame-Options": "DENY"}
"""Another site could otherwise lay the page under its own, and have the user click Silence or Accept unawares."""


@dataclass
class _CachedTimeline:
    timeline: Timeline | None = None
    due: float = 0
    refresh: asyncio.Task[None] | None = None


class Timelines:
    """Caches each model's timeline, and refreshes one at a time."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._cache: dict[tuple[str, bool], _CachedTimeline] = {}
        self._lock = asyncio.Lock()
        self._read_seconds = 0.0

    async def get(self, names: Iterable[str], all_time: bool, timeout: float) -> dict[str, Timeline]:
        """Returns the models' timelines, after waiting at most `timeout` seconds for those being refreshed.

        If a refresh is not finished by then, the cached timeline is returned. A model that has none is left out.
        """
        wanted = {name: self._cache.setdefault((name, all_time), _CachedTimeline()) for name in names}
        for name, cached in wanted.items():
            if not cached.refresh and monotonic() >= cached.due:
                cached.timeline = cached.timeline if monotonic() < cached.due + MAX_OVERDUE_SECONDS else None
                cached.refresh = asyncio.create_task(self._refresh(name, all_time, cached))
        if refreshes := [cached.refresh for cached in wanted.values() if cached.refresh]:
            await asyncio.wait(refreshes, timeout=timeout)
        return {name: cached.timeline for name, cached in wanted.items() if cached.timeline}

    async def _refresh(self, name: str, all_time: bool, cached: _CachedTimeline) -> None:
        async with self._lock:
            self._read_seconds = 0
            try:
                alerts = self._service.snapshot.report["alerts"]
                cursor = await self._read(name, lambda engine: ChartCursor(engine, name, alerts, all_time))
                while not cursor.is_done:
                    await self._read(name, cursor.advance)
                cached.timeline = cursor.timeline
            except (UserError, Unavailable):
                cached.timeline = None
            finally:
                cached.refresh, cached.due = (
                    None,
                    monotonic() + max(FRESH_SECONDS, self._read_seconds / MAX_SHARE_OF_TIME),
                )

    async def _read(self, name: str, read: Callable[[Engine], T]) -> T:
        def task(engine: Engine) -> T:
            began = monotonic()
            try:
                return read(engine)
            except Exception as error:
                # A reload may have removed the model or a metric. The page is then shown without its charts.
                log.warning("Cannot read the history of %s for the page: %r", name, error)
                raise UserError(str(error)) from error
            finally:
                self._read_seconds += monotonic() - began

        return await self._service.writer.read(name, task)


class PageRoutes:
    """Renders and compresses one page at a time on a pool thread, which holds up neither intake nor the writer."""

    def __init__(self, service: Service, rows: RowRoutes) -> None:
        self._service = service
        self._rows = rows
        self._timelines = Timelines(service)
        self._lock = asyncio.Lock()

    async def live(self, request: Request, model: str = "", version: str | None = None, span: str = "") -> Response:
        """Serves the page. With the parameter `incident`, that incident chooses the model and the default version."""
        contents = self._contents(request)
        model, version = contents.address.model or model, contents.address.version or version
        name = model if model in contents.settings else model_statuses(contents)[0].name
        timelines = await self._timelines.get([name], span == "all", LIVE_TIMEOUT_SECONDS)
        contents = replace(contents, timelines=timelines)
        return await self._send(request, lambda: live_page(contents, name, version, span == "all"), _NO_FRAMING)

    async def drilldown(self, request: Request) -> Response:
        """Reads rows. The page asks for this when its address changes, and not at each refresh."""
        contents = self._contents(request)
        if not contents.may_read_events:
            if contents.has_token:
                raise Refusal("no_token", "Rows need the daemon's token.", {"WWW-Authenticate": "Bearer"})
            raise Refusal("unknown_host", "Rows are not served under this host name. Set `url` to it.")
        try:
            question = question_of(contents)
            found = await self._rows.run(question.model, partial(read_drilldown, question=question))
            render = partial(drilldown_part, contents, found)
        except (UserError, Unavailable) as error:
            render = partial(drilldown_part, contents, None, KNOWN_SECRETS.hide(str(error)))
        return await self._send(request, render, _NO_FRAMING)

    async def file(self, request: Request) -> Response:
        timelines = await self._timelines.get(
            self._service.snapshot.settings, all_time=False, timeout=FILE_TIMEOUT_SECONDS
        )
        contents = replace(self._contents(request), timelines=timelines)
        return await self._send(request, lambda: standalone_page(contents), {})

    def asset(self, request: Request, name: str) -> Response:
        if name not in ASSETS:
            raise HTTPException(404)
        # The page puts a hash of each asset's content in its URL, so a browser may keep it for ever.
        headers = {"Cache-Control": "public, max-age=31536000, immutable"}
        if accepts_gzip(request):
            return Response(_compressed(name), media_type=ASSETS[name], headers=headers | GZIP_HEADERS)
        return Response(asset(name), media_type=ASSETS[name], headers=headers)

    def _contents(self, request: Request) -> PageContents:
        snapshot, problem = self._service.snapshot, self._service.why_not_ready
        if not problem and (age := self._service.clock.now() - snapshot.taken) > STALE_SECONDS * SECOND:
            problem = f"The daemon is busy or stuck: its figures are {about(age)} old"
        report = redact_report(snapshot.report, self._service, request.headers)
        may_read, now = may_read_events(self._service.settings, request.headers), self._service.clock.now()
        catching_up = self._service.writer.health.catching_up
        contents = PageContents(
            report,
            snapshot.settings,
            snapshot.times,
            snapshot.alerts,
            timelines={},
            taken=snapshot.taken,
            problem=problem and KNOWN_SECRETS.hide(problem),
            rejects=snapshot.rejects,
            shows_rejected_events=may_read,
            asked_model=request.query_params.get("model"),
            asked_version=request.query_params.get("version"),
            address=Address.parse(request.query_params.multi_items()),
            silences=[silence for silence in snapshot.silences if silence.ends > now],
            resets=snapshot.resets,
            catching_up={name: KNOWN_SECRETS.hide(each.describe()) for name, each in catching_up.items()},
            has_token=bool(self._service.settings.token),
            may_read_events=may_read,
        )
        return with_address_completed(contents)

    async def _send(self, request: Request, render_page: Callable[[], str], headers: dict[str, str]) -> Response:
        async with self._lock:
            body = await run_in_threadpool(lambda: render_page().encode())
        headers = headers | {"Cache-Control": "no-store"}
        if accepts_gzip(request):
            body, headers = await run_in_threadpool(gzip.compress, body, compresslevel=1), headers | GZIP_HEADERS
        return Response(body, media_type="text/html", headers=headers)


@cache
def _compressed(name: str) -> bytes:
    return gzip.compress(asset(name).encode(), compresslevel=5)
