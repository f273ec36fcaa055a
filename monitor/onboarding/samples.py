"""Reads the first events of files or Kafka topics, as samples for `init` and `check`."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import WallClock
from monitor.ingest import parse
from monitor.ingest.batch import Document, Kind, Records
from monitor.ingest.decoder import keyed_topics
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.location import DataFile
from monitor.ingest.files.reader import Files
from monitor.ingest.kafka.client import ClientError
from monitor.ingest.kafka.connection import Connection, SourceCheckpoint
from monitor.ingest.kafka.registry import RegistryDown, registry_for

SAMPLE_SIZE = 50_000
"""The number of events to read from each file or topic."""


@dataclass(frozen=True)
class AnyHeaders(Headers):
    """Header rules for a file whose columns are not known yet.

    The header is whichever of the first lines has the most cells that are not numbers.
    """

    def knows(self, name: str) -> bool:
        try:
            parse.number(name)
        except ValueError:
            return True
        return False

    def rename(self, names: Sequence[str]) -> list[str]:
        """Strips stray spaces from the column names, unless that would make two different names equal."""
        stripped = [name.strip() for name in names]
        return stripped if len(set(stripped)) == len(set(names)) else list(names)


ANY = AnyHeaders(frozenset(), frozenset(), frozenset(), "it has no header that names its columns", reads_path=True)


class Sampled(NamedTuple):
    sources: list[Records]
    cut: set[Kind]
    """The kinds of event whose files may have more."""

    def messages(self, kind: Kind) -> list[Document]:
        own = (records for records in self.sources if records.kind == kind)
        return [message for records in own for message in records.payloads if isinstance(message, dict)]


def read_files(
    files: Sequence[tuple[DataFile, Kind]], headers: Headers, events_per_message: Callable[[Records], float]
) -> Sampled:
    """Returns the first events of each named file, and of the files of each kind that were found in folders.

    Raises UserError if a named file cannot be read, or none of the found files of a kind.
    """
    sample = Sampled([], set())
    for _, group in groupby(enumerate(files), lambda each: each[0] if each[1][0].is_named else each[1][1]):
        own = [file for _, file in group]
        source, remaining = Files(own, headers), float(SAMPLE_SIZE)
        for records in source.read():
            size = events_per_message(records)
            sample.sources.append(records.slice(0, math.ceil(remaining / size)))
            if (remaining := remaining - size * len(records.payloads)) <= 0:
                sample.cut.add(own[0][1])
                break
        if remaining == SAMPLE_SIZE and source.unreadable:
            raise UserError(next(iter(source.unreadable.values())))
    return sample


def read_topics(settings: Settings) -> tuple[list[Records], list[str]]:
    """Returns the first messages of each configured topic, and the names of missing topics. No offset is stored."""
    if not (kafka := settings.kafka):
        raise UserError("--topics: the configuration has no `kafka`.")
    registry = registry_for(kafka)
    earliest, sample, missing = kafka.model_copy(update={"start": "earliest"}), [], []
    keyed = keyed_topics(settings)
    try:
        for topic, kind in settings.topics.items():
            connection = Connection(earliest, {topic: kind}, SourceCheckpoint(), WallClock(), registry, keyed=keyed)
            with closing(connection):
                count, is_first = 0, True
                while is_first or (count < SAMPLE_SIZE and any(connection.watermarks.lag.values())):
                    sample += (polled := connection.poll().records)
                    count, is_first = count + sum(len(records.payloads) for records in polled), False
                missing += connection.missing
    except (ClientError, RegistryDown, ValueError, OSError) as error:
        raise UserError(f"Cannot read Kafka at {','.join(kafka.servers)}: {error}.") from None
    return sample, missing
