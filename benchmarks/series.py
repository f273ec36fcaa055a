"""Measures how many Prometheus series two large models export, and the CPU time that rendering them takes."""

import gzip
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import process_time

import numpy as np
from numpy.random import Generator

from benchmarks.workload import START
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, MINUTE, WallClock
from monitor.engine.engine import Engine
from monitor.ingest.batch import Document, Records
from monitor.ingest.decoder import Decoder
from monitor.runtime.daemon.snapshot import Snapshots
from monitor.store.database import Database

STEP = 5 * MINUTE
CLASSES = [f"c{at}" for at in range(1000)]


def _binary(random: Generator) -> Document:
    score = random.beta(1, 2)
    return {"score": score, "label": int(random.random() < score), "shop": f"s{random.integers(300)}"}


def _multiclass(random: Generator) -> Document:
    label = random.integers(len(CLASSES))
    odds = np.exp(random.normal(size=len(CLASSES)) + 4 * (np.arange(len(CLASSES)) == label))
    return {"probabilities": (odds / odds.sum()).tolist(), "label": CLASSES[label]}


def _measure(title: str, given: Document, event: Callable[[Generator], Document], per_step: int) -> None:
    random = np.random.default_rng(0)
    models = {"m": ModelSettings.model_validate(given | {"labels": {"mature_after": "5m"}})}
    with tempfile.TemporaryDirectory() as folder, Database(Path(folder), durable=False) as database:
        decoder, engine = Decoder(models), Engine(models, database)
        for now in range(START, START + DAY, STEP):
            events = [event(random) | {"id": f"{now}-{at}"} for at in range(per_step)]
            records = Records("prediction", events, np.arange(per_step), str, np.full(per_step, now))
            engine.ingest(decoder.decode(records), now)
        Snapshots(engine, WallClock())  # The first one also reads the windows from the database.
        began = process_time()
        snapshot = Snapshots(engine, WallClock()).latest
        seconds = process_time() - began
    lines = [line for line in snapshot.scrape().text().decode().splitlines() if 'model="m"' in line]
    dropped = sum(float(line.split()[-1]) for line in lines if line.startswith("model_monitor_series_dropped"))
    print(
        f"{title}: {len(lines):,} series, {dropped:,.0f} dropped; scrape {len(snapshot.scrape().text()) / 1e6:.2f} MB, "
        f"{len(gzip.compress(snapshot.scrape().text(), 1)) / 1e6:.2f} MB gzipped; "
        f"report {len(snapshot.report_json) / 1e6:.1f} MB; both rendered in {seconds:.2f} CPU-seconds"
    )


def main() -> None:
    _measure("binary, 300 segment values", {"task": "binary", "segments": {"shop": {"max": 300}}}, _binary, 1000)
    _measure("1,000 classes", {"task": "multiclass", "classes": CLASSES}, _multiclass, 50)


if __name__ == "__main__":
    main()
