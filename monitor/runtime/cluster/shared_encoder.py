"""Lets every forwarder encode events with the same codes, which the workers share through the database."""

import msgspec

from monitor.aggregates.deltas import combine
from monitor.core.times import MIN_TIME
from monitor.engine.encoder import Encoder
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.batch import Batch
from monitor.join.dictionary import TrafficCounts
from monitor.join.records import EncodedEvents, FieldTraffic, count_traffic
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.messages import ShardOutput
from monitor.store.blocks import pack_deltas
from monitor.store.cluster import add_shard_output, min_shard_watermark, update_metadata
from monitor.store.database import Database
from monitor.store.state import StateStore


class SharedEncoder:
    """Encodes batches under the codebooks that all the workers share.

    A batch that changes no codebook needs no lock. A batch that does is encoded again, with the cluster's metadata row
    locked and from the latest codebooks, so that no two workers give the same code to different values.
    """

    def __init__(self, config: ClusterConfig, database: Database) -> None:
        self._config = config
        self._database = database
        self.revision = -1  # the revision of the loaded codebooks, or -1 before any are loaded
        self._loaded: dict[str, tuple[StateStore, Encoder]] = {}
        self._traffic = {name: FieldTraffic(TrafficCounts) for name in config.settings.models}

    def encode(self, batch: Batch) -> dict[str, EncodedEvents]:
        """Returns the records by model, and commits their new codes. A retry of the batch reuses those codes."""
        for name, events in batch.events:
            count_traffic([events], self._config.settings.models[name], self._traffic[name])
        clock = min_shard_watermark(self._database) if batch.events else MIN_TIME
        encoded = self._encode(batch, clock, lock=False)
        if any(
            store.has_changed(encoder.codebook.documents) for store, encoder in map(self._loaded.__getitem__, encoded)
        ):
            self._database.rollback()
            self._loaded.clear()
            encoded = self._encode(batch, clock, lock=True)
            for store, encoder in self._loaded.values():
                store.save(encoder.codebook.documents)
            self.revision += 1
            update_metadata(self._database, revision=self.revision)
        sampled_cells = {}
        for name, records in encoded.items():
            self._loaded[name][1].binning.save(MIN_TIME)
            if records.sampled_cells:
                sampled_cells[name] = pack_deltas(combine(records.sampled_cells))
        if sampled_cells:
            add_shard_output(self._database, msgspec.msgpack.encode(ShardOutput(sampled_cells=sampled_cells)))
        self._database.commit()
        return encoded

    def _encode(self, batch: Batch, clock: int, lock: bool) -> dict[str, EncodedEvents]:
        if (revision := self._config.agreed_metadata(self._database, lock).revision) != self.revision:
            self.revision, self._loaded = revision, {}
        encoded = {}
        for name in dict(batch.events):
            if name not in self._loaded:
                self._loaded[name] = self._load(name)
            own_events = [events for model, events in batch.events if model == name]
            encoded[name] = self._loaded[name][1].encode(own_events, clock)
        return encoded

    def _load(self, model: str) -> tuple[StateStore, Encoder]:
        store = StateStore(self._database, model)
        experiments = store.load("experiments", ExperimentSetState())
        codebook = self._config.load_codebook(model, store)
        return store, Encoder(model, codebook, self._database, experiments, self._traffic[model])
