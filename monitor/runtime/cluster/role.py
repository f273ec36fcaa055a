"""One of a worker's three jobs, on a thread that starts it afresh after any failure."""

import gc
import logging
import threading
from abc import ABC, abstractmethod

from kafka.errors import KafkaError

from monitor.core.errors import UserError
from monitor.core.times import now
from monitor.runtime.cluster.config import ClusterConfig, ConfigMismatch
from monitor.store.database import STORE_ERRORS, explain

log = logging.getLogger(__name__)

RETRY_SECONDS = 1
STOP_SECONDS = 10
"""What is cut short is done again by another worker."""


class _GaveUp(Exception):
    """Others may be able to do what this worker cannot."""


class Role(ABC):
    """Other threads may read `problem`."""

    doing: str

    def __init__(self, terms: ClusterConfig) -> None:
        self.problem: str | None = "Joining the cluster"
        self._terms = terms
        self._failing_since: int | None = None
        self._stopping = threading.Event()
        self._awake = threading.Event()
        self._thread = threading.Thread(target=self._run, name=self.doing, daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._awake.set()

    def wait(self) -> None:
        self._thread.join(STOP_SECONDS)

    @abstractmethod
    def _work(self) -> None:
        """Returns once it is stopping. It sets `problem` to None while it gets on."""

    def _require_progress(self) -> None:
        """A worker that keeps its partitions and cannot serve them would hold up the whole cluster."""
        self._failing_since = (self._failing_since or now()) if self.problem else None
        if self._failing_since and now() - self._failing_since > self._terms.cluster.session_timeout:
            raise _GaveUp

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._failing_since = None
            try:
                self._work()
            except _GaveUp:
                log.warning("Leaving it to the other workers to %s for a while", self.doing)
                self._fail(ConfigMismatch(self.problem))
                self._stopping.wait(self._terms.timeout_ms / 1000)
            except Exception as error:
                self._fail(error)
                gc.collect()
                self._stopping.wait(RETRY_SECONDS)

    def _fail(self, error: Exception) -> None:
        stored, expected = isinstance(error, STORE_ERRORS), isinstance(error, UserError | KafkaError)
        problem = f"Cannot {self.doing}: {explain(error) if stored else error if expected else repr(error)}"
        if isinstance(error, ConfigMismatch):
            problem = str(error)
        elif problem != self.problem and not self._stopping.is_set():
            log.warning("%s (trying again)", problem, exc_info=not (stored or expected))
        self.problem = problem
