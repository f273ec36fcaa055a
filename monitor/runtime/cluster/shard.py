"""Joins the ids or units that hash to one shard, and leaves the resulting deltas in the database for the evaluator.

A shard runs the same `Joiner` as a single daemon. Its records, its rows, its output and its position in the cluster's
topic are written in one transaction, so each message counts exactly once.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa

from monitor.core.arrays import Array, conform, stack
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.experiments.state import ExperimentSetState
from monitor.join.codebook import Codebook
from monitor.join.delta import merge_deltas
from monitor.join.joiner import Joiner, JoinStats
from monitor.join.queues import EventQueue
from monitor.join.records import OUTCOME_FIELD, EncodedEvents, prediction_dtype
from monitor.rows.schema import concatenate
from monitor.rows.store import RemovedModels, RowStore, limit_disk
from monitor.runtime.cluster.messages import (
    Block,
    ControlData,
    PackedDelta,
    ShardOutput,
    ShuffleMessage,
    WatermarkMessage,
)
from monitor.store.blocks import unpack_records
from monitor.store.cluster import add_shard_output, advance_shard, claim_shard, read_metadata
from monitor.store.database import Database
from monitor.store.rows import unpack_table
from monitor.store.state import StateStore


class ShardProgress(msgspec.Struct):
    """How far a shard has read its partition of the cluster's topic."""

    position: int | None = None  # the next offset to read
    topic_id: str = ""
    watermarks: dict[str, int] = msgspec.field(default_factory=dict, name="marks")  # by input partition

    def update(self, message: WatermarkMessage) -> int:
        """Records one forwarder's watermark, and returns the lowest watermark of all the input partitions."""
        self.watermarks = {str(key): self.watermarks.get(str(key), MIN_TIME) for key in message.all_partitions}
        for key in map(str, message.own_partitions):
            self.watermarks[key] = max(self.watermarks[key], message.watermark)
        return min(self.watermarks.values(), default=message.watermark)


class _ModelShard:
    """One model's join within a shard."""

    def __init__(self, model: str, codebook: Codebook, database: Database, clock: int, shards: int) -> None:
        self._dtype = prediction_dtype(codebook.settings, codebook)
        self._store = StateStore(database, model)
        self._joiner = Joiner(model, codebook, database, self._store, clock)
        self.rows = RowStore(model, codebook, database, shards)
        # A unit's predictions may be spread over the shards, so the evaluator counts experiments, from the rows.
        # Shard number 0 holds the evaluator's state.
        experiments = StateStore(database.for_shard(0), model).load("experiments", ExperimentSetState())
        self._sends_rows = bool(experiments.counting)
        self._sent_stats: JoinStats | None = None

    def join(self, blocks: Sequence[Block], watermark: int) -> tuple[PackedDelta, int] | None:
        """Joins and saves the blocks' events, and returns their delta and their first arrival time.

        Returns None, and only deletes old rows, if there are no blocks and the join's gauges have not changed.
        """
        events = EncodedEvents(
            predictions=_unpack((block.predictions for block in blocks), self._dtype),
            outcome_fields=_unpack((block.outcome_fields for block in blocks), OUTCOME_FIELD),
            data_warnings=sum((Counter(block.data_warnings) for block in blocks), Counter[str]()),
            details=_unpack_details(blocks),
        )
        self.rows.offer(events)
        queue = EventQueue(events, self._joiner, watermark)
        first_arrival, deltas = queue.first_arrival, []
        for part in queue.deltas_before(MAX_TIME):
            self.rows.apply(part)
            deltas.append(part if self._sends_rows else replace(part, row_changes=()))
        delta = merge_deltas(deltas)
        self.rows.save(watermark)
        self._joiner.advance(watermark)
        if not blocks and self._joiner.stats == self._sent_stats:
            return None
        self._store.save(self._joiner.save(watermark))
        self._sent_stats = self._joiner.stats
        return PackedDelta.pack(delta, self._sent_stats), first_arrival


def _unpack(packed: Iterable[bytes], dtype: np.dtype) -> Array:
    return stack([np.empty(0, dtype), *(conform(unpack_records(block), dtype) for block in packed if block)])


def _unpack_details(blocks: Sequence[Block]) -> pa.Table | None:
    """Returns the details of the blocks' predictions, or None if some were sent before the model kept rows."""
    packed = [block.details for block in blocks if block.predictions]
    return concatenate([unpack_table(body) for body in packed]) if packed and all(packed) else None


class Shard:
    """One shard of every model. Creating it claims the shard for `owner`, and so fences out its previous owner.

    Nothing is durable before the database's commit. After any error, drop this object. `rows_disk` is the most
    bytes that the rows of all shards may take.
    """

    def __init__(
        self,
        database: Database,
        owner: str,
        codebooks: Mapping[str, Codebook],
        rows_disk: int | None = None,
        suspended: Collection[str] = (),
    ) -> None:
        self.events_joined = 0
        self._database, self._owner = database, owner
        self._watermark = claim_shard(database, owner)
        self._store = StateStore(database)
        self.progress = self._store.load("progress", ShardProgress())
        shards = read_metadata(database).shards
        self._rows_disk = rows_disk and rows_disk // shards
        self._removed_rows = self._store.load("removed rows", RemovedModels())
        self._removed_rows.configure(database, {*codebooks, *suspended})
        self._models = {
            name: _ModelShard(name, codebook, database, self._watermark, shards) for name, codebook in codebooks.items()
        }

    def process(self, messages: Sequence[ShuffleMessage], position: int | None, control: Sequence[ControlData]) -> None:
        """Joins the messages' events, and writes one output with their deltas, their control data and `control`.

        `position` is the offset just after the messages. Raises Fenced, having written nothing, if the shard has
        another owner.
        """
        previous_watermark = self._watermark
        control = [*control, *(message.control for message in messages if message.control)]
        blocks: dict[str, list[Block]] = defaultdict(list)
        for message in messages:
            for block in message.blocks:
                blocks[block.model].append(block)
            if message.watermark:
                self._watermark = max(self._watermark, self.progress.update(message.watermark))
        advance_shard(self._database, self._owner, self._watermark)

        deltas, first_arrival = {}, MAX_TIME
        for name, model in self._models.items():
            if joined := model.join(blocks.pop(name, []), self._watermark):
                deltas[name], first_arrival = joined[0], min(first_arrival, joined[1])
        if self._rows_disk is not None:
            limit_disk([model.rows for model in self._models.values()], self._rows_disk)
        if blocks:
            # These blocks belong to models that were removed while the messages were under way.
            control.append(ControlData(skipped=_count_events([block for left in blocks.values() for block in left])))
        if deltas or control:
            # An event that is read after the watermark has passed it must not hold the evaluator's clock back.
            first_arrival = max(first_arrival, previous_watermark)
            output = msgspec.msgpack.encode(ShardOutput(self._database.shard, deltas, control))
            add_shard_output(self._database, output, first_arrival, self._watermark)
        self.progress.position = position
        if self._watermark > previous_watermark:
            self._removed_rows.expire(self._database, self._watermark, self._watermark)
        self._store.save({"progress": self.progress, "removed rows": self._removed_rows})
        self.events_joined += sum(sum(delta.statuses.values()) for delta in deltas.values())


def _count_events(blocks: Sequence[Block]) -> int:
    fields = [unpack_records(block.outcome_fields) for block in blocks if block.outcome_fields]
    outcomes = sum(int(np.count_nonzero(part["first"] & ~part["inline"])) for part in fields)
    return outcomes + sum(len(unpack_records(block.predictions)) for block in blocks if block.predictions)
