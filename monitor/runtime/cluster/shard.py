"""One shard: it joins the ids that hash to it, and leaves a digest of the result for the evaluator."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from monitor.aggregates.deltas import CellDeltas, combine
from monitor.core.arrays import Array, conform, stack
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.engine.intake import Queue, chunks, portion_size, time_slices
from monitor.experiments.state import ExperimentSetState
from monitor.join.codebook import Codebook
from monitor.join.joiner import Joiner, JoinStats
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import OUTCOME_FIELD, prediction_dtype
from monitor.runtime.cluster.messages import (
    OUTCOME_NOTE,
    PREDICTION_NOTE,
    Block,
    Call,
    ControlData,
    ShardOutput,
    Share,
    ShuffleMessage,
)
from monitor.store.blocks import pack_deltas, pack_records, unpack_records
from monitor.store.cluster import add_digest, advance_shard, claim_shard
from monitor.store.database import Database
from monitor.store.state import StateStore


@dataclass
class Progress:
    position: int | None = None  # in the cluster's topic
    topic_id: str = ""
    marks: dict[str, int] = field(default_factory=dict)  # by input partition


class _Recorder:
    """Follows the join for the experiments. A unit's predictions are in many shards, so the evaluator counts."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def add_predictions(self, known: KeyedRecords, new: KeyedRecords, facts: KeyedRecords) -> None:
        self._record(True, known, new, facts)

    def change_outcomes(self, predictions: KeyedRecords, before: KeyedRecords, after: KeyedRecords) -> None:
        if len(predictions.entry):
            self._record(False, predictions, before, after)

    def _record(self, are_predictions: bool, *entries: KeyedRecords) -> None:
        self.calls.append(Call(are_predictions, [(pack_records(e.entry), pack_records(e.records)) for e in entries]))


class _Joiner:
    """Of one model."""

    def __init__(self, name: str, codebook: Codebook, database: Database, clock: int) -> None:
        self._settings = codebook.settings
        self._dtype = prediction_dtype(self._settings, codebook)
        self._documents = StateStore(database, name)
        self._join = Joiner(name, self._settings, codebook, database, self._documents)
        self._join.load(clock)
        self._recorder = _Recorder()
        if StateStore(database.of_shard(0), name).read("experiments", ExperimentSetState()).counting:
            self._join.followers.append(self._recorder)
        self._told: JoinStats | None = None

    def take(self, blocks: Sequence[Block], clock: int, until: int) -> tuple[Share, int] | None:
        """Also the first arrival. None if there is nothing to tell, and then nothing needs saving either."""
        join, rows, statuses, late = self._join, list[CellDeltas](), Counter[str](), 0
        predictions = self._stacked([block.predictions for block in blocks], self._dtype)
        facts = self._stacked([block.facts for block in blocks], OUTCOME_FIELD)
        join.admit(facts, sum((Counter(block.irregular) for block in blocks), Counter()))
        accepted = [predictions[:0]]
        for start, scored, outcomes in time_slices(Queue(predictions), Queue(facts), MAX_TIME, self._settings):
            join.advance(clock := max(clock, min(start, until)))
            for are_predictions, records in chunks(scored, outcomes, portion_size(self._dtype)):
                if are_predictions:
                    accepted.append(join.add_predictions(records, clock, rows, statuses))
                else:
                    late += join.add_facts(records, clock, rows, statuses)
        join.advance(until)
        if not blocks and join.census == self._told:
            return None
        join.save(until)
        self._documents.save()
        self._told, calls, self._recorder.calls = join.census, self._recorder.calls, []
        notes = _notes(stack(accepted), PREDICTION_NOTE), _notes(facts.compress(facts["first"]), OUTCOME_NOTE)
        share = Share(self._told, dict(statuses), late, pack_deltas(combine(rows)), *notes, calls)
        return share, int(min(records["arrival"].min(initial=MAX_TIME) for records in (predictions, facts)))

    @staticmethod
    def _stacked(packed: list[bytes], dtype: np.dtype) -> Array:
        return stack([np.empty(0, dtype), *(conform(unpack_records(block), dtype) for block in packed if block)])


def _notes(records: Array, dtype: np.dtype) -> bytes:
    return pack_records(records[list(dtype.names or ())].astype(dtype))


class Shard:
    """Nothing is durable before the database's commit. After any error, drop it."""

    def __init__(self, database: Database, owner: str, codebooks: dict[str, Codebook]) -> None:
        self.events = 0
        self._database, self._owner = database, owner
        self._until = claim_shard(database, owner)
        self._documents = StateStore(database)
        self.progress = self._documents.open("progress", Progress())
        self._joiners = {name: _Joiner(name, each, database, self._until) for name, each in codebooks.items()}

    def take(self, parcels: Sequence[ShuffleMessage], position: int | None, remarks: list[ControlData]) -> None:
        """`position` is just after the parcels. Raises Fenced, having written nothing."""
        progress, before = self.progress, self._until
        blocks: dict[str, list[Block]] = defaultdict(list)
        for parcel in parcels:
            remarks = [*remarks, parcel.remarks] if parcel.remarks else remarks
            for block in parcel.blocks:
                blocks[block.model].append(block)
            if mark := parcel.mark:
                progress.marks = {str(key): progress.marks.get(str(key), MIN_TIME) for key in mark.every}
                progress.marks |= {str(key): max(progress.marks[str(key)], mark.until) for key in mark.mine}
                self._until = max(self._until, min(progress.marks.values(), default=mark.until))
        advance_shard(self._database, self._owner, self._until)

        found = {name: joiner.take(blocks.pop(name, []), before, self._until) for name, joiner in self._joiners.items()}
        shares = {name: each[0] for name, each in found.items() if each}
        remarks = [*remarks, ControlData(skipped=_count_events(blocks))] if blocks else remarks
        progress.position = position
        if shares or remarks:
            # An event that is read after the clock has passed it holds nothing back.
            first = max(min((each[1] for each in found.values() if each), default=MAX_TIME), before)
            digest = ShardOutput(self._database.shard, shares, remarks)
            add_digest(self._database, msgspec.msgpack.encode(digest), first, self._until)
        self._documents.save()
        self.events += sum(sum(share.statuses.values()) for share in shares.values())


def _count_events(blocks: dict[str, list[Block]]) -> int:
    """Those of models that were removed while the blocks were under way."""
    every = [block for some in blocks.values() for block in some]
    facts = [unpack_records(block.facts) for block in every if block.facts]
    outcomes = sum(int(np.count_nonzero(each["first"] & ~each["carried"])) for each in facts)
    return outcomes + sum(len(unpack_records(block.predictions)) for block in every if block.predictions)
