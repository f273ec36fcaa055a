"""Bytes to JSON objects."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from monitor.events import parse
from monitor.events.batch import Document, Unreadable
from monitor.events.outline import DEEPEST

KEPT_OF_A_REJECT = 1000
"""Characters."""

_decode_strictly = msgspec.json.Decoder().decode
_decode_object = msgspec.json.Decoder(dict).decode


def read_json(payload: bytes) -> Any:
    """The value, or Unreadable."""
    try:
        return _decode_strictly(payload)
    except (ValueError, RecursionError):
        pass
    try:
        # Python producers write NaN and Infinity, which only the standard library reads.
        value = json.loads(payload.decode("utf-8-sig"))
        # It also lets half a surrogate pair through, which is not text.
        msgspec.json.encode(value)
    except RecursionError:
        return Unreadable("too_deep", f"it is nested over {DEEPEST} deep", excerpt(payload))
    except ValueError as error:
        return Unreadable("invalid_json", f"not JSON: {error}", excerpt(payload))
    return value


def read_documents(payloads: Sequence[Any]) -> tuple[dict[int, Document], dict[int, Unreadable]]:
    """By position. A tombstone is in neither."""
    values: list[Any] = []
    rest = iter(payloads)
    if payloads and isinstance(payloads[0], dict) and set(map(type, payloads)) == {dict}:
        values += rest
    while len(values) < len(payloads):
        # What was read before an error stays in the list, so an odd payload costs the others nothing.
        try:
            values.extend(map(_decode_object, rest))
        except (ValueError, TypeError, RecursionError):
            odd = payloads[len(values)]
            values.append(odd if odd is None else as_document(read_json(odd) if isinstance(odd, bytes) else odd))
    if set(map(type, values)) <= {dict}:
        return dict(enumerate(values)), {}
    return (
        {at: value for at, value in enumerate(values) if isinstance(value, dict)},
        {at: value for at, value in enumerate(values) if isinstance(value, Unreadable)},
    )


def as_document(value: Any) -> Document | Unreadable:
    if isinstance(value, dict | Unreadable):
        return value
    return Unreadable("not_an_object", "an event is one JSON object", parse.shown(value))


def excerpt(payload: object) -> str:
    if isinstance(payload, bytes):
        return payload[:KEPT_OF_A_REJECT].decode(errors="backslashreplace")
    if isinstance(payload, Unreadable):
        return payload.text[:KEPT_OF_A_REJECT]
    try:
        return json.dumps(payload, default=str)[:KEPT_OF_A_REJECT]
    except (TypeError, ValueError, RecursionError):
        # A Parquet map's keys may be of any type.
        return parse.shown(payload)
