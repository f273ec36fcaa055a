"""Runs one worker of a cluster: its forwarder, its shards and its part in the election of the evaluator.

A `Worker` takes the place of a single daemon's `Service` behind the HTTP server.
"""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Self, TypeVar

from monitor.config.base import Address
from monitor.config.configuration import Configuration
from monitor.config.load import own_settings
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import WallClock
from monitor.export.prometheus.scrape import Scrape
from monitor.export.prometheus.series import Family, Series, expose
from monitor.ingest.files.reference import ReferenceFiles
from monitor.runtime.cluster.config import ClusterConfig, register
from monitor.runtime.cluster.election import LeaderElection
from monitor.runtime.cluster.forwarder import Forwarder
from monitor.runtime.cluster.role import Role
from monitor.runtime.cluster.shard_runner import ShardRunner
from monitor.runtime.daemon.commands import Post
from monitor.runtime.daemon.health import Health, file_series
from monitor.runtime.daemon.included import complete
from monitor.runtime.daemon.service import ReadSettings, require_reloadable
from monitor.store.database import Database
from monitor.store.index_folder import REBUILD_REASONS

log = logging.getLogger(__name__)

T = TypeVar("T")
EVALUATOR = Family("cluster_evaluator", "1 on the worker that checks, notifies and exports the models' series")
FORWARDED = Family("cluster_forwarded_events", "Events that this worker has read and passed on", "counter")
SHARDS = Family("cluster_shards", "The shards that the cluster has")
JOINED = Family("shard_events", "Events that the shard has joined since this worker took it", "counter")
SHARD_REBUILT = Family("shard_index_rebuilds", "Index files that the worker's shards had to build again", "counter")
SHARD_LAG = Family("shard_lag_records", "Messages of the cluster's topic that the shard has not read yet")


class Worker:
    """Registers with the cluster and starts the three roles. `read_settings` is called now and at each reload."""

    def __init__(self, read_settings: ReadSettings) -> None:
        self.clock = WallClock()
        self._read_settings = read_settings
        self._reloading = threading.Lock()
        self._standby_health = Health(self.clock)  # exported while another worker is the evaluator
        read = read_settings()
        self._address = str(_advertised_address(own_settings(read)))
        self._start(self._register(read))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def why_not_ready(self) -> str | None:
        return self.why_not_healthy or next(filter(None, (role.problem for role in self._roles)), None)

    @property
    def why_not_healthy(self) -> str | None:
        dead = [role for role in self._roles if not role.is_alive and not self._reloading.locked()]
        return f"The thread '{dead[0].name}' has stopped; restart the daemon" if dead else None

    def accept(self, request: Callable[[Post], T]) -> Future[T]:
        """Runs a request that posts events. The future gets its result once Kafka has the events."""
        return self._forwarder.accept(request)

    def metrics(self) -> Scrape:
        """Returns the Prometheus exposition. Only the evaluator has the models' series, so no sum counts them twice."""
        service, status = self.election.service, self._forwarder.kafka_status
        daemon_series = service.metrics(status) if service else Scrape() + self._standby_health.expose(status, ())
        return daemon_series + expose(self._series(is_evaluator=service is not None))

    def reload(self) -> None:
        """Restarts the roles under new settings. Raises UserError, and goes on as before, if those are wrong."""
        with self._reloading:
            read = self._read_settings()
            require_reloadable(self.settings, own_settings(read))
            config = self._register(read)
            self._stop()
            self._start(config)
        log.info("Reloaded the configuration")

    def _register(self, settings: Settings | Configuration) -> ClusterConfig:
        references = ReferenceFiles()
        if isinstance(settings, Configuration):
            # The last good definitions are in the shared database, so all workers put the same in a wrong file's place.
            with Database(settings.daemon.state, exclusive=False) as database:
                settings = complete(settings, database, references, running={})
        # Any worker may become the evaluator, so each proves now that it can read the reference files.
        references.read(settings.models)
        config = ClusterConfig.from_settings(settings)
        register(config, self.clock)
        return config

    def _start(self, config: ClusterConfig) -> None:
        self.settings, self._shard_count = config.settings, config.cluster.shards
        self._forwarder, self._shard_runner = Forwarder(config, self.clock), ShardRunner(config, self.clock)
        self.election = LeaderElection(config, self.clock, self._address)
        self._roles: list[Role] = [self.election, self._shard_runner, self._forwarder]
        for role in self._roles:
            role.start()

    def _stop(self) -> None:
        for role in self._roles:
            role.stop()
        for role in self._roles:
            role.wait()

    def _series(self, is_evaluator: bool) -> Iterator[Series]:
        yield Series(EVALUATOR, {}, is_evaluator)
        if not is_evaluator:
            yield from file_series(self.settings)
        yield Series(FORWARDED, {}, self._forwarder.forwarded)
        yield Series(SHARDS, {}, self._shard_count)
        for reason in REBUILD_REASONS:
            yield Series(SHARD_REBUILT, {"reason": reason}, self._shard_runner.index_rebuilds[reason])
        lag = {partition + 1: count for (_, partition), count in self._shard_runner.lag.items()}
        for number, shard in self._shard_runner.shards.items():
            yield Series(JOINED, {"shard": str(number)}, shard.events_joined)
            yield Series(SHARD_LAG, {"shard": str(number)}, lag.get(number))


def _advertised_address(settings: Settings) -> Address:
    """Returns the address at which the other workers reach this one.

    That is `cluster.advertise` if it is set, and otherwise `listen`, with the host's own address for a wildcard.
    """
    assert settings.cluster
    if settings.cluster.advertise or settings.listen.host not in ("0.0.0.0", "::"):
        return settings.cluster.advertise or settings.listen
    try:
        return Address(socket.gethostbyname(socket.gethostname()), settings.listen.port)
    except OSError as error:
        raise UserError(
            f"This host's name, {socket.gethostname()}, has no address ({error.strerror}). "
            "Say where the other workers reach this one, in `cluster.advertise`."
        ) from None
