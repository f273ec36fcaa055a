"""Elects the cluster's evaluator, which is whichever worker holds the database's writer lock.

That worker runs an ordinary daemon `Service`, whose source is a `ShardSource` in place of Kafka.
"""

import logging
from contextlib import suppress
from time import monotonic

from monitor.core.times import SECOND, WallClock
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.evaluator import ShardSource
from monitor.runtime.cluster.role import Role
from monitor.runtime.daemon.service import Service
from monitor.store import postgres
from monitor.store.cluster import read_metadata, update_metadata
from monitor.store.database import Database, StateLocked

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class LeaderElection(Role):
    """Waits for the database's writer lock, and then runs the evaluator's service on this worker.

    Other threads may read `service`, and `evaluator_address`, which says where the current evaluator is.
    """

    name = "evaluate"

    def __init__(self, config: ClusterConfig, clock: WallClock, address: str) -> None:
        super().__init__(config, clock)
        self.evaluator_address: str | None = None
        self._address = address
        self._service: Service | None = None

    @property
    def service(self) -> Service | None:
        """The evaluator's service, if it runs on this worker and is ready.

        If the service has failed, another worker may be the evaluator by now, and only one may export the metrics.
        """
        service = self._service
        return service if service and not service.why_not_ready else None

    def _work(self) -> None:
        while not self._stopping.is_set():
            with self._config.connect() as database:
                self._await_vacancy(database)
            with suppress(StateLocked):
                if not self._stopping.is_set():
                    self._evaluate()

    def _await_vacancy(self, database: Database) -> None:
        """Returns when the cluster has no evaluator and wants this worker's settings.

        If no evaluator has run under the wanted settings for a session timeout, this worker's become the wanted ones.
        """
        config, last_seen = self._config, monotonic()
        while not self._stopping.is_set():
            metadata, is_taken = read_metadata(database), postgres.has_writer(database.connection)
            self.problem, self.evaluator_address = None, metadata.evaluator if is_taken else None
            if is_taken and metadata.prepared == metadata.wanted:
                last_seen = monotonic()
            if not is_taken and monotonic() - last_seen > config.cluster.session_timeout / SECOND:
                update_metadata(database, wanted=config.fingerprint)
            database.commit()
            if not is_taken and metadata.wanted == config.fingerprint:
                break
            self._stopping.wait(POLL_SECONDS)

    def _evaluate(self) -> None:
        """Runs the service until it fails, the cluster wants other settings, or the worker stops."""
        config = self._config
        with (
            Service(lambda: config.settings, open_source=ShardSource, clock=self._clock) as service,
            config.connect() as database,
        ):
            update_metadata(database, evaluator=self._address)
            database.commit()
            log.info("This worker is the evaluator")
            self._service = service
            try:
                while self.service and read_metadata(database).wanted == config.fingerprint:
                    database.rollback()
                    if self._stopping.wait(POLL_SECONDS):
                        break
            finally:
                self._service = None
                log.info("This worker is no longer the evaluator")
