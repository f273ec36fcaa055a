"""Implements `POST /v1/forget`. Without `"confirm": true`, the route only says what it would remove."""

import logging
from typing import Any

import msgspec
from fastapi import Request

from monitor.api.requests import parse_time_parameter, read_body
from monitor.core.errors import UserError
from monitor.core.times import iso
from monitor.engine.forget.request import ForgetRequest
from monitor.ingest.timestamps import parse_timestamp
from monitor.join.scope import Scope
from monitor.runtime.daemon.writer import Writer

log = logging.getLogger(__name__)

_EXAMPLE = '{"model": "fraud", "from": "2026-03-01T10:00:00Z", "to": "2026-03-01T12:00:00Z"}'


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    start: str | int | None = msgspec.field(default=None, name="from")
    to: str | int | None = None
    version: str | None = None
    ids: list[str | int] | None = None
    all: bool = False
    with_outcomes: bool = False
    confirm: bool = False


class ForgetRoute:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def answer(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, _Body, _EXAMPLE)
        wanted = _parsed(body)
        forgotten = await self._writer.ask(lambda state: state.forget(wanted, body.confirm))
        scope, predictions = wanted.scope or Scope(), sum(forgotten.predictions.values())
        if body.confirm:
            log.info("Forgot %s predictions and %s rows of %s", predictions, forgotten.rows, body.model)
        return {
            "model": body.model,
            "from": iso(scope.start) if scope.has_period else None,
            "to": iso(scope.end) if scope.has_period else None,
            "version": scope.version,
            "confirmed": body.confirm,
            "predictions": predictions,
            "versions": dict(sorted(forgotten.predictions.items())),
            "remembered": forgotten.remembered,
            "rows": forgotten.rows,
            "baselines": forgotten.baselines,
            "experiments": forgotten.experiments,
            "alerts": [{"id": alert.id, "name": alert.key.name} for alert in forgotten.alerts],
        }


def _parsed(body: _Body) -> ForgetRequest:
    """Raises UserError unless the body names exactly one thing to forget. A missing value never widens the removal."""
    has_period = body.start is not None or body.to is not None
    has_scope = has_period or body.version is not None
    if has_scope + (body.ids is not None) + body.all != 1:
        raise UserError(
            "Say what to forget in one of three ways: a period (`from` and `to`), a `version` or both; "
            "single `ids`; or `all`."
        )
    if body.with_outcomes and not has_scope:
        raise UserError("with_outcomes: this requires a period or a version.")
    if body.ids is not None:
        if not body.ids:
            raise UserError("ids: the list is empty.")
        return ForgetRequest(body.model, ids=frozenset(map(str, body.ids)))
    if body.all:
        return ForgetRequest(body.model)
    period = (_time("from", body.start), _time("to", body.to)) if has_period else (Scope.start, Scope.end)
    if period[0] >= period[1]:
        raise UserError("`from` must be before `to`.")
    return ForgetRequest(body.model, Scope(*period, body.version), with_outcomes=body.with_outcomes)


def _time(name: str, given: str | int | None) -> int:
    if given is None or (time := parse_time_parameter(name, str(given), parse_timestamp)) is None:
        raise UserError(f"{name}: a period needs both `from` and `to`.")
    return time
