"""A request's parameters and body. What is wrong with them raises UserError or Refusal.

Requests that are turned away whole, and their count.
"""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Literal, TypeVar

import msgspec
from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from monitor.core.errors import UserError
from monitor.export.prometheus.series import Family, Series, expose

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


T = TypeVar("T")
LARGEST_SMALL_BODY = 64 << 10
BODY_SECONDS = 60
"""A sender that hangs would otherwise keep its place among the waiting for ever."""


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


async def chunks(request: Request, largest: int, remedy: str) -> AsyncIterator[bytes]:
    """Of the body. Raises Refusal as soon as it is known to be too large, or once it has taken too long."""
    size = f"{largest >> 20} MiB" if largest >> 20 else f"{largest >> 10} KiB"
    too_large = Refusal("too_large", f"The body is over {size}; {remedy}.")
    if int(request.headers.get("content-length", 0)) > largest:
        raise too_large
    deadline, stream, read = asyncio.get_running_loop().time() + BODY_SECONDS, request.stream(), 0
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(stream, None)
        except (TimeoutError, ClientDisconnect):
            raise Refusal("incomplete", f"The body did not come within {BODY_SECONDS} s; send it again.") from None
        if chunk is None:
            return
        if (read := read + len(chunk)) > largest:
            raise too_large
        yield chunk


async def read_body(request: Request, kind: type[T], example: str) -> T:
    # A web page can make a browser post any other type to loopback without asking.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal("wrong_type", "Send the body with the Content-Type application/json.")
    body = b"".join([chunk async for chunk in chunks(request, LARGEST_SMALL_BODY, f"it looks like {example}")])
    try:
        wanted = msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{error}. The body looks like {example}.") from None
    # msgspec keeps the last value of a repeated key.
    if name := _repeated(key for key, _ in json.loads(body, object_pairs_hook=list)):
        raise UserError(f"{name}: the body has this key more than once; give one value.")
    return wanted


async def refuse_repeated_parameters(request: Request) -> None:
    """A dependency of every route. FastAPI would use the last value and ignore the others."""
    if name := _repeated(name for name, _ in request.query_params.multi_items()):
        raise Refusal("bad_parameter", f"{name}: this parameter is given more than once; give one value.")


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, times in Counter(names).items() if times > 1), None)


def parsed(name: str, text: str | None, parse: Callable[[str], int | None]) -> int | None:
    try:
        found = parse(text) if text else None
    except ValueError as error:
        raise UserError(f"{name}: {error}.") from None
    if text and found is None:
        raise UserError(f"{name}: {text!r} is not a time.")
    return found
