"""Implements `POST /v1/baseline/reset` and `/v1/baseline/undo`. Each answers only after its change is committed."""

import logging
from functools import partial
from typing import Any

import msgspec
from fastapi import Request

from monitor.api.requests import parse_time_parameter, read_body
from monitor.ingest.timestamps import parse_timestamp
from monitor.report.checks import baseline_reports
from monitor.runtime.daemon.state import LoadedState
from monitor.runtime.daemon.writer import Writer

log = logging.getLogger(__name__)


class _ResetRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    start: str | int | None = msgspec.field(default=None, name="from")
    to: str | int | None = None


class _UndoRequest(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    reset: int | None = None


class BaselineRoute:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def reset(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, _ResetRequest, '{"model": "fraud", "from": "2026-03-01T00:00:00Z"}')
        times = {"from": body.start, "to": body.to}
        start, end = (
            None if time is None else parse_time_parameter(name, str(time), parse_timestamp)
            for name, time in times.items()
        )
        answer = await self._writer.ask(partial(_reset_baseline, body.model, start, end))
        log.info("Reset the baseline of %s", body.model)
        return answer

    async def undo(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, _UndoRequest, '{"model": "fraud"}')
        answer = await self._writer.ask(partial(_undo_reset, body.model, body.reset))
        log.info("Undid the latest reset of the baseline of %s", body.model)
        return answer


def _reset_baseline(model: str, start: int | None, end: int | None, state: LoadedState) -> dict[str, Any]:
    ended = state.reset_baseline(model, start, end)
    pipeline = state.engine.models[model]
    reset = pipeline.resets.latest
    return {"model": model, "baseline": baseline_reports(pipeline), "ended": ended, "reset": reset and reset.number}


def _undo_reset(model: str, number: int | None, state: LoadedState) -> dict[str, Any]:
    state.undo_reset(model, number)
    return {"model": model, "baseline": baseline_reports(state.engine.models[model])}
