"""Defines `Client`, the few things that the reader asks of a Kafka library.

A client moves records and decides nothing. Where to start, what was lost and when to pause are the `Connection`'s
rules, and so are the same under both libraries.
"""

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from monitor.core.arrays import Ints
from monitor.ingest.batch import Unreadable

TIMEOUT_MS = 10_000
"""How long to wait for the answer to a request."""
NO_TOPIC_ID = "None"
"""The stored id of a topic whose broker is too old to give topics an id."""

Headers = Sequence[tuple[str, bytes | None]]


class ClientError(Exception):
    """A client's request failed. The text gives the cause, as far as the client knows it."""

    def __init__(self, text: str, is_temporary: bool = True) -> None:
        super().__init__(text)
        self.is_temporary = is_temporary
        """Whether the same request may succeed later, with no change of settings or permissions."""


class Partition(NamedTuple):
    topic: str
    partition: int


class Topic(NamedTuple):
    id: str
    """The topic's UUID, in hexadecimal with dashes. It is stored, so every client must spell it alike."""
    partitions: list[int]


@dataclass(frozen=True)
class Messages:
    """One partition's records from one fetch, as columns in the order of their offsets."""

    offsets: Ints
    timestamps_ms: Ints
    values: Sequence[bytes | Unreadable | None]
    size: int
    """The bytes of all values together."""
    originals: Sequence[Any]
    """The library's own objects. Few models read keys or headers, so those stay in here until they are asked for."""
    key_of: Callable[[Any], bytes | None]
    headers_of: Callable[[Any], Headers]


class Client(Protocol):
    """A connection to the brokers, for one thread. A method that fails raises ClientError; then close the client."""

    def describe(self, topics: Collection[str]) -> dict[str, Topic]:
        """Return those of the topics that exist, without creating any."""

    def first_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        """Return the offset of each partition's oldest record."""

    def end_offsets(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        """Return the offset at which reading would stop: the end, or the start of a transaction that is still open."""

    def offsets_at(self, partitions: Collection[Partition], time_ms: int) -> dict[Partition, int]:
        """Return the offset of the first record whose timestamp is `time_ms` or later, where there is one."""

    def assign(self, positions: Mapping[Partition, int]) -> None:
        """Read exactly these partitions, each from the given offset."""

    def pause(self, partitions: Set[Partition]) -> None:
        """Pause exactly these of the assigned partitions, and resume the others."""

    def fetch(self, max_records: int, max_bytes: int, max_wait: int) -> dict[Partition, Messages]:
        """Read until there are `max_records` records or about `max_bytes` bytes, or for `max_wait` microseconds.

        A record that cannot be read, as in a damaged batch, has an `Unreadable` as its value.
        """

    def position(self, partition: Partition) -> int:
        """Return the next offset to read, or 0 if it is not known.

        The position also moves past transaction markers and aborted records, which no fetch returns.
        """

    def publish(self, offsets: Mapping[Partition, int]) -> None:
        """Set the offsets of the consumer group, without joining the group."""

    def close(self) -> None: ...
