"""Runs a single daemon, apart from its HTTP server.

A `Service` opens the database, starts the writer, and ticks four times a second to wake the writer and the notifiers.
The HTTP routes reach the daemon only through it. A cluster's evaluator is a `Service` too, with another source.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from time import monotonic
from typing import Self, TypeVar

from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from monitor.alerting.links import Links
from monitor.config.configuration import Configuration
from monitor.config.load import own_settings
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import WallClock
from monitor.export.prometheus.scrape import Scrape
from monitor.export.prometheus.series import Series, expose
from monitor.ingest.files.reference import ReferenceFiles
from monitor.ingest.kafka.connection import client_class
from monitor.rows.reader import CommittedRows
from monitor.runtime.daemon.commands import Post
from monitor.runtime.daemon.health import PAGE, SourceStatus, file_series
from monitor.runtime.daemon.included import complete
from monitor.runtime.daemon.snapshot import Snapshot
from monitor.runtime.daemon.source import DirectSource, Feed, OpenSource
from monitor.runtime.daemon.writer import Writer
from monitor.store.cluster import is_cluster
from monitor.store.database import Database

log = logging.getLogger(__name__)

T = TypeVar("T")
ReadSettings = Callable[[], Settings | Configuration]
TICK_SECONDS = 0.25
LAST_DELIVERY_SECONDS = 3
"""How long a stop waits for deliveries under way. A delivery that is cut short is sent again after the next start."""


class _Tick(BaseTrigger):  # type: ignore[misc]
    """A trigger that always fires TICK_SECONDS from now.

    APScheduler's interval trigger would list every tick that it missed: billions, after a long jump of the clock.
    """

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return now + timedelta(seconds=TICK_SECONDS)


def require_reloadable(old: Settings, new: Settings) -> None:
    """Raises UserError if the change from the old settings to the new requires a restart."""
    if (new.listen, new.state) != (old.listen, old.state):
        raise UserError("A change of `listen` or `state` requires a restart.")
    if new.kserve_listen != old.kserve_listen:
        raise UserError("A change of `kserve_listen` requires a restart.")
    if new.cluster != old.cluster:
        raise UserError("A change of `cluster` requires a restart.")


class Service:
    """A running daemon. `read_settings` is called now and at each reload.

    By default the service reads Kafka and `feed` itself, and has a wall clock of its own. A cluster's worker passes
    `open_source` and `clock` instead.
    """

    def __init__(
        self,
        read_settings: ReadSettings,
        feed: Feed | None = None,
        open_source: OpenSource | None = None,
        clock: WallClock | None = None,
    ) -> None:
        self.clock = clock or WallClock()
        self._read_settings = read_settings
        self._reloading = threading.Lock()
        read = read_settings()
        settings = own_settings(read)
        # The files are read first, because a cluster's database ends a connection that is idle for long.
        self._references = ReferenceFiles()
        references = self._references.read(settings.models)
        with ExitStack() as opened:
            idle_timeout = settings.cluster.session_timeout if settings.cluster else None
            database = opened.enter_context(Database(settings.state, idle_timeout=idle_timeout))
            if not settings.cluster and is_cluster(database):
                raise UserError(
                    f"The state in {database.name} belongs to a cluster. Add `cluster` to the "
                    "configuration; one worker is enough."
                )
            database.end_read_transaction()
            self._database = database
            if isinstance(read, Configuration):
                settings = complete(read, database, self._references, running={})
                references = self._references.read(settings.models, settings.files.kept)
            self._scheduler = BackgroundScheduler(job_defaults={"misfire_grace_time": None}, timezone=UTC)
            open_source = open_source or partial(DirectSource, feed=feed)
            self.writer = Writer(settings, references, database, self.clock, open_source, self._reschedule)
            opened.callback(self.writer.stop)
            if feed:
                # Wait for one step, so that the first page has the feed's history.
                self.writer.submit(lambda state: state.settle(settings.models)).result()
            opened.callback(self._await_deliveries)
            for job in (self.writer.wake, self._deliver):
                self._scheduler.add_job(job, _Tick())
            self._scheduler.start()
            opened.callback(self._scheduler.shutdown)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    @property
    def settings(self) -> Settings:
        return self.writer.state.settings

    @property
    def snapshot(self) -> Snapshot:
        return self.writer.snapshots.latest

    @property
    def why_not_ready(self) -> str | None:
        reader = self.writer.state.source.reader
        return self.why_not_healthy or self.writer.problem or (reader.problem if reader else None)

    @property
    def why_not_healthy(self) -> str | None:
        return None if self.writer.is_alive else "The writer thread has stopped; restart the daemon"

    def accept(self, request: Callable[[Post], T]) -> Future[T]:
        """Runs a request that posts events. The future gets its result once the events are durable."""
        return self.writer.accept(request)

    def rows(self, model: str) -> CommittedRows:
        """Returns a reader of a configured model's rows, which any thread may use."""
        return CommittedRows(self._database, model, self.settings.daemon_models[model])

    def metrics(self, status: SourceStatus | None = None) -> Scrape:
        """Returns the Prometheus exposition. In a cluster, `status` is that of the worker's forwarder."""
        writer = self.writer
        writer.freshness.wait()
        own_series = writer.health.expose(status or writer.state.source.reader, writer.deliveries.notifiers.values())
        page = expose([Series(PAGE, {"url": Links.of(self.settings).url}, 1), *file_series(self.settings)])
        return self.snapshot.scrape() + own_series + page

    def reload(self) -> None:
        """Applies the configuration anew. Raises UserError, and goes on as before, if the main file is wrong.

        A wrong included file raises nothing. `settings.files` lists it afterwards.
        """
        # One at a time, or a reload with large files to read could finish after a newer one and undo it.
        with self._reloading:
            new = self._read_settings()
            require_reloadable(self.settings, own_settings(new))
            if kafka := own_settings(new).kafka:
                client_class(kafka)  # A missing library must be refused before the running readers are stopped.
            if isinstance(new, Configuration):
                new = complete(new, self._database, self._references, self.settings.models)
            self.writer.reload(new, self._references.read(new.models, new.files.kept)).result()
        log.info("Reloaded the configuration")

    def _reschedule(self) -> None:
        """Restarts the ticks. After the system clock has jumped back by an hour, the next would be an hour away."""
        for job in self._scheduler.get_jobs():
            job.reschedule(_Tick())

    def _deliver(self) -> None:
        for notifier in self.writer.deliveries.notifiers.values():
            notifier.flush()

    def _await_deliveries(self) -> None:
        deadline = monotonic() + LAST_DELIVERY_SECONDS
        for notifier in self.writer.deliveries.notifiers.values():
            notifier.wait(max(deadline - monotonic(), 0))
