"""Measures how fast the daemon reads a backlog on a real broker, with each Kafka client.

The same events are produced twice: in large batches, and with one record a batch. The daemon is compared with bare
poll loops, and with Quix Streams feeding River. A further run times one-event POSTs while the backlog is read.
"""

import argparse
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, process_time, sleep
from typing import Any

from kafka import KafkaConsumer

from benchmarks import workload
from benchmarks.speed.measuring import cpu_with_children, peers
from monitor.core.times import HOUR, now
from tests.running import Daemon
from tests.services.broker import Broker

CLIENTS = ("kafka-python", "confluent")
RECORDS_A_BATCH = {"large batches": 10_000, "one record a batch": 1}
PARTITIONS = 4
SCRAPE_EVERY_SECONDS = 1
POST_EVERY_SECONDS = 0.2


def fill(
    address: str, topics: list[str], peer: Callable[..., Any], count: int, waiting: int, batch: int = 10_000
) -> None:
    """Produces the workload to the two topics. The messages are keyed by id, which Quix Streams needs."""
    for parts, _ in workload.steady(count, 10_000, waiting, start=now() - HOUR):
        for topic, records in zip(topics, parts, strict=False):
            keys, late = workload.ids(records.positions).to_pylist(), 1000 * (records.kind == "outcome")
            peer("produce", address, topic, keys, records.payloads, (records.arrivals + late).tolist(), batch)


def bare_poll(address: str, topics: list[str], count: int) -> float:
    """Returns the CPU-seconds that kafka-python takes to poll `count` messages and do nothing with them."""
    with KafkaConsumer(*topics, bootstrap_servers=address, auto_offset_reset="earliest") as consumer:
        began = process_time()
        while count > 0:
            count -= len([each.value for some in consumer.poll(1000, 10_000).values() for each in some])
        return process_time() - began


@contextmanager
def about_to_read(address: str, topics: list[str], client: str) -> Iterator[Daemon]:
    """Yields a daemon that has started but has read nothing. A reload makes it read.

    Until then its broker is a port that refuses connections, which keeps the start out of what is measured.
    """

    def settings(servers: str) -> dict[str, Any]:
        kafka = {"bootstrap_servers": servers, "predictions": topics[0], "outcomes": topics[1], "client": client}
        return {"kafka": kafka, "models": {"m": workload.MODEL}}

    with tempfile.TemporaryDirectory() as folder, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        running = Daemon(Path(folder), settings(f"127.0.0.1:{closed.getsockname()[1]}"))
        running.process.start()
        try:
            events_read(running)
            running.configure(settings(address))
            yield running
        finally:
            running.process.kill()


def events_read(running: Daemon) -> float:
    return sum(running.series("events_total"))


def daemon(address: str, topics: list[str], client: str, count: int, labels: int) -> float:
    """Returns the daemon's CPU-seconds, from before it connects until its metrics show all the events."""
    with about_to_read(address, topics, client) as running:
        began = cpu_with_children(running.process.pid)
        running.post("/-/reload").raise_for_status()
        while events_read(running) < count:
            sleep(SCRAPE_EVERY_SECONDS)
        spent = cpu_with_children(running.process.pid) - began
        assert running.report()["models"]["m"]["versions"]["default"]["total"]["labelled"] == labels
        return spent


def post_waits(address: str, topics: list[str], client: str, count: int) -> list[float]:
    """Returns the seconds that each one-event POST took while the daemon read the backlog, shortest first."""
    waits: list[float] = []
    with about_to_read(address, topics, client) as running:
        running.post("/-/reload").raise_for_status()
        while events_read(running) < count + len(waits):
            sleep(POST_EVERY_SECONDS)
            began = monotonic()
            running.predict([{"id": f"posted-{len(waits)}", "score": 0.5}])
            waits.append(monotonic() - began)
    return sorted(waits)


def compare(address: str, topics: list[str], peer: Callable[..., Any], count: int, labels: int, quix: bool) -> None:
    def show(name: str, spent: float) -> None:
        print(f"  {name:28}{count / spent:10,.0f} events a CPU-second, {bare / spent:5.2f} times the first", flush=True)

    bare = bare_poll(address, topics, count)
    show("kafka-python, bare", bare)
    show("confluent-kafka, bare", peer("confluent", address, topics, count))
    for client in CLIENTS:
        show(f"the daemon, {client}", daemon(address, topics, client, count, labels))
    if quix:
        show("Quix Streams and River", peer("quix", address, topics, labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predictions", type=int, default=600_000)
    parser.add_argument("--waiting", type=int, default=100_000)
    parser.add_argument("--quix", action=argparse.BooleanOptionalAction, default=True, help="it takes the longest")
    options = parser.parse_args()
    labels = options.predictions - options.waiting
    events = options.predictions + labels
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch)) as broker, peers() as peer:
        for batching, batch in RECORDS_A_BATCH.items():
            topics = [broker.topic(PARTITIONS), broker.topic(PARTITIONS)]
            fill(broker.address, topics, peer, options.predictions, options.waiting, batch)
            print(f"{events:,} events in {PARTITIONS} partitions of each topic, {batching}")
            compare(broker.address, topics, peer, events, labels, options.quix and batch > 1)
            if batch == 1:
                continue
            for client in CLIENTS:
                waits = post_waits(broker.address, topics, client, events)
                median = waits[len(waits) // 2]
                print(f"  {len(waits)} POSTs meanwhile, {client}: median {median:.2f} s, slowest {waits[-1]:.2f} s")
