"""Turns the events of KServe's inference logger into predictions, for `format: kserve`.

The logger sends a call's request and its response apart. `half_of` says how to pair these two *halves*.
"""

import json
from contextlib import suppress
from typing import NamedTuple

from monitor.ingest.batch import Document, Unreadable
from monitor.ingest.json import excerpt
from monitor.ingest.kserve_bodies import Body, read_body
from monitor.ingest.kserve_events import LoggedEvent, read_event
from monitor.ingest.timestamps import parse_timestamp

REQUEST = "$request"
"""The reserved key under which a response's message has its request's message."""


class Half(NamedTuple):
    key: str
    """What a call's two halves share, and no other call has: its namespace, service, component and id."""
    is_request: bool
    time: int | None
    """When the request came in or the response was complete, if the event says so."""


def half_of(message: Document) -> Half | Unreadable | None:
    """Say which half of which call a message is. None means a call that predicts nothing, such as a metadata GET."""
    try:
        event = read_event(message)
        if _body_of(event) is None:
            return None
    except ValueError as error:
        return Unreadable("bad_envelope", str(error), excerpt(message))
    names = [str(event.attributes.get(name) or "") for name in ("namespace", "inferenceservicename", "component", "id")]
    time = None
    with suppress(ValueError):  # The decoder rejects a response for its bad time.
        time = parse_timestamp(event.attributes.get("time") or "")
    return Half(json.dumps(names), event.is_request, time)


def _body_of(event: LoggedEvent) -> Body | None:
    # Both halves have the request's content type. A GET has none, and its answer may be text, such as metrics.
    is_text = isinstance(event.body, bytes) and not event.body.lstrip().startswith((b"{", b"["))
    if is_text and not event.is_request and not event.attributes.get("datacontenttype"):
        return None
    try:
        return read_body(event.body, event.is_request)
    except ValueError as error:
        raise ValueError(f"in KServe's {'request' if event.is_request else 'response'}, {error}") from None
