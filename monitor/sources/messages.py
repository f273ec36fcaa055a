"""A topic's Kafka messages as records."""

from typing import Any

import numpy as np

from monitor.arrays import Ints
from monitor.events.batch import Kind, Records, Unreadable
from monitor.events.documents import excerpt, read_json
from monitor.sources.batches import LostValue
from monitor.sources.registry import Registry

LARGEST_MESSAGE = 16 << 20
_OFFSET_BITS = 48


def as_records(
    topic: str, kind: Kind | None, messages: list[Any], registry: Registry | None, reads_keys: bool
) -> Records:
    """The records have no times yet. Keys are looked up in the registry only if `reads_keys`. Raises RegistryDown."""
    places = np.array([message.partition << _OFFSET_BITS | message.offset for message in messages], np.int64)
    values, keys = [message.value for message in messages], None
    if max(map(len, filter(None, values)), default=0) > LARGEST_MESSAGE:
        values = [*map(_within_limit, values)]
    if LostValue in set(map(type, values)):
        values = [value.problem if isinstance(value, LostValue) else value for value in values]
    if registry:
        values = [*map(registry.read, values)]
        keys = [registry.read_key(_within_limit(message.key)) for message in messages] if reads_keys else None

    def origin(place: int) -> str:
        return f"topic {topic}, partition {place >> _OFFSET_BITS}, offset {place & (1 << _OFFSET_BITS) - 1}"

    def envelope(at: int) -> tuple[Any, dict[str, str | None]]:
        headers = {name: _text(value) for name, value in messages[at].headers}
        return _key(keys[at] if keys else _within_limit(messages[at].key)), headers

    return Records(kind, values, places, origin, topic=topic, envelope=envelope)


def partitions_of(records: Records) -> Ints:
    return records.places >> _OFFSET_BITS


def _within_limit(value: bytes | None) -> bytes | Unreadable | None:
    if value is None or len(value) <= LARGEST_MESSAGE:
        return value
    detail = f"the message has {len(value):,} bytes, and the limit is {LARGEST_MESSAGE >> 20} MiB"
    return Unreadable("too_large", detail, excerpt(value))


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def _key(key: Any) -> Any:
    """Text, unless it is a JSON object."""
    if not isinstance(key, bytes):
        return key
    return found if key.startswith(b"{") and isinstance(found := read_json(key), dict) else _text(key)
