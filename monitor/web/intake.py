"""Events posted over HTTP."""

import asyncio
from dataclasses import asdict, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
from fastapi import HTTPException, Request

from monitor.daemon.session import Session
from monitor.daemon.writer import Writer
from monitor.engine.engine import Counts
from monitor.events.batch import Kind, Records, Reject
from monitor.events.documents import as_document, read_json
from monitor.report.build import event_counts

LARGEST_BODY = 16 << 20
MOST_BYTES_WAITING = 64 << 20
MOST_REQUESTS_WAITING = 256
REJECTS_SHOWN = 20
_JSON, _LINES = "application/json", "application/x-ndjson"
_CLOUDEVENTS = "application/cloudevents+json", "application/cloudevents-batch+json"


class Intake:
    """Used on the server's event loop alone."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._requests = self._bytes = 0

    async def take(self, request: Request, kind: Kind) -> dict[str, Any]:
        media = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        media = _JSON if media in _CLOUDEVENTS else media
        if media not in (_JSON, _LINES) or request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, f"Send uncompressed events with the Content-Type {_JSON} or {_LINES}.")
        if self._requests >= MOST_REQUESTS_WAITING or self._bytes >= MOST_BYTES_WAITING:
            raise HTTPException(429, "The daemon is busy; send these events again.", {"Retry-After": "1"})
        body = bytearray()
        self._requests += 1
        try:
            async for chunk in request.stream():
                body += chunk
                self._bytes += len(chunk)
                if len(body) > LARGEST_BODY:
                    raise HTTPException(413, f"The body is over {LARGEST_BODY >> 20} MiB; send it in parts.")
            sender = f"POST {request.url.path} from {request.client.host if request.client else 'unknown'}"
            is_history = request.query_params.get("history") == "true"
            # As a CloudEvent's are spelt on Kafka.
            headers = {
                f"ce_{name[3:]}": unquote(text) for name, text in request.headers.items() if name.startswith("ce-")
            }

            def post(session: Session) -> tuple[Counts, list[Reject]]:
                records = _records(bytes(body), media, kind, sender)
                return session.post(replace(records, envelope=lambda _: (None, headers), is_history=is_history))

            future = self._writer.submit(post)
            counts, rejects = await asyncio.wrap_future(future)
        finally:
            self._requests -= 1
            self._bytes -= len(body)
        events = event_counts(counts)
        return {**events, "events": events, "rejects": [asdict(reject) for reject in rejects[:REJECTS_SHOWN]]}


def _records(body: bytes, media: str, kind: Kind, sender: str) -> Records:
    if media == _LINES:
        lines = {at: line for at, line in enumerate(body.splitlines(), 1) if line.strip()}
        return Records(kind, list(lines.values()), np.array(list(lines), np.int64), lambda at: f"{sender}, line {at}")
    whole = read_json(body)
    events = [as_document(value) for value in (whole if isinstance(whole, list) else [whole])]
    return Records(kind, events, np.arange(len(events)) + 1, lambda at: f"{sender}, event {at}")
