"""Decoding a worker's input, and passing it on to the shards in one Kafka transaction with its offsets.

Turning events into records under codebooks that all workers share.

A batch that changes no codebook needs no lock. A batch that does is encoded again under the lock.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from uuid import uuid4

import msgspec
import numpy as np
from kafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from kafka.errors import KafkaError

from monitor.aggregates.deltas import combine
from monitor.core.times import MIN_TIME, SECOND, now
from monitor.engine.engine import Counts
from monitor.engine.intake import Encoded, Encoder
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.batch import Batch, Records, Reject
from monitor.ingest.decoder import Decoder
from monitor.join.dictionary import TrafficCounts
from monitor.join.records import FieldTraffic, count_traffic
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.membership import Inputs, Membership
from monitor.runtime.cluster.messages import ControlData, ShardOutput, WatermarkMessage, parcels
from monitor.runtime.cluster.role import RETRY_SECONDS, Role
from monitor.runtime.cluster.transactions import Transactions
from monitor.runtime.daemon.commands import CommandQueue, Unavailable, refuse
from monitor.runtime.daemon.state import Post, latest_ts
from monitor.store.blocks import pack_deltas
from monitor.store.cluster import add_digest, slowest_clock, update_metadata
from monitor.store.database import Database
from monitor.store.logs import Offsets
from monitor.store.state import StateStore

T = TypeVar("T")
_STOPPING = "The worker is stopping or reloading. Send the events again"
TICK_SECONDS = 0.1
SEND_EVERY = SECOND
SEND_AT_EVENTS = 40_000
"""A transaction costs the same however little is in it, so input is gathered. A request is not kept waiting."""


class Encoders:
    def __init__(self, terms: ClusterConfig, database: Database) -> None:
        self._terms = terms
        self._database = database
        self._revision = -1
        self._open: dict[str, tuple[StateStore, Encoder]] = {}
        self._traffic = {name: FieldTraffic(TrafficCounts) for name in terms.settings.models}

    def encode(self, batch: Batch) -> dict[str, Encoded]:
        """What it adds to the codebooks is committed. Encoding the same events again adds nothing more."""
        for name, events in batch.events:
            count_traffic([events], self._terms.settings.models[name], self._traffic[name])
        clock = slowest_clock(self._database) if batch.events else MIN_TIME
        encoded = dict(self._attempt(batch, clock, lock=False))
        if any(self._open[name][0].changed for name in encoded):
            self._database.rollback()
            self._open.clear()
            encoded = dict(self._attempt(batch, clock, lock=True))
            for documents, _ in self._open.values():
                documents.save()
            self._revision += 1
            update_metadata(self._database, revision=self._revision)
        for name in encoded:
            self._open[name][1].binning.save(MIN_TIME)
        if sampled := {name: pack_deltas(combine(each.sampled)) for name, each in encoded.items() if each.sampled}:
            add_digest(self._database, msgspec.msgpack.encode(ShardOutput(sampled=sampled)))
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

    def _read(self, name: str) -> tuple[StateStore, Encoder]:
        documents = StateStore(self._database, name)
        codebook, roster = self._terms.codebook(name, documents), documents.read("experiments", ExperimentSetState())
        return documents, Encoder(name, codebook.settings, codebook, self._database, roster)


@dataclass
class KafkaStatus:
    """With Kafka, when it was last tried."""

    problem: str | None = None
    lag: Offsets = field(default_factory=dict)


class Forwarder(Role):
    doing = "forward events"

    def __init__(self, terms: ClusterConfig) -> None:
        super().__init__(terms)
        self.kafka = KafkaStatus()
        self.forwarded = 0
        self._decoder = Decoder(terms.settings.models)
        self._requests: CommandQueue[Callable[[Post], Any]] = CommandQueue(self._awake.set)
        self._waiting: dict[Future[Any], Any] = {}  # with their answers, until Kafka has their events
        self._batch = Batch()
        self._inputs: Inputs | None = None
        self._identity = f"{terms.kafka.group}-{uuid4().hex}"

    def accept(self, task: Callable[[Post], T]) -> Future[T]:
        """The future has its result once Kafka has the events."""
        if problem := self.problem or (self._stopping.is_set() and _STOPPING):
            raise Unavailable(problem)
        return self._requests.add(task)

    def _run(self) -> None:
        super()._run()
        self._requests.close(_STOPPING)
        self._refuse_requests(_STOPPING)

    def _work(self) -> None:
        terms = self._terms
        with terms.connect() as database:
            cluster = terms.charter(database).id
            with Membership(terms, terms.kafka.group, terms.settings.topics, RoundRobinPartitionAssignor) as membership:
                while not self._stopping.is_set():
                    seat = membership.seat
                    try:
                        self._forward(cluster, membership, database)
                    except KafkaError as error:
                        # A rebalance refuses the transaction under way. Leaving the group would cause the next one.
                        self._refuse_requests(f"Kafka did not take the events: {error}")
                        if self._inputs is None or self._inputs.seat is membership.seat is seat:
                            self._fail(error)
                            self._require_progress()
                            self._stopping.wait(RETRY_SECONDS)

    def _fail(self, error: Exception) -> None:
        super()._fail(error)
        self.kafka = KafkaStatus(self.problem if isinstance(error, KafkaError) else self.kafka.problem)
        self._refuse_requests(str(self.problem))

    def _forward(self, cluster: str, membership: Membership, database: Database) -> None:
        terms, encoders = self._terms, Encoders(self._terms, database)
        self._inputs, self._batch = None, Batch()
        with Transactions(terms, self._identity) as transactions, ExitStack() as reading:
            while not self._stopping.is_set():
                if (seat := membership.seat) is not (self._inputs and self._inputs.seat):
                    reading.close()
                    self._inputs = Inputs(terms, cluster, seat, database, self._awake.set) if seat else None
                    if self._inputs:
                        reading.callback(self._inputs.reader.stop)
                remarks, mark = self._gather()
                batch, self._batch = self._batch, Batch()
                if seat is not membership.seat and not self._waiting:
                    continue
                if self._inputs:
                    self._inputs.reader.elsewhere = slowest_clock(database)
                remarks.rejects, remarks.skipped = batch.rejects, batch.skipped
                messages = [*parcels(cluster, terms.cluster.shards, encoders.encode(batch), remarks, mark)]
                # Even offsets that have not moved: they are what stops the marks of a worker that has lost its seat.
                transactions.commit(messages, self._inputs.offsets if self._inputs else {}, seat and seat.generation)
                self.forwarded += batch.count
                self._answer()
                self._require_progress()

    def _gather(self) -> tuple[ControlData, WatermarkMessage | None]:
        inputs, remarks, mark, due = self._inputs, ControlData(), None, now() + SEND_EVERY
        while not (self._waiting or now() >= due or self._batch.count >= SEND_AT_EVENTS or self._stopping.is_set()):
            self._awake.wait(TICK_SECONDS)
            self._awake.clear()
            requests = self._requests.take()
            # All of them wait before any is read, so that an error in one is answered to all.
            self._waiting = dict.fromkeys(requests)
            for future, task in requests.items():
                self._waiting[future] = task(self._post)
            found, more, newer = inputs.take() if inputs else ([], ControlData(), None)
            for records in found:
                self._batch.extend(self._decoder.decode(records, latest_ts()))
            remarks.offsets += more.offsets
            remarks.topic_ids |= more.topic_ids
            remarks.lost_records += more.lost_records
            mark = newer or mark
        return remarks, mark

    def _post(self, records: Records) -> tuple[Counts, list[Reject]]:
        batch = self._decoder.decode(replace(records, arrivals=np.full(len(records.payloads), now())), latest_ts())
        self._batch.extend(batch)
        others = {"rejected": len(batch.rejects), "skipped": batch.skipped}
        return Counts().add({"accepted": batch.count - sum(others.values()), **others}, batch.rejects), batch.rejects

    def _answer(self) -> None:
        reader = self._inputs and self._inputs.reader
        self.kafka = KafkaStatus(reader.failure, reader.lag) if reader else KafkaStatus()
        self.problem = self.kafka.problem
        while self._waiting:
            future, result = self._waiting.popitem()
            future.set_result(result)

    def _refuse_requests(self, why: str) -> None:
        refuse([*self._waiting, *self._requests.take()], why)
        self._waiting = {}
