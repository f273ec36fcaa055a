"""Takes the events that are posted to `/v1/predictions` and `/v1/outcomes`, and hands them to the pipeline.

The limits here bound the memory in use. A request that is too large by itself gets status 413. A request that would
take all the waiting requests together over a MAX_..._WAITING limit gets status 429.
"""

import asyncio
import sys
from dataclasses import asdict, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
from fastapi import Request
from starlette.datastructures import Headers

from monitor.api.requests import Refusal, body_chunks, media_type
from monitor.engine.counts import Answer
from monitor.ingest.batch import Kind, Records, Reject
from monitor.ingest.json import MAX_DEPTH, as_document, json_shape, read_json
from monitor.ingest.kserve import events as kserve_events
from monitor.ingest.parts import TooMany, cut_into_parts
from monitor.report.build import event_counts
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.commands import Post
from monitor.runtime.daemon.service import Service

MAX_BODY_BYTES = 16 << 20
MAX_EVENTS = 200_000
MAX_BYTES_WAITING = 64 << 20
MAX_EVENTS_WAITING = 1_000_000
MAX_REQUESTS_WAITING = 256
EVENT_BATCH_SIZE = 20_000
"""A request is decoded in batches, because each event becomes a row as wide as its model's classes and features."""
MAX_REJECTS_IN_ANSWER = 20
SWITCH_INTERVAL_SECONDS = 0.0002
"""While a request waits, a thread asks for Python's lock after this long. Storing one event gives the lock up hundreds
of times, in calls to SQLite, numpy and Arrow. With Python's 5 ms, it would take seconds beside a check or a page."""
_JSON, _LINES = "application/json", "application/x-ndjson"
_CLOUDEVENTS = "application/cloudevents+json", "application/cloudevents-batch+json"
_LOGGED = "kserve"
"""Stands for the media type of an event of KServe's logger, which is one message whatever its body is."""


def is_from_logger(headers: Headers) -> bool:
    """Whether a request is an event of KServe's inference logger."""
    return headers.get("ce-type") in kserve_events.TYPES


class Intake:
    """Counts the requests, bytes and events that are waiting. Only the server's event loop may use it."""

    def __init__(self, service: Service | Worker) -> None:
        self._service = service
        self._requests = self._bytes = self._events = 0
        self._usual_interval = sys.getswitchinterval()

    async def take(self, request: Request, kind: Kind, is_logged: bool = False) -> dict[str, Any]:
        """Reads a request, and answers with the count of each status once its events are durable.

        If `is_logged`, the request is an event of KServe's logger, which only models with `format: kserve` may take.
        """
        media = media_type(request)
        media = _JSON if media in _CLOUDEVENTS else media
        # The logger passes on its caller's content type, which may be a form's. A page on another site still cannot
        # post such an event, since a browser asks first before it sends a header such as Ce-Type.
        if is_logged:
            media = _LOGGED
        elif media not in (_JSON, _LINES):
            media = ""
        if not media or request.headers.get("content-encoding", "identity") != "identity":
            raise Refusal("wrong_type", f"Send uncompressed events with the Content-Type {_JSON} or {_LINES}.")
        if request.query_params.get("history", "false") not in ("true", "false"):
            raise Refusal("bad_parameter", "history: should be true or false.")
        parts: list[bytes] = []
        size = count = 0
        self._requests += 1
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        try:
            self._require_capacity()
            async for chunk in body_chunks(request, MAX_BODY_BYTES, "send it in parts"):
                parts.append(chunk)
                size += len(chunk)
                self._bytes += len(chunk)
                self._require_capacity()
            body = b"".join(parts)
            parts.clear()
            count = _count_events(body, media)
            self._events += count
            self._require_capacity()
            counts, rejects = await self._store(request, body, media, kind)
        finally:
            parts.clear()
            self._requests -= 1
            self._bytes -= size
            self._events -= count
            if not self._requests:
                sys.setswitchinterval(self._usual_interval)
        events = event_counts(counts)
        waiting = {"waiting": counts.waiting} if counts.waiting else {}
        return {**events, **waiting, "events": events, "rejects": [asdict(reject) for reject in rejects]}

    def _require_capacity(self) -> None:
        if (
            self._requests > MAX_REQUESTS_WAITING
            or self._bytes > MAX_BYTES_WAITING
            or self._events > MAX_EVENTS_WAITING
        ):
            raise Refusal("overloaded", "The daemon is busy; send these events again.", {"Retry-After": "1"})

    async def _store(self, request: Request, body: bytes, media: str, kind: Kind) -> tuple[Answer, list[Reject]]:
        sender = f"POST {request.url.path} from {request.client.host if request.client else 'unknown'}"
        is_history = request.query_params.get("history") == "true"
        headers = _as_kafka_headers(request.headers, is_escaped=media != _LOGGED)

        def task(post: Post) -> tuple[Answer, list[Reject]] | TooMany:
            whole = replace(
                _to_records(body, media, kind, sender), envelope=lambda _: (None, headers), is_history=is_history
            )
            counts, listed = Answer(), list[Reject]()
            parts = cut_into_parts(whole, self._service.settings.models.values(), EVENT_BATCH_SIZE, MAX_EVENTS)
            if isinstance(parts, TooMany):
                return parts
            for part in parts:
                batch_counts, rejects = post(
                    replace(whole, payloads=whole.payloads[part], positions=whole.positions[part])
                )
                counts.add(batch_counts.statuses, rejects)
                counts.waiting += batch_counts.waiting
                listed += rejects[: MAX_REJECTS_IN_ANSWER - len(listed)]
            return counts, listed

        result = await asyncio.wrap_future(self._service.accept(task))
        if isinstance(result, TooMany):
            raise Refusal("too_many_events", result.detail)
        return result


def _as_kafka_headers(headers: Headers, is_escaped: bool) -> dict[str, str]:
    """Returns a CloudEvent's headers under the names that the decoder expects: ce_id for ce-id.

    The standard has their values percent-encoded, but KServe's logger sends a caller's id as it came, in UTF-8.
    """
    return {
        f"ce_{name[3:]}": unquote(text) if is_escaped else text.encode("latin-1").decode(errors="backslashreplace")
        for name, text in headers.items()
        if name.startswith("ce-")
    } | {"content-type": headers.get("content-type", "")}


def _count_events(body: bytes, media: str) -> int:
    """Counts a body's events without parsing it, and raises Refusal for too many.

    A parsed event takes a hundred times more memory than its shortest text.
    """
    if media == _LINES:
        count = body.count(b"\n") + (body.count(b"\r") - body.count(b"\r\n") if b"\r" in body else 0)
        count += not body.endswith((b"\n", b"\r"))
    elif media != _LOGGED and body.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"["):
        depth, count = json_shape(body)
        if depth > MAX_DEPTH + 1:  # The array itself is one level.
            raise Refusal("too_deep", f"An event in the array is nested over {MAX_DEPTH} deep; leave it out.")
    else:
        count = 1
    if count > MAX_EVENTS:
        what = "lines" if media == _LINES else "events"
        raise Refusal("too_many_events", f"The body has {count:,} {what}; send at most {MAX_EVENTS:,} at a time.")
    return count


def _to_records(body: bytes, media: str, kind: Kind, sender: str) -> Records:
    if media == _LOGGED:
        message = kserve_events.as_message(body)
        return Records(kind, [message], np.ones(1, np.int64), lambda _: sender, format="kserve")
    if media == _LINES:
        lines = {number: line for number, line in enumerate(body.splitlines(), 1) if line.strip()}
        return Records(
            kind, list(lines.values()), np.array(list(lines), np.int64), lambda number: f"{sender}, line {number}"
        )
    whole = read_json(body)
    events = [as_document(value) for value in (whole if isinstance(whole, list) else [whole])]
    return Records(kind, events, np.arange(len(events)) + 1, lambda number: f"{sender}, event {number}")
