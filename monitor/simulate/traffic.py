"""The demo's events in time: four healthy minutes, and then an incident that comes back in every cycle."""

from bisect import bisect_left
from collections.abc import Iterator
from importlib.resources import files
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import numpy as np

from monitor.core.arrays import Ints
from monitor.core.times import MINUTE, SECOND, floor, iso
from monitor.ingest.batch import Document, Kind, Records
from monitor.simulate.models import MODELS, Rows

CONFIGURATION = files("monitor.simulate") / "models.yml"
HISTORY = 4 * MINUTE
"""Where it can be sent on its own time, this much of the story has passed at the start."""
CYCLE = 9 * MINUTE
INCIDENT = range(HISTORY + 20 * SECOND, HISTORY + 110 * SECOND)
"""Within each cycle."""
DEFAULT_RATE = 50.0
LONGEST_BACKLOG = 2 * HISTORY
LABEL_DELAY = SECOND, 10 * SECOND

_TIME = attrgetter("time")


class Event(NamedTuple):
    time: int
    kind: Kind
    document: Document


class Traffic:
    """`rate` is each model's predictions a second."""

    def __init__(self, start: int, rate: float, seed: int | None = None) -> None:
        self._start = self._time = start
        self._rate = rate
        self._random = np.random.default_rng(seed)
        self._coming: list[Event] = []

    def records(self, since: int, until: int) -> list[Records]:
        """As a daemon's feed. Each event arrives at its own time, so history and a stall are both just a backlog."""
        # After a restart, `since` is where the stored events end. Later, a request can move it ahead of the feed.
        self._time = max(since if self._time == self._start else self._time, until - LONGEST_BACKLOG, self._start)
        if floor(until, SECOND) <= self._time:
            return []
        events, found = self.until(floor(until, SECOND)), []
        for kind in get_args(Kind):
            mine = [event for event in events if event.kind == kind]
            arrivals, documents = np.array([event.time for event in mine], np.int64), [event.document for event in mine]
            found.append(Records(kind, documents, np.arange(len(mine)), "simulated event {}".format, arrivals))
        return found

    def until(self, end: int) -> list[Event]:
        """The events since the last call, in time order."""
        end = max(end, self._time)
        for name, model in MODELS.items():
            count = self._random.poisson(self._rate * (end - self._time) / SECOND)
            times = self._time + (self._random.random(count) * (end - self._time)).astype(np.int64)
            phase = (times - self._start) % CYCLE
            self._coming += self._events(
                name, times, model(self._random, (phase >= INCIDENT.start) & (phase < INCIDENT.stop))
            )
        self._time = end
        self._coming.sort(key=_TIME)
        due = bisect_left(self._coming, end, key=_TIME)
        events, self._coming = self._coming[:due], self._coming[due:]
        return events

    def _events(self, model: str, times: Ints, rows: Rows) -> Iterator[Event]:
        ids = self._random.integers(2**63, size=len(times)).tolist()
        known = (times + self._random.integers(*LABEL_DELAY, size=len(times))).tolist()
        served, features = (
            _by_row({name: c.tolist() for name, c in part.items()}) for part in (rows.served, rows.features)
        )
        for at, (time, outcome) in enumerate(zip(times.tolist(), _by_row(rows.outcome), strict=True)):
            shared = {"id": f"{ids[at]:016x}", "model": model}
            prediction = {**shared, "version": "v1", "ts": iso(time), **served[at], "features": features[at]}
            yield Event(time, "prediction", prediction)
            yield Event(known[at], "outcome", {**shared, "ts": iso(known[at]), **outcome})


def _by_row(columns: dict[str, list[Any]]) -> list[Document]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
