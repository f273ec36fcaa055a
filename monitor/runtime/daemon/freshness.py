"""Lets a reader wait for the snapshot that shows what the daemon has already answered.

A request is answered once it is durable, which is before the snapshot has it. Whoever posts events and then asks for
the report expects to find them there. So the reader waits, instead of the request.
"""

import threading
from time import monotonic

MAX_WAIT_SECONDS = 3
"""Once the snapshot has been behind for this long, as during a long check, readers get it as it is."""


class Freshness:
    """Tracks the number of the latest request that was answered, and of the latest request that a snapshot shows.

    A request also counts as shown if no snapshot is due for it, since snapshots have used up their share of the time.
    """

    def __init__(self) -> None:
        self.shown = self._answered = 0
        self._behind_since = 0.0
        self._has_moved = threading.Condition()

    def answer(self, request: int) -> None:
        """Records that the requests up to this number are about to be answered."""
        with self._has_moved:
            if self._answered <= self.shown:
                self._behind_since = monotonic()
            self._answered = request

    def show(self, request: int) -> None:
        with self._has_moved:
            if request > self.shown:
                self.shown, self._behind_since = request, monotonic()
                self._has_moved.notify_all()

    def wait(self) -> None:
        """Returns once every request that has been answered so far is shown, or the time is up."""
        with self._has_moved:
            wanted, timeout = self._answered, self._behind_since + MAX_WAIT_SECONDS - monotonic()
            self._has_moved.wait_for(lambda: self.shown >= wanted, timeout)
