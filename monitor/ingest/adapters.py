"""Unpacks messages into plain events, by a source's `format` and `each`, before the decoder reads their fields.

An *adapter* is a pure function from one message to a list of events and `Unreadable`s. Each entry gets a status of its
own. A message that is not in the adapter's format gives one `Unreadable` with the reason `bad_envelope`, and is
rejected only if no other model takes it. To add a format, list its adapter in ADAPTERS.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import msgspec
import numpy as np

from monitor.config.source import Format, Source
from monitor.ingest import parse
from monitor.ingest.batch import Document, Kind, Unreadable
from monitor.ingest.calls import ELEMENT, PROBLEM, ROW, Unpacked, call_events, named_inputs, too_many_rows
from monitor.ingest.envelopes import DEFAULTS, ENVELOPE, UNWRAPPERS
from monitor.ingest.fields import FieldMapping
from monitor.ingest.kserve import adapter as kserve
from monitor.ingest.objects import ABSENT, Dicts, Parsed
from monitor.ingest.paths import value_at
from monitor.ingest.sagemaker import adapter as sagemaker

Adapter = Callable[[Document, Source, Kind], Unpacked]
"""An adapter may read `Source.layout`'s settings. Models that agree on those share one call of it."""

MAX_SHARED_SIZE = 16 << 20
"""The most characters of a call's own values, such as those at `$message.` paths, that all its rows may read."""


def _unwrap(envelope: Format, message: Document, source: Source, kind: Kind) -> Unpacked:
    event = UNWRAPPERS[envelope](message, kind)
    return [] if event is None else [event]


ADAPTERS: dict[Format, Adapter] = {
    "cloudevents": partial(_unwrap, "cloudevents"),
    "debezium": partial(_unwrap, "debezium"),
    "kserve": kserve.unpack,
    "sagemaker": sagemaker.unpack,
}


def unpack(message: Document, source: Source, kind: Kind) -> Unpacked:
    """Return the events in one message."""
    events: Unpacked = [message] if source.format == "plain" else ADAPTERS[source.format](message, source, kind)
    if source.each and events and isinstance(events[0], dict):
        return _elements(events[0], source.each, source)
    return events


def _elements(message: Document, path: str, source: Source) -> Unpacked:
    """Return an event for each element of the list at `path`. The list may be JSON text, and null is an empty one."""
    found = value_at(message, path, ABSENT)
    if isinstance(found, str | float):
        with suppress(ValueError, TypeError, RecursionError):
            # Text may spell half a surrogate pair, which no event can hold. Encoding it raises.
            msgspec.json.encode(parsed := parse.structure(found))
            found = parsed
    rows: Unpacked
    if found is None:
        rows = []
    elif not isinstance(found, list):
        what = "is missing" if found is ABSENT else f"is {parse.short_repr(found)}"
        rows = [Unreadable("bad_envelope", f"`each` needs a list at {path}, which {what}", "")]
    elif problem := too_many_rows(len(found)):
        rows = [problem]
    else:
        named = ((named_inputs(element, source.columns), element) for element in found)
        rows = [row | {ELEMENT: element} if isinstance(row, dict) else row for row, element in named]
    envelope, defaults = ({}, {}) if source.format == "plain" else (message[ENVELOPE], message[DEFAULTS])
    return call_events(rows, message, envelope, defaults)


@dataclass
class Contents:
    """What some records hold. A record is given by its index in the batch."""

    events: Parsed
    """The events, each with its record's index. A bad row is an event with the key PROBLEM, so that it is routed."""
    empty: list[int] = field(default_factory=list)
    """The valid records that hold no event."""
    bad_envelopes: dict[int, Unreadable] = field(default_factory=dict)
    """The records that are not in the source's format. One that has a `context` also has an event, to be routed."""


def unpack_all(parsed: Parsed, mapping: FieldMapping) -> Contents:
    """Unpack some records, which must be `Dicts` unless the source is plain."""
    contents, source = Contents(parsed), mapping.source
    if source.is_plain:
        return contents
    indexes, documents = list[int](), list[Document]()
    for index, message in zip(parsed.indexes.tolist(), cast(Dicts, parsed.objects).documents, strict=True):
        events = unpack(message, source, mapping.kind)
        if not events:
            contents.empty.append(index)
            continue
        first = events[0]
        if len(events) > 1:
            events = _within_shared_limit(events, mapping.shared_paths)
        elif isinstance(first, Unreadable) and (first.context is None or first.reason == "bad_envelope"):
            contents.bad_envelopes[index] = first
            if first.context is None:
                continue
        indexes += [index] * len(events)
        documents += map(_as_event, events)
    contents.events = Parsed(np.array(indexes, np.int64), Dicts(documents))
    return contents


def _as_event(row: Document | Unreadable) -> Document:
    return {DEFAULTS: {}, **(row.context or {}), PROBLEM: row} if isinstance(row, Unreadable) else row


def _within_shared_limit(events: Unpacked, paths: tuple[str, ...]) -> Unpacked:
    """Return a call's events, or one reject if its rows would read over MAX_SHARED_SIZE of shared values in all."""
    if (size := shared_size(events, paths)) <= MAX_SHARED_SIZE:
        return events
    detail = (
        f"its {len(events):,} events each read {size // len(events):,} characters of the rest of the message, and the "
        f"limit is {MAX_SHARED_SIZE >> 20} MiB in all"
    )
    first = _as_event(events[0])
    context = {key: value for key, value in first.items() if str(key).startswith("$") and key != ELEMENT}
    return [Unreadable("too_large", detail, "", context | {ROW: None})]


def shared_size(events: Unpacked, paths: tuple[str, ...]) -> int:
    """Return how many characters a call's events read in all, of their defaults and at the paths that they share."""
    first = _as_event(events[0])
    values = [*first[DEFAULTS].values(), *(value_at(first, path, None) for path in paths)]
    return sum(map(_size, values)) * len(events)


def _size(value: Any) -> int:
    try:
        return 0 if value is None else len(str(value))
    except (RecursionError, ValueError):
        return MAX_SHARED_SIZE
