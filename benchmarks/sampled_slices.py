"""Measures how often a slice's intervals hold the truth, when a day has ten times its budget of rows.

Each trial sends a day of traffic through the engine. The truth is what the same slice gives on all of that day's rows,
computed here from the events with numpy.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import expit
from scipy.stats import mannwhitneyu

from benchmarks import tables
from monitor.config.model import ModelSettings
from monitor.core.arrays import Array
from monitor.core.times import DAY
from monitor.engine.engine import Engine
from monitor.ingest.batch import Records
from monitor.ingest.decoder import Decoder
from monitor.report.slices import SliceQuery, measure_slice
from monitor.rows.reader import CommittedRows
from monitor.rows.scan import Deadline, RowQuery, RowSource
from monitor.store.database import Database

START = 20_454 * DAY
KINDS = ("binary", "binary, 2% positive", "binary, blocks with a hold-out", "regression")
QUIET = {"bucket": "1d", "windows": ["1d"], "check_every": "1000d", "features": {"shop": "categorical"}}


def traffic(kind: str, size: int, shops: int, random: np.random.Generator) -> tuple[dict, dict[str, Array]]:
    """Returns a model's settings, and its events as columns."""
    columns = {"id": random.integers(2**52, size=size), "shop": random.integers(shops, size=size)}
    signal = random.normal(size=size)
    if kind == "regression":
        return {"task": "regression"}, columns | {"prediction": signal, "label": signal + random.standard_t(5, size)}
    score = expit(3 * signal - 6.5 if "2%" in kind else 2 * signal - 1.5)
    columns |= {"score": score, "label": (random.random(size) < score).astype(int)}
    if "blocks" not in kind:
        return {"task": "binary"}, columns
    action = np.where((score >= 0.5) & (random.random(size) < 0.7), "block", "allow")
    return {"task": "binary", "labels": {"possible_where": {"action": "allow"}}}, columns | {"action": action}


def truth(rows: dict[str, Array]) -> dict[str, float]:
    if "prediction" in rows:
        error = rows["prediction"] - rows["label"]
        return {"mae": np.abs(error).mean(), "rmse": np.sqrt((error**2).mean()), "bias": error.mean()}
    score, label = rows["score"], rows["label"] == 1
    flagged = score >= 0.5
    return {
        "accuracy": (flagged == label).mean(),
        "precision": label[flagged].mean(),
        "recall": flagged[label].mean(),
        "auc": mannwhitneyu(score[label], score[~label]).statistic / (label.sum() * (~label).sum()),
        "log_loss": -np.log(np.where(label, score, 1 - score)).mean(),
    }


def trial(kind: str, budget: int, shops: int, seed: int) -> Iterator[tuple[str, bool | None]]:
    """Yields each metric of each shop, with whether its interval holds the truth, or None if it has no interval."""
    size = 10 * budget
    settings, columns = traffic(kind, size, shops, np.random.default_rng(seed))
    models = {"m": ModelSettings.model_validate(settings | QUIET | {"rows": {"per_day": budget}})}
    events = [dict(zip(columns, row, strict=True)) for row in zip(*(c.tolist() for c in columns.values()), strict=True)]
    with tempfile.TemporaryDirectory() as folder, Database(Path(folder), durable=False) as database:
        engine = Engine(models, database)
        records = Records("prediction", events, np.arange(size), str, np.full(size, START))
        engine.ingest(Decoder(models).decode(records), START)
        engine.commit()
        with CommittedRows(database, "m", models["m"]).snapshot() as shards:
            source = RowSource(shards, models["m"], None, Deadline())
            answer = measure_slice(engine.models["m"].view(), source, SliceQuery(RowQuery(), ["shop"]))
    assert answer["sampled"]
    for group in answer["groups"]:
        own = columns["shop"] == int(group["by"]["shop"])
        for name, value in truth({field: column[own] for field, column in columns.items()}).items():
            figure = group["summary"]["metrics"][name]
            yield name, None if figure["low"] is None else bool(figure["low"] <= value <= figure["high"])


def coverage(kind: str, budget: int, shops: int, trials: int) -> dict[str, Counter[bool | None]]:
    counts = defaultdict[str, Counter[bool | None]](Counter)
    for seed in range(trials):
        for name, holds in trial(kind, budget, shops, seed):
            counts[name][holds] += 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=20_000, help="rows a day")
    parser.add_argument("--shops", type=int, default=50, help="the slices of each trial")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--kind", choices=KINDS, action="append", help="by default all")
    options = parser.parse_args()
    tables.heading("Model", "Intervals that hold the truth", "Figures with no interval")
    for kind in options.kind or KINDS:
        counts = coverage(kind, options.budget, options.shops, options.trials)
        shares = (f"{name} {held[True] / (held[True] + held[False]):.1%}" for name, held in counts.items())
        tables.row(kind, ", ".join(shares), sum(held[None] for held in counts.values()))
