"""Requests that are turned away whole, and their count."""

from collections import Counter
from typing import Literal

from fastapi.responses import JSONResponse

from monitor.outputs.series import Family, Series, expose

Reason = Literal[
    "bad_parameter",
    "no_token",
    "foreign_origin",
    "unknown_host",
    "incomplete",
    "too_large",
    "too_many_events",
    "too_deep",
    "wrong_type",
    "overloaded",
]
STATUSES: dict[Reason, int] = {
    "bad_parameter": 400,
    "no_token": 401,
    "foreign_origin": 403,
    "unknown_host": 403,
    "incomplete": 408,
    "too_large": 413,
    "too_many_events": 413,
    "too_deep": 413,
    "wrong_type": 415,
    "overloaded": 429,
}
REFUSED = Family("http_refusals", "Requests that were turned away, with none of their events read", "counter")


class Refusal(Exception):
    def __init__(self, reason: Reason, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.reason = reason
        self.headers = headers


class Refusals:
    def __init__(self) -> None:
        self._counts: Counter[Reason] = Counter()

    def answer(self, refusal: Refusal) -> JSONResponse:
        """On the server's event loop alone."""
        self._counts[refusal.reason] += 1
        return JSONResponse({"detail": str(refusal)}, STATUSES[refusal.reason], refusal.headers)

    def expose(self) -> bytes:
        return expose(Series(REFUSED, {"reason": reason}, self._counts[reason]) for reason in STATUSES)
