"""On a worker, the routes that need the evaluator: answered here if that is this worker, and passed on if not."""

from collections.abc import Callable

import requests
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from monitor.api.requests import LARGEST_SMALL_BODY, chunks
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service

RELAYED = "x-model-monitor-relayed"
TIMEOUT_SECONDS = 5, 60
"""To connect, and to answer."""
_ASKED = ("authorization", "host", "origin", "content-type", "accept", "if-none-match")
"""The evaluator decides on access again, so it must see the client's `Host` and not its own address."""
_NOT_ANSWERED = ("connection", "content-encoding", "content-length", "date", "server", "transfer-encoding", "vary")


class Relay:
    def __init__(self, worker: Worker, routes_of: Callable[[Service], ASGIApp]) -> None:
        self._worker = worker
        self._routes_of = routes_of
        self._own: tuple[Service, ASGIApp] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._worker.candidate.service
        if not self._own or self._own[0] is not service:
            self._own = (service, self._routes_of(service)) if service else None
        await (self._own[1] if self._own else await self._passed_on(Request(scope, receive)))(scope, receive, send)

    async def _passed_on(self, request: Request) -> Response:
        address = self._worker.candidate.evaluator
        if not address or RELAYED in request.headers:
            raise Unavailable("No worker is the evaluator at the moment. Try again shortly")
        body = b"".join([chunk async for chunk in chunks(request, LARGEST_SMALL_BODY, "it should be a few fields")])
        return await run_in_threadpool(_ask, address, request, body)


def _ask(address: str, request: Request, body: bytes) -> Response:
    headers = {name: request.headers[name] for name in _ASKED if name in request.headers}
    headers |= {RELAYED: "1", "accept-encoding": "identity"}
    url = f"http://{address}/{request.scope['raw_path'].decode().lstrip('/')}?{request.scope['query_string'].decode()}"
    try:
        with requests.Session() as session:
            session.trust_env = False
            reply = session.request(
                request.method, url, data=body, headers=headers, timeout=TIMEOUT_SECONDS, allow_redirects=False
            )
    except requests.RequestException as error:
        raise Unavailable(
            f"The evaluator at {address} does not answer ({type(error).__name__}). If that is not how the workers "
            "reach it, set `cluster.advertise`"
        ) from None
    kept = {name: text for name, text in reply.headers.items() if name.lower() not in _NOT_ANSWERED}
    return Response(reply.content, reply.status_code, kept)
