"""Reads one event of KServe's inference logger: the attributes of a request or a response, and its body.

The same event comes in three wrappings. The logger posts a CloudEvent in binary mode, with its attributes in headers.
A broker may pass that on in structured mode. To a bucket, the logger writes a record with the body in Base64.
"""

import base64
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from monitor.ingest import parse
from monitor.ingest.batch import Document, Records
from monitor.ingest.envelopes import ATTRIBUTE_PREFIX, HEADERS, header_attributes
from monitor.ingest.json import read_json

REQUEST_TYPE, RESPONSE_TYPE = TYPES = (
    "org.kubeflow.serving.inference.request",
    "org.kubeflow.serving.inference.response",
)
_RECORD_KEYS = {
    "reqtype": "type",
    "id": "id",
    "occurrencetime": "time",
    "contenttype": "datacontenttype",
    "inferenceservice": "inferenceservicename",
    **{name: name for name in ("namespace", "component", "endpoint", "metadata", "annotations")},
}
"""The keys of a bucket's record, each with its CloudEvents attribute. Their letter case depends on KServe's release."""


class LoggedEvent(NamedTuple):
    attributes: Document
    """The CloudEvent's attributes, such as `id`, `time` and `component`."""
    body: Document | bytes
    """The body of the request or the response. It is bytes if nothing has parsed it yet."""

    @property
    def is_request(self) -> bool:
        return bool(self.attributes["type"] == REQUEST_TYPE)


def is_logged(headers: Mapping[str, Any]) -> bool:
    """Return whether a message's headers, under their Kafka names, are those of an event of the logger."""
    return headers.get(f"{ATTRIBUTE_PREFIX}type") in TYPES


def as_message(body: bytes) -> Document:
    """Return the body of an event in binary mode as a JSON object, which is what the decoder takes.

    The logger passes on any body, such as an empty one, or JSON that binary tensors follow. Such a body is wrapped
    as in a structured CloudEvent.
    """
    if b"binary_data_size" not in body and isinstance(parsed := read_json(body), dict):
        return parsed
    return {"specversion": "1.0", "data_base64": base64.b64encode(body).decode()}


def with_any_bodies(records: Records) -> Records:
    """Return Kafka's records with `as_message` applied to those that are events of the logger in binary mode."""
    envelope = records.envelope
    if envelope is None or records.topic is None:
        return records
    payloads = [
        as_message(payload) if isinstance(payload, bytes) and is_logged(envelope(index)[1]) else payload
        for index, payload in enumerate(records.payloads)
    ]
    return replace(records, payloads=payloads)


def read_event(message: Document) -> LoggedEvent:
    """Unwrap a message. Raises ValueError if it is no event of the logger."""
    headers = message.get(HEADERS)
    if "specversion" in message and message.get("type") in TYPES:
        attributes = {name: value for name, value in _own(message).items() if name not in ("data", "data_base64")}
        if isinstance(headers, dict) and is_logged(headers):
            # The body may be a caller's own, so it does not overrule what the logger has put in the headers.
            attributes |= {name: text for name, text in _from_headers(headers).items() if name != "datacontenttype"}
        event = LoggedEvent(attributes, _structured_data(message))
    elif isinstance(headers, dict) and is_logged(headers):
        # A model server also takes a structured CloudEvent from its caller, and the logger passes that on whole.
        event = LoggedEvent(
            _from_headers(headers), _structured_data(message) if "specversion" in message else _own(message)
        )
    else:
        event = _from_record(message)
    call_id = parse.optional_id(event.attributes.get("id"))
    if call_id is None:
        raise ValueError("the logger's event has no id")
    event.attributes["id"] = call_id
    return event


def passed_on(attributes: Document, name: str) -> Document:
    """Return the `metadata` or the `annotations` of an event. A header that came once is its value, not a list."""
    given = attributes.get(name)
    if isinstance(given, str):
        given = read_json(given.encode())
    if not isinstance(given, dict):
        return {}
    return {key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in given.items()}


def _own(message: Document) -> Document:
    """Return a message without the reserved keys."""
    return {name: value for name, value in message.items() if isinstance(name, str) and not name.startswith("$")}


def _from_headers(headers: Mapping[str, Any]) -> Document:
    content_types = (text for name, text in headers.items() if name.lower() == "content-type")
    return header_attributes(headers) | {"datacontenttype": next(content_types, None)}


def _from_record(message: Document) -> LoggedEvent:
    record = {name.lower(): value for name, value in _own(message).items()}
    if record.get("reqtype") not in TYPES:
        raise ValueError(
            f"not an event of KServe's logger: it has no header Ce-Type, no type and no reqType that is {REQUEST_TYPE} "
            f"or {RESPONSE_TYPE}"
        )
    attributes = {name: record[key] for key, name in _RECORD_KEYS.items() if key in record}
    return LoggedEvent(attributes, _from_base64(record.get("bytes"), "the record's bytes"))


def _structured_data(message: Document) -> Document | bytes:
    if "data_base64" in message:
        return _from_base64(message["data_base64"], "the CloudEvent's data_base64")
    data = message.get("data")
    if data is None or isinstance(data, str):
        return (data or "").encode()
    if not isinstance(data, dict):
        raise ValueError(f"the CloudEvent's data is {parse.short_repr(data)}, and not a JSON object")
    return data


def _from_base64(text: Any, what: str) -> bytes:
    try:
        return base64.b64decode(text or "", validate=True)
    except (ValueError, TypeError):
        raise ValueError(f"{what} is not Base64") from None
