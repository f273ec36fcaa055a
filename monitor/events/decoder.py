"""Raw records to a batch: each becomes an event of a model, a reject or a skip."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from monitor.config.model import ModelSettings
from monitor.events import parse
from monitor.events.batch import Batch, Kind, Records, Reject, Unreadable
from monitor.events.documents import KEPT_OF_A_REJECT, excerpt, read_documents
from monitor.events.envelopes import HEADERS, KEY
from monitor.events.fields import Columns
from monitor.events.routes import Routed, Router
from monitor.events.tables import ModelDecoder
from monitor.times import FOREVER

log = logging.getLogger(__name__)


class Decoder:
    def __init__(self, models: Mapping[str, ModelSettings]) -> None:
        self._models = {name: ModelDecoder(settings) for name, settings in models.items()}
        self.router = Router(models)
        self._reads_envelopes = any(layout.reads_envelope for layout in self.router.layouts.values())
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

    def decode(self, records: Records, latest: int = FOREVER) -> Batch:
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
        origin = records.origin(int(records.places[0]))
        if type(error) not in self._logged:
            self._logged.add(type(error))
            log.error("Decoding failed at %s, so that record is rejected", origin, exc_info=error)
        detail = f"decoding it failed: {error!r}"[:KEPT_OF_A_REJECT]
        return Reject(records.kind or "prediction", origin, "undecodable", detail, None, excerpt(records.payloads[0]))

    def _decode(self, records: Records, latest: int) -> Batch:
        routed, unreadable = self.route(records)
        batch, rejects = Batch(skipped=routed.unwanted), defaultdict[int, list[Reject]](list)

        def reject(at: int, reason: str, detail: str, model: str | None, kind: Kind | None = None) -> Reject:
            origin, kind = records.origin(int(records.places[at])), kind or records.kind or "prediction"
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
            rejects[at].append(replace(found, unknown_model=name[: parse.LONGEST_NAME] or None))
        for name, kind, documents in routed.events:
            rows = np.fromiter(documents, np.int64, len(documents))
            columns = Columns(list(documents.values()), self.router.layouts[name, kind])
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
            return f"the model {parse.shown(name)} reads other topics"
        return f"the model {parse.shown(name)} is not configured" if name else "the event names no model"


def _part(records: Records, start: int, end: int) -> Records:
    envelope = records.envelope
    return replace(
        records,
        payloads=records.payloads[start:end],
        places=records.places[start:end],
        arrivals=None if records.arrivals is None else records.arrivals[start:end],
        read_at=None if records.read_at is None else records.read_at[start:end],
        envelope=envelope and (lambda at: envelope(start + at)),
    )
