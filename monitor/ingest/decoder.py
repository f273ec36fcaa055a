"""Raw records to a batch: each becomes an event of a model, a reject or a skip.

Which of some messages are a model's predictions or outcomes.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat

import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.settings import Settings
from monitor.config.spelling import MISSING_WORDS
from monitor.core.times import MAX_TIME
from monitor.ingest import parse
from monitor.ingest.batch import KINDS, Batch, Document, Kind, Records, Reject, Unreadable
from monitor.ingest.envelopes import HEADERS, KEY, UNWRAPPERS
from monitor.ingest.fields import Columns, FieldMapping
from monitor.ingest.json import KEPT_OF_A_REJECT, excerpt, read_documents
from monitor.ingest.tables import ModelDecoder

log = logging.getLogger(__name__)


@dataclass
class Routed:
    """Messages by their position. One may be an event of several models."""

    events: list[tuple[str, Kind, dict[int, Document]]] = field(default_factory=list)
    unreadable: dict[int, tuple[str, Kind, Unreadable]] = field(default_factory=dict)
    unknown: dict[int, str] = field(default_factory=dict)  # with the model that it names, if any
    unwanted: int = 0


class EventRouter:
    def __init__(self, models: Mapping[str, ModelSettings]) -> None:
        self._models = models
        self.mappings = {(name, kind): FieldMapping(model, kind) for name, model in models.items() for kind in KINDS}

    def route(self, documents: dict[int, Document], records: Records) -> Routed:
        """A model with its own topic, format or filter picks its events. The others go by the model that they name."""
        routed, plain, taken, passed = Routed(), [], set[int](), set[int]()
        for name, kind in self.readers(records):
            source = self.mappings[name, kind].source
            if source.where or source.format != "plain" or records.topic in source.topics:
                picked = self._pick(name, kind, documents, routed, passed)
                routed.events += [(name, kind, picked)] * bool(picked)
                taken |= picked.keys()
            else:
                plain.append(name)
        rest = {at: document for at, document in documents.items() if at not in taken} if taken else documents
        unclaimed: dict[int, str] = {}
        for name, mine in self._by_name(rest, plain, records.kind or "prediction").items():
            if name in plain and records.kind:
                routed.events.append((name, records.kind, mine))
            else:
                unclaimed |= dict.fromkeys(mine, name)
        routed.unreadable = {at: found for at, found in routed.unreadable.items() if at in unclaimed.keys() - passed}
        routed.unknown = {
            at: name for at, name in unclaimed.items() if at not in passed and at not in routed.unreadable
        }
        routed.unwanted = len(passed & unclaimed.keys())
        return routed

    def readers(self, records: Records) -> Iterator[tuple[str, Kind]]:
        for (name, kind), layout in self.mappings.items():
            topics = layout.source.topics
            if records.topic in topics if topics and records.topic else kind == records.kind:
                yield name, kind

    def _pick(
        self, name: str, kind: Kind, documents: dict[int, Document], routed: Routed, passed: set[int]
    ) -> dict[int, Document]:
        """Notes in `passed` those that it read and does not want."""
        layout, opened = self.mappings[name, kind], documents
        if opener := UNWRAPPERS.get(layout.source.format):
            found = {at: opener(document, kind) for at, document in documents.items()}
            routed.unreadable |= {at: (name, kind, each) for at, each in found.items() if isinstance(each, Unreadable)}
            passed |= {at for at, each in found.items() if each is None}
            opened = {at: each for at, each in found.items() if isinstance(each, dict)}
        columns = Columns(list(opened.values()), layout)
        wanted = [named == name or named not in self._models for named in _names(columns)]
        for path, texts in layout.source.where.items():
            allowed = {*map(parse.normalize, texts)}
            values = zip(columns.at(path), columns.or_default("retract", [None] * len(columns)), strict=True)
            # A deleted row may come with its key alone.
            fits = (
                parse.normalize(parse.category(value)) in allowed or bool(deleted and value in (None, ""))
                for value, deleted in values
            )
            wanted = [both and fit for both, fit in zip(wanted, fits, strict=True)]
        passed |= {at for at, is_wanted in zip(opened, wanted, strict=True) if not is_wanted and layout.source.where}
        return {at: document for (at, document), is_wanted in zip(opened.items(), wanted, strict=True) if is_wanted}

    def _by_name(self, documents: dict[int, Document], models: list[str], kind: Kind) -> dict[str, dict[int, Document]]:
        """Models may keep their name in different fields. The first such field that names one of them decides."""
        layouts = [self.mappings[name, kind] for name in models] or [FieldMapping(ModelSettings(), kind)]
        distinct = {layout.paths("model"): layout for layout in layouts}.values()
        if len(models) == 1 and layouts[0].paths("model") == ("model",):
            # The usual case, which needs no look at the events' other keys.
            named = list(map(dict.get, documents.values(), repeat("model")))
            if len(named) in (named.count(None), named.count(models[0])):
                return {models[0]: documents} if documents else {}
        names, *others = (_names(Columns(list(documents.values()), layout)) for layout in distinct)
        for found in others:
            names = [known if known in models or not new else new for known, new in zip(names, found, strict=True)]
        only = models[0] if len(models) == 1 else ""
        if len(set(names)) == 1:
            return {names[0] or only: documents}
        by_name: dict[str, dict[int, Document]] = defaultdict(dict)
        for (at, document), name in zip(documents.items(), names, strict=True):
            by_name[name or only][at] = document
        return by_name


def keyed_topics(settings: Settings) -> set[str]:
    """The topics whose message keys some model reads, through a path that starts with `$key`."""
    layouts = [FieldMapping(model, kind) for model in settings.models.values() for kind in KINDS]
    return {
        topic
        for layout in layouts
        if layout.reads_key
        for topic in layout.source.topics or [name for name, kind in settings.topics.items() if kind == layout.kind]
    }


def _names(columns: Columns) -> list[str]:
    values = columns.raw("model")
    if values.count(None) == len(values):
        return [""] * len(values)
    return [value if type(value) is str and value not in MISSING_WORDS else _text(value) for value in values]


def _text(value: object) -> str:
    try:
        return "" if value is None else parse.name(value) or ""
    except ValueError:
        return parse.short_repr(value)


class Decoder:
    def __init__(self, models: Mapping[str, ModelSettings]) -> None:
        self._models = {name: ModelDecoder(settings) for name, settings in models.items()}
        self.router = EventRouter(models)
        self._reads_envelopes = any(layout.reads_envelope for layout in self.router.mappings.values())
        self._logged: set[type[Exception]] = set()

    def route(self, records: Records) -> tuple[Routed, dict[int, Unreadable]]:
        """Also the records that are no JSON object. Tombstones count as unwanted."""
        documents, unreadable = read_documents(records.payloads)
        if self._reads_envelopes and (envelope := records.envelope):
            documents = {
                at: each | dict(zip((KEY, HEADERS), envelope(at), strict=True)) for at, each in documents.items()
            }
        routed = self.router.route(documents, records)
        routed.unwanted += len(records.payloads) - len(documents) - len(unreadable)
        return routed, unreadable

    def decode(self, records: Records, latest: int = MAX_TIME) -> Batch:
        """An event with a time after `latest` is rejected. So is a record that makes decoding raise."""
        try:
            return self._decode(records, latest)
        except MemoryError:
            raise
        except Exception as error:
            if len(records.payloads) <= 1:
                return Batch(rejects=[self._undecodable(records, error)])
        middle = len(records.payloads) // 2
        batch = self.decode(_part(records, 0, middle), latest)
        batch.extend(self.decode(_part(records, middle, len(records.payloads)), latest))
        return batch

    def _undecodable(self, records: Records, error: Exception) -> Reject:
        origin = records.origin(int(records.positions[0]))
        if type(error) not in self._logged:
            self._logged.add(type(error))
            log.error("Decoding failed at %s, so that record is rejected", origin, exc_info=error)
        detail = f"decoding it failed: {error!r}"[:KEPT_OF_A_REJECT]
        return Reject(records.kind or "prediction", origin, "undecodable", detail, None, excerpt(records.payloads[0]))

    def _decode(self, records: Records, latest: int) -> Batch:
        routed, unreadable = self.route(records)
        batch, rejects = Batch(skipped=routed.unwanted), defaultdict[int, list[Reject]](list)

        def reject(at: int, reason: str, detail: str, model: str | None, kind: Kind | None = None) -> Reject:
            origin, kind = records.origin(int(records.positions[at])), kind or records.kind or "prediction"
            return Reject(kind, origin, reason, detail[:KEPT_OF_A_REJECT], model, excerpt(records.payloads[at]))

        owner = self._owner_of_topic(records) if unreadable else None
        for at, problem in unreadable.items():
            rejects[at].append(reject(at, problem.reason, problem.detail, owner))
        for at, (name, kind, problem) in routed.unreadable.items():
            rejects[at].append(reject(at, problem.reason, problem.detail, name, kind))
        for at, name in routed.unknown.items():
            found = reject(
                at, "unknown_model", f"{self._not_here(name)}; the models are {', '.join(self._models)}", None
            )
            rejects[at].append(replace(found, unknown_model=name[: parse.MAX_NAME_LENGTH] or None))
        for name, kind, documents in routed.events:
            rows = np.fromiter(documents, np.int64, len(documents))
            columns = Columns(list(documents.values()), self.router.mappings[name, kind])
            events = self._models[name].decode(columns, records, rows, latest)
            batch.events.append((name, events))
            for row, (reason, detail) in columns.problems.items():
                rejects[int(rows[row])].append(reject(int(rows[row]), reason, detail, name, kind))
        batch.rejects = [each for at in sorted(rejects) for each in rejects[at]]
        return batch

    def _owner_of_topic(self, records: Records) -> str | None:
        """Of several models, the only one that reads these records."""
        readers = {name for name, _ in self.router.readers(records)}
        return readers.pop() if len(readers) == 1 < len(self._models) else None

    def _not_here(self, name: str) -> str:
        if name in self._models:
            return f"the model {parse.short_repr(name)} reads other topics"
        return f"the model {parse.short_repr(name)} is not configured" if name else "the event names no model"


def _part(records: Records, start: int, end: int) -> Records:
    envelope = records.envelope
    return replace(
        records,
        payloads=records.payloads[start:end],
        positions=records.positions[start:end],
        arrivals=None if records.arrivals is None else records.arrivals[start:end],
        read_at=None if records.read_at is None else records.read_at[start:end],
        envelope=envelope and (lambda at: envelope(start + at)),
    )
