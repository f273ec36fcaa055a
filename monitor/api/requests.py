"""Reads a request's parameters and body within limits, and counts the requests that are refused.

A `Refusal` turns a request away before any of its events is read, with the status that `STATUSES` gives its reason. A
wrong value in a parameter or a small body raises UserError instead.
"""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Literal, TypeVar

import msgspec
from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect

from monitor.core.errors import UserError
from monitor.export.prometheus.series import Family, Series, expose
from monitor.ingest.parse import short_repr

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
MAX_SMALL_BODY_BYTES = 64 << 10
"""The limit for a body that holds no events, such as a silence."""
REPEATABLE_PARAMETERS = ("where", "by", "match[]")
BODY_SECONDS = 60
"""The time limit for a whole body. A sender that hangs would otherwise count among the waiting requests for ever."""
QUERY_API = "/prometheus/api/v1/"
"""The start of the routes that follow Prometheus's HTTP API."""
GZIP_HEADERS = {"Content-Encoding": "gzip", "Vary": "Accept-Encoding"}


def error_response(path: str, status: int, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
    """Returns an error, in Prometheus's format if the request was for its API."""
    if not path.startswith(QUERY_API):
        return JSONResponse({"detail": detail}, status, headers)
    kind = "unavailable" if status >= 500 else "bad_data"
    return JSONResponse({"status": "error", "errorType": kind, "error": detail}, status, headers)


class Refusal(Exception):
    def __init__(self, reason: Reason, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.reason = reason
        self.headers = headers


class RefusalCounter:
    """Answers refused requests, and counts them by reason for `/metrics`."""

    def __init__(self) -> None:
        self._counts: Counter[Reason] = Counter()

    def answer(self, refusal: Refusal, path: str) -> JSONResponse:
        """Counts the refusal and returns its response. Only the server's event loop may call this."""
        self._counts[refusal.reason] += 1
        return error_response(path, STATUSES[refusal.reason], str(refusal), refusal.headers)

    def expose(self) -> bytes:
        return expose(Series(REFUSED, {"reason": reason}, self._counts[reason]) for reason in STATUSES)


async def body_chunks(request: Request, max_bytes: int, remedy: str) -> AsyncIterator[bytes]:
    """Yields the body. Raises Refusal as soon as the body is known to be too large, or has taken too long."""
    size = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
    too_large = Refusal("too_large", f"The body is over {size}; {remedy}.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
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
        if (read := read + len(chunk)) > max_bytes:
            raise too_large
        yield chunk


async def small_body(request: Request, remedy: str) -> bytes:
    """Returns a body that holds no events. `remedy` ends the error message for a body that is too large."""
    return b"".join([chunk async for chunk in body_chunks(request, MAX_SMALL_BODY_BYTES, remedy)])


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def accepts_gzip(request: Request) -> bool:
    return "gzip" in request.headers.get("accept-encoding", "")


async def read_body(request: Request, kind: type[T], example: str) -> T:
    """Decodes a small JSON body as `kind`. The error message for a wrong body shows `example`."""
    # A web page can make a browser post forms and plain text to loopback without a CORS preflight, but not JSON.
    if media_type(request) != "application/json":
        raise Refusal("wrong_type", "Send the body with the Content-Type application/json.")
    body = await small_body(request, f"send a body like {example}")
    try:
        decoded = msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{error}. A valid body looks like {example}.") from None
    # msgspec keeps the last value of a repeated key.
    if name := _first_repeated(key for key, _ in json.loads(body, object_pairs_hook=list)):
        raise UserError(f"{name}: the body has this key more than once; give one value.")
    return decoded


async def refuse_repeated_parameters(request: Request) -> None:
    """Refuses a repeated query parameter on any route. FastAPI would use the last value and ignore the others."""
    refuse_repeats(name for name, _ in request.query_params.multi_items())


def refuse_repeats(parameters: Iterable[str]) -> None:
    if name := _first_repeated(name for name in parameters if name not in REPEATABLE_PARAMETERS):
        raise Refusal("bad_parameter", f"{name}: this parameter is given more than once; give one value.")


def known_parameters(request: Request, known: Sequence[str]) -> QueryParams:
    """Returns the query's parameters. Raises UserError for an unknown one, which would otherwise be ignored."""
    for name in request.query_params:
        if name not in known:
            raise UserError(f"{short_repr(name)} is not a parameter. The parameters are {', '.join(known)}.")
    return request.query_params


def _first_repeated(names: Iterable[str]) -> str | None:
    return next((name for name, times in Counter(names).items() if times > 1), None)


def parse_time_parameter(name: str, text: str | None, parse: Callable[[str], int | None]) -> int | None:
    """Parses an optional time or duration. Raises UserError, with the parameter's name, for a bad one."""
    try:
        value = parse(text) if text else None
    except ValueError as error:
        raise UserError(f"{name}: {error}.") from None
    if text and value is None:
        raise UserError(f"{name}: {text!r} is not a time.")
    return value
