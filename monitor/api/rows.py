"""Implements `GET /v1/rows` and `GET /v1/slice`, which read the stored rows.

The writer only says what is mature and how metrics are adjusted. The rows are read on another thread and another
connection, one query at a time, so the daemon goes on taking events.
"""

import asyncio
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

import msgspec
import pyarrow as pa
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams

from monitor.api.requests import Refusal, known_parameters, parse_time_parameter
from monitor.config.base import period
from monitor.core.errors import UserError
from monitor.core.times import iso
from monitor.engine.engine import Engine
from monitor.ingest.parse import short_repr
from monitor.ingest.timestamps import parse_timestamp
from monitor.report.slices import DEFAULT_GROUPS, SliceQuery, measure_slice
from monitor.rows.export import Format, Order, export_rows
from monitor.rows.scan import Deadline, RowQuery, RowSource
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service
from monitor.store.database import STORE_ERRORS
from monitor.windows.view import ModelView

T = TypeVar("T")

MAX_WAITING = 8
MAX_WAIT_SECONDS = 20
MAX_CONDITIONS = 20
MEDIA_TYPES = {"json": "application/json", "csv": "text/csv", "parquet": "application/vnd.apache.parquet"}
ABOUT_HEADER = "X-Model-Monitor-Rows"
"""With a file, this header has what a JSON answer has besides its rows."""
_FILTERS = ("model", "from", "to", "version", "where")
ROWS_PARAMETERS = (*_FILTERS, "order", "limit", "format")
SLICE_PARAMETERS = (*_FILTERS, "by", "against_from", "against_to", "against_version", "limit", "step")


class RowRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def rows(self, request: Request) -> Response:
        given = known_parameters(request, ROWS_PARAMETERS)
        model, query, limit = given.get("model", ""), _row_query(given), _limit(given)
        order, to = _choice(given, "order", get_args(Order)), _choice(given, "format", get_args(Format))
        return await self.run(model, partial(_export, model, query, order, limit, to))

    async def slice(self, request: Request) -> Response:
        given = known_parameters(request, SLICE_PARAMETERS)
        rows, step = _row_query(given), parse_time_parameter("step", given.get("step"), period)
        query = SliceQuery(rows, given.getlist("by"), _against(given, rows), _limit(given) or DEFAULT_GROUPS, step)
        answer = await self.run(given.get("model", ""), partial(measure_slice, query=query))
        return Response(msgspec.json.encode(answer), media_type=MEDIA_TYPES["json"])

    async def run(self, model: str, query: Callable[[ModelView, RowSource], T]) -> T:
        """Runs a query on a model's rows when its turn comes. The query must not read the view's buckets."""
        await self._await_turn()
        try:
            view = await self._service.writer.read(model, partial(_view, model))
            return await run_in_threadpool(self._run, model, view, query)
        finally:
            self._turn.release()

    async def _await_turn(self) -> None:
        busy = Refusal("overloaded", "Too many queries of rows are waiting. Try again shortly.", {"Retry-After": "5"})
        if self._waiting >= MAX_WAITING:
            raise busy
        self._waiting += 1
        try:
            async with asyncio.timeout(MAX_WAIT_SECONDS):
                await self._turn.acquire()
        except TimeoutError:
            raise busy from None
        finally:
            self._waiting -= 1

    def _run(self, model: str, view: ModelView, query: Callable[[ModelView, RowSource], T]) -> T:
        if model not in self._service.settings.models:
            raise UserError(f"model: {model} is no longer configured.")
        try:
            with self._service.rows(model).snapshot() as shards:
                return query(view, RowSource(shards, view.settings, view.mature_until, Deadline()))
        except STORE_ERRORS as error:
            raise Unavailable(f"The rows cannot be read at the moment ({type(error).__name__}). Try again") from None
        finally:
            pa.default_memory_pool().release_unused()


def _view(model: str, engine: Engine) -> ModelView:
    if model not in engine.models:
        problem = f"{short_repr(model)} is not configured" if model else "missing"
        raise UserError(f"model: {problem}; the models are {', '.join(engine.models)}.")
    return engine.models[model].view()


def _export(
    model: str, query: RowQuery, order: Order, limit: int | None, to: Format, _: ModelView, source: RowSource
) -> Response:
    export = export_rows(model, source, query, order, limit, to)
    scan = export.scan
    about = {
        "sampled": scan.sampled,
        "matched": scan.matched,
        "returned": len(export.table),
        "basis": scan.basis,
        "since": None if scan.since is None else iso(scan.since),
        "notes": scan.notes,
    }
    if to == "json":
        return Response(msgspec.json.encode(about | {"rows": export.as_json()}), media_type=MEDIA_TYPES[to])
    name = re.sub(r"[^\w-]", "_", model, flags=re.ASCII)
    headers = {"Content-Disposition": f'attachment; filename="{name}-rows.{to}"', ABOUT_HEADER: json.dumps(about)}
    return Response(export.as_csv() if to == "csv" else export.as_parquet(), 200, headers, MEDIA_TYPES[to])


def _row_query(given: QueryParams) -> RowQuery:
    if len(where := given.getlist("where")) > MAX_CONDITIONS:
        raise UserError(f"where: there are {len(where):,} conditions; the maximum is {MAX_CONDITIONS}.")
    return RowQuery(*_period(given, "from", "to"), given.get("version") or None, where)


def _against(given: QueryParams, rows: RowQuery) -> RowQuery | None:
    """Returns the rows to compare with. They differ only in the period or the version that the request gives."""
    (start, end), version = _period(given, "against_from", "against_to"), given.get("against_version")
    if start is not None or end is not None:
        return replace(rows, start=start, end=end, version=version or rows.version)
    return replace(rows, version=version) if version else None


def _period(given: QueryParams, first: str, last: str) -> tuple[int | None, int | None]:
    start, end = (parse_time_parameter(name, given.get(name), parse_timestamp) for name in (first, last))
    if start is not None and end is not None and start >= end:
        raise UserError(f"`{first}` must be before `{last}`.")
    return start, end


def _limit(given: QueryParams) -> int | None:
    if not (text := given.get("limit")):
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text):
        raise UserError(f"limit: {short_repr(text)} is not a whole number of 1 or more.")
    return int(text)


def _choice(given: QueryParams, name: str, choices: Sequence[Any]) -> Any:
    """Returns a parameter's value, by default the first of the choices."""
    if (chosen := given.get(name) or choices[0]) not in choices:
        raise UserError(f"{name}: {short_repr(chosen)} is not one of {', '.join(choices)}.")
    return chosen
