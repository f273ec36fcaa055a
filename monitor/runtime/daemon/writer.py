"""Runs the writer, the only thread that writes the daemon's state.

Each step of the writer takes back the models that the background thread is done with, takes the waiting events, runs
the queued commands, commits, and starts the next round of long work (see rounds.py). Other threads hand it commands,
and get their results only once those are durable. After any error, the writer drops what it has in memory and loads the
last commit again.
"""

import asyncio
import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import thread_time
from typing import Any, TypeVar

from monitor.checks.disk import DiskWatch
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import WallClock
from monitor.engine.engine import Engine
from monitor.ingest.batch import References
from monitor.runtime.daemon.clock import ClockNotes
from monitor.runtime.daemon.commands import CommandQueue, HeldCommands, Post, refuse
from monitor.runtime.daemon.freshness import Freshness
from monitor.runtime.daemon.health import Health
from monitor.runtime.daemon.outbox import Deliveries
from monitor.runtime.daemon.rounds import Query, Rounds
from monitor.runtime.daemon.snapshot import Snapshots
from monitor.runtime.daemon.source import OpenSource
from monitor.runtime.daemon.state import DaemonContext, LoadedState
from monitor.store.database import STORE_ERRORS, Database, explain_store_error

log = logging.getLogger(__name__)

T = TypeVar("T")
Command = Callable[[LoadedState], Any]
Answers = list[tuple[Future[Any], Any]]
RETRY_SECONDS = 2
SHORT_ROUND_SECONDS = 0.05
"""The writer waits this long for a round that it has started. Most are over by then, and no event needs the inbox."""
MAX_POLL_WAIT_SECONDS = 0.3
"""On a backlog, the writer waits this long for the reader's next records before it looks again."""
MAX_SLEEP_SECONDS = 1
"""The writer also wakes by itself, since the service's ticks stop when the system clock jumps back."""
_STOPPING = "The daemon is stopping, or is no longer its cluster's evaluator. Try again"


class Writer:
    """Loads the state and starts the thread. Raises UserError if the state cannot be loaded.

    Other threads may read `state.settings`, `state.source.reader`, `snapshots.latest`, `deliveries.notifiers`,
    `health`, `clock`, `freshness` and `problem`.
    """

    def __init__(
        self,
        settings: Settings,
        references: References,
        database: Database,
        clock: WallClock,
        open_source: OpenSource,
        on_clock_jump: Callable[[], object],
    ) -> None:
        self.clock = clock
        self.health = Health(clock)
        self.health.index_rebuilds = database.index_folder.rebuilds
        self.problem: str | None = None
        """Why the last step failed, if it did."""
        self.deliveries = Deliveries(database, clock, self.wake)
        self._database = database
        disk = DiskWatch(str(database.folder))
        self._context = DaemonContext(database, clock, self.health, disk, open_source, self.wake)
        self._clock_notes = ClockNotes(clock, on_clock_jump)
        self._awake = threading.Event()
        self._stopping = threading.Event()
        self.freshness = Freshness()
        self._requests: CommandQueue[Command] = CommandQueue(self.wake)
        self._quick_commands: CommandQueue[Command] = CommandQueue(self.wake)
        self._commands: CommandQueue[Command] = CommandQueue(self.wake)
        self._queries: CommandQueue[Query] = CommandQueue(self.wake)
        self._reloads: CommandQueue[tuple[Settings, References]] = CommandQueue(self.wake)
        self._unanswered: list[Future[Any]] = []  # of all that has been taken from those queues
        self._awaiting_snapshot: list[tuple[int, Answers]] = []  # each with the request that must be shown first
        self._logged_as_firing: set[str] = set()
        try:
            self._load(settings, references, requests=0)
        except STORE_ERRORS as error:
            raise UserError(f"Cannot load the state in {database.name}: {explain_store_error(error)}.") from None
        self._thread = threading.Thread(target=self._run, name="writer")
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def wake(self) -> None:
        self._awake.set()

    def accept(self, request: Callable[[Post], T]) -> Future[T]:
        """Queues a request that posts events. It waits for no long work, unless the inboxes are full."""
        return self._requests.add(lambda state: request(state.post))

    def submit(self, command: Callable[[LoadedState], T]) -> Future[T]:
        """Queues a command that may use any model. It may raise UserError, but only before it changes anything.

        The command runs when no model is lent, and the events that were posted before it have been counted. It is
        answered after the snapshot that is then due.
        """
        return self._commands.add(command)

    async def ask(self, command: Callable[[LoadedState], T]) -> T:
        """Submits a command, and awaits its result."""
        return await asyncio.wrap_future(self.submit(command))

    async def ask_at_once(self, command: Callable[[LoadedState], T]) -> T:
        """Runs a command in the next step. Models may be lent, so it may read only their settings and firing alerts."""
        answer: T = await asyncio.wrap_future(self._quick_commands.add(command))
        return answer

    async def read(self, model: str, query: Callable[[Engine], T]) -> T:
        """Runs a query of one model in the background, and awaits its result. An error in it fails nothing else."""
        answer: T = await asyncio.wrap_future(self._queries.add(Query(model, query)))
        return answer

    def reload(self, settings: Settings, references: References) -> Future[None]:
        """Puts new settings in force. If the stored state does not fit them, the old settings stay."""
        return self._reloads.add((settings, references))

    def stop(self) -> None:
        """Stops the thread, and returns after its last commit."""
        self._stopping.set()
        self.wake()
        self._thread.join()
        self.state.close()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._awake.wait(MAX_SLEEP_SECONDS)
            self._awake.clear()
            self.health.writer_cpu = thread_time()
            is_last = self._stopping.is_set()
            try:
                self._step(is_last)
            except Exception as error:
                self._fail(error)
        for queue in self._queues:
            queue.close(_STOPPING)
        refuse(self._unanswered, _STOPPING)

    @property
    def _queues(self) -> tuple[CommandQueue[Any], ...]:
        return self._requests, self._quick_commands, self._commands, self._queries, self._reloads

    def _step(self, is_last: bool) -> None:
        if self.problem:
            self._replace_state()
        state, background = self.state, self.state.background
        # 1. Take back the models whose jobs are done. A daemon that is stopping does the rest of its work itself.
        if is_last:
            background.wait()
            background.lends = False
        background.collect()
        # 2. Take the events, and run the commands that can run now.
        has_reloaded = self._finish_reload()
        at_once = self._run_commands(self._take(self._requests) if state.has_room else {})
        at_once += self._run_commands(self._take(self._quick_commands))
        state.catch_up()
        if not is_last:
            at_once += self._read_backlog()
        self._held.hold(self._take(self._commands), state.requests)
        self._rounds.queries.hold(self._take(self._queries), state.requests)
        self._rounds.reloads |= self._take(self._reloads)
        after_snapshot = self._run_commands({} if background.is_busy else self._held.release(state.counted_requests))
        if after_snapshot:
            state.catch_up()
        after_snapshot += has_reloaded
        # 3. Commit.
        delivered = set(self.deliveries.delivered_ids)
        has_changed = state.changed or bool(delivered)
        if has_changed or is_last or not self._database.end_read_transaction():
            state.commit(delivered)
            self._publish_commit()
        self.deliveries.delivered_ids -= delivered
        self.snapshots.note(has_changed, [*self._clock_notes.update(state.engine.latest_clock), *state.notes()])
        self.health.catching_up = state.source.catching_up
        if self.problem:
            log.info("The state can be updated again")
        self.problem = None
        # 4. Answer, now that the effects are durable.
        if at_once or after_snapshot:
            state.requests += 1
            self.freshness.answer(state.requests)
        if after_snapshot:
            self._awaiting_snapshot.append((state.requests, after_snapshot))
        _answer(at_once)
        # 5. Start the next round of long work.
        has_started = not is_last and self._rounds.start_next()
        if is_last:
            self.freshness.show(state.requests)
        while self._awaiting_snapshot and self._awaiting_snapshot[0][0] <= self.freshness.shown:
            _answer(self._awaiting_snapshot.pop(0)[1])
        self._unanswered = [future for future in self._unanswered if not future.done()]
        state.changed |= not self._database.end_read_transaction()
        if has_started:
            background.wait(SHORT_ROUND_SECONDS)

    def _read_backlog(self) -> Answers:
        """Goes on taking Kafka's backlog for one large commit, while nobody waits for an answer or for a check.

        A request that comes meanwhile ends the reading, and joins that commit. Returns the answers to such requests.
        """
        state = self.state
        while state.uncommitted.may_grow(state.source.reader) and not self._is_waited_for:
            self._awake.wait(0 if any(self._queues) else MAX_POLL_WAIT_SECONDS)
            self._awake.clear()
            if self._stopping.is_set() or any(self._queues):
                self.wake()
                return self._run_commands(self._take(self._requests) if state.has_room else {})
            state.background.collect()
            state.catch_up()
        return []

    @property
    def _is_waited_for(self) -> bool:
        """Whether a request, a reader of the report or a due check waits for this step to end."""
        state = self.state
        has_due_check = any(model.due_check and not model.loan for model in state.engine.models.values())
        return bool(self._unanswered) or self.freshness.shown < state.requests or has_due_check

    def _take(self, queue: CommandQueue[T]) -> dict[Future[Any], T]:
        taken = queue.take()
        self._unanswered += taken
        return taken

    def _run_commands(self, commands: dict[Future[Any], Command]) -> Answers:
        answers = []
        for future, command in commands.items():
            try:
                answers.append((future, command(self.state)))
            except UserError as error:
                future.set_exception(error)
        return answers

    def _finish_reload(self) -> Answers:
        """Puts a reload in force if its models have been loaded, and returns its answer."""
        if not self._rounds.loaded:
            return []
        (future, reload), self._rounds.loaded = self._rounds.loaded, None
        try:
            self.state.finish_reload(reload)
        except UserError as error:
            future.set_exception(error)
            return []
        self.deliveries.configure(reload.settings)
        self.snapshots.hurry()
        return [(future, None)]

    def _publish_commit(self) -> None:
        """Hands the committed outbox entries to the notifiers, and updates the daemon's own series and its log."""
        self.health.disk_used = self._database.bytes_used()
        self.health.lost_records, self.health.remade_topics = self.state.source.losses
        self.deliveries.hand_out(self.state.engine.alerting.notification_log)
        self._log_alerts()

    def _log_alerts(self) -> None:
        alerts = self.state.engine.alerts
        for alert in alerts:
            owner = alert.model or "the monitor"
            if alert.ended is None and alert.id not in self._logged_as_firing:
                level = logging.INFO if alert.severity == "info" else logging.WARNING
                log.log(level, "%s on %s: %s", alert.key.name, owner, alert.summary)
            elif alert.ended is not None and alert.id in self._logged_as_firing:
                log.info("%s on %s has ended (%s)", alert.key.name, owner, alert.ending)
        self._logged_as_firing = {alert.id for alert in alerts if alert.ended is None}

    def _load(self, settings: Settings, references: References, requests: int) -> None:
        self.state = LoadedState(settings, references, self._context, requests)
        self.snapshots = Snapshots(self.state.engine, self.clock)
        if self.state.engine.oldest_request is not None:
            # Answered events are still in the inboxes, so readers must wait for a later snapshot.
            self.state.requests += 1
            self.freshness.answer(self.state.requests)
        self._rounds, self._held = Rounds(self.state, self.snapshots, self.freshness), HeldCommands[Command]()
        self.health.catching_up = self.state.source.catching_up
        # If these counters were 0 until the first commit, each restart would look like a new loss.
        self.health.lost_records, self.health.remade_topics = self.state.source.losses
        self.deliveries.configure(settings)
        self.state.changed = True

    def _replace_state(self) -> None:
        self.state.close()
        self._load(self.state.settings, self.state.references, self.state.requests)

    def _fail(self, error: Exception) -> None:
        """Refuses all that is unanswered. Memory may be ahead of the database, so the next step loads it again."""
        is_expected = isinstance(error, STORE_ERRORS)
        cause = explain_store_error(error) if is_expected else repr(error)
        problem = f"Cannot update the state in {self._database.name}: {cause}"
        if problem != self.problem:
            log.error("%s. Going back to the last commit", problem, exc_info=not is_expected)
        self.problem = problem
        self.health.failed_commits += 1
        refuse([*self._unanswered, *(future for queue in self._queues for future in queue.take())], problem)
        self._unanswered, self._awaiting_snapshot = [], []
        self.freshness.show(self.state.requests)
        # Each attempt drops a state and a Kafka client. Both hold reference cycles, and are too few objects to trigger
        # the garbage collector.
        gc.collect()
        self._stopping.wait(RETRY_SECONDS)


def _answer(answers: Answers) -> None:
    for future, result in answers:
        future.set_result(result)
