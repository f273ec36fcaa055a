"""Runs the daemon's long work on a thread of its own, so that the writer goes on taking events.

A *job* borrows some models (see `engine.loans`), and reads the database through a connection that cannot write. The
writer starts jobs only when it has committed those models, and saves what a job has changed only once the job is done.
A crash therefore costs nothing but the job's work. Jobs run one at a time, in the order in which they were started.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import monotonic, thread_time
from typing import Any, Generic, TypeVar

from monitor.core.times import MIN_TIME
from monitor.engine.pipeline import ModelPipeline
from monitor.runtime.daemon.health import Health
from monitor.store.database import STORE_ERRORS, Database

T = TypeVar("T")
QUICK_CHECK_SECONDS = 0.05
MAX_QUICK_SECONDS_PER_STEP = 0.3
QUIET_SECONDS = 600
"""Lending takes a commit, which costs as much as a small model's check, and a backlog may need thousands of checks. So
the writer runs a backlog's quick checks itself, unless a request has brought events within this time."""


@dataclass(frozen=True)
class Job(Generic[T]):
    """Some work on lent models. `then` gets its result on the writer's thread, once the models are back."""

    models: Sequence[ModelPipeline]
    work: Callable[[], T]
    then: Callable[[T], None]


class Background:
    """Only the writer may call this object. Unless it `lends`, the writer does each job itself."""

    def __init__(self, database: Database, health: Health, wake: Callable[[], None], lends: bool) -> None:
        self.lends = lends
        self._database, self._health, self._wake = database, health, wake
        self._thread = ThreadPoolExecutor(1, "background")
        self._has_thread = False
        self._connection: ExitStack | None = None
        self._jobs: deque[tuple[Job[Any], Future[Any]]] = deque()
        self._posted_at: float = MIN_TIME
        self._quick_seconds = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether any model may be lent."""
        return bool(self._jobs)

    def note_request(self) -> None:
        self._posted_at = monotonic()

    def checks_in_place(self, model: ModelPipeline, is_live: bool) -> bool:
        """Says whether the writer is to run a model's due check itself."""
        if not self.lends:
            return True
        if is_live or model.check_seconds > QUICK_CHECK_SECONDS or monotonic() < self._posted_at + QUIET_SECONDS:
            return False
        self._quick_seconds += model.check_seconds
        return self._quick_seconds <= MAX_QUICK_SECONDS_PER_STEP

    def start(self, jobs: Sequence[Job[Any]]) -> None:
        """Starts jobs that have no model in common. The transaction must have written nothing."""
        if not self.lends:
            for job in jobs:
                job.then(job.work())
            self._wake()
            return
        for job in jobs:
            for model in job.models:
                model.lend()
        self._has_thread = True
        self._jobs += [(job, self._thread.submit(self._run, job.work)) for job in jobs]
        self._jobs[-1][1].add_done_callback(lambda _: self._wake())

    def wait(self, seconds: float | None = None) -> None:
        """Returns when all the jobs are done, or after that time."""
        wait([future for _, future in self._jobs], seconds)

    def collect(self) -> None:
        """Takes back the models of the jobs that are done. Raises what a job has raised. Call it in each step."""
        self._quick_seconds = 0
        while self._jobs and self._jobs[0][1].done():
            job, future = self._jobs.popleft()
            result = future.result()
            for model in job.models:
                model.take_back()
            job.then(result)

    def recall(self) -> None:
        """Waits for all the jobs, and takes back their models."""
        self.wait()
        self.collect()

    def close(self) -> None:
        """Drops the jobs, after waiting for the one that is running. Their models must not be used again."""
        for _, future in self._jobs:
            future.cancel()
        self._jobs.clear()
        if self._has_thread:
            self._has_thread = False
            self._thread.submit(self._disconnect)
        self._thread.shutdown()

    def _run(self, work: Callable[[], T]) -> T:
        began = thread_time()
        if not self._connection:
            opened = ExitStack()
            opened.enter_context(self._database.reading_on_this_thread())
            self._connection = opened
        try:
            return work()
        finally:
            self._health.background_cpu += thread_time() - began
            self._database.connection.rollback()  # The next job must see the commits since.

    def _disconnect(self) -> None:
        if self._connection:
            with suppress(*STORE_ERRORS):
                self._connection.close()
