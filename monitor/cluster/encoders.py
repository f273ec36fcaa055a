"""Turning events into records under codebooks that all workers share.

A batch that changes no codebook needs no lock. A batch that does is encoded again under the lock.
"""

from collections.abc import Iterator

import msgspec

from monitor.cluster.messages import Digest
from monitor.cluster.terms import Terms
from monitor.engine.intake import Encoded, Encoder
from monitor.events.batch import Batch
from monitor.experiments.state import RosterState
from monitor.join.dictionary import TrafficCounts
from monitor.join.records import FieldTraffic, count_traffic
from monitor.metrics.changes import combine
from monitor.store.blocks import pack_changes
from monitor.store.cluster import add_digest, amend_charter, slowest_clock
from monitor.store.database import Database
from monitor.store.documents import Documents
from monitor.times import DAWN


class Encoders:
    def __init__(self, terms: Terms, database: Database) -> None:
        self._terms = terms
        self._database = database
        self._revision = -1
        self._open: dict[str, tuple[Documents, Encoder]] = {}
        self._traffic = {name: FieldTraffic(TrafficCounts) for name in terms.settings.models}

    def encode(self, batch: Batch) -> dict[str, Encoded]:
        """What it adds to the codebooks is committed. Encoding the same events again adds nothing more."""
        for name, events in batch.events:
            count_traffic([events], self._terms.settings.models[name], self._traffic[name])
        clock = slowest_clock(self._database) if batch.events else DAWN
        encoded = dict(self._attempt(batch, clock, lock=False))
        if any(self._open[name][0].changed for name in encoded):
            self._database.rollback()
            self._open.clear()
            encoded = dict(self._attempt(batch, clock, lock=True))
            for documents, _ in self._open.values():
                documents.save()
            self._revision += 1
            amend_charter(self._database, revision=self._revision)
        for name in encoded:
            self._open[name][1].binning.save(DAWN)
        if sampled := {name: pack_changes(combine(each.sampled)) for name, each in encoded.items() if each.sampled}:
            add_digest(self._database, msgspec.msgpack.encode(Digest(sampled=sampled)))
        self._database.commit()
        return encoded

    def _attempt(self, batch: Batch, clock: int, lock: bool) -> Iterator[tuple[str, Encoded]]:
        if (revision := self._terms.charter(self._database, lock).revision) != self._revision:
            self._revision, self._open = revision, {}
        for name in dict(batch.events):
            if name not in self._open:
                self._open[name] = self._read(name)
            mine = [events for of, events in batch.events if of == name]
            yield name, self._open[name][1].encode(mine, self._traffic[name], clock)

    def _read(self, name: str) -> tuple[Documents, Encoder]:
        documents = Documents(self._database, name)
        codebook, roster = self._terms.codebook(name, documents), documents.read("experiments", RosterState())
        return documents, Encoder(name, codebook.settings, codebook, self._database, roster)
