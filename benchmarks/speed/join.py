"""Times the join alone, by id and by unit, on 5,000 units that are scored daily with a `wait` of 30 days."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME
from monitor.engine.encoder import Encoder
from monitor.experiments.state import ExperimentSetState
from monitor.ingest.decoder import Decoder
from monitor.join.codebook import Codebook
from monitor.join.joiner import Joiner
from monitor.join.queues import EventQueue
from monitor.store.database import Database
from monitor.store.state import StateStore
from tests.driver import START, records

EVENTS_PER_DAY, DAYS, WARM_UP_DAYS = 5_000, 40, 32
CASES: dict[str, tuple[dict[str, str], int, float]] = {
    "by id, every prediction labelled": ({}, 5_000, 1),
    "latest, a daily outcome": ({"join_on": "unit", "applies_to": "latest"}, 5_000, 1),
    "all, 1% of units have an outcome a day": ({"join_on": "unit"}, 5_000, 0.01),
    "all, a daily outcome": ({"join_on": "unit"}, 5_000, 1),
    "all, one unit has every event": ({"join_on": "unit"}, 1, 0.01),
}
"""Each case's settings under `labels`, its number of units, and its outcomes for each prediction."""


def days(units: int, outcome_rate: float) -> Iterator[tuple[int, list[dict[str, Any]], list[dict[str, Any]]]]:
    random = np.random.default_rng(0)
    for day in range(DAYS):
        at = START + day * DAY
        keys = [{"id": f"{day} {n}", "unit": f"u{n % units}"} for n in range(EVENTS_PER_DAY)]
        predictions = [key | {"ts": at, "score": random.random()} for key in keys]
        outcomes = [key | {"ts": at + HOUR + n, "label": n % 2} for n, key in enumerate(keys)]
        yield at + 2 * HOUR, predictions, [outcome for outcome in outcomes if random.random() < outcome_rate]


def microseconds_per_event(labels: dict[str, str], units: int, outcome_rate: float) -> float:
    """Returns the join's CPU time once it remembers as much as it ever will."""
    settings = ModelSettings.model_validate({"task": "binary", "labels": {"wait": "30d"} | labels})
    seconds, events = 0.0, 0
    with tempfile.TemporaryDirectory() as folder, Database(Path(folder)) as database:
        store, decoder = StateStore(database, "m"), Decoder({"m": settings})
        codebook = Codebook("m", settings, store, 0)
        encoder, joiner = (
            Encoder("m", codebook, database, ExperimentSetState()),
            Joiner("m", codebook, database, store, MIN_TIME),
        )
        for day, (at, predictions, outcomes) in enumerate(days(units, outcome_rate)):
            batch = decoder.decode(records("prediction", predictions, at))
            batch.extend(decoder.decode(records("outcome", outcomes, at)))
            encoded = encoder.encode([part for _, part in batch.events], at)
            began = time.process_time()
            for _ in EventQueue(encoded, joiner, at).deltas_before(MAX_TIME):
                pass
            if day >= WARM_UP_DAYS:
                seconds, events = seconds + time.process_time() - began, events + batch.count
    return 1e6 * seconds / events


if __name__ == "__main__":
    for name, case in CASES.items():
        print(f"{name:40} {microseconds_per_event(*case):6.1f} µs an event", flush=True)
