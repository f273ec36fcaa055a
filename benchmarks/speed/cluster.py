"""Measures the same events through one daemon and through two workers, and how long a failover takes."""

import argparse
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from benchmarks import workload
from benchmarks.speed.broker import PARTITIONS, SCRAPE_EVERY_SECONDS, fill
from benchmarks.speed.measuring import cpu_with_children, peers
from tests.running import Daemon, parse_series
from tests.services.broker import Broker
from tests.services.postgres import Postgres
from tests.services.waiting import wait_for

WORKERS, SHARDS, WAITING = 2, 16, 100_000
TIMEOUT = 300
MICROSECONDS = 1e6


def scrape(daemons: list[Daemon], *names: str) -> list[list[float]]:
    """Returns the values of each named series, from all the workers."""
    wanted = tuple(f"model_monitor_{name}" for name in names)
    lines = [line for each in daemons for line in each.get("/metrics").text.splitlines() if line.startswith(wanted)]
    series = parse_series("\n".join(lines))
    return [[value for _, value in series.get(name, [])] for name in names]


def is_whole(workers: list[Daemon]) -> bool:
    """Says whether the workers share all the shards evenly and have exactly one evaluator."""
    shards, evaluators = scrape(workers, "shard_events_total", "cluster_evaluator")
    counts = {len(worker.series("shard_events_total")) for worker in workers}
    return len(shards) == SHARDS and sum(evaluators) == 1 and max(counts) - min(counts) <= 1


def cost(daemons: list[Daemon], send: Callable[[], None], events: int) -> list[float]:
    """Returns the CPU-microseconds per event that the daemons use in all, and that their writer threads use."""
    names = "events_total", "process_cpu_seconds_total", "writer_cpu_seconds_total"
    first = last = [*map(sum, scrape(daemons, *names))]
    send()
    while last[0] < events:
        sleep(SCRAPE_EVERY_SECONDS)
        last = [*map(sum, scrape(daemons, *names))]
    return [(after - before) * MICROSECONDS / events for before, after in zip(first[1:], last[1:], strict=True)]


def take_over(workers: list[Daemon], how: signal.Signals) -> None:
    """Sends a signal to the evaluator, prints how long the other workers take to replace it, and restarts it."""
    [leaving] = [worker for worker in workers if worker.series("cluster_evaluator") == [1]]
    rest = [worker for worker in workers if worker is not leaving]
    read, began = sum(*scrape(workers, "events_total")), monotonic()
    leaving.process.signal(how)
    wait_for(lambda: sum(*scrape(rest, "cluster_evaluator")), "an evaluator", TIMEOUT)
    evaluating = monotonic() - began
    wait_for(lambda: is_whole(rest), "the shards", TIMEOUT)
    owning = monotonic() - began
    wait_for(
        lambda: rest[0].post("/v1/predictions", {"id": how.name, "score": 0.5}).ok, "an event to be taken", TIMEOUT
    )
    wait_for(lambda: sum(*scrape(rest, "events_total")) > read, "it to be counted", TIMEOUT)
    counting = monotonic() - began
    print(
        f"{how.name}: an evaluator in {evaluating:.1f} s, all shards in {owning:.1f} s, new counts in {counting:.1f} s"
    )
    leaving.process.kill()
    leaving.process.start()
    wait_for(lambda: is_whole(workers), "the worker to come back", TIMEOUT)


@contextmanager
def running(size: int, broker: Broker, topics: list[str], settings: dict[str, Any]) -> Iterator[list[Daemon]]:
    kafka = {"bootstrap_servers": broker.address, "predictions": topics[0], "outcomes": topics[1], "group": topics[0]}
    with ExitStack() as started:
        folders = [Path(started.enter_context(tempfile.TemporaryDirectory())) for _ in range(size)]
        daemons = [Daemon(folder, {"kafka": kafka, "models": {"m": workload.MODEL}} | settings) for folder in folders]
        for daemon in daemons:
            started.callback(daemon.process.kill)
            daemon.process.start()
        wait_for(lambda: daemons[0].get("/-/ready").ok and (size == 1 or is_whole(daemons)), "the start", TIMEOUT)
        yield daemons


def measure(broker: Broker, postgres: Postgres, peer: Callable[..., Any], count: int) -> None:
    events = 2 * count - WAITING
    print(f"{events:,} events in {PARTITIONS} partitions of each topic; {WORKERS} workers, {SHARDS} shards")
    first, second = ([broker.topic(PARTITIONS) for _ in range(2)] for _ in range(2))
    with running(1, broker, first, {}) as daemons:
        alone, _ = cost(daemons, partial(fill, broker.address, first, peer, count, WAITING), events)
        expected = daemons[0].report()["models"]["m"]["versions"]["default"]["total"]["confusion"]
    print(f"One daemon: {alone:.1f} µs an event", flush=True)
    with running(WORKERS, broker, second, {"state": postgres.database(), "cluster": {"shards": SHARDS}}) as workers:
        before = cpu_with_children(postgres.process.pid)
        whole, writing = cost(workers, partial(fill, broker.address, second, peer, count, WAITING), events)
        stored = (cpu_with_children(postgres.process.pid) - before) * MICROSECONDS / events
        assert workers[0].report()["models"]["m"]["versions"]["default"]["total"]["confusion"] == expected
        print(f"The workers: {whole:.1f} µs an event, {whole / alone:.2f} times that")
        print(f"Of that, the evaluator: {writing:.2f} µs. Besides, PostgreSQL: {stored:.2f} µs")
        shares = [joined * SHARDS / events for joined in scrape(workers, "shard_events_total")[0]]
        print(f"The shards have from {min(shares):.3f} to {max(shares):.3f} of an even share", flush=True)
        for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
            take_over(workers, how)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predictions", type=int, default=600_000)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Broker(Path(scratch)) as kafka,
        Postgres(Path(scratch)) as server,
        peers() as call,
    ):
        measure(kafka, server, call, options.predictions)
