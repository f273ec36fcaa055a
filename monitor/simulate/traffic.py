"""Places the simulated events in time: four healthy minutes, and then an incident that returns in every cycle.

Times are on the wall clock, in microseconds.
"""

from bisect import bisect_left
from collections.abc import Iterator
from importlib.resources import files
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import numpy as np

from monitor.core.arrays import Ints
from monitor.core.times import MINUTE, SECOND, floor, iso
from monitor.ingest.batch import Document, Kind, Records
from monitor.simulate.models import MODELS, SimulatedRows

CONFIGURATION = files("monitor.simulate") / "models.yml"
HISTORY = 4 * MINUTE
"""The healthy period that gives a baseline. If events can carry their own arrival time, it lies before the start."""
CYCLE = 9 * MINUTE
INCIDENT = range(HISTORY + 20 * SECOND, HISTORY + 110 * SECOND)
"""When the fraud model is broken, counted from the start of each cycle."""
DEFAULT_RATE = 50.0
MAX_BACKLOG = 2 * HISTORY
"""After a stall or a stop, the feed generates the missed events of at most this long a period."""
MIN_LABEL_DELAY = SECOND

_TIME = attrgetter("time")


class Event(NamedTuple):
    time: int
    kind: Kind
    document: Document


class Traffic:
    """A stream of events that begins at `start`. The busiest models make `rate` predictions a second, on average."""

    def __init__(self, start: int, rate: float, seed: int | None = None) -> None:
        self._start = self._time = start
        self._rate = rate
        self._random = np.random.default_rng(seed)
        self._future_events: list[Event] = []

    def records(self, since: int, until: int) -> list[Records]:
        """Returns the events before `until`, in whole seconds. This method is a daemon's feed.

        Each event arrives at its own time, so both the history and a stall look like a backlog.
        """
        # Only the first call uses `since`: after a restart, it is where the stored events end. Later calls ignore it,
        # because an HTTP request can move the models' clocks, and so `since`, ahead of the feed.
        self._time = max(since if self._time == self._start else self._time, until - MAX_BACKLOG, self._start)
        if floor(until, SECOND) <= self._time:
            return []
        events, records = self.until(floor(until, SECOND)), []
        for kind in get_args(Kind):
            of_kind = [event for event in events if event.kind == kind]
            arrivals, documents = (
                np.array([event.time for event in of_kind], np.int64),
                [event.document for event in of_kind],
            )
            records.append(Records(kind, documents, np.arange(len(of_kind)), "simulated event {}".format, arrivals))
        return records

    def until(self, end: int) -> list[Event]:
        """Returns the events since the last call, in time order. `end` is exclusive."""
        end = max(end, self._time)
        for name, model in MODELS.items():
            count = self._random.poisson(model.share * self._rate * (end - self._time) / SECOND)
            times = self._time + (self._random.random(count) * (end - self._time)).astype(np.int64)
            phase = (times - self._start) % CYCLE
            rows = model.draw(self._random, (phase >= INCIDENT.start) & (phase < INCIDENT.stop))
            self._future_events += self._events(name, times, rows)
        self._time = end
        self._future_events.sort(key=_TIME)
        due = bisect_left(self._future_events, end, key=_TIME)
        events, self._future_events = self._future_events[:due], self._future_events[due:]
        return events

    def _events(self, model: str, times: Ints, rows: SimulatedRows) -> Iterator[Event]:
        ids = self._random.integers(2**63, size=len(times)).tolist()
        delays = self._random.integers(MIN_LABEL_DELAY, MODELS[model].max_label_delay, size=len(times))
        outcome_times = (times + delays).tolist()
        outputs, features = (
            _by_row({name: column.tolist() for name, column in part.items()}) for part in (rows.outputs, rows.features)
        )
        for at, (time, outcome) in enumerate(zip(times.tolist(), _by_row(rows.outcome), strict=True)):
            shared = {"id": f"{ids[at]:016x}", "model": model}
            prediction = {**shared, "version": "v1", "ts": iso(time), **outputs[at], "features": features[at]}
            yield Event(time, "prediction", prediction)
            yield Event(outcome_times[at], "outcome", {**shared, "ts": iso(outcome_times[at]), **outcome})


def _by_row(columns: dict[str, list[Any]]) -> list[Document]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
