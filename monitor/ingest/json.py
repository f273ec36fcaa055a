"""Bytes to JSON objects.

How deep some JSON is and how long its outermost list, found without making an object of any of it.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from monitor.ingest import parse
from monitor.ingest.batch import Document, Unreadable

MAX_DEPTH = 500
"""An event this deep is always read. The parsers give up somewhere past it, and looking first would slow each event."""
_MARK_BATCH_SIZE = 1 << 20
_NO_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


KEPT_OF_A_REJECT = 1000
"""Characters."""

_decode_strictly = msgspec.json.Decoder().decode
_decode_object = msgspec.json.Decoder(dict).decode


class JsonShape(NamedTuple):
    depth: int
    entries: int  # one more than the commas at the first level


def json_shape(text: bytes) -> JsonShape:
    """Means nothing past the first place where the text is not JSON."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Two quotation marks in a row change nothing about what is within a string, and most strings leave just those.
    marks = np.frombuffer(text.translate(None, _NO_MARKS).replace(b'""', b""), np.uint8)
    deepest, entries, depth, is_quoted = 0, 1, 0, False
    for at in range(0, len(marks), _MARK_BATCH_SIZE):
        some = marks[at : at + _MARK_BATCH_SIZE]
        quoted = np.logical_xor.accumulate(some == ord('"')) ^ is_quoted
        depths = np.cumsum(_STEPS[some] * ~quoted, dtype=np.int32) + depth
        entries += int(np.count_nonzero((some == ord(",")) & ~quoted & (depths == 1)))
        deepest, depth, is_quoted = max(deepest, int(depths.max())), int(depths[-1]), bool(quoted[-1])
    return JsonShape(deepest, entries)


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
        return Unreadable("too_deep", f"it is nested over {MAX_DEPTH} deep", excerpt(payload))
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
    return Unreadable("not_an_object", "an event is one JSON object", parse.short_repr(value))


def excerpt(payload: object) -> str:
    if isinstance(payload, bytes):
        return payload[:KEPT_OF_A_REJECT].decode(errors="backslashreplace")
    if isinstance(payload, Unreadable):
        return payload.text[:KEPT_OF_A_REJECT]
    try:
        return json.dumps(payload, default=str)[:KEPT_OF_A_REJECT]
    except (TypeError, ValueError, RecursionError):
        # A Parquet map's keys may be of any type.
        return parse.short_repr(payload)
