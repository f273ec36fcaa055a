"""Work that other threads hand to one thread. Each task gets an answer, if only that the thread has stopped."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

Command = TypeVar("Command")


class Unavailable(Exception):
    """A task may or may not have been stored. Events can be sent again, since repeats are recognised."""


class CommandQueue(Generic[Command]):
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._queued: dict[Future[Any], Command] = {}
        self._why_closed: str | None = None

    def add(self, task: Command) -> Future[Any]:
        """Raises Unavailable after `close`."""
        future: Future[Any] = Future()
        with self._lock:
            if self._why_closed:
                raise Unavailable(self._why_closed)
            self._queued[future] = task
        self._wake()
        return future

    def take(self) -> dict[Future[Any], Command]:
        """The oldest first. A future whose caller has gone away is cancelled, and its task is left out."""
        with self._lock:
            queued, self._queued = self._queued, {}
        return {future: task for future, task in queued.items() if future.set_running_or_notify_cancel()}

    def close(self, why: str) -> None:
        """Refuses those that are queued, and all to come."""
        with self._lock:
            self._why_closed = why
        refuse(self.take(), why)


def refuse(futures: Iterable[Future[Any]], why: str) -> None:
    """Those that have their answer keep it."""
    for future in futures:
        if not future.done():
            future.set_exception(Unavailable(why))
