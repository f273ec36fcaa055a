"""Queues the commands that other threads hand to one thread, such as an HTTP request's events for the writer.

Every command gets an answer. If the thread has stopped, the answer is the error `Unavailable`.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from monitor.engine.counts import Answer
from monitor.ingest.batch import Records, Reject

Command = TypeVar("Command")
Post = Callable[[Records], tuple[Answer, list[Reject]]]
"""Takes the events of one HTTP request, and returns what became of them."""


class Unavailable(Exception):
    """A command may or may not have taken effect. Events can be sent again, since duplicates are recognised."""


class CommandQueue(Generic[Command]):
    """A thread-safe queue of commands, each with the future for its result. `wake` is called for each new command."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._lock = threading.Lock()
        self._queued: dict[Future[Any], Command] = {}
        self._why_closed: str | None = None

    def __len__(self) -> int:
        return len(self._queued)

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


class HeldCommands(Generic[Command]):
    """Commands that wait until the events of the requests before them have been counted. It is not thread-safe."""

    def __init__(self) -> None:
        self._held: dict[Future[Any], tuple[int, Command]] = {}

    def hold(self, commands: dict[Future[Any], Command], after_request: int) -> None:
        self._held |= {future: (after_request, command) for future, command in commands.items()}

    def release(self, counted_requests: int) -> dict[Future[Any], Command]:
        """Removes and returns the commands that need wait no longer, oldest first."""
        ready = [future for future, (after_request, _) in self._held.items() if after_request <= counted_requests]
        return {future: self._held.pop(future)[1] for future in ready}


def refuse(futures: Iterable[Future[Any]], reason: str) -> None:
    """Fails with Unavailable each future that has no result yet."""
    for future in futures:
        if not future.done():
            future.set_exception(Unavailable(reason))
