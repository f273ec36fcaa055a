"""Standing by to be the evaluator, which is whoever has the database's writer lock."""

import logging
from contextlib import suppress
from time import monotonic

from monitor.core.times import SECOND
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.evaluator import Evaluator
from monitor.runtime.cluster.role import Role
from monitor.runtime.daemon.service import Service
from monitor.store import postgres
from monitor.store.cluster import read_metadata, update_metadata
from monitor.store.database import Database, StateLocked

log = logging.getLogger(__name__)

LOOK_EVERY_SECONDS = 0.5


class LeaderElection(Role):
    """Other threads may read `service` and `evaluator`, which is the address of the worker that has one."""

    doing = "evaluate"

    def __init__(self, terms: ClusterConfig, address: str) -> None:
        super().__init__(terms)
        self.evaluator: str | None = None
        self._address = address
        self._service: Service | None = None

    @property
    def service(self) -> Service | None:
        """One that has failed may have been replaced, and its figures must not stand beside its successor's."""
        service = self._service
        return service if service and not service.why_not_ready else None

    def _work(self) -> None:
        while not self._stopping.is_set():
            with self._terms.connect() as database:
                self._await_turn(database)
            with suppress(StateLocked):
                if not self._stopping.is_set():
                    self._evaluate()

    def _await_turn(self, database: Database) -> None:
        """If the worker with the newest settings has not evaluated for a session, the others' settings return."""
        terms, last_seen = self._terms, monotonic()
        while not self._stopping.is_set():
            charter, taken = read_metadata(database), postgres.has_writer(database.connection)
            self.problem, self.evaluator = None, charter.evaluator if taken else None
            last_seen = monotonic() if taken and charter.prepared == charter.wanted else last_seen
            if not taken and monotonic() - last_seen > terms.cluster.session_timeout / SECOND:
                update_metadata(database, wanted=terms.fingerprint)
            database.commit()
            if not taken and charter.wanted == terms.fingerprint:
                break
            self._stopping.wait(LOOK_EVERY_SECONDS)

    def _evaluate(self) -> None:
        terms = self._terms
        with Service(lambda: terms.settings, session_kind=Evaluator) as service, terms.connect() as database:
            update_metadata(database, evaluator=self._address)
            database.commit()
            log.info("This worker is the evaluator")
            self._service = service
            try:
                while self.service and read_metadata(database).wanted == terms.fingerprint:
                    database.rollback()
                    if self._stopping.wait(LOOK_EVERY_SECONDS):
                        break
            finally:
                self._service = None
                log.info("This worker is no longer the evaluator")
