"""A BentoML service that logs its predictions as docs/platforms.md says. `record.py` serves it."""

import logging
from datetime import UTC, datetime

import bentoml


def score_of(order):
    return round(order["amount"] / (order["amount"] + 40), 1)


def log_one(order):
    score = score_of(order)
    row = order | {"ts": datetime.now(UTC).isoformat(), "score": score}
    with bentoml.monitor("fraud") as monitor:
        for name, value in row.items():
            monitor.log(value, name, *describe(name))
    return score


def describe(name):
    """Returns a column's role and type."""
    return "prediction" if name == "score" else "feature", "numerical" if name in ("amount", "score") else "categorical"


@bentoml.service(workers=1, metrics={"enabled": False})
class Fraud:
    def __init__(self):
        log_one({"id": "warm-up", "amount": 10.0, "country": "DE"})  # outside any request

    @bentoml.api
    def one(self, orders: list[dict]) -> list[float]:
        return [log_one(*orders)]

    @bentoml.api
    def batch(self, orders: list[dict]) -> list[float]:
        scores = [score_of(order) for order in orders]
        columns = {name: [order[name] for order in orders] for name in orders[0]}
        columns |= {"ts": [datetime.now(UTC).isoformat()] * len(orders), "score": scores}
        with bentoml.monitor("fraud") as monitor:
            for name, values in columns.items():
                monitor.log_batch(values, name, *describe(name))
        return scores

    @bentoml.api
    def rotate(self) -> bool:
        """Does now what the monitor's handler does after a day."""
        logging.getLogger("bentoml_monitor_data").handlers[0].doRollover()
        return True
