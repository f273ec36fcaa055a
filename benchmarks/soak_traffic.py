"""Sends the soak's events to Kafka from a thread, and keeps a plain count of what was sent."""

import json
import threading
from collections import Counter, deque

import numpy as np
from kafka import KafkaProducer

TICK_SECONDS = 0.25
PREDICTIONS_PER_TICK = 15
"""The predictions that each model gets at every tick."""
COUNTRIES = ("BR", "DE", "IN", "US")
LABEL_TICKS = 4
"""An outcome is sent up to this many ticks after its prediction."""
REPEATED, UNLABELLED, ORPHANED, MALFORMED, TOMBSTONED = 0.02, 0.05, 0.002, 0.001, 0.001


class Traffic:
    """Sends events until `stop`.

    A model that is in `broken` misses most positives. Read the counts only after `stop`.
    """

    def __init__(self, address: str, topics: tuple[str, str], models: list[str], seed: int) -> None:
        self.broken: set[str] = set()
        self.statuses: Counter[str] = Counter()
        self.predictions: Counter[str] = Counter()
        self.orphans: Counter[str] = Counter()
        self.confusion = {model: [[0, 0], [0, 0]] for model in models}
        self.undelivered: list[Exception] = []
        self._predictions, self._outcomes = topics
        self._random = np.random.default_rng(seed)
        self._due: deque[list[dict]] = deque([] for _ in range(LABEL_TICKS + 1))
        # Idempotent, so that a restart of the broker neither loses nor repeats a record.
        self._producer = KafkaProducer(bootstrap_servers=address, enable_idempotence=True, linger_ms=50)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if not self._stopping.is_set():
            self._stopping.set()
            self._thread.join()
            self._producer.close()

    def _run(self) -> None:
        try:
            while not self._stopping.wait(TICK_SECONDS):
                for model in self.confusion:
                    for _ in range(PREDICTIONS_PER_TICK):
                        self._predict(model)
                self._send_outcomes()
            for _ in range(LABEL_TICKS):
                self._send_outcomes()
            self._producer.flush()
        except Exception as error:
            self.undelivered.append(error)

    def _predict(self, model: str) -> None:
        random, identity = self._random, self._random.bytes(16).hex()
        label = int(random.random() < 0.5)
        score = float(random.beta(8, 2) if label and model not in self.broken else random.beta(2, 8))
        features = {"amount": float(random.normal()), "country": COUNTRIES[random.integers(len(COUNTRIES))]}
        self._send_event(self._predictions, {"id": identity, "model": model, "score": score, "features": features})
        self.predictions[model] += 1
        if random.random() >= UNLABELLED:
            self._due[random.integers(LABEL_TICKS + 1)].append({"id": identity, "model": model, "label": label})
            self.confusion[model][label][score >= 0.5] += 1
        if random.random() < ORPHANED:
            self._due[0].append({"id": f"no-{identity}", "model": model, "label": label})
            self.orphans[model] += 1
        if random.random() < MALFORMED:
            self._send(self._predictions, b'{"id":', "rejected")
        if random.random() < TOMBSTONED:
            self._send(self._outcomes, None, "skipped", key=b"gone")

    def _send_outcomes(self) -> None:
        for outcome in self._due.popleft():
            self._send_event(self._outcomes, outcome | {"event_id": outcome["id"]})
        self._due.append([])

    def _send_event(self, topic: str, event: dict) -> None:
        """Sends an event, and sometimes a duplicate. Both go to one partition, so the original is always read first."""
        payload, key = json.dumps(event).encode(), f"{topic} {event['id']}".encode()
        self._send(topic, payload, "accepted", key)
        if self._random.random() < REPEATED:
            self._send(topic, payload, "duplicate", key)

    def _send(self, topic: str, payload: bytes | None, status: str, key: bytes | None = None) -> None:
        self._producer.send(topic, payload, key).add_errback(self.undelivered.append)
        self.statuses[status] += 1
