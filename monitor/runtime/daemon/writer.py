"""The one thread that changes anything. Others hand it tasks, and hear back once the result is durable."""

import asyncio
import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from time import thread_time
from typing import Any, TypeVar

from monitor.alerting.notifier import AlertmanagerNotifier, IncidentNotifier, Notifier
from monitor.alerting.receivers.grafana import GRAFANA, GrafanaNotifier
from monitor.checks.disk import DiskWatch
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.engine.engine import Engine
from monitor.ingest.batch import References
from monitor.runtime.daemon.clock import ClockWatch
from monitor.runtime.daemon.commands import CommandQueue, refuse
from monitor.runtime.daemon.health import Health
from monitor.runtime.daemon.snapshot import Snapshots
from monitor.runtime.daemon.state import Feed, LoadedState
from monitor.store.database import STORE_ERRORS, Database, explain
from monitor.store.logs import read_outbox, remove_from_outbox

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_SECONDS = 2
LONGEST_SLEEP_SECONDS = 1
"""The ticks follow the system's clock, and stop when it jumps back."""
_STOPPING = "The daemon is stopping, or is no longer its cluster's evaluator. Try again"
NOTIFIERS: dict[str, type[Notifier]] = {
    "webhook": IncidentNotifier,
    "apprise": IncidentNotifier,
    "alertmanager": AlertmanagerNotifier,
    "grafana": GrafanaNotifier,
}


class Writer:
    """Other threads may read `session.settings`, `session.reader`, `snapshots.latest`, `couriers` and `problem`."""

    def __init__(
        self,
        settings: Settings,
        references: References,
        database: Database,
        feed: Feed | None,
        on_clock_jump: Callable[[], object],
        session_kind: type[LoadedState],
    ) -> None:
        self._session_kind = session_kind
        self.health = Health()
        self.problem: str | None = None
        self.couriers: dict[str, Notifier] = {}
        self._database = database
        self._feed = feed
        self._awake = threading.Event()
        self._tasks: CommandQueue[Callable[[LoadedState], Any]] = CommandQueue(self.wake)
        self._reloads: CommandQueue[tuple[Settings, References]] = CommandQueue(self.wake)
        self._stopping = threading.Event()
        self._firing: set[str] = set()
        self._newest_letter = 0
        self._delivered_letters: set[int] = set()
        self._disk = DiskWatch(str(database.folder))
        self._clock = ClockWatch(on_clock_jump)
        try:
            self._open(settings, references)
        except STORE_ERRORS as error:
            raise UserError(f"Cannot load the state in {database.name}: {explain(error)}.") from None
        self._thread = threading.Thread(target=self._run, name="writer")
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def wake(self) -> None:
        self._awake.set()

    def submit(self, task: Callable[[LoadedState], T]) -> Future[T]:
        """A task may raise UserError, before it has changed anything."""
        return self._tasks.add(task)

    async def ask(self, task: Callable[[LoadedState], T]) -> T:
        return await asyncio.wrap_future(self.submit(task))

    async def read(self, question: Callable[[Engine], T]) -> T:
        """As `ask`, for a question that changes nothing. An error in it fails no other task."""

        def task(session: LoadedState) -> T | Exception:
            try:
                return question(session.engine)
            except STORE_ERRORS:
                raise
            except Exception as error:
                return error

        if isinstance(answer := await self.ask(task), Exception):
            raise answer
        return answer

    def reload(self, settings: Settings, references: References) -> Future[None]:
        """If the state cannot be continued under the new settings, the old ones stay."""
        return self._reloads.add((settings, references))

    def stop(self) -> None:
        """Returns after a last commit."""
        self._stopping.set()
        self.wake()
        self._thread.join()
        self.session.close()

    def _run(self) -> None:
        last = False
        while not last:
            self._awake.wait(LONGEST_SLEEP_SECONDS)
            self._awake.clear()
            self.health.writer_cpu = thread_time()
            last = self._stopping.is_set()
            tasks, reloads = self._tasks.take(), self._reloads.take()
            try:
                if self.problem:
                    self._reopen(self.session.settings, self.session.references)
                self._step(tasks, commit=last)
                for future, (settings, references) in reloads.items():
                    self._reload(settings, references, future)
            except Exception as error:
                self._fail(error, [*tasks, *reloads])
        self._tasks.close(_STOPPING)
        self._reloads.close(_STOPPING)

    def _step(self, tasks: dict[Future[Any], Callable[[LoadedState], Any]], commit: bool) -> None:
        session, results = self.session, []
        for future, task in tasks.items():
            try:
                results.append((future, task(session)))
            except UserError as error:
                future.set_exception(error)
        session.catch_up(self._feed)
        delivered = set(self._delivered_letters)
        if delivered:
            remove_from_outbox(self._database, delivered)
        changed = session.changed or bool(delivered)
        if changed or commit:
            self._commit()
        self._delivered_letters -= delivered
        self.snapshots.refresh(changed, [*self._clock.notes(session.clock), *session.notes()])
        session.changed |= not self._database.rest()
        if self.problem:
            log.info("The state can be updated again")
        self.problem = None
        for future, result in results:
            future.set_result(result)

    def _commit(self) -> None:
        session = self.session
        session.commit()
        self.health.disk_used = self._database.bytes_used()
        self._show_losses()
        letters = read_outbox(self._database, after=self._newest_letter)
        self._newest_letter = letters[-1].id if letters else self._newest_letter
        for courier in self.couriers.values():
            courier.accept(letters, session.mirror.standing(courier.name))
        self._log_alerts()

    def _show_losses(self) -> None:
        self.health.lost_records, self.health.remade_topics = self.session.losses

    def _log_alerts(self) -> None:
        alerts = self.session.engine.alerts
        for alert in alerts:
            whose = alert.model or "the monitor"
            if alert.ended is None and alert.id not in self._firing:
                level = logging.INFO if alert.severity == "info" else logging.WARNING
                log.log(level, "%s on %s: %s", alert.key.name, whose, alert.summary)
            elif alert.ended is not None and alert.id in self._firing:
                log.info("%s on %s has ended (%s)", alert.key.name, whose, alert.ending)
        self._firing = {alert.id for alert in alerts if alert.ended is None}

    def _open(self, settings: Settings, references: References) -> None:
        self.session = self._session_kind(settings, references, self._database, self.health, self._disk, self.wake)
        self.snapshots = Snapshots(self.session.engine)
        # Were it 0 until the first commit, each restart would look like a new loss.
        self._show_losses()
        couriers = {}
        for name, receiver in (settings.receivers | ({GRAFANA: settings.grafana} if settings.grafana else {})).items():
            known = self.couriers.get(name)
            same = known if known and known.receiver.kind == receiver.kind else None
            couriers[name] = same or NOTIFIERS[receiver.kind](name, receiver, self._delivered)
            couriers[name].receiver = receiver
        self.couriers, self._newest_letter = couriers, 0
        self.session.changed = True

    def _reopen(self, settings: Settings, references: References) -> None:
        self.session.close()
        self._open(settings, references)

    def _reload(self, settings: Settings, references: References, future: Future[None]) -> None:
        before = self.session
        try:
            self._reopen(settings, references)
        except UserError as error:
            self._reopen(before.settings, before.references)
            future.set_exception(error)
        else:
            future.set_result(None)

    def _delivered(self, letter: int) -> None:
        """Remembered until its removal is committed. Left behind, it would be sent after its own sequel."""
        self._delivered_letters.add(letter)
        self.wake()

    def _fail(self, error: Exception, waiting: list[Future[Any]]) -> None:
        """Memory may be ahead of the database, so the next step loads it again."""
        expected = isinstance(error, STORE_ERRORS)
        problem = f"Cannot update the state in {self._database.name}: {explain(error) if expected else repr(error)}"
        if problem != self.problem:
            log.error("%s. Going back to the last commit", problem, exc_info=not expected)
        self.problem = problem
        self.health.failed_commits += 1
        refuse(waiting, problem)
        # Each attempt drops a session and a Kafka client. Both are cycles, of too few objects to prompt a collection.
        gc.collect()
        self._stopping.wait(RETRY_SECONDS)
