"""The page's history, read on the writer's thread only while someone looks, and shared among all who do."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from monitor.daemon.service import Service
from monitor.daemon.session import Session
from monitor.daemon.tasks import Unavailable
from monitor.engine.model import Model
from monitor.errors import UserError
from monitor.report.timeline import Reading, Timeline

log = logging.getLogger(__name__)

T = TypeVar("T")
SHARE_OF_TIME = 0.05
"""Of the writer's, that keeping one timeline fresh may take."""
FRESH_SECONDS = 2
OLDEST_SECONDS = 60
"""A timeline that has been due for longer than this is not shown beside a fresh report."""


@dataclass
class _Kept:
    timeline: Timeline | None = None
    due: float = 0
    reading: asyncio.Task[None] | None = None


class Timelines:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._kept: dict[tuple[str, bool], _Kept] = {}
        self._turn = asyncio.Lock()
        self._spent = 0.0

    async def get(self, names: Iterable[str], everything: bool, patience: float) -> dict[str, Timeline]:
        """Waits that many seconds at most. What is not read by then is given as it last was, or left out."""
        wanted = {name: self._kept.setdefault((name, everything), _Kept()) for name in names}
        for name, kept in wanted.items():
            if not kept.reading and monotonic() >= kept.due:
                kept.timeline = kept.timeline if monotonic() < kept.due + OLDEST_SECONDS else None
                kept.reading = asyncio.create_task(self._refresh(name, everything, kept))
        if readings := [kept.reading for kept in wanted.values() if kept.reading]:
            await asyncio.wait(readings, timeout=patience)
        return {name: kept.timeline for name, kept in wanted.items() if kept.timeline}

    async def _refresh(self, name: str, everything: bool, kept: _Kept) -> None:
        async with self._turn:
            self._spent = 0
            try:
                alerts = self._service.snapshot.report["alerts"]
                reading = await self._ask(name, lambda model: Reading(name, model, alerts, everything))
                while not reading.is_done:
                    await self._ask(name, reading.advance)
                kept.timeline = reading.timeline
            except (UserError, Unavailable):
                kept.timeline = None
            finally:
                kept.reading, kept.due = None, monotonic() + max(FRESH_SECONDS, self._spent / SHARE_OF_TIME)

    async def _ask(self, name: str, question: Callable[[Model], T]) -> T:
        def task(session: Session) -> T:
            began = monotonic()
            try:
                return question(session.engine.models[name])
            except Exception as error:
                # A reload may have taken the model or a metric away. Any error but UserError would cost the writer
                # its memory, and fail the requests that share its step.
                log.warning("Cannot read the history of %s for the page: %r", name, error)
                raise UserError(str(error)) from error
            finally:
                self._spent += monotonic() - began

        return await self._service.writer.ask(task)
