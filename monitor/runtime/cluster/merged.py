"""A model whose events the shards have joined. It takes their digests, and is otherwise a model like any other."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from monitor.aggregates.deltas import CellDeltas, combine
from monitor.core.arrays import Array, conform, stack
from monitor.engine.intake import Encoded
from monitor.engine.pipeline import ModelPipeline, StepResult
from monitor.ingest.batch import Events
from monitor.join.joiner import Follower, JoinStats
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import OUTCOME_FIELD
from monitor.runtime.cluster.messages import OUTCOME_NOTE, PREDICTION_NOTE, Call, Share
from monitor.store.blocks import unpack_deltas, unpack_records
from monitor.store.database import Database
from monitor.store.state import StateStore


@dataclass
class ShardJoinStats:
    by_shard: dict[int, JoinStats] = field(default_factory=dict)


class Merger:
    """In place of the join. The first notes that it is given release all that the shards have counted."""

    def __init__(self, documents: StateStore, dtype: np.dtype) -> None:
        self.followers: list[Follower] = []
        self._censuses = documents.open("censuses", ShardJoinStats()).by_shard
        self._dtype = dtype
        self._held: list[Share] = []
        self._late = 0

    @property
    def census(self) -> JoinStats:
        return sum(self._censuses.values(), JoinStats())

    def hold(self, shard: int, share: Share) -> None:
        self._censuses[shard] = share.census
        self._held += [share] if share.statuses else []
        self._late += share.late

    def add_predictions(self, records: Array, clock: int, rows: list[CellDeltas], statuses: Counter[str]) -> Array:
        self._release(rows)
        return records

    def add_facts(self, records: Array, clock: int, rows: list[CellDeltas], statuses: Counter[str]) -> int:
        self._release(rows)
        late = min(self._late, len(records))
        self._late -= late
        return late

    def admit(self, facts: Array, irregular: Mapping[str, int]) -> None:
        """The shards have numbered and counted them."""

    def advance(self, clock: int) -> None:
        """Ids expire in the shards."""

    def save(self, clock: int) -> None:
        """The censuses are saved with the model's other documents."""

    def _release(self, rows: list[CellDeltas]) -> None:
        for share in self._held:
            rows.append(unpack_deltas(share.changes))
            for call in share.calls:
                self._repeat(call)
        self._held = []

    def _repeat(self, call: Call) -> None:
        dtypes = self._dtype, self._dtype if call.are_predictions else OUTCOME_FIELD, OUTCOME_FIELD
        entries = [
            KeyedRecords(unpack_records(entry), conform(unpack_records(records), dtype))
            for (entry, records), dtype in zip(call.entries, dtypes, strict=True)
        ]
        for follower in self.followers:
            (follower.add_predictions if call.are_predictions else follower.change_outcomes)(*entries)


class MergedModel(ModelPipeline):
    """Fill `shares` and `samples`, and the next `ingest` takes them."""

    join: Merger
    owns_codebook = False

    def _open_join(self, name: str, database: Database) -> Merger:
        self.shares: list[tuple[int, Share]] = []
        self.samples: list[bytes] = []
        return Merger(self._documents, self._dtype)

    def follow_codebook(self) -> None:
        """Takes in what the forwarders have added."""
        self._codebook.refresh(self._documents)
        self.binning.read_sample()

    def ingest(self, events: Sequence[Events], until: int, wall: int | None, effects: StepResult) -> None:
        if self.samples:
            self._count(combine([*map(unpack_deltas, self.samples)]))
            if self._baselines.inputs:
                self._baselines.inputs.revise()
        predictions, outcomes = [np.empty(0, PREDICTION_NOTE)], [np.empty(0, OUTCOME_NOTE)]
        for shard, share in self.shares:
            self.join.hold(shard, share)
            effects.statuses.update(share.statuses)
            predictions.append(conform(unpack_records(share.predictions), PREDICTION_NOTE))
            outcomes.append(conform(unpack_records(share.outcomes), OUTCOME_NOTE))
        self.shares, self.samples = [], []
        self._take(Encoded(stack(predictions), stack(outcomes)), until, wall, effects)

    @property
    def _has_begun(self) -> bool:
        """The forwarders need its codebook before its first event."""
        return True
