"""Makes the same seeded traffic in two forms: as the halves that KServe's logger sends, and as plain events."""

import json
import random
from dataclasses import dataclass

from monitor.core.times import SECOND, iso

PLAIN = {"task": "binary", "features": {"amount": "numeric"}, "segments": ["country"], "labels": {"mature_after": "0"}}
KSERVE = PLAIN | {"predictions": {"format": "kserve", "columns": ["amount", "country"], "fields": {"score": "output"}}}


def of_service(**where):
    """Returns the settings of a model of any name that reads the calls of the service `m`."""
    return KSERVE | {"predictions": KSERVE["predictions"] | {"where": {"$envelope.inferenceservicename": "m", **where}}}


@dataclass(frozen=True)
class Call:
    id: str
    time: int
    rows: tuple[tuple[float, str, float, int], ...]  # amount, country, score and label
    service: str = "m"

    @property
    def ids(self):
        return [self.id] if len(self.rows) == 1 else [f"{self.id}:{row}" for row in range(len(self.rows))]

    @property
    def request(self):
        return self._half("request", self.time - SECOND // 50, {"instances": [list(row[:2]) for row in self.rows]})

    @property
    def response(self):
        return self._half("response", self.time, {"predictions": [row[2] for row in self.rows]})

    def plain(self, with_features=True):
        return [
            {"id": each, "ts": iso(self.time), "score": score}
            | ({"amount": amount, "country": country} if with_features else {})
            for each, (amount, country, score, _) in zip(self.ids, self.rows, strict=True)
        ]

    @property
    def outcomes(self):
        time = iso(self.time + SECOND)
        return [{"id": each, "ts": time, "label": row[3]} for each, row in zip(self.ids, self.rows, strict=True)]

    def _half(self, kind, time, data):
        """Returns a structured CloudEvent."""
        attributes = {"specversion": "1.0", "type": f"org.kubeflow.serving.inference.{kind}", "id": self.id}
        return attributes | {"time": iso(time), "inferenceservicename": self.service, "data": data}


def make_calls(count, start, step=SECOND, seed=0, prefix="call"):
    rng = random.Random(seed)

    def row():
        score = round(rng.random(), 3)
        return round(rng.lognormvariate(3, 1), 2), rng.choice(["BR", "DE", "US"]), score, int(rng.random() < score)

    sizes = [rng.choice([1, 1, 2, 5]) for _ in range(count)]
    return [
        Call(f"{prefix}-{number}", start + number * step, tuple(row() for _ in range(size)))
        for number, size in enumerate(sizes)
    ]


def binary_mode(half, prefix="ce-"):
    """Returns a half's body and its headers, as the logger posts it."""
    return half["data"], {f"{prefix}{name}": value for name, value in half.items() if name != "data"}


def totals(report, model="m"):
    """Returns a model's figures since its start, overall and by segment value. Floats are rounded."""
    versions = json.loads(json.dumps(report["models"][model]["versions"]), parse_float=lambda x: round(float(x), 9))
    return {
        name: (version["total"], {value: each["total"] for value, each in version["segments"]["country"].items()})
        for name, version in versions.items()
    }


def by_country(report, model="m"):
    [(_, segments)] = totals(report, model).values()
    return {value: total["predictions"] for value, total in segments.items()}


def half_counts(report, model="m"):
    return {name: count for name, count in report["models"][model]["halves"].items() if count}


def statuses(events):
    """Returns the statuses that some events have, once it has made sure that they add up."""
    counts = {status: events[status] for status in ("accepted", "duplicate", "late", "rejected", "skipped")}
    assert sum(counts.values()) == events["read"]
    return {status: count for status, count in counts.items() if count}
