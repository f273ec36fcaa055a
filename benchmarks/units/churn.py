"""Simulates customers who are scored every day, and runs the engine over them.

Each customer has a risk that changes slowly, and the model sees it through an error that changes as slowly. A customer
who churns is replaced by a new one. A prediction is positive if its customer churns within 30 days, as 5% do. The
model's AUC is about 0.66, and its precision about 0.105.
"""

import json
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from scipy.special import expit

from benchmarks.traffic import MONDAY
from monitor.config.model import ModelSettings
from monitor.core.arrays import Floats, Ints
from monitor.core.times import DAY, HOUR
from monitor.engine.engine import Engine
from monitor.ingest.batch import LABEL, Batch, Events, Records, text_hash
from monitor.ingest.decoder import Decoder
from monitor.report.build import build_report
from monitor.report.schema import Report
from monitor.store.database import Database

WAIT_DAYS = 30
BURN_IN = [10] * 30 + [1] * 5
"""The steps, in days, before a run begins. Risky customers leave first, so their mix takes months to settle."""
DAILY_MEMORY = 0.99
"""The correlation of a customer's risk, and of the model's error, from one day to the next."""
THRESHOLD = 0.08
SCORED_AT, CHURNS_AT = 2 * HOUR, 12 * HOUR
NEVER_PAGE = [
    "EarlyDrop",
    "EstimatedDrop",
    "MetricDecay",
    "FeatureBroken",
    "FeatureDrift",
    "PredictionDrift",
    "LabelDrift",
]

Outcomes = Literal["by customer", "copied", "copied, no unit"]
Fault = Callable[[Floats, np.random.Generator], Floats]
"""Changes some days' scores. They have a row for each day, and a column for each seat."""


@dataclass(frozen=True)
class Customers:
    """Each array has a row per day, and a column per *seat*, which is held by one customer after another."""

    customer: Ints
    features: Floats  # with a further last axis: the risk as the model sees it, and something irrelevant
    score: Floats
    churns_on: Ints  # the day on which the customer churns. It is far in the future if that is after the run

    @property
    def label(self) -> Ints:
        return (self.churns_on - np.arange(len(self.score))[:, None] < WAIT_DAYS).astype(np.int64)

    @property
    def units(self) -> np.ndarray:
        """The hash of each row's customer, as the decoder would give it."""
        numbers, index = np.unique(self.customer, return_inverse=True)
        return np.array([text_hash(f"c{number}") for number in numbers.tolist()], np.uint64)[index]


def draw_customers(random: np.random.Generator, seats: int, days: int) -> Customers:
    state, customer = random.standard_normal((3, seats)), random.integers(2**62, size=seats)
    customers, features, churns = [], [], []
    for step in BURN_IN + [1] * (days + WAIT_DAYS):
        memory = DAILY_MEMORY**step
        state = memory * state + np.sqrt(1 - memory**2) * random.standard_normal(state.shape)
        risk, error, other = state
        churned = random.random(seats) < -np.expm1(-0.0012 * step * np.exp(risk))
        customers.append(customer.copy())
        features.append(np.column_stack([risk + 0.9 * error, other]))
        churns.append(churned)
        state[:, churned] = random.standard_normal((3, churned.sum()))
        customer[churned] = random.integers(2**62, size=churned.sum())
    day = np.where(churns, np.arange(len(churns))[:, None] - len(BURN_IN), 2**31)
    churns_on, kept = np.minimum.accumulate(day[::-1])[::-1], slice(len(BURN_IN), len(BURN_IN) + days)
    seen = np.array(features[kept])
    score = expit(-3.1 + 0.5 * seen[..., 0] + 0.1 * random.standard_normal((days, seats)))
    return Customers(np.array(customers[kept]), seen, score, churns_on[kept])


def settings_for(outcomes: Outcomes, is_quick: bool) -> ModelSettings:
    """A quick run has only the checks that page, and judges the last day and the last week once a day."""
    labels = {"wait": f"{WAIT_DAYS}d", "absent": "negative"} | (
        {"join_on": "unit"} if outcomes == "by customer" else {}
    )
    model = {"task": "binary", "threshold": THRESHOLD, "features": {"seen": "numeric", "other": "numeric"}}
    quick = {"bucket": "1d", "windows": ["1d"], "checks": {"disable": NEVER_PAGE}}
    pace = quick if is_quick else {"bucket": "1h", "check_every": "12h"}
    return ModelSettings.model_validate(model | {"labels": labels, "rows": "off"} | pace)


def run_engine(customers: Customers, outcomes: Outcomes, is_quick: bool, random: np.random.Generator) -> Report:
    """Feeds the engine a day at a time, as a daemon that is never behind. The predictions are made already decoded."""
    models, (days, seats) = {"m": settings_for(outcomes, is_quick)}, customers.score.shape
    ids, decoder = random.integers(2**64, size=(2, days, seats), dtype=np.uint64), Decoder(models)
    units = customers.units * np.uint64(outcomes != "copied, no unit")
    if outcomes == "by customer":
        ids[1] = units  # The decoder makes the unit one half of the id.
    label = customers.label
    with tempfile.TemporaryDirectory() as folder, closing(Database(Path(folder))) as database:
        engine = Engine(models, database, {"all": {}})
        for day in range(days):
            start = MONDAY + day * DAY
            predictions = _predictions(customers, day, ids[:, day], units[day], start + SCORED_AT)
            if outcomes == "by customer":
                batch = Batch([("m", Events(predictions, None))])
                gone = customers.customer[day, customers.churns_on[day] == day]
                batch.extend(decoder.decode(_outcomes_by_customer(gone, start + CHURNS_AT)))
            else:
                copies = _outcomes_by_id(ids[:, (customers.churns_on == day) & (label == 1)], start + CHURNS_AT)
                batch = Batch([("m", Events(predictions, copies))])
            engine.ingest(batch, start + DAY, start)
            engine.commit()
        return build_report(engine)


def _common(ids: np.ndarray, time: int) -> dict[str, np.ndarray]:
    times = np.full(ids.shape[1], time)
    return {"id_hi": ids[0].copy(), "id_lo": ids[1].copy(), "ts": times, "arrival": times, "lag": 0 * times}


def _predictions(customers: Customers, day: int, ids: np.ndarray, units: np.ndarray, time: int) -> pa.Table:
    score = customers.score[day]
    columns = {
        "version": pa.repeat("v1", len(score)),
        "unit": units,
        "served": (score >= THRESHOLD).astype(np.int16),
        "output": pa.FixedSizeListArray.from_arrays(score, 1),
    }
    features = {f"feature_{at}": column.copy() for at, column in enumerate(customers.features[day].T)}
    return pa.table(_common(ids, time) | columns | features)


def _outcomes_by_id(ids: np.ndarray, time: int) -> pa.Table:
    size = ids.shape[1]
    fields = {
        "field_id": np.full(size, LABEL, np.uint64),
        "value": np.ones(size),
        "event_id": np.zeros(size, np.uint64),
    }
    return pa.table(_common(ids, time) | fields | {"first": np.ones(size, bool), "inline": np.zeros(size, bool)})


def _outcomes_by_customer(customers: Ints, time: int) -> Records:
    payloads = [json.dumps({"unit": f"c{number}", "ts": time, "label": 1}).encode() for number in customers.tolist()]
    return Records("outcome", payloads, np.arange(len(payloads)), str, np.full(len(payloads), time))
