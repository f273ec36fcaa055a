"""Injects faults into a simulated stream, and measures what the search for slices names.

A binary model has 20 fields. Its history is learned once, and each trial goes on from a copy of that state for a day.
In every trial, a feature that the model ignores drifts from the fault's onset on.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from benchmarks.tables import heading, row
from monitor.alerting.alert import Alert
from monitor.alerting.incidents import best_located
from monitor.core.arrays import Array, Bools
from monitor.core.times import DAY, HOUR
from monitor.rows.explain import Explainer
from tests.driver import MODEL, START, Driver

PER_HOUR, HISTORY = 250, 8 * DAY
NUMBERS = [f"x{at}" for at in range(14)]
CATEGORIES = {"country": 4, "device": 3, "c2": 2, "c3": 3, "c4": 4, "c5": 3}
"""The number of values of each. The first two are segments."""
DECOY = NUMBERS[-1]
WEIGHTS = np.array([3.5, 2.5, 2, 1.5, 1])
"""The model's weights of the first numbers. It ignores the other fields."""
SETTINGS = {
    "task": "binary",
    "features": dict.fromkeys(NUMBERS, "numeric") | dict.fromkeys([*CATEGORIES][2:], "categorical"),
    "segments": [*CATEGORIES][:2],
    "bucket": "1h",
    "labels": {"mature_after": "0"},
}
MIN_OVERLAP = 0.8
"""A slice is right if it has the fault's fields, and if this share of the rows in either is in both."""
FAULTS = {
    "two": "Labels are random where two fields have certain values",
    "one": "The same for one field",
    "flips": "A tenth of all labels are inverted",
    "noise": "All scores are noisy",
    "none": "None",
}

Where = Mapping[str, str]


class Trial(NamedTuple):
    paged: bool
    right_at_once: bool  # the first page's slice is right
    right_later: bool  # the incident's first slice is right after a day
    wrong: bool  # at some time, some alert's first slice had a field that is not the fault's


def draw_fields(random: np.random.Generator, size: int) -> dict[str, Array]:
    numbers = {name: random.normal(size=size).round(3) for name in NUMBERS}
    return numbers | {name: np.array([*"abcd"])[random.integers(n, size=size)] for name, n in CATEGORIES.items()}


def draw_where(random: np.random.Generator, count: int) -> Where:
    """Chooses conditions on `count` fields. That of a number holds for 25% to 40% of the rows."""
    where = {}
    for name in random.choice([*NUMBERS[:-1], *CATEGORIES], count, replace=False).tolist():
        edge = -ndtri(random.uniform(0.25, 0.4))
        where[name] = "a" if name in CATEGORIES else str(random.choice([f"{edge} or more", f"under {-edge}"]))
    return where


def matches(fields: Mapping[str, Array], where: Where) -> Bools:
    chosen = np.full(len(fields[DECOY]), bool(where))
    for name, text in where.items():
        if name in CATEGORIES:
            chosen &= fields[name] == text
        else:
            low, high = map(float, text.replace("under", "-inf to").replace("or more", "to inf").split(" to "))
            chosen &= (fields[name] >= low) & (fields[name] < high)
    return chosen


def serve(driver: Driver, random: np.random.Generator, span: int, fault: str | None, where: Where) -> None:
    size = PER_HOUR * span // HOUR
    fields = draw_fields(random, size)
    odds = WEIGHTS @ [fields[name] for name in NUMBERS[: len(WEIGHTS)]]
    label = random.random(size) < expit(odds)
    label ^= random.random(size) < np.where(matches(fields, where), 0.5, 0.1 if fault == "flips" else 0)
    fields[DECOY] += 1 if fault else 0
    score = expit(odds + random.normal(size=size) * (4 if fault == "noise" else 0))
    times = driver.now + np.arange(size) * (span // size)
    columns = fields | {"id": times, "ts": times, "score": score, "label": label}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    driver.feed([dict(zip(columns, each, strict=True)) for each in rows], at=driver.now + span - 1, commit=False)
    driver.advance(driver.now + 1)


def is_right(alerts: list[Alert], where: Where) -> bool:
    located = best_located(alerts)
    if not (located and located.slices) or located.slices[0].filters.keys() != where.keys():
        return False
    fields = draw_fields(np.random.default_rng(0), 20_000)
    found, faulty = matches(fields, located.slices[0].filters), matches(fields, where)
    return bool((found & faulty).sum() >= MIN_OVERLAP * (found | faulty).sum())


def run_trial(learned: Path, fault: str, seed: int) -> Trial:
    random = np.random.default_rng([seed, [*FAULTS].index(fault)])
    where = draw_where(random, {"two": 2, "one": 1}.get(fault, 0))
    with tempfile.TemporaryDirectory() as scratch:
        state = shutil.copytree(learned, Path(scratch, "state"))
        with Driver(state, SETTINGS, {"all": {}}) as driver:
            driver.now, named = START + HISTORY, set()
            for _ in range(DAY // HOUR):
                serve(driver, random, HOUR, fault, where)
                named |= {name for alert in driver.engine.firing for each in alert.slices[:1] for name in each.filters}
            if fault == "none":
                named |= fields_named_without_an_alert(driver)
            pages = [sent.alerts for sent in driver.notifications if sent.ranked_alerts[0].key.name == "MetricDrop"]
            at_once = bool(pages) and is_right(pages[0], where)
            return Trial(bool(pages), at_once, is_right(driver.engine.firing, where), bool(named - where.keys()))


def fields_named_without_an_alert(driver: Driver) -> set[str]:
    """Searches the last day for each watched metric, as after a false alert."""
    model, onset = driver.engine.models[MODEL], driver.now - DAY
    view, past, now = model.view(), model.rows.read(end=onset), model.rows.read(onset, details=True)
    found = (Explainer(view, view.metrics[name], {}).explain(past, now).slices for name in view.settings.watched)
    return {name for slices in found for each in slices for name in each.where}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", default=[*FAULTS], help=f"any of {', '.join(FAULTS)}")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="that of the first trial, and of the history")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as learned:
        with Driver(Path(learned), SETTINGS) as driver:
            random = np.random.default_rng(arguments.seed)
            for _ in range(HISTORY // (6 * HOUR)):
                serve(driver, random, 6 * HOUR, None, {})
        heading("Fault", "Trials", "Paged", "Right in the first page", "Right after a day", "Named another field")
        for fault in arguments.faults:
            trials = [run_trial(Path(learned), fault, arguments.seed + at) for at in range(arguments.trials)]
            row(FAULTS[fault], len(trials), *np.sum(trials, axis=0))
    print(f"\nCPU time: {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
