"""Lets any worker of a cluster answer the routes that need the models' state, which only the evaluator has."""

from collections.abc import Callable

import requests
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from monitor.api.requests import (
    small_body,
)
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.commands import Unavailable
from monitor.runtime.daemon.service import Service

RELAYED_HEADER = "x-model-monitor-relayed"
"""Marks a relayed request, so that it is never relayed a second time."""

RELAY_TIMEOUT_SECONDS = 5, 60
"""The timeouts for connecting to the evaluator and for its answer."""

_FORWARDED_HEADERS = ("authorization", "host", "origin", "content-type", "accept", "if-none-match")
"""The request headers that are relayed. `Host` is among them, because the evaluator checks the client's access too."""

_DROPPED_REPLY_HEADERS = (
    "connection",
    "content-encoding",
    "content-length",
    "date",
    "server",
    "transfer-encoding",
    "vary",
)


class Relay:
    """Answers the state routes on a cluster's worker. A worker that is not the evaluator relays them."""

    def __init__(self, worker: Worker, build_routes: Callable[[Service], ASGIApp]) -> None:
        self._worker = worker
        self._build_routes = build_routes
        self._local: tuple[Service, ASGIApp] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._worker.election.service
        if not self._local or self._local[0] is not service:
            self._local = (service, self._build_routes(service)) if service else None
        app = self._local[1] if self._local else await self._relay(Request(scope, receive))
        await app(scope, receive, send)

    async def _relay(self, request: Request) -> Response:
        address = self._worker.election.evaluator_address
        if not address or RELAYED_HEADER in request.headers:
            raise Unavailable("No worker is the evaluator at the moment. Try again shortly")
        body = await small_body(request, "this route expects only a few fields")
        return await run_in_threadpool(_call_evaluator, address, request, body)


def _call_evaluator(address: str, request: Request, body: bytes) -> Response:
    headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
    headers |= {RELAYED_HEADER: "1", "accept-encoding": "identity"}
    url = f"http://{address}/{request.scope['raw_path'].decode().lstrip('/')}?{request.scope['query_string'].decode()}"
    try:
        with requests.Session() as session:
            session.trust_env = False
            reply = session.request(
                request.method, url, data=body, headers=headers, timeout=RELAY_TIMEOUT_SECONDS, allow_redirects=False
            )
    except requests.RequestException as error:
        raise Unavailable(
            f"The evaluator at {address} does not answer ({type(error).__name__}). If the workers should reach it "
            "at another address, set `cluster.advertise`"
        ) from None
    reply_headers = {name: text for name, text in reply.headers.items() if name.lower() not in _DROPPED_REPLY_HEADERS}
    return Response(reply.content, reply.status_code, reply_headers)
