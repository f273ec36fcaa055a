"""Implements `GET /v1/history`, which returns one metric's values over time."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import Query, Request

from monitor.api.requests import known_parameters, parse_time_parameter
from monitor.config.base import period
from monitor.core.times import SECOND, iso
from monitor.ingest.timestamps import parse_timestamp
from monitor.report import history
from monitor.runtime.daemon.writer import Writer

HISTORY_PARAMETERS = ("model", "metric", "from", "to", "step", "version", "segment")


class HistoryRoute:
    """Reads one query at a time, in batches, so that no check waits long for it."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._lock = asyncio.Lock()

    async def answer(
        self,
        request: Request,
        model: str = "",
        metric: str = "",
        start: Annotated[str | None, Query(alias="from")] = None,
        to: str | None = None,
        step: str | None = None,
        version: str | None = None,
        segment: str | None = None,
    ) -> dict[str, Any]:
        known_parameters(request, HISTORY_PARAMETERS)
        times = (
            parse_time_parameter("from", start, parse_timestamp),
            parse_time_parameter("to", to, parse_timestamp),
            parse_time_parameter("step", step, period),
        )
        query = history.Query(model, metric, *times, version or None, segment or None)
        async with self._lock:
            cursor = await self._writer.read(model, partial(history.QueryCursor, query=query))
            while not cursor.is_done:
                await self._writer.read(model, cursor.advance)
        timeline = cursor.timeline
        return {
            "model": model,
            "metric": metric,
            "segment": query.segment,
            "step_seconds": timeline.step / SECOND,
            "mature_until": None if timeline.mature_until is None else iso(timeline.mature_until),
            "versions": cursor.points(),
        }
