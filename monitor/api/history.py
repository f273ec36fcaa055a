"""`GET /v1/history`."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import Query, Request

from monitor.api.requests import parsed
from monitor.config.base import period
from monitor.core.errors import UserError
from monitor.core.times import SECOND, iso
from monitor.ingest.timestamps import instant
from monitor.report import history
from monitor.runtime.daemon.writer import Writer

STEP_BATCH_SIZE = 50
PARAMETERS = ("model", "metric", "from", "to", "step", "version", "segment")


class History:
    """The writer reads the buckets, a few steps at a time and for one query at a time, so that events go on."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._turn = asyncio.Lock()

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
        for name in request.query_params:
            if name not in PARAMETERS:
                raise UserError(f"{name}: not a parameter; they are {', '.join(PARAMETERS)}.")
        times = parsed("from", start, instant), parsed("to", to, instant), parsed("step", step, period)
        query = history.Query(model, metric, *times, version or None, segment or None)
        async with self._turn:
            plan = await self._writer.read(partial(history.plan, query=query))
            found: dict[str, list[object]] = {name: [] for name in plan.versions}
            for at in range(0, len(plan.starts), STEP_BATCH_SIZE):
                starts = plan.starts[at : at + STEP_BATCH_SIZE]
                some = await self._writer.read(partial(history.points, query=query, of=plan, starts=starts))
                for name, points in some.items():
                    found[name] += points
        return {
            "model": model,
            "metric": metric,
            "segment": query.segment,
            "step_seconds": plan.starts.step / SECOND,
            "mature_until": None if plan.mature_until is None else iso(plan.mature_until),
            "versions": found,
        }
