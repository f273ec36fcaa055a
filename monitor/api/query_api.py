"""Answers the part of Prometheus's HTTP API that Grafana needs to use the daemon's history as a data source.

The writer only reads buckets, in short turns, and takes events between them. Parsing, matching and encoding run on
other threads. `monitor.api.requests.error_response` gives the errors of these routes Prometheus's format.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams

from monitor.api.requests import (
    QUERY_API,
    Refusal,
    media_type,
    parse_time_parameter,
    refuse_repeats,
    small_body,
)
from monitor.core.errors import UserError
from monitor.core.times import MAX_TIME, SECOND, parse_duration
from monitor.engine.engine import Engine
from monitor.export.prometheus import history
from monitor.export.prometheus.history import Choice
from monitor.export.prometheus.selectors import Matcher, Selector, parse_query
from monitor.ingest.timestamps import parse_timestamp
from monitor.report.history import GridCursor
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service

T = TypeVar("T")
Json = dict[str, Any]

MAX_POINTS = 11_000
"""The most points in one series. Prometheus has the same limit, and Grafana keeps within it."""
MAX_SERIES = 2_000
MAX_SAMPLES = 500_000
MAX_SELECTORS = 10
TIMEOUT_SECONDS = 30
TRACKS_PER_CURSOR = 32
"""A cursor reads about this many pairs of a segment and a metric, so that even a turn of one step is short."""
_FORM = "application/x-www-form-urlencoded"


class QueryRoutes:
    """The routes under `/prometheus/api/v1/`. All of them only read, also when they are called by POST."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._turn = asyncio.Lock()

    def add_to(self, app: FastAPI) -> None:
        for route in (self.query, self.query_range, self.series, self.labels):
            app.get(QUERY_API + route.__name__)(route)
            app.post(QUERY_API + route.__name__)(route)
        app.get(QUERY_API + "label/{name}/values")(self.label_values)
        app.get(QUERY_API + "metadata")(self.metadata)

    async def query(self, request: Request) -> Response:
        parameters = await _parameters(request)
        time = _time("time", parameters) if parameters.get("time") else self._service.writer.clock.now()
        query = await run_in_threadpool(parse_query, parameters.get("query", ""))
        if not isinstance(query, Selector):
            return _success({"resultType": "scalar", "result": _sample(time, query)})
        found = await self._read(query, range(time, time + 1))
        result = [{"metric": series["metric"], "value": series["values"][0]} for series in found]
        return _success({"resultType": "vector", "result": result})

    async def query_range(self, request: Request) -> Response:
        parameters = await _parameters(request)
        grid = _grid(parameters)
        query = await run_in_threadpool(parse_query, parameters.get("query", ""))
        if isinstance(query, Selector):
            result = await self._read(query, grid)
        else:
            result = [{"metric": {}, "values": [_sample(time, query) for time in grid]}]
        return await run_in_threadpool(_success, {"resultType": "matrix", "result": result})

    async def series(self, request: Request) -> Response:
        choices = await self._matching(await _parameters(request))
        label_sets = (tuple(choice.labels(key).items()) for choice in choices for key in choice)
        found = list(islice(label_sets, MAX_SERIES + 1))
        warnings = [f"Only the first {MAX_SERIES:,} series are listed."] if len(found) > MAX_SERIES else []
        return _success([dict(labels) for labels in dict.fromkeys(found[:MAX_SERIES])], warnings)

    async def labels(self, request: Request) -> Response:
        return _success(history.LABELS if await self._matching(await _parameters(request)) else [])

    async def label_values(self, request: Request, name: str) -> Response:
        # An optional label has values only for a selector that names it.
        choices = await self._matching(await _parameters(request), Matcher(name, "", is_negated=True))
        return _success(sorted({value for choice in choices for value in choice.values(name)}))

    async def metadata(self) -> Response:
        return _success({history.HISTORY: [{"type": "gauge", "help": history.HISTORY_HELP, "unit": ""}]})

    async def _matching(self, parameters: QueryParams, *also: Matcher) -> list[Choice]:
        """Returns the series that any `match[]` chooses, or all series if there is none, whatever their time."""
        texts = parameters.getlist("match[]") or [history.HISTORY]
        if len(texts) > MAX_SELECTORS:
            raise UserError(f"match[]: give at most {MAX_SELECTORS} selectors.")
        choices = []
        async with _time_limit():
            for text in texts:
                selector = await run_in_threadpool(parse_query, text)
                if not isinstance(selector, Selector):
                    raise UserError(f"match[]: {text!r} is not a selector.")
                choices += await self._choose(Selector((*selector.matchers, *also)))
        return choices

    async def _choose(self, selector: Selector) -> list[Choice]:
        await run_in_threadpool(self._service.writer.freshness.wait)
        reports, choices = self._service.snapshot.report["models"], []
        for model in await run_in_threadpool(history.choose_models, selector, sorted(self._service.settings.models)):
            names = await self._take_turn(model, partial(history.read_names, model, reports.get(model)))
            choices.append(await run_in_threadpool(history.choose_series, selector, names))
        return [choice for choice in choices if len(choice)]

    async def _read(self, selector: Selector, grid: range) -> list[Json]:
        """Returns the chosen series, each with its samples at the times of the grid."""
        result = []
        async with _time_limit():
            choices = await self._choose(selector)
            _check_size(sum(map(len, choices)), len(grid))
            for choice in choices:
                count = max(TRACKS_PER_CURSOR // len(choice.metrics), 1)
                for first in range(0, len(choice.segments), count):
                    part = replace(choice, segments=choice.segments[first : first + count])
                    cursor = await self._take_turn(
                        part.names.model, partial(GridCursor, part.names.model, part.metrics, part.segments, grid)
                    )
                    while not cursor.is_done:
                        await self._take_turn(part.names.model, cursor.advance)
                    result += await run_in_threadpool(_matrix, part, cursor)
        return result

    async def _take_turn(self, model: str, read: Callable[[Engine], T]) -> T:
        """Reads in the background. Queries take turns, so a round has one however many panels are asking."""
        async with self._turn:
            return await self._service.writer.read(model, read)


@asynccontextmanager
async def _time_limit() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise Unavailable(f"The query took over {TIMEOUT_SECONDS} s. Ask for fewer series, or a longer step.") from None


async def _parameters(request: Request) -> QueryParams:
    """Returns the parameters of the URL together with those of a form in the body."""
    body = await small_body(request, "shorten the query")
    if body and media_type(request) != _FORM:
        raise Refusal("wrong_type", f"Send the body with the Content-Type {_FORM}.")
    pairs = request.query_params.multi_items() + parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
    refuse_repeats(name for name, _ in pairs)
    return QueryParams([*pairs])


def _grid(parameters: QueryParams) -> range:
    """Returns the times of a range query's points: from `start` in whole steps, up to and including `end`."""
    start, end = _time("start", parameters), _time("end", parameters)
    text = parameters.get("step", "")
    try:
        step = _seconds(text) or parse_duration(text)
    except (ValueError, OverflowError):
        step = 0
    if not 0 < step < MAX_TIME // 4:
        raise UserError(f"step: {text!r} is not a positive number of seconds, or a duration such as 1h.")
    if end < start:
        raise UserError("end: must not be before `start`.")
    grid = range(start, end + 1, step)
    if len(grid) > MAX_POINTS + 1:
        raise UserError(f"step: this gives {len(grid):,} points; the maximum is {MAX_POINTS:,}. Use a longer step.")
    return grid


def _time(name: str, parameters: QueryParams) -> int:
    """Reads a time in RFC 3339, or in seconds since the epoch."""
    text = parameters.get(name, "")
    time = _seconds(text)
    if time is None:
        time = parse_time_parameter(name, text, parse_timestamp)
    if time is None or abs(time) >= MAX_TIME // 4:
        raise UserError(f"{name}: give a time in RFC 3339, or in seconds since the epoch.")
    return time


def _seconds(text: str) -> int | None:
    """Returns a number of seconds as microseconds, or None if the text is not a finite number."""
    try:
        return round(float(text) * 1000) * (SECOND // 1000)
    except (ValueError, OverflowError):
        return None


def _check_size(series: int, points: int) -> None:
    if series > MAX_SERIES:
        raise UserError(
            f"query: it selects {series:,} series; the maximum is {MAX_SERIES:,}. Name a model, a metric or a stat."
        )
    if series * points > MAX_SAMPLES:
        raise UserError(
            f"query: {series:,} series of {points:,} points are over {MAX_SAMPLES:,} samples. "
            "Ask for fewer series, or a longer step."
        )


def _matrix(choice: Choice, cursor: GridCursor) -> list[Json]:
    return [
        {"metric": labels, "values": [_sample(time, value) for time, value in samples]}
        for labels, samples in history.history_series(choice, cursor)
    ]


def _sample(time: int, value: float) -> tuple[float, str]:
    """Writes a sample as Prometheus does: seconds to the millisecond, and the value as text."""
    seconds = time // SECOND if time % SECOND == 0 else round(time / SECOND, 3)
    if not math.isfinite(value):
        return seconds, "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
    return seconds, repr(value).removesuffix(".0")


def _success(data: object, warnings: list[str] | None = None) -> Response:
    body = {"status": "success", "data": data} | ({"warnings": warnings} if warnings else {})
    return Response(msgspec.json.encode(body), media_type="application/json")
