"""Events posted over HTTP."""

import asyncio
from dataclasses import asdict, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
from fastapi import Request

from monitor.api.requests import Refusal, chunks
from monitor.engine.engine import Counts
from monitor.ingest.batch import Kind, Records, Reject
from monitor.ingest.json import MAX_DEPTH, as_document, json_shape, read_json
from monitor.report.build import event_counts
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.service import Service
from monitor.runtime.daemon.state import Post

LARGEST_BODY = 16 << 20
MAX_EVENTS = 200_000
MAX_BYTES_WAITING = 64 << 20
MAX_EVENTS_WAITING = 1_000_000
MAX_REQUESTS_WAITING = 256
EVENT_BATCH_SIZE = 20_000
"""Each gets a row as wide as its model's classes and features, however short its text."""
REJECTS_SHOWN = 20
_JSON, _LINES = "application/json", "application/x-ndjson"
_CLOUDEVENTS = "application/cloudevents+json", "application/cloudevents-batch+json"


class Intake:
    """Used on the server's event loop alone."""

    def __init__(self, service: Service | Worker) -> None:
        self._service = service
        self._requests = self._bytes = self._events = 0

    async def take(self, request: Request, kind: Kind) -> dict[str, Any]:
        media = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        media = _JSON if media in _CLOUDEVENTS else media
        if media not in (_JSON, _LINES) or request.headers.get("content-encoding", "identity") != "identity":
            raise Refusal("wrong_type", f"Send uncompressed events with the Content-Type {_JSON} or {_LINES}.")
        if request.query_params.get("history", "false") not in ("true", "false"):
            raise Refusal("bad_parameter", "history: should be true or false.")
        parts: list[bytes] = []
        size = count = 0
        self._requests += 1
        try:
            self._require_room()
            async for chunk in chunks(request, LARGEST_BODY, "send it in parts"):
                parts.append(chunk)
                size += len(chunk)
                self._bytes += len(chunk)
                self._require_room()
            body = b"".join(parts)
            parts.clear()
            count = _count_events(body, media)
            self._events += count
            self._require_room()
            counts, rejects = await self._store(request, body, media, kind)
        finally:
            parts.clear()
            self._requests -= 1
            self._bytes -= size
            self._events -= count
        events = event_counts(counts)
        return {**events, "events": events, "rejects": [asdict(reject) for reject in rejects]}

    def _require_room(self) -> None:
        if (
            self._requests > MAX_REQUESTS_WAITING
            or self._bytes > MAX_BYTES_WAITING
            or self._events > MAX_EVENTS_WAITING
        ):
            raise Refusal("overloaded", "The daemon is busy; send these events again.", {"Retry-After": "1"})

    async def _store(self, request: Request, body: bytes, media: str, kind: Kind) -> tuple[Counts, list[Reject]]:
        sender = f"POST {request.url.path} from {request.client.host if request.client else 'unknown'}"
        is_history = request.query_params.get("history") == "true"
        # As a CloudEvent's are spelt on Kafka.
        headers = {f"ce_{name[3:]}": unquote(text) for name, text in request.headers.items() if name.startswith("ce-")}
        headers["content-type"] = request.headers["content-type"]

        def task(post: Post) -> tuple[Counts, list[Reject]]:
            whole = replace(
                _records(body, media, kind, sender), envelope=lambda _: (None, headers), is_history=is_history
            )
            counts, shown = Counts(), list[Reject]()
            for at in range(0, len(whole.payloads), EVENT_BATCH_SIZE):
                part = slice(at, at + EVENT_BATCH_SIZE)
                found, rejects = post(replace(whole, payloads=whole.payloads[part], positions=whole.positions[part]))
                counts.add(found.statuses, rejects)
                shown += rejects[: REJECTS_SHOWN - len(shown)]
            return counts, shown

        return await asyncio.wrap_future(self._service.accept(task))


def _count_events(body: bytes, media: str) -> int:
    """Before anything is parsed, since an event takes a hundred times more memory than its shortest text."""
    if media == _LINES:
        count = body.count(b"\n") + (body.count(b"\r") - body.count(b"\r\n") if b"\r" in body else 0)
        count += not body.endswith((b"\n", b"\r"))
    elif body.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"["):
        depth, count = json_shape(body)
        if depth > MAX_DEPTH + 1:
            raise Refusal("too_deep", f"An event in the array is nested over {MAX_DEPTH} deep; leave it out.")
    else:
        count = 1
    if count > MAX_EVENTS:
        what = "lines" if media == _LINES else "events"
        raise Refusal("too_many_events", f"The body has {count:,} {what}; send at most {MAX_EVENTS:,} at a time.")
    return count


def _records(body: bytes, media: str, kind: Kind, sender: str) -> Records:
    if media == _LINES:
        lines = {at: line for at, line in enumerate(body.splitlines(), 1) if line.strip()}
        return Records(kind, list(lines.values()), np.array(list(lines), np.int64), lambda at: f"{sender}, line {at}")
    whole = read_json(body)
    events = [as_document(value) for value in (whole if isinstance(whole, list) else [whole])]
    return Records(kind, events, np.arange(len(events)) + 1, lambda at: f"{sender}, event {at}")
