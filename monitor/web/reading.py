"""A request's parameters and small bodies. What is wrong with them raises UserError."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from fastapi import HTTPException, Request

from monitor.errors import UserError

T = TypeVar("T")


async def read_body(request: Request, kind: type[T], example: str) -> T:
    # A web page can make a browser post any other type to loopback without asking.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the body with the Content-Type application/json.")
    try:
        return msgspec.json.decode(await request.body(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{error}. The body looks like {example}.") from None


def parsed(name: str, text: str | None, parse: Callable[[str], int | None]) -> int | None:
    try:
        found = parse(text) if text else None
    except ValueError as error:
        raise UserError(f"{name}: {error}.") from None
    if text and found is None:
        raise UserError(f"{name}: {text!r} is not a time.")
    return found
