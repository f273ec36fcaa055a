"""Foreign formats, each turned into a plain event. None is an envelope with no event in it."""

import base64
from collections.abc import Callable
from typing import Any

from monitor.config.source import Format
from monitor.ingest.batch import Document, Kind, Unreadable
from monitor.ingest.json import as_document, excerpt, read_json

KEY, HEADERS, ENVELOPE = "$key", "$headers", "$envelope"
DEFAULTS = "$defaults"
"""Holds, by field, what the envelope offers where the event itself has nothing."""
_ATTRIBUTE = "ce_"
_STRUCTURED = "application/cloudevents"

Unwrapped = Document | Unreadable | None


def _cloudevent(document: Document, kind: Kind) -> Unwrapped:
    """CloudEvents 1.0: binary, with its attributes in headers, or structured, with the event under `data`."""
    headers = document.get(HEADERS)
    if isinstance(headers, dict) and _is_binary(document, headers):
        attributes = {
            name.removeprefix(_ATTRIBUTE): text for name, text in headers.items() if name.startswith(_ATTRIBUTE)
        }
        data: Document | Unreadable = document
    elif "specversion" in document:
        attributes, data = document, _data(document)
    else:
        return Unreadable(
            "bad_envelope", "not a CloudEvent: it has no specversion, nor a header for it", excerpt(document)
        )
    # An outcome is an event of its own, and its subject is what it is about.
    about = attributes.get("subject") if kind == "outcome" else None
    defaults = {"id": about or attributes.get("id"), "ts": attributes.get("time")}
    return data if isinstance(data, Unreadable) else _wrapped(data, document, attributes, defaults)


def _is_binary(document: Document, headers: Document) -> bool:
    """The content type decides, since a structured event may repeat its attributes in headers."""
    if f"{_ATTRIBUTE}specversion" not in headers:
        return False
    for name, media in headers.items():
        if media and str(name).lower() == "content-type":
            return not str(media).strip().lower().startswith(_STRUCTURED)
    return not ("specversion" in document and {"data", "data_base64"} & document.keys())


def _data(event: Document) -> Document | Unreadable:
    data: Any = event.get("data")
    try:
        data = base64.b64decode(event["data_base64"], validate=True) if "data_base64" in event else data
    except (ValueError, TypeError):
        return Unreadable("bad_envelope", "the CloudEvent's data_base64 is not Base64", excerpt(event))
    data = data.encode() if isinstance(data, str) else data
    return as_document(read_json(data) if isinstance(data, bytes) else data or {})


def _debezium(document: Document, kind: Kind) -> Unwrapped:
    """A row's change. Deleting an outcome's row retracts it; a prediction, once made, stands."""
    change = document["payload"] if isinstance(document.get("payload"), dict) else document
    operation, source = change.get("op"), change.get("source")
    if operation in ("t", "m") or (operation == "d" and kind == "prediction"):
        return None
    row = change.get("before" if operation == "d" else "after")
    if operation not in ("c", "r", "u", "d") or not isinstance(row, dict):
        return Unreadable("bad_envelope", "not a Debezium change: it has no op with its row", excerpt(document))
    defaults = {"ts": source.get("ts_ms") if isinstance(source, dict) else None, "retract": operation == "d"}
    return _wrapped(row, document, change, defaults)


def is_filler(value: Any, defaults: Document) -> bool:
    """Where a deleted row comes with its key alone, Debezium gives the epoch for a time that cannot be null."""
    return bool(defaults.get("retract")) and (value == 0 or str(value).startswith("1970-01-01"))


def _wrapped(event: Document, message: Document, envelope: Document, defaults: Document) -> Document:
    return event | {ENVELOPE: envelope, DEFAULTS: defaults} | {name: message.get(name) for name in (KEY, HEADERS)}


UNWRAPPERS: dict[Format, Callable[[Document, Kind], Unwrapped]] = {"cloudevents": _cloudevent, "debezium": _debezium}
