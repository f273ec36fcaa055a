"""Counts the false alerts about an embedding, and times the true ones: `python -m benchmarks.embeddings`.

One model has one embedding, whose rows come from topics. Rows reach the decoder as numpy arrays, as from a Parquet
file. A trial applies a fault to a copy of the healthy run's state.

With `--vectors FILE`, the rows are real embeddings. FILE is a numpy `.npz` with the arrays `vectors`, `topics` (a name
for each vector) and `swapped` (the same texts under another encoder).
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from benchmarks.tables import heading, row
from benchmarks.traffic import MONDAY
from monitor.alerting.alert import Alert
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Floats, Ints
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.engine.engine import Engine
from monitor.ingest.batch import Records
from monitor.ingest.decoder import Decoder
from monitor.store import sqlite
from monitor.store.database import Database

SWAP, ZEROS, NEW_TOPIC = FAULTS = "A swapped encoder", "All zeros", "A new topic in a fifth"
NEW_SHARE = 0.2
WANDER_DAYS = 3


class Source(Protocol):
    """Gives vectors by topic. The topics from `len(shares)` on are new ones, which healthy traffic lacks."""

    shares: Floats
    new_topics: Sequence[str]

    def first_day(self) -> Array | None:
        """Returns the first day's vectors, or None if that day is like any other."""

    def draw(self, topics: Ints, random: np.random.Generator, swapped: bool) -> Array: ...


class Simulated:
    """Unit vectors whose variances fall off as a power law, as those of text encoders do.

    A topic's centre is drawn like a row's noise, and holds a fifth of the variance. A new topic is one more such draw.
    The other encoder permutes the numbers, so it keeps every norm and every distance.
    """

    def __init__(self, length: int, seed: int, topics: int = 12, new_topics: int = 8) -> None:
        random = np.random.default_rng(seed)
        variances = 1 / (np.arange(length) + length / 40)
        self._scales = np.sqrt(variances / variances.sum()).astype(np.float32)
        centres = self._scales * (
            0.5 * random.normal(size=(topics + new_topics, length)) + random.normal(size=length) / 2
        )
        self._centres, self._order = centres.astype(np.float32), random.permutation(length)
        self.shares = 1 / np.arange(2, topics + 2) / (1 / np.arange(2, topics + 2)).sum()
        self.new_topics = [f"topic {topics + at + 1}" for at in range(new_topics)]

    def first_day(self) -> None:
        return None

    def draw(self, topics: Ints, random: np.random.Generator, swapped: bool) -> Array:
        vectors = random.standard_normal((len(topics), len(self._scales)), np.float32)
        vectors *= self._scales * random.lognormal(0, 0.15, (len(topics), 1)).astype(np.float32)
        vectors += self._centres[topics]
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
        return vectors[:, self._order] if swapped else vectors


class Recorded:
    """Real embeddings. The first day has a third of the texts, each once, and later rows are drawn from the rest.

    So no later row repeats one that the directions were fitted to. Later rows do repeat each other.
    """

    def __init__(self, path: Path, new_topics: Sequence[str], seed: int) -> None:
        with np.load(path) as file:
            self._vectors, self._swapped, names = file["vectors"], file["swapped"], file["topics"]
        is_first = (np.random.default_rng(seed).random(len(names)) < 1 / 3) & ~np.isin(names, new_topics)
        known = sorted({*names[~is_first]} - {*new_topics})
        self._first = np.random.default_rng(seed).permutation(self._vectors[is_first])
        pools = [np.flatnonzero((names == name) & ~is_first) for name in (*known, *new_topics)]
        self._rows, self._sizes = np.concatenate(pools), np.array([len(pool) for pool in pools])
        self.shares, self.new_topics = self._sizes[: len(known)] / self._sizes[: len(known)].sum(), new_topics

    def first_day(self) -> Array:
        return self._first

    def draw(self, topics: Ints, random: np.random.Generator, swapped: bool) -> Array:
        rows = self._rows[(self._sizes.cumsum() - self._sizes)[topics] + random.integers(self._sizes[topics])]
        drawn: Array = (self._swapped if swapped else self._vectors)[rows]
        return drawn


@dataclass(frozen=True)
class Mix:
    """How the logarithm of each topic's share moves."""

    name: str
    cycle: float = 0  # the amplitude of a daily cycle, which peaks at another hour for each topic
    wander: float = 0  # the standard deviation of a random walk that returns to its mean over WANDER_DAYS


MIXES = {
    "steady": Mix("Steady"),
    "wandering": Mix("A daily cycle, and wandering", cycle=0.5, wander=0.3),
}


class Run:
    """Feeds an engine `rate` rows an hour, as a daemon that is never behind."""

    def __init__(self, source: Source, mix: Mix, rate: int, seed: int, check_every: str = "1h") -> None:
        self.source, self._mix, self._rate = source, mix, rate
        self._random = np.random.default_rng(seed)
        self.start = self.now = MONDAY + int(self._random.integers(7 * 24)) * HOUR
        self._phases = self._random.random(len(source.shares))
        self._walk = self._random.normal(size=len(source.shares))
        self._open(tempfile.TemporaryDirectory(), check_every)

    def close(self) -> None:
        self._database.close()
        self._folder.cleanup()

    def feed(self, hours: int, fault: str | None = None, new_topic: int = 0) -> None:
        for hour in range(1, hours + 1):
            vectors = self._hour(fault, new_topic)
            times = self.now + np.sort(self._random.integers(HOUR, size=len(vectors)))
            events = [
                {"id": f"{self.now}-{at}", "ts": ts, "text": vector}
                for at, (ts, vector) in enumerate(zip(times.tolist(), vectors, strict=True))
            ]
            batch = self._decoder.decode(Records("prediction", events, np.arange(len(events)), str, times))
            self.engine.ingest(batch, self.now + HOUR, self.now)
            self.now += HOUR
            if hour % 24 == 0 or hour == hours:
                self.engine.commit()

    def trial(self, fault: str, new_topic: int = 0) -> list[Alert]:
        """Returns the alerts that a fault has raised an hour after its first, or none after a day."""
        twin, folder = copy(self), tempfile.TemporaryDirectory()
        sqlite.copy(self._database.folder, Path(folder.name))
        twin._random = np.random.default_rng([self.now, new_topic])
        twin._open(folder, "15m")
        with closing(twin):
            for _ in range(24):
                twin.feed(1, fault, new_topic)
                if any(alert.started > self.now for alert in twin.engine.alerts):
                    twin.feed(1, fault, new_topic)
                    break
            return sorted(
                (each for each in twin.engine.alerts if each.started > self.now), key=lambda each: each.started
            )

    def _hour(self, fault: str | None, new_topic: int) -> Array:
        random, shares, hour = self._random, self.source.shares, (self.now - self.start) // HOUR
        if hour < 24 and (first := self.source.first_day()) is not None:
            return first[hour::24]
        kept = np.exp(-1 / (24 * WANDER_DAYS))
        self._walk = kept * self._walk + np.sqrt(1 - kept**2) * random.normal(size=len(shares))
        cycle = np.sin(2 * np.pi * (self.now % DAY / DAY + self._phases))
        weights = shares * np.exp(self._mix.cycle * cycle + self._mix.wander * self._walk)
        topics = random.choice(len(shares), random.poisson(self._rate), p=weights / weights.sum())
        if fault == NEW_TOPIC:
            topics[random.random(len(topics)) < NEW_SHARE] = len(shares) + new_topic
        vectors = self.source.draw(topics, random, swapped=fault == SWAP)
        return np.zeros_like(vectors) if fault == ZEROS else vectors

    def _open(self, folder: tempfile.TemporaryDirectory[str], check_every: str) -> None:
        settings = {"features": {"text": "embedding"}, "bucket": "15m", "check_every": check_every, "rows": "off"}
        models = {"m": ModelSettings.model_validate(settings | {"labels": {"wait": "1h", "grace": "15m"}})}
        self._folder, self._database, self._decoder = folder, Database(Path(folder.name)), Decoder(models)
        self.engine = Engine(models, self._database, {"all": {}})


def measure(source: Source, mix: Mix, rate: int, seed: int, days: int, trial_days: Sequence[int]) -> None:
    """Prints a row for a healthy run, and one for each fault that is tried on each of `trial_days`."""
    with closing(Run(source, mix, rate, seed)) as run:
        trials: dict[str, list[str]] = {}
        for day in sorted({*trial_days, days}):
            run.feed(day * 24 - (run.now - run.start) // HOUR)
            if day in trial_days:
                faults = [(SWAP, 0, SWAP), (ZEROS, 0, ZEROS)]
                faults += [(NEW_TOPIC, at, f"{NEW_TOPIC}: {name}") for at, name in enumerate(source.new_topics)]
                for fault, new_topic, name in faults:
                    alerts = run.trial(fault, new_topic)
                    told = [f"{each.key.name} after {(each.started - run.now) // MINUTE} min" for each in alerts]
                    trials.setdefault(name, []).append(f"day {day}: {' and '.join(told) or 'missed'}")
        false = [f"{each.key.name} on day {(each.started - run.start) / DAY:.1f}" for each in run.engine.alerts]
        row(mix.name, seed, f"None, for {days} days", "; ".join(false) or "no alert")
        for name, results in trials.items():
            row(mix.name, seed, name, "; ".join(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=[*MIXES])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--days", type=int, default=30)
    parser.add_argument("--trial-days", nargs="*", type=int, default=[21], help="after how many days to try the faults")
    parser.add_argument("--length", type=int, default=384, help="the numbers of a simulated vector")
    parser.add_argument("--rate", type=int, default=2000, help="rows an hour")
    parser.add_argument("--vectors", type=Path, help="a file of real embeddings")
    parser.add_argument("--new-topics", nargs="*", default=[], help="that file's topics that healthy traffic lacks")
    args = parser.parse_args()
    heading("Mix of topics", "Seed", "Fault", "Alerts")
    for mix in args.mixes:
        for seed in args.seeds:
            source: Source = (
                Recorded(args.vectors, args.new_topics, seed)
                if args.vectors
                else Simulated(args.length, seed, new_topics=4)
            )
            measure(source, MIXES[mix], args.rate, seed, args.days, args.trial_days)
    print(f"\n{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
