"""Times a daemon from the start of its process until it is ready, with more and more ids waiting for a label."""

import argparse
import shutil
import tempfile
from pathlib import Path
from time import monotonic

import numpy as np

from benchmarks import workload
from benchmarks.speed.measuring import MEGABYTE, cpu_with_children, disk, ingest_and_commit, memory
from monitor.cli.app import tune_process
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, SECOND, now
from monitor.engine.engine import Engine
from monitor.ingest.decoder import Decoder
from monitor.join.forgotten import period_summariser
from monitor.join.index import Index
from monitor.join.records import prediction_dtype
from monitor.store.database import Database
from monitor.store.index_folder import FOLDER_NAME
from tests.running import Daemon
from tests.services.process import answers
from tests.services.waiting import wait_for

BATCH = 10_000
"""The predictions in a commit. The first batch is real events, and the others copy its records under random ids."""
SPAN = 6 * DAY
"""The copies' timestamps are spread over this time."""


def fill(folder: Path, count: int) -> None:
    """Makes a state whose join remembers `count` predictions. Only the first batch is in its buckets and rows."""
    settings, random = ModelSettings.model_validate(workload.MODEL), np.random.default_rng(0)
    with Database(folder) as database:
        engine = Engine({"m": settings}, database)
        for parts, watermark in workload.steady(BATCH, BATCH, BATCH, start=now() - 20 * SECOND):
            ingest_and_commit(engine, Decoder({"m": settings}), parts, watermark)
        model = engine.models["m"]
        dtype, clock = prediction_dtype(settings, model.codebook), model.clock.confirmed
        summariser = period_summariser(settings.timing.bucket)
        index = Index(database, "m", "predictions", dtype, clock, summariser=summariser)
        (real,) = index.journal.read()
        for first in range(BATCH, count, BATCH):
            records, age = real.copy(), SPAN - (first + np.arange(BATCH)) * (SPAN // count)
            records["id_hi"], records["id_lo"] = random.integers(2**64, size=(2, BATCH), dtype=np.uint64)
            records["ts"] = records["arrival"] = clock - age
            records["expires"] -= age // (SPAN // 400) * (SPAN // 400)
            index.add(records, clock)
            index.save(clock)
            database.commit()


def time_start(folder: Path, count: int, title: str) -> None:
    """Starts a daemon, and then posts the labels of the real predictions, which looks them up in every run."""
    daemon = Daemon(folder, {"models": {"m": workload.MODEL}})
    labels = [{"id": each, "label": 1} for each in workload.ids(np.arange(BATCH)).to_pylist()]
    began = monotonic()
    daemon.process.start()
    try:
        wait_for(lambda: answers(f"{daemon.url}/-/ready"), "the daemon")
        ready, cpu, heap = monotonic(), cpu_with_children(daemon.process.pid), memory("RssAnon", daemon.process.pid)
        daemon.post("/v1/outcomes", labels).raise_for_status()
        print(f"{title:36}{ready - began:8.1f} s{cpu:8.1f} s{heap:7.0f} MB{monotonic() - ready:12.2f} s", flush=True)
        model = daemon.report()["models"]["m"]
        assert (model["stored_ids"], model["waiting_outcomes"]) == (count, 0)
    finally:
        daemon.process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, nargs="+", default=[BATCH, 1_000_000, 10_000_000])
    options = parser.parse_args()
    tune_process()
    print(f"{'':36}{'Ready':>10}{'CPU':>10}{'Heap':>10}{'First labels':>14}")
    for count in options.ids:
        with tempfile.TemporaryDirectory() as scratch:
            fill(state := Path(scratch, "state"), count)
            time_start(Path(scratch), count, f"{count:,} ids")
            if count == options.ids[-1]:
                stored, index = (size / MEGABYTE for size in disk(state))
                shutil.rmtree(state / FOLDER_NAME, ignore_errors=True)
                time_start(Path(scratch), count, "  without its index files")
                print(f"The database has {stored:.0f} MB, and the index files {index:.0f} MB")
