"""Times the engine with and without rows, in turns on the same events, and then times reading the rows."""

import argparse
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from time import process_time

from benchmarks import workload
from benchmarks.speed.measuring import ingest_and_commit
from monitor.cli.app import tune_process
from monitor.config.model import ModelSettings
from monitor.engine.engine import Engine
from monitor.ingest.decoder import Decoder
from monitor.rows.reader import CommittedRows
from monitor.store.database import Database

OFF, DEFAULT, ALL = "rows: off", "the default budget", "every row kept"
ROWS = {OFF: "off", DEFAULT: "on", ALL: {"per_day": 10**9}}
READS = {"two fields": {"fields": ["country", "x0"]}, "every field, and the ids": {"details": True}}


def measure(folder: Path, compared: int, total: int, step: int) -> None:
    """Gives each engine `compared` predictions with labels. The one that keeps every row then goes on to `total`."""
    seconds: Counter[str] = Counter()
    with ExitStack() as opened:
        models = {name: {"m": ModelSettings.model_validate(workload.MODEL | {"rows": ROWS[name]})} for name in ROWS}
        databases = {name: opened.enter_context(Database(folder / str(at))) for at, name in enumerate(ROWS)}
        engines = {name: (Engine(models[name], databases[name]), Decoder(models[name])) for name in ROWS}
        for number, (parts, watermark) in enumerate(workload.steady(total, step)):
            if number * step >= compared:
                ingest_and_commit(*engines[ALL], parts, watermark)
                continue
            # The first engine to decode a batch finds it outside the processor's cache, so the order rotates.
            for name in (list(ROWS) * 2)[number % len(ROWS) :][: len(ROWS)]:
                began = process_time()
                ingest_and_commit(*engines[name], parts, watermark)
                seconds[name] += process_time() - began
        print(f"{2 * compared:,} events in batches of {2 * step:,}")
        for name in ROWS:
            rate, cost = 2 * compared / seconds[name], seconds[name] / seconds[OFF] - 1
            print(f"{name:22}{rate:12,.0f} events a CPU-second{cost:+8.1%}")
        print(f"Disk for each row: {engines[ALL][0].models['m'].rows.stored_bytes / total:.1f} bytes")
        for name, wanted in READS.items():
            began = process_time()
            count = len(CommittedRows(databases[ALL], "m", models[ALL]["m"]).read(**wanted))
            print(f"Reading {count:,} rows with {name}: {process_time() - began:.2f} CPU-seconds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predictions", type=int, default=1_000_000, help="compared, with as many labels")
    parser.add_argument("--rows", type=int, default=3_000_000, help="stored and read")
    parser.add_argument("--batch", type=int, default=20_000, help="events per commit")
    options = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), options.predictions, max(options.rows, options.predictions), options.batch // 2)
