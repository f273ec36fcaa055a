"""The routes under `/v1/silences`. The writer does the work, so an answer comes only once it is durable."""

import logging
import secrets
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import HTTPException, Request

from monitor.alerting.silences import Silence
from monitor.api.requests import read_body
from monitor.config.base import period
from monitor.config.receivers import ALERT_NAMES
from monitor.config.spelling import canonical_segment_value
from monitor.core.errors import UserError
from monitor.core.times import SECOND, ceil, floor, iso, now
from monitor.engine.engine import Engine
from monitor.runtime.daemon.state import LoadedState
from monitor.runtime.daemon.writer import Writer

log = logging.getLogger(__name__)

MAX_SILENCES = 1000
LONGEST_TEXT = 1000

_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=LONGEST_TEXT)] | None


class _Wanted(msgspec.Struct, forbid_unknown_fields=True):
    length: str = msgspec.field(name="for")
    model: _Text = None
    alert: _Text = None
    version: _Text = None
    metric: _Text = None
    feature: _Text = None
    segment: _Text = None
    comment: Annotated[str, msgspec.Meta(max_length=LONGEST_TEXT)] = ""

    @property
    def labels(self) -> dict[str, str]:
        field, _, value = (self.segment or "").partition("=")
        labels = {"model": self.model, "alert": self.alert, "version": self.version, "metric": self.metric}
        labels |= {"feature": self.feature, "segment": field, "value": value and canonical_segment_value(field, value)}
        return {label: text for label, text in labels.items() if text}


class SilenceRoutes:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def show(self) -> dict[str, Any]:
        return {"silences": await self._writer.ask(_active)}

    async def add(self, request: Request) -> dict[str, Any]:
        wanted = await read_body(request, _Wanted, '{"for": "2h", "model": "fraud"}')
        added = await self._writer.ask(partial(_add, wanted))
        log.info("Added the silence %s of %s, until %s", added["id"], added["match"] or "every alert", added["ends"])
        return added

    async def remove(self, identity: str) -> dict[str, Any]:
        removed = await self._writer.ask(partial(_remove, identity))
        if removed is None:
            raise HTTPException(404, f"No silence has the id {identity}. It may have expired.")
        log.info("Removed the silence %s", identity)
        return removed


def _active(session: LoadedState) -> list[dict[str, Any]]:
    return [_shown(silence, session.engine) for silence in session.engine.silences.active if silence.ends > now()]


def _add(wanted: _Wanted, session: LoadedState) -> dict[str, Any]:
    engine, wall = session.engine, now()
    try:
        length = period(wanted.length)
    except ValueError as error:
        raise UserError(f"for: {error}.") from None
    _check_names(wanted, engine)
    if len(engine.silences.active) >= MAX_SILENCES:
        raise UserError(f"There are {MAX_SILENCES:,} silences already. Replace some with a broader one.")
    times = floor(wall, SECOND), ceil(wall + length, SECOND)
    silence = Silence(secrets.token_hex(4), wanted.labels, *times, wanted.comment)
    engine.silences.add(silence)
    session.changed = True
    return _shown(silence, engine)


def _check_names(wanted: _Wanted, engine: Engine) -> None:
    """A silence with a typing error would cover nothing, and its owner would find out by being paged."""
    _one_of("model", wanted.model, list(engine.models))
    _one_of("alert", wanted.alert, list(ALERT_NAMES))
    models = [model for name, model in engine.models.items() if wanted.model in (None, name)]
    if wanted.segment:
        field, equals, value = wanted.segment.partition("=")
        _one_of("segment", field, sorted({name for model in models for name in model.settings.segments}))
        if equals and not value:
            raise UserError(f"segment: write {field}=VALUE, or {field} alone for all of its values.")


def _one_of(key: str, given: str | None, known: list[str]) -> None:
    if given is not None and given not in known:
        choice = f"the {key}s are {', '.join(known)}" if known else "none is configured"
        raise UserError(f"{key}: there is no {key} {given!r}; {choice}.")


def _remove(identity: str, session: LoadedState) -> dict[str, Any] | None:
    for silence in session.engine.silences.active:
        if silence.id == identity:
            session.engine.silences.remove(silence)
            session.changed = True
            return _shown(silence, session.engine)
    return None


def _shown(silence: Silence, engine: Engine) -> dict[str, Any]:
    return {
        "id": silence.id,
        "match": dict(silence.labels),
        "started": iso(silence.started),
        "ends": iso(silence.ends),
        "comment": silence.comment,
        "firing": sum(alert.ended is None and silence.covers(alert) for alert in engine.alerts),
    }
