"""Times slices and exports of three million rows over HTTP, while the daemon takes events."""

import argparse
import tempfile
import threading
from pathlib import Path
from statistics import median
from time import monotonic

import numpy as np
import requests

from benchmarks import tables, workload
from benchmarks.speed.measuring import cpu_with_children, ingest_and_commit, memory
from monitor.cli.app import tune_process
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, now
from monitor.engine.engine import Engine
from monitor.ingest.decoder import Decoder
from monitor.store.database import Database
from tests.running import Daemon

MODEL = workload.MODEL | {"bucket": "1h", "windows": ["1d"], "check_every": "1000d", "rows": {"per_day": 10**9}}
DAYS, BATCH_SIZE, POSTED_AT_ONCE, SECONDS_BETWEEN_POSTS = 20, 50_000, 200, 0.1
QUERIES = {
    "A slice of every row": ("slice", {}),
    "With two conditions, which 1% of rows meet": ("slice", {"where": ["country=c7", "x0>=0"]}),
    "By a field with 50 values": ("slice", {"by": "country"}),
    "By a numeric feature": ("slice", {"by": "x0"}),
    "By both, in 100 groups": ("slice", {"by": ["country", "x0"]}),
    "The 50 worst rows": ("rows", {"order": "loss", "limit": 50}),
    "2% of the rows as Parquet": ("rows", {"where": "country=c7", "format": "parquet"}),
}


def fill(state: Path, count: int) -> None:
    """Stores labelled rows, spread evenly over the last DAYS days."""
    models = {"m": ModelSettings.model_validate(MODEL)}
    with Database(state) as database:
        engine, decoder = Engine(models, database), Decoder(models)
        for parts, watermark in workload.steady(count, BATCH_SIZE, apart=DAYS * DAY // count, start=now() - DAYS * DAY):
            ingest_and_commit(engine, decoder, parts, watermark)


def post_until(daemon: Daemon, done: threading.Event, waits: list[float]) -> None:
    """Posts predictions, and notes how long each request takes to be committed."""
    first = now()
    while not done.wait(SECONDS_BETWEEN_POSTS):
        numbers = first + len(waits) * POSTED_AT_ONCE + np.arange(POSTED_AT_ONCE)
        lines, began = b"\n".join(workload.predictions(numbers, np.full(POSTED_AT_ONCE, now()))), monotonic()
        daemon.post("/v1/predictions", data=lines, headers={"Content-Type": "application/x-ndjson"}).raise_for_status()
        waits.append(monotonic() - began)


def measure(folder: Path, repeats: int) -> None:
    daemon, done, waits = Daemon(folder, {"models": {"m": MODEL}}), threading.Event(), list[float]()
    daemon.process.start()
    try:
        poster = threading.Thread(target=post_until, args=(daemon, done, waits))
        poster.start()
        rows = daemon.get("/v1/rows", model="m", limit=1).json()["matched"]
        tables.heading(f"Of {rows:,} rows", "Seconds", "The daemon's CPU-seconds", "Longest wait of a post, in seconds")
        for name, (route, parameters) in QUERIES.items():
            timings, posted = [], len(waits)
            for _ in range(repeats):
                began, cpu = monotonic(), cpu_with_children(daemon.process.pid)
                requests.get(f"{daemon.url}/v1/{route}", {"model": "m", **parameters}, timeout=60).raise_for_status()
                timings.append((monotonic() - began, cpu_with_children(daemon.process.pid) - cpu))
            medians = (f"{median(column):.1f}" for column in zip(*timings, strict=True))
            tables.row(name, *medians, f"{max(waits[posted:]):.2f}")
        done.set()
        poster.join()
        print(f"\nThe daemon's peak memory was {memory('VmHWM', daemon.process.pid):.0f} MB")
    finally:
        done.set()
        daemon.process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="of each query; the median is printed")
    parser.add_argument("--folder", type=Path, help="keeps the state, so that the next run need not fill it")
    options = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not (folder / "state").exists():
            fill(folder / "state", options.rows)
        measure(folder, options.repeats)
