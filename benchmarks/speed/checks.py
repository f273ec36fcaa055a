"""Times the checks of a real daemon that has 20 models, each with 50 segment values, 20 features and 30 days."""

import argparse
import tempfile
from itertools import product
from pathlib import Path
from time import monotonic, sleep

import numpy as np
import requests
import sqlalchemy as sql

from benchmarks import workload
from benchmarks.speed.measuring import ingest_and_commit, memory
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR, SECOND, now
from monitor.engine.engine import Engine
from monitor.ingest.decoder import Decoder
from monitor.store import schema
from monitor.store.database import Database
from tests.running import Daemon, parse_series

MODELS = [f"m{number}" for number in range(20)]
FEATURES, DAYS, PER_HOUR = 20, 30, 1000
MODEL = workload.MODEL | {"features": {f"x{number}": "numeric" for number in range(FEATURES)}}
SCRAPE_EVERY_SECONDS = 0.5


def make_history(folder: Path) -> None:
    """Fills the first model's history. Checks run only every 12 hours, to save time."""
    models = {MODELS[0]: ModelSettings.model_validate(MODEL | {"check_every": "12h"})}
    with Database(folder) as database:
        decoder, engine = Decoder(models), Engine(models, database)
        count, apart = DAYS * 24 * PER_HOUR, HOUR // PER_HOUR
        for parts, watermark in workload.steady(count, PER_HOUR, 100, apart, now() - DAYS * DAY, FEATURES):
            ingest_and_commit(engine, decoder, parts, watermark)


def copy_history(folder: Path) -> None:
    """Copies the first model's stored rows to every other model."""
    with Database(folder, durable=False) as database:
        for name, table in product(MODELS[1:], (schema.journal, schema.changes, schema.buckets, schema.documents)):
            columns = [column for column in table.c if column.name not in ("id", "model")]
            copy = sql.select(sql.literal(name), *columns).filter_by(model=MODELS[0])
            database.connection.execute(table.insert().from_select([table.c.model, *columns], copy))
            database.commit()


def send(daemon: Daemon, first: int, count: int) -> None:
    numbers, times = np.arange(first, first + count), np.full(count, now())
    sides = {
        "predictions": workload.predictions(numbers, times, FEATURES),
        "outcomes": workload.outcomes(numbers, times),
    }
    for route, payloads in sides.items():
        lines = [b'{"model": "%s", %s' % (name.encode(), each[1:]) for name in MODELS for each in payloads]
        headers = {"Content-Type": "application/x-ndjson"}
        requests.post(f"{daemon.url}/v1/{route}", b"\n".join(lines), headers=headers, timeout=120).raise_for_status()


def watch(daemon: Daemon, rounds: int) -> None:
    """Prints the time that each round of checks takes, and then the time of the scrapes.

    The first round after a start also fits the baselines. It is printed like any other round.
    """
    scrapes, before, first = [], (0.0, 0.0), DAYS * 24 * PER_HOUR
    while rounds:
        sleep(SCRAPE_EVERY_SECONDS)
        began = monotonic()
        text = daemon.get("/metrics").text
        scrapes.append(monotonic() - began)
        series = parse_series("\n".join(line for line in text.splitlines() if "_check_duration_" in line))
        count, seconds = (series[f"check_duration_seconds_{part}"][0][1] for part in ("count", "sum"))
        if count > before[0] and count % len(MODELS) == 0:
            done = (count - before[0]) / len(MODELS)
            print(f"{(seconds - before[1]) / done:.2f} s a round, in {done:.0f} since the line before", flush=True)
            before, rounds = (count, seconds), rounds - 1
            send(daemon, first := first + PER_HOUR, PER_HOUR * 60 * SECOND // HOUR)
    print(f"Scrapes of {len(text) / 1e6:.1f} MB: median {np.median(scrapes):.2f} s, slowest {max(scrapes):.2f} s")
    print(f"Heap {memory('RssAnon', daemon.process.pid):.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        make_history(Path(scratch, "state"))
        copy_history(Path(scratch, "state"))
        running = Daemon(Path(scratch), {"models": dict.fromkeys(MODELS, MODEL)})
        started = monotonic()
        running.process.start(timeout=1200)
        print(f"The daemon answers {monotonic() - started:.0f} s after its start", flush=True)
        try:
            watch(running, options.rounds)
        finally:
            running.process.kill()
