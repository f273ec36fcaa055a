"""`POST /v1/baseline/reset`."""

import logging
from functools import partial
from typing import Any

import msgspec
from fastapi import Request

from monitor.api.requests import parsed, read_body
from monitor.ingest.timestamps import instant
from monitor.report.checks import baseline_reports
from monitor.runtime.daemon.state import LoadedState
from monitor.runtime.daemon.writer import Writer

log = logging.getLogger(__name__)


class _Wanted(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    start: str | int | None = msgspec.field(default=None, name="from")
    to: str | int | None = None


class BaselineRoute:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def reset(self, request: Request) -> dict[str, Any]:
        wanted = await read_body(request, _Wanted, '{"model": "fraud", "from": "2026-03-01T00:00:00Z"}')
        given = {"from": wanted.start, "to": wanted.to}
        start, end = (None if time is None else parsed(name, str(time), instant) for name, time in given.items())
        answer = await self._writer.ask(partial(_reset, wanted.model, start, end))
        log.info("Reset the baseline of %s", wanted.model)
        return answer


def _reset(model: str, start: int | None, end: int | None, session: LoadedState) -> dict[str, Any]:
    ended = session.reset_baseline(model, start, end)
    return {"model": model, "baseline": baseline_reports(session.engine.models[model]), "ended": ended}
