"""Times a model's checks and its report, and again with ten times the features, segment values or versions."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from time import process_time
from typing import NamedTuple

import numpy as np

from benchmarks import workload
from benchmarks.speed.measuring import decoded, ingest_and_commit, memory
from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MINUTE
from monitor.engine.engine import Engine
from monitor.ingest.batch import Records
from monitor.ingest.decoder import Decoder
from monitor.report.build import build_report
from monitor.store.database import Database

HISTORY_HOURS, LATER_CHECKS = 9 * 24, 10
QUICKLY = {"check_every": "24h", "checks": {"disable": ["MetricDrop", "MetricDecay", "EstimatedDrop"]}}
"""The history is made under these settings. No fit of it can then be used, so the first check measures everything."""


class Shape(NamedTuple):
    features: int = 8
    segment_values: int = 10
    versions: int = 1
    per_hour: int = 480

    def models(self, **more: object) -> dict[str, ModelSettings]:
        features = {f"x{number}": "numeric" for number in range(self.features)}
        model = {"task": "binary", "features": features, "segments": {"shop": {"max": 5000}}, "rows": "off"}
        return {"m": ModelSettings.model_validate(model | more)}

    def traffic(self, first_hour: int, length: int, per_batch: int) -> Iterator[tuple[list[Records], int]]:
        """Yields batches that each last `per_batch`. Versions and segment values are drawn at random."""
        random, apart = np.random.default_rng(first_hour), HOUR // self.per_hour
        for start in range(first_hour * HOUR, first_hour * HOUR + length, per_batch):
            numbers = np.arange(start // apart, (start + per_batch) // apart)
            times = workload.START + numbers * apart
            drawn = random.integers((self.versions, self.segment_values), size=(len(numbers), 2)).tolist()
            plain = Records("prediction", workload.predictions(numbers, times, self.features), numbers, str, times)
            payloads = [
                b'{"version": "v%d", "shop": "s%d", %s' % (*codes, payload[1:])
                for codes, payload in zip(drawn, plain.payloads, strict=True)
            ]
            outcomes = Records("outcome", workload.outcomes(numbers, times), numbers, str, times)
            yield [replace(plain, payloads=payloads), outcomes], workload.START + start + per_batch


LARGE = {
    "features": Shape(features=200, per_hour=120),
    "segment_values": Shape(segment_values=1000),
    "versions": Shape(versions=200),
}


def make_history(folder: Path, shape: Shape) -> None:
    models = shape.models(**QUICKLY)
    with Database(folder) as database:
        decoder, engine = Decoder(models), Engine(models, database)
        for parts, watermark in shape.traffic(0, HISTORY_HOURS * HOUR, 6 * HOUR):
            ingest_and_commit(engine, decoder, parts, watermark)


def cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    began = process_time()
    work(*arguments)
    return process_time() - began


def measure(folder: Path, shape: Shape) -> list[float]:
    """Returns the CPU time of the first check, the first report, a later check and a later report, and the peak MB."""
    import_module("scipy.optimize")  # Otherwise the first check would import it, at the same cost for every size.
    models = shape.models()
    with Database(folder) as database:
        before, decoder, engine = memory("VmRSS"), Decoder(models), Engine(models, database)
        minutes = shape.traffic(HISTORY_HOURS, HOUR, MINUTE)

        def check() -> None:
            """Takes a minute's events at a time, until a check has run."""
            for parts, watermark in minutes:
                if engine.ingest(decoded(decoder, parts), watermark, wall=watermark).check_seconds:
                    return
            raise AssertionError("no check ran")

        first = cpu_seconds(check), cpu_seconds(build_report, engine)
        later = sum(cpu_seconds(check) for _ in range(LATER_CHECKS)) / LATER_CHECKS, cpu_seconds(build_report, engine)
        return [*first, *later, memory("VmHWM") - before]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.growth", description=__doc__)
    parser.add_argument("grown", nargs="*", metavar="WHAT", help=f"{', '.join(LARGE)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.grown) - LARGE.keys():
        parser.error(f"cannot grow {', '.join(sorted(unknown))}")
    titles = "first check", "first report", "later check", "later report", "peak MB"
    print(f"{'CPU-seconds':22}", *(f"{title:>13}" for title in titles))
    for name in options.grown or LARGE:
        large, results = LARGE[name], []
        for shape in (large._replace(**{name: getattr(large, name) // 10}), large):
            with tempfile.TemporaryDirectory() as scratch:
                make_history(Path(scratch), shape)
                with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                    results.append(fresh.submit(measure, Path(scratch), shape).result())
            title = f"{getattr(shape, name):,} {name.replace('_', ' ')}"
            print(f"{title:22}", *(f"{figure:13.3f}" for figure in results[-1]), flush=True)
        print(f"{'ratio':22}", *(f"{ratio:13.1f}" for ratio in np.divide(*results[::-1])), flush=True)


if __name__ == "__main__":
    main()
