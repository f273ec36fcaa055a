"""Queues the commands that other threads hand to one thread, such as an HTTP request's events for the writer.

Every command gets an answer. If the thread has stopped, the answer is the error `Unavailable`.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

Command = TypeVar("Command")


class Unavailable(Exception):
    """A command may or may not have taken effect. Events can be sent again, since duplicates are recognised."""


class CommandQueue(Generic[Command]):
    """A thread-safe queue of commands, each with the future for its result. `wake` is called for each new command."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._queued: dict[Future[Any], Command] = {}
        self._why_closed: str | None = None

    def add(self, command: Command) -> Future[Any]:
        """Queues a command. Raises Unavailable after `close`."""
        future: Future[Any] = Future()
        with self._lock:
            if self._why_closed:
                raise Unavailable(self._why_closed)
            self._queued[future] = command
        self._wake()
        return future

    def take(self) -> dict[Future[Any], Command]:
        """Removes and returns the queued commands, oldest first. Cancelled commands are left out."""
        with self._lock:
            queued, self._queued = self._queued, {}
        return {future: command for future, command in queued.items() if future.set_running_or_notify_cancel()}

    def close(self, reason: str) -> None:
        """Refuses the queued commands, and all later ones."""
        with self._lock:
            self._why_closed = reason
        refuse(self.take(), reason)


def refuse(futures: Iterable[Future[Any]], reason: str) -> None:
    """Fails with Unavailable each future that has no result yet."""
    for future in futures:
        if not future.done():
            future.set_exception(Unavailable(reason))
