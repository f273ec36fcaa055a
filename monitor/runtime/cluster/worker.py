"""A daemon in a cluster, without its HTTP server."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Self, TypeVar

from monitor.config.base import Address
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.export.prometheus.series import Family, Series, expose
from monitor.ingest.files.reference import read_references
from monitor.runtime.cluster.config import ClusterConfig, enlist
from monitor.runtime.cluster.election import LeaderElection
from monitor.runtime.cluster.forwarder import Forwarder
from monitor.runtime.cluster.role import Role
from monitor.runtime.cluster.shard_runner import ShardRunner
from monitor.runtime.daemon.health import Health
from monitor.runtime.daemon.service import require_same_place
from monitor.runtime.daemon.state import Post

log = logging.getLogger(__name__)

T = TypeVar("T")
EVALUATOR = Family("cluster_evaluator", "1 on the worker that checks, notifies and exports the models' series")
FORWARDED = Family("cluster_forwarded_events", "Events that this worker has read and passed on", "counter")
SHARDS = Family("cluster_shards", "The shards that the cluster has")
JOINED = Family("shard_events", "Events that the shard has joined since this worker took it", "counter")
SHARD_LAG = Family("shard_lag_records", "Messages of the cluster's topic that the shard has not read yet")


class Worker:
    """`read_settings` is called now, and again for each reload."""

    def __init__(self, read_settings: Callable[[], Settings]) -> None:
        self._read_settings = read_settings
        self._reloading = threading.Lock()
        self._idle = Health()
        settings = read_settings()
        self._address = str(_advertised(settings))
        self._start(self._enlisted(settings))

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
        return f"The thread that is to {dead[0].doing} has stopped; restart the daemon" if dead else None

    def accept(self, task: Callable[[Post], T]) -> Future[T]:
        return self._forwarder.accept(task)

    def metrics(self) -> bytes:
        """Only the evaluator has the models' series, so that no sum over the workers counts twice."""
        service, reading = self.candidate.service, self._forwarder.kafka
        shared = service.metrics(reading) if service else self._idle.expose(reading, ())
        return shared + expose(self._series(service is not None))

    def reload(self) -> None:
        """Raises UserError, and goes on as before, if the new settings are wrong."""
        with self._reloading:
            new = self._read_settings()
            require_same_place(self.settings, new)
            terms = self._enlisted(new)
            self._stop()
            self._start(terms)
        log.info("Reloaded the configuration")

    @staticmethod
    def _enlisted(settings: Settings) -> ClusterConfig:
        # Any worker may have to evaluate, so each shows now that it can read the files for that.
        read_references(settings.models)
        enlist(terms := ClusterConfig.of(settings))
        return terms

    def _start(self, terms: ClusterConfig) -> None:
        self.settings, self._shards = terms.settings, terms.cluster.shards
        self._forwarder, self._owner = Forwarder(terms), ShardRunner(terms)
        self.candidate = LeaderElection(terms, self._address)
        self._roles: list[Role] = [self.candidate, self._owner, self._forwarder]
        for role in self._roles:
            role.start()

    def _stop(self) -> None:
        for role in self._roles:
            role.stop()
        for role in self._roles:
            role.wait()

    def _series(self, evaluates: bool) -> Iterator[Series]:
        yield Series(EVALUATOR, {}, evaluates)
        yield Series(FORWARDED, {}, self._forwarder.forwarded)
        yield Series(SHARDS, {}, self._shards)
        lag = {partition + 1: count for (_, partition), count in self._owner.lag.items()}
        for number, shard in self._owner.shards.items():
            yield Series(JOINED, {"shard": str(number)}, shard.events)
            yield Series(SHARD_LAG, {"shard": str(number)}, lag.get(number))


def _advertised(settings: Settings) -> Address:
    """A worker that listens everywhere is found under its host's own address."""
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
