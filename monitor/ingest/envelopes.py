"""Unwraps CloudEvents and Debezium messages into plain events, before the decoder reads their fields.

The plain event gains four reserved keys. Field paths can refer to `$key`, `$headers` and `$envelope`. The fourth,
`$defaults`, holds the values that the envelope offers for fields that the event lacks, such as its id and timestamp.
"""

import base64
from collections.abc import Callable, Mapping
from typing import Any

from monitor.config.source import Format
from monitor.ingest.batch import Document, Kind, Records, Unreadable
from monitor.ingest.json import as_document, excerpt, read_json

KEY, HEADERS, ENVELOPE, DEFAULTS = "$key", "$headers", "$envelope", "$defaults"
PATH = "$path"
"""The absolute path or the URL of a message's file. The file's reader adds it, and `send` posts it with the message."""
LINE = "$line"
"""The number of a message's line or row in its file. The file's reader adds it if a model reads it."""
FORMATS_WITH_PATH: tuple[str, ...] = ("sagemaker",)
"""The formats whose adapters read PATH."""
CARRIED = (KEY, HEADERS, PATH, LINE)
"""The reserved keys that a message gets from its source, and passes on to its events."""
ATTRIBUTE_PREFIX = "ce_"
_STRUCTURED_CONTENT_TYPE = "application/cloudevents"

Unwrapped = Document | Unreadable | None
"""The event, or the reason why it cannot be unwrapped. None means a valid message that holds no event."""


def _unwrap_cloudevent(message: Document, kind: Kind) -> Unwrapped:
    """Unwrap CloudEvents 1.0, in binary mode (attributes in Kafka headers) or structured mode (event under `data`)."""
    headers = message.get(HEADERS)
    if isinstance(headers, dict) and _is_binary_mode(message, headers):
        attributes = header_attributes(headers)
        event: Document | Unreadable = message
    elif "specversion" in message:
        attributes, event = message, _structured_data(message)
    else:
        return Unreadable(
            "bad_envelope",
            "not a CloudEvent: it has neither the key specversion nor the header ce_specversion",
            excerpt(message),
        )
    # An outcome's CloudEvent has an id of its own, so the id of its prediction is in `subject`.
    subject = attributes.get("subject") if kind == "outcome" else None
    defaults = {"id": subject or attributes.get("id"), "ts": attributes.get("time")}
    return event if isinstance(event, Unreadable) else with_reserved_keys(event, message, attributes, defaults)


def _is_binary_mode(message: Document, headers: Document) -> bool:
    """Return whether a CloudEvent is in binary mode, with its attributes in the Kafka headers.

    The content type decides where there is one, since a structured event may repeat its attributes in headers.
    """
    if f"{ATTRIBUTE_PREFIX}specversion" not in headers:
        return False
    for name, value in headers.items():
        if value and str(name).lower() == "content-type":
            return not str(value).strip().lower().startswith(_STRUCTURED_CONTENT_TYPE)
    return not ("specversion" in message and {"data", "data_base64"} & message.keys())


def _structured_data(message: Document) -> Document | Unreadable:
    """Return the event in a structured CloudEvent, which may be an object, JSON text, or JSON in Base64."""
    data: Any = message.get("data")
    if "data_base64" in message:
        try:
            data = base64.b64decode(message["data_base64"], validate=True)
        except (ValueError, TypeError):
            return Unreadable("bad_envelope", "the CloudEvent's data_base64 is not Base64", excerpt(message))
    if isinstance(data, str):
        data = data.encode()
    return as_document(read_json(data) if isinstance(data, bytes) else data or {})


def _unwrap_debezium(message: Document, kind: Kind) -> Unwrapped:
    """Unwrap a change to a database row.

    Creating (c), snapshotting (r) or updating (u) a row gives that row as the event. Deleting (d) an outcome's row
    retracts the outcome. Deleting a prediction's row is ignored, as are truncations (t) and logical messages (m).
    """
    change = message["payload"] if isinstance(message.get("payload"), dict) else message
    operation, source = change.get("op"), change.get("source")
    if operation in ("t", "m") or (operation == "d" and kind == "prediction"):
        return None
    row = change.get("before" if operation == "d" else "after")
    if operation not in ("c", "r", "u", "d") or not isinstance(row, dict):
        return Unreadable(
            "bad_envelope",
            "not a Debezium change: it needs `op`, and the row under `after` or `before`",
            excerpt(message),
        )
    defaults = {"ts": source.get("ts_ms") if isinstance(source, dict) else None, "retract": operation == "d"}
    return with_reserved_keys(row, message, change, defaults)


def is_placeholder(value: Any, defaults: Document) -> bool:
    """Return whether a value is a filler that Debezium put in a column of a deleted row.

    Where a delete carries only the row's primary key, Debezium fills a NOT NULL timestamp column with the epoch.
    """
    return bool(defaults.get("retract")) and (value == 0 or str(value).startswith("1970-01-01"))


def message_at(records: Records, index: int) -> Document | None:
    """Return a record with its headers, or None if it is no JSON object."""
    payload = records.payloads[index]
    message = read_json(payload) if isinstance(payload, bytes) else payload
    if not isinstance(message, dict):
        return None
    return message | {HEADERS: records.envelope(index)[1]} if records.envelope else message


def header_attributes(headers: Mapping[str, Any]) -> Document:
    """Return the attributes that a CloudEvent in binary mode has in its Kafka headers."""
    return {
        name.removeprefix(ATTRIBUTE_PREFIX): text for name, text in headers.items() if name.startswith(ATTRIBUTE_PREFIX)
    }


def with_reserved_keys(event: Document, message: Document, envelope: Document, defaults: Document) -> Document:
    return event | {ENVELOPE: envelope, DEFAULTS: defaults} | {name: message.get(name) for name in CARRIED}


UNWRAPPERS: dict[Format, Callable[[Document, Kind], Unwrapped]] = {
    "cloudevents": _unwrap_cloudevent,
    "debezium": _unwrap_debezium,
}
