"""Helps to test workers that run as child processes, and makes seeded traffic for them."""

import json
import threading
import time
from contextlib import suppress

import numpy as np
import requests
from kafka import KafkaProducer

from tests.services.waiting import wait_for

SHARDS = 6
TIMEOUT = 180


def clustered(broker, url, topics, **more):
    kafka = {"bootstrap_servers": broker.address, "predictions": topics[0], "outcomes": topics[1], "group": topics[0]}
    return {"state": url, "kafka": kafka, "cluster": {"shards": SHARDS, "session_timeout": "6s"}, **more}


def evaluators(workers):
    return [worker for worker in workers if worker.series("cluster_evaluator") == [1]]


def settle(workers):
    """Waits until these workers are ready, share all the shards evenly and have one evaluator, which it returns."""

    def settled():
        owned = [len(worker.series("shard_events_total")) for worker in workers]
        shared = sum(owned) == SHARDS and max(owned) - min(owned) <= 1
        found = evaluators(workers)
        return shared and len(found) == 1 and all(worker.get("/-/ready").ok for worker in workers) and found[0]

    return wait_for(settled, f"the workers to settle (see {[str(w.process.log) for w in workers]})", TIMEOUT)


def report_when(worker, condition, what):
    def found():
        with suppress(requests.ConnectionError):
            reply = worker.get("/v1/report")
            return reply.ok and condition(reply.json()) and reply.json()

    return wait_for(found, f"{what} (see {worker.process.log})", TIMEOUT)


def report_after(worker, count):
    return report_when(worker, lambda report: report["events"]["read"] >= count, f"{count} events")


class Load:
    """A thread that sends predictions and their labels, out of order, with repeats, corrections and broken events.

    Most are of the binary model `m`. With `forecasts`, every fifth id also has a forecast, of the model `f`.
    """

    def __init__(self, broker, topics, forecasts=True):
        self.sent, self.recall = 0, 0.95
        self._forecasts = forecasts
        self._broker, self._topics = broker, topics
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def _run(self):
        random, number = np.random.default_rng(0), 0
        with KafkaProducer(bootstrap_servers=self._broker.address, linger_ms=50) as producer:

            def send(side, event):
                producer.send(self._topics[side], json.dumps({"model": "m"} | event).encode())
                self.sent += 1

            while not self._stopping.wait(0.1):
                now = time.time()
                for _ in range(20):
                    number, label, arm = number + 1, int(random.random() < 0.5), int(random.integers(2))
                    served = label if random.random() < (self.recall if label else 0.9) else 1 - label
                    features = {"x": random.normal(), "shop": f"s{random.integers(2 + number // 400)}"}
                    features["text"] = odd_vector(random, number)
                    prediction = {
                        "id": number,
                        "ts": now,
                        "score": (served + random.random()) / 2,
                        "features": features,
                    }
                    prediction |= {"arm": "ab"[arm], "unit": 2 * int(random.integers(300)) + arm}
                    prediction |= {"past": label + random.normal()} if number % 9 else {}
                    events = [(0, prediction), (1, {"id": number, "ts": now, "label": label})]
                    if number % 7 == 0:  # a duplicate
                        events.append((0, prediction))
                    if number % 11 == 0:  # an earlier label, which the other one corrects
                        events.append((1, {"id": number, "ts": now - 1, "label": 1 - label}))
                    if number % 500 == 0:  # a prediction to reject
                        events.append((0, {"id": number, "score": 7}))
                    if number % 13 == 0:  # an outcome without a prediction
                        events.append((1, {"id": f"stray {number}", "ts": now, "label": 1}))
                    if self._forecasts and number % 5 == 0:
                        events += _forecast(random, number, now)
                    for at in random.permutation(len(events)):
                        send(*events[at])


def odd_vector(random, number):
    """Returns an embedding of 16 numbers. One in 50 is all zeros, and one in 50 is too short."""
    vector = random.normal(size=16).round(3).tolist()
    return {1: [0.0] * 16, 2: vector[:15]}.get(number % 50, vector)


def _forecast(random, number, now):
    """Returns a forecast, whose quantiles may cross, its label, and an earlier label that the other one corrects."""
    head = {"model": "f", "id": number, "ts": now}
    forecast = head | {"quantiles": random.normal([-1.3, 0, 1.3], 0.6).tolist()}
    return [(0, forecast), (1, head | {"label": random.normal()}), (1, head | {"ts": now - 1, "label": 9})]


def counts_of(report):
    """Returns the figures of a report that must not depend on how the work was shared."""

    def counted(summary):
        means = {
            name: round(each["value"], 9) for name, each in summary["metrics"].items() if each["value"] is not None
        }
        left_out = {name: (each.get("failed"), each.get("nulls")) for name, each in summary["metrics"].items()}
        return summary["predictions"], summary["labelled"], summary.get("confusion"), means, left_out

    found = {"events": report["events"]}
    for name, model in report["models"].items():
        found[name] = {key: model[key] for key in ("waiting_outcomes", "unmatched_outcomes", "stored_ids", "irregular")}
        for version, each in model["versions"].items():
            found[name, version] = counted(each["total"])
            for field, values in each["segments"].items():
                found |= {(name, version, field, value): counted(one["total"]) for value, one in values.items()}
    return found
