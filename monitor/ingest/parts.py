"""Cuts an HTTP request's records into parts that are small enough to decode, before any of them is stored.

A message may hold many events, so the parts and the request's limits are measured in events, and not in messages.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from monitor.config.model import ModelSettings
from monitor.ingest.adapters import MAX_SHARED_SIZE, shared_size, unpack
from monitor.ingest.batch import Records
from monitor.ingest.envelopes import message_at
from monitor.ingest.fields import FieldMapping

MAX_SHARED_IN_REQUEST = 4 * MAX_SHARED_SIZE


class TooMany(NamedTuple):
    """Says which limit a request is past."""

    detail: str


def cut_into_parts(
    records: Records, models: Iterable[ModelSettings], part_size: int, max_events: int
) -> list[slice] | TooMany:
    """Return slices of the records that each hold at most `part_size` events, or else one message.

    Where models split a message in different ways, the way that gives the most events counts.
    """
    kind, size = records.kind or "prediction", len(records.payloads)
    splitting = (each for each in models if (each.predictions if kind == "prediction" else each.outcomes).has_rows)
    ways = {(each.source.layout, each.shared_paths): each for each in (FieldMapping(m, kind) for m in splitting)}
    if not ways:
        return [slice(start, start + part_size) for start in range(0, size, part_size)]
    starts, in_part, total, shared = [0], 0, 0, 0
    for index in range(size):
        count, own_shared = _measure(records, index, ways.values())
        total, shared = total + count, shared + own_shared
        if total > max_events:
            return TooMany(f"The body's messages hold over {max_events:,} events; send fewer at a time.")
        if shared > MAX_SHARED_IN_REQUEST:
            limit = MAX_SHARED_IN_REQUEST >> 20
            return TooMany(f"The body's events read over {limit} MiB of their messages; send fewer at a time.")
        if in_part and in_part + count > part_size:
            starts.append(index)
            in_part = 0
        in_part += count
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], size], strict=True) if start < end]


def _measure(records: Records, index: int, mappings: Iterable[FieldMapping]) -> tuple[int, int]:
    """Return the number of events in a record, and how much of the rest of the message they read in all."""
    count, shared = 1, 0
    if (message := message_at(records, index)) is not None:
        for mapping in mappings:
            # A message that makes its adapter raise is the decoder's to reject and to log.
            with suppress(Exception):
                events = unpack(message, mapping.source, mapping.kind)
                if len(events) > 1 and (size := shared_size(events, mapping.shared_paths)) <= MAX_SHARED_SIZE:
                    count, shared = max(count, len(events)), max(shared, size)
    return count, shared
