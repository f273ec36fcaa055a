"""Decides what the background thread does next: the checks that are due, a snapshot, queries, or a reload.

The jobs of one kind make a *round*. A round starts only once the last one is over, and the kinds take turns.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from monitor.config.settings import Settings
from monitor.engine.engine import Engine
from monitor.engine.pipeline import ModelPipeline, StepResult
from monitor.ingest.batch import References
from monitor.runtime.daemon.background import Job
from monitor.runtime.daemon.commands import HeldCommands
from monitor.runtime.daemon.freshness import Freshness
from monitor.runtime.daemon.reload import Reload
from monitor.runtime.daemon.snapshot import Snapshot, Snapshots
from monitor.runtime.daemon.state import LoadedState
from monitor.store.database import STORE_ERRORS

Jobs = list[Job[Any]]
SLOW_CHECK_SECONDS = 1


@dataclass(frozen=True)
class Query:
    """A function that reads one model of the engine, and changes nothing."""

    model: str
    read: Callable[[Engine], Any]


class Rounds:
    """The long work of one `LoadedState`. Only the writer may use this object."""

    def __init__(self, state: LoadedState, snapshots: Snapshots, freshness: Freshness) -> None:
        self._state, self._snapshots, self._freshness = state, snapshots, freshness
        self.queries = HeldCommands[Query]()
        self.reloads: dict[Future[Any], tuple[Settings, References]] = {}
        self.loaded: tuple[Future[Any], Reload] | None = None
        """A reload whose models have been loaded, for the writer to put in force."""
        self._kinds = [self._checks, self._snapshot, self._queries, self._reload]
        self._turn = 0
        self._checked_at: dict[str, float] = {}  # by model
        self._is_taking_snapshot = False

    def start_next(self) -> bool:
        """Starts a round if the background thread is free and work is due, and says whether it did.

        Call this at the end of a step, when everything has been committed.
        """
        state, kinds = self._state, self._kinds
        if not (self._is_taking_snapshot or self._snapshots.is_due):
            self._freshness.show(state.counted_requests)
        if state.background.is_busy or self.loaded:
            return False
        for at in [*range(self._turn, len(kinds)), *range(self._turn)]:
            if jobs := kinds[at]():
                self._turn = at + 1
                state.background.start(jobs)
                return True
        self._turn = 0
        return False

    def _checks(self) -> Jobs:
        """Returns the due checks. The round ends with its first slow check, and the rest of them stay due.

        The checks that were quick last time go first. Of the others, the one that has gone unchecked longest is next.
        """
        engine, is_over = self._state.engine, False

        def place(model: ModelPipeline) -> tuple[bool, float]:
            is_slow = model.check_seconds > SLOW_CHECK_SECONDS
            return is_slow, self._checked_at.get(model.name, -inf) if is_slow else model.check_seconds

        def check(model: ModelPipeline) -> StepResult | None:
            nonlocal is_over
            if is_over:
                return None
            assert model.due_check
            result = model.check(model.due_check.is_live)
            is_over = model.check_seconds > SLOW_CHECK_SECONDS
            return result

        def end(model: ModelPipeline, result: StepResult | None) -> None:
            if result:
                self._checked_at[model.name] = monotonic()
                engine.end_check(model.name, result)

        due = sorted((model for model in engine.models.values() if model.due_check), key=place)
        return [Job([model], partial(check, model), partial(end, model)) for model in due]

    def _snapshot(self) -> Jobs:
        if not self._snapshots.is_due:
            return []
        counted, self._is_taking_snapshot = self._state.counted_requests, True

        def publish(snapshot: Snapshot) -> None:
            self._snapshots.publish(snapshot)
            self._is_taking_snapshot = False
            self._freshness.show(counted)

        return [Job([*self._state.engine.models.values()], self._snapshots.begin(), publish)]

    def _queries(self) -> Jobs:
        engine, queries = self._state.engine, self.queries.release(self._state.counted_requests)
        if not queries:
            return []

        def read(query: Query) -> object:
            try:
                return query.read(engine)
            except STORE_ERRORS:
                raise
            except Exception as error:
                return error

        def answer(results: list[object]) -> None:
            for future, result in zip(queries, results, strict=True):
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)

        names = {query.model for query in queries.values()} & engine.models.keys()
        return [Job([engine.models[name] for name in names], lambda: [*map(read, queries.values())], answer)]

    def _reload(self) -> Jobs:
        if not self.reloads:
            return []
        future = next(iter(self.reloads))
        reload = self._state.begin_reload(*self.reloads.pop(future))

        def keep(_: None) -> None:
            self.loaded = future, reload

        return [Job([*reload.replaced.values()], reload.load, keep)]
