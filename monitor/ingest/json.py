"""Parses the bytes of records as JSON, which is the decoder's first step.

Bad JSON raises nothing here. It becomes an `Unreadable`, so that one bad record does not hold up the others.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from monitor.ingest import parse
from monitor.ingest.batch import Document, Unreadable

MAX_DEPTH = 500
"""An event that is nested up to this deep is always read. The parsers fail at some greater depth.

The limit is not enforced exactly, because measuring each event's depth first would slow down every event.
"""
MAX_EXCERPT_LENGTH = 1000
"""The number of characters that a reject keeps of its event, and of its explanation."""

# A mark is a byte that gives JSON its structure: a quotation mark, a bracket, a brace or a comma.
_MARK_BATCH_SIZE = 1 << 20
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE_BY_BYTE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_SENT_PATH = re.compile(rb',?"\$path":"(?:[^"\\]|\\.)*"?')
_decode_strictly = msgspec.json.Decoder().decode
_decode_object = msgspec.json.Decoder(dict).decode


def read_json(payload: bytes) -> Any:
    """Return the JSON value in `payload`, or an `Unreadable` that says what is wrong with it."""
    try:
        return _decode_strictly(payload)
    except (ValueError, RecursionError):
        pass
    try:
        # Python producers write NaN and Infinity, which only the standard library reads.
        value = json.loads(payload.decode("utf-8-sig"))
        # The standard library also accepts half a surrogate pair, which is not text. Encoding it raises.
        msgspec.json.encode(value)
    except RecursionError:
        return Unreadable("too_deep", f"it is nested over {MAX_DEPTH} deep", excerpt(payload))
    except ValueError as error:
        return Unreadable("invalid_json", f"not JSON: {error}", excerpt(payload))
    return value


def read_documents(payloads: Sequence[Any]) -> tuple[dict[int, Document], dict[int, Unreadable]]:
    """Parse a batch of payloads. Return the JSON objects and the unreadable payloads, both by index in the batch.

    A payload may be bytes, or a value that its source has already parsed. A tombstone (None) is in neither result.
    """
    values: list[Any] = []
    remaining = iter(payloads)
    if payloads and isinstance(payloads[0], dict) and set(map(type, payloads)) == {dict}:
        values += remaining
    while len(values) < len(payloads):
        # `extend` keeps what it read before an error, so the fast path resumes after each unusual payload.
        try:
            values.extend(map(_decode_object, remaining))
        except (ValueError, TypeError, RecursionError):
            payload = payloads[len(values)]
            if payload is not None:
                payload = as_document(read_json(payload) if isinstance(payload, bytes) else payload)
            values.append(payload)
    if set(map(type, values)) <= {dict}:
        return dict(enumerate(values)), {}
    return (
        {index: value for index, value in enumerate(values) if isinstance(value, dict)},
        {index: value for index, value in enumerate(values) if isinstance(value, Unreadable)},
    )


def as_document(value: Any) -> Document | Unreadable:
    """Return a parsed value unchanged if it is an object, and an `Unreadable` otherwise."""
    if isinstance(value, dict | Unreadable):
        return value
    return Unreadable("not_an_object", "an event is one JSON object", parse.short_repr(value))


def excerpt(payload: object) -> str:
    """Return the start of a payload as text, to be kept with its reject. The path of a sender's file is not kept."""
    if isinstance(payload, bytes):
        return _SENT_PATH.sub(b"", payload[:MAX_EXCERPT_LENGTH]).decode(errors="backslashreplace")
    if isinstance(payload, Unreadable):
        return payload.text[:MAX_EXCERPT_LENGTH]
    if isinstance(payload, dict):
        payload = {key: value for key, value in payload.items() if key != "$path"}
    try:
        return json.dumps(payload, default=str)[:MAX_EXCERPT_LENGTH]
    except (TypeError, ValueError, RecursionError):
        # The keys of a Parquet map may be of a type that JSON does not allow.
        return parse.short_repr(payload)


class JsonShape(NamedTuple):
    depth: int
    """The deepest nesting of arrays and objects."""
    entries: int
    """The number of entries in the outermost array or object, counted as its commas plus one."""


def json_shape(text: bytes) -> JsonShape:
    """Measure JSON without parsing it, so that an oversized HTTP body can be refused before it takes up memory.

    The result is meaningless for the part of `text` after the first syntax error.

    >>> json_shape(b'[{"a": [1, 2]}, "x,y", 3]')
    JsonShape(depth=3, entries=3)
    """
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Only quotation marks, brackets and commas matter. Most strings are then reduced to two quotation marks, which can
    # be dropped without changing what is inside a string.
    all_marks = np.frombuffer(text.translate(None, _ALL_BUT_MARKS).replace(b'""', b""), np.uint8)
    max_depth, entries, depth, in_string = 0, 1, 0, False
    for start in range(0, len(all_marks), _MARK_BATCH_SIZE):
        marks = all_marks[start : start + _MARK_BATCH_SIZE]
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        depths = np.cumsum(_DEPTH_CHANGE_BY_BYTE[marks] * ~quoted, dtype=np.int32) + depth
        entries += int(np.count_nonzero((marks == ord(",")) & ~quoted & (depths == 1)))
        max_depth, depth, in_string = max(max_depth, int(depths.max())), int(depths[-1]), bool(quoted[-1])
    return JsonShape(max_depth, entries)
