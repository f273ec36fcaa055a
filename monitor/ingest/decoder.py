"""Decodes a source's `Records` into a `Batch` for the join. Each record becomes events, a reject or a skip.

`Decoder` parses the records as JSON. `EventRouter` then decides which models each record belongs to, and whether as a
prediction or an outcome. Last, each model's `ModelDecoder` turns its events into Arrow tables.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.settings import Settings
from monitor.config.spelling import MISSING_WORDS
from monitor.core.times import MAX_TIME
from monitor.ingest import parse
from monitor.ingest.batch import KINDS, BadValue, Batch, Document, Kind, Records, Reject, Unreadable
from monitor.ingest.envelopes import HEADERS, KEY, UNWRAPPERS
from monitor.ingest.fields import Columns, FieldMapping
from monitor.ingest.json import MAX_EXCERPT_LENGTH, excerpt, read_documents
from monitor.ingest.tables import ModelDecoder

log = logging.getLogger(__name__)

_Documents = dict[int, Document]
"""Parsed records, by their index in the batch."""


@dataclass(frozen=True)
class Routed:
    """Where a batch's records belong, by their index in it. One record may be an event of several models."""

    events: list[tuple[str, Kind, _Documents]]
    """The events of each model and kind."""
    bad_envelopes: dict[int, tuple[str, Kind, Unreadable]]
    """The records that no model took because of a bad envelope, each with a model that failed to unwrap it."""
    unknown: dict[int, str]
    """The other records that belong to no model, each with the model name that it gives, or an empty name."""
    skipped: int
    """The number of records that are left out on purpose: filtered by `where`, or holding no event."""


class Decoder:
    """Decodes records for all configured models."""

    def __init__(self, models: Mapping[str, ModelSettings]) -> None:
        self._models = {name: ModelDecoder(settings) for name, settings in models.items()}
        self.router = EventRouter(models)
        self._reads_key_or_headers = any(mapping.reads_key_or_headers for mapping in self.router.mappings.values())
        self._logged_error_types: set[type[Exception]] = set()

    def decode(self, records: Records, latest: int = MAX_TIME) -> Batch:
        """Decode the records. An event whose own timestamp is strictly later than `latest` is rejected.

        If a bug makes decoding raise, the batch is halved until the record that causes it is alone. Only that record
        is rejected.
        """
        try:
            return self._decode(records, latest)
        except MemoryError:
            raise
        except Exception as error:
            if len(records.payloads) <= 1:
                return Batch(rejects=[self._reject_undecodable(records, error)])
        middle = len(records.payloads) // 2
        batch = self.decode(_slice(records, 0, middle), latest)
        batch.extend(self.decode(_slice(records, middle, len(records.payloads)), latest))
        return batch

    def route(self, records: Records) -> tuple[Routed, dict[int, Unreadable]]:
        """Parse and route the records. The second result has the records that are not JSON objects, by index."""
        documents, unreadable = read_documents(records.payloads)
        if self._reads_key_or_headers and (envelope := records.envelope):
            documents = {
                index: document | dict(zip((KEY, HEADERS), envelope(index), strict=True))
                for index, document in documents.items()
            }
        routed = self.router.route(documents, records)
        tombstones = len(records.payloads) - len(documents) - len(unreadable)
        return replace(routed, skipped=routed.skipped + tombstones), unreadable

    def _decode(self, records: Records, latest: int) -> Batch:
        routed, unreadable = self.route(records)
        events, bad_values, rejects = [], [], defaultdict[int, list[Reject]](list)

        topic_owner = self._sole_reading_model(records) if unreadable else None
        for index, problem in unreadable.items():
            rejects[index].append(_reject(records, index, problem.reason, problem.detail, topic_owner))
        for index, (name, kind, problem) in routed.bad_envelopes.items():
            rejects[index].append(_reject(records, index, problem.reason, problem.detail, name, kind))
        for index, name in routed.unknown.items():
            reject = _reject(records, index, "unknown_model", self._explain_unknown_model(name))
            rejects[index].append(replace(reject, unknown_model=name[: parse.MAX_NAME_LENGTH] or None))
        for name, kind, documents in routed.events:
            indexes = np.fromiter(documents, np.int64, len(documents))
            columns = Columns(list(documents.values()), self.router.mappings[name, kind])
            events.append((name, self._models[name].decode(columns, records, indexes, latest)))
            for row, (reason, detail, value) in sorted(columns.problems.items()):
                index = int(indexes[row])
                rejects[index].append(_reject(records, index, reason, detail, name, kind))
                if value is not None:
                    bad_values.append(BadValue(name, kind, reason, value))
        in_order = [reject for index in sorted(rejects) for reject in rejects[index]]
        return Batch(events, in_order, routed.skipped, bad_values)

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
        readers = {name for name, _ in self.router.readers(records)}
        return readers.pop() if len(readers) == 1 and len(self._models) > 1 else None

    def _explain_unknown_model(self, name: str) -> str:
        if name in self._models:
            cause = f"the model {parse.short_repr(name)} reads other topics"
        elif name:
            cause = f"the model {parse.short_repr(name)} is not configured"
        else:
            cause = "the event names no model"
        return f"{cause}; the models are {', '.join(self._models)}"


def _reject(
    records: Records, index: int, reason: str, detail: str, model: str | None = None, kind: Kind | None = None
) -> Reject:
    origin, kind = records.origin(int(records.positions[index])), kind or records.kind or "prediction"
    return Reject(kind, origin, reason, detail[:MAX_EXCERPT_LENGTH], model, excerpt(records.payloads[index]))


def _slice(records: Records, start: int, end: int) -> Records:
    envelope = records.envelope
    return replace(
        records,
        payloads=records.payloads[start:end],
        positions=records.positions[start:end],
        arrivals=None if records.arrivals is None else records.arrivals[start:end],
        read_at=None if records.read_at is None else records.read_at[start:end],
        envelope=envelope and (lambda index: envelope(start + index)),
    )


class _Selection(NamedTuple):
    """One model's part of a batch: its events, the records that it skips, and the records that it cannot unwrap."""

    events: _Documents
    skipped: set[int]
    bad_envelopes: dict[int, Unreadable]


class EventRouter:
    """Decides which models each record belongs to.

    A model with its own topic, envelope format or `where` filter selects its events, and several models may select the
    same record. Each remaining record goes to the model that its `model` field names. A record may omit that field if
    only one model could be meant.
    """

    def __init__(self, models: Mapping[str, ModelSettings]) -> None:
        self._models = models
        self.mappings = {(name, kind): FieldMapping(model, kind) for name, model in models.items() for kind in KINDS}

    def readers(self, records: Records) -> Iterator[tuple[str, Kind]]:
        """Yield each model that reads the records' source, with the kind of event that it expects there."""
        for (name, kind), mapping in self.mappings.items():
            topics = mapping.source.topics
            if (records.topic in topics) if topics and records.topic else (kind == records.kind):
                yield name, kind

    def route(self, documents: _Documents, records: Records) -> Routed:
        events: list[tuple[str, Kind, _Documents]] = []
        bad_envelopes: dict[int, tuple[str, Kind, Unreadable]] = {}
        # A plain model selects nothing itself. It gets the remaining records that name it.
        plain_models, selected, skipped = [], set[int](), set[int]()
        for name, kind in self.readers(records):
            source = self.mappings[name, kind].source
            if source.where or source.format != "plain" or records.topic in source.topics:
                selection = self._select(name, kind, documents)
                if selection.events:
                    events.append((name, kind, selection.events))
                selected |= selection.events.keys()
                skipped |= selection.skipped
                bad_envelopes |= {index: (name, kind, problem) for index, problem in selection.bad_envelopes.items()}
            else:
                plain_models.append(name)

        if selected:
            documents = {index: document for index, document in documents.items() if index not in selected}
        unclaimed: dict[int, str] = {}
        for name, named_documents in self._group_by_model(
            documents, plain_models, records.kind or "prediction"
        ).items():
            if name in plain_models and records.kind:
                events.append((name, records.kind, named_documents))
            else:
                unclaimed |= dict.fromkeys(named_documents, name)

        rejected = {index: name for index, name in unclaimed.items() if index not in skipped}
        return Routed(
            events,
            bad_envelopes={index: problem for index, problem in bad_envelopes.items() if index in rejected},
            unknown={index: name for index, name in rejected.items() if index not in bad_envelopes},
            skipped=len(unclaimed) - len(rejected),
        )

    def _select(self, name: str, kind: Kind, documents: _Documents) -> _Selection:
        """Unwrap the records for one model. Select those that pass its filter and name no other configured model."""
        mapping, skipped, bad_envelopes = self.mappings[name, kind], set[int](), {}
        if unwrap := UNWRAPPERS.get(mapping.source.format):
            unwrapped = {index: unwrap(document, kind) for index, document in documents.items()}
            bad_envelopes = {index: result for index, result in unwrapped.items() if isinstance(result, Unreadable)}
            skipped = {index for index, result in unwrapped.items() if result is None}
            documents = {index: result for index, result in unwrapped.items() if isinstance(result, dict)}
        columns = Columns(list(documents.values()), mapping)
        wanted = [named == name or named not in self._models for named in _model_names(columns)]
        for path, allowed in mapping.source.where.items():
            wanted = list(map(all, zip(wanted, _passes_filter(columns, path, allowed), strict=True)))
        events = {index: event for (index, event), keep in zip(documents.items(), wanted, strict=True) if keep}
        if mapping.source.where:
            skipped |= documents.keys() - events.keys()
        return _Selection(events, skipped, bad_envelopes)

    def _group_by_model(self, documents: _Documents, models: list[str], kind: Kind) -> dict[str, _Documents]:
        """Group the records by the model that they name, which need not be one of `models`.

        Each model may map `model` to a different path. The first path whose value is one of `models` decides.
        """
        mappings = [self.mappings[name, kind] for name in models] or [FieldMapping(ModelSettings(), kind)]
        if len(models) == 1 and mappings[0].paths("model") == ("model",):
            # The usual case needs no `Columns`, which would collect all the keys of all the events.
            given = list(map(dict.get, documents.values(), repeat("model")))
            if len(given) in (given.count(None), given.count(models[0])):
                return {models[0]: documents} if documents else {}
        distinct = {mapping.paths("model"): mapping for mapping in mappings}.values()
        names, *other_fields = (_model_names(Columns(list(documents.values()), mapping)) for mapping in distinct)
        for others in other_fields:
            names = [name if name in models or not other else other for name, other in zip(names, others, strict=True)]
        default = models[0] if len(models) == 1 else ""
        if len(set(names)) == 1:
            return {names[0] or default: documents}
        groups: dict[str, _Documents] = defaultdict(dict)
        for (index, document), name in zip(documents.items(), names, strict=True):
            groups[name or default][index] = document
        return groups


def _passes_filter(columns: Columns, path: str, allowed: tuple[str, ...]) -> Iterator[bool]:
    """Yield whether each event has one of the allowed values at `path`.

    A deleted database row also passes if it has no value there, because a delete may carry only the primary key.
    """
    normalized = set(map(parse.normalize, allowed))
    deleted = columns.with_defaults("retract", [None] * len(columns))
    for value, is_deleted in zip(columns.at_path(path), deleted, strict=True):
        yield parse.normalize(parse.category(value)) in normalized or bool(is_deleted and value in (None, ""))


def _model_names(columns: Columns) -> list[str]:
    """Return the model name that each event gives, or an empty name."""
    values = columns.raw("model")
    if values.count(None) == len(values):
        return [""] * len(values)
    return [value if type(value) is str and value not in MISSING_WORDS else _as_name(value) for value in values]


def _as_name(value: object) -> str:
    try:
        return "" if value is None else parse.name(value) or ""
    except ValueError:
        return parse.short_repr(value)


def keyed_topics(settings: Settings) -> set[str]:
    """Return the topics whose message keys some model reads, through a path that starts with `$key`."""
    mappings = [FieldMapping(model, kind) for model in settings.models.values() for kind in KINDS]
    return {
        topic
        for mapping in mappings
        if mapping.reads_key
        for topic in mapping.source.topics or [name for name, kind in settings.topics.items() if kind == mapping.kind]
    }
