"""Exports the Prometheus series about the daemon itself.

The models' series come from the snapshot. The daemon's own are read at the scrape, so they can show a stuck writer.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Protocol

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest

from monitor.alerting.notifier import Notifier
from monitor.checks.isolation import CheckIsolation
from monitor.config.settings import Settings
from monitor.core.times import SECOND, WallClock
from monitor.core.version import VERSION
from monitor.export.prometheus.series import PREFIX, Family, Series, expose
from monitor.runtime.daemon.catch_up import Progress
from monitor.store.index_folder import REBUILD_REASONS
from monitor.store.logs import Offsets

_DURATION_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30)

BUILD = Family("build_info", "Always 1; the label gives the daemon's version")
PAGE = Family("page_info", "Always 1; the label gives the address of the daemon's page")
WRONG_FILE = Family("config_file_wrong", "1 for each included file that was not applied at the last start or reload")
LAST_CHECK = Family("last_check_timestamp_seconds", "When a model was last checked, by the wall clock")
DISK = Family("disk_used_bytes", "The size of the database")
FAILED = Family("failed_commits", "Times that the daemon dropped its memory and loaded the database again", "counter")
REBUILT = Family("index_rebuilds", "Index files that had to be built again from the database", "counter")
WRITER_CPU = Family("writer_cpu_seconds", "CPU time of the two threads that count and check", "counter")
KAFKA_UP = Family("kafka_up", "1 while Kafka can be read")
LAG = Family("kafka_lag_records", "Records that have not been read yet")
LOST = Family("kafka_lost_records", "Records that Kafka deleted before they were read", "counter")
REMADE = Family("kafka_remade_topics", "Times that a topic was found deleted and recreated", "counter")
CATCHING_UP = Family("catching_up", "1 while a model that was added or put back catches up from Kafka")
CATCH_UP_LAG = Family("catch_up_lag_records", "Records of its topics that a model's catch-up has not read yet")
FREE = Family("disk_free_bytes", "The room left on the volume that holds the state")
FAILED_CHECKS = Family("check_failures", "Times that a check raised an error, and was passed over", "counter")
OFFSET = Family("system_clock_offset_seconds", "How far a jump has put the system clock ahead of the daemon's")
PENDING = Family("notifications_pending", "Notifications that have not been delivered yet")
UNDELIVERED = Family("notification_failures", "Failed attempts to deliver a notification", "counter")
REFUSED = Family("notifications_refused", "Notifications that the receiver refused for good", "counter")


def file_series(settings: Settings) -> list[Series]:
    return [Series(WRONG_FILE, {"file": file.name}, 1) for file in settings.files.wrong]


class SourceStatus(Protocol):
    """The status of whatever reads the input topics: a daemon's Kafka source, or a worker's forwarder."""

    problem: str | None
    lag: Offsets


class Health:
    """The daemon's own measurements. The writer sets them, and a series whose value is None is left out."""

    def __init__(self, clock: WallClock) -> None:
        self._clock = clock
        self._registry = CollectorRegistry()
        ProcessCollector(PREFIX.rstrip("_"), registry=self._registry)
        self.commits = self._histogram("commit_duration_seconds", "Time to make a batch durable")
        self.checks = self._histogram("check_duration_seconds", "Time to run one model's checks once")
        self.last_check: int | None = None
        self.disk_used: int | None = None
        self.failed_commits = 0
        self.index_rebuilds: Counter[str] = Counter()  # by reason
        self.writer_cpu: float | None = None
        self.background_cpu = 0.0
        self.disk_free: int | None = None
        self.lost_records: int | None = None
        self.remade_topics: int | None = None
        self.catching_up: dict[str, Progress] = {}  # by model
        self.isolations: dict[str, CheckIsolation] = {}  # by model

    def expose(self, source: SourceStatus | None, notifiers: Iterable[Notifier]) -> bytes:
        return expose(self._series(source, notifiers)) + generate_latest(self._registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(PREFIX + name, text, buckets=_DURATION_BUCKETS, registry=self._registry)

    def _series(self, source: SourceStatus | None, notifiers: Iterable[Notifier]) -> Iterator[Series]:
        yield Series(BUILD, {"version": VERSION}, 1)
        yield Series(LAST_CHECK, {}, self.last_check and self.last_check / SECOND)
        yield Series(DISK, {}, self.disk_used)
        yield Series(FAILED, {}, self.failed_commits)
        for reason in REBUILD_REASONS:
            yield Series(REBUILT, {"reason": reason}, self.index_rebuilds[reason])
        yield Series(WRITER_CPU, {}, self.writer_cpu and self.writer_cpu + self.background_cpu)
        yield Series(FREE, {}, self.disk_free)
        yield Series(OFFSET, {}, self._clock.offset / SECOND)
        for model, isolation in self.isolations.items():
            for check, count in dict(isolation.counts).items():
                yield Series(FAILED_CHECKS, {"model": model, "check": check}, count)
        for model, progress in self.catching_up.items():
            yield Series(CATCHING_UP, {"model": model}, 1)
            yield Series(CATCH_UP_LAG, {"model": model}, progress.records_left)
        if source:
            yield Series(KAFKA_UP, {}, source.problem is None)
            yield Series(LOST, {}, self.lost_records)
            yield Series(REMADE, {}, self.remade_topics)
        if source and not source.problem:
            for (topic, partition), lag in source.lag.items():
                yield Series(LAG, {"topic": topic, "partition": str(partition)}, lag)
        for notifier in notifiers:
            yield Series(PENDING, {"receiver": notifier.name}, notifier.pending)
            yield Series(UNDELIVERED, {"receiver": notifier.name}, notifier.failures)
            yield Series(REFUSED, {"receiver": notifier.name}, notifier.refused)
