"""Runs the writer, the only thread that changes the daemon's state.

Each step of the writer runs the queued commands, catches up with the source, commits, and refreshes the snapshot. Other
threads hand it commands, and get their results only once those are durable. After any error, the writer drops what it
has in memory and loads the last commit again.
"""

import asyncio
import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import thread_time
from typing import Any, TypeVar

from monitor.alerting.links import Links
from monitor.alerting.notifier import IncidentNotifier, Notifier
from monitor.alerting.receivers.alertmanager import AlertmanagerNotifier
from monitor.alerting.receivers.grafana import GRAFANA, GrafanaNotifier
from monitor.checks.disk import DiskWatch
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import WallClock
from monitor.engine.engine import Engine
from monitor.ingest.batch import References
from monitor.runtime.daemon.clock import ClockNotes
from monitor.runtime.daemon.commands import CommandQueue, refuse
from monitor.runtime.daemon.health import Health
from monitor.runtime.daemon.snapshot import Snapshots
from monitor.runtime.daemon.source import OpenSource
from monitor.runtime.daemon.state import DaemonContext, LoadedState
from monitor.store.database import STORE_ERRORS, Database, explain_store_error
from monitor.store.logs import read_outbox

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_SECONDS = 2
MAX_SLEEP_SECONDS = 1
"""The writer also wakes by itself, since the service's ticks stop when the system clock jumps back."""
_STOPPING = "The daemon is stopping, or is no longer its cluster's evaluator. Try again"
NOTIFIERS: dict[str, type[Notifier]] = {
    "webhook": IncidentNotifier,
    "apprise": IncidentNotifier,
    "alertmanager": AlertmanagerNotifier,
    "grafana": GrafanaNotifier,
}


class Writer:
    """Loads the state and starts the thread. Raises UserError if the state cannot be loaded.

    Other threads may read `state.settings`, `state.source.reader`, `snapshots.latest`, `notifiers`, `health`,
    `clock` and `problem`.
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
        self.notifiers: dict[str, Notifier] = {}
        self._database = database
        disk = DiskWatch(str(database.folder))
        self._context = DaemonContext(database, clock, self.health, disk, open_source, self.wake)
        self._clock_notes = ClockNotes(clock, on_clock_jump)
        self._awake = threading.Event()
        self._stopping = threading.Event()
        self._commands: CommandQueue[Callable[[LoadedState], Any]] = CommandQueue(self.wake)
        self._reloads: CommandQueue[tuple[Settings, References]] = CommandQueue(self.wake)
        self._logged_as_firing: set[str] = set()
        self._newest_outbox_id = 0  # the notifiers have been handed the entries up to this one
        self._delivered_ids: set[int] = set()
        try:
            self._load(settings, references)
        except STORE_ERRORS as error:
            raise UserError(f"Cannot load the state in {database.name}: {explain_store_error(error)}.") from None
        self._thread = threading.Thread(target=self._run, name="writer")
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def wake(self) -> None:
        self._awake.set()

    def submit(self, command: Callable[[LoadedState], T]) -> Future[T]:
        """Queues a command for the next step. A command may raise UserError, but only before it changes anything."""
        return self._commands.add(command)

    async def ask(self, command: Callable[[LoadedState], T]) -> T:
        """Submits a command, and awaits its result."""
        return await asyncio.wrap_future(self.submit(command))

    async def read(self, query: Callable[[Engine], T]) -> T:
        """Runs a query that changes nothing, and awaits its result. An error in the query fails no other command."""

        def command(state: LoadedState) -> T | Exception:
            try:
                return query(state.engine)
            except STORE_ERRORS:
                raise
            except Exception as error:
                return error

        if isinstance(answer := await self.ask(command), Exception):
            raise answer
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
            commands, reloads = self._commands.take(), self._reloads.take()
            try:
                if self.problem:
                    self._replace_state(self.state.settings, self.state.references)
                self._step(commands, must_commit=is_last)
                for future, (settings, references) in reloads.items():
                    self._reload(settings, references, future)
            except Exception as error:
                self._fail(error, [*commands, *reloads])
        self._commands.close(_STOPPING)
        self._reloads.close(_STOPPING)

    def _step(self, commands: dict[Future[Any], Callable[[LoadedState], Any]], must_commit: bool) -> None:
        state, results = self.state, []
        # 1. Run the commands, and take the source's input.
        for future, command in commands.items():
            try:
                results.append((future, command(state)))
            except UserError as error:
                future.set_exception(error)
        state.catch_up()
        # 2. Commit.
        delivered = set(self._delivered_ids)
        has_changed = state.changed or bool(delivered)
        if has_changed or must_commit:
            state.commit(delivered)
            self._publish_commit()
        self._delivered_ids -= delivered
        # 3. Refresh what readers see. A transaction that has written anything stays open for the next commit.
        self.snapshots.refresh(has_changed, [*self._clock_notes.update(state.engine.latest_clock), *state.notes()])
        state.changed |= not self._database.end_read_transaction()
        if self.problem:
            log.info("The state can be updated again")
        self.problem = None
        # 4. Answer the commands, now that their effects are durable.
        for future, result in results:
            future.set_result(result)

    def _publish_commit(self) -> None:
        """Hands the committed outbox entries to the notifiers, and updates the daemon's own series and its log."""
        self.health.disk_used = self._database.bytes_used()
        self.health.lost_records, self.health.remade_topics = self.state.source.losses
        entries = read_outbox(self._database, after=self._newest_outbox_id)
        if entries:
            self._newest_outbox_id = entries[-1].id
        for notifier in self.notifiers.values():
            notifier.accept(entries, self.state.engine.notification_log.firing_at(notifier.name))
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

    def _load(self, settings: Settings, references: References) -> None:
        self.state = LoadedState(settings, references, self._context)
        self.snapshots = Snapshots(self.state.engine, self.clock)
        # If these counters were 0 until the first commit, each restart would look like a new loss.
        self.health.lost_records, self.health.remade_topics = self.state.source.losses
        self._configure_notifiers(settings)
        self.state.changed = True

    def _configure_notifiers(self, settings: Settings) -> None:
        notifiers = {}
        for name, receiver in (settings.receivers | ({GRAFANA: settings.grafana} if settings.grafana else {})).items():
            known = self.notifiers.get(name)
            reusable = known if known and known.receiver.kind == receiver.kind else None
            notifiers[name] = reusable or NOTIFIERS[receiver.kind](name, receiver, self._on_delivered, self.clock)
            notifiers[name].receiver, notifiers[name].links = receiver, Links.of(settings)
        self.notifiers, self._newest_outbox_id = notifiers, 0

    def _replace_state(self, settings: Settings, references: References) -> None:
        self.state.close()
        self._load(settings, references)

    def _reload(self, settings: Settings, references: References, future: Future[None]) -> None:
        self.state.commit()
        try:
            self.state.reload(settings, references)
        except UserError as error:
            future.set_exception(error)
        else:
            self._configure_notifiers(settings)
            self.state.catch_up()
            self.state.commit()
            self._publish_commit()
            self.snapshots = Snapshots(self.state.engine, self.clock)
            future.set_result(None)

    def _on_delivered(self, outbox_id: int) -> None:
        """Remembers a delivered entry until its removal from the outbox is committed.

        An entry that stayed in the outbox would be sent again, out of order.
        """
        self._delivered_ids.add(outbox_id)
        self.wake()

    def _fail(self, error: Exception, unanswered: list[Future[Any]]) -> None:
        """Refuses the step's commands. Memory may be ahead of the database, so the next step loads the state again."""
        is_expected = isinstance(error, STORE_ERRORS)
        cause = explain_store_error(error) if is_expected else repr(error)
        problem = f"Cannot update the state in {self._database.name}: {cause}"
        if problem != self.problem:
            log.error("%s. Going back to the last commit", problem, exc_info=not is_expected)
        self.problem = problem
        self.health.failed_commits += 1
        refuse(unanswered, problem)
        # Each attempt drops a state and a Kafka client. Both hold reference cycles, and are too few objects to trigger
        # the garbage collector.
        gc.collect()
        self._stopping.wait(RETRY_SECONDS)
