"""The daemon without its HTTP server: the database, the writer and the schedule."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Self, TypeVar

from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.ingest.files.reference import read_references
from monitor.runtime.daemon.health import SourceStatus
from monitor.runtime.daemon.snapshot import Snapshot
from monitor.runtime.daemon.state import Feed, LoadedState, Post
from monitor.runtime.daemon.writer import Writer
from monitor.store.cluster import is_cluster
from monitor.store.database import Database

log = logging.getLogger(__name__)

T = TypeVar("T")
TICK_SECONDS = 0.25
LAST_DELIVERY_SECONDS = 3
"""How long a stop waits for deliveries under way. One that is cut short is sent again after the next start."""


class _Tick(BaseTrigger):  # type: ignore[misc]
    """An interval trigger would list every tick that it missed, which after a jump of years are billions."""

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return now + timedelta(seconds=TICK_SECONDS)


def require_same_place(old: Settings, new: Settings) -> None:
    if (new.listen, new.state) != (old.listen, old.state):
        raise UserError("A change of `listen` or `state` takes a restart.")
    if new.cluster != old.cluster:
        raise UserError("A change of `cluster` takes a restart.")


class Service:
    """`read_settings` is called now, and again for each reload."""

    def __init__(
        self,
        read_settings: Callable[[], Settings],
        feed: Feed | None = None,
        session_kind: type[LoadedState] = LoadedState,
    ) -> None:
        self._read_settings = read_settings
        self._reloading = threading.Lock()
        settings = read_settings()
        # Before the database, which in a cluster ends a connection that is silent for long.
        references = read_references(settings.models)
        with ExitStack() as opened:
            patience = settings.cluster.session_timeout if settings.cluster else None
            database = opened.enter_context(Database(settings.state, patience=patience))
            if not settings.cluster and is_cluster(database):
                raise UserError(
                    f"The state in {database.name} is a cluster's. Add `cluster`, which may be of one worker."
                )
            database.rest()
            self._scheduler = BackgroundScheduler(job_defaults={"misfire_grace_time": None}, timezone=UTC)
            self.writer = Writer(settings, references, database, feed, self._reschedule, session_kind)
            opened.callback(self.writer.stop)
            if feed:
                # So that the first page has the feed's history.
                self.writer.submit(lambda session: None).result()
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
        return self.writer.session.settings

    @property
    def snapshot(self) -> Snapshot:
        return self.writer.snapshots.latest

    @property
    def why_not_ready(self) -> str | None:
        reader = self.writer.session.reader
        return self.why_not_healthy or self.writer.problem or (reader.problem if reader else None)

    @property
    def why_not_healthy(self) -> str | None:
        return None if self.writer.is_alive else "The thread that writes has stopped; restart the daemon"

    def accept(self, task: Callable[[Post], T]) -> Future[T]:
        """The future has its result once the events are durable."""
        return self.writer.submit(lambda session: task(session.post))

    def metrics(self, reading: SourceStatus | None = None) -> bytes:
        writer = self.writer
        return self.snapshot.metrics + writer.health.expose(reading or writer.session.reader, writer.couriers.values())

    def reload(self) -> None:
        """Raises UserError, and goes on as before, if the new settings are wrong."""
        # One at a time, or a reload with large files to read could finish after a newer one and undo it.
        with self._reloading:
            new = self._read_settings()
            require_same_place(self.settings, new)
            self.writer.reload(new, read_references(new.models)).result()
        log.info("Reloaded the configuration")

    def _reschedule(self) -> None:
        """After the system's clock has jumped back, the next tick would be that far off."""
        for job in self._scheduler.get_jobs():
            job.reschedule(_Tick())

    def _deliver(self) -> None:
        for courier in self.writer.couriers.values():
            courier.set_out()

    def _await_deliveries(self) -> None:
        deadline = monotonic() + LAST_DELIVERY_SECONDS
        for courier in self.writer.couriers.values():
            courier.wait(max(deadline - monotonic(), 0))
