"""Standing by to be the evaluator, which is whoever has the database's writer lock."""

import logging
from contextlib import suppress
from time import monotonic

from monitor.cluster.evaluator import Evaluator
from monitor.cluster.role import Role
from monitor.cluster.terms import Terms
from monitor.daemon.service import Service
from monitor.store import postgres
from monitor.store.cluster import amend_charter, read_charter
from monitor.store.database import Database, Taken
from monitor.times import SECOND

log = logging.getLogger(__name__)

LOOK_EVERY_SECONDS = 0.5


class Candidate(Role):
    """Other threads may read `service` and `evaluator`, which is the address of the worker that has one."""

    doing = "evaluate"

    def __init__(self, terms: Terms, address: str) -> None:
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
            with suppress(Taken):
                if not self._stopping.is_set():
                    self._evaluate()

    def _await_turn(self, database: Database) -> None:
        """If the worker with the newest settings has not evaluated for a session, the others' settings return."""
        terms, last_seen = self._terms, monotonic()
        while not self._stopping.is_set():
            charter, taken = read_charter(database), postgres.has_writer(database.connection)
            self.problem, self.evaluator = None, charter.evaluator if taken else None
            last_seen = monotonic() if taken and charter.prepared == charter.wanted else last_seen
            if not taken and monotonic() - last_seen > terms.cluster.session_timeout / SECOND:
                amend_charter(database, wanted=terms.fingerprint)
            database.commit()
            if not taken and charter.wanted == terms.fingerprint:
                break
            self._stopping.wait(LOOK_EVERY_SECONDS)

    def _evaluate(self) -> None:
        terms = self._terms
        with Service(lambda: terms.settings, session_kind=Evaluator) as service, terms.connect() as database:
            amend_charter(database, evaluator=self._address)
            database.commit()
            log.info("This worker is the evaluator")
            self._service = service
            try:
                while self.service and read_charter(database).wanted == terms.fingerprint:
                    database.rollback()
                    if self._stopping.wait(LOOK_EVERY_SECONDS):
                        break
            finally:
                self._service = None
                log.info("This worker is no longer the evaluator")
