"""Measures disk and heap over 120 simulated days at a steady rate, with the default `wait` and `retention`."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import workload
from benchmarks.speed.measuring import MEGABYTE, disk, ingest_and_commit, memory
from monitor.cli.app import tune_process
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR
from monitor.engine.engine import Engine
from monitor.ingest.decoder import Decoder
from monitor.store.database import Database

PER_HOUR, SHOWN_EVERY = 2000, 10 * DAY

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=120)
    options = parser.parse_args()
    tune_process()
    models = {"m": ModelSettings.model_validate(workload.MODEL | {"check_every": "6h"})}
    with tempfile.TemporaryDirectory() as scratch, Database(Path(scratch)) as database:
        decoder, engine = Decoder(models), Engine(models, database)
        batches = workload.steady(options.days * 24 * PER_HOUR, PER_HOUR, 100, HOUR // PER_HOUR)
        for hours, (parts, watermark) in enumerate(batches, 1):
            ingest_and_commit(engine, decoder, parts, watermark)
            if hours * HOUR % SHOWN_EVERY == 0:
                size = sum(disk(database.folder)) / MEGABYTE
                print(f"Day {hours // 24:3}: disk {size:5.0f} MB, heap {memory('RssAnon'):4.0f} MB", flush=True)
