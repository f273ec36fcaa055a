"""Bytes to JSON objects."""

import json
from typing import Any

import msgspec

from monitor.events import parse
from monitor.events.batch import Document, Unreadable

KEPT_OF_A_REJECT = 1000
"""Characters."""

_decode_strictly = msgspec.json.Decoder().decode


def read_json(payload: bytes) -> Any:
    """The value, or Unreadable."""
    try:
        return _decode_strictly(payload)
    except (ValueError, RecursionError):
        pass
    try:
        # Python producers write NaN and Infinity, which only the standard library reads.
        value = json.loads(payload)
        # It also lets half a surrogate pair through, which is not text.
        msgspec.json.encode(value)
    except (ValueError, RecursionError) as error:
        return Unreadable("invalid_json", f"not JSON: {error}", excerpt(payload))
    return value


def as_document(value: Any) -> Document | Unreadable:
    if isinstance(value, dict | Unreadable):
        return value
    return Unreadable("not_an_object", "an event is one JSON object", parse.shown(value))


def excerpt(payload: object) -> str:
    if isinstance(payload, bytes):
        return payload[:KEPT_OF_A_REJECT].decode(errors="backslashreplace")
    return (payload.text if isinstance(payload, Unreadable) else json.dumps(payload, default=str))[:KEPT_OF_A_REJECT]
