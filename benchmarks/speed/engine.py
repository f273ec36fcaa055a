"""Times the engine from JSON bytes to a durable commit, in turns with River, with ten million ids waiting.

The waiting ids are stored once. The cases then follow each other on that state, and each labels as many ids as it adds.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, process_time
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks import workload
from benchmarks.speed.measuring import decoded, disk, memory, peers
from monitor.cli.app import tune_process
from monitor.config.model import ModelSettings
from monitor.core.arrays import Ints
from monitor.core.times import HOUR, SECOND, floor, now
from monitor.engine.engine import Engine
from monitor.ingest.batch import Batch, Events, Records
from monitor.ingest.decoder import Decoder
from monitor.ingest.tables import hash_ids
from monitor.report.build import build_report
from monitor.store.database import Database
from tests.running import Daemon
from tests.services.process import answers
from tests.services.waiting import wait_for

SPAN = 10_000 * SECOND
"""The time over which the waiting ids were predicted. However many they are, labels thus fall into as many buckets."""


@dataclass(frozen=True)
class Shape:
    """How the events are written, with the setting `fields` and the function of `peers.py` that read them."""

    name: str
    predictions: Callable[[Ints, Ints], list[bytes]]
    outcomes: Callable[[Ints, Ints], list[bytes]]
    fields: dict[str, str]
    river: str


FLAT = Shape("flat events", workload.predictions, workload.outcomes, {}, "river")
NESTED = Shape(
    "nested paths, nulls and non-ASCII text",
    workload.nested_predictions,
    workload.nested_outcomes,
    workload.NESTED_FIELDS,
    "river_nested",
)


def models(**settings: Any) -> dict[str, ModelSettings]:
    return {"m": ModelSettings.model_validate(workload.MODEL | settings)}


class Race:
    """Gives the same events to an engine and to River, `step` predictions at a time. Both have `waiting` open ids."""

    def __init__(self, peer: Callable[..., Any], waiting: int, measured: int, step: int) -> None:
        self._peer, self._waiting, self._step = peer, waiting, step
        self._backlog, self._apart = workload.Backlog(waiting), SPAN // waiting
        self._start = floor(now() - (waiting + measured) * self._apart, HOUR)
        self.predicted, self.heap = 0, 0.0

    def fill(self, engine: Engine) -> None:
        """Stores the waiting ids, untimed and with no JSON. Each batch repeats the features of one decoded batch."""
        numbers = np.arange(self._step)
        records = Records("prediction", workload.predictions(numbers, self._start + numbers), numbers, str, numbers)
        [(_, template)] = Decoder(models()).decode(records).events
        while self.predicted < self._waiting:
            numbers, times = self._next(self._waiting)
            ids, scores = workload.ids(numbers), workload.scores(numbers)
            high, low = hash_ids(texts := ids.to_pylist())
            own = {"id": ids, "id_hi": high, "id_lo": low, "position": numbers, "ts": times, "arrival": times}
            own["served"] = (scores >= 0.5).astype(np.int16)
            own["output"] = pa.FixedSizeListArray.from_arrays(scores, 1)
            repeated = template.predictions[: len(numbers)]
            table = pa.table({name: own.get(name, repeated[name]) for name in repeated.column_names}, repeated.schema)
            engine.ingest(Batch([("m", Events(table))]), int(times[-1]) + 1)
            engine.commit()
            self._peer("river_waits", texts, scores.tolist())

    def run(self, engine: Engine, rows: str, shape: Shape, count: int) -> None:
        """Times both on `count` predictions and as many labels, and prints their rates."""
        seconds: Counter[str] = Counter()
        decoder, end = Decoder(models(rows=rows, fields=shape.fields)), self.predicted + count
        while self.predicted < end:
            numbers, times = self._next(end)
            labelled, known = self._backlog.exchange(numbers), np.full(len(numbers), times[-1])
            parts = [
                Records("prediction", shape.predictions(numbers, times), numbers, str, times),
                Records("outcome", shape.outcomes(labelled, known), labelled, str, known),
            ]
            seconds["River"] += self._peer(shape.river, *(records.payloads for records in parts))
            began = process_time()
            batch = decoded(decoder, parts)
            read = process_time()
            engine.ingest(batch, int(times[-1]) + 1)
            joined = process_time()
            engine.commit()
            ended = process_time()
            seconds.update({"engine": ended - began, "  decode": read - began})
            seconds.update({"  join, count, check": joined - read, "  commit": ended - joined})
            self.heap = max(self.heap, memory("RssAnon"))
        print(f"rows: {rows}; {shape.name}")
        for stage, spent in seconds.items():
            rate, ratio = 2 * count / spent, seconds["River"] / spent
            print(f"  {stage:22}{rate:10,.0f} events a CPU-second{1e6 / rate:7.2f} µs{ratio:7.2f} times River")

    def check(self, engine: Engine) -> None:
        total = build_report(engine)["models"]["m"]["versions"]["default"]["total"]
        assert (total["predictions"], total["labelled"]) == (self.predicted, self.predicted - self._waiting)

    def _next(self, end: int) -> tuple[Ints, Ints]:
        numbers = np.arange(self.predicted, min(self.predicted + self._step, end))
        self.predicted += len(numbers)
        return numbers, self._start + numbers * self._apart


def race(folder: Path, waiting: int, count: int, step: int) -> None:
    """Runs each case on `count` predictions and labels: first with the default row store, and then with none."""
    print(f"{waiting:,} ids waiting; each case has {2 * count:,} events in batches of {2 * step:,}")
    with peers() as peer:
        both = Race(peer, waiting, 4 * count, step)
        for rows in ("on", "off"):
            with Database(folder) as database:
                engine = Engine(models(rows=rows), database)
                if not both.predicted:
                    both.fill(engine)
                for shape in (FLAT, NESTED):
                    both.run(engine, rows, shape, count)
                both.check(engine)
                if rows == "on":
                    stored, scratch = (size / both.predicted for size in disk(folder))
                    print(f"Heap {both.heap:.0f} MB at most, resident {memory('VmRSS'):.0f} MB")
                    print(
                        f"Disk for each id: {stored:.1f} bytes stored + {scratch:.1f} of index = {stored + scratch:.1f}"
                    )
                del engine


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
    parser.add_argument("--predictions", type=int, default=500_000, help="measured in each case, with as many labels")
    parser.add_argument("--batch", type=int, default=100_000, help="events per commit, as in a daemon on a backlog")
    options = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        race(Path(scratch, "state"), options.waiting, options.predictions, options.batch // 2)
        restart(Path(scratch))
