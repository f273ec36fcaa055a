"""Times the engine from JSON bytes to a durable commit, in turns with River, with ten million ids waiting."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from time import monotonic, process_time

from benchmarks import workload
from benchmarks.speed.measuring import decoded, disk, ingest_and_commit, memory, peers
from monitor.cli.app import tune_process
from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, SECOND, floor, now
from monitor.engine.engine import Engine
from monitor.ingest.decoder import Decoder
from monitor.report.build import build_report
from monitor.store.database import Database
from tests.running import Daemon
from tests.services.process import answers
from tests.services.waiting import wait_for


def race(folder: Path, waiting: int, count: int, step: int) -> None:
    """Times the engine and River on `count` predictions and labels, after both have stored `waiting` unlabelled ids."""
    models = {"m": ModelSettings.model_validate(workload.MODEL)}
    seconds: Counter[str] = Counter()
    start, heap = floor(now() - (waiting + count) * SECOND // 1000, HOUR), 0.0
    with Database(folder) as database, peers() as peer:
        decoder, engine = Decoder(models), Engine(models, database)
        for parts, watermark in workload.steady(waiting + count, step, waiting, start=start):
            if len(parts) == 1:
                ingest_and_commit(engine, decoder, parts, watermark)
                peer(
                    "river_waits",
                    workload.ids(parts[0].positions).to_pylist(),
                    workload.scores(parts[0].positions).tolist(),
                )
                continue
            seconds["River"] += peer("river", *(records.payloads for records in parts))
            began = process_time()
            batch = decoded(decoder, parts)
            read = process_time()
            engine.ingest(batch, watermark)
            joined = process_time()
            engine.commit()
            ended = process_time()
            seconds.update({"engine": ended - began, "  decode": read - began})
            seconds.update({"  join, count, check": joined - read, "  commit": ended - joined})
            heap = max(heap, memory("RssAnon"))
        total = build_report(engine)["models"]["m"]["versions"]["default"]["total"]
        assert (total["predictions"], total["labelled"]) == (waiting + count, count)
        stored, scratch = (size / (waiting + count) for size in disk(folder))
        print(f"{waiting:,} ids waiting; {2 * count:,} events in batches of {2 * step:,}")
        for stage, spent in seconds.items():
            print(
                f"{stage:22}{2 * count / spent:12,.0f} events a CPU-second{seconds['River'] / spent:8.2f} times River"
            )
        print(f"Heap {heap:.0f} MB at most, resident {memory('VmRSS'):.0f} MB")
        print(f"Disk for each id: {stored:.1f} bytes stored + {scratch:.1f} of index = {stored + scratch:.1f}")


def restart(folder: Path) -> None:
    """Prints how long a daemon takes to become ready on the state that `race` left, and its memory."""
    daemon = Daemon(folder, {"models": {"m": workload.MODEL}})
    began = monotonic()
    daemon.process.start()
    try:
        wait_for(lambda: answers(f"{daemon.url}/-/ready"), "the daemon")
        heap, resident = (memory(field, daemon.process.pid) for field in ("RssAnon", "VmRSS"))
        print(
            f"A daemon is ready in {monotonic() - began:.1f} s, with heap {heap:.0f} MB and resident {resident:.0f} MB"
        )
    finally:
        daemon.process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=10_000_000)
    parser.add_argument("--predictions", type=int, default=500_000, help="measured, with as many labels")
    parser.add_argument("--batch", type=int, default=20_000, help="events per commit")
    options = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        race(Path(scratch, "state"), options.waiting, options.predictions, options.batch // 2)
        restart(Path(scratch))
