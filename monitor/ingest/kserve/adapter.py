"""Turns the events of KServe's inference logger into predictions, for `format: kserve`.

The logger sends a call's request and its response apart. `half_of` says how to pair these two *halves*, and `unpack`
splits a response into rows, with the inputs of its request if that came. A row has these keys:

- `features`: its inputs by name, and `input`: the same as the caller sent them.
- `output`: its answer, and `outputs`: the parts of the answer that have names.

A caller chooses the names of its inputs, so none of them is at the top level, where it could pass for a label or an id.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from monitor.config.source import KSERVE_COMPONENT, KSERVE_SERVICE, Source
from monitor.ingest.batch import Document, Kind, Unreadable
from monitor.ingest.calls import OUTPUT, Unpacked, call_events, named_inputs
from monitor.ingest.envelopes import CARRIED
from monitor.ingest.json import excerpt
from monitor.ingest.kserve.bodies import Body, input_rows, output_rows, read_body
from monitor.ingest.kserve.events import LoggedEvent, passed_on, read_event
from monitor.ingest.timestamps import parse_timestamp

REQUEST = "$request"
"""The reserved key under which a response's message has its request's message."""
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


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


def unpack(message: Document, source: Source, kind: Kind) -> Unpacked:
    """Return the rows of a response, which may have its request under REQUEST. A request by itself has no rows."""
    try:
        event = read_event(message)
    except ValueError as error:
        return [Unreadable("bad_envelope", str(error), excerpt(message))]
    attributes = event.attributes
    # A transformer logs the same call as its predictor, under another id.
    if KSERVE_COMPONENT not in source.where and attributes.get("component") not in (None, "", "predictor"):
        return []
    envelope = attributes | {name: _by_path(passed_on(attributes, name)) for name in ("metadata", "annotations")}
    defaults = {"id": attributes["id"], "ts": attributes.get("time")}
    if KSERVE_SERVICE not in source.where:
        defaults["model"] = attributes.get("inferenceservicename")
    call = {name: message.get(name) for name in CARRIED}
    try:
        response = _body_of(event)
        if response is None or event.is_request:
            return []
        request = _body_of(read_event(message[REQUEST])) if isinstance(message.get(REQUEST), dict) else None
        call = response.document | {"request": request.document if request else None} | call
        defaults["id"] = _call_id(attributes["id"], response.document.get("id"))
        defaults["version"] = response.document.get("model_version")
        rows = _rows(request, response, source.columns)
    except ValueError as error:
        rows = [Unreadable("bad_envelope", str(error), excerpt(message))]
    return call_events(rows, call, envelope, defaults)


def without_values(request: Document) -> Document:
    """Return a request's message with null for each input. Its shape still shows whether its response fits it."""
    event = read_event(request)
    body = _body_of(event)
    columns = _nulled(body.columns) if body else {None: []}
    names = ("type", "id", "time", "namespace", "inferenceservicename", "component")
    data = {"instances": columns[None]} if None in columns else {"inputs": columns}
    return {name: event.attributes.get(name) for name in names} | {"specversion": "1.0", "data": data}


def _nulled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _nulled(each) for key, each in value.items()}
    if isinstance(value, list):
        return [None] * len(value) if {list, dict}.isdisjoint(map(type, value)) else [*map(_nulled, value)]
    return None


def _body_of(event: LoggedEvent) -> Body | None:
    # Both halves have the request's content type. A GET has none, and its answer may be text, such as metrics.
    is_text = isinstance(event.body, bytes) and not event.body.lstrip().startswith((b"{", b"["))
    if is_text and not event.is_request and not event.attributes.get("datacontenttype"):
        return None
    try:
        return read_body(event.body, event.is_request)
    except ValueError as error:
        raise ValueError(f"in KServe's {'request' if event.is_request else 'response'}, {error}") from None


def _call_id(event_id: str, body_id: Any) -> Any:
    """Choose between `Ce-Id` and V2's `id` the one that the caller knows, and so can put on a label.

    Where the caller gave none, the logger and the model server each make up a UUID. Only the server's is sent back.
    The request is not consulted, so that a call has the same id whether or not its request came.
    """
    is_made_up = isinstance(body_id, str) and _UUID.fullmatch(body_id) and not _UUID.fullmatch(event_id)
    return event_id if is_made_up or body_id in (None, "") else body_id


def _rows(request: Body | None, response: Body, columns: Sequence[str]) -> Unpacked:
    outputs = output_rows(response)
    answers = [
        {OUTPUT: output, "output": _sole(output, response), "outputs": _by_path(output) if type(output) is dict else {}}
        for output in outputs
    ]
    if request is None:
        return [*answers]
    rows: Unpacked = []
    for answer, given in zip(answers, input_rows(request, len(outputs), len(columns)), strict=True):
        features = _features(given, request, columns)
        inputs = {"input": _sole(given, request), "features": features}
        rows.append(features if isinstance(features, Unreadable) else answer | inputs)
    return rows


def _sole(row: Any, body: Body) -> Any:
    """Return the value of a row that has one tensor, and any other row as it is."""
    return next(iter(row.values())) if len(body.columns) == 1 and None not in body.columns else row


def _features(row: Any, request: Body, columns: Sequence[str]) -> Document | Unreadable:
    """Name a row's inputs. Tensors keep their own names, and `columns` names their values in order."""
    if None in request.columns or not columns or all(name in row for name in columns):
        return named_inputs(row, columns)
    values = [value for part in row.values() for value in (part if isinstance(part, list) else [part])]
    named = named_inputs(values, columns)
    return named if isinstance(named, Unreadable) else row | named


def _by_path(values: Document) -> Document:
    """Nest the keys that have dots, so that a path reaches them.

    >>> _by_path({"example.com/version": "v2", "team": "risk"})
    {'example': {'com/version': 'v2'}, 'team': 'risk'}
    """
    nested: Document = {}
    for key, value in values.items():
        *parents, last = str(key).split(".")
        if parents and parents[0] in values:
            continue  # The path leads into that key's value.
        node: Any = nested
        for parent in parents:
            node = node.setdefault(parent, {}) if isinstance(node, dict) else None
        if isinstance(node, dict):
            node[last] = value
    return nested
