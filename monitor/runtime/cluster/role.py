"""Runs one of a worker's three roles (forwarder, shard runner, leader election) on a thread of its own.

After any failure, a role drops what it has in memory and starts again from what is committed.
"""

import gc
import logging
import threading
from abc import ABC, abstractmethod

from kafka.errors import KafkaError

from monitor.core.errors import UserError
from monitor.core.times import WallClock, monotonic_us
from monitor.runtime.cluster.config import ClusterConfig, ConfigMismatch
from monitor.store.database import STORE_ERRORS, explain_store_error

log = logging.getLogger(__name__)

RETRY_SECONDS = 1
STOP_SECONDS = 10
"""How long a stop waits for a role's thread. Another worker repeats any work that is cut short."""


class _GaveUp(Exception):
    """The role has been failing for a whole session timeout, and other workers may be able to do its work."""


class Role(ABC):
    """The thread, the retries and the readiness of one role. Other threads may read `problem`."""

    name: str
    """The thread's name. It is a verb phrase, since messages use it too: "Cannot join events"."""

    def __init__(self, config: ClusterConfig, clock: WallClock) -> None:
        self.problem: str | None = "Joining the cluster"
        self._config = config
        self._clock = clock
        self._failing_since: int | None = None
        self._stopping = threading.Event()
        self._awake = threading.Event()
        self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Asks the thread to stop, and returns at once."""
        self._stopping.set()
        self._awake.set()

    def wait(self) -> None:
        self._thread.join(STOP_SECONDS)

    @abstractmethod
    def _work(self) -> None:
        """Does the role's work until it is asked to stop, and sets `problem` to None while all is well."""

    def _require_progress(self) -> None:
        """Raises _GaveUp if the role has had a problem for a whole session timeout.

        A worker that holds partitions without serving them stalls the whole cluster.
        """
        self._failing_since = (self._failing_since or monotonic_us()) if self.problem else None
        if self._failing_since and monotonic_us() - self._failing_since > self._config.cluster.session_timeout:
            raise _GaveUp

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._failing_since = None
            try:
                self._work()
            except _GaveUp:
                log.warning("This worker cannot %s, and leaves that to the other workers for a while", self.name)
                self._fail(ConfigMismatch(self.problem))
                self._stopping.wait(self._config.timeout_ms / 1000)
            except Exception as error:
                self._fail(error)
                # The dropped Kafka clients hold reference cycles, and are too few objects to trigger the collector.
                gc.collect()
                self._stopping.wait(RETRY_SECONDS)

    def _fail(self, error: Exception) -> None:
        """Shows the error as the role's problem, and logs it unless it repeats the last one."""
        if isinstance(error, ConfigMismatch):
            self.problem = str(error)
            return
        if isinstance(error, STORE_ERRORS):
            cause, is_bug = explain_store_error(error), False
        elif isinstance(error, UserError | KafkaError):
            cause, is_bug = str(error), False
        else:
            cause, is_bug = repr(error), True
        problem = f"Cannot {self.name}: {cause}"
        if problem != self.problem and not self._stopping.is_set():
            log.warning("%s (trying again)", problem, exc_info=is_bug)
        self.problem = problem
