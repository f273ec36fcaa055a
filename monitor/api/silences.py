"""Implements the routes that list, add and remove silences. A change is answered only after it is committed."""

import logging
import secrets
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import HTTPException, Request

from monitor.alerting.routing import Silence
from monitor.api.requests import read_body
from monitor.config.base import period
from monitor.config.match import ALERT_NAMES
from monitor.config.spelling import canonical_segment_value
from monitor.core.errors import UserError
from monitor.core.times import SECOND, ceil, floor, iso
from monitor.engine.engine import Engine
from monitor.runtime.daemon.state import LoadedState
from monitor.runtime.daemon.writer import Writer

log = logging.getLogger(__name__)

MAX_SILENCES = 1000
MAX_TEXT_LENGTH = 1000

_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_TEXT_LENGTH)] | None


class _SilenceRequest(msgspec.Struct, forbid_unknown_fields=True):
    length: str = msgspec.field(name="for")
    model: _Text = None
    alert: _Text = None
    version: _Text = None
    metric: _Text = None
    feature: _Text = None
    segment: _Text = None
    incident: _Text = None
    tags: dict[str, Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_TEXT_LENGTH)]] = {}
    comment: Annotated[str, msgspec.Meta(max_length=MAX_TEXT_LENGTH)] = ""

    @property
    def labels(self) -> dict[str, str]:
        field, _, value = (self.segment or "").partition("=")
        labels = {"model": self.model, "alert": self.alert, "version": self.version, "metric": self.metric}
        labels |= {"feature": self.feature, "segment": field, "value": value and canonical_segment_value(field, value)}
        labels |= {"incident": self.incident, **self.tags}
        return {label: text for label, text in labels.items() if text}


class SilenceRoutes:
    """`GET` and `POST /v1/silences`, and `DELETE /v1/silences/{identity}`."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    async def list_active(self) -> dict[str, Any]:
        return {"silences": await self._writer.ask_at_once(_active_silences)}

    async def add(self, request: Request) -> dict[str, Any]:
        body = await read_body(request, _SilenceRequest, '{"for": "2h", "model": "fraud"}')
        added = await self._writer.ask_at_once(partial(_add_silence, body))
        covered = " ".join(f"{label}={value!r}" for label, value in added["match"].items()) or "every alert"
        log.info("Added the silence %s of %s, until %s", added["id"], covered, added["ends"])
        return added

    async def remove(self, identity: str) -> dict[str, Any]:
        removed = await self._writer.ask_at_once(partial(_remove_silence, identity))
        if removed is None:
            raise HTTPException(404, f"No silence has the id {identity}. It may have expired.")
        log.info("Removed the silence %s", identity)
        return removed


def _active_silences(state: LoadedState) -> list[dict[str, Any]]:
    engine, wall = state.engine, state.clock.now()
    return [_silence_json(silence, engine) for silence in engine.silences.active if silence.ends > wall]


def _add_silence(body: _SilenceRequest, state: LoadedState) -> dict[str, Any]:
    engine, wall = state.engine, state.clock.now()
    try:
        length = period(body.length)
    except ValueError as error:
        raise UserError(f"for: {error}.") from None
    _check_names(body, engine)
    if len(engine.silences.active) >= MAX_SILENCES:
        raise UserError(f"There are {MAX_SILENCES:,} silences already. Replace some with a broader one.")
    times = floor(wall, SECOND), ceil(wall + length, SECOND)
    silence = Silence(secrets.token_hex(4), body.labels, *times, body.comment)
    engine.silences.add(silence)
    state.changed = True
    return _silence_json(silence, engine)


def _check_names(body: _SilenceRequest, engine: Engine) -> None:
    """Refuses an unknown model, alert, incident, tag or segment. Such a silence would stop no alert."""
    _require_known("model", body.model, list(engine.models))
    _require_known("alert", body.alert, list(ALERT_NAMES))
    if body.incident and not any(alert.incident == body.incident for alert in engine.firing):
        raise UserError(f"incident: no incident with the id {body.incident!r} is firing.")
    tagged = [*(model.settings.tags for model in engine.models.values()), *(alert.tags for alert in engine.firing)]
    for name, value in body.tags.items():
        _require_known("tag", name, sorted({name for tags in tagged for name in tags}))
        _require_known("tag", f"{name}={value}", sorted({f"{name}={tags[name]}" for tags in tagged if name in tags}))
    models = [model for name, model in engine.models.items() if body.model in (None, name)]
    if body.segment:
        field, equals, value = body.segment.partition("=")
        _require_known("segment", field, sorted({name for model in models for name in model.settings.segments}))
        if equals and not value:
            raise UserError(f"segment: write {field}=VALUE, or {field} alone for all of its values.")


def _require_known(key: str, given: str | None, known: list[str]) -> None:
    if given is not None and given not in known:
        choice = f"the {key}s are {', '.join(known)}" if known else "none is configured"
        raise UserError(f"{key}: there is no {key} {given!r}; {choice}.")


def _remove_silence(identity: str, state: LoadedState) -> dict[str, Any] | None:
    for silence in state.engine.silences.active:
        if silence.id == identity:
            state.engine.silences.remove(silence)
            state.changed = True
            return _silence_json(silence, state.engine)
    return None


def _silence_json(silence: Silence, engine: Engine) -> dict[str, Any]:
    return {
        "id": silence.id,
        "match": dict(silence.labels),
        "started": iso(silence.started),
        "ends": iso(silence.ends),
        "comment": silence.comment,
        "firing": sum(alert.ended is None and silence.covers(alert) for alert in engine.alerts),
    }
