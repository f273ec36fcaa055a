"""Reaches a model's join and rows wherever they are: in a single daemon's pipeline, or in a cluster's shards."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from monitor.core.arrays import Array, Ints
from monitor.engine.pipeline import ModelPipeline
from monitor.join.delta import JoinDelta
from monitor.join.forgotten import ForgottenPeriods
from monitor.join.joiner import Joiner
from monitor.join.records import OUTCOME_FIELD, EncodedEvents, prediction_dtype
from monitor.join.removal import Removal
from monitor.join.scope import Scope
from monitor.rows.reader import RowSelection
from monitor.rows.store import RowStore
from monitor.store.cluster import shard_watermarks
from monitor.store.database import Database
from monitor.store.journal import Journal
from monitor.store.state import StateStore


@dataclass(frozen=True)
class Remembered:
    """What the join has of the predictions in a scope."""

    versions: Ints  # the version code of each one that it remembers
    has_expired: bool  # whether the scope may have had others


class StoredJoins:
    """The stored joins of a model that has just been saved. In a cluster, the shards must be fenced for a change."""

    def __init__(self, name: str, model: ModelPipeline, database: Database) -> None:
        self._name, self._model = name, model
        self._dtype = prediction_dtype(model.settings, model.codebook)
        clocks = {database.shard: model.clock.confirmed} if model.joiner else shard_watermarks(database)
        self._shards = [(database.for_shard(shard), clock) for shard, clock in clocks.items()]

    def count(self, scope: Scope) -> Remembered:
        versions, has_expired = [np.empty(0, np.int64)], False
        for database, clock in self._shards:
            has_expired |= ForgottenPeriods(database, self._name, self._model.timing.bucket).overlaps(scope)
            for block in self._blocks(database):
                inside, is_alive = scope.holds(block), block["expires"] > clock
                versions.append(block["version"][inside & is_alive].astype(np.int64))
                has_expired |= bool((inside & ~is_alive).any())
        return Remembered(np.concatenate(versions), has_expired)

    def predictions(self) -> Iterator[Array]:
        """Yields the predictions that have not expired, a block at a time."""
        for database, clock in self._shards:
            yield from (block.compress(block["expires"] > clock) for block in self._blocks(database))

    def remove(self, scope: Scope, with_outcomes: bool) -> Iterator[Removal]:
        """Removes the scope from each join and from its rows, and yields what that changes in the join."""
        for database, clock in self._shards:
            store, rows = StateStore(database, self._name), self._row_store(database)
            joiner = self._model.joiner or Joiner(self._name, self._model.codebook, database, store, clock)
            rows.offer(EncodedEvents(np.empty(0, self._dtype), np.empty(0, OUTCOME_FIELD)))
            for removal in joiner.remove(scope, with_outcomes):
                rows.apply(JoinDelta(row_changes=removal.changes))
                yield removal
            rows.forget(RowSelection(scope.start, scope.end, scope.version))
            rows.save(clock)
            if joiner is not self._model.joiner:
                store.save(joiner.save(clock))

    def remove_rows(self, selection: RowSelection) -> None:
        for database, clock in self._shards:
            rows = self._row_store(database)
            rows.forget(selection)
            rows.save(clock)

    def _row_store(self, database: Database) -> RowStore:
        return self._model.row_store or RowStore(self._name, self._model.codebook, database, len(self._shards))

    def _blocks(self, database: Database) -> Iterator[Array]:
        return Journal(database, self._name, "predictions", self._dtype).read()
