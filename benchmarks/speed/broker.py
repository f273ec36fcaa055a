"""Measures how fast the daemon, two bare clients, and Quix Streams with River read a backlog on a real broker."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import monotonic, process_time, sleep
from typing import Any

from kafka import KafkaConsumer

from benchmarks import workload
from benchmarks.speed.measuring import peers
from monitor.core.times import HOUR, now
from tests.running import Daemon, parse_series
from tests.services.broker import Broker

TOPICS = ["predictions", "outcomes"]
PARTITIONS = 4
SCRAPE_EVERY_SECONDS = 1


def fill(address: str, topics: list[str], peer: Callable[..., Any], count: int, waiting: int) -> None:
    """Produces the workload to the two topics. The messages are keyed by id, which Quix Streams needs."""
    for parts, _ in workload.steady(count, 10_000, waiting, start=now() - HOUR):
        for topic, records in zip(topics, parts, strict=False):
            keys, late = workload.ids(records.positions).to_pylist(), 1000 * (records.kind == "outcome")
            peer("produce", address, topic, keys, records.payloads, (records.arrivals + late).tolist())


def bare_poll(address: str, count: int) -> float:
    """Returns the CPU-seconds that kafka-python takes to poll `count` messages and do nothing with them."""
    with KafkaConsumer(*TOPICS, bootstrap_servers=address, auto_offset_reset="earliest") as consumer:
        began = process_time()
        while count > 0:
            count -= len([each.value for some in consumer.poll(1000, 10_000).values() for each in some])
        return process_time() - began


def daemon(folder: Path, address: str, count: int, labels: int) -> float:
    """Returns the daemon's CPU-seconds from its first answer on, scaled to all the events."""
    running = Daemon(folder, {"kafka": {"bootstrap_servers": address}, "models": {"m": workload.MODEL}})

    def progress() -> tuple[float, float]:
        series = parse_series(running.get("/metrics").text)
        return sum(value for _, value in series["events_total"]), series["process_cpu_seconds_total"][0][1]

    running.process.start()
    try:
        first = last = progress()
        while last[0] < count:
            sleep(SCRAPE_EVERY_SECONDS)
            last = progress()
        assert running.report()["models"]["m"]["versions"]["default"]["total"]["labelled"] == labels
    finally:
        running.process.kill()
    return (last[1] - first[1]) * count / (count - first[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predictions", type=int, default=600_000)
    parser.add_argument("--waiting", type=int, default=100_000)
    options = parser.parse_args()
    labels = options.predictions - options.waiting
    events = options.predictions + labels
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch)) as broker, peers() as peer:
        for name in TOPICS:
            broker.create(name, PARTITIONS)
        fill(broker.address, TOPICS, peer, options.predictions, options.waiting)
        print(f"{events:,} events in {PARTITIONS} partitions of each topic")
        ours = None
        for name, read in {
            "the daemon": lambda: daemon(Path(scratch), broker.address, events, labels),
            "kafka-python, bare": lambda: bare_poll(broker.address, events),
            "confluent-kafka, bare": lambda: peer("confluent", broker.address, TOPICS, events),
            "Quix Streams and River": lambda: peer("quix", broker.address, TOPICS, labels),
        }.items():
            began, spent = monotonic(), read()
            ours = ours or spent
            print(
                f"{name:24}{events / spent:10,.0f} events a CPU-second; the daemon does {spent / ours:5.2f} times that."
                f" {monotonic() - began:.0f} s with its start",
                flush=True,
            )
