"""HTTP connections that time out when the client stalls."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 20


class TimedConnection(H11Protocol):
    """Closes a connection that sends no complete request headers, or stops reading a response, for IDLE_SECONDS.

    Uvicorn's own timeout starts only after a response, and a single byte cancels it. Routes limit the time for a body.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_stalled, self.transport.get_write_buffer_size())

    def _close_if_stalled(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_handling = self.cycle is not None and not self.cycle.response_complete
        if unsent != unsent_before or (is_handling and not unsent):
            self._start_timer()
        else:
            self.transport.abort()
