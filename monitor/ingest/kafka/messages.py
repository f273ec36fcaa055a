"""Turns the messages that a client has fetched into `Records` for the decoder."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from monitor.core.arrays import Ints
from monitor.ingest.batch import Kind, Records, Unreadable
from monitor.ingest.json import excerpt, read_json
from monitor.ingest.kafka.client import Headers, Messages
from monitor.ingest.kafka.registry import Registry

MAX_MESSAGE_BYTES = 16 << 20
VALUE_SCHEMA_HEADER, KEY_SCHEMA_HEADER = "__value_schema_id", "__key_schema_id"
_OFFSET_BITS = 48
"""A record's position has its offset in this many low bits, and its partition above them."""


def as_records(
    topic: str, kind: Kind | None, by_partition: Mapping[int, Messages], registry: Registry | None, reads_keys: bool
) -> Records:
    """Convert one topic's messages. The caller adds their arrival times.

    Values are decoded through the schema registry if there is one, and keys too if `reads_keys`. Raises RegistryDown.
    """
    parts = list(by_partition.values())
    key_of, headers_of = parts[0].key_of, parts[0].headers_of
    positions = np.concatenate([number << _OFFSET_BITS | part.offsets for number, part in by_partition.items()])
    originals = list(chain.from_iterable(part.originals for part in parts))
    values: list[Any] = []
    for part in parts:
        values += map(_limit_size, part.values) if part.size > MAX_MESSAGE_BYTES else part.values
    keys = None
    if registry:
        values = [*map(registry.read, values, _last_headers(VALUE_SCHEMA_HEADER, originals, headers_of))]
    if registry and reads_keys:
        keys = [_limit_size(key_of(original)) for original in originals]
        for index, header in enumerate(_last_headers(KEY_SCHEMA_HEADER, originals, headers_of)):
            key = keys[index] = registry.read_key(keys[index]) if header is None else registry.read(keys[index], header)
            if header is not None and isinstance(key, Unreadable) and values[index] is not None:
                values[index] = Unreadable(key.reason, f"its key: {key.detail}", excerpt(values[index]))

    def origin(position: int) -> str:
        return f"topic {topic}, partition {position >> _OFFSET_BITS}, offset {position & (1 << _OFFSET_BITS) - 1}"

    def envelope(index: int) -> tuple[Any, dict[str, str | None]]:
        headers = {name: _as_text(value) for name, value in headers_of(originals[index])}
        return _parse_key(keys[index] if keys else _limit_size(key_of(originals[index]))), headers

    return Records(kind, values, positions, origin, topic=topic, envelope=envelope)


def partitions_of(records: Records) -> Ints:
    """Return the Kafka partition that each record was read from."""
    return records.positions >> _OFFSET_BITS


def split_positions(positions: Ints) -> tuple[Ints, Ints]:
    """Return the partitions and the offsets of some records' positions."""
    return positions >> _OFFSET_BITS, positions & (1 << _OFFSET_BITS) - 1


def _last_headers(name: str, originals: list[Any], headers_of: Callable[[Any], Headers]) -> list[bytes | None]:
    """Return each message's last header with this name, or None."""
    found: list[bytes | None] = [None] * len(originals)
    for index, original in enumerate(originals):
        try:
            headers = headers_of(original)
        except ValueError:  # such a message is rejected later, if a model reads its headers
            continue
        for each, value in headers:
            if each == name:
                found[index] = value
    return found


def _limit_size(value: bytes | Unreadable | None) -> bytes | Unreadable | None:
    if not isinstance(value, bytes) or len(value) <= MAX_MESSAGE_BYTES:
        return value
    detail = f"the message has {len(value):,} bytes, and the limit is {MAX_MESSAGE_BYTES >> 20} MiB"
    return Unreadable("too_large", detail, excerpt(value))


def _as_text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def _parse_key(key: Any) -> Any:
    """Return a raw key as a JSON object if it is one, and otherwise as text."""
    if not isinstance(key, bytes):
        return key
    return parsed if key.startswith(b"{") and isinstance(parsed := read_json(key), dict) else _as_text(key)
