"""A binary model's events as JSON bytes: UUID ids, 8 features, 50 segment values, and labels out of order."""

import json
import uuid
from dataclasses import dataclass

import numpy as np

from monitor.arrays import Ints
from monitor.times import DAY, SECOND, iso

START = 20_454 * DAY
PREDICTIONS_PER_SECOND = 1000
MEAN_DELAY = 60 * SECOND
MODEL = {"task": "binary", "features": {f"x{which}": "numeric" for which in range(8)}, "segments": ["country"]}


@dataclass(frozen=True)
class Stream:
    payloads: list[bytes]
    arrivals: Ints  # ascending


def streams(size: int, seed: int = 0) -> tuple[Stream, Stream]:
    """`size` predictions, and an outcome for each."""
    random = np.random.default_rng(seed)
    ids = [str(uuid.UUID(bytes=random.bytes(16))) for _ in range(size)]
    made = START + np.arange(size) * (SECOND // PREDICTIONS_PER_SECOND)
    known = made + random.exponential(MEAN_DELAY, size).astype(np.int64)
    scores = random.beta(1, 4, size)
    labels = (random.random(size) < scores).astype(int).tolist()
    features, countries = random.normal(size=(size, 8)).round(4), random.integers(50, size=size)

    def prediction(at: int) -> dict[str, object]:
        named = {f"x{which}": value for which, value in enumerate(features[at].tolist())}
        named["country"] = f"c{countries[at]}"
        return {"id": ids[at], "ts": iso(int(made[at])), "score": float(scores[at]), "features": named}

    order = np.argsort(known)
    outcomes = [{"id": ids[at], "ts": iso(int(known[at])), "label": labels[at]} for at in order.tolist()]
    return (
        Stream([json.dumps(prediction(at)).encode() for at in range(size)], made),
        Stream([json.dumps(outcome).encode() for outcome in outcomes], known[order]),
    )
