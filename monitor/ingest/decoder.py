"""Decodes a source's `Records` into a `Batch` for the join. Each record becomes events, a reject or a skip.

`Decoder` parses each record once, as JSON. `EventRouter` then decides which models each record belongs to, and whether
as a prediction or an outcome. Last, each model's `ModelDecoder` turns its events into Arrow tables.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import cast

import pyarrow as pa

from monitor.config.model import ModelSettings
from monitor.config.settings import Settings
from monitor.core.times import MAX_TIME
from monitor.ingest import parse
from monitor.ingest.batch import (
    KINDS,
    WHOLE,
    BadValue,
    Batch,
    Document,
    Events,
    Kind,
    Records,
    Reject,
    Share,
    Unreadable,
)
from monitor.ingest.calls import ROW, row_excerpt
from monitor.ingest.columns import Columns
from monitor.ingest.envelopes import HEADERS, KEY
from monitor.ingest.fields import FieldMapping
from monitor.ingest.json import MAX_EXCERPT_LENGTH, excerpt
from monitor.ingest.kserve.events import with_any_bodies
from monitor.ingest.objects import Dicts
from monitor.ingest.recognition import UNREAD_REASONS, format_advice
from monitor.ingest.routing import EventRouter, Routed
from monitor.ingest.structs import read_dicts, read_structs
from monitor.ingest.tables import ModelDecoder

log = logging.getLogger(__name__)

CHUNK_SIZE = 8192
"""Messages are decoded this many at a time, so that their Python objects stay in the processor's cache.

Each model that has events in a chunk adds a fixed cost, so a chunk has this many messages for each such model.
"""
CALL_CHUNK_BYTES = 1 << 20
"""Messages that may hold many events are decoded this many bytes at a time."""

_Decoded = list[tuple[str, Kind, Events]]


class Decoder:
    """Decodes records for all configured models. `EventRouter` explains `removed`."""

    def __init__(self, models: Mapping[str, ModelSettings], removed: Mapping[str, Set[str]] | None = None) -> None:
        self._models = {name: ModelDecoder(settings) for name, settings in models.items()}
        self._listed = ", ".join(models)[:MAX_EXCERPT_LENGTH]
        self.router = EventRouter(models, removed)
        self._reads_key_or_headers = any(mapping.reads_key_or_headers for mapping in self.router.mappings.values())
        self._chunk_sizes: dict[tuple[str | None, Kind | None], int] = {}
        self._logged_error_types: set[type[Exception]] = set()

    def decode(self, records: Records, latest: int = MAX_TIME, share: Share = WHOLE) -> Batch:
        """Decode a share of the records. An event whose own timestamp is strictly later than `latest` is rejected.

        If a bug makes decoding raise, the batch is halved until the record that causes it is alone. Only that record
        is rejected.
        """
        try:
            return self._decode(records, latest, share)
        except MemoryError:
            raise
        except Exception as error:
            if len(records.payloads) <= 1:
                is_counted = share.is_reread and not self._can_route(records)
                return Batch() if is_counted else Batch(rejects=[self._reject_undecodable(records, error)])
        middle = len(records.payloads) // 2
        batch = self.decode(records.slice(0, middle), latest, share)
        batch.extend(self.decode(records.slice(middle, len(records.payloads)), latest, share))
        return batch

    def route(self, records: Records, typed: bool = False) -> tuple[Routed, dict[int, Unreadable]]:
        """Parse and route the records. The second result has the records that are not JSON objects, by index.

        The events are whole `Dicts`, unless `typed`. Then they may hold only what the models read.
        """
        readers = self.router.readers_of(records)
        if "kserve" in readers.formats:
            records = with_any_bodies(records)
        may_read_key = readers.has_envelopes or KEY in readers.wanted or HEADERS in readers.wanted
        envelope = records.envelope if self._reads_key_or_headers and may_read_key else None
        if typed and not readers.has_envelopes and not envelope:
            parsed, unreadable = read_structs(records.payloads, readers.wanted)
        else:
            parsed, unreadable = read_dicts(records.payloads)
        if envelope:
            documents = zip(cast(Dicts, parsed.objects).documents, map(envelope, parsed.indexes.tolist()), strict=True)
            whole = [document | {KEY: key, HEADERS: headers} for document, (key, headers) in documents]
            parsed = parsed._replace(objects=Dicts(whole))
        routed = self.router.route(parsed, records)
        routed.skipped += len(records.payloads) - len(parsed.indexes) - len(unreadable)  # the tombstones
        return routed, unreadable

    def _decode(self, records: Records, latest: int, share: Share) -> Batch:
        source, size, start = (records.topic, records.kind), len(records.payloads), 0
        batch, parts = Batch(), defaultdict[tuple[str, Kind], list[Events]](list)
        selecting = self.router.readers_of(records).selecting
        has_calls = any(mapping.source.has_rows for _, mapping in selecting)
        while start < size:
            step = self._chunk_sizes.get(source, CHUNK_SIZE)
            # Rows that are already parsed gain nothing from chunks. A short remainder joins the last chunk.
            end = size if isinstance(records.payloads[start], dict) or size - start < 1.5 * step else start + step
            if has_calls:
                end = _end_of_calls(records.payloads, start)
            decoded, others = self._decode_chunk(records.slice(start, end), latest, share)
            batch.extend(others)
            for name, kind, events in decoded:
                parts[name, kind].append(events)
            start, self._chunk_sizes[source] = end, CHUNK_SIZE * max(len(decoded), 1)
        # The parts are in the router's order, whichever of them the first chunk had.
        ranks = {(name, mapping.kind): rank for rank, (name, mapping) in enumerate(selecting)}
        ordered = sorted(parts, key=lambda part: ranks.get(part, len(ranks)))
        batch.events = [(name, _concatenate(parts[name, kind])) for name, kind in ordered]
        return batch

    def _decode_chunk(self, records: Records, latest: int, share: Share) -> tuple[_Decoded, Batch]:
        """Return the events of some records, and a batch that has only their rejects and skips."""
        routed, unreadable = self.route(records, typed=True)
        claimed = list(self.router.claimed(routed, share)) if share.is_reread else []
        routed, unreadable = routed.cut_to(share), {} if share.is_reread else unreadable
        events, bad_values, rejects = [], [], defaultdict[int, list[Reject]](list)

        topic_owner = self._sole_reading_model(records) if unreadable else None
        for index, problem in unreadable.items():
            rejects[index].append(_reject(records, index, problem.reason, problem.detail, topic_owner))
        for index, (name, kind, problem) in routed.bad_envelopes.items():
            rejects[index].append(_reject(records, index, problem.reason, problem.detail, name, kind))
        for index, name, event in [*((*each, None) for each in routed.unknown.items()), *routed.unknown_rows]:
            reject = _reject(records, index, "unknown_model", self._explain_unknown_model(name), row=event)
            rejects[index].append(replace(reject, unknown_model=name[: parse.MAX_NAME_LENGTH] or None))
        for name, kind, (indexes, objects) in routed.events:
            columns = Columns(objects, self.router.mappings[name, kind])
            source = columns.mapping.source
            events.append((name, kind, self._models[name].decode(columns, records, indexes, latest)))
            may_be_wrapped = not source.has_rows
            for row, (reason, detail, value) in sorted(columns.problems.items()):
                index = int(indexes[row])
                if may_be_wrapped and reason in UNREAD_REASONS:
                    # The first such reject that is in the right format ends the search, so a flood stays cheap.
                    detail += (advice := format_advice(records, index, kind, source.format))
                    may_be_wrapped = bool(advice)
                event = columns.documents[row] if source.has_rows else None
                rejects[index].append(_reject(records, index, reason, detail, name, kind, event, source.each or None))
                if value is not None:
                    bad_values.append(BadValue(name, kind, reason, value))
        in_order = [reject for index in sorted(rejects) for reject in rejects[index]]
        others = Batch([], in_order, routed.skipped, bad_values)
        others.unclaimed = [(reason, records.positions[indexes]) for reason, indexes in routed.unclaimed()]
        others.unclaimed_rows = [(reason, records.positions[indexes]) for reason, indexes in routed.unclaimed_rows()]
        others.claimed = [(name, records.positions[indexes]) for name, indexes in claimed]
        return events, others

    def _can_route(self, records: Records) -> bool:
        """Return whether the records can be routed. If not, their first reader has already rejected them."""
        try:
            self.route(records, typed=True)
        except Exception:
            return False
        return True

    def _reject_undecodable(self, records: Records, error: Exception) -> Reject:
        reject = _reject(records, 0, "undecodable", f"decoding it failed: {error!r}")
        if type(error) not in self._logged_error_types:
            self._logged_error_types.add(type(error))
            log.error("Decoding failed at %s, so that record is rejected", reject.origin, exc_info=error)
        return reject

    def _sole_reading_model(self, records: Records) -> str | None:
        """Return the model to attribute unreadable records to, or None.

        There is such a model if several models are configured and exactly one of them reads the records' source.
        """
        readers = self.router.readers_of(records).names
        return readers.pop() if len(readers) == 1 and len(self._models) > 1 else None

    def _explain_unknown_model(self, name: str) -> str:
        if name in self._models:
            cause = f"the model {parse.short_repr(name)} reads other topics"
        elif name:
            cause = f"the model {parse.short_repr(name)} is not configured"
        else:
            cause = "the event names no model"
        return f"{cause}; the models are {self._listed}"


def _reject(
    records: Records,
    index: int,
    reason: str,
    detail: str,
    model: str | None = None,
    kind: Kind | None = None,
    row: Document | None = None,
    each: str | None = None,
) -> Reject:
    """Return the reject for a record, or for one `row` of it. `each` is the path of the list that the row is from."""
    origin, kind = records.origin(int(records.positions[index])), kind or records.kind or "prediction"
    if row is None or (number := row.get(ROW)) is None:
        return Reject(kind, origin, reason, detail[:MAX_EXCERPT_LENGTH], model, excerpt(records.payloads[index]))
    detail = f"{each}[{number}]: {detail}" if each else f"row {number}: {detail}"
    return Reject(kind, origin, reason, detail[:MAX_EXCERPT_LENGTH], model, row_excerpt(row))


def _end_of_calls(payloads: Sequence[object], start: int) -> int:
    """Return where a chunk ends that starts at `start`. Parsed payloads count as empty, as their source bounds them."""
    size, end = 0, start
    while end < len(payloads) and size < CALL_CHUNK_BYTES:
        size += len(payload) if isinstance(payload := payloads[end], bytes) else 0
        end += 1
    return end


def _concatenate(parts: Sequence[Events]) -> Events:
    def concatenated(tables: list[pa.Table]) -> pa.Table | None:
        return pa.concat_tables(tables).combine_chunks() if tables else None

    if len(parts) == 1:
        return parts[0]
    return Events(
        concatenated([part.predictions for part in parts if part.predictions]),
        concatenated([part.outcome_fields for part in parts if part.outcome_fields]),
        sum((part.data_warnings for part in parts), Counter()),
    )


def reads_calls(settings: Settings) -> bool:
    """Return whether some model reads messages that may hold many events."""
    return any(model.predictions.has_rows or model.outcomes.has_rows for model in settings.models.values())


def keyed_topics(settings: Settings) -> set[str]:
    """Return the topics whose message keys some model reads, through a path that starts with `$key`."""
    mappings = [FieldMapping(model, kind) for model in settings.models.values() for kind in KINDS]
    return {
        topic
        for mapping in mappings
        if mapping.reads_key
        for topic in mapping.source.topics or [name for name, kind in settings.topics.items() if kind == mapping.kind]
    }
